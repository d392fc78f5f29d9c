"""Append a run's episodes to a dataset."""

import numpy as np

from ...components.counters import RunCounters
from ...components.store.dataset import Snapshot
from ...components.store.episodes import Episodes
from ...components.tasks.catalog import make_origin
from ...components.tasks.compatibility import convert_for_dataset, validate_append
from ...components.tasks.problem import Problem, ProblemSpec
from ..tracking.run import TrackedRun
from ..workspace import Workspace

MERGE_INTERVAL_EPISODES = 200


def validate_output_dataset(workspace: Workspace, name: str, problem: ProblemSpec) -> None:
    """Raise UserError if episodes of `problem` cannot be appended to the dataset `name`."""
    if (dataset := workspace.store.check_appendable(name)) is not None:
        validate_append(dataset, problem)


class EpisodeRecorder:
    """Opens or creates the dataset `name`, and locks it for `run`."""

    def __init__(self, workspace: Workspace, name: str, problem: Problem, run: TrackedRun) -> None:
        self.problem, self.run = problem, run
        self.dataset = workspace.store.open_or_create(name, problem.layout)
        run.lock_dataset(name)
        # Validated again, because another run may have appended to the dataset while this one waited for the lock.
        self._stored_spec = validate_append(self.dataset, problem.spec)

    def add_episode(self, episode: Episodes, policy: str, is_evaluation: bool = False) -> None:
        """Write `episode` to disk, with the name of its `policy` and whether it is an evaluation episode."""
        origin = make_origin(self.problem, self.run.id, policy).model_copy(update={"test": is_evaluation})
        if rig := self._stored_spec.rig:
            origin = origin.model_copy(update={"rig": rig.model_dump(mode="json")})
            episode = convert_for_dataset(episode, self._stored_spec.layout, self.dataset.layout)
        self.dataset.append(episode, origin)

    def read_run_episodes(self) -> Snapshot | None:
        """Return the episodes that this run has added in any of its attempts. Other runs may share the dataset."""
        snapshot = self.dataset.read_all()
        if snapshot is None:
            return None
        is_from_run = np.array([origin.run == self.run.id for origin in snapshot.origins])[snapshot.origin_index]
        return self.dataset.read(snapshot.numbers[is_from_run]) if is_from_run.any() else None

    def log_dataset(self, context: str) -> None:
        """Merge the dataset's files, and log this run's episodes to MLflow with the dataset `context`."""
        self.dataset.merge()
        if snapshot := self.read_run_episodes():
            self.run.log_dataset(snapshot, context)


class CountingRecorder(EpisodeRecorder):
    """A recorder that also counts and logs each episode, for runs that collect without training."""

    def __init__(self, workspace: Workspace, name: str, problem: Problem, run: TrackedRun, policy_name: str) -> None:
        super().__init__(workspace, name, problem, run)
        self.policy_name = policy_name
        self.counters = RunCounters()

    def record_episode(self, episode: Episodes) -> None:
        """Store, count and log `episode`."""
        self.add_episode(episode, self.policy_name)
        self._count_episode(episode)
        if self.counters.episodes % MERGE_INTERVAL_EPISODES == 0:
            self.dataset.merge()

    def count_stored_episodes(self) -> None:
        """Count and log the episodes of this run's earlier attempts."""
        if snapshot := self.read_run_episodes():
            for episode in snapshot.episodes.split():
                self._count_episode(episode)

    def _count_episode(self, episode: Episodes) -> None:
        self.counters.count_episode(episode)
        metrics = self.counters.get_episode_metrics(episode, self.problem.layout.has_success)
        self.run.log_metrics(metrics, self.counters.real_steps)
