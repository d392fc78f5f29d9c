"""Paired comparison of two policies on the same goals, decided by a sign test."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import binom

from ..collect import Actor
from ..seeds import RandomStream, make_numpy_rng
from .episodes import EpisodeEvaluator, EpisodeResult

SIGNIFICANCE_LEVEL = 0.05


@dataclass(frozen=True)
class SignTestResult:
    """A one-sided sign test for the challenger, ignoring ties. On successes it is McNemar's exact test."""

    wins: int
    losses: int

    @staticmethod
    def from_results(
        challenger: Sequence[EpisodeResult], incumbent: Sequence[EpisodeResult], has_success: bool
    ) -> SignTestResult:
        """Compare `challenger` with `incumbent` goal by goal: by success if `has_success`, otherwise by return."""
        challenger_scores = np.array([_get_score(result, has_success) for result in challenger])
        incumbent_scores = np.array([_get_score(result, has_success) for result in incumbent])
        return SignTestResult(
            wins=int(np.sum(challenger_scores > incumbent_scores)),
            losses=int(np.sum(challenger_scores < incumbent_scores)),
        )

    @property
    def p_value(self) -> float:
        """The probability of at least `wins` wins if both policies are equally good."""
        return float(binom.sf(self.wins - 1, self.wins + self.losses, 0.5))

    @property
    def is_significant(self) -> bool:
        return self.p_value < SIGNIFICANCE_LEVEL

    def is_significance_reachable(self, remaining_goals: int) -> bool:
        """Return whether winning all `remaining_goals` would make the result significant."""
        return SignTestResult(self.wins + remaining_goals, self.losses).is_significant


def run_paired_comparison(
    evaluator: EpisodeEvaluator,
    challenger: Actor,
    incumbent: Actor,
    goal_count: int,
    seed: int,
    has_success: bool,
    on_goal: Callable[[int], None] = lambda completed_count: None,
) -> tuple[list[EpisodeResult], list[EpisodeResult]]:
    """Return the results of `challenger` and `incumbent` on the same `goal_count` goals, drawn from `seed`.

    The order alternates between goals, so that drift of the rig favors neither policy. On hardware, the comparison
    stops as soon as significance is unreachable, which saves robot time and never changes the decision.

    Args:
        on_goal: Receives the number of completed goals after each one.

    Raises:
        RigFault: The rig failed, or every episode was aborted.
    """
    actors = (challenger, incumbent)
    results: tuple[list[EpisodeResult], list[EpisodeResult]] = ([], [])
    for goal_index in range(goal_count):
        goal_seed = int(make_numpy_rng(seed, RandomStream.FINAL_EVALUATION_GOALS, goal_index).integers(2**63))
        for actor_index in (goal_index % 2, 1 - goal_index % 2):
            rng = make_numpy_rng(goal_seed, RandomStream.FINAL_EVALUATION_GOALS)
            results[actor_index].append(evaluator.run_episode(actors[actor_index], rng))
        on_goal(goal_index + 1)
        if not evaluator.environment.is_simulation:
            sign_test = SignTestResult.from_results(*results, has_success)
            if not sign_test.is_significance_reachable(goal_count - goal_index - 1):
                break
    evaluator.check_any_completed()
    return results


def _get_score(result: EpisodeResult, has_success: bool) -> float:
    if has_success:
        return float(result.success)
    return -math.inf if result.is_aborted else result.total_reward
