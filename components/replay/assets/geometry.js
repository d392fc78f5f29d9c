// Vectors, forward kinematics and projection of a rig with a model. Lengths are in millimeters.

const MM_PER_M = 1000;
const dot = (a, b) => a[0] * b[0] + a[1] * b[1] + a[2] * b[2];
const cross = (a, b) => [a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]];
const addScaled = (a, b, factor = 1) => a.map((value, index) => value + factor * b[index]);
const toRadians = (degrees) => (degrees * Math.PI) / 180;
const splitTriples = (values) => Array.from({ length: values.length / 3 }, (_, i) => values.slice(3 * i, 3 * i + 3));

function normalize(vector) {
  const length = Math.hypot(...vector) || 1;
  return vector.map((value) => value / length);
}

// Quaternions are [w, x, y, z].
function multiplyQuaternions([aw, ...a], [bw, ...b]) {
  return [aw * bw - dot(a, b), ...addScaled(addScaled(cross(a, b), a, bw), b, aw)];
}

function rotateVector([w, ...axis], vector) {
  const product = cross(axis, vector);
  return addScaled(addScaled(vector, product, 2 * w), cross(axis, product), 2);
}

const rotateInversely = ([w, ...axis], vector) => rotateVector([-w, ...axis], vector);

// Return the displacements from rest of the measured and mimic joints by id, in radians or meters.
function computeJointDisplacements(model, pose) {
  const displacements = [];
  model.measured_joints.forEach(({ id, reference_deg }, column) => {
    displacements[id] = toRadians(pose[column] - reference_deg);
  });
  for (const { follower, leader, coefficients } of model.couplings) {
    displacements[follower] = coefficients.reduceRight((sum, factor) => sum * (displacements[leader] ?? 0) + factor);
  }
  return displacements;
}

// Return the world frame of each body. `pose` lists the joint angles in degrees, then the object's angle, or its
// position and quaternion. Parents precede their children.
function computeBodyFrames(model, pose) {
  const frames = [], displacements = computeJointDisplacements(model, pose);
  for (const body of model.bodies) {
    const parent = frames[body.parent] ?? { position: [0, 0, 0], rotation: [1, 0, 0, 0] };
    let position = addScaled(parent.position, rotateVector(parent.rotation, body.position));
    let rotation = multiplyQuaternions(parent.rotation, body.rotation);
    if (body.is_free_object) [position, rotation] = [pose.slice(-7, -4), normalize(pose.slice(-4))];
    for (const { id, is_slide, anchor, axis } of body.joints) {
      const displacement = displacements[id] ?? 0;
      if (is_slide) {
        position = addScaled(position, rotateVector(rotation, axis), displacement * MM_PER_M);
        continue;
      }
      const worldAnchor = addScaled(position, rotateVector(rotation, anchor)), sine = Math.sin(displacement / 2);
      rotation = multiplyQuaternions(rotation, [Math.cos(displacement / 2), ...axis.map((value) => value * sine)]);
      position = addScaled(worldAnchor, rotateVector(rotation, anchor), -1);
    }
    frames.push({ position, rotation });
  }
  return frames;
}

// Return the unit normals at the three corners of each face.
function computeCornerNormals(vertices, faces, isSmooth) {
  const faceNormals = faces.map(([a, b, c]) =>
    normalize(cross(addScaled(vertices[b], vertices[a], -1), addScaled(vertices[c], vertices[a], -1))));
  if (!isSmooth) return faceNormals.map((normal) => [normal, normal, normal]);
  const sums = vertices.map(() => [0, 0, 0]);
  for (const [index, face] of faces.entries()) {
    for (const vertex of face) sums[vertex] = addScaled(sums[vertex], faceNormals[index]);
  }
  return faces.map((face) => face.map((vertex) => normalize(sums[vertex])));
}

// An orthographic camera with +z up, for an image of `width` by `height` pixels.
class Camera {
  constructor({ azimuth_deg, elevation_deg, target, view_height }, width, height) {
    const azimuth = toRadians(azimuth_deg), elevation = toRadians(elevation_deg), cosine = Math.cos(elevation);
    const right = [-Math.sin(azimuth), Math.cos(azimuth), 0];
    const forward = [-Math.cos(azimuth) * cosine, -Math.sin(azimuth) * cosine, -Math.sin(elevation)];
    this.axes = [right, cross(forward, right), forward];
    this.target = target;
    this.scale = height / view_height;
    this.center = [width / 2, height / 2, 0];
  }

  // Return x, y and depth in pixels of a world `point`.
  projectPoint(point) {
    const offset = addScaled(point, this.target, -1);
    return addScaled(this.center, this.axes.map((axis) => dot(axis, offset)), this.scale);
  }

  // The same for `vertices` in a body's `frame`. With `groundHeight`, they are first moved vertically onto the ground.
  projectVertices(vertices, { position, rotation }, groundHeight = null) {
    const isOnGround = groundHeight !== null;
    const [x, y, depth] = this.projectPoint(isOnGround ? position.with(2, groundHeight) : position);
    const [right, down, forward] = this.axes.map((axis) =>
      rotateInversely(rotation, isOnGround ? axis.with(2, 0) : axis).map((value) => value * this.scale));
    return vertices.map((vertex) => [x + dot(right, vertex), y + dot(down, vertex), depth + dot(forward, vertex)]);
  }
}

// Return the convex hull of `points` in the image plane, by Andrew's monotone chain algorithm.
function computeConvexHull(points) {
  const isLeftTurn = (a, b, c) => (b[0] - a[0]) * (c[1] - a[1]) > (b[1] - a[1]) * (c[0] - a[0]);
  function computeChain(sortedPoints) {
    const chain = [];
    for (const point of sortedPoints) {
      while (chain.length > 1 && !isLeftTurn(chain.at(-2), chain.at(-1), point)) chain.pop();
      chain.push(point);
    }
    return chain.slice(0, -1);
  }
  const sortedPoints = points.toSorted((a, b) => a[0] - b[0] || a[1] - b[1]);
  return [...computeChain(sortedPoints), ...computeChain(sortedPoints.toReversed())];
}
