"""Moves and resets of a planar gripper, measured by its camera. Runs in the driver process."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ..gripper_spec import GripperSpec
from ..protocol import Reading, SpoiledStep
from .client import CoolingStatus
from .controller import MAX_MOVE_OVERRUN_S, ServoController
from .servos.bus import DeviceLock
from .servos.chain import ServoState
from .servos.speed import describe_speed_problem
from .vision.tracker import MarkerTracker

JAM_MIN_COMMAND_DEG = 10
"""A move counts towards jam detection only if the commanded rotation exceeds this."""


class Gripper(ServoController[GripperSpec, Reading]):
    """The servo chain and marker tracker of a planar gripper."""

    def __init__(
        self,
        spec: GripperSpec,
        lock: DeviceLock,
        check_interrupt: Callable[[], None],
        notify: Callable[[str | CoolingStatus], None],
    ) -> None:
        super().__init__(spec, lock, check_interrupt, notify)
        self.tracker = MarkerTracker(spec, check_interrupt)
        self._counts["move_timeouts"] = 0
        self._is_object_displaced = False

    def get_health(self) -> dict[str, float]:
        """Also return the camera's fault counters."""
        return super().get_health() | {name: float(value) for name, value in self.tracker.get_health().items()}

    def move_to(self, goals_deg: Sequence[float], timeout_s: float) -> float:
        """Move until all servos reach `goals_deg` or `timeout_s` expires, then hold. Return the travel time in s."""
        start_states = self.chain.poll()
        started_s = self.clock.get_time_s()
        goals_deg = self.chain.set_goals(goals_deg)
        for _ in self.clock.iterate_cycles(timeout_s):
            states = self.chain.poll()
            errors_deg = [abs(state.angle_deg - goal) for state, goal in zip(states, goals_deg, strict=True)]
            if max(errors_deg) < self.spec.motion.tolerance_deg:
                break
        else:
            self._counts["move_timeouts"] += 1
        self.chain.set_goals([state.angle_deg for state in states])
        travel_s = self.clock.get_time_s() - started_s
        self._check_for_jams(start_states, states, goals_deg, self.spec.motion.tolerance_deg, JAM_MIN_COMMAND_DEG)
        return travel_s

    def _finish_opening(self) -> None:
        self.tracker.open()
        for model in sorted({joint.servo for joint in self.spec.joints}):
            if message := describe_speed_problem(model, self.spec):
                self._notify(message)

    def _verify_angles(self, angles_deg: list[float]) -> None:
        self.tracker.verify_joint_angles(angles_deg)

    def _park(self) -> None:
        """A planar gripper does not fall."""

    def _move_once(self, goals_deg: Sequence[float]) -> Reading:
        motion = self.spec.motion
        travel_s = self.move_to(goals_deg, motion.timeout_s)
        if travel_s > motion.timeout_s + MAX_MOVE_OVERRUN_S:
            raise SpoiledStep(
                f"The servo bus stalled: a move took {travel_s:.1f} s, but motion.timeout_s is {motion.timeout_s:g}. "
                "Check the cables."
            )
        return self._measure(self.hold_position(motion.settle_s), travel_s)

    def _reset_once(self) -> Reading:
        self.prepare(verify_angles=not self._has_enabled_torque)
        motion, object_spec = self.spec.motion, self.spec.object
        if self._is_object_displaced:
            self.move_to(self.spec.spread_deg, motion.home_timeout_s)
            self.hold_position(motion.home_rest_s)
        travel_s = self.move_to(self.home_deg, motion.home_timeout_s)
        reading = self._measure(self.hold_position(motion.home_rest_s), travel_s)
        displacement_mm = math.dist(reading.markers[-1, :2], object_spec.centre_mm)
        max_displacement_mm = self.spec.required_hardware.safety.cube_return_mm
        self._is_object_displaced = not object_spec.is_hinged and displacement_mm > max_displacement_mm
        if self._is_object_displaced:
            raise SpoiledStep(
                f"The {object_spec.kind} is {displacement_mm:.0f} mm from its start position; "
                f"hardware.safety.cube_return_mm is {max_displacement_mm:g}. Free it and check its tether."
            )
        return reading

    def _measure(self, states: list[ServoState], travel_s: float) -> Reading:
        servos_deg = [state.angle_deg for state in states]
        markers, picture = self.tracker.measure(servos_deg)
        sensors = {"servo_deg": np.array(servos_deg), **self._get_sensors(states), "travel_s": np.array([travel_s])}
        frame_jpeg = picture.jpeg if self.spec.required_hardware.record_frames else None
        return Reading(markers, 0, sensors, frame_jpeg, picture)  # `_run_timed` sets the duration.
