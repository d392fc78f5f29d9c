"""The runner that starts each due flow run in a separate process.

Prefect's runner (`serve`) is unsuitable for a robot. It starts every overdue run, with no hook to reject one. After
three consecutive failed polls it exits and terminates its runs, so a short outage would abort a long run.
"""

import logging
import os
import subprocess
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from uuid import UUID

import httpx
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.responses import FlowRunResponse, SetStateStatus
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings
from prefect.states import Cancelled, Crashed, Pending

from ..engine.client import reconcile_flow_run, reconcile_flow_runs
from ..workspace import Workspace
from .schedules import STILL_RUNNING_MESSAGE
from .timings import is_withdrawn

MAX_START_DELAY = timedelta(minutes=5)
STOP_TIMEOUT_S = 60

logger = logging.getLogger("griplab")


class FlowRunner:
    """Starts and monitors the flow runs of `deployment_ids`.

    Args:
        workspace: The workspace in which the flow runs execute.
        client: An open client of the Prefect server.
        is_shared_server: Whether other workspaces may use that server.
    """

    def __init__(self, workspace: Workspace, client: SyncPrefectClient, is_shared_server: bool) -> None:
        self.workspace, self.client, self.is_shared_server = workspace, client, is_shared_server
        self.deployment_ids: list[UUID] = []
        self._serving_since = datetime.now(UTC)
        self._processes: dict[UUID, subprocess.Popen[bytes]] = {}
        self._deployment_ids_by_run: dict[UUID, UUID | None] = {}

    def poll(self) -> None:
        """Report the flow runs that have ended, and start those that are due."""
        ended_run_ids = [run_id for run_id, process in self._processes.items() if process.poll() is not None]
        reconcile_flow_runs(self.workspace, self.is_shared_server)
        for run_id in ended_run_ids:
            self._report_exit(run_id)
        with suppress(ObjectNotFound):  # A run or deployment was deleted during this poll. The next one is consistent.
            self._start_due_runs()

    def _start_due_runs(self) -> None:
        now = datetime.now(UTC)
        due_runs = self.client.get_scheduled_flow_runs_for_deployments(self.deployment_ids, scheduled_before=now)
        # A retry waits until the process of the previous attempt has exited.
        due_runs = [run for run in due_runs if run.id not in self._processes]
        for run in [run for run in due_runs if is_withdrawn(self.client, run)]:
            due_runs.remove(run)
            self.client.delete_flow_run(run.id)
        missed_runs = find_missed_runs(due_runs, self._serving_since, now)
        for run in sorted(due_runs, key=_get_start_time):
            if run in missed_runs:
                message = "The scheduled start time passed while griplab could not start the run."
                self.client.set_flow_run_state(run.id, Cancelled(name="Missed", message=message))
            elif run.auto_scheduled and run.deployment_id in self._deployment_ids_by_run.values():
                self.client.set_flow_run_state(run.id, Cancelled(name="Skipped", message=STILL_RUNNING_MESSAGE))
            elif self.client.set_flow_run_state(run.id, Pending()).status == SetStateStatus.ACCEPT:
                self._start_process(run)

    def stop(self) -> None:
        """Terminate the active runs, and allow them `STOP_TIMEOUT_S` to disable torque and save their data."""
        for process in self._processes.values():
            process.terminate()
        deadline_s = time.monotonic() + STOP_TIMEOUT_S
        for process in self._processes.values():
            try:
                process.wait(max(0, deadline_s - time.monotonic()))
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
        with suppress(httpx.HTTPError):
            reconcile_flow_runs(self.workspace, self.is_shared_server)
            for run_id in list(self._processes):
                self._report_exit(run_id, is_stopped=True)

    def _start_process(self, run: FlowRunResponse) -> None:
        environment = {
            **os.environ,
            **get_current_settings().to_environment_variables(exclude_unset=True),
            "GRIPLAB_WORKSPACE": str(self.workspace.root),
        }
        log_path = self._get_log_path(run.id)
        log_path.touch(mode=0o600)  # The log will contain the live page's key.
        with log_path.open("ab") as log_file:
            self._processes[run.id] = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.process", str(run.id)],
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                cwd=self.workspace.root,
                env=environment,
                start_new_session=True,
            )
        self._deployment_ids_by_run[run.id] = run.deployment_id
        _log_event(f"Started {self._format_title(run)}")

    def _report_exit(self, run_id: UUID, is_stopped: bool = False) -> None:
        exit_status = self._processes[run_id].returncode
        crash_message = f"The run's process exited with status {exit_status}. See {self._get_log_path(run_id)}."
        reconcile_flow_run(self.client, run_id, Cancelled() if is_stopped else Crashed(message=crash_message))
        try:
            run = self.client.read_flow_run(run_id)
        except ObjectNotFound:
            _log_event("Stopped a run that was deleted in Prefect")
        else:
            reason = f": {run.state.message}" if run.state and run.state.message else ""
            _log_event(f"{run.state_name} {self._format_title(run)}{reason}")
        del self._processes[run_id], self._deployment_ids_by_run[run_id]

    def _format_title(self, run: FlowRun | FlowRunResponse) -> str:
        with suppress(httpx.HTTPError):
            return f"{run.parameters.get('schedule') or self.client.read_flow(run.flow_id).name} ({run.name})"
        return run.name

    def _get_log_path(self, run_id: UUID) -> Path:
        return self.workspace.make_state_directory("logs") / f"{run_id}.log"


def find_missed_runs(due_runs: list[FlowRunResponse], serving_since: datetime, now: datetime) -> list[FlowRunResponse]:
    """Return the `due_runs` that must not start, because the robot would move at an unexpected time.

    A run is missed if it is more than `MAX_START_DELAY` late at `now`. One that a timing created is also missed if it
    was due before `serving_since`, or if a newer run of its deployment is due.
    """
    newest_runs = {run.deployment_id: run for run in sorted(due_runs, key=_get_start_time) if run.auto_scheduled}
    return [
        run
        for run in due_runs
        if now - _get_start_time(run) > MAX_START_DELAY
        or (run.auto_scheduled and (_get_start_time(run) < serving_since or run is not newest_runs[run.deployment_id]))
    ]


def _get_start_time(run: FlowRunResponse) -> datetime:
    assert run.next_scheduled_start_time
    return run.next_scheduled_start_time


def _log_event(message: str) -> None:
    logger.info("%s  %s", time.strftime("%a %H:%M"), message)
