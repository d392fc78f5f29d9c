# A claw with three two-joint fingers over a three-armed valve. Angles in degrees.
name: builtin-claw
model: claw.xml
control_period_s: 0.1
joints:
  - {name: swing1, range_deg: [-25, 25], home_deg: 0}
  - {name: bend1, range_deg: [-15, 45], home_deg: 36}
  - {name: swing2, range_deg: [-25, 25], home_deg: 0}
  - {name: bend2, range_deg: [-15, 45], home_deg: 36}
  - {name: swing3, range_deg: [-25, 25], home_deg: 0}
  - {name: bend3, range_deg: [-15, 45], home_deg: 36}
object: {joint: valve}
motion: {speed_deg_s: 120}
