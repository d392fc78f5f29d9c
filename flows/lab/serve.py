"""Startup and supervision of the servers and the runner of `griplab up`.

This process is long-lived and mostly idle, so it never imports torch.
"""

import logging
import multiprocessing
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
from filelock import FileLock, Timeout
from mlflow.exceptions import MlflowException
from prefect import get_client
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings, temporary_settings

from ...components.errors import RunStopped, UserError
from ..engine.client import check_reachable, get_client_settings, get_prefect_ui_url
from ..servers.keys import format_authorized_url, get_workspace_key
from ..servers.server import (
    PREFECT_PORT,
    ServerAddresses,
    ServerProcess,
    create_public_server,
    diagnose_prefect_failure,
    get_serving_lock_path,
    read_addresses,
    wait_for_prefect,
    write_addresses,
)
from ..steps.progress import show_spinner
from ..tracking.client import TrackingClient
from ..tracking.config import read_tracking_config
from ..tracking.server import create_mlflow_server
from ..workspace import Workspace
from .runner import FlowRunner
from .schedules import get_schedules_path, read_schedules
from .timings import (
    DeploymentSummary,
    find_active_schedules,
    initialize_pause_record,
    read_possibly_paused,
    read_timings,
    write_possibly_paused,
)

POLL_INTERVAL_S = 1
RECONCILE_INTERVAL_S = 10

logger = logging.getLogger("griplab")


@dataclass
class Lab:
    """The services of a running `griplab up`. `open_lab` creates it."""

    tracking_client: TrackingClient
    runner: FlowRunner
    servers: list[ServerProcess]
    key: str
    _deployment_summary: DeploymentSummary
    _schedules_mtime_ns: int
    _last_reconcile_s: float = 0.0
    _last_error: str | None = None

    @property
    def urls(self) -> dict[str, str]:
        """The links to the two UIs. Only those to the servers that griplab started include the key."""
        urls = {"prefect": get_prefect_ui_url(self.tracking_client.workspace), "mlflow": self.tracking_client.runs_url}
        return urls | {server.kind: format_authorized_url(urls[server.kind], self.key) for server in self.servers}

    def describe_timings(self) -> dict[str, str]:
        """Describe the next run and the timings of each schedule, by name."""
        return read_timings(self.runner.client, self._deployment_summary)

    def serve_until(self, stop_event: threading.Event) -> None:
        """Poll until `stop_event` is set. During a server outage, polls are retried and active runs continue."""
        while not stop_event.wait(POLL_INTERVAL_S):
            first_error = None
            for poll in (self._restart_servers, self._reload_schedules, self.runner.poll, self._reconcile_runs):
                try:
                    poll()
                except (httpx.HTTPError, MlflowException, OSError, UserError, RunStopped) as error:
                    service = "MLflow" if isinstance(error, MlflowException) else "Prefect"
                    first_error = first_error or f"{service}: {error}"
            if first_error and not self._last_error:
                logger.warning("Retrying while active runs continue. %s", first_error)
            elif self._last_error and not first_error:
                logger.warning("All services have recovered.")
            self._last_error = first_error

    def record_pauses(self) -> None:
        """Record the paused schedules just before Prefect stops. If this fails, all count as possibly paused."""
        with suppress(httpx.HTTPError, ObjectNotFound, OSError):
            workspace = self.tracking_client.workspace
            active_names = find_active_schedules(self.runner.client, self._deployment_summary)
            write_possibly_paused(workspace, read_possibly_paused(workspace) - active_names)

    def _restart_servers(self) -> None:
        for server in self.servers:
            if server.has_exited:
                logger.warning("The %s server exited and is restarting. See %s.", server.name, server.log_path)
                server.start()
                server.wait_until_ready()

    def _reload_schedules(self) -> None:
        workspace = self.tracking_client.workspace
        if (mtime_ns := _get_mtime_ns(get_schedules_path(workspace))) != self._schedules_mtime_ns:
            check_reachable()
            try:
                with _create_executor() as executor:
                    self._deployment_summary = _deploy(executor, workspace, self.runner.is_shared_server)
                self.runner.deployment_ids = list(self._deployment_summary.names)
                lines = [f"Schedule {name}: {timing}" for name, timing in self.describe_timings().items()]
                logger.info("%s", "\n".join(["Reloaded schedules.yaml.", *lines]))
            except UserError as error:
                logger.warning("The previous timings remain, and their runs fail until this is fixed: %s", error)
            self._schedules_mtime_ns = mtime_ns

    def _reconcile_runs(self) -> None:
        if self._last_error or time.monotonic() - self._last_reconcile_s > RECONCILE_INTERVAL_S:
            self.tracking_client.lifecycle.reconcile_runs()
            self._last_reconcile_s = time.monotonic()


@contextmanager
def open_lab(workspace: Workspace, prefect_port: int | None = None, mlflow_port: int | None = None) -> Iterator[Lab]:
    """Start each server for which no external one is configured, and deploy. On exit, cancel the runs it started.

    Args:
        workspace: The workspace to serve.
        prefect_port: Defaults to `PREFECT_PORT`. 0 selects a free port.
        mlflow_port: Defaults to `ui_port` in mlflow.yaml. 0 selects a free port.

    Raises:
        UserError: The workspace is already served, a port is in use, or all schedules are invalid.
        RunStopped: A server did not start, or rejected the deployments.
    """
    tracking_config, is_shared_server = read_tracking_config(workspace), bool(get_current_settings().api.url)
    schedules_mtime_ns = _get_mtime_ns(get_schedules_path(workspace))
    read_schedules(workspace).require_valid_schedule()
    if is_shared_server:
        check_reachable()
    with ExitStack() as stack:
        key = get_workspace_key(workspace)
        stack.enter_context(_lock_workspace(workspace, key))
        if key is None:
            raise UserError(
                f"{workspace.state_directory / 'key'} belongs to another account. Delete it to generate a new key."
            )
        prefect = mlflow = None
        with show_spinner("Starting Prefect and MLflow"), _create_executor() as executor:
            if not is_shared_server:
                port = PREFECT_PORT if prefect_port is None else prefect_port
                prefect = stack.enter_context(create_public_server(workspace, port, key))
                prefect.start()
                stack.enter_context(temporary_settings(get_client_settings(prefect.url, key)))
            # This creates the database, or updates its paths, before the server opens it.
            tracking_client = TrackingClient(workspace)
            if not tracking_config.is_server:
                port = tracking_config.ui_port if mlflow_port is None else mlflow_port
                mlflow = stack.enter_context(create_mlflow_server(workspace, tracking_config, port, key))
                mlflow.start()
            executor.submit(_call_deployments_function, "check_schedules", workspace.root).result()
            if prefect:
                wait_for_prefect(prefect, workspace)
            if mlflow:
                mlflow.wait_until_ready()
            initialize_pause_record(workspace)
            write_addresses(workspace, ServerAddresses(prefect=prefect and prefect.url, mlflow=mlflow and mlflow.url))
            stack.enter_context(FileLock(get_serving_lock_path(workspace)))
            summary = _deploy(executor, workspace, is_shared_server)
        runner = FlowRunner(workspace, stack.enter_context(get_client(sync_client=True)), is_shared_server)
        runner.deployment_ids = list(summary.names)
        servers = [server for server in (prefect, mlflow) if server]
        lab = Lab(tracking_client, runner, servers, key, summary, schedules_mtime_ns)
        if prefect:  # A shared server still accepts pauses after `griplab up` has stopped.
            stack.callback(lab.record_pauses)
        stack.callback(runner.stop)
        yield lab


@contextmanager
def _lock_workspace(workspace: Workspace, key: str | None) -> Iterator[None]:
    """Exclude a second `griplab up` from `workspace`. The error links to the running one with `key`."""
    try:
        lock = FileLock(workspace.make_state_directory() / "up.lock").acquire(timeout=0)
    except Timeout:
        addresses = filter(None, read_addresses(workspace).model_dump().values())
        links = " and ".join(format_authorized_url(url, key) if key else url for url in addresses)
        location = f", at {links}" if links else "."
        raise UserError(f"`griplab up` is already running in this workspace{location}") from None
    with lock:
        yield


def _create_executor() -> ProcessPoolExecutor:
    """Create a process for calls that import the flows' modules, so that their memory is freed when it exits."""
    ignore_sigint = {"initializer": signal.signal, "initargs": (signal.SIGINT, signal.SIG_IGN)}
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), **ignore_sigint)  # type: ignore[call-overload]


def _deploy(executor: ProcessPoolExecutor, workspace: Workspace, is_shared_server: bool) -> DeploymentSummary:
    settings = get_current_settings()
    client_settings = {"api.url": settings.api.url, "client.custom_headers": settings.client.custom_headers}
    future = executor.submit(_call_deployments_function, "deploy", workspace.root, client_settings, is_shared_server)
    summary = future.result()
    for notice in summary.notices:
        logger.warning("%s", notice)
    return summary


def _call_deployments_function(function_name: str, workspace_root: Path, *arguments: Any) -> Any:
    """Call a function of `deployments` by name, so that only the executor's process imports that module."""
    from . import deployments

    try:
        return getattr(deployments, function_name)(workspace_root, *arguments)
    except httpx.HTTPError as error:  # The parent process could not unpickle it.
        diagnose_prefect_failure(Workspace(workspace_root))
        raise RunStopped(f"Cannot register the deployments with Prefect: {error}") from None


def _get_mtime_ns(path: Path) -> int:
    return path.stat().st_mtime_ns if path.exists() else 0
