"""Schema of a planar gripper's rig file: joints, links, markers, the object, symmetries and the twin's physics.

The rig's frame is in millimeters, seen from above. Its origin is midway between the base markers, +x points toward the
first finger and +y along the fingers. Angles are counterclockwise. A joint's angle is relative to the previous link, or
to +x for the first joint.
"""

import cmath
import math
from dataclasses import replace
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from ..config import Config
from ..errors import UserError
from .connection import RigConnection
from .hardware.settings import HardwareSettings
from .objects import RigObject
from .servo_models import SERVO_MODELS, Motor, ServoMounting, ServoName

ObjectKind = Literal["valve", "cube"]
MarkerId = Annotated[int, Field(ge=0)]

MAX_DELAY_S = 0.2
MAX_ZERO_DEG = 45
MIRROR_TOLERANCE_MM = 2.0
SPREAD_DEG = 20


class MotorOverrides(Config):
    """Overrides of a servo's motor parameters. Null keeps the value of the servo model."""

    stall_torque_nm: PositiveFloat | None = None
    stiffness_nm_per_rad: PositiveFloat | None = None
    back_emf_nms_per_rad: PositiveFloat | None = None
    friction_nm: NonNegativeFloat | None = None
    inertia_kgm2: PositiveFloat | None = None
    delay_s: float | None = Field(None, ge=0, le=MAX_DELAY_S)
    speed_factor: PositiveFloat | None = None
    """Actual speed of the set point, as a fraction of the speed limit."""
    zero_deg: float | None = Field(None, ge=-MAX_ZERO_DEG, le=MAX_ZERO_DEG)
    """Zero error: the link's true angle minus the angle that its servo reports."""


class TwinPhysics(Config):
    """Physical parameters of the twin. The defaults define the benchmark, so changing one requires a new version."""

    version: Literal[1, 2] = 2
    """Version 1 has ideal servos. Version 2 models their motors."""
    servos: dict[ServoName | int, MotorOverrides] = Field(default_factory=dict)
    """Motor overrides by servo model or by servo id. The id takes precedence."""
    marker_noise_mm: NonNegativeFloat = 0.3
    marker_noise_deg: NonNegativeFloat = 0.3
    contact_friction: PositiveFloat = 0.6
    valve_friction_nm: NonNegativeFloat = 0.005
    valve_damping_nms_per_rad: NonNegativeFloat = 0.002
    cube_friction_n: NonNegativeFloat = 0.1
    tether_n_per_m: NonNegativeFloat = 5.0
    tether_nm_per_rad: NonNegativeFloat = 0.002
    backlash_deg: NonNegativeFloat = 0
    """Backlash between each servo and its link."""
    servo_strength: dict[int, PositiveFloat] = Field(default_factory=dict)
    """Factors on the stall torque by servo id, to model wear."""
    object_shift_mm: tuple[float, float] = (0, 0)
    """Offset of the object's true position from `object.centre_mm`."""
    object_turn_deg: float = Field(0, ge=-180, le=180)
    """Rotation of the object's outline relative to its marker."""


class LinkMarker(Config):
    """A marker and its position on a link."""

    id: MarkerId
    along_mm: PositiveFloat
    """Distance along the link from the joint to the marker's center."""
    across_mm: float = 0
    """Offset to the left of the link's axis."""


class Joint(ServoMounting, Config):
    """A servo and the link that it drives."""

    servo: ServoName
    id: int = Field(ge=0, le=252)
    sign: Literal[1, -1]
    offset_deg: float
    """Joint angle = sign x servo angle + offset."""
    range_deg: tuple[float, float]
    """The joint angles that the actions -1 and +1 command."""
    home_deg: float
    link_mm: PositiveFloat
    marker: LinkMarker

    @model_validator(mode="after")
    def _validate_range(self) -> Self:
        low, high = self.range_deg
        range_text, errors = f"range_deg [{low:g}, {high:g}]", []
        if not low < high:
            errors.append(f"{range_text} must go from low to high")
        elif not low <= self.home_deg <= high:
            errors.append(f"home_deg {self.home_deg:g} lies outside {range_text}")
        if error := self.find_travel_error():
            errors.append(error)
        if errors:
            raise ValueError("; ".join(errors))
        return self


class Finger(Config):
    """A serial chain of joints on a fixed base."""

    base_mm: tuple[float, float]
    base_marker: MarkerId
    """The fixed marker above the first joint."""
    base_marker_mm: tuple[float, float] | None = None
    """Position of that marker, if not exactly above the joint. Base markers define the camera's frame and scale."""
    joints: tuple[Joint, ...] = Field(min_length=1, max_length=4)
    width_mm: PositiveFloat = 16
    tip_width_mm: PositiveFloat | None = None
    """Width of the last link, if it differs."""

    @property
    def marker_mm(self) -> tuple[float, float]:
        return self.base_marker_mm or self.base_mm

    @property
    def widths_mm(self) -> list[float]:
        return [self.width_mm] * (len(self.joints) - 1) + [self.tip_width_mm or self.width_mm]


class Motion(Config):
    """Speed, torque and timing of a move."""

    speed_deg_s: float = Field(gt=0, le=360)
    torque_fraction: float = Field(gt=0, le=1)
    """The torque limit, as a fraction of the servo's stall torque."""
    tolerance_deg: PositiveFloat = 1.46
    """A move ends when every servo is this close to its goal: under 5 ticks of an XL-320."""
    timeout_s: float = Field(1.0, gt=0, le=10)
    """A move also ends after this time. The servos then hold their position."""
    settle_s: float = Field(0.1, ge=0, le=10)
    """Settling time between the end of a move and its measurement."""
    home_timeout_s: float = Field(2.0, gt=0, le=30)
    home_rest_s: float = Field(1.0, ge=0, le=30)


class Symmetry(Config):
    """Symmetries that training may exploit. None is assumed by default."""

    mirror: bool = False
    """The dynamics are symmetric about x = 0. The object's marker must be aligned with an arm or face."""
    object_turns: int = Field(1, ge=1, le=12)
    """Order n of the object's rotational symmetry: it behaves the same after a rotation by 360/n degrees."""


class _GripperSections(Config):
    """The keys that precede those of `RigConnection`. Their order determines the file names of stored fits."""

    name: str = Field(min_length=1, max_length=100)
    """Identifies this rig's datasets, fit and champion. It must be unique and must not change."""
    fingers: tuple[Finger, ...] = Field(min_length=2, max_length=4)
    object: RigObject
    motion: Motion
    symmetry: Symmetry = Symmetry()
    twin: TwinPhysics = TwinPhysics()
    hardware: HardwareSettings | None = None
    """Connection settings of the physical rig. Without this or `driver`, the file describes a twin."""


class GripperSpec(RigConnection, _GripperSections):
    """A validated rig file of a planar gripper."""

    @property
    def required_hardware(self) -> HardwareSettings:
        """The `hardware` section. Raises UserError if there is none."""
        if self.hardware is None:
            raise UserError(f"The rig {self.name!r} has no `hardware:` section. `griplab rig init` writes one.")
        return self.hardware

    @property
    def spread_deg(self) -> list[float]:
        """The home angles, with each finger rotated away from the object to make room for its reset."""
        spread_deg = []
        for finger in self.fingers:
            first, *others = finger.joints
            to_object = complex(*self.object.centre_mm) - complex(*finger.base_mm)
            side = (cmath.rect(1, math.radians(first.home_deg)) * to_object.conjugate()).imag
            spread_deg += [first.home_deg + math.copysign(SPREAD_DEG, side), *(joint.home_deg for joint in others)]
        return spread_deg

    @property
    def joints(self) -> list[Joint]:
        return [joint for finger in self.fingers for joint in finger.joints]

    @property
    def marker_ids(self) -> list[int]:
        """The order of markers in every reading: bases, then one per joint, then the object."""
        bases = [finger.base_marker for finger in self.fingers]
        return [*bases, *(joint.marker.id for joint in self.joints), self.object.marker]

    @property
    def observation_size(self) -> int:
        return 3 * len(self.marker_ids)

    @property
    def marker_names(self) -> list[str]:
        bases = [f"finger {number} base" for number in range(1, len(self.fingers) + 1)]
        links = [
            f"finger {number} tip" if link == len(finger.joints) else f"finger {number} joint {link + 1}"
            for number, finger in enumerate(self.fingers, 1)
            for link in range(1, len(finger.joints) + 1)
        ]
        return [*bases, *links, self.object.kind]

    def get_motor(self, joint: Joint) -> Motor:
        """Return the twin's motor parameters for `joint`, with all overrides applied."""
        model = SERVO_MODELS[joint.servo]
        motor = model.ideal_motor if self.twin.version == 1 else model.motor
        for key in (joint.servo, joint.id):
            if overrides := self.twin.servos.get(key):
                motor = replace(motor, **overrides.model_dump(exclude_none=True))
        return replace(motor, stall_torque_nm=motor.stall_torque_nm * self.twin.servo_strength.get(joint.id, 1.0))

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        servo_ids = [joint.id for joint in self.joints]
        errors = []
        for kind, ids in (("servo", servo_ids), ("marker", self.marker_ids)):
            errors += [f"{kind} id {id_} is used twice" for id_ in dict.fromkeys(ids) if ids.count(id_) > 1]
        for key in ("servo_strength", "servos"):
            if unknown_ids := set(getattr(self.twin, key)) - {*servo_ids, *SERVO_MODELS}:
                errors.append(f"twin.{key} names servo {min(unknown_ids)}, which no joint has")
        if self.hardware and (unknown_ids := set(self.hardware.markers.heights_mm) - set(self.marker_ids)):
            errors.append(f"hardware.markers.heights_mm names marker {min(unknown_ids)}, which the rig does not have")
        if not self.object.has_rotational_symmetry(order := self.symmetry.object_turns):
            errors.append(
                f"symmetry.object_turns is {order}, but this {self.object.kind} has no {order}-fold rotational symmetry"
            )
        if self.symmetry.mirror and not self.is_mirror_symmetric:
            errors.append("symmetry.mirror is set, but the fingers or the object are not mirror images about x = 0")
        if errors:
            raise ValueError("; ".join(errors))
        return self

    @property
    def is_mirror_symmetric(self) -> bool:
        """Whether the geometry is symmetric about x = 0, within `MIRROR_TOLERANCE_MM`."""
        asymmetries_mm = [self.object.centre_mm[0]]
        for finger, opposite in zip(self.fingers, reversed(self.fingers), strict=True):
            if len(finger.joints) != len(opposite.joints):
                return False
            asymmetries_mm += [finger.base_mm[0] + opposite.base_mm[0], finger.base_mm[1] - opposite.base_mm[1]]
            asymmetries_mm += [a.link_mm - b.link_mm for a, b in zip(finger.joints, opposite.joints, strict=True)]
        return self.object.is_mirror_symmetric and max(map(abs, asymmetries_mm)) <= MIRROR_TOLERANCE_MM
