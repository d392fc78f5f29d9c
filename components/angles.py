"""Angle arithmetic in degrees, for scalars, arrays and tensors."""

from typing import Any


def wrap_deg[Angles: Any](angle_deg: Angles) -> Angles:
    """Wrap `angle_deg` to [-180, 180), element-wise."""
    return (angle_deg + 180) % 360 - 180
