# The gripper of Valencia et al. with its valve. Millimeters and degrees, seen from above.
name: paper-valve
fingers:
  - base_mm: [31.5, 0]
    base_marker: 0
    joints:
      - {servo: XL-320, id: 1, sign: 1, offset_deg: -60, range_deg: [27.98, 145.28], home_deg: 30.91,
         link_mm: 62, marker: {id: 2, along_mm: 62}}
      - {servo: XL-320, id: 2, sign: -1, offset_deg: 150, range_deg: [-55.28, 62.02], home_deg: 59.09,
         link_mm: 45, marker: {id: 4, along_mm: 32.5, across_mm: -15.5}}
  - base_mm: [-31.5, 0]
    base_marker: 1
    joints:
      - {servo: XL-320, id: 3, sign: 1, offset_deg: -60, range_deg: [27.98, 145.28], home_deg: 142.35,
         link_mm: 62, marker: {id: 3, along_mm: 62}}
      - {servo: XL-320, id: 4, sign: -1, offset_deg: 150, range_deg: [-55.28, 62.02], home_deg: -52.35,
         link_mm: 45, marker: {id: 5, along_mm: 32.5, across_mm: 15.5}}
object: {kind: valve, marker: 6, centre_mm: [0, 75], arms: 4, arm_length_mm: 40, arm_width_mm: 17}
motion: {speed_deg_s: 66.6, torque_fraction: 0.098}
symmetry: {mirror: true, object_turns: 4}
