"""The tables of a report. Cells are numbers, text or None.

The `PUBLISHED_` constants are the measurements on a physical rig in Valencia et al., "Comparison of Model-Based and
Model-Free Reinforcement Learning for Real-World Dexterous Robotic Manipulation Tasks".
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, median

from ..spreadsheet import Row
from .results import EvaluationPoint, ExcludedRun, SeedGroup, SeedGroups, rank_groups, select_best_groups
from .statistics import (
    MIN_SEEDS,
    compute_fraction_higher,
    compute_fraction_sooner,
    compute_lead_interval,
    compute_median_minutes_to_score,
    compute_score_interval,
)

PUBLISHED_SUCCESSES = {
    ("cube", "paper-mfrl"): 99,
    ("cube", "paper-mbrl"): 71,
    ("valve", "paper-mfrl"): 80,
    ("valve", "paper-mbrl"): 0,
}
"""Successes in 100 evaluation episodes, by task and preset."""

PUBLISHED_TRAINING_HOURS = {("cube", "paper-mfrl"): 5, ("valve", "paper-mfrl"): 20}
"""Approximate values."""

_MARKERS = ("finger_1_base", "finger_2_base", "finger_1_joint_2", "finger_2_joint_2", "finger_1_tip", "finger_2_tip")
_ERRORS_MM = {
    "cube": ((0.02, 0.04), (0.07, 0.10), (0.97, 2.39), (1.87, 0.75), (0.90, 1.45), (2.74, 1.85), (1.07, 2.12)),
    "valve": ((0.13, 0.09), (0.15, 0.32), (0.82, 1.23), (1.25, 2.23), (1.98, 2.36), (2.87, 3.98)),
}
PUBLISHED_MODEL_ERRORS = {
    task: {
        f"{marker}_{axis}_mm": error
        for marker, pair in zip((*_MARKERS, task), errors, strict=False)
        for axis, error in zip("xy", pair, strict=True)
    }
    for task, errors in _ERRORS_MM.items()
}
"""Mean one-step errors on 100 held-out steps, under griplab's names. The paper's joint 1 is the `base` marker."""
PUBLISHED_MODEL_ERRORS["valve"]["valve_deg"] = 3.41

SUCCESS_THRESHOLDS = (80, 95)
MAX_PAIRWISE_LEARNERS = 6
"""A task with more learners than this compares only the best one with each of the others."""
MAX_LISTED_MODELS = 6


@dataclass(frozen=True)
class Table:
    """A table of the report. `name` is its CSV file stem and HTML id."""

    name: str
    title: str
    note: str
    rows: list[Row]

    @property
    def columns(self) -> list[str]:
        """The names of the columns that have at least one value."""
        names = dict.fromkeys(name for row in self.rows for name in row)
        return [name for name in names if any(row.get(name) is not None for row in self.rows)]


def build_result_tables(groups: SeedGroups, excluded_runs: Sequence[ExcludedRun]) -> list[Table]:
    """Return the non-empty tables that precede the charts: final scores and excluded runs."""
    tables = [
        Table(
            "scores",
            "Final scores",
            "The success rate of the final evaluation in percent, or the mean return if a task has no success "
            f"criterion. Low and high are the 95 % confidence interval of the mean, for {MIN_SEEDS} or more seeds. "
            "Published values are from the paper's physical rig.",
            [_build_score_row(group) for task_groups in groups.values() for group in rank_groups(task_groups)],
        ),
        Table(
            "left-out",
            "Excluded runs",
            "These runs are omitted from all other results, which can bias a learner's mean upward.",
            [{"task": run.task, "learner": run.label, "seed": run.seed, "reason": run.reason} for run in excluded_runs],
        ),
    ]
    return [table for table in tables if table.rows]


def build_detail_tables(groups: SeedGroups) -> list[Table]:
    """Return the non-empty tables that follow the charts."""
    all_groups = [group for task_groups in groups.values() for group in task_groups]
    tables = [
        Table(
            "steps-to-reach",
            "Real steps to reach 80 % and 95 %",
            "Steps at the first evaluation that reached the score, so the resolution is the evaluation interval. A "
            "seed that never reached it ranks last, and > marks the lower bound that its step budget implies.",
            [
                _build_threshold_row(group, threshold)
                for group in all_groups
                if group.has_success
                for threshold in SUCCESS_THRESHOLDS
            ],
        ),
        Table(
            "comparisons",
            "Pairwise comparisons",
            "The difference in mean final score, each learner after its own budget, with its 95 % interval. Then the "
            "probability of improvement: the fraction of seed pairs in which the learner scored higher, or reached "
            f"80 % and 95 % in less robot time. Ties count half. Blank with fewer than {MIN_SEEDS} seeds of each, or "
            "if no pair is decided.",
            [row for task_groups in groups.values() for row in _build_comparison_rows(rank_groups(task_groups))],
        ),
        *(
            _build_model_error_table(task_number, task_groups)
            for task_number, task_groups in enumerate(groups.values(), 1)
        ),
        Table(
            "checks",
            "Periodic evaluations",
            "Each evaluation samples its goals independently of training. The last is the final evaluation.",
            [_build_evaluation_row(group, points) for group in all_groups for points in group.compute_curve()],
        ),
        Table(
            "runs",
            "Runs",
            "The MLflow run of each seed.",
            [
                {"task": group.task, "learner": group.label, "seed": result.seed, "run": result.run}
                | {"scored on": result.conditions.backend, "rig": result.conditions.rig or None}
                | {"initial fit from": result.initial_fit_run}
                | {"initial fit robot minutes": _round_optional(result.initial_fit_robot_minutes)}
                for group in all_groups
                for result in group.results
            ],
        ),
    ]
    return [table for table in tables if table.rows]


def _round_optional(value: float | None, digits: int = 1) -> float | None:
    return None if value is None else round(float(value), digits)


def _build_evaluation_row(group: SeedGroup, points: Sequence[EvaluationPoint]) -> Row:
    scores, episode_counts = [point.score for point in points], [point.episodes for point in points]
    min_count, max_count = min(episode_counts), max(episode_counts)
    low, high = compute_score_interval(points, group.has_success) or (None, None)
    estimates = {"mean": fmean(scores), "low": low, "high": high}
    return {
        "task": group.task,
        "learner": group.label,
        **{name: _round_optional(value) for name, value in estimates.items()},
        "real steps": round(median(point.steps for point in points)),
        "robot minutes": _round_optional(median(point.robot_minutes for point in points)),
        "seeds": len(points),
        "episodes a seed": min_count if min_count == max_count else f"{min_count} to {max_count}",
        "median": _round_optional(median(scores)),
        "worst": _round_optional(min(scores)),
        "by seed": ", ".join(f"{round(score, 1):g}" for score in scores),
    }


def _build_score_row(group: SeedGroup) -> Row:
    key = (group.results[0].task, group.results[0].preset)
    return _build_evaluation_row(group, group.final_scores) | {
        "simulated steps": round(median(result.simulated_steps for result in group.results)) or None,
        "spoiled test attempts": sum(result.aborted_test_episodes for result in group.results) or None,
        "published score": PUBLISHED_SUCCESSES.get(key),
        "published hours": PUBLISHED_TRAINING_HOURS.get(key),
    }


def _build_threshold_row(group: SeedGroup, threshold: int) -> Row:
    first_points = [result.find_first_reaching(threshold) for result in group.results]
    steps = [point.steps if point else math.inf for point in first_points]
    lower_bounds = [
        (point or final_point).steps for point, final_point in zip(first_points, group.final_scores, strict=True)
    ]
    return {
        "task": group.task,
        "learner": group.label,
        "score": threshold,
        "seeds that reached it": f"{sum(map(math.isfinite, steps))} of {len(steps)}",
        **{
            name: round(aggregate(steps)) if math.isfinite(aggregate(steps)) else f"> {round(aggregate(lower_bounds))}"
            for name, aggregate in (("median steps", median), ("fewest", min), ("most", max))
        },
        "median robot minutes": _round_optional(compute_median_minutes_to_score(group, threshold)),
    }


def _build_comparison_rows(groups: list[SeedGroup]) -> Iterator[Row]:
    """Yield one row per compared pair of `groups`, which must be in ranked order."""
    leader_pairs = [(groups[0], other) for other in groups[1:]]
    for group, other in itertools.combinations(groups, 2) if len(groups) <= MAX_PAIRWISE_LEARNERS else leader_pairs:
        low, high = compute_lead_interval(group, other) or (None, None)
        row: Row = {"task": group.task, "learner": group.label, "against": other.label}
        row |= {
            "lead": _round_optional(group.mean_score - other.mean_score),
            "low": _round_optional(low),
            "high": _round_optional(high),
        }
        row["higher final score"] = _round_optional(compute_fraction_higher(group, other), 2)
        for threshold in SUCCESS_THRESHOLDS if group.has_success else ():
            row[f"sooner to {threshold}"] = _round_optional(compute_fraction_sooner(group, other, threshold), 2)
        yield row


def _build_model_error_table(task_number: int, groups: list[SeedGroup]) -> Table:
    model_groups = select_best_groups([group for group in groups if group.results[0].model_errors], MAX_LISTED_MODELS)
    heading, published_errors = groups[0].task, PUBLISHED_MODEL_ERRORS.get(groups[0].results[0].task, {})
    measured = {name for group in model_groups for name in group.results[0].model_errors}
    rows = []
    for name in [name for name in published_errors if model_groups] + sorted(measured - published_errors.keys()):
        row: Row = {"quantity": name.replace("_", " "), "published": published_errors.get(name)}
        for group in model_groups:
            if pairs := [result.model_errors[name] for result in group.results if name in result.model_errors]:
                model_error, baseline_error = (round(fmean(errors), 2) for errors in zip(*pairs, strict=True))
                row |= {group.label: model_error, f"{group.label}: nothing moves": baseline_error}
        rows.append(row)
    note = (
        "Mean over seeds on each run's held-out episodes, so each model is evaluated on data from its own policy. "
        'The "nothing moves" columns are the persistence baseline on the same transitions.'
    )
    # Custom task names, and the conditions after a comma, are user text and unsafe in a file name.
    name = heading.replace(" ", "-") if published_errors and "," not in heading else str(task_number)
    return Table(f"model-errors-{name}", f"One-step error of the world model: {heading}", note, rows)
