"""The accuracy of a twin's one-step predictions."""

from dataclasses import dataclass

import numpy as np

MIN_DISPLACEMENT, MIN_DISPLACEMENT_SIGMAS = 3.0, 6.0
"""The object is displaced if it moves by more than both: in degrees or millimeters, and in marker noise stds."""
MIN_DISPLACING_COUNT, MIN_DISPLACING_FRACTION = 3, 0.02
"""The object moved if at least this many transitions displaced it, and at least this fraction of them."""


@dataclass(frozen=True)
class TwinAccuracy:
    """Mean one-step prediction errors over the transitions without measurement outliers."""

    joints_deg: float
    object_deg: float | None
    """None if the object was removed."""
    object_mm: float | None
    """None if the object is hinged or was removed."""
    explained: float
    """The fraction of the object's motion that the twin predicts. 0 equals the persistence baseline, or no motion."""
    object_moved: bool

    @staticmethod
    def from_residuals(residuals: np.ndarray, displacements: np.ndarray, object_moved: bool) -> TwinAccuracy:
        """Summarize `residuals` [transitions, joints + object], given the object's `displacements`.

        The object's columns are its angle in degrees, after its x and y in millimeters unless it is hinged.
        """
        joint_errors, object_errors = np.split(np.abs(residuals), [-displacements.shape[1]], axis=1)
        error, displacement = (np.linalg.norm(values, axis=1).mean() for values in (object_errors, displacements))
        return TwinAccuracy(
            joints_deg=float(joint_errors.mean()),
            object_deg=float(object_errors[:, -1].mean()),
            object_mm=None if displacements.shape[1] == 1 else float(np.hypot(*object_errors[:, :2].T).mean()),
            explained=float(1 - error / displacement) if object_moved and displacement else 0.0,
            object_moved=object_moved,
        )

    def to_metrics(self) -> dict[str, float]:
        """Return the fields that are not None, as floats."""
        return {name: float(value) for name, value in vars(self).items() if value is not None}

    @property
    def summary(self) -> str:
        """A description for users, as a lowercase clause without a period."""
        if not self.object_moved:
            return "the object did not move, so the twin's contacts are untested"
        return f"the twin explains {max(self.explained, 0):.0%} of the object's motion"


def is_motion_significant(is_displaced: np.ndarray) -> bool:
    """Return whether enough transitions of the mask `is_displaced` moved the object to test the twin's contacts."""
    return bool(is_displaced.sum() >= max(MIN_DISPLACING_COUNT, MIN_DISPLACING_FRACTION * len(is_displaced)))
