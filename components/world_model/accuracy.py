"""One-step prediction error and uncertainty calibration of the world model on held-out transitions."""

from bisect import bisect_left
from dataclasses import dataclass

from torch import Tensor

from ..nn.network import MIN_COLUMN_STD
from ..tasks.problem import Steps
from .ensemble import GaussianMixture, WorldModel

COVERAGE_LEVELS = (0.5, 0.8, 0.9, 0.95)
CALIBRATED_COVERAGE_RANGE = (0.83, 0.97)
"""The empirical coverage of the 90 % prediction interval at which the model counts as calibrated."""
MAX_TRANSITIONS = 10_000
STD_SCALES = [1.05**power for power in range(-14, 48)]


@dataclass(frozen=True)
class PredictionErrors:
    """Mean absolute one-step errors over `steps` transitions, by quantity. Each key ends in its unit."""

    steps: int
    model: dict[str, float]
    nothing_moves: dict[str, float]
    """The errors of the persistence baseline, which predicts that the state does not change."""


@dataclass(frozen=True)
class ModelAccuracy:
    """Prediction errors and interval coverage."""

    overall: PredictionErrors
    in_contact: PredictionErrors | None
    """Over the transitions in which the object moved. The persistence baseline is accurate on the others."""
    coverage: dict[float, float]
    """The empirical coverage of the central prediction interval, by nominal probability."""

    @property
    def uncertainty(self) -> str:
        """The stored calibration label: "overconfident", "honest" (calibrated) or "too cautious" (underconfident)."""
        low, high = CALIBRATED_COVERAGE_RANGE
        if self.coverage[0.9] < low:
            return "overconfident"
        return "too cautious" if self.coverage[0.9] > high else "honest"

    def to_metrics(self) -> dict[str, float]:
        """Return all values by metric name."""
        values = {f"coverage_{round(level * 100)}": fraction for level, fraction in self.coverage.items()}
        for prefix, errors in (("", self.overall), ("contact_", self.in_contact)):
            if errors:
                values[f"{prefix}held_out_steps"] = errors.steps
                values |= {f"{prefix}error/{name}": error for name, error in errors.model.items()}
                values |= {f"{prefix}nothing_moves/{name}": error for name, error in errors.nothing_moves.items()}
        return values


def measure_accuracy(model: WorldModel, held_out: Steps) -> ModelAccuracy:
    """Evaluate the ensemble mean and the intervals of `model` on the last MAX_TRANSITIONS of `held_out`."""
    problem, transitions = model.problem, held_out[-MAX_TRANSITIONS:]
    prediction = model.predict(transitions.state, transitions.goal, transitions.action)
    predicted = model.decode_next_state(prediction, prediction.mixture.mean().mean(dim=0))
    model_errors = problem.encoder.compute_errors(predicted, transitions.next_state)
    persistence_errors = problem.encoder.compute_errors(transitions.state, transitions.next_state)

    def average_errors(rows: Tensor | slice) -> PredictionErrors:
        means = (
            {name: float(error[rows].mean()) for name, error in errors.items()}
            for errors in (model_errors, persistence_errors)
        )
        return PredictionErrors(len(predicted[rows]), *means)

    has_moved = problem.encoder.has_object_moved(transitions.state, transitions.next_state)
    targets = model.compute_targets(transitions)
    return ModelAccuracy(
        overall=average_errors(slice(None)),
        in_contact=average_errors(has_moved) if has_moved is not None and has_moved.any() else None,
        coverage={level: _compute_coverage(prediction.mixture, targets, level) for level in COVERAGE_LEVELS},
    )


def compute_mean_error(model: WorldModel, held_out: Steps) -> float:
    """Return the mean absolute error on `held_out` in normalized units, which weights all targets equally."""
    transitions = held_out[-MAX_TRANSITIONS:]
    mixture = model.predict(transitions.state, transitions.goal, transitions.action).mixture
    return float((mixture.mean().mean(dim=0) - model.compute_targets(transitions)).abs().mean())


def calibrate_std_scale(model: WorldModel, held_out: Steps) -> float:
    """Return the `model.widening` at which the 90 % prediction interval covers 90 % of `held_out`."""
    transitions = held_out[-MAX_TRANSITIONS:]
    mixture = model.predict(transitions.state, transitions.goal, transitions.action).mixture
    targets = model.compute_targets(transitions)
    index = bisect_left(STD_SCALES, 0.9, key=lambda factor: _compute_coverage(mixture.scale_std(factor), targets, 0.9))
    return model.settings.widening * STD_SCALES[min(index, len(STD_SCALES) - 1)]


def _compute_coverage(mixture: GaussianMixture, targets: Tensor, level: float) -> float:
    is_covered = (mixture.cdf(targets).mean(dim=0) - 0.5).abs() <= level / 2
    # Exclude constant targets, such as an unrecorded reward, because every interval covers them.
    is_varying = targets.std(dim=0, correction=0) > MIN_COLUMN_STD
    return float((is_covered[:, is_varying] if is_varying.any() else is_covered).float().mean())
