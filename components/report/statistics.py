"""Statistical comparison of learners over a few seeds, and the ranking of learners on each task.

The `compute_` functions return None where the data supports no estimate.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median

from scipy.stats import fisher_exact

from ..evaluation.statistics import (
    CONFIDENCE,
    Interval,
    compute_difference_interval,
    compute_mean_interval,
    compute_probability_of_improvement,
    compute_success_interval,
)
from .results import EvaluationPoint, RunResult, SeedGroup, SeedGroups, describe_differences, rank_groups

MIN_SEEDS = 3
"""Two seeds that agree by chance would give a misleadingly narrow interval."""
TIEBREAK_SUCCESS_PERCENT = 80


@dataclass(frozen=True)
class TaskRanking:
    """The outcome of comparing all learners under one heading."""

    task: str
    headline: str
    details: list[str]
    winner: str | None = None
    """The label of the learner whose lead over every other is statistically significant, if there is one."""


def count_successes(points: Sequence[EvaluationPoint]) -> tuple[int, int]:
    """Return the number of successful episodes and the total number of episodes in `points`."""
    success_count = sum(round(point.score * point.episodes / 100) for point in points)
    return success_count, sum(point.episodes for point in points)


def has_enough_seeds(*groups: SeedGroup) -> bool:
    """Return whether each of `groups` has at least `MIN_SEEDS` runs."""
    return all(len(group.results) >= MIN_SEEDS for group in groups)


def compute_score_interval(points: Sequence[EvaluationPoint], has_success: bool) -> Interval | None:
    """Return Student's t interval for the mean score of `points`, which holds one point per seed.

    If `has_success`, the interval is in percent, and contains the binomial interval of the pooled episodes.
    """
    interval = compute_mean_interval([point.score for point in points]) if len(points) >= MIN_SEEDS else None
    if interval is None:
        return None
    low, high = interval
    if not has_success:
        return interval if low < high else None
    lowest_rate, highest_rate = compute_success_interval(*count_successes(points))
    return max(0, min(low, 100 * lowest_rate)), min(100, max(high, 100 * highest_rate))


def compute_lead_interval(group: SeedGroup, baseline: SeedGroup) -> Interval | None:
    """Return Welch's interval for the mean final score of `group` minus that of `baseline`."""
    if not has_enough_seeds(group, baseline):
        return None
    min_variances = (_compute_sampling_variance(group), _compute_sampling_variance(baseline))
    interval = compute_difference_interval(_get_scores(group), _get_scores(baseline), min_variances)
    if interval and group.has_success:
        return max(interval[0], -100), min(interval[1], 100)
    return interval


def compute_fraction_higher(group: SeedGroup, baseline: SeedGroup) -> float | None:
    """Estimate the probability that a run of `group` has a higher final score than a run of `baseline`."""
    scores, baseline_scores = _get_scores(group), _get_scores(baseline)
    if not has_enough_seeds(group, baseline) or (group.has_success and not any(scores + baseline_scores)):
        return None
    return compute_probability_of_improvement(scores, baseline_scores)


def compute_fraction_sooner(group: SeedGroup, baseline: SeedGroup, score: float) -> float | None:
    """Return the fraction of seed pairs in which `group` reached `score` in less robot time than `baseline`.

    Pairs whose order is unknown, because a run ended too early, are ignored.
    """
    outcomes = (_compare_time_to_score(run, other, score) for run in group.results for other in baseline.results)
    known_outcomes = [outcome for outcome in outcomes if outcome is not None]
    return fmean(known_outcomes) if known_outcomes and has_enough_seeds(group, baseline) else None


def compute_median_minutes_to_score(group: SeedGroup, score: float) -> float | None:
    """Return the median robot minutes until `score`. A run that never reached it counts as infinite."""
    first_points = (result.find_first_reaching(score) for result in group.results)
    minutes = median(point.robot_minutes if point else math.inf for point in first_points)
    return minutes if math.isfinite(minutes) else None


def build_rankings(groups: SeedGroups) -> list[TaskRanking]:
    """Return one ranking per heading, with the caveats of its comparison appended to its details."""
    representatives, rankings = [task_groups[0] for task_groups in groups.values()], []
    for task_groups in groups.values():
        ranking = rank_learners(task_groups)
        caveats = [*_describe_other_conditions(task_groups[0], representatives), *_describe_reused_fits(task_groups)]
        rankings.append(replace(ranking, details=[*ranking.details, *caveats]))
    return rankings


def rank_learners(groups: list[SeedGroup]) -> TaskRanking:
    """Rank `groups`, which share one heading, by mean final score, and test the significance of the lead."""
    leader, *others = rank_groups(groups)
    if not others:
        details = [_describe_score(leader)]
        if interval := compute_score_interval(leader.final_scores, leader.has_success):
            details.append(f"The 95 % interval for the mean is {interval[0]:.1f} to {interval[1]:.1f}.")
        return TaskRanking(leader.task, f"Only {leader.label} was scored", details)
    if leader.has_success and leader.mean_score == 0:
        return TaskRanking(leader.task, "No winner", ["No evaluation episode of any run succeeded."])
    contenders = [other for other in others if not ((lead := compute_lead_interval(leader, other)) and lead[0] > 0)]
    runner_up = (contenders or others)[0]
    details = [_describe_score(leader), _describe_score(runner_up), _describe_significance(leader, runner_up)]
    if not contenders:
        return TaskRanking(leader.task, f"{leader.label} won", details, leader.label)
    if leader.mean_score == runner_up.mean_score:
        headline = f"No clear winner: {leader.label} and {runner_up.label} are tied"
    else:
        headline = f"No clear winner: {leader.label} is ahead"
    return TaskRanking(leader.task, headline, [*details, *_describe_fastest(groups)])


def _get_scores(group: SeedGroup) -> list[float]:
    return [point.score for point in group.final_scores]


def _compare_time_to_score(run: RunResult, baseline: RunResult, score: float) -> float | None:
    """Return 1 if `run` reached `score` first, 0 if `baseline` did, 0.5 for a tie, and None if unknown."""
    point, baseline_point = run.find_first_reaching(score), baseline.find_first_reaching(score)
    if point and baseline_point:
        return compute_probability_of_improvement([-point.robot_minutes], [-baseline_point.robot_minutes])
    # Right censoring: the order is unknown if one run ended before the other reached the score.
    if point and point.robot_minutes <= baseline.evaluation_points[-1].robot_minutes:
        return 1
    if baseline_point and baseline_point.robot_minutes <= run.evaluation_points[-1].robot_minutes:
        return 0
    return None


def _compute_sampling_variance(group: SeedGroup) -> float:
    """Return the binomial variance of one seed's success percentage, due to its finite number of episodes."""
    if not group.has_success:
        return 0
    success_count, episode_count = count_successes(group.final_scores)
    rate = (success_count + 2) / (episode_count + 4)  # The Agresti-Coull estimate, which is never 0 or 1.
    return 100**2 * rate * (1 - rate) * len(group.results) / episode_count


def _describe_score(group: SeedGroup) -> str:
    score = f"{group.mean_score:.1f} % success" if group.has_success else f"a return of {group.mean_score:.1f}"
    steps, seed_count = round(median(point.steps for point in group.final_scores)), len(group.results)
    return f"{group.label}: {score} after {steps:,} real steps ({seed_count} {'seed' if seed_count == 1 else 'seeds'})."


def _describe_significance(leader: SeedGroup, runner_up: SeedGroup) -> str:
    if has_enough_seeds(leader, runner_up):
        if not (interval := compute_lead_interval(leader, runner_up)):
            return "Scores do not vary between seeds, so the lead has no confidence interval."
        conclusion = "significant" if interval[0] > 0 else "not significant"
        return f"The 95 % interval for the lead is {interval[0]:.1f} to {interval[1]:.1f}, so the lead is {conclusion}."
    caveat = f"Comparing learners requires at least {MIN_SEEDS} seeds of each."
    if not leader.has_success:
        return caveat
    counts = [count_successes(group.final_scores) for group in (leader, runner_up)]
    p_value = fisher_exact([[successes, episodes - successes] for successes, episodes in counts]).pvalue
    rates = " against ".join(f"{successes}/{episodes}" for successes, episodes in counts)
    conclusion = "significant" if p_value < 1 - CONFIDENCE else "not significant"
    return f"{caveat} For these particular policies, {rates} is {conclusion} (Fisher's exact test, p = {p_value:.2g})."


def _describe_fastest(groups: list[SeedGroup]) -> list[str]:
    """Compare sample efficiency, which can separate learners whose final scores do not differ significantly."""
    minutes_by_label = {
        group.label: compute_median_minutes_to_score(group, TIEBREAK_SUCCESS_PERCENT)
        for group in groups
        if group.has_success
    }
    times = sorted((round(minutes, 1), label) for label, minutes in minutes_by_label.items() if minutes is not None)
    if len(times) < 2 or times[0][0] == times[1][0]:
        return []
    fastest_two = ", then ".join(f"{minutes} for {label}" for minutes, label in times[:2])
    return [f"Median robot minutes to {TIEBREAK_SUCCESS_PERCENT} %: {fastest_two}."]


def _describe_other_conditions(group: SeedGroup, representatives: list[SeedGroup]) -> list[str]:
    others = [
        other.conditions
        for other in representatives
        if other.task != group.task
        and (other.results[0].task, other.conditions.backend) == (group.results[0].task, group.conditions.backend)
    ]
    if not others:
        return []
    return [f"Not ranked against runs under other conditions: {describe_differences(group.conditions, others)}."]


def _describe_reused_fits(groups: list[SeedGroup]) -> list[str]:
    return [
        f"{group.label}: {count} of {len(group.results)} seeds started from an earlier run's fit, and count its robot "
        "time. Such seeds are not independent, so intervals over them may be too narrow. Set "
        "practice.reuse_fit=false for independent seeds."
        for group in groups
        if (count := sum(result.initial_fit_run is not None for result in group.results))
    ]
