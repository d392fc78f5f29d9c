"""The emulated servos and physics of a planar gripper."""

from typing import Any

import numpy as np

from ..gripper_spec import GripperSpec
from ..simulator import PlanarSimulator
from .faults import UNDERSHOOT_TICKS
from .robot import EmulatedRobot

STUCK_SHIFT_MM = (0, 45)


class EmulatedGripper(EmulatedRobot[PlanarSimulator]):
    """The planar gripper `spec`. `rng` sets the initial valve angle."""

    def __init__(self, spec: GripperSpec, baud: int, rng: np.random.Generator) -> None:
        self.spec, simulator = spec, PlanarSimulator(spec)
        self._home_ticks = [joint.to_ticks(joint.home_deg) for joint in spec.joints]
        self._object_start_m = simulator.model.body("object").pos.copy()
        if spec.object.is_hinged:
            simulator.set_state(simulator.home_deg, np.array([0, 0, rng.uniform(-180, 180)]))
        super().__init__(spec, baud, simulator)

    @property
    def is_moving(self) -> bool:
        """Whether any servo with torque enabled is more than `UNDERSHOOT_TICKS` from its goal."""
        position_errors = (servo.shaft_goal_ticks - servo.shaft_ticks for servo in self.servos if servo.torque_fraction)
        return any(abs(error) > UNDERSHOOT_TICKS for error in position_errors)

    def get_ground_truth(self) -> dict[str, Any]:
        """Return the true `markers` (x_mm, y_mm, angle_deg each) and `servo_deg`."""
        return {"markers": self.simulator.get_markers().tolist(), "servo_deg": self.simulator.get_servos_deg().tolist()}

    def inject_faults(self, changes: dict[str, object]) -> None:
        if not self.spec.object.is_hinged:
            shift_m = np.array([*STUCK_SHIFT_MM, 0]) / 1000 if self.faults.with_changes(changes).cube_stuck else 0
            self.simulator.model.body("object").pos = self._object_start_m + shift_m
        super().inject_faults(changes)

    def apply_control_tables(self) -> None:
        """Also return a tethered object when the goals change to the home pose."""
        goal_ticks = [servo.shaft_goal_ticks for servo in self.servos]
        if not self.spec.object.is_hinged and self._goal_ticks != goal_ticks == self._home_ticks:
            self.simulator.reset_tethered_object()
        super().apply_control_tables()

    def _get_loads(self) -> np.ndarray:
        return self.simulator.get_loads()
