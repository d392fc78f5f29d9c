"""Robust nonlinear least squares over a rig's parameters, with a Gaussian (Laplace) approximation of the posterior.

Parameters are normalized offsets: deviations from the rig file in prior standard deviations.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from ..config import Config
from .priors import ParameterPrior, apply_offsets

CAUCHY_SCALE = 2.0
FINITE_DIFFERENCE_STEP = 0.15
"""In prior standard deviations. It is large because contacts make the residuals non-smooth."""
MAX_NORMALIZED_OFFSET, MAX_HEAVY_TAILED_OFFSET = 6.0, 20.0
"""Bounds on each parameter, in prior standard deviations."""

type ResidualFunction[S] = Callable[[Sequence[S]], np.ndarray]
"""Maps twins to residuals [twins, residuals], in units of their expected standard deviation."""


class LeastSquaresSolution(NamedTuple):
    """The maximum a posteriori offsets [parameters], their covariance and the final cost."""

    normalized_offsets: np.ndarray
    covariance: np.ndarray
    cost: float


def solve_least_squares[S: Config](
    rig: S,
    priors: list[ParameterPrior],
    residual_function: ResidualFunction[S],
    max_evaluations: int,
    initial_offsets: np.ndarray | None = None,
    step_size: float = FINITE_DIFFERENCE_STEP,
    is_chaotic: bool = False,
) -> LeastSquaresSolution:
    """Minimize the Cauchy loss of `residual_function` plus the prior cost, with finite-difference Jacobians.

    With `is_chaotic`, a derivative counts only as far as a forward and a backward difference agree on it. Impacts
    otherwise fill the Jacobian with noise, which shortens every step and makes the posterior overconfident.
    """
    parameter_count, sign = len(priors), 1
    is_heavy_tailed = [prior.is_heavy_tailed for prior in priors]

    def compute_robust_residuals(points: np.ndarray) -> np.ndarray:
        residuals = residual_function([apply_offsets(rig, priors, point) for point in points])
        prior_residuals = np.where(is_heavy_tailed, _apply_cauchy_loss(points), points)
        # Cauchy loss: a finger that passes an arm on the wrong side gives a large but uninformative residual.
        return np.hstack([_apply_cauchy_loss(residuals), prior_residuals])

    def compute_jacobian(point: np.ndarray) -> np.ndarray:
        nonlocal sign
        # Alternate forward and backward differences so that the solver does not stall at a non-differentiable point.
        sign = -sign
        steps = sign * step_size * np.eye(parameter_count + 1, parameter_count, -1)  # Row 0 is zero.
        center, *perturbed = compute_robust_residuals(point + steps)
        differences = perturbed - center
        if is_chaotic:
            differences = _apply_minmod(differences, center - compute_robust_residuals(point - steps[1:]))
        return (differences / (sign * step_size)).T

    initial_offsets = np.zeros(parameter_count) if initial_offsets is None else initial_offsets
    result = least_squares(
        lambda point: compute_robust_residuals(point[None])[0],
        initial_offsets,
        compute_jacobian,
        get_bounds(priors),
        ftol=2e-3,
        max_nfev=max_evaluations,
    )
    return LeastSquaresSolution(result.x, np.linalg.inv(result.jac.T @ result.jac), result.cost)


def estimate_posterior_stds[S: Config](
    rig: S, priors: list[ParameterPrior], residual_function: ResidualFunction[S], offsets: np.ndarray
) -> dict[str, float]:
    """Estimate the stds at `offsets` from a Jacobian that holds for one prior standard deviation in both directions.

    The solver's covariance is overconfident for this purpose: one finger that slips past the object in one finite
    difference makes a parameter appear well identified, even if the cost is flat on the other side.
    """
    identity = np.eye(len(priors))
    center, forward, backward = (
        residual_function([apply_offsets(rig, priors, offsets + step) for step in steps])
        for steps in (np.zeros((1, len(priors))), identity, -identity)
    )
    jacobian = _apply_minmod(forward - center, center - backward)
    weighted_jacobian = jacobian * _compute_cauchy_weights(center)
    prior_weights = np.where([prior.is_heavy_tailed for prior in priors], _compute_cauchy_weights(offsets), 1)
    covariance = np.linalg.inv(weighted_jacobian @ jacobian.T + np.diag(prior_weights))
    # Where the solver stopped short of the minimum, the remaining Gauss-Newton step adds to the error.
    step = covariance @ (weighted_jacobian @ center[0] + prior_weights * offsets)
    return extract_stds(priors, covariance + np.diag(step**2))


def _apply_minmod(forward: np.ndarray, backward: np.ndarray) -> np.ndarray:
    """Return the smaller of two finite differences where both have the same sign, and zero elsewhere."""
    return np.median([forward, backward, np.zeros_like(forward)], axis=0)


def _apply_cauchy_loss(residuals: np.ndarray) -> np.ndarray:
    """Return residuals whose squares are the Cauchy loss of `residuals`."""
    return np.sign(residuals) * CAUCHY_SCALE * np.sqrt(np.log1p(residuals**2 / CAUCHY_SCALE**2))


def _compute_cauchy_weights(residuals: np.ndarray) -> np.ndarray:
    """Return the weight that the Cauchy loss gives each of `residuals`, relative to least squares."""
    return 1 / (1 + residuals**2 / CAUCHY_SCALE**2)


def get_bounds(priors: list[ParameterPrior]) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper bounds [parameters] of the normalized offsets."""
    limits = np.array([MAX_HEAVY_TAILED_OFFSET if prior.is_heavy_tailed else MAX_NORMALIZED_OFFSET for prior in priors])
    return -limits, limits


def extract_stds(priors: list[ParameterPrior], covariance: np.ndarray) -> dict[str, float]:
    """Return the standard deviation of each of `priors` in `covariance`, by name."""
    return {prior.name: float(std) for prior, std in zip(priors, np.sqrt(covariance.diagonal()), strict=True)}
