"""Resolves a policy reference, which is either a run or the path of a policy file."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mlflow.entities import Run as RunRecord
from pydantic import BaseModel, ConfigDict

from ...components.config import validate_config
from ...components.learning.dry_run import check_policy
from ...components.learning.saving import SavedWeights, load_policy, read
from ...components.policy.policy import Policy
from .artifacts import POLICY_FILE
from .client import TrackingClient
from .database import resolve_policy_path


@dataclass(frozen=True)
class StoredPolicy:
    """A policy in a run or a file. Metadata that the source does not provide is None."""

    name: str
    open_file: Callable[[], AbstractContextManager[Path]]
    """Returns a context manager that yields a local path of the policy file."""
    record: RunRecord | None = None
    preset: str | None = None
    real_steps: int | None = None
    robot_time_s: float | None = None
    model_uri: str | None = None

    @property
    def tags(self) -> dict[str, str]:
        """The lineage tags for a run that uses this policy."""
        return {"policy_run_id": self.record.info.run_id} if self.record else {}

    def load(self) -> Policy:
        """Load the policy, after a dry run if it has custom classes."""
        with self.open_file() as path:
            if read(path, "policy").settings.classes:
                check_policy(partial(load_policy, path))
            return load_policy(path)

    def read_weights(self) -> SavedWeights:
        """Read the weights without building the networks."""
        with self.open_file() as path:
            return read(path, "policy")


class _PolicyOrigin(BaseModel):
    """Metadata of the run that trained a policy. Files of version 0.3.0 have none."""

    model_config = ConfigDict(allow_inf_nan=False)

    run: str | None = None
    preset: str | None = None
    real_steps: int | None = None
    robot_minutes: float | None = None


def find_policy(tracker: TrackingClient, reference: str) -> StoredPolicy:
    """Return the policy that `reference`, a file path or a run, identifies. Raise UserError if there is none."""
    open_file: Callable[[], AbstractContextManager[Path]]
    if path := resolve_policy_path(tracker.workspace, reference):
        record, open_file, metadata = None, lambda: nullcontext(path), read(path, "policy").origin
    else:
        record = tracker.repository.find_run(reference)
        open_file = partial(tracker.repository.fetch_artifact, record, POLICY_FILE, "policy")
        metadata = record.data.metrics | {"run": record.info.run_name, "preset": record.data.tags.get("preset")}
    origin = validate_config(_PolicyOrigin, metadata, reference)
    return StoredPolicy(
        name=origin.run or str(path),
        open_file=open_file,
        record=record,
        preset=origin.preset,
        real_steps=origin.real_steps,
        robot_time_s=None if origin.robot_minutes is None else 60 * origin.robot_minutes,
        model_uri=record.data.tags.get("model_uri") if record else None,
    )
