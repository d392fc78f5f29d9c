"""Access to the Prefect API: server selection, links to MLflow runs, and reconciliation of flow run states."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import UUID

import httpx
from filelock import FileLock
from prefect import get_client, get_run_logger
from prefect.artifacts import create_link_artifact
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import State, StateType
from prefect.context import FlowRunContext, TaskRunContext
from prefect.exceptions import ObjectNotFound
from prefect.logging.handlers import APILogHandler
from prefect.settings import get_current_settings, temporary_settings
from prefect.states import Cancelled
from pydantic import BaseModel
from rich.console import Console

from ...components.errors import UserError
from ...components.files import is_locked, write_atomically
from ..servers.keys import KEY_HEADER, get_workspace_key
from ..servers.server import (
    HOST,
    PREFECT_PORT,
    PRIVATE_USER,
    get_process_server,
    is_serving,
    read_addresses,
    wait_for_prefect,
)
from ..workspace import Workspace
from .internals import flush_events

FLUSH_TIMEOUT_S = 10
FLOW_RUN_TAG = "prefect.flow_run_id"


@contextmanager
def connect_to_prefect(workspace: Workspace) -> Iterator[None]:
    """Use the configured Prefect server, or else that of `griplab up` in `workspace`, or else a private one.

    Raises:
        UserError: The server is unreachable.
    """
    with ExitStack() as stack:
        if not get_current_settings().api.url:
            stack.enter_context(temporary_settings(_select_local_server(workspace)))
            stack.callback(flush_prefect)
        check_reachable()
        yield


def _select_local_server(workspace: Workspace) -> dict[Any, Any]:
    """Return the client settings for the server of `griplab up`, or else for a private server, started on demand."""
    if is_serving(workspace) and (url := read_addresses(workspace).prefect) and (key := get_workspace_key(workspace)):
        return get_client_settings(url, key)
    private_server = get_process_server(workspace.make_state_directory("prefect"))
    with Console(stderr=True).status("Starting Prefect"):
        wait_for_prefect(private_server.server, workspace)
    return {"api.url": private_server.api_url, "api.auth_string": private_server.auth_string}


def get_client_settings(url: str, key: str) -> dict[Any, Any]:
    """Return the Prefect settings for the server of `griplab up` at `url`, authenticated with `key`."""
    # Custom headers are the only credentials that Prefect's client also sends in a WebSocket handshake.
    return {"api.url": f"{url}/api", "client.custom_headers": {KEY_HEADER: key}}


def flush_prefect() -> None:
    """Deliver the task states and logs that background threads have queued. Call this before the server stops."""
    flush_events(FLUSH_TIMEOUT_S)
    flush_logs()


def flush_logs() -> None:
    """Deliver the queued log records. Prefect waits up to 5 s."""
    APILogHandler().flush()


def get_connection_error() -> Exception | None:
    """Return the error of a health check of the current server, or None if it succeeds."""
    with get_client(sync_client=True) as client:
        return client.api_healthcheck()


def check_reachable() -> None:
    """Raise a UserError if the current server fails its health check."""
    if error := get_connection_error():
        url = httpx.URL(get_current_settings().api.url or "").copy_with(userinfo=b"")
        raise UserError(f"Cannot reach the Prefect server at {url} ({error}). Start it, or unset PREFECT_API_URL.")


def get_prefect_ui_url(workspace: Workspace) -> str:
    """Return the base URL, without credentials, of the UI that shows the flow runs of `workspace`."""
    settings = get_current_settings()
    # A private server has no UI. It shares its database with `griplab up`, which shows its runs.
    is_private = settings.api.auth_string and settings.api.auth_string.get_secret_value().startswith(PRIVATE_USER)
    if settings.api.url and not is_private:
        ui_url = httpx.URL(settings.ui_url or settings.api.url.removesuffix("/api"))
        return str(ui_url.copy_with(userinfo=b"")).rstrip("/")
    return read_addresses(workspace).prefect or f"http://{HOST}:{PREFECT_PORT}"


def link_flow_run(workspace: Workspace, run_name: str, run_url: str) -> dict[str, str]:
    """Link the current flow run to the MLflow run `run_name` at `run_url`, and name it after that run.

    Returns:
        The MLflow tags that link back to the flow run. Empty outside a flow run.
    """
    context = FlowRunContext.get()
    if not (context and context.flow_run):
        return {}
    flow_run = context.flow_run
    get_run_logger().info("%s in MLflow: %s", run_name, run_url)
    if not get_connection_error():
        with suppress(httpx.HTTPError, ObjectNotFound):
            create_link_artifact(run_url, f"{run_name} in MLflow", description=run_name)
            if not TaskRunContext.get():  # A study's cells share one flow run.
                _label_flow_run(context, run_name)
    return {
        FLOW_RUN_TAG: str(flow_run.id),
        "mlflow.note.content": f"[This run in Prefect]({get_prefect_ui_url(workspace)}/runs/flow-run/{flow_run.id})",
    }


def _label_flow_run(context: FlowRunContext, run_name: str) -> None:
    """Rename the flow run to `run_name`. A run from a form may have a user-defined name, so it gets a tag instead."""
    flow_run = context.flow_run
    assert flow_run
    if flow_run.deployment_id and not flow_run.auto_scheduled:
        context.client.update_flow_run(flow_run.id, tags={*flow_run.tags, run_name})
    else:
        context.client.set_flow_run_name(flow_run.id, run_name)


class FinalState(BaseModel):
    """The stored final state of a flow run. The defaults apply if its process dies."""

    place: str
    """The workspace ID."""
    type: StateType = StateType.CRASHED
    message: str | None = "Its process died."


class FlowStateRecord:
    """A file that holds a flow run's final state until the server has it. It is locked while the run is active."""

    def __init__(self, workspace: Workspace, flow_run_id: UUID) -> None:
        self._workspace_id = workspace.workspace_id
        self._path = workspace.make_state_directory("prefect", "open") / f"{flow_run_id}.json"
        self._lock = FileLock(self._path.with_suffix(".lock"))
        self._lock.acquire()
        self._write(FinalState(place=self._workspace_id))

    def save_state(self, state: State) -> None:
        """Store `state`. One that is not final, such as Suspended, is stored as Cancelled."""
        state_type = state.type if state.is_final() else StateType.CANCELLED
        self._write(FinalState(place=self._workspace_id, type=state_type, message=state.message))

    def release(self, is_delivered: bool) -> None:
        """Unlock the file, and delete it if the state `is_delivered` to the server."""
        self._lock.release()
        if is_delivered:
            _delete_record(self._path)

    def _write(self, final_state: FinalState) -> None:
        # A full disk must not mask the run's error.
        with suppress(OSError), write_atomically(self._path) as temporary_path:
            temporary_path.write_text(final_state.model_dump_json(), encoding="utf-8")


def reconcile_flow_runs(workspace: Workspace, is_shared_server: bool) -> None:
    """Send the undelivered final states of `workspace` to the server, which others may use if `is_shared_server`."""
    for path in workspace.state_directory.glob("prefect/open/[!.]*.json"):
        if not is_locked(path.with_suffix(".lock")):
            with suppress(OSError, httpx.HTTPError), get_client(sync_client=True) as client:
                stored = FinalState.model_validate_json(path.read_bytes())
                # If this workspace is a copy, the run may still be active in the original.
                if stored.place == workspace.workspace_id or not is_shared_server:
                    reconcile_flow_run(client, UUID(path.stem), State(type=stored.type, message=stored.message))
                _delete_record(path)


def reconcile_flow_run(client: SyncPrefectClient, flow_run_id: UUID, final_state: State) -> None:
    """Force `final_state` on a flow run that has no process, unless it has ended or awaits a Resume or Retry."""
    with suppress(ObjectNotFound):
        state = client.read_flow_run(flow_run_id).state
        if state and not (state.is_final() or state.is_scheduled() or state.state_details.pause_reschedule):
            client.set_flow_run_state(flow_run_id, Cancelled() if state.is_cancelling() else final_state, force=True)


def _delete_record(path: Path) -> None:
    path.unlink(missing_ok=True)
    path.with_suffix(".lock").unlink(missing_ok=True)
