"""The `griplab` entry point. Commands are imported lazily, because importing torch, Prefect or MLflow takes seconds."""

import errno
import gc
import logging
import math
import os
import signal
import sys
import time
from contextlib import suppress

from cyclopts import App, CycloptsError

from ..components.errors import RunStopped, UserError, to_printable
from ..components.hints import collect_notes, list_exception_chain, record_hints
from ..components.signals import Terminated, get_signal_number, get_stop_signals, resend_swallowed_signals
from ..components.startup import speed_up_imports
from ..components.user_code import describe_error
from .options import DEFAULT_OPTIONS, CommonOptions, redirect_prints, reserve_stdout, validate_run_arguments

COMMANDS = {
    "train": "train:run_train",
    "resume": "train:run_resume",
    "collect": "train:run_collect",
    "fit-model": "train:run_fit_model",
    "imagine": "train:run_imagine",
    "train-policy": "train:run_train_policy",
    "train-offline": "train:run_train_offline",
    "evaluate": "train:run_evaluate",
    "play": "train:run_play",
    "replay": "train:run_replay",
    "promote": "train:run_promote",
    "study": "train:run_study",
    "report": "train:run_report",
    "up": "up:serve_lab",
    "runs": "runs:show_runs",
    "export": "runs:export_file",
    "import": "runs:import_archive",
    "remove": "runs:remove_runs",
    "dataset": "dataset:app",
    "rig": "rig:app",
}
"""The `module:attribute` of each command, in the order of `--help`."""
COMMANDS_WITHOUT_PRESTART = ("replay", "up", "runs", "export", "import", "remove", "dataset", "rig")
"""Commands that do not always need a private Prefect server."""
EXIT_GRACE_PERIOD_S = 5
"""How long stop signals are ignored after a command has ended."""
DISK_FULL_MESSAGES = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT), "database or disk is full")


def _get_version() -> str:
    from importlib.metadata import version

    return version("griplab")


app = App(
    name="griplab",
    help="Sample-efficient reinforcement learning for low-cost robot hands. Start with `griplab train valve`.",
    version=_get_version,
    result_action="return_value",
)
for _index, (_name, _target) in enumerate(COMMANDS.items()):
    app.command(f"{__package__}.{_target}", name=_name, sort_key=_index)


class _StopSignalHandler:
    """Raises an exception on a stop signal, except right after the command has ended.

    A repeated or resent signal would otherwise interrupt the report of the first one, or the shutdown of the servers.
    """

    def __init__(self) -> None:
        self.ignored_until_s = 0.0

    def __call__(self, signal_number: int, frame: object) -> None:
        if time.monotonic() >= self.ignored_until_s:
            raise KeyboardInterrupt if signal_number == signal.SIGINT else Terminated(signal_number)

    def install(self) -> None:
        """Handle each stop signal that is not ignored."""
        for signal_number in (signal.SIGINT, *get_stop_signals()):
            if signal.getsignal(signal_number) is not signal.SIG_IGN:
                signal.signal(signal_number, self)


def main() -> None:
    """Run the command in `sys.argv` and exit with its status."""
    resend_swallowed_signals()
    speed_up_imports()
    status = run_command(sys.argv[1:], owns_process=True)
    if "triton" not in sys.modules:  # PyTorch's compiler imports triton, which reports frozen objects as leaks.
        gc.freeze()  # Skips the full garbage collection at interpreter exit.
    sys.exit(status)


def run_command(arguments: list[str], owns_process: bool = False) -> int:
    """Run one command, and print expected errors to standard error without a traceback.

    Args:
        arguments: The command line, without the program name.
        owns_process: Whether to handle stop signals, and let `--json` redirect file descriptor 1 until the exit.

    Returns:
        The exit status: 0 on success, 1 if the run stopped, 2 for invalid input, 128 + N after signal N.
    """
    _configure_logging()
    handler = _StopSignalHandler()
    hints: list[str] = []
    try:
        if owns_process:
            handler.install()
        with record_hints(hints):
            return _execute_command(arguments, owns_process)
    except BaseException as error:
        handler.ignored_until_s = math.inf  # This must precede any call, because a call runs pending signal handlers.
        if not (failure := _describe_failure(error)):
            raise
        message, status = failure
        with suppress(OSError):  # Standard error may be a closed terminal, or a file on a full disk.
            lines = [message, *dict.fromkeys([*collect_notes(error), *hints])]
            print(_sanitize_lines("\n".join(lines)), file=sys.stderr)
        return status
    finally:
        handler.ignored_until_s = time.monotonic() + EXIT_GRACE_PERIOD_S


def _execute_command(arguments: list[str], owns_process: bool) -> int:
    command, bound, _ = app.parse_args(arguments, exit_on_error=False, print_error=False)
    if command == app.help_print and not COMMANDS.keys() & arguments:
        for name in COMMANDS:
            app[name]  # Imports the command: cyclopts lists help text only for imported commands.
    if command in (app.help_print, app.version_print):
        command(*bound.args, **bound.kwargs)
        return 0
    common = bound.arguments.get("common", DEFAULT_OPTIONS)
    if owns_process and common.json:
        reserve_stdout()
    with redirect_prints():
        validate_run_arguments(bound.arguments)
        if arguments[0] not in COMMANDS_WITHOUT_PRESTART:
            _prestart_prefect(common)
        return command(*bound.args, **bound.kwargs) or 0


def _describe_failure(error: BaseException) -> tuple[str, int] | None:
    """Return the message and exit status for `error`, or None if it is unexpected."""
    if isinstance(error, UserError | CycloptsError):
        return f"Error: {error}", 2
    if isinstance(error, RunStopped):
        return f"Stopped: {error}", 1
    chain = list_exception_chain(error)
    # The earliest signal is the cause. Later exceptions come from the cleanup, or from a repeated signal.
    if signal_number := next(filter(None, map(get_signal_number, reversed(chain))), None):
        return "Interrupted." if signal_number == signal.SIGINT else "Terminated.", 128 + signal_number
    if isinstance(error, SystemExit):
        return f"Stopped: custom code called sys.exit: {describe_error(error)}", 1
    # SQLite, SQLAlchemy, MLflow and HDF5 each wrap the `OSError`.
    if any(message in str(link) for link in chain for message in DISK_FULL_MESSAGES):
        return "Stopped: the disk is full. Free some space.", 1
    return (f"Stopped: {error}", 1) if isinstance(error, OSError) else None


def _prestart_prefect(common: CommonOptions) -> None:
    """Start the Prefect server in parallel with the command's imports, which take about as long."""
    from ..flows.servers.server import prestart_private_server

    prestart_private_server(common.open_workspace())


def _sanitize_lines(text: str) -> str:
    """Replace control characters other than newlines, which could inject terminal escape sequences."""
    return "\n".join(map(to_printable, text.split("\n")))


class _SanitizingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return _sanitize_lines(super().format(record))


def _configure_logging() -> None:
    """Log griplab's messages to standard error, and silence libraries. Prefect still sends its logs to its server."""
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
    logger = logging.getLogger("griplab")
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(_SanitizingFormatter())
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
