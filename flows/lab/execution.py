"""Execution of a flow run that a schedule or a form created."""

from typing import Any
from uuid import UUID

from prefect import get_client
from prefect.states import Completed

from ..engine.client import flush_prefect
from ..engine.flow import prepare_flow
from ..tracking.client import TrackingClient, apply_run_tags
from ..tracking.database import FLOW_RUN_NAME_TAG
from ..workspace import Workspace
from .forms import parse_form_values, rename_flags_in_errors
from .routine import FIELD_NAMES, FLOWS, STARTED_BY_TAG, PreviousAttempts, routine

FAILURE_DELAY_S = 11
"""Two polls of Prefect's UI, which requests the state every 5 s, and the log every 5 s only after it has seen Running.
For a run that fails sooner, it would show no error until the page is reloaded."""


def execute_flow_run(flow_run_id: UUID) -> None:
    """Execute the pending flow run `flow_run_id` in the default workspace. A retry skips the completed work."""
    with get_client(sync_client=True) as client:
        flow_run = client.read_flow_run(flow_run_id)
        target_flow = (FLOWS | {routine.name: routine})[client.read_flow(flow_run.flow_id).name]
    if not (flow_run.state and flow_run.state.is_pending()):  # It was cancelled while this process started.
        return
    workspace = Workspace()

    @rename_flags_in_errors(FIELD_NAMES)
    def run_work() -> Any:
        # Validation happens inside the flow run, so that an error becomes its state message.
        arguments = parse_form_values(flow_run.parameters) | {"workspace": workspace.root}
        if target_flow is routine:
            return prepare_flow(routine, **arguments)()
        attempts = PreviousAttempts.find(TrackingClient(workspace), target_flow.name, str(flow_run_id))
        if finished_run := attempts.finished_run:
            return Completed(message=f"Already finished as {finished_run.info.run_name}. Start a new run to repeat it.")
        tags = {STARTED_BY_TAG: str(flow_run_id)}
        # A scheduled run's name is generated, and a study's runs are named after its cells.
        if not (flow_run.auto_scheduled or target_flow.name == "study"):
            tags[FLOW_RUN_NAME_TAG] = flow_run.name
        with apply_run_tags(tags):
            return attempts.prepare_remaining_work(target_flow, arguments)()

    target_flow.run_scheduled(run_work, flow_run, workspace, FAILURE_DELAY_S)
    flush_prefect()
