"""The `object` section of a rig file: a planar outline on a hinge or a tether."""

import cmath
import math
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from ..config import Config

Mounting = Literal["hinge", "tether"]
Corners = list[complex]
"""A convex piece of an outline, counterclockwise, as x_mm + i y_mm in the frame of the object's marker."""
DISC_CORNER_COUNT = 120
CORNER_TOLERANCE_MM = 1.0


class MountedObject(Config):
    """Base class of the manipulated objects. Each subclass defines an outline."""

    kind: str
    marker: int = Field(ge=0)
    centre_mm: tuple[float, float]
    """Position of the hinge, or the rest position on the tether."""
    mounting: Mounting

    @property
    def pieces_mm(self) -> list[Corners]:
        """The outline, decomposed into convex pieces."""
        raise NotImplementedError

    @property
    def is_hinged(self) -> bool:
        return self.mounting == "hinge"

    @property
    def free_columns(self) -> slice:
        """The columns of a pose (x_mm, y_mm, angle_deg) that the mounting leaves unconstrained."""
        return slice(2, 3) if self.is_hinged else slice(0, 3)

    @property
    def radius_mm(self) -> float:
        """The largest distance from the center to the outline."""
        return max(abs(corner) for piece in self.pieces_mm for corner in piece)

    @property
    def mirror_deg(self) -> float:
        """Reflection maps an angle a to `mirror_deg - a`. A tether's rest angle of 0 must map to itself."""
        return 180 if self.is_hinged else 0

    def has_rotational_symmetry(self, order: int) -> bool:
        """Return whether the outline is invariant under a rotation by 360 / `order` degrees."""
        corners = [corner for piece in self.pieces_mm for corner in piece]
        return _has_same_corners([corner * cmath.rect(1, math.tau / order) for corner in corners], corners)

    @property
    def is_mirror_symmetric(self) -> bool:
        corners = [corner for piece in self.pieces_mm for corner in piece]
        return _has_same_corners([corner.conjugate() * (1 if self.is_hinged else -1) for corner in corners], corners)


class Valve(MountedObject):
    """Equal, evenly spaced arms. The first points along the marker's x axis."""

    kind: Literal["valve"]
    mounting: Mounting = "hinge"
    arms: int = Field(ge=1, le=12)
    arm_length_mm: PositiveFloat
    arm_width_mm: PositiveFloat

    @property
    def pieces_mm(self) -> list[Corners]:
        arm = [corner + self.arm_length_mm / 2 for corner in _make_rectangle(self.arm_length_mm, self.arm_width_mm)]
        return [[corner * cmath.rect(1, math.tau * n / self.arms) for corner in arm] for n in range(self.arms)]

    @property
    def radius_mm(self) -> float:
        return self.arm_length_mm  # Excludes the arms' corners: stored policies' features depend on this value.


class Cube(MountedObject):
    """A square outline."""

    kind: Literal["cube"]
    mounting: Mounting = "tether"
    side_mm: PositiveFloat

    @property
    def pieces_mm(self) -> list[Corners]:
        return [_make_rectangle(self.side_mm, self.side_mm)]


class Bar(MountedObject):
    """A rectangular outline."""

    kind: Literal["bar"]
    length_mm: PositiveFloat
    """Extent along the marker's x axis."""
    width_mm: PositiveFloat

    @property
    def pieces_mm(self) -> list[Corners]:
        return [_make_rectangle(self.length_mm, self.width_mm)]


class Disc(MountedObject):
    """A circular outline."""

    kind: Literal["disc"]
    diameter_mm: PositiveFloat

    @property
    def pieces_mm(self) -> list[Corners]:
        return [[cmath.rect(self.diameter_mm / 2, math.tau * n / DISC_CORNER_COUNT) for n in range(DISC_CORNER_COUNT)]]

    def has_rotational_symmetry(self, order: int) -> bool:
        return True


class Polygon(MountedObject):
    """An outline that is star-shaped about the object's center."""

    kind: Literal["polygon"]
    corners_mm: tuple[tuple[float, float], ...] = Field(min_length=3, max_length=48)
    """Vertices in order around the center. The line from the center to each must lie inside the outline."""

    @property
    def pieces_mm(self) -> list[Corners]:
        return [[0j, start, end] if (end / start).imag > 0 else [0j, end, start] for start, end in self._edges]

    @property
    def _edges(self) -> list[tuple[complex, complex]]:
        corners = [complex(*corner) for corner in self.corners_mm]
        return list(zip(corners, [*corners[1:], corners[0]], strict=True))

    @model_validator(mode="after")
    def _validate_winding(self) -> Self:
        sweeps = [cmath.phase(end * start.conjugate()) for start, end in self._edges]
        is_monotonic = all(0 < sweep < math.pi for sweep in sweeps) or all(-math.pi < sweep < 0 for sweep in sweeps)
        if not (is_monotonic and math.isclose(abs(sum(sweeps)), math.tau)):
            raise ValueError(
                "corners_mm must encircle the center exactly once, in order, without repeating the first vertex"
            )
        return self


RigObject = Annotated[Valve | Cube | Bar | Disc | Polygon, Field(discriminator="kind")]


def _make_rectangle(length_mm: float, width_mm: float) -> Corners:
    return [complex(x * length_mm, y * width_mm) / 2 for x, y in ((-1, -1), (1, -1), (1, 1), (-1, 1))]


def _has_same_corners(corners: Corners, others: Corners) -> bool:
    return all(min(abs(corner - other) for other in others) <= CORNER_TOLERANCE_MM for corner in corners)
