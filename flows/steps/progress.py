"""Progress reporting: a bar on a terminal, periodic lines in logs and in Prefect, and updates to the live page."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from ...components.durations import format_duration
from ...components.signals import check_stop
from ..engine.tasks import log_to_prefect
from ..live.server import report_progress

console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
LOG_INTERVAL_S = 30
ProgressCallback = Callable[[float, str], None]
"""Receives the completed amount and a short status text."""


@contextmanager
def show_spinner(description: str) -> Iterator[None]:
    """Show a spinner with `description` for the duration of the block."""
    with console.status(description):
        yield


@contextmanager
def show_progress_bar(description: str, total: int, unit: str = "") -> Iterator[ProgressCallback]:
    """Yield a callback that reports progress toward `total`, and raises if a stop has been requested."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=16),
        MofNCompleteColumn(),
        TimeRemainingColumn(compact=True),
        TextColumn("left  {task.fields[note]}", markup=False),
    )
    is_terminal = console.is_terminal
    with Progress(*columns, console=console, transient=True, disable=not is_terminal, refresh_per_second=4) as bar:
        task_id, last_log_time_s = bar.add_task(description, total=total, note=""), time.monotonic()

        def update_progress(completed: float, note: str) -> None:
            nonlocal last_log_time_s
            if not sys.exception():  # The cleanup after a stop request also reports progress, and must finish.
                check_stop()
            bar.update(task_id, completed=completed, note=note)
            report_progress(description, completed, total, note)
            if time.monotonic() - last_log_time_s >= LOG_INTERVAL_S:
                last_log_time_s = time.monotonic()
                progress = format_progress(completed, total, unit, bar.tasks[0].time_remaining)
                line = f"{description}: {progress}  {note}".rstrip()
                log_to_prefect(line)
                if not is_terminal:
                    console.print(line)

        yield update_progress


def format_progress(completed: float, total: int, unit: str, remaining_s: float | None) -> str:
    """Format progress as, for example, "60 of 70 steps, about 3.5 s left"."""
    amount = f"{completed:,.0f} of {total:,} {unit}".rstrip()
    return f"{amount}, about {format_duration(remaining_s)} left" if remaining_s else amount
