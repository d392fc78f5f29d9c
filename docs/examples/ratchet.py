"""A custom driver. Put this file beside a copy of the valve's rig file, and add `driver: ratchet:Ratchet` to the copy.

Replace its toy dynamics with your servos, ROS node or simulator. Here, the valve rotates with the first joint while the
second joint's angle is positive.
"""

import cmath
import math

import numpy as np

from griplab.components.rig.protocol import Reading


class Ratchet:
    def __init__(self, spec):
        self.spec = spec  # The parsed rig file. Connect to your robot here.
        self.joints_deg = np.array([joint.home_deg for joint in spec.joints])
        self.valve_deg = 0.0

    def reset(self, seed):
        self.joints_deg = np.array([joint.home_deg for joint in self.spec.joints])
        return self.measure(duration_s=2.0)

    def move(self, goals_deg, meanwhile):
        deltas_deg = goals_deg - self.joints_deg
        self.joints_deg = goals_deg  # Send the goals to the servos here.
        meanwhile()  # griplab trains during the motion. Afterward, wait until the robot is at rest.
        if goals_deg[1] > 0:
            self.valve_deg += deltas_deg[0]
        return self.measure(duration_s=np.abs(deltas_deg).max() / self.spec.motion.speed_deg_s)

    def health(self):
        return {"valve_turns": self.valve_deg / 360}

    def close(self):
        pass  # Disable torque here.

    def measure(self, duration_s):
        """Return a reading with x_mm, y_mm and angle_deg of each base, then each joint's marker, then the object."""
        markers = [(*finger.base_mm, 0) for finger in self.spec.fingers]
        angles_deg = iter(self.joints_deg)
        for finger in self.spec.fingers:
            origin_mm, heading_deg = complex(*finger.base_mm), 0
            for joint in finger.joints:
                heading_deg += next(angles_deg)
                direction = cmath.rect(1, math.radians(heading_deg))
                marker_mm = origin_mm + direction * complex(joint.marker.along_mm, joint.marker.across_mm)
                markers.append((marker_mm.real, marker_mm.imag, heading_deg))
                origin_mm += direction * joint.link_mm
        markers.append((*self.spec.object.centre_mm, self.valve_deg))
        return Reading(np.array(markers), duration_s, sensors={"servo_deg": self.joints_deg})
