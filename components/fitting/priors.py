"""Priors for system identification: how a normalized offset changes the values of a rig file."""

import cmath
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ..angles import wrap_deg
from ..config import Config
from ..rig.gripper_spec import MAX_DELAY_S, MAX_ZERO_DEG

KeyPath = tuple[str | int, ...]
MIN_LENGTH_MM = 1.0
SIGNIFICANT_DIGITS = 5


@dataclass(frozen=True)
class ParameterPrior:
    """The prior of one scalar parameter, centered on the rig file's value."""

    name: str
    keys: tuple[KeyPath, ...]
    """The paths of the values in the rig file that this parameter changes together."""
    std: float
    """The prior standard deviation, in the value's unit or, for a "factor", of its natural logarithm."""
    transform: Literal["shift", "size", "factor", "delay", "zero", "angle", "marker radius", "marker heading"] = "shift"
    """How an offset is applied. The result is always within the bounds of the rig file's schema."""
    is_heavy_tailed: bool = False
    """Use a Cauchy prior instead of a normal one, for a value that is occasionally far from the rig file's."""
    limits: tuple[float, float] | None = None
    """The bounds of a scalar in the rig file's schema, where `transform` does not imply them."""

    def apply(self, rig_values: dict[str, Any], normalized_offset: float) -> None:
        """Change the dumped rig file `rig_values` in place by `normalized_offset` prior standard deviations."""
        offset = float(normalized_offset * self.std)
        for *path, key in self.keys:
            section: Any = rig_values
            for name in path:
                section = section[name]
            value = self._transform_value(section[key], offset)
            section[key] = min(max(value, self.limits[0]), self.limits[1]) if self.limits else value

    def _transform_value(self, value: Any, offset: float) -> Any:
        match self.transform:
            case "shift":
                return value + offset
            case "size":
                return max(value + offset, MIN_LENGTH_MM)
            case "factor":
                return (np.array(value) * math.exp(offset)).tolist()
            case "delay":
                return min(abs(value + offset), MAX_DELAY_S)
            case "zero":
                return min(max(value + offset, -MAX_ZERO_DEG), MAX_ZERO_DEG)
            case "angle":
                return wrap_deg(value + offset)
        radius_mm, heading = cmath.polar(complex(value["along_mm"], value["across_mm"]))
        if self.transform == "marker radius":
            position_mm = cmath.rect(radius_mm + offset, heading)
        else:
            position_mm = cmath.rect(radius_mm, heading + math.radians(offset))
        return value | {"along_mm": max(position_mm.real, MIN_LENGTH_MM), "across_mm": position_mm.imag}


def apply_offsets[S: Config](rig: S, priors: Sequence[ParameterPrior], normalized_offsets: np.ndarray) -> S:
    """Return `rig`, whose parameters are all explicit, with `normalized_offsets` [parameters] applied to them."""
    rig_values = rig.model_dump(mode="json")
    for prior, normalized_offset in zip(priors, normalized_offsets, strict=True):
        prior.apply(rig_values, normalized_offset)
    return type(rig).model_validate(rig_values)


def round_floats(values: Any) -> Any:
    """Round every float in the dumped rig file `values` to SIGNIFICANT_DIGITS."""
    if isinstance(values, dict):
        return {key: round_floats(value) for key, value in values.items()}
    if isinstance(values, list | tuple):
        return [round_floats(value) for value in values]
    return float(f"{values:.{SIGNIFICANT_DIGITS}g}") if isinstance(values, float) else values
