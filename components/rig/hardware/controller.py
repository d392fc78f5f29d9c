"""The safety checks and fault recovery that all Dynamixel hardware shares. Runs in the driver process."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ...errors import UserError
from ..protocol import JointReading, Reading, RigError, RigFault, SpoiledStep
from ..spec import RigSpec
from .client import CoolingStatus
from .servos.bus import DeviceLock, ServoBus
from .servos.chain import ServoChain, ServoState
from .servos.eeprom import plan_changes
from .servos.layout import get_bus_settings
from .timing import CLOCKS, iterate_attempts

MAX_MOVE_OVERRUN_S = 0.25
"""A move that outlasts its planned duration by more than this no longer matches the task's dynamics."""
MAX_OUTSIDE_RANGE_DEG = 15
"""Enabling torque moves a joint into its range, so it must be this close."""
RESET_RETRY_DELAY_S = 0.5
JAM_MOVE_COUNT = 5
"""Failed moves in each direction after which a servo counts as jammed rather than in contact."""


class ServoController[SpecT: RigSpec, ReadingT: (Reading, JointReading)](ABC):
    """The servo chain of one rig, with its safety checks. A subclass implements one move and one reset.

    Args:
        spec: A rig with a `hardware` section.
        lock: The lock on the servo port.
        check_interrupt: Called between packets; raises to abort the operation.
        notify: Receives warnings and cooling status changes.
    """

    def __init__(
        self,
        spec: SpecT,
        lock: DeviceLock,
        check_interrupt: Callable[[], None],
        notify: Callable[[str | CoolingStatus], None],
    ) -> None:
        hardware = get_bus_settings(spec)
        self.spec, self._safety, self._notify = spec, hardware.safety, notify
        self.clock = CLOCKS[hardware.clock](check_interrupt)
        self.chain = ServoChain(spec, ServoBus(lock, hardware.baud, self._safety.patience_s, check_interrupt))
        self.home_deg = [joint.home_deg for joint in spec.joints]
        self._counts = Counter(dict.fromkeys(["spoiled_steps", "reset_retries", "cooling_pauses"], 0))
        self._cooling_s = 0.0
        self._states: list[ServoState] = []
        self._failed_move_counts: list[Counter[bool]] = [Counter() for _ in spec.joints]
        self._consecutive_invalid_steps = 0
        self._has_enabled_torque = False
        self._torque_off_reason = "Torque is off until the next reset."
        self._opened_s = self.clock.get_time_s()

    def open(self) -> None:
        """Validate the servo models, supply, stored limits and sensors. Raise `UserError` on failure."""
        try:
            self.chain.identify()
            self._states = self.chain.read()
            self.chain.check_supply(self._states)
            plan_changes(self.spec, self.chain.bus)  # Raises if the rig file exceeds a stored limit.
            self._finish_opening()
        except SpoiledStep as error:
            raise UserError(f"{error} `griplab rig check` tests each part.") from None

    @abstractmethod
    def _finish_opening(self) -> None:
        """Run the checks that are specific to the kind of rig, without enabling torque."""

    @abstractmethod
    def _reset_once(self) -> ReadingT:
        """Attempt a reset, and return its reading with any `duration_s`."""

    @abstractmethod
    def _move_once(self, goals_deg: Sequence[float]) -> ReadingT:
        """Move with torque enabled, and return the reading with any `duration_s`."""

    @abstractmethod
    def _verify_angles(self, angles_deg: list[float]) -> None:
        """Raise `SpoiledStep` if the servos' `angles_deg` make it unsafe to enable torque."""

    def _get_move_start_s(self) -> float:
        """Return the time from which the duration of the next move counts."""
        return self.clock.get_time_s()

    @abstractmethod
    def _park(self) -> None:
        """Move to a pose in which torque can be disabled. A fault must end this move without an exception."""

    def reset(self, seed: int | None = None) -> ReadingT:
        """Move to the home pose and measure. Raise `RigFault` if retries fail for `safety.give_up_s`."""
        return self._run_timed(self._reset_with_retries, self.clock.get_time_s())

    def move(self, goals_deg: Sequence[float]) -> ReadingT:
        """Move to `goals_deg` [joints] and measure.

        Raises:
            SpoiledStep: The step is invalid. Torque is off until the next reset.
            RigFault: A servo is jammed, or over `safety.max_spoiled_steps` consecutive steps were invalid.
        """
        return self._run_timed(lambda: self._move_or_release(goals_deg), self._get_move_start_s())

    def _run_timed(self, operation: Callable[[], ReadingT], started_s: float) -> ReadingT:
        """Run `operation` and set `duration_s` on its reading or error: failed operations use robot time too."""
        try:
            reading = operation()
        except RigError as error:
            if isinstance(error, RigFault) and self.chain.is_torque_enabled:
                self._release_torque(str(error))  # Immediately: `shut_down` would park the robot first.
            error.duration_s = self.clock.get_time_s() - started_s
            raise
        return replace(reading, duration_s=self.clock.get_time_s() - started_s)

    def _reset_with_retries(self) -> ReadingT:
        """Retry for `safety.give_up_s`. Every fault recovers through a reset, so a persistent one needs an operator."""
        message = ""
        for attempt in iterate_attempts(self._safety.give_up_s, min_attempts=3):
            self._counts["reset_retries"] += attempt > 0
            try:
                return self._reset_once()
            except SpoiledStep as error:
                message = str(error)
                self._release_torque(message)
                if not attempt:
                    self._notify(f"Retrying a failed reset. {message}")
            for _ in self.clock.iterate_cycles(RESET_RETRY_DELAY_S):
                pass
        raise RigFault(message)

    def _move_or_release(self, goals_deg: Sequence[float]) -> ReadingT:
        try:
            if not self.chain.is_torque_enabled:
                raise SpoiledStep(self._torque_off_reason)
            self._check_temperature(self._states)
            reading = self._move_once(goals_deg)
        except SpoiledStep as error:
            self._release_torque(str(error))
            self._counts["spoiled_steps"] += 1
            self._consecutive_invalid_steps += 1
            if self._consecutive_invalid_steps > self._safety.max_spoiled_steps:
                raise RigFault(
                    f"{self._consecutive_invalid_steps} consecutive steps were invalid "
                    f"(hardware.safety.max_spoiled_steps is {self._safety.max_spoiled_steps}). {error}"
                ) from None
            self._notify(f"Discarded an invalid step. {error}")
            raise
        self._consecutive_invalid_steps = 0
        return reading

    def monitor_while_idle(self, idle_s: float) -> None:
        """Disable torque on a servo fault, on overheating, or once `idle_s` exceeds `safety.idle_release_s`."""
        if not self.chain.is_torque_enabled:
            return
        try:
            if idle_s > self._safety.idle_release_s:
                self._park()
                raise SpoiledStep(
                    f"Torque was disabled after {self._safety.idle_release_s:g} s idle "
                    "(hardware.safety.idle_release_s). Reset the rig."
                )
            self._check_temperature(self.chain.poll())
        except SpoiledStep as error:
            self._release_torque(str(error))

    def shut_down(self) -> bool:
        """Park, and disable torque if this process enabled it. Return False if a servo did not confirm."""
        try:
            if self._has_enabled_torque:
                self._park()
                self.chain.release()
        except SpoiledStep:
            return False
        return True

    def get_health(self) -> dict[str, float]:
        """Return the fault counters, and each servo's latest temperature and voltage."""
        counts = {**self._counts, **self.chain.counts, **self.chain.bus.counts}
        gauges = {f"temperature_c_servo_{state.id}": state.temperature_c for state in self._states}
        gauges |= {f"voltage_v_servo_{state.id}": state.voltage_v for state in self._states}
        return {name: float(value) for name, value in (counts | gauges | {"cooling_s": self._cooling_s}).items()}

    def prepare(self, verify_angles: bool = False) -> bool:
        """Wait for hot servos, apply the limits and enable torque. Return whether torque was off.

        `verify_angles` first checks that the servos' angles are plausible.
        """
        self._states = self.chain.read()
        self.chain.check_supply(self._states)
        if _find_hottest(self._states).temperature_c >= self._safety.pause_above_c:
            self._cool_down()
        if self.chain.is_torque_enabled and self.chain.is_ready(self._states):
            return False
        self.chain.configure(self._notify)
        if verify_angles:
            self._verify_angles([state.angle_deg for state in self.chain.read()])
        self._has_enabled_torque = True
        self.chain.enable_torque()
        return True

    def hold_position(self, duration_s: float) -> list[ServoState]:
        """Poll the servos for `duration_s`, at least once, and return their last states."""
        for _ in self.clock.iterate_cycles(duration_s):
            self._states = self.chain.poll()
        return self._states

    def _get_sensors(self, states: Sequence[ServoState]) -> dict[str, np.ndarray]:
        """Return the sensors that every rig records, from the joints' `states`."""
        sensors = {
            "servo_load": [state.load for state in states],
            "servo_temperature_c": [state.temperature_c for state in states],
            "servo_voltage_v": [state.voltage_v for state in states],
            "time_s": [self.clock.get_time_s() - self._opened_s],
        }
        return {name: np.array(values, dtype=float) for name, values in sensors.items()}

    def _check_temperature(self, states: list[ServoState]) -> None:
        hottest = _find_hottest(states)
        if hottest.temperature_c >= self._safety.pause_above_c:
            self._park()
            raise SpoiledStep(
                f"Servo {hottest.id} is at {hottest.temperature_c:.0f} C; hardware.safety.pause_above_c is "
                f"{self._safety.pause_above_c:g}. The next reset waits for it to cool."
            )

    def _cool_down(self) -> None:
        self._park()
        self.chain.release()
        hottest, started_s = _find_hottest(self._states), self.clock.get_time_s()
        self._counts["cooling_pauses"] += 1
        self._notify(
            f"Servo {hottest.id} is at {hottest.temperature_c:.0f} C. "
            f"Torque is off until it cools to {self._safety.resume_below_c:g} C."
        )
        self._notify(CoolingStatus(True))
        try:
            for _ in self.clock.iterate_cycles(self._safety.cooling_timeout_s):
                self._states = self.chain.read()
                hottest = _find_hottest(self._states)
                if hottest.temperature_c <= self._safety.resume_below_c:
                    return
        finally:
            self._cooling_s += self.clock.get_time_s() - started_s
            self._notify(CoolingStatus(False))
        raise RigFault(
            f"Servo {hottest.id} is still at {hottest.temperature_c:.0f} C after {self._safety.cooling_timeout_s:g} s "
            "with torque off. Cool the room or raise hardware.safety.resume_below_c."
        )

    def _check_for_jams(
        self,
        start_states: list[ServoState],
        end_states: list[ServoState],
        goals_deg: Sequence[float],
        tolerance_deg: float,
        min_command_deg: float,
    ) -> None:
        """Count a joint's move as failed if a command over `min_command_deg` moved it by at most `tolerance_deg`."""
        for failure_counts, start, end, goal_deg in zip(
            self._failed_move_counts, start_states, end_states, goals_deg, strict=True
        ):
            if abs(end.angle_deg - start.angle_deg) > tolerance_deg:
                failure_counts.clear()
            elif abs(goal_deg - start.angle_deg) > min_command_deg:
                failure_counts[goal_deg > start.angle_deg] += 1
            if min(failure_counts[True], failure_counts[False]) >= JAM_MOVE_COUNT:
                raise RigFault(
                    f"Servo {start.id} is jammed: {JAM_MOVE_COUNT} moves failed in each direction. Free its link, or "
                    "replace the servo."
                )

    def _release_torque(self, reason: str) -> None:
        self._torque_off_reason = reason
        with suppress(SpoiledStep):  # The next reset retries an unreachable servo.
            self.chain.release()


def _find_hottest(states: list[ServoState]) -> ServoState:
    return max(states, key=lambda state: state.temperature_c)
