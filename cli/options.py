"""The options that all commands share, and the stream that carries a command's result."""

import dataclasses
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

from cyclopts import Parameter

if TYPE_CHECKING:
    from rich.console import Console

    from ..flows.workspace import Workspace

RUN_ARGUMENTS = ("run", "init", "policy", "model")
"""Command parameters whose value is a run reference."""
Flag = Annotated[bool, Parameter(negative="")]
"""A boolean option without a `--no-` form."""
_result_stream: ContextVar[TextIO | None] = ContextVar("result_stream", default=None)


@Parameter(name="*")
@dataclass(frozen=True)
class CommonOptions:
    workspace: Path | None = None
    """The directory that holds datasets/ and mlflow.yaml. Default: GRIPLAB_WORKSPACE, or the current directory."""
    json: Flag = False
    """Print the result as one JSON object."""

    def open_workspace(self) -> Workspace:
        from ..flows.workspace import Workspace

        return Workspace(self.workspace)

    def print_result[R](self, result: R, print_text: Callable[[R], None]) -> None:
        """Print `result`, a dataclass or dict, as JSON with `--json`. Otherwise pass it to `print_text`."""
        if self.json:
            print(json.dumps(result, default=_to_serializable, allow_nan=False), file=_result_stream.get(), flush=True)
        else:
            print_text(result)


DEFAULT_OPTIONS = CommonOptions()


def validate_run_arguments(arguments: Mapping[str, Any]) -> None:
    """Raise `UserError` if `arguments` refers to an unknown run, without waiting for the command's slow imports."""
    for name in RUN_ARGUMENTS:
        if isinstance(reference := arguments.get(name), str):
            from ..flows.tracking.database import check_run_exists

            check_run_exists(arguments.get("common", DEFAULT_OPTIONS).open_workspace(), reference)


@contextmanager
def redirect_prints() -> Iterator[None]:
    """Redirect `sys.stdout` to standard error, so that output from libraries or custom code cannot corrupt a result."""
    token = _result_stream.set(_result_stream.get() or sys.stdout)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        _result_stream.reset(token)


def reserve_stdout() -> None:
    """Reserve standard output for the result, and point descriptor 1 at standard error until the process exits.

    Native libraries and child processes write to the descriptor, and C buffers and `atexit` handlers do so at exit.
    """
    if sys.stdout and sys.stderr:  # None if the process started with that descriptor closed.
        sys.stdout.flush()
        descriptor = sys.stdout.fileno()
        _result_stream.set(os.fdopen(os.dup(descriptor), "w", encoding=sys.stdout.encoding, closefd=False))
        os.dup2(sys.stderr.fileno(), descriptor)


def get_console() -> Console:
    """Return a console on the result stream. Markup is disabled, so user-supplied text is printed literally."""
    from rich.console import Console

    return Console(file=_result_stream.get(), markup=False, highlight=False, emoji=False)


def _to_serializable(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return vars(value)
    return str(value)
