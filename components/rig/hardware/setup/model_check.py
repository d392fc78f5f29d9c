"""The diagnostics of `griplab rig check` for a rig with `model:` on Dynamixel servos."""

from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np

from ...diagnostics import DiagnosticResult, make_diagnostic_result, run_tests
from ...model_spec import ModelRigSpec
from ...motion_tests import MotionDiagnostics
from ..client import HardwareRig
from ..parking import ParkingPath
from ..servos.chain import ServoState
from ..statics import RobotStatics
from ..streaming import MAX_GOAL_LATENCY, check_torque_off, find_range_error
from .servo_tests import MAX_READ_MS, ServoDiagnostics

MAX_OVERLAP_MM = 15
"""Allows for convex hulls and for an uncalibrated model."""
MIN_GRAVITY_LOAD = 0.03
"""Below this fraction of stall torque, a servo's load does not reveal the direction of gravity."""


class ModelRigDiagnostics:
    """Tests of the model, servos and joints of `spec`. No joint moves until the static tests pass.

    Args:
        spec: A loaded rig with a `hardware` section.
        replace_limits: Whether to overwrite stored servo limits that are tighter than the rig file's.
    """

    def __init__(self, spec: ModelRigSpec, replace_limits: bool = False) -> None:
        max_read_ms = min(MAX_READ_MS, 1000 * MAX_GOAL_LATENCY * spec.control_period_s)
        self._servos = ServoDiagnostics(spec, replace_limits, max_read_ms, self._check_safe_to_release)
        self.spec, self._statics = spec, RobotStatics(spec)
        self._parking_path: ParkingPath | None = None
        self._tested_signs: set[int] = set()

    def run(self, move: bool = True) -> Iterator[DiagnosticResult]:
        """Yield each test's result. If `move` is false, torque stays off and the joint tests are skipped."""
        has_passed = yield from run_tests(
            {
                "gravity": self._test_gravity,
                "clearance": self._test_clearance,
                "parking": self._test_parking,
                "servos": self._servos.run,
                "pose": self._test_pose,
            }
        )
        if move and has_passed:
            yield from run_tests({"joints": self._test_joints})
        else:
            yield DiagnosticResult("joints", None, "Not moved" + (", because of the failures above." if move else "."))
        names = [repr(name) for index, name in enumerate(self.spec.joint_names) if index not in self._tested_signs]
        text = (
            f"The servos cannot verify the sign of {', '.join([*names, 'the object'])}, nor any offset_deg. Move the "
            "robot by hand, run this command with --no-move, and compare the angles above with the model's."
        )
        yield DiagnosticResult("signs and offsets", None, text)
        text = "Gains, friction and contacts are not tested. `griplab rig fit` identifies them."
        yield DiagnosticResult("contacts", None, text)

    def _check_safe_to_release(self, states: list[ServoState]) -> None:
        if self._parking_path is None or self._parking_path:  # None: the robot falls, and has no resting pose.
            check_torque_off(states)

    def _test_gravity(self) -> Iterator[DiagnosticResult]:
        statics = self._statics
        statics.check_torque_limits()
        index = int((statics.max_torques_nm / statics.torque_limits_nm).argmax())
        text = (
            f"By the model, the joint {self.spec.joint_names[index]!r} holds up to "
            f"{statics.max_torques_nm[index]:.2f} Nm, and its limit is {statics.torque_limits_nm[index]:.2f} Nm."
        )
        yield DiagnosticResult("gravity", True, text)

    def _test_clearance(self) -> Iterator[DiagnosticResult]:
        self._statics.check_object_clearance()
        yield DiagnosticResult("clearance", True, "By the model, the object rotates freely with the joints at home.")

    def _test_parking(self) -> Iterator[DiagnosticResult]:
        self._parking_path = path = self._statics.plan_parking()
        text = "None: torque is disabled in any pose."
        if path:
            text = f"Before torque is disabled, the robot moves to {self._format_pose(path[-1])}."
        yield DiagnosticResult("parking", True, text)

    def _test_pose(self) -> Iterator[DiagnosticResult]:
        if not self._servos.angles_deg:
            return
        *joints_deg, object_deg = self._servos.angles_deg
        measured = f"The servos read {self._format_pose(joints_deg)}, and the object {object_deg:z.0f}."
        problem, collision = find_range_error(self.spec, joints_deg), self._statics.find_collision(joints_deg)
        if not problem and collision and collision[2] > MAX_OVERLAP_MM:
            problem = (
                "At these angles the model's {!r} and {!r} overlap by {:.0f} mm, which the robot cannot do. Correct "
                "the sign and offset_deg of their joints."
            ).format(*collision)
        yield make_diagnostic_result("pose", measured, problem and f"{measured} {problem}")

    def _test_joints(self) -> Iterator[DiagnosticResult]:
        with closing(HardwareRig(self.spec)) as rig:
            motion = MotionDiagnostics(rig)
            yield from motion.run()
        yield from self._test_signs(motion.joint_loads)
        yield make_diagnostic_result("release", "Torque is off.", rig.release_error)

    def _test_signs(self, loads: dict[int, float]) -> Iterator[DiagnosticResult]:
        """Compare the direction of each sufficiently large load at home with gravity's in the model."""
        home_deg = np.array([joint.home_deg for joint in self.spec.joints])
        expected_loads = self._statics.compute_holding_torques_nm(home_deg) / self._statics.stall_torques_nm
        for index, load in loads.items():
            if min(abs(load), abs(expected_load := expected_loads[index])) < MIN_GRAVITY_LOAD:
                continue
            self._tested_signs.add(index)
            measured = f"Its load at home is {load:+.1%} of stall torque, and the model's is {expected_load:+.1%}."
            problem = None if load * expected_load > 0 else f"{measured} Check sign and offset_deg."
            yield make_diagnostic_result(f"sign of joint {self.spec.joint_names[index]!r}", measured, problem)

    def _format_pose(self, pose_deg: Sequence[float]) -> str:
        angles = (f"{name!r} {angle_deg:z.0f}" for name, angle_deg in zip(self.spec.joint_names, pose_deg, strict=True))
        return f"{', '.join(angles)} degrees"
