"""The servo and bus tests of `griplab rig check`, which run with torque off on any rig with `hardware:`."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing

from ...diagnostics import DiagnosticResult, make_diagnostic_result
from ...protocol import SpoiledStep
from ...spec import RigSpec
from ..servos.bus import DeviceLock, ServoBus, format_servo_ids
from ..servos.chain import ServoChain, ServoState, describe_errors
from ..servos.layout import get_bus_settings
from .discover import BAUDS, scan_bus

TIMED_READ_COUNT = 50
MAX_READ_MS = 40


class ServoDiagnostics:
    """Identifies and configures the servos of `spec`, and tests their status and the bus.

    Args:
        replace_limits: Whether to overwrite stored servo limits that are tighter than the rig file's.
        max_read_ms: The limit on the median duration of reading all servos.
        check_states: Receives the servos' states before torque is disabled. It raises to prevent that.

    Attributes:
        angles_deg: [servos], empty until the servos have been read.
    """

    def __init__(
        self,
        spec: RigSpec,
        replace_limits: bool,
        max_read_ms: float = MAX_READ_MS,
        check_states: Callable[[list[ServoState]], None] | None = None,
    ) -> None:
        self._spec, self._hardware, self._replace_limits = spec, get_bus_settings(spec), replace_limits
        self._max_read_ms, self._check_states = max_read_ms, check_states
        self.angles_deg: list[float] = []

    def run(self) -> Iterator[DiagnosticResult]:
        """Yield each test's result."""
        hardware = self._hardware
        with closing(DeviceLock(hardware.port)) as lock:
            try:
                with closing(ServoBus(lock, hardware.baud, hardware.safety.patience_s)) as bus:
                    chain = ServoChain(self._spec, bus)
                    chain.identify()
                    if self._check_states:
                        self._check_states(chain.read())
                    yield from self._configure_servos(chain)
                    yield from self._test_chain(chain)
            except SpoiledStep as error:
                yield DiagnosticResult("servos", False, f"{error} {self._describe_bus_scan(lock)}")

    def _configure_servos(self, chain: ServoChain) -> Iterator[DiagnosticResult]:
        """Configure the servos, and report the changes even if a write fails."""
        messages: list[str] = []
        failure = None
        try:
            chain.configure(messages.append, self._replace_limits)
        except SpoiledStep as error:
            failure = error
        if messages:
            prefix = f"Configuration failed, so these changes may be incomplete. {failure} " if failure else ""
            yield DiagnosticResult("settings", failure is None, prefix + " ".join(messages))
        if failure:
            raise failure

    def _describe_bus_scan(self, lock: DeviceLock) -> str:
        for baud in dict.fromkeys([self._hardware.baud, *BAUDS[:3]]):
            if servos := scan_bus(lock, baud):
                return (
                    f"At {baud} baud, a scan finds {format_servo_ids(list(servos))}. `griplab rig assign` sets the id "
                    "and baud rate."
                )
        return "No servo replies at the common baud rates."

    def _test_chain(self, chain: ServoChain) -> Iterator[DiagnosticResult]:
        times_ms = []
        for _ in range(TIMED_READ_COUNT):
            started_s = time.monotonic()
            states = chain.read()
            times_ms.append(1000 * (time.monotonic() - started_s))
        max_temperature_c = self._hardware.safety.pause_above_c
        for joint, state in zip(chain.servos, states, strict=True):
            problem = chain.describe_supply_problem(joint, state)
            if state.temperature_c >= max_temperature_c:
                problem = (
                    f"Overheated: {state.temperature_c:.0f} C, and hardware.safety.pause_above_c is "
                    f"{max_temperature_c:g}. Let the servo cool."
                )
            elif state.errors and not problem:
                problem = f"The servo {describe_errors(state)} Then power-cycle it."
            measured = f"{joint.servo}, {state.voltage_v:.1f} V, {state.temperature_c:.0f} C."
            yield make_diagnostic_result(f"servo {joint.id}", measured, problem and f"{problem} Status: {measured}")
        read_ms, retry_count = statistics.median(times_ms), chain.bus.counts["bus_retries"]
        problem = None
        if retry_count > TIMED_READ_COUNT and not chain.bus.counts["bus_sync_fallbacks"]:
            problem = (
                f"Too many lost replies: {retry_count} retries in {TIMED_READ_COUNT} reads (limit {TIMED_READ_COUNT}). "
                "Reseat or replace the servo cables."
            )
        elif read_ms > self._max_read_ms:
            problem = (
                f"Reads are too slow: median {read_ms:.1f} ms (limit {self._max_read_ms:g} ms). Raise the baud rate "
                "with `griplab rig assign`, or try another USB adapter."
            )
        yield make_diagnostic_result(
            "bus", f"A read takes {read_ms:.1f} ms; {retry_count} retries in {TIMED_READ_COUNT} reads.", problem
        )
        self.angles_deg = [state.angle_deg for state in states]
