// The 3D view of a rig with a model. Dragging orbits the camera, and a double click resets it.

const ORBIT_DEG_PER_PX = 0.4, GRID_HALF_CELL_COUNT = 28, RING_SEGMENT_COUNT = 48;

// As `interpolatePose`, for the poses of `computeBodyFrames`.
function interpolateModelPose(model, poses, position) {
  const from = poses[Math.floor(position)], to = poses[Math.ceil(position)];
  if (!to) return null;
  const deltas = addScaled(to, from, -1);
  if (model.is_hinged) {
    deltas[deltas.length - 1] -= 360 * Math.round(deltas.at(-1) / 360);
  } else if (from.slice(-4).reduce((sum, value, index) => sum + value * to.at(index - 4), 0) < 0) {
    deltas.splice(-4, 4, ...addScaled(deltas.slice(-4), to.slice(-4), -2));  // -q is the same rotation as q.
  }
  return addScaled(from, deltas, position % 1);
}

function decodeModel(model) {
  const faceLists = model.face_lists.map(splitTriples);
  function decodePart(part) {
    const vertices = splitTriples(part.vertices), faces = faceLists[part.face_list];
    return { ...part, vertices, faces, normals: computeCornerNormals(vertices, faces, part.is_smooth) };
  }
  return { ...model, parts: model.parts.map(decodePart), goal_parts: model.goal_parts.map(decodePart) };
}

class ModelView {
  constructor(canvas, models) {
    this.canvas = canvas;
    this.context = canvas.getContext("2d");
    this.layer = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
    this.rasterizer = new Rasterizer(canvas.width, canvas.height);
    this.models = models.map(decodeModel);
    this.orbit = null;
    canvas.onpointerdown = (event) => canvas.setPointerCapture(event.pointerId);
    canvas.onpointermove = (event) => {
      if (!event.buttons) return;
      const { azimuth_deg, elevation_deg } = this.orbit ?? this.model.camera;
      this.setOrbit({
        azimuth_deg: azimuth_deg - event.movementX * ORBIT_DEG_PER_PX,
        elevation_deg: Math.max(0, Math.min(90, elevation_deg + event.movementY * ORBIT_DEG_PER_PX)),
      });
    };
    canvas.ondblclick = () => this.setOrbit(null);
    matchMedia("(prefers-color-scheme: dark)").onchange = () => this.scene && this.drawScene(this.scene, this.position);
  }

  setOrbit(orbit) {
    this.orbit = orbit;
    this.drawScene(this.scene, this.position);
  }

  drawScene(scene, position) {
    const model = this.models[scene.model], { width, height } = this.canvas;
    const camera = new Camera({ ...model.camera, ...this.orbit }, width, height);
    Object.assign(this, { scene, position, model, camera });
    const pose = interpolateModelPose(model, scene.poses, position), frames = computeBodyFrames(model, pose);
    const computeObjectFrames = (objectPose) =>
      computeBodyFrames(model, [...pose.slice(0, -objectPose.length), ...objectPose]);

    this.context.clearRect(0, 0, width, height);
    this.drawGrid();
    this.fillPath(this.traceParts(model.parts, frames, model.ground_height), "black", 0.16);
    if (scene.goal_radius_mm && scene.goal) this.drawGoalRing(scene.goal, scene.goal_radius_mm);
    this.drawParts(frames);
    if (scene.goal) {
      const path = this.traceParts(model.goal_parts, computeObjectFrames(scene.goal));
      this.fillPath(path, this.resolveColor("goal"), model.is_hinged ? 0.9 : 0.45);
    }
    for (const objectPose of scene.predicted?.[Math.ceil(position) - 1] ?? []) {
      this.strokePath(this.traceParts(model.goal_parts, computeObjectFrames(objectPose)), "predicted", 0.5);
    }
    const replayedPose = scene.replayed && interpolateModelPose(model, scene.replayed, position);
    if (replayedPose) {
      const replayedFrames = computeBodyFrames(model, replayedPose);
      this.drawSilhouette(model.parts.filter((part) => part.is_robot), replayedFrames, "replayed");
      this.strokePath(this.traceParts(model.goal_parts, replayedFrames), "replayed");
    }
  }

  drawParts(frames) {
    const { ambient, directions } = this.model.light, { axes } = this.camera;
    const worldLights = directions.map((light) =>
      axes.reduce((sum, axis, index) => addScaled(sum, axis, light[index]), [0, 0, 0]));
    this.rasterizer.clear();
    for (const part of this.model.parts) {
      const frame = frames[part.body], points = this.camera.projectVertices(part.vertices, frame);
      const lights = worldLights.map((light) => rotateInversely(frame.rotation, light));
      const computeIntensity = (normal) =>
        lights.reduce((sum, light) => sum + Math.max(0, dot(normal, light)), ambient);
      part.faces.forEach((face, index) => {
        const corners = face.map((vertex) => points[vertex]);
        this.rasterizer.drawTriangle(corners, part.normals[index].map(computeIntensity), part.color);
      });
    }
    this.layer.putImageData(this.rasterizer.image, 0, 0);
    this.context.globalAlpha = 1;
    this.context.drawImage(this.layer.canvas, 0, 0);
  }

  drawGrid() {
    const { grid_spacing: spacing, ground_height: z, camera: { target } } = this.model, path = new Path2D();
    const [centerX, centerY] = target.map((value) => Math.round(value / spacing) * spacing);
    const extent = GRID_HALF_CELL_COUNT * spacing;
    const projectOffset = ([x, y]) => this.camera.projectPoint([centerX + x, centerY + y, z]);
    const addLine = (...ends) => tracePolygon(path, ends.map(projectOffset));
    for (let offset = -extent; offset <= extent; offset += spacing) {
      addLine([offset, -extent], [offset, extent]);
      addLine([-extent, offset], [extent, offset]);
    }
    this.strokePath(path, "muted", 0.3, 1);
  }

  drawGoalRing([x, y], radius) {
    const z = this.model.ground_height;
    const points = Array.from({ length: RING_SEGMENT_COUNT }, (_, index) => {
      const angle = (2 * Math.PI * index) / RING_SEGMENT_COUNT;
      return this.camera.projectPoint([x + radius * Math.cos(angle), y + radius * Math.sin(angle), z]);
    });
    this.strokePath(tracePolygon(new Path2D(), points), "goal");
  }

  // Outline the union of `parts`: stroke each one, then erase what any of them covers.
  drawSilhouette(parts, frames, colorName) {
    const { layer } = this, path = this.traceParts(parts, frames);
    layer.reset();
    Object.assign(layer, { strokeStyle: this.resolveColor(colorName), lineWidth: 5, lineJoin: "round" });
    layer.stroke(path);
    layer.globalCompositeOperation = "destination-out";
    layer.fill(path);
    this.context.globalAlpha = 1;
    this.context.drawImage(layer.canvas, 0, 0);
  }

  // Return a path that covers `parts` in the image or, with `groundHeight`, their shadows.
  traceParts(parts, frames, groundHeight = null) {
    const path = new Path2D();
    for (const part of parts) {
      const points = this.camera.projectVertices(part.vertices, frames[part.body], groundHeight);
      tracePolygon(path, computeConvexHull(points));
    }
    return path;
  }

  fillPath(path, color, opacity) {
    Object.assign(this.context, { fillStyle: color, globalAlpha: opacity });
    this.context.fill(path);
  }

  strokePath(path, colorName, opacity = 1, lineWidth = 2.5) {
    Object.assign(this.context, { strokeStyle: this.resolveColor(colorName), lineWidth, globalAlpha: opacity });
    this.context.stroke(path);
  }

  // A canvas does not evaluate CSS variables.
  resolveColor(name) {
    this.canvas.style.color = getColor(name);
    return getComputedStyle(this.canvas).color;
  }
}

function tracePolygon(path, points) {
  points.forEach(([x, y], index) => (index ? path.lineTo(x, y) : path.moveTo(x, y)));
  path.closePath();
  return path;
}
