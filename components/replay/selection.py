"""Selection of the episodes to replay, and loading them with their recorded task and rig."""

from dataclasses import dataclass

import numpy as np

from ..config import validate_config
from ..errors import UserError
from ..rig.model_spec import ModelRigSpec
from ..store.dataset import Dataset, Snapshot
from ..store.episodes import Episodes, Origin
from ..store.summary import find_incomplete_episodes
from ..tasks.catalog import describe_stored_problem, make_problem
from ..tasks.compatibility import parse_stored_rig
from ..tasks.problem import ProblemSpec
from ..tasks.rig_problem import RigProblem
from ..tasks.task import Rules

DEFAULT_MAX_EPISODES, DEFAULT_MAX_STEPS = 200, 20_000
MAX_EPISODES, MAX_STEPS = 2_000, 100_000
MAX_JOINT_STEPS = 750_000
"""Limits the steps times the joints of a rig with `model:`, whose charts have a line for each joint."""


@dataclass(frozen=True)
class StoredEpisode:
    """One episode of a dataset, with its number, provenance and the problem that it was recorded on."""

    number: int
    episode: Episodes
    origin: Origin
    problem: RigProblem | None
    """None for a Gymnasium environment."""
    excluded: str | None = None
    """The exclusion reason, which may be empty, or None if the episode is not excluded from training."""
    is_incomplete: bool = False
    """Whether a fault, an interrupt or a step budget ended it early, making it neither a success nor a failure."""

    @property
    def rig_problem(self) -> RigProblem:
        """`problem`, which must exist."""
        assert self.problem
        return self.problem


def sample_evenly(count: int, max_samples: int) -> np.ndarray:
    """Return up to `max_samples` evenly spaced indices in `range(count)`, always including the last."""
    return np.linspace(count - 1, 0, min(count, max_samples)).round().astype(int)[::-1]


def select_default_episodes(snapshot: Snapshot) -> list[int]:
    """Return evenly spaced episode numbers of `snapshot`, within the default episode and step budgets."""
    max_samples = int(np.clip(DEFAULT_MAX_STEPS / snapshot.episodes.lengths.mean(), 1, DEFAULT_MAX_EPISODES))
    return snapshot.numbers[sample_evenly(len(snapshot.numbers), max_samples)].tolist()


def check_page_size(snapshot: Snapshot) -> None:
    """Raise UserError if `snapshot` has more episodes or steps than a page can contain."""
    max_steps = MAX_STEPS
    if isinstance(parse_stored_rig(snapshot.origins[-1], snapshot.name), ModelRigSpec):
        max_steps = min(MAX_STEPS, MAX_JOINT_STEPS // snapshot.layout.action_size)
    if len(snapshot.numbers) > MAX_EPISODES or snapshot.episodes.steps > max_steps:
        raise UserError(
            f"The selection has {len(snapshot.numbers):,} episodes and {snapshot.episodes.steps:,} steps, but a page "
            f"is limited to {MAX_EPISODES:,} episodes and {max_steps:,} steps. Select fewer with --episode."
        )


def load_stored_episodes(dataset: Dataset, snapshot: Snapshot) -> list[StoredEpisode]:
    """Load the episodes of `snapshot` from `dataset` with their camera frames, sorted by number."""
    stored_episodes, excluded = [], dataset.read_manifest().excluded
    # Read each origin separately: a combined read keeps only the sensors and frames that all episodes have.
    for index, origin in enumerate(snapshot.origins):
        subset = dataset.read(snapshot.numbers[snapshot.origin_index == index], frames=True)
        spec = get_recorded_spec(subset)
        problem = make_rig_problem(spec) if spec.rig else None
        entries = zip(
            subset.numbers.tolist(), subset.episodes.split(), find_incomplete_episodes(subset).tolist(), strict=True
        )
        stored_episodes += [
            StoredEpisode(number, episode, origin, problem, excluded.get(number), is_incomplete)
            for number, episode, is_incomplete in entries
        ]
    return sorted(stored_episodes, key=lambda stored: stored.number)


def get_recorded_spec(snapshot: Snapshot) -> ProblemSpec:
    """Return the problem spec of the last episode of `snapshot`. Its rig is always the twin, never hardware."""
    rules = snapshot.origins[snapshot.origin_index[-1]].rules
    return describe_stored_problem(
        snapshot, validate_config(Rules, rules, f"The rules in dataset {snapshot.name!r}"), "joints"
    )


def make_rig_problem(spec: ProblemSpec) -> RigProblem:
    """Build the problem of a `spec` that has a rig."""
    problem = make_problem(spec)
    assert isinstance(problem, RigProblem)
    return problem
