# ROBEL's D'Claw with the joint ranges, start pose and step limit of DClawTurnRandom.
name: dclaw
model: ../../../shared/data/dclaw/dclaw/assets/dclaw3xh_valve3_v0.xml
control_period_s: 0.1
joints:
  - {name: FFJ10, range_deg: [-27.5, 27.5], home_deg: 0}
  - {name: FFJ11, range_deg: [-60, 60], home_deg: -60}
  - {name: FFJ12, range_deg: [-90, 90], home_deg: 60}
  - {name: MFJ20, range_deg: [-27.5, 27.5], home_deg: 0}
  - {name: MFJ21, range_deg: [-60, 60], home_deg: -60}
  - {name: MFJ22, range_deg: [-90, 90], home_deg: 60}
  - {name: THJ30, range_deg: [-27.5, 27.5], home_deg: 0}
  - {name: THJ31, range_deg: [-60, 60], home_deg: -60}
  - {name: THJ32, range_deg: [-90, 90], home_deg: 60}
object: {joint: valve_OBJRx}
motion: {speed_deg_s: 120}
