"""Robust estimators that reject outliers, and equal the ordinary mean and RMS on a sample without any."""

import numpy as np

from ..angles import wrap_deg

OUTLIER_SIGMAS = 5.0
NORMAL_UPPER_QUARTILE = 1.1503
"""The 0.75 quantile of the absolute value of a standard normal variable."""


def find_inliers(residuals: np.ndarray, min_threshold: float = 0.0) -> np.ndarray:
    """Return a mask of the `residuals` within OUTLIER_SIGMAS of zero, or within `min_threshold`.

    The standard deviation is estimated along axis 0, and tolerates outliers in up to a quarter of the rows.
    """
    magnitudes = np.abs(residuals)
    std = np.quantile(magnitudes, 0.75, axis=0) / NORMAL_UPPER_QUARTILE
    return magnitudes <= np.maximum(OUTLIER_SIGMAS * std, min_threshold)


def compute_inlier_rms(residuals: np.ndarray) -> float:
    """Return the root mean square of the inliers among `residuals`, pooled over all columns."""
    return float(np.sqrt(np.square(residuals).mean(where=find_inliers(residuals))))


def subtract_mean_angle(angles_deg: np.ndarray) -> np.ndarray:
    """Return each column of `angles_deg` relative to the circular mean of its inliers, within [-180, 180)."""
    reference_deg = np.angle(np.exp(1j * np.radians(angles_deg)).sum(axis=0), deg=True)
    # The first reference only moves the discontinuity at 180 degrees away from the inliers.
    reference_deg += np.median(wrap_deg(angles_deg - reference_deg), axis=0)
    residuals_deg = wrap_deg(angles_deg - reference_deg)
    return wrap_deg(residuals_deg - residuals_deg.mean(axis=0, where=find_inliers(residuals_deg)))
