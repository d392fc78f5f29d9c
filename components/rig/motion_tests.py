"""The tests of `griplab rig check` that use only the `Rig` interface: a reset, small moves and the control period."""

import math
import time
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch

from ..angles import wrap_deg
from .diagnostics import TEST_MOVE_DEG, DiagnosticResult, make_diagnostic_result, run_tests
from .driver import DriverRig, check_driver
from .gripper_spec import GripperSpec
from .kinematics import Kinematics
from .model_spec import ModelRigSpec
from .protocol import JointReading, Reading, Rig
from .spec import RigSpec

MAX_HOME_ERROR_DEG = 10
SETTLE_S = 0.3
MIN_TRACKING_FRACTION = 0.5
MAX_PERIOD_ERROR = 0.1
"""The limit on the median period's relative error."""
MAX_PERIOD_DEVIATION = 0.5
"""The limit on the 95th percentile of the periods' relative error."""


class _TestMove(NamedTuple):
    has_tracked: bool
    distance_deg: float
    command_deg: float
    rotations_deg: list[float]


class MotionDiagnostics:
    """Resets the open `rig`, and moves each joint by `TEST_MOVE_DEG` and back.

    Attributes:
        joint_loads: By joint index, the `servo_load` at home, averaged over arrivals from each side to cancel friction.
    """

    def __init__(self, rig: Rig) -> None:
        self._rig, self._spec = rig, rig.spec
        self._home_deg = np.array([joint.home_deg for joint in rig.spec.joints])
        self._joints_deg, self._loads = self._home_deg, np.zeros(0)
        self._durations_s: list[float] = []
        self._elapsed_s: list[float] = []
        self.joint_loads: dict[int, float] = {}

    def run(self) -> Iterator[DiagnosticResult]:
        """Yield each test's result. The rig's errors propagate."""
        yield (result := self._test_reset())
        if not result.passed:
            return
        yield from map(self._test_joint, range(len(self._home_deg)))
        if isinstance(self._spec, ModelRigSpec):
            yield self._test_period(self._spec)

    def _test_reset(self) -> DiagnosticResult:
        reading = self._rig.reset(0)
        self._record_reading(reading)
        errors_deg, problem = np.abs(self._joints_deg - self._home_deg), None
        if errors_deg.max() > MAX_HOME_ERROR_DEG:
            problem = (
                f"The {self._get_label(int(errors_deg.argmax()))} is {errors_deg.max():.1f} degrees from its home_deg "
                f"(limit {MAX_HOME_ERROR_DEG}). A reset must return once the joints are at home."
            )
        summary = f"Reached home within {errors_deg.max():.1f} degrees in {reading.duration_s:.1f} s."
        return make_diagnostic_result("reset", f"{summary} The reading is valid.", problem)

    def _test_joint(self, index: int) -> DiagnosticResult:
        """Try both directions, since the object, the table or the end of the range may block one."""
        moves, loads, range_deg = [], [], self._spec.joints[index].range_deg
        for direction in (1, -1):
            goals_deg, start_deg = self._home_deg.copy(), self._joints_deg
            goals_deg[index] = np.clip(goals_deg[index] + direction * TEST_MOVE_DEG, *range_deg)
            if command_deg := goals_deg[index] - self._home_deg[index]:
                self._move_to(goals_deg)
                rotations_deg = (self._joints_deg - start_deg).tolist()
                has_tracked = bool(rotations_deg[index] / command_deg >= MIN_TRACKING_FRACTION)
                moves.append(_TestMove(has_tracked, abs(command_deg), command_deg, rotations_deg))
                self._move_to(self._home_deg)
                loads += self._loads[index : index + 1].tolist()
        if len(loads) == 2:
            self.joint_loads[index] = sum(loads) / 2
        move = max(moves)
        measured = f"Turned {move.rotations_deg[index]:+z.1f} degrees for a goal of {move.command_deg:+.1f}."
        advice = self._find_tracking_advice(index, np.divide(move.rotations_deg, move.command_deg))
        return make_diagnostic_result(self._get_label(index), measured, advice and f"{measured} {advice}")

    def _find_tracking_advice(self, index: int, fractions: np.ndarray) -> str | None:
        """Diagnose the rotations [joints], as fractions of the command to the joint at `index`."""
        if fractions[index] > 1 / MIN_TRACKING_FRACTION:
            return "That is too far. Check the unit of the goals, and the servo's gain."
        if fractions[index] >= MIN_TRACKING_FRACTION:
            return None
        if fractions[index] <= -MIN_TRACKING_FRACTION:
            return "The direction is wrong. Goals and readings must have the same sign."
        if abs(fractions[moved_index := int(np.abs(fractions).argmax())]) >= MIN_TRACKING_FRACTION:
            return f"The {self._get_label(moved_index)} moved instead. Use the order of the rig file's joints."
        return (
            f"The minimum is {MIN_TRACKING_FRACTION:.0%}. Check that the joint is free, that its torque limit "
            "suffices, and that its angles are in degrees."
        )

    def _test_period(self, spec: ModelRigSpec) -> DiagnosticResult:
        """A simulator may run at any speed, so only a physical rig's wall-clock time is checked."""
        period_s, durations_s = spec.control_period_s, np.array(self._durations_s)
        median_s, deviation_s = np.median(durations_s), np.percentile(np.abs(durations_s - period_s), 95)
        measured = (
            f"Median {1000 * median_s:.1f} ms over {len(durations_s)} moves, and 95% within "
            f"{1000 * deviation_s:.1f} ms of control_period_s ({period_s:g})."
        )
        problem = None
        if abs(median_s / period_s - 1) > MAX_PERIOD_ERROR or deviation_s > MAX_PERIOD_DEVIATION * period_s:
            problem = (
                f"{measured} The limits are {MAX_PERIOD_ERROR:.0%} and {MAX_PERIOD_DEVIATION:.0%} of it. Raise "
                "control_period_s, or make the rig keep it."
            )
        elif spec.is_physical and abs((elapsed_s := np.median(self._elapsed_s)) / period_s - 1) > 2 * MAX_PERIOD_ERROR:
            problem = (
                f"A move reports {1000 * median_s:.0f} ms, but returns after {1000 * elapsed_s:.0f} ms. It must return "
                "at the end of the control period. For a simulator, set simulated: true."
            )
        return make_diagnostic_result("control period", measured, problem)

    def _move_to(self, goals_deg: np.ndarray) -> None:
        spec, move_count = self._spec, 1
        if isinstance(spec, ModelRigSpec):
            move_count = math.ceil((TEST_MOVE_DEG / spec.motion.speed_deg_s + SETTLE_S) / spec.control_period_s)
        for _ in range(move_count):
            start_s = time.monotonic()
            reading = self._rig.move(goals_deg)
            self._elapsed_s.append(time.monotonic() - start_s)
            self._durations_s.append(reading.duration_s)
        self._record_reading(reading)

    def _record_reading(self, reading: Reading | JointReading) -> None:
        self._loads = reading.sensors.get("servo_load", np.zeros(0)).ravel()
        if isinstance(reading, JointReading):
            self._joints_deg = reading.joints_deg
            return
        assert isinstance(self._spec, GripperSpec)
        angles_deg = Kinematics(self._spec).compute_joints_deg(torch.tensor(reading.markers, dtype=torch.float32))
        self._joints_deg = self._home_deg + wrap_deg(angles_deg.numpy() - self._home_deg)

    def _get_label(self, index: int) -> str:
        if isinstance(self._spec, ModelRigSpec):
            return f"joint {self._spec.joint_names[index]!r}"
        return f"joint of servo {self._spec.joints[index].id}"


def diagnose_driver(spec: RigSpec, move: bool) -> Iterator[DiagnosticResult]:
    """Yield the results for the custom driver of `spec`. Constructing it may enable torque, so that requires `move`."""

    def test_driver() -> Iterator[DiagnosticResult]:
        check_driver(spec)
        if not move:
            yield DiagnosticResult("driver", True, f"Imported {spec.driver}.")
            yield DiagnosticResult("joints", None, "Not moved.")
            return
        with closing(DriverRig(spec)) as rig:
            yield DiagnosticResult("driver", True, f"Opened {spec.driver}.")
            yield from MotionDiagnostics(rig).run()
            yield DiagnosticResult("health", True, f"Reports {', '.join(map(repr, rig.health()))}.")
        yield make_diagnostic_result("close", "Closed without an error.", rig.release_error)

    yield from run_tests({"driver": test_driver})
    text = "The object's pose and the contacts are not tested. `griplab rig fit` identifies the remaining errors."
    yield DiagnosticResult("contacts", None, text)
