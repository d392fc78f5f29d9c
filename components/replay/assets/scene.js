// Top view of the gripper. Coordinates are in millimeters.

const GOAL_POINTER_MM = 16, MARGIN_MM = 6;

// A pose lists x and y of each link's end, then the object's x, y and angle. `position` is a fractional step;
// poses are interpolated linearly, and the angle along the shortest arc.
function interpolatePose(poses, position) {
  const from = poses[Math.floor(position)], to = poses[Math.ceil(position)];
  return to && from.map((value, index) => {
    const delta = to[index] - value;
    const wrappedDelta = index === from.length - 1 ? ((delta + 540) % 360) - 180 : delta;
    return value + wrappedDelta * (position % 1);
  });
}

function getFingerPoints(scene, pose) {
  const ends = pose.slice(0, -3);
  return scene.fingers.map((finger) => [finger.base, ...Array.from({ length: finger.links }, () => ends.splice(0, 2))]);
}

function drawObject(scene, pose, style, pointerColor) {
  const shapes = scene.outlines.map((outline) => createSvg("polygon", { points: formatPoints(outline), ...style }));
  const length = scene.has_angle_goal ? scene.pointer_mm : 0;
  const pointer = createSvg("line", { x2: length, stroke: getColor(pointerColor), "stroke-width": length ? 1.6 : 4 });
  return createSvg("g", { class: "object", transform: formatTransform(pose.slice(-3)) }, ...shapes, pointer);
}

function drawRecorded(scene, pose) {
  const fingers = getFingerPoints(scene, pose).flatMap((points, index) => [
    createSvg("polyline", {
      class: "finger", points: formatPoints(points),
      stroke: getColor("finger"), "stroke-width": scene.fingers[index].width,
    }),
    ...points.slice(0, -1).map(([cx, cy]) => createSvg("circle", { cx, cy, r: 3, fill: getColor("card") })),
  ]);
  const style = { fill: getColor("object"), stroke: getColor("object"), "stroke-width": 0.3 };  // Hides polygon seams.
  return createSvg("g", { class: "recorded" }, drawObject(scene, pose, style, "text"), ...fingers);
}

function drawOutline(scene, pose, role, opacity) {
  const style = { fill: "none", stroke: getColor(role), "stroke-width": 0.7 };
  const fingers = getFingerPoints(scene, pose).map((points) =>
    createSvg("polyline", { points: formatPoints(points), ...style }));
  return createSvg("g", { class: role, opacity }, drawObject(scene, pose, style, role), ...fingers);
}

function drawGoal(scene) {
  const style = { stroke: getColor("goal"), "stroke-width": 1.2, fill: getColor("goal"), "fill-opacity": 0.2 };
  const length = scene.radius_mm + GOAL_POINTER_MM;
  const pointer = [
    createSvg("line", { x2: length, ...style }),
    createSvg("circle", { cx: length, r: 3.5, fill: getColor("goal") }),
  ];
  const goalRegion = createSvg("circle", { r: scene.goal_radius_mm, ...style });
  const shapes = [...(scene.has_angle_goal ? pointer : []), ...(scene.goal_radius_mm ? [goalRegion] : [])];
  return createSvg("g", { class: "goal", transform: formatTransform(scene.goal) }, ...shapes);
}

// Return the bounding box of all measured poses in `scenes`, so that the view is the same for every episode.
function computeViewBox(scenes) {
  let left = Infinity, right = -Infinity, bottom = Infinity, top = -Infinity;
  function includeCircle([x, y], radius) {
    left = Math.min(left, x - radius - MARGIN_MM);
    right = Math.max(right, x + radius + MARGIN_MM);
    bottom = Math.min(bottom, y - radius - MARGIN_MM);
    top = Math.max(top, y + radius + MARGIN_MM);
  }
  for (const scene of scenes) {
    for (const pose of [...scene.poses, ...(scene.replayed ?? [])]) {
      includeCircle(pose.slice(-3), scene.radius_mm);
      getFingerPoints(scene, pose).forEach((points, index) => {
        for (const point of points) includeCircle(point, scene.fingers[index].width / 2);
      });
    }
    const goalRadius = scene.has_angle_goal ? scene.radius_mm + GOAL_POINTER_MM : scene.goal_radius_mm;
    if (scene.goal) includeCircle(scene.goal, goalRadius);
  }
  return [left, -top, right - left, top - bottom].join(" ");
}

function drawScene(target, scene, position) {
  const replayed = scene.replayed && interpolatePose(scene.replayed, position);
  const predicted = scene.predicted?.[Math.ceil(position) - 1] ?? [];
  target.replaceChildren(createSvg(
    "g", { transform: "scale(1 -1)" },
    drawRecorded(scene, interpolatePose(scene.poses, position)),
    ...predicted.map((pose) => drawOutline(scene, pose, "predicted", 0.4)),
    ...(replayed ? [drawOutline(scene, replayed, "replayed", 1)] : []),
    ...(scene.goal ? [drawGoal(scene)] : []),
  ));
}
