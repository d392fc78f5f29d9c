# The gripper of Valencia et al. with its cube. Millimeters and degrees, seen from above.
name: paper-cube
fingers:
  - base_mm: [31.5, 0]
    base_marker: 0
    joints:
      - {servo: XL-320, id: 1, sign: 1, offset_deg: -60, range_deg: [27.98, 145.28], home_deg: 89.56,
         link_mm: 62, marker: {id: 2, along_mm: 62}}
      - {servo: XL-320, id: 2, sign: -1, offset_deg: 150, range_deg: [-55.28, 62.02], home_deg: 11.58,
         link_mm: 45, marker: {id: 4, along_mm: 32.5, across_mm: -15.5}}
  - base_mm: [-31.5, 0]
    base_marker: 1
    joints:
      - {servo: XL-320, id: 3, sign: 1, offset_deg: -60, range_deg: [27.98, 145.28], home_deg: 84.28,
         link_mm: 62, marker: {id: 3, along_mm: 62}}
      - {servo: XL-320, id: 4, sign: -1, offset_deg: 150, range_deg: [-55.28, 62.02], home_deg: 0.44,
         link_mm: 45, marker: {id: 5, along_mm: 32.5, across_mm: 15.5}}
object: {kind: cube, marker: 6, centre_mm: [0, 85], side_mm: 50}
motion: {speed_deg_s: 106.6, torque_fraction: 0.156, home_timeout_s: 1.2}
symmetry: {mirror: true, object_turns: 4}
