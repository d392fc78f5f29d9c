"""Clocks for the servo control cycle, and retry deadlines."""

import math
import time
from collections.abc import Callable, Iterator

from ..servo_models import PERIOD_S


def iterate_attempts(timeout_s: float, min_attempts: int = 5) -> Iterator[int]:
    """Yield attempt indices until both `timeout_s` and `min_attempts` are reached.

    The minimum keeps a stalled host from being reported as a hardware fault.
    """
    deadline_s, attempt = time.monotonic() + timeout_s, 0
    while attempt < min_attempts or time.monotonic() < deadline_s:
        yield attempt
        attempt += 1


class WallClock:
    """Real time. `check_interrupt` is called in every cycle and raises to abort the operation."""

    def __init__(self, check_interrupt: Callable[[], None]) -> None:
        self.check_interrupt = check_interrupt

    def get_time_s(self) -> float:
        """Return monotonic time in seconds."""
        return time.monotonic()

    def iterate_cycles(self, duration_s: float) -> Iterator[None]:
        """Yield after each control period in `duration_s`, at least once. Missed periods are skipped."""
        due_s = self.get_time_s()
        end_s = due_s + duration_s - PERIOD_S / 2
        while True:
            due_s = max(due_s + PERIOD_S, self.get_time_s())
            self._wait_until(due_s)
            self.check_interrupt()
            yield
            if self.get_time_s() >= end_s:
                return

    def iterate_until(self, deadline_s: float) -> Iterator[None]:
        """Yield at each remaining multiple of `PERIOD_S` before `deadline_s`, then return at `deadline_s`.

        A cycle is skipped if it could delay the return, judging by the time that the previous one took.
        """
        cycle_s = 0.0
        for cycle_count in range(math.floor((deadline_s - self.get_time_s()) / PERIOD_S - 0.5), 0, -1):
            due_s = deadline_s - cycle_count * PERIOD_S
            if due_s < self.get_time_s() or 2 * cycle_s > deadline_s - due_s:
                continue
            self._wait_until(due_s)
            self.check_interrupt()
            yield
            cycle_s = self.get_time_s() - due_s
        self._wait_until(deadline_s)
        self.check_interrupt()

    def _wait_until(self, due_s: float) -> None:
        time.sleep(max(0, due_s - self.get_time_s()))


class BusClock(WallClock):
    """Virtual time that advances one period per cycle, independent of the host's speed and load."""

    _now_s = 0.0

    def get_time_s(self) -> float:
        return self._now_s

    def _wait_until(self, due_s: float) -> None:
        self._now_s = due_s


CLOCKS = {"wall": WallClock, "bus": BusClock}
