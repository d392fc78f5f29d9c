"""Prefect's private interfaces, which have no public equivalent. Check them when upgrading Prefect.

The server application is the one exception: `servers.apps` imports it, so that a server starts without this module.
"""

import asyncio
from contextvars import copy_context
from datetime import datetime
from typing import Any, cast

from prefect import Flow
from prefect.client.schemas.schedules import SCHEDULE_TYPES
from prefect.events.worker import EventsWorker
from prefect.flow_engine import run_flow
from prefect.states import State
from prefect.task_runners import ProcessPoolTaskRunner
from pydantic import TypeAdapter


def flush_events(timeout_s: float) -> None:
    """Wait up to `timeout_s` until the queued events, which include task states, have reached the server."""
    EventsWorker.drain_all(timeout=timeout_s)


def run_flow_engine(flow: Flow, **engine_options: Any) -> State:
    """Run `flow` with `engine_options` (`parameters`, `wait_for`, `flow_run`) and return its final state.

    `Flow.__call__` cannot run an existing flow run, and would add the defaults to the recorded parameters.
    """
    return cast(State, run_flow(flow, return_type="state", **engine_options))


def compute_start_times(schedule: SCHEDULE_TYPES, **limits: Any) -> list[datetime]:
    """Return the times at which the server's scheduler fires `schedule`, within `limits` (`n`, `start`, `end`).

    Raises:
        ValueError: No date matches a cron expression.
    """
    from prefect.server.schemas import schedules as server_schemas  # Slow to import, and only `griplab up` needs it.

    server_schedule = TypeAdapter[Any](server_schemas.SCHEDULE_TYPES).validate_python(schedule.model_dump())
    return asyncio.run(server_schedule.get_dates(**limits))


class ContextProcessPoolTaskRunner(ProcessPoolTaskRunner):
    """A process pool that forwards its workers' logs and task states to the server in its creator's settings."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._creator_context = copy_context()

    def _forward_subprocess_messages(self) -> None:
        # Prefect runs this in a thread that does not inherit the settings, and would start a temporary server there.
        self._creator_context.run(super()._forward_subprocess_messages)
