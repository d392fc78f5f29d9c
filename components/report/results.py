"""The per-run results that a report compares, grouped by task, evaluation conditions and learner."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

import numpy as np

MAX_NAMED_PARAMETERS = 3
HEADING_SUFFIXES = {"hardware": " on hardware", "simulated rig": " on a simulated rig"}
ConditionValues = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class EvaluationConditions:
    """The conditions under which a run was evaluated. Scores are comparable only under equal conditions."""

    backend: str = "twin"
    """`twin`, `gym`, `simulated rig` or `hardware`."""
    rig: str = ""
    """The rig's identity, or the name of a twin that models no particular rig."""
    rules: ConditionValues = ()
    twin: ConditionValues = ()
    """The values in the rig file of a twin. Empty for other backends, whose file is only an estimate."""
    fit_run: str = ""
    """The run that fitted the twin, if the twin is a stored fit."""

    @property
    def is_on_rig(self) -> bool:
        return self.backend in HEADING_SUFFIXES

    @property
    def parameters(self) -> dict[str, str]:
        """The task rules, rig identity and twin values, by dotted key."""
        return self._identifiers | dict(self.twin)

    @property
    def summary(self) -> dict[str, str]:
        """`parameters`, with a digest in place of the twin's values."""
        digest = {"twin": hashlib.sha256(repr(self.twin).encode()).hexdigest()[:6]} if self.twin else {}
        return self._identifiers | digest

    @property
    def _identifiers(self) -> dict[str, str]:
        return dict(self.rules) | {"rig": self.rig, "fit": self.fit_run or "none"}


def format_heading(task: str, conditions: EvaluationConditions, alternatives: Collection[EvaluationConditions]) -> str:
    """Return `task`, its backend, and whatever distinguishes `conditions` from `alternatives` on that backend."""
    peers = [conditions, *(other for other in alternatives if other.backend == conditions.backend)]
    values, keys = conditions.parameters, _find_differing_keys([peer.parameters for peer in peers])
    if len(keys) > MAX_NAMED_PARAMETERS:
        values, keys = conditions.summary, _find_differing_keys([peer.summary for peer in peers])
    qualifiers = [f"{key}={values.get(key, 'unset')}" for key in keys]
    return ", ".join([task + HEADING_SUFFIXES.get(conditions.backend, ""), *qualifiers])


def describe_differences(conditions: EvaluationConditions, others: Sequence[EvaluationConditions]) -> str:
    """Name the parameters in which `conditions` differs from `others`, with the values on both sides."""
    values, other_values = conditions.parameters, [other.parameters for other in others]
    keys, clauses = _find_differing_keys([values, *other_values]), []
    for key in keys[:MAX_NAMED_PARAMETERS]:
        value = values.get(key, "unset")
        alternatives = sorted({other.get(key, "unset") for other in other_values} - {value})
        clauses.append(f"{key} is {value} here, not {' or '.join(alternatives)}")
    if remaining_count := len(keys[MAX_NAMED_PARAMETERS:]):
        clauses.append(f"and {remaining_count} more in the runs' rig.yaml")
    return "; ".join(clauses)


def _find_differing_keys(mappings: Sequence[Mapping[str, str]]) -> list[str]:
    keys = dict.fromkeys(key for mapping in mappings for key in mapping)
    return [key for key in keys if len({mapping.get(key) for mapping in mappings}) > 1]


class EvaluationPoint(NamedTuple):
    """One evaluation of a policy, after `steps` real steps and `robot_minutes` of training."""

    steps: int
    robot_minutes: float
    score: float
    """The success rate in percent, or the mean return if the task has no success criterion."""
    episodes: int


@dataclass(frozen=True)
class RunResult:
    """The measurements of one training run."""

    task: str
    preset: str
    label: str
    """Identifies the learner. Runs of a task that differ only in their seed have the same label."""
    seed: int
    has_success: bool
    evaluation_points: list[EvaluationPoint]
    """In chronological order. The last is the final evaluation."""
    returns: np.ndarray
    """The return of each training episode after the warm-up, shape (episodes,)."""
    model_errors: dict[str, tuple[float, float]]
    """The one-step errors of the world model and of the persistence baseline, by quantity."""
    run: str = ""
    conditions: EvaluationConditions = field(default_factory=EvaluationConditions)
    simulated_steps: int = 0
    """Training steps that ran in simulation instead of on the rig."""
    aborted_test_episodes: int = 0
    initial_fit_run: str | None = None
    """The earlier run whose fit this one started from."""
    initial_fit_robot_minutes: float | None = None
    """The robot minutes of that fit, which this run's total includes."""

    def find_first_reaching(self, score: float) -> EvaluationPoint | None:
        """Return the first evaluation with at least `score`, or None."""
        return next((point for point in self.evaluation_points if point.score >= score), None)


class ExcludedRun(NamedTuple):
    """A run that a report omits, with the reason."""

    task: str
    label: str
    seed: int | None
    reason: str


@dataclass(frozen=True)
class SeedGroup:
    """Runs that differ only in their seed."""

    results: list[RunResult]
    heading: str = ""
    """Names the task and the conditions. Groups under different headings are never compared."""

    @property
    def task(self) -> str:
        return self.heading or self.results[0].task

    @property
    def conditions(self) -> EvaluationConditions:
        return self.results[0].conditions

    @property
    def label(self) -> str:
        return self.results[0].label

    @property
    def has_success(self) -> bool:
        return self.results[0].has_success

    @property
    def final_scores(self) -> list[EvaluationPoint]:
        return [result.evaluation_points[-1] for result in self.results]

    @property
    def mean_score(self) -> float:
        return fmean(point.score for point in self.final_scores)

    def compute_curve(self) -> list[tuple[EvaluationPoint, ...]]:
        """Return one tuple of all seeds per evaluation, aligned at the end because a warm-up can skip early ones."""
        count = min(len(result.evaluation_points) for result in self.results)
        return list(zip(*(result.evaluation_points[-count:] for result in self.results), strict=True))


SeedGroups = dict[str, list[SeedGroup]]
"""The groups under each heading."""


def group_results(results: Iterable[RunResult]) -> SeedGroups:
    """Group `results` by task, evaluation conditions and label."""
    results_by_group: dict[tuple[str, EvaluationConditions, str], list[RunResult]] = defaultdict(list)
    conditions_by_task: dict[str, list[EvaluationConditions]] = defaultdict(list)
    for result in results:
        results_by_group[result.task, result.conditions, result.label].append(result)
        if result.conditions not in conditions_by_task[result.task]:
            conditions_by_task[result.task].append(result.conditions)
    groups: SeedGroups = defaultdict(list)
    for (task, conditions, _), seed_results in results_by_group.items():
        heading = format_heading(task, conditions, conditions_by_task[task])
        groups[heading].append(SeedGroup(seed_results, heading))
    return dict(groups)


def rank_groups(groups: list[SeedGroup]) -> list[SeedGroup]:
    """Return `groups` in descending order of mean final score."""
    return sorted(groups, key=lambda group: -group.mean_score)


def select_best_groups(groups: list[SeedGroup], count: int) -> list[SeedGroup]:
    """Return the `count` groups with the highest mean scores, in their original order."""
    best_labels = {group.label for group in rank_groups(groups)[:count]}
    return [group for group in groups if group.label in best_labels]
