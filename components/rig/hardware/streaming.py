"""Streamed goals, resets and parking of a rig with `model:` on Dynamixel servos. Runs in the driver process."""

import random
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from ...errors import UserError
from ..goal_limits import limit_streamed_goals
from ..model_spec import ModelRigSpec
from ..protocol import JointReading, SpoiledStep
from .client import CoolingStatus
from .controller import MAX_MOVE_OVERRUN_S, MAX_OUTSIDE_RANGE_DEG, ServoController
from .parking import PARKING_TIMEOUT_S, ParkingPath, get_slow_speed_deg_s
from .servos.bus import DeviceLock, format_servo_ids
from .servos.chain import ServoState
from .servos.speed import describe_streaming_speed_problem
from .wiring import HINGE_START_RANGE_DEG

MAX_GOAL_LATENCY = 0.5
"""A goal that arrives later than this fraction of a control period after the last reading starts a new period."""
ARRIVAL_TOLERANCE_DEG = 10
"""Proportional control leaves an error under load, so only a larger one means that a servo is blocked."""
REST_TOLERANCE_DEG = 0.3
REST_CYCLE_COUNT = 4
JAM_MIN_COMMAND_DEG = 5
JAM_TOLERANCE_DEG = 1
"""A jammed link still moves by its backlash."""
SPEED_ROUNDING_DEG_S = 1
"""Added to each joint's speed, so that rounding it to register units cannot make the joint arrive late."""


class StreamingRobot(ServoController[ModelRigSpec, JointReading]):
    """The joints of a rig with `model:`, and the servo that measures and resets its object.

    Args:
        parking_path: The poses to pass before torque is deliberately disabled. Empty if the robot does not fall.
    """

    def __init__(
        self,
        spec: ModelRigSpec,
        lock: DeviceLock,
        check_interrupt: Callable[[], None],
        notify: Callable[[str | CoolingStatus], None],
        parking_path: ParkingPath,
    ) -> None:
        super().__init__(spec, lock, check_interrupt, notify)
        self._parking_path = parking_path
        self._remaining_poses: deque[Sequence[float]] = deque(parking_path)
        self._object_servo = self.chain.servos[-1]
        self._random, self._start_angle_deg = random.Random(0), 0.0
        self._deadline_s: float | None = None
        """The end of the last control period. None before an episode's first move."""
        self._reading_s = 0.0
        self._counts["late_goals"] = 0

    def reset(self, seed: int | None = None) -> JointReading:
        """Also rotate the object to a random start angle. `seed` reseeds the generator of those angles."""
        if seed is not None:
            self._random.seed(seed)
        self._start_angle_deg = self._random.uniform(-HINGE_START_RANGE_DEG, HINGE_START_RANGE_DEG)
        return super().reset()

    def _finish_opening(self) -> None:
        if self._parking_path:
            check_torque_off(self._states)
        self._verify_angles([state.angle_deg for state in self._states])
        for message in dict.fromkeys(filter(None, map(describe_streaming_speed_problem, self.chain.joints))):
            self._notify(message)

    def _verify_angles(self, angles_deg: list[float]) -> None:
        if error := find_range_error(self.spec, angles_deg[:-1]):
            raise SpoiledStep(error)

    def _reset_once(self) -> JointReading:
        self._deadline_s, motion = None, self.spec.motion
        was_released = self.prepare(verify_angles=True)
        self._remaining_poses = deque(self._parking_path)
        # A wrong sign or offset first shows in this move, so it is slow.
        speed_deg_s = get_slow_speed_deg_s(self.spec) if was_released else motion.speed_deg_s
        if error := self._move_to_pose(self.home_deg, speed_deg_s, motion.home_timeout_s):
            raise SpoiledStep(f"{error} Free it, or check its sign and offset_deg.")
        self._reset_object()
        self.chain.set_speed_limits(self.chain.read_max_speeds_deg_s())  # As in the twin, a streamed goal is a step.
        return self._measure(self.hold_position(0))

    def _reset_object(self) -> None:
        servo, goal_deg = self._object_servo, self._start_angle_deg
        self.chain.enable_servo(servo, goal_deg)  # This resets its position to a single revolution.
        travel_s = abs(self.hold_position(0)[-1].angle_deg - goal_deg) / servo.speed_deg_s
        angle_deg = self._wait_for_rest(travel_s, self.spec.motion.home_timeout_s)[-1].angle_deg
        self.chain.disable_servo(servo)
        if abs(angle_deg - goal_deg) > ARRIVAL_TOLERANCE_DEG:
            self._park()
            raise SpoiledStep(
                f"The object (servo {servo.id}) stopped at {angle_deg:.0f} degrees instead of its start angle of "
                f"{goal_deg:.0f}. Check that it rotates freely with the joints at home_deg."
            )

    def _move_to_pose(self, goals_deg: Sequence[float], speed_deg_s: float, timeout_s: float) -> str | None:
        """Move all joints so that they arrive together. Return a description of the joint that did not arrive."""
        distances_deg = np.abs(np.subtract(goals_deg, _get_joints_deg(self.hold_position(0))))
        travel_s = float(distances_deg.max()) / speed_deg_s
        speeds_deg_s = speed_deg_s * distances_deg / max(distances_deg.max(), 1) + SPEED_ROUNDING_DEG_S
        self.chain.set_speed_limits(np.minimum(speeds_deg_s, speed_deg_s).tolist())
        self.chain.set_goals(goals_deg)
        joints_deg = _get_joints_deg(self._wait_for_rest(travel_s, timeout_s))
        index = int(np.abs(np.subtract(goals_deg, joints_deg)).argmax())
        if abs(goals_deg[index] - joints_deg[index]) <= ARRIVAL_TOLERANCE_DEG:
            return None
        joint = self.spec.joints[index]
        return (
            f"The joint {joint.name!r} (servo {joint.id}) stopped at {joints_deg[index]:.0f} degrees instead of "
            f"{goals_deg[index]:.0f}."
        )

    def _wait_for_rest(self, travel_s: float, timeout_s: float) -> list[ServoState]:
        """Poll for `travel_s`, then until no servo moves or `timeout_s` has passed. Return the last states."""
        self.hold_position(travel_s)
        history: deque[list[float]] = deque(maxlen=REST_CYCLE_COUNT)
        for _ in self.clock.iterate_cycles(timeout_s):
            self._states = self.chain.poll()
            history.append([state.angle_deg for state in self._states])
            if len(history) == REST_CYCLE_COUNT and np.ptp(history, axis=0).max() < REST_TOLERANCE_DEG:
                break
        return self._states

    def _park(self) -> None:
        if not (self._remaining_poses and self.chain.is_torque_enabled):
            return
        with suppress(SpoiledStep):
            self.chain.disable_servo(self._object_servo)  # A reset may have been interrupted.
            while self._remaining_poses:
                if self._move_to_pose(self._remaining_poses[0], get_slow_speed_deg_s(self.spec), PARKING_TIMEOUT_S):
                    break  # The path is blocked.
                self._remaining_poses.popleft()
        self._remaining_poses.clear()

    def _get_move_start_s(self) -> float:
        is_streaming = self._deadline_s is not None and self.chain.is_torque_enabled
        return self._reading_s if is_streaming else self.clock.get_time_s()

    def _move_once(self, goals_deg: Sequence[float]) -> JointReading:
        period_s, start_s = self.spec.control_period_s, self._deadline_s
        if start_s is None or self.clock.get_time_s() > start_s + MAX_GOAL_LATENCY * period_s:
            self._counts["late_goals"] += start_s is not None
            self._states, start_s = self.chain.poll(), self.clock.get_time_s()  # The last reading is outdated.
        start_states = self._states[:-1]
        goals_deg = self.chain.set_goals(limit_streamed_goals(self.spec, goals_deg, _get_joints_deg(self._states)))
        self._deadline_s = deadline_s = start_s + period_s
        for _ in self.clock.iterate_until(deadline_s):
            self.chain.poll()
        self._states, self._reading_s = self.chain.poll(), self.clock.get_time_s()
        if (overrun_s := self._reading_s - deadline_s) > MAX_MOVE_OVERRUN_S:
            self._park()
            raise SpoiledStep(
                f"The servo bus or the computer stalled: a reading was {overrun_s:.1f} s late, but control_period_s is "
                f"{period_s:g}. Check the cables."
            )
        self._check_for_jams(start_states, self._states[:-1], goals_deg, JAM_TOLERANCE_DEG, JAM_MIN_COMMAND_DEG)
        return self._measure(self._states)

    def _measure(self, states: list[ServoState]) -> JointReading:
        joints_deg, object_pose = np.array(_get_joints_deg(states)), np.array([states[-1].angle_deg])
        return JointReading(joints_deg, object_pose, 0, self._get_sensors(states[:-1]))


def check_torque_off(states: Sequence[ServoState]) -> None:
    """Raise `UserError` if a servo of a robot that would fall has torque, which configuring it would disable."""
    if servo_ids := [state.id for state in states if state.is_torque_on]:
        raise UserError(
            f"Torque is already on in {format_servo_ids(servo_ids)}, and the robot could fall when it is disabled. "
            "Support the robot, and run `griplab rig release`."
        )


def find_range_error(spec: ModelRigSpec, joints_deg: Sequence[float]) -> str | None:
    """Describe the first of `joints_deg` that is far outside its range, into which enabling torque would move it."""
    for joint, angle_deg in zip(spec.joints, joints_deg, strict=True):
        if not joint.range_deg[0] - MAX_OUTSIDE_RANGE_DEG <= angle_deg <= joint.range_deg[1] + MAX_OUTSIDE_RANGE_DEG:
            return (
                f"The joint {joint.name!r} (servo {joint.id}) reads {angle_deg:.0f} degrees, over "
                f"{MAX_OUTSIDE_RANGE_DEG} outside its range_deg {list(joint.range_deg)}. Move it into that range by "
                "hand. If it is there already, correct its sign and offset_deg."
            )
    return None


def _get_joints_deg(states: Sequence[ServoState]) -> list[float]:
    return [state.angle_deg for state in states[:-1]]
