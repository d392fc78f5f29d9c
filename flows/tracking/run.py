"""Logging to one active MLflow run, and the provenance tags that make a run reproducible."""

import functools
import json
import platform
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mlflow.entities import Metric
from mlflow.entities import Run as RunRecord

from ...components.errors import UserError
from ...components.store.dataset import DatasetStore, Snapshot
from ...components.store.numbering import format_numbers
from ..workspace import Workspace
from .metrics import MetricSeries, get_time_ms, sanitize_params, sanitize_tags
from .outbox import Outbox, OutboxSender

MAX_ERROR_LENGTH = 5000
VERSIONED_PACKAGES = (
    "griplab",
    "torch",
    "numpy",
    "mujoco",
    "gymnasium",
    "h5py",
    "opencv-contrib-python-headless",
    "dynamixel-sdk",
    "mlflow",
    "prefect",
)


class TrackedRun:
    """An active run. Its methods queue their data in `outbox`, so they never wait for MLflow.

    Create one with `RunLifecycle.start_run` or `RunLifecycle.reopen_run`.
    """

    def __init__(self, outbox: Outbox, record: RunRecord, store: DatasetStore, dataset_name: str) -> None:
        self.record = record
        self.id: str = record.info.run_id
        self.name: str = record.info.run_name
        self.dataset_name = dataset_name
        """The name of the dataset that the run records. Unlike `name`, it never changes."""
        self._metrics = MetricSeries(outbox.client, record)
        self._is_restored = False
        self._store = store
        self._dataset_locks = ExitStack()
        self.sender = OutboxSender(outbox)

    def log_metrics(self, metrics: Mapping[str, float], step: int, prefix: str = "") -> None:
        """Log `metrics` at `step`, with `prefix` before each name.

        Characters that MLflow rejects in a name become `_`. A non-numeric value is skipped with a warning.
        """
        values = {f"{prefix}{name}": value for name, value in metrics.items()}
        self._send_points(self._metrics.add_values(values, int(step)))

    def mark_restored(self) -> None:
        """Declare that a resumed run has logged its stored episodes again, so that its latest values are current."""
        self._is_restored = True
        self._send_points(self._metrics.create_corrections())

    def lock_dataset(self, name: str) -> None:
        """Prevent the removal of the dataset `name` until the run ends."""
        self._dataset_locks.enter_context(self._store.lock(name))

    def begin(self) -> None:
        """Mark the run as RUNNING."""
        self.sender.post("begin")

    def end(self, status: str, error: str | None = None) -> None:
        """End the run with `status` and the tag `error`. On a full disk it stays RUNNING until it is reconciled."""
        if status == "FINISHED" or self._is_restored:
            self._send_points(self._metrics.create_corrections())
        with suppress(OSError):
            self.sender.flush()
            if error:
                self.set_tags({"error": error[:MAX_ERROR_LENGTH]})
            self.sender.post("end", status=status, time_ms=get_time_ms())
        with self._dataset_locks:
            self.sender.close()

    def get_metric_history(self, key: str) -> list[tuple[int, float]]:
        """Return the (step, value) pairs of the metric `key`, by ascending step."""
        return self._metrics.get_history(key)

    def get_latest_value(self, key: str) -> float | None:
        """Return the last logged value of `key`, which after a dataset repair need not have the highest step."""
        return self._metrics.get_latest_value(key)

    def log_params(self, params: Mapping[str, Any]) -> None:
        """Log `params` as strings. MLflow rejects a new value for an existing param."""
        self.sender.post("params", values=sanitize_params(params))

    def set_tags(self, tags: Mapping[str, str]) -> None:
        """Add or overwrite `tags`."""
        self.sender.post("tags", values=sanitize_tags(tags))

    @contextmanager
    def write_artifact(self, name: str) -> Iterator[Path]:
        """Yield a path to write to, then log that file as the artifact `name`, which may contain slashes."""
        with self.sender.post_with_files("artifacts", name=name) as directory:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            yield directory / name

    def remove_artifact(self, name: str) -> None:
        """Delete the artifact file or directory `name`, if it exists."""
        self.sender.post("remove", name=name)

    def set_champion_alias(self, model: str, version: str, instead_of: str | None) -> None:
        """Promote `version` of the registered `model`, provided that the incumbent is still `instead_of`."""
        self.sender.post("champion", name=model, version=version, instead_of=instead_of)

    def set_version_score(
        self, model: str, version: str, metrics: Mapping[str, float], episode_count: int, backend: str
    ) -> None:
        """Record in the registry that `version` of `model` scored `metrics` in an evaluation on `backend`."""
        self.sender.post(
            "score", name=model, version=version, metrics=dict(metrics), episodes=episode_count, on=backend
        )

    def log_json(self, name: str, content: Any) -> None:
        """Log `content` as the JSON artifact `name`."""
        with self.write_artifact(name) as path:
            path.write_text(json.dumps(content, indent=2))

    def log_dataset(self, snapshot: Snapshot, context: str) -> None:
        """Record `snapshot` as a dataset of the run, in the role `context`, such as "training" or "output".

        The MLflow filter `datasets.digest = '...'` then finds every run that used exactly these episodes.
        """
        with suppress(UserError):  # `snapshot` is in memory, so the run can continue without the dataset.
            self.lock_dataset(snapshot.name)
        source = {"uri": f"datasets/{snapshot.name}"}  # Relative, so that it survives a move of the workspace.
        profile = {
            "episodes": len(snapshot.episodes),
            "steps": snapshot.episodes.steps,
            "synthetic": snapshot.synthetic,
        }
        self.sender.post(
            "dataset",
            context=context,
            name=snapshot.name,
            digest=snapshot.digest,
            source_type="local",
            source=json.dumps(source),
            profile=json.dumps(profile),
        )
        numbers = format_numbers(snapshot.numbers, max_ranges=len(snapshot.numbers))
        lineage = {"dataset": snapshot.name, "digest": snapshot.digest, "context": context, **profile}
        self.log_json(f"datasets/{snapshot.digest}.json", lineage | {"numbers": numbers})

    def _send_points(self, points: Iterable[Metric]) -> None:
        for point in points:
            self.sender.add_metric(point.key, point.value, point.timestamp, point.step)


def get_provenance_tags(workspace: Workspace) -> dict[str, str]:
    """Return tags with the git commits of griplab and `workspace`, and the Python and package versions."""
    commits = {
        "mlflow.source.git.commit": _read_git_commit(Path(__file__).parent),
        "workspace.git.commit": _read_git_commit(workspace.root),
    }
    tags = {"mlflow.source.name": "griplab", "version.python": platform.python_version()} | _get_version_tags()
    return tags | {name: commit for name, commit in commits.items() if commit}


@functools.cache
def _get_version_tags() -> dict[str, str]:
    return {f"version.{package}": version(package) for package in VERSIONED_PACKAGES}


def _read_git_commit(directory: Path) -> str:
    """Return the commit hash, with `-dirty` if tracked files changed, or "" without a repository or git."""
    command = ["git", "--no-optional-locks", "describe", "--always", "--abbrev=40", "--dirty", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=10).stdout.strip()
    except OSError, subprocess.TimeoutExpired:
        return ""
