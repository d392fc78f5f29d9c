"""The files in a run's directory from which training resumes."""

import shutil
import time
from collections.abc import Callable, Collection

from ...components.counters import RunCounters
from ...components.learning.saving import SavedWeights, load_initial_weights, read, write_weights
from ...components.learning.training import TrainingLoop, restore_checkpoint, save_checkpoint
from ...components.policy.policy import Policy
from ...components.store.episodes import Episodes
from ...components.tasks.task_environment import TaskEnvironment
from ..workspace import Workspace

CHECKPOINT_INTERVAL_S = 30


class CheckpointStore:
    """The initial weights, checkpoint and counters of the run `run_id`."""

    def __init__(self, workspace: Workspace, run_id: str) -> None:
        self._directory = workspace.get_run_directory(run_id)
        self._initial_weights_path = self._directory / "start.safetensors"
        self._checkpoint_path = self._directory / "checkpoint.safetensors"
        self._counters_path = self._directory / "tally.json"
        self._last_save_time = time.monotonic()

    @property
    def is_save_due(self) -> bool:
        return time.monotonic() - self._last_save_time > CHECKPOINT_INTERVAL_S

    def save_initial_weights(self, weights: SavedWeights) -> None:
        """Store the `weights` that the run starts from, so that a resume does not depend on their source."""
        write_weights(self._initial_weights_path, "policy", weights)

    def load_initial_weights(self, policy: Policy) -> None:
        """Copy the run's initial weights, if it has any, into `policy`."""
        if self._initial_weights_path.exists():
            load_initial_weights(policy, read(self._initial_weights_path, "policy"), "The run's initial policy")

    def save(self, training: TrainingLoop) -> None:
        """Write a checkpoint of `training`, which must be between episodes."""
        save_checkpoint(self._checkpoint_path, training)
        self._last_save_time = time.monotonic()

    def save_counters(self, counters: RunCounters) -> None:
        """Write the part of `counters` that cannot be recomputed from the dataset."""
        counters.save(self._counters_path)

    def restore(
        self,
        training: TrainingLoop,
        episodes: Episodes | None,
        simulation: TaskEnvironment | None,
        on_episode: Callable[[Episodes], None],
        lost_episodes: Collection[int],
    ) -> None:
        """Restore `training` and its counters. The arguments are those of `restore_checkpoint`."""
        restore_checkpoint(self._checkpoint_path, training, episodes, simulation, on_episode, lost_episodes)
        training.counters.restore(self._counters_path)

    def read(self) -> SavedWeights | None:
        """Return the checkpoint, or None if there is none."""
        return read(self._checkpoint_path, "checkpoint") if self._checkpoint_path.exists() else None

    def delete(self) -> None:
        """Delete the checkpoint. The initial weights and the counters remain."""
        self._checkpoint_path.unlink()

    def copy_to(self, destination: CheckpointStore) -> None:
        """Copy the files that exist to the run of `destination`."""
        for path in (self._initial_weights_path, self._checkpoint_path, self._counters_path):
            if path.exists():
                shutil.copy(path, destination._directory)
