"""The connection to a workspace's MLflow experiment, its UI URLs and the translation of MLflow's errors."""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from types import MappingProxyType

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from ...components.errors import RunStopped, UserError
from ..servers.server import read_addresses
from ..workspace import Workspace
from .backup import DatabaseBackup
from .config import URI_VARIABLE, read_tracking_config
from .internals import EXPERIMENT_TAGS, STORE_ERRORS, VIEW_KEY, ping_server
from .lifecycle import RunLifecycle
from .outbox import Outbox
from .repository import RunRepository

CONNECT_TIMEOUT_S = 5
SERVER_TIMEOUT_S = 3600

_context_tags: ContextVar[Mapping[str, str]] = ContextVar("context_tags", default=MappingProxyType({}))


class ServerUnavailableError(UserError):
    """The tracking server does not respond."""


@contextmanager
def apply_run_tags(tags: Mapping[str, str]) -> Iterator[None]:
    """Add `tags` to every run that starts in this context, such as the runs of a study or a schedule."""
    token = _context_tags.set({**_context_tags.get(), **tags})
    try:
        yield
    finally:
        _context_tags.reset(token)


class TrackingClient:
    """A connection to the MLflow experiment of `workspace`.

    Connecting creates the experiment if necessary, restores a lost SQLite database and reconciles interrupted runs.

    Attributes:
        client: MLflow's client.
        lifecycle: Starts, locks and reconciles runs.
        repository: Finds runs and downloads their artifacts.
        backup: The backup of the SQLite database, or None for any other backend store.

    Raises:
        ServerUnavailableError: The tracking server does not respond within CONNECT_TIMEOUT_S.
        UserError: The configuration is invalid, or the backend store cannot be opened.
    """

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.config = read_tracking_config(workspace)
        self.uri = self.config.get_uri(workspace)
        database = self.config.get_database_path(workspace)
        self.backup = DatabaseBackup(workspace, database) if database else None
        self.client, self.experiment_id = self._connect()
        self.repository = RunRepository(self)
        self.lifecycle = RunLifecycle(self)
        self.lifecycle.reconcile_runs(retry_rejected_s=0)

    @staticmethod
    def wait_for_server(workspace: Workspace) -> TrackingClient:
        """Connect, retrying for up to SERVER_TIMEOUT_S so that a short outage does not fail unattended work."""
        deadline_s = time.monotonic() + SERVER_TIMEOUT_S
        while time.monotonic() < deadline_s:
            with suppress(ServerUnavailableError):
                return TrackingClient(workspace)
            time.sleep(CONNECT_TIMEOUT_S)
        return TrackingClient(workspace)

    @property
    def context_tags(self) -> Mapping[str, str]:
        """The tags of the enclosing `apply_run_tags` contexts."""
        return _context_tags.get()

    @property
    def has_private_database(self) -> bool:
        """Whether the backend store is an SQLite file inside the workspace."""
        return bool(self.backup and self.backup.database.resolve().is_relative_to(self.workspace.root))

    @property
    def runs_url(self) -> str:
        """The URL of the experiment's run table in the MLflow UI."""
        has_view = EXPERIMENT_TAGS.keys() <= self.client.get_experiment(self.experiment_id).tags.keys()
        return self.get_run_url(None) + (f"&viewStateShareKey={VIEW_KEY}" if has_view else "")

    def get_run_url(self, run_id: str | None) -> str:
        """Return the MLflow UI URL of the run `run_id`, or of the run table if it is None."""
        server = self.config.public_uri.rstrip("/") if self.config.is_server else read_addresses(self.workspace).mlflow
        server = server or f"http://127.0.0.1:{self.config.ui_port}"
        path = f"experiments/{self.experiment_id}/runs" + (f"/{run_id}" if run_id else "")
        return f"{server}/#/{path}?workflowType=machine_learning"

    def get_outbox(self, run_id: str) -> Outbox:
        """Return the queue of undelivered messages of the run `run_id`."""
        directory = self.workspace.state_directory / "mlflow" / "outbox" / run_id
        return Outbox(self.client, directory, self.config.redact_error)

    def list_outboxes(self) -> list[Outbox]:
        """Return every outbox that exists on disk."""
        return [self.get_outbox(path.name) for path in self.workspace.state_directory.glob("mlflow/outbox/*/")]

    @contextmanager
    def translate_errors(self, prefix: str) -> Iterator[None]:
        """Re-raise store errors as a one-line RunStopped that starts with `prefix`, such as "Cannot read runs from"."""
        try:
            yield
        except STORE_ERRORS as error:
            raise RunStopped(self._format_error(prefix, error)) from None

    def _connect(self) -> tuple[MlflowClient, str]:
        if self.config.is_server:
            self._check_server()
        # Two processes that create one database concurrently both fail.
        with FileLock(self.workspace.make_state_directory("mlflow") / "open.lock"):
            try:
                if self.backup:
                    self.backup.restore_if_lost()
                client = MlflowClient(self.uri, self.uri)
                if self.backup:
                    self.backup.relocate_paths()
                    self.backup.save_if_missing()
                return client, self._open_experiment(client)
            except UserError:
                raise
            except (*STORE_ERRORS, ImportError, ValueError) as error:  # The last two: no driver, and a malformed URL.
                raise UserError(self._format_error("Cannot open", error)) from None

    def _check_server(self) -> None:
        """Fail fast, because MLflow's client retries for minutes."""
        try:
            ping_server(self.uri, CONNECT_TIMEOUT_S)
        except MlflowException:
            raise ServerUnavailableError(
                f"Cannot reach the tracking server {self.config.public_uri}. "
                f"Start it, or change tracking_uri in mlflow.yaml or {URI_VARIABLE}."
            ) from None

    def _open_experiment(self, client: MlflowClient) -> str:
        name = self.config.experiment
        experiment = client.get_experiment_by_name(name)
        if experiment is None:
            return client.create_experiment(name, self.config.get_artifact_location(self.workspace), EXPERIMENT_TAGS)
        if experiment.lifecycle_stage != "active":
            raise UserError(f"Experiment {name!r} was deleted. Restore it, or change `experiment` in mlflow.yaml.")
        return experiment.experiment_id

    def _format_error(self, prefix: str, error: Exception) -> str:
        cause, hint = self.config.redact_error(error), ""
        if self.backup and re.search("malformed|not a database|no such table", cause):
            hint = f" {self.backup.recovery_hint}"
        elif re.search("disk is full|disk I/O|No space", cause):
            hint = " Free some disk space, then try again."
        return f"{prefix} MLflow at {self.backup.database if self.backup else self.config.public_uri}: {cause}.{hint}"
