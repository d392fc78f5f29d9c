"""A custom driver for a rig with `model:` and an object on a hinge. Add `driver: toy_claw:ToyClaw` to the rig file.

Replace its toy dynamics with your servos, ROS node or simulator. Here, each joint covers 80 % of the distance to its
goal in one control period, and the valve rotates with the first joint while the second is below its home angle.
"""

import time

import numpy as np

from griplab.components.rig.protocol import JointReading


class ToyClaw:
    def __init__(self, spec):
        self.spec = spec  # The parsed rig file. Connect to your robot here.
        self.home_deg = np.array([joint.home_deg for joint in spec.joints])
        self.rng = np.random.default_rng(0)

    def reset(self, seed):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.joints_deg = self.home_deg.copy()  # Move home here, and wait until the robot is at rest.
        self.valve_deg = self.rng.uniform(-60, 60)  # Then rotate the valve to its start angle.
        self.period_end_s = -np.inf
        return JointReading(self.joints_deg, [self.valve_deg], duration_s=1.0)

    def move(self, goals_deg, meanwhile):
        period_s, now_s = self.spec.control_period_s, time.monotonic()
        # A period starts where the last one ended, so that delays do not accumulate, unless this goal is late.
        start_s = self.period_end_s if now_s < self.period_end_s + period_s / 2 else now_s
        self.period_end_s = start_s + period_s
        deltas_deg = 0.8 * (goals_deg - self.joints_deg)  # Send the goals to the servos here.
        meanwhile()
        if not self.spec.simulated:
            time.sleep(max(0, self.period_end_s - time.monotonic()))
        self.joints_deg = self.joints_deg + deltas_deg  # Read the joints and the valve here.
        if self.joints_deg[1] < self.home_deg[1]:
            self.valve_deg += deltas_deg[0]  # Count whole revolutions too: do not wrap this angle.
        return JointReading(self.joints_deg, [self.valve_deg], duration_s=period_s)

    def health(self):
        return {}

    def close(self):
        pass  # Park the robot if it could fall, then disable torque.
