"""Synchronization of timings between schedules.yaml and Prefect. A timing is Prefect's `DeploymentSchedule`.

The schedules that may be paused are also recorded outside Prefect's database, so that losing it never resumes one.
A user can pause at any time, so every schedule is recorded while the UI is reachable, and is removed from the record
only if it is active when `griplab up` stops.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.filters import DeploymentFilter, FlowRunFilter
from prefect.client.schemas.objects import DeploymentSchedule
from prefect.client.schemas.responses import DeploymentResponse, FlowRunResponse
from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule
from prefect.client.schemas.sorting import FlowRunSort

from ...components.durations import format_duration
from ...components.files import write_atomically
from ..engine.internals import compute_start_times
from ..servers.server import has_served
from ..workspace import Workspace
from .schedules import ScheduleConfig

FILE_TIMING_SLUG = "griplab"
"""Distinguishes the timing in schedules.yaml from those that users add in Prefect's UI."""
MAX_PLANNING_DURATION = timedelta(minutes=5)
"""The longest time from the scheduler reading a timing until it has stored the resulting flow runs."""


@dataclass
class DeploymentSummary:
    """The result of deploying a workspace."""

    names: dict[UUID, str] = field(default_factory=dict)
    """The flow or schedule name of each deployment."""
    errors: dict[str, str] = field(default_factory=dict)
    """The error message of each invalid schedule, by name."""
    notices: list[str] = field(default_factory=list)
    """The changes in Prefect that schedules.yaml overrode."""


def set_timing(
    client: SyncPrefectClient, deployment: DeploymentResponse, schedule: ScheduleConfig, is_possibly_paused: bool
) -> list[str]:
    """Apply the timing of `schedule` to `deployment`, and return a notice for each change in Prefect it overrides.

    A paused timing stays paused. A missing one is recreated paused if the schedule `is_possibly_paused`.
    """
    file_timing = next((timing for timing in deployment.schedules if timing.slug == FILE_TIMING_SLUG), None)
    rule, notices = _build_rule(schedule), []
    if not schedule.active:
        for timing in deployment.schedules:
            if timing is file_timing:
                client.delete_deployment_schedule(deployment.id, timing.id)
            elif timing.active:
                client.update_deployment_schedule(deployment.id, timing.id, active=False)
                notices.append(f"`active: false` has paused {_format_timing(timing)}.")
    elif file_timing is None:
        new_timing = DeploymentScheduleCreate(schedule=rule, slug=FILE_TIMING_SLUG, active=not is_possibly_paused)
        client.create_deployment_schedules(deployment.id, [new_timing])
        if is_possibly_paused:
            notices.append("its timing is missing in Prefect and may have been paused. It was recreated as paused.")
    elif file_timing.schedule != rule:
        client.update_deployment_schedule(deployment.id, file_timing.id, schedule=rule)
        notices.append(f"schedules.yaml has replaced the timing {_format_timing(file_timing)}.")
    return notices


def _build_rule(schedule: ScheduleConfig) -> CronSchedule | IntervalSchedule:
    timezone = schedule.timezone or "UTC"
    if schedule.every:  # Without a fixed anchor, each restart would postpone the next run.
        anchor_date = datetime(2024, 1, 1, tzinfo=ZoneInfo(timezone))
        return IntervalSchedule(interval=schedule.every, anchor_date=anchor_date, timezone=timezone)
    return CronSchedule(cron=schedule.cron or "", timezone=timezone)


def find_active_schedules(client: SyncPrefectClient, summary: DeploymentSummary) -> set[str]:
    """Return the names of the schedules in `summary` whose timing from schedules.yaml is not paused."""
    return {
        summary.names[deployment.id]
        for deployment in map(client.read_deployment, summary.names)
        if any(timing.slug == FILE_TIMING_SLUG for timing in _list_active_timings(deployment))
    }


def _list_active_timings(deployment: DeploymentResponse) -> list[DeploymentSchedule]:
    return [] if deployment.paused else [timing for timing in deployment.schedules if timing.active]


def is_withdrawn(client: SyncPrefectClient, run: FlowRunResponse) -> bool:
    """Return whether the timing that created `run` has since been paused, edited or deleted.

    Prefect then deletes the future runs, but neither those that are due nor those that its scheduler is inserting.
    """
    is_retry = run.next_scheduled_start_time != run.expected_start_time  # A user requested it, so it is valid.
    if is_retry or not (run.auto_scheduled and run.deployment_id and run.created_by):
        return False
    timings = {timing.id: timing for timing in _list_active_timings(client.read_deployment(run.deployment_id))}
    return run.created_by.id not in timings or _is_outdated(run, timings[run.created_by.id])


def _is_outdated(run: FlowRunResponse, timing: DeploymentSchedule) -> bool:
    """Return whether `timing` was edited while or after `run` was planned, and no longer includes its start time."""
    assert run.created and run.expected_start_time and timing.updated
    if timing.updated < run.created - MAX_PLANNING_DURATION:
        return False
    start, end = min(run.created, run.expected_start_time), run.expected_start_time
    return end not in compute_start_times(timing.schedule, start=start, end=end)


def list_ui_timings(deployment: DeploymentResponse) -> list[str]:
    """Describe the timings of `deployment` that were added in Prefect's UI."""
    return [_format_timing(timing) for timing in deployment.schedules if timing.slug != FILE_TIMING_SLUG]


def read_timings(client: SyncPrefectClient, summary: DeploymentSummary) -> dict[str, str]:
    """Describe the next run and the timings of each schedule in `summary`, and of each flow that has a timing."""
    descriptions = {}
    for deployment in map(client.read_deployment, summary.names):
        if deployment.schedules or "schedule" in deployment.parameters:
            descriptions[summary.names[deployment.id]] = _describe_deployment(client, deployment)
    return descriptions | {name: f"does not run until this is fixed: {error}" for name, error in summary.errors.items()}


def _describe_deployment(client: SyncPrefectClient, deployment: DeploymentResponse) -> str:
    active_timings, parts = _list_active_timings(deployment), []
    if active_timings:
        timezone = getattr(active_timings[0].schedule, "timezone", None) or "UTC"
        parts.append(_describe_next_run(client, deployment, timezone))
    for timing in deployment.schedules:
        description = _format_timing(timing)
        parts.append(description if timing in active_timings else f"paused in Prefect: {description}")
    return "; ".join(parts) or "not active"


def _describe_next_run(client: SyncPrefectClient, deployment: DeploymentResponse, timezone: str) -> str:
    # The server's scheduler creates the same runs, but only in its next iteration.
    client.request("POST", "/deployments/{id}/schedule", path_params={"id": deployment.id}, json={})
    future_filter = {"state": {"type": {"any_": ["SCHEDULED"]}}, "expected_start_time": {"after_": datetime.now(UTC)}}
    runs = client.read_flow_runs(
        deployment_filter=DeploymentFilter.model_validate({"id": {"any_": [deployment.id]}}),
        flow_run_filter=FlowRunFilter.model_validate(future_filter),
        sort=FlowRunSort.EXPECTED_START_TIME_ASC,
        limit=1,
    )
    if not (runs and runs[0].expected_start_time):
        return "no run is scheduled yet"
    return f"next on {runs[0].expected_start_time.astimezone(ZoneInfo(timezone)):%a %d %b at %H:%M} ({timezone})"


def _format_timing(timing: DeploymentSchedule) -> str:
    rule = timing.schedule
    if isinstance(rule, IntervalSchedule):
        text = f"every {format_duration(rule.interval.total_seconds())}"
    elif isinstance(rule, CronSchedule):
        text = f"cron {rule.cron}"
    else:
        text = " ".join(getattr(rule, "rrule", "").split())
    return text if timing.slug == FILE_TIMING_SLUG else f"{text} (added in Prefect)"


def initialize_pause_record(workspace: Workspace) -> None:
    """Write an empty record if `workspace` is new, to distinguish it from one that version 0.4.0 served."""
    if not (has_served(workspace) or _get_record_path(workspace).exists()):
        write_possibly_paused(workspace, [])


def read_possibly_paused(workspace: Workspace, legacy_names: Iterable[str] = ()) -> set[str]:
    """Return the recorded schedule names, or `legacy_names` if version 0.4.0, which had no record, served last."""
    path = _get_record_path(workspace)
    if path.exists():
        return set(path.read_text(encoding="utf-8", errors="replace").splitlines())
    return set(legacy_names) if has_served(workspace) else set()


def write_possibly_paused(workspace: Workspace, names: Iterable[str]) -> None:
    """Replace the record of possibly paused schedules with `names`."""
    with write_atomically(_get_record_path(workspace)) as temporary_path:
        temporary_path.write_text("".join(f"{name}\n" for name in sorted(names)), encoding="utf-8")


def _get_record_path(workspace: Workspace) -> Path:
    return workspace.make_state_directory("schedules") / "possibly-paused.txt"
