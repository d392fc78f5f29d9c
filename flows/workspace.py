"""The workspace: the directory that holds a lab's datasets, its mlflow.yaml and griplab's state."""

import hashlib
import json
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ..components.errors import UserError
from ..components.trust import register_workspace

if TYPE_CHECKING:
    from ..components.store.dataset import DatasetStore


class Workspace:
    """The workspace at `directory`, by default $GRIPLAB_WORKSPACE or the working directory.

    Constructing one writes no file. It raises UserError if `directory` is a file.
    """

    def __init__(self, directory: str | Path | None = None) -> None:
        self.root = Path(directory or os.environ.get("GRIPLAB_WORKSPACE") or ".").expanduser().resolve()
        if self.root.exists() and not self.root.is_dir():
            raise UserError(f"The workspace {self.root} is a file; expected a directory.")
        self.datasets_directory = self.root / "datasets"
        # Custom tasks and environments are modules here. Append, so that they never shadow a library.
        if str(self.root) not in sys.path:
            sys.path.append(str(self.root))
        register_workspace(self.root, self.list_run_tasks)

    @property
    def store(self) -> DatasetStore:
        """The workspace's datasets."""
        from ..components.store.dataset import DatasetStore  # `dataset list` must not import NumPy and HDF5.

        return DatasetStore(self.datasets_directory)

    @property
    def state_directory(self) -> Path:
        """The directory of run state, server databases and caches."""
        return self.root / ".griplab"

    @property
    def workspace_id(self) -> str:
        """A hash of host and path that distinguishes workspaces, and copies of one, on a shared tracking server."""
        return hashlib.sha256(os.fsencode(f"{socket.gethostname()}:{self.root}")).hexdigest()[:8]

    def make_state_directory(self, *parts: str) -> Path:
        """Create and return the subdirectory `parts` of `state_directory`. Raise UserError if that fails."""
        directory = self.state_directory.joinpath(*parts)
        try:
            directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"Cannot write to the workspace {self.root}: {error.strerror}.") from None
        return directory

    def get_run_directory(self, run_id: str) -> Path:
        """Return the directory of the plan and checkpoint of the run `run_id`."""
        return self.state_directory / "runs" / run_id

    def list_run_tasks(self) -> Iterator[str]:
        """Yield the tasks of this workspace's runs, from their plans and from the run records that 0.4.0 wrote."""
        read_errors = (OSError, ValueError, LookupError, TypeError)
        for path in self.state_directory.glob("runs/*/plan.json"):  # `import` checks the names in an archive's plan.
            with suppress(*read_errors):
                yield str(json.loads(path.read_bytes())["problem"]["layout"]["task"])
        for path in self.state_directory.glob("mlflow/*-records/*.json"):
            with suppress(*read_errors):
                tags = json.loads(path.read_bytes())["tags"]
                # A replay's tag is copied from its dataset, and an imported run's from its archive.
                if tags["stage"] != "replay" and "imported" not in tags:
                    yield str(tags["task"])
