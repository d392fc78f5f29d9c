"""The results of `griplab rig check`, for every kind of rig."""

from collections.abc import Callable, Generator, Iterable, Mapping
from typing import NamedTuple

from ..errors import UserError
from .protocol import RigFault, SpoiledStep

DIAGNOSTIC_ERRORS = (SpoiledStep, RigFault, UserError)
TEST_MOVE_DEG = 10


class DiagnosticResult(NamedTuple):
    """One line of `rig check` output."""

    part: str
    passed: bool | None
    """None if the part was not tested."""
    text: str


def make_diagnostic_result(part: str, summary: str, failure: str | None) -> DiagnosticResult:
    """Return a pass with `summary`, or a failure with `failure`, which names the value, the limit and the fix."""
    return DiagnosticResult(part, not failure, failure or summary)


def run_tests(tests: Mapping[str, Callable[[], Iterable[DiagnosticResult]]]) -> Generator[DiagnosticResult, None, bool]:
    """Yield the results of `tests`, reporting an error as a failure of that test's key. Return whether none failed."""
    has_passed = True
    for part, run_test in tests.items():
        try:
            for result in run_test():
                has_passed &= result.passed is not False
                yield result
        except DIAGNOSTIC_ERRORS as error:
            has_passed = False
            yield DiagnosticResult(part, False, str(error))
    return has_passed
