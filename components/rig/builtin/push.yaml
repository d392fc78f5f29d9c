# A three-joint arm that pushes a cube on a table. Millimeters and degrees.
name: builtin-arm
model: arm.xml
control_period_s: 0.1
joints:
  - {name: pan, range_deg: [-45, 45], home_deg: 0}
  - {name: shoulder, range_deg: [-60, -5], home_deg: -47}
  - {name: elbow, range_deg: [60, 156], home_deg: 120}
object: {body: cube, centre_mm: [230, 0]}
motion: {speed_deg_s: 60}
