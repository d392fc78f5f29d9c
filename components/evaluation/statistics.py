"""95 % confidence intervals and effect sizes over seeds and evaluation episodes."""

from collections.abc import Sequence

import numpy as np
from scipy.special import betaincinv, stdtrit

CONFIDENCE = 0.95
Interval = tuple[float, float]


def compute_mean_interval(values: Sequence[float] | np.ndarray) -> Interval | None:
    """Return Student's t interval for the mean of `values`, or None for fewer than two values.

    A bootstrap interval would be too narrow at the usual three to five seeds.
    """
    if (count := len(values)) < 2:
        return None
    mean, margin = np.mean(values), stdtrit(count - 1, (1 + CONFIDENCE) / 2) * np.std(values, ddof=1) / np.sqrt(count)
    return float(mean - margin), float(mean + margin)


def compute_success_interval(successes: int, episodes: int) -> Interval:
    """Return the Clopper-Pearson interval for the rate `successes / episodes`. It stays valid at rates of 0 and 1."""
    failures, tail = episodes - successes, (1 - CONFIDENCE) / 2
    low = betaincinv(successes, failures + 1, tail) if successes else 0
    high = betaincinv(successes + 1, failures, 1 - tail) if failures else 1
    return float(low), float(high)


def compute_difference_interval(
    scores: Sequence[float], baseline_scores: Sequence[float], min_variances: tuple[float, float] = (0, 0)
) -> Interval | None:
    """Return Welch's interval for the mean of `scores` minus that of `baseline_scores`, or None at zero variance.

    Args:
        scores: At least two values.
        baseline_scores: At least two values.
        min_variances: The measurement variance of one value in each sample. It bounds the sample variance from below,
            because a small sample can underestimate it by chance.
    """
    counts = np.array([len(scores), len(baseline_scores)])
    mean_variances = np.maximum([np.var(scores, ddof=1), np.var(baseline_scores, ddof=1)], min_variances) / counts
    if not mean_variances.any():
        return None
    degrees_of_freedom = mean_variances.sum() ** 2 / (mean_variances**2 / (counts - 1)).sum()
    difference = np.mean(scores) - np.mean(baseline_scores)
    margin = stdtrit(degrees_of_freedom, (1 + CONFIDENCE) / 2) * mean_variances.sum() ** 0.5
    return float(difference - margin), float(difference + margin)


def compute_probability_of_improvement(scores: Sequence[float], baseline_scores: Sequence[float]) -> float:
    """Return the fraction of pairs in which `scores` exceeds `baseline_scores`. Ties count half (Mann-Whitney U)."""
    column, row = np.array(scores)[:, None], np.array(baseline_scores)
    return float(np.mean((column > row) + 0.5 * (column == row)))
