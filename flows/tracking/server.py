"""A workspace's MLflow server: the UI, and a tracking server that stores uploaded artifacts."""

from ..servers.server import ServerProcess
from ..workspace import Workspace
from .config import TrackingConfig


def create_mlflow_server(workspace: Workspace, config: TrackingConfig, port: int, key: str = "") -> ServerProcess:
    """Return an MLflow server for `workspace` on `port` (0: any free port), with the access key `key`."""
    from .internals import get_server_environment  # Importing MLflow takes seconds.

    # A single worker, because `mlflow server` adds a supervisor and job workers that use gigabytes of memory.
    directory = workspace.make_state_directory("mlflow")
    environment = get_server_environment(config.get_uri(workspace), (directory / "uploads").as_uri())
    return ServerProcess("mlflow", directory, port, environment | {"GRIPLAB_WORKSPACE": str(workspace.root)}, key)
