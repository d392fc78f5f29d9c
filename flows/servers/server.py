"""Prefect and MLflow server processes on loopback, and the record of their addresses.

This module does not import Prefect, so that a command can start a server before its slow imports.
"""

import atexit
import functools
import os
import secrets
import sqlite3
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import httpx
from pydantic import BaseModel

from ...components.errors import RunStopped, UserError
from ...components.files import is_locked, write_atomically
from ..workspace import Workspace
from .keys import KEY_VARIABLE

HOST = "127.0.0.1"
LOOPBACK_NAMES = (HOST, "localhost", "::1")
PREFECT_PORT = 4200
PRIVATE_USER = "griplab-private-server"
START_TIMEOUT_S = 300
STOP_TIMEOUT_S = 10
MIN_FREE_BYTES = 2**20

ServerKind = Literal["private-prefect", "prefect", "mlflow"]


class ServerProcess:
    """A server in a child process. As a context manager, it stops the server on exit.

    The child runs in a new session, so Ctrl-C cannot kill it before the final states are recorded. It exits when its
    stdin pipe closes, however the parent ends.

    Args:
        kind: The application to serve.
        directory: The working directory, which receives server.log.
        port: The TCP port. 0 selects a free one.
        environment: Additional environment variables.
        key: The key that requests must carry. An empty one disables that check.
    """

    def __init__(
        self, kind: ServerKind, directory: Path, port: int = 0, environment: Mapping[str, str] = {}, key: str = ""
    ) -> None:
        self.kind, self.directory, self.port, self.key = kind, directory, port, key
        # Other accounts can read a process's arguments, but not its environment.
        self.environment = {**environment, KEY_VARIABLE: key}
        self.name = "MLflow" if kind == "mlflow" else "Prefect"
        self.log_path = directory / "server.log"
        self.process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    @property
    def has_exited(self) -> bool:
        return self.process is not None and self.process.poll() is not None

    def start(self) -> None:
        """Start or restart the server, and return once its port is bound. Requests block until it is ready.

        Raises:
            UserError: The port cannot be bound.
            RunStopped: The process exited before it bound the port.
        """
        self.stop()
        with self.log_path.open("ab") as log_file:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.process", self.kind, HOST, str(self.port)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log_file,
                cwd=self.directory,
                env=os.environ | self.environment,
                start_new_session=True,
            )
        assert self.process.stdout
        port_or_error = self.process.stdout.readline().decode().strip()
        if not port_or_error:
            raise self._create_startup_error()
        if not port_or_error.isdigit():
            raise UserError(
                f"{self.name} cannot bind port {self.port}: {port_or_error.lower()}. Stop the program "
                f"that uses it, or choose another with --{self.name.lower()}-port (0 selects a free port)."
            )
        self.port = int(port_or_error)

    def wait_until_ready(self) -> None:
        """Block until the health check succeeds. Raise RunStopped if the server exits or times out."""
        health_url = f"{self.url}/health" if self.kind == "mlflow" else f"{self.url}/api/health"
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        try:
            # The socket is already listening, so one request blocks until the server is ready or has exited.
            httpx.get(health_url, headers=headers, timeout=START_TIMEOUT_S, trust_env=False).raise_for_status()
        except httpx.HTTPError:
            raise self._create_startup_error() from None

    def stop(self) -> None:
        """Terminate the server, and kill it after `STOP_TIMEOUT_S`."""
        if self.process:
            with self.process:
                self.process.terminate()
                try:
                    self.process.wait(STOP_TIMEOUT_S)
                except subprocess.TimeoutExpired:
                    self.process.kill()

    def _create_startup_error(self) -> RunStopped:
        return RunStopped(f"The {self.name} server did not start. See {self.log_path}.")


class ServerAddresses(BaseModel):
    """The base URLs of the servers of `griplab up`. None where an external server is configured."""

    prefect: str | None = None
    mlflow: str | None = None


def get_serving_lock_path(workspace: Workspace) -> Path:
    """Return the file that is locked while the recorded addresses are live. A copy of `workspace` has it unlocked."""
    return workspace.state_directory / "serving.lock"


def is_serving(workspace: Workspace) -> bool:
    """Return whether `griplab up` is serving `workspace`."""
    return is_locked(get_serving_lock_path(workspace))


def has_served(workspace: Workspace) -> bool:
    """Return whether `griplab up` has ever run in `workspace`."""
    return _get_addresses_path(workspace).exists()


def read_addresses(workspace: Workspace) -> ServerAddresses:
    """Return the addresses of the current or most recent `griplab up` in `workspace`."""
    path = _get_addresses_path(workspace)
    return ServerAddresses.model_validate_json(path.read_bytes()) if path.exists() else ServerAddresses()


def write_addresses(workspace: Workspace, addresses: ServerAddresses) -> None:
    """Record `addresses` for links and for other commands in `workspace`."""
    with write_atomically(_get_addresses_path(workspace)) as temporary_path:
        temporary_path.write_text(addresses.model_dump_json())


def _get_addresses_path(workspace: Workspace) -> Path:
    return workspace.state_directory / "addresses.json"


@dataclass(frozen=True)
class PrivateServer:
    """A Prefect server without UI or scheduler. It shares its database with `griplab up`, which shows its runs."""

    server: ServerProcess
    auth_string: str
    """`user:password`, which excludes the machine's other accounts."""

    @property
    def api_url(self) -> str:
        return f"{self.server.url}/api"


@contextmanager
def start_private_server(directory: Path) -> Iterator[PrivateServer]:
    """Run a private server with its database in `directory`. Requests block until it is ready."""
    auth_string = f"{PRIVATE_USER}:{secrets.token_hex(16)}"
    environment = _get_storage_environment(directory) | {
        "PREFECT_SERVER_API_AUTH_STRING": auth_string,
        "PREFECT_SERVER_UI_ENABLED": "false",
    }
    with ServerProcess("private-prefect", directory, environment=environment) as server:
        server.start()
        yield PrivateServer(server, auth_string)


@functools.cache
def get_process_server(directory: Path) -> PrivateServer:
    """Return this process's private server for `directory`. It starts on the first call and stops at exit."""
    stack = ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(start_private_server(directory))


def prestart_private_server(workspace: Workspace) -> None:
    """Start the private server early if `workspace` has a database already, so a mistyped command creates no files."""
    directory = workspace.state_directory / "prefect"
    is_writable = os.access(directory / "prefect.db", os.W_OK)
    if is_writable and not (os.environ.get("PREFECT_API_URL") or is_serving(workspace)):
        get_process_server(directory)


def create_public_server(workspace: Workspace, port: int, key: str) -> ServerProcess:
    """Create, without starting it, the Prefect server with UI and scheduler that requires `key` on `port`."""
    directory = workspace.make_state_directory("prefect")
    environment = _get_storage_environment(directory) | {
        "PREFECT_SERVER_UI_API_URL": "/api",  # Relative, so the UI also works as localhost or through an SSH tunnel.
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(directory / "ui"),
        "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "15",
        "GRIPLAB_WORKSPACE": str(workspace.root),
    }
    return ServerProcess("prefect", directory, port, environment, key)


def _get_storage_environment(directory: Path) -> dict[str, str]:
    # The database path is relative, because Prefect would parse a `?` or `%` in `directory` as URL syntax.
    return {"PREFECT_HOME": str(directory), "PREFECT_SERVER_DATABASE_CONNECTION_URL": "sqlite+aiosqlite:///prefect.db"}


def wait_for_prefect(server: ServerProcess, workspace: Workspace) -> None:
    """Block until `server` is ready. If it fails, raise the most specific error that `workspace` explains."""
    try:
        server.wait_until_ready()
    except RunStopped:
        get_process_server.cache_clear()  # The next flow in this process starts a new server.
        diagnose_prefect_failure(workspace)
        raise


def diagnose_prefect_failure(workspace: Workspace) -> None:
    """Check whether the disk or the database of `workspace` caused a Prefect failure.

    Raises:
        RunStopped: Prefect's directory is not writable.
        UserError: The database is corrupt. It is not replaced automatically, because it holds the user's history.
    """
    database_path = workspace.state_directory / "prefect" / "prefect.db"
    try:  # A test write also detects an exceeded quota, which the free disk space does not show.
        with tempfile.TemporaryFile(dir=workspace.make_state_directory("prefect")) as test_file:
            test_file.write(bytes(MIN_FREE_BYTES))
    except OSError as error:
        raise RunStopped(
            f"Prefect cannot write to {database_path.parent}: {error.strerror}. Free some disk space."
        ) from None
    if database_path.exists() and (corruption := _find_corruption(database_path)):
        raise UserError(
            f"Prefect's database is corrupt ({corruption}). Stop any `griplab up`, delete {database_path} and the "
            "prefect.db-* files next to it, and try again. This loses Prefect's history and the timings added in its "
            "UI. Datasets, policies and MLflow runs are unaffected, and paused schedules stay paused."
        )


def _find_corruption(database_path: Path) -> str | None:
    try:
        with closing(sqlite3.connect(database_path)) as connection:
            (check_result,) = connection.execute("PRAGMA quick_check(1)").fetchone()
    except sqlite3.OperationalError:  # Locked or inaccessible, which deleting the file would not fix.
        return None
    except sqlite3.DatabaseError as error:
        return str(error)
    return None if check_result == "ok" else check_result.splitlines()[-1]
