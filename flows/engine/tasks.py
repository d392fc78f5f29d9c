"""What a flow run shows in Prefect: its stages as linked tasks, and its log."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Any

from prefect import Task, get_run_logger
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext, TaskRunContext
from prefect.states import Cancelled, Completed, Failed, State

from ...components.signals import check_stop

logger = logging.getLogger("griplab")
_completed_states: ContextVar[dict[str, State] | None] = ContextVar("completed_states", default=None)
"""The states of the current flow run's completed tasks, by name, oldest first."""


def is_in_prefect_run() -> bool:
    """Return whether the caller is inside a flow run or a task run."""
    return bool(FlowRunContext.get() or TaskRunContext.get())


def as_task[**P, R](
    function: Callable[P, R], name: str | None = None, after: Sequence[str] | None = None
) -> Callable[P, R]:
    """Wrap `function` in a Prefect task that runs in the caller's thread, so that a signal runs its `finally` blocks.

    The task is never cached, because equal inputs do not mean that the robot has already moved. Prefect receives
    neither its arguments, which it would traverse and copy, nor its exceptions, which the flow reports once.

    Args:
        function: The task's body. Outside a Prefect run it is called directly.
        name: The task run's name. Defaults to the function's name, with dashes.
        after: The names of the upstream task runs. Defaults to the last completed one.
    """
    task_key = function.__name__.strip("_").replace("_", "-")
    run_name = name or task_key

    @functools.wraps(function)
    def run_task(*args: P.args, **kwargs: P.kwargs) -> R:
        check_stop()
        if not is_in_prefect_run():
            return function(*args, **kwargs)
        results: list[R] = []
        errors: list[BaseException] = []

        def call_function() -> State:
            try:
                results.append(function(*args, **kwargs))
            except BaseException as error:
                errors.append(error)
                return Failed(message=str(error)) if isinstance(error, Exception) else Cancelled()
            return Completed()

        task: Any = Task(
            call_function,
            name=task_key,
            task_run_name=lambda: run_name,  # Prefect would treat braces in a plain string as a template.
            description=function.__doc__,
            cache_policy=NO_CACHE,
            persist_result=False,
        )
        task.task_key = task_key
        completed_states = _completed_states.get()
        try:
            state = task(wait_for=_select_upstream_states(completed_states or {}, after), return_state=True)
        finally:
            if errors:  # Takes precedence over Prefect's exceptions, such as Pause.
                raise errors[0]
        if completed_states is not None:
            completed_states.pop(run_name, None)
            completed_states[run_name] = state
        return results[0]

    return run_task


@contextmanager
def link_tasks() -> Iterator[None]:
    """Record the tasks that complete in this context, so that later tasks can declare them as upstream."""
    token = _completed_states.set({})
    try:
        yield
    finally:
        _completed_states.reset(token)


def _select_upstream_states(completed_states: dict[str, State], after: Sequence[str] | None) -> list[State]:
    names = list(completed_states)[-1:] if after is None else after
    return [completed_states[name] for name in names if name in completed_states]


def log_to_prefect(text: str, level: int = logging.INFO) -> None:
    """Write `text` at `level` to the log of the current task run or flow run, and not to the terminal."""
    if is_in_prefect_run():
        get_run_logger().log(level, "%s", text)


@contextmanager
def forward_logs_to_prefect() -> Iterator[None]:
    """Copy the records of the `griplab` logger to the current flow run's log."""
    flow_context = copy_context()

    class ForwardingHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            # Other threads inherit neither the flow run context nor the server settings.
            context = copy_context() if is_in_prefect_run() else flow_context
            context.run(log_to_prefect, record.getMessage(), record.levelno)

    logger.addHandler(handler := ForwardingHandler())
    try:
        yield
    finally:
        logger.removeHandler(handler)


def _is_informative(record: logging.LogRecord) -> bool:
    """Reject Prefect's final-state line: the UI already shows the state, and griplab logs its cause."""
    return not str(record.msg).startswith("Finished in state ")


for _logger_name in ("prefect.flow_runs", "prefect.task_runs"):
    logging.getLogger(_logger_name).addFilter(_is_informative)
