"""Registration of every flow and schedule as a Prefect deployment.

This module imports torch, so `griplab up` runs it in a short-lived process.
"""

import re
from pathlib import Path
from typing import Any

from prefect import get_client
from prefect.client.schemas.actions import DeploymentUpdate
from prefect.client.schemas.filters import DeploymentFilter, DeploymentFilterTags
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule
from prefect.settings import temporary_settings

from ...components.errors import UserError
from ..engine.flow import GriplabFlow
from ..engine.internals import compute_start_times
from ..workspace import Workspace
from .forms import build_form_schema
from .routine import FLOWS, routine, validate_steps
from .schedules import ScheduleConfig, ScheduleSet, get_schedules_path, read_schedules
from .timings import DeploymentSummary, list_ui_timings, read_possibly_paused, set_timing, write_possibly_paused

FORM_DEFAULTS = {"task": "valve"}


def check_schedules(workspace_root: Path) -> ScheduleSet:
    """Read and validate the schedules in `workspace_root`, and move the invalid ones to `errors`.

    Raises:
        UserError: The file is invalid, or all of its schedules are.
    """
    workspace = Workspace(workspace_root)
    schedule_set = read_schedules(workspace)
    for name, schedule in list(schedule_set.schedules.items()):
        try:
            validate_steps(workspace, name, schedule)
            _check_cron_matches_date(workspace, name, schedule)
        except UserError as error:
            schedule_set.errors[name] = str(error)
            del schedule_set.schedules[name]
    schedule_set.require_valid_schedule()
    return schedule_set


def _check_cron_matches_date(workspace: Workspace, name: str, schedule: ScheduleConfig) -> None:
    if schedule.cron:
        try:
            compute_start_times(CronSchedule(cron=schedule.cron, timezone=schedule.timezone), n=1)
        except ValueError:
            raise UserError(
                f"{get_schedules_path(workspace)}: schedules.{name}.cron: {schedule.cron!r} matches no date. "
                "Check its day and month."
            ) from None


def deploy(workspace_root: Path, client_settings: dict[Any, Any], is_shared_server: bool) -> DeploymentSummary:
    """Create or update a deployment for each flow and valid schedule, and delete those of removed schedules.

    The deployment of an invalid schedule stays unchanged.

    Args:
        workspace_root: The directory that holds schedules.yaml.
        client_settings: The Prefect settings that select the server.
        is_shared_server: Whether other workspaces may use the server. Names and tags then include the workspace ID,
            so that each workspace runs only its deployments.
    """
    workspace, schedule_set = Workspace(workspace_root), check_schedules(workspace_root)
    workspace_name = re.sub(r"\W+", "-", workspace_root.name)
    suffix = f" at {workspace_name}-{workspace.workspace_id}" if is_shared_server else ""
    owner_tag = f"griplab-{workspace.workspace_id}" if is_shared_server else "griplab"
    summary = DeploymentSummary(errors=schedule_set.errors)

    with temporary_settings(client_settings), get_client(sync_client=True) as client:
        owner_filter = DeploymentFilter(tags=DeploymentFilterTags(all_=[owner_tag]))
        existing = {
            (deployment.flow_id, deployment.name): deployment
            for deployment in client.read_deployments(deployment_filter=owner_filter)
        }
        schedule_names = schedule_set.schedules.keys() | schedule_set.errors.keys()
        possibly_paused = read_possibly_paused(workspace, legacy_names=() if existing else schedule_names)
        write_possibly_paused(workspace, possibly_paused)  # After an interrupted attempt, `existing` is not empty.

        def upsert_deployment(
            target_flow: GriplabFlow, name: str, description: str, defaults: dict[str, Any]
        ) -> DeploymentResponse:
            flow_id, schema = client.create_flow(target_flow), build_form_schema(target_flow)
            fields: dict[str, Any] = {"description": description, "parameter_openapi_schema": schema}
            # Recreating it would drop the timings, the pause and the parameters that were set in the UI.
            if deployment := existing.pop((flow_id, name + suffix), None):
                client.update_deployment(deployment.id, DeploymentUpdate(**fields))
            else:
                deployment = client.read_deployment(
                    client.create_deployment(flow_id, name + suffix, tags=[owner_tag], parameters=defaults, **fields)
                )
            summary.names[deployment.id] = name
            return deployment

        for name, target_flow in FLOWS.items():
            defaults = {key: value for key, value in FORM_DEFAULTS.items() if key in target_flow.parameters.properties}
            upsert_deployment(target_flow, name, (target_flow.description or "").split("\n")[0], defaults)
        for name, schedule in schedule_set.schedules.items():
            description = ", ".join(flow_name for step in schedule.steps for flow_name in step)
            deployment = upsert_deployment(routine, name, description, {"schedule": name})
            notices = set_timing(client, deployment, schedule, name in possibly_paused)
            summary.notices += [f"Schedule {name}: {notice}" for notice in notices]
        for deployment in existing.values():
            name = deployment.name.removesuffix(suffix)
            if name in schedule_set.errors:
                summary.names[deployment.id] = name
            else:
                client.delete_deployment(deployment.id)
                timings = list_ui_timings(deployment)
                summary.notices += [f"Schedule {name} was removed, including {timing}." for timing in timings]
    enabled_names = {name for name, schedule in schedule_set.schedules.items() if schedule.active}
    invalid_names = schedule_set.errors.keys() & (possibly_paused | set(summary.names.values()))
    write_possibly_paused(workspace, enabled_names | invalid_names)
    return summary
