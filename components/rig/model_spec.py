"""Schema of a rig file with `model:`, which describes any robot with position-controlled hinge joints.

Poses are in the model's world frame, in millimeters and degrees, with +z up. A joint's angle is the model's.
"""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeFloat, model_validator

from ..config import Config
from ..simulation.documents import validate_prepared_mjcf
from .connection import RigConnection
from .gripper_spec import MAX_DELAY_S, MAX_ZERO_DEG
from .hardware.wiring import BusSettings, ServoWiring, list_wiring_errors

MAX_JOINTS = 32
MAX_FACTOR, MAX_CONTACT_OFFSET_MM = 1000, 20
MAX_MJCF_CHARACTERS = 300_000
WORKSPACE_RADIUS_MM = 80
"""Goals and initial positions of a free object lie within this distance of its rest position."""

Name = Annotated[str, Field(min_length=1, max_length=100)]
Factor = Annotated[float, Field(ge=1 / MAX_FACTOR, le=MAX_FACTOR)]
Angle = Annotated[float, Field(ge=-720, le=720)]
Length = Annotated[float, Field(ge=-10_000, le=10_000)]


class _NamedJoint(Config):
    name: Name
    """The joint's name in the model."""
    range_deg: tuple[Angle, Angle]
    """No goal lies outside these angles."""
    home_deg: Angle
    """The angle at the start of an episode."""


class ModelJoint(ServoWiring, _NamedJoint):
    """An actuated hinge joint."""

    @model_validator(mode="after")
    def _validate_range(self) -> Self:
        low, high = self.range_deg
        if not low < high:
            raise ValueError(f"range_deg [{low:g}, {high:g}] must go from low to high")
        if not low <= self.home_deg <= high:
            raise ValueError(f"home_deg {self.home_deg:g} lies outside range_deg [{low:g}, {high:g}]")
        return self


class _NamedObject(Config):
    joint: Name | None = None
    """The hinge joint of an object that rotates."""
    body: Name | None = None
    """The body of a free object. `cube` adds a table and a cube to a model that has no such body."""
    size_mm: float = Field(40, ge=5, le=300)
    """Edge length of the added cube."""
    mass_kg: float = Field(0.04, ge=0.001, le=10)
    """Mass of the added cube."""
    centre_mm: tuple[Length, Length] | None = None
    """Position of the added cube, and the center of its workspace. Null selects one within the robot's reach."""


class ModelObject(ServoWiring, _NamedObject):
    """The manipulated object. With `hardware:`, a servo reads and resets its hinge."""

    @model_validator(mode="after")
    def _validate_mounting(self) -> Self:
        if (self.joint is None) == (self.body is None):
            raise ValueError("give either joint, for an object on a hinge, or body, for a free object")
        return self

    @property
    def is_hinged(self) -> bool:
        return self.joint is not None

    @property
    def kind(self) -> str:
        return "valve" if self.is_hinged else "cube"

    @property
    def mounting(self) -> str:
        return "hinge" if self.is_hinged else "table"

    @property
    def pose_size(self) -> int:
        """The length of `JointReading.object_pose`."""
        return 1 if self.is_hinged else 7


class StreamingMotion(Config):
    """Limits of the goals that are streamed to the joints."""

    speed_deg_s: float = Field(120, gt=0, le=720)
    """No goal is further from its joint than one control period at this speed."""
    torque_fraction: float | None = Field(None, gt=0, le=1)
    """With `hardware:`, the torque limit as a fraction of stall torque. null is 1 Nm, or at most 0.5."""
    home_timeout_s: float = Field(5.0, gt=0, le=60)
    """How long a reset waits for the joints to come to rest at their home angles."""


class JointPhysics(Config):
    """Deviations of a joint and its servo from the model."""

    zero_deg: float = Field(0, ge=-MAX_ZERO_DEG, le=MAX_ZERO_DEG)
    """Zero error: the link's true angle minus the angle that its servo reports."""
    gain_factor: Factor = 1
    """Scales the servo's position gain, damping and torque limit together, which leaves its time constant unchanged."""
    damping_factor: Factor = 1
    torque_factor: Factor = 1
    inertia_factor: Factor = 1
    """Scales the rotor inertia."""
    friction_deg: NonNegativeFloat = 0
    """Additional dry friction, as the position error at which the servo's torque overcomes it."""


class ModelPhysics(Config):
    """Deviations of the rig from its model, which system identification estimates."""

    version: Literal[1] = 1
    joints: dict[Name, JointPhysics] = Field(default_factory=dict)
    delay_s: float = Field(0, ge=0, le=MAX_DELAY_S)
    """Time from sending a goal until the servo acts on it."""
    base_shift_mm: tuple[Length, Length, Length] = (0, 0, 0)
    """Displacement of the robot relative to the object and the table."""
    base_rotation_deg: tuple[Angle, Angle, Angle] = (0, 0, 0)
    """Rotation vector of the robot about the object's rest position."""
    contact_friction_factor: Factor = 1
    """Scales the friction between the robot and the object."""
    contact_offset_mm: float = Field(0, ge=-MAX_CONTACT_OFFSET_MM, le=MAX_CONTACT_OFFSET_MM)
    """Distance by which the robot's surface lies outside the model's."""
    object_damping_factor: Factor = 1
    """Scales a hinge's damping."""
    object_friction_factor: Factor = 1
    """Scales a hinge's dry friction, or the friction between a free object and the table."""
    object_mass_factor: Factor = 1
    """Scales the object's mass and inertia."""
    joint_noise_deg: NonNegativeFloat = 0.03
    """Standard deviation of a measured joint angle, and of a hinge's angle."""
    object_noise_mm: NonNegativeFloat = 0.5
    """Standard deviation of a free object's measured position."""


class _ModelSections(Config):
    name: Name
    """Identifies this rig's datasets, fit and champion. It must be unique and must not change."""
    model: str = Field(min_length=1, max_length=4096)
    """MJCF or URDF file, relative to the rig file."""
    control_period_s: float = Field(0.1, ge=0.01, le=1)
    """Goals are streamed at this period, and the robot does not stop between them."""
    joints: tuple[ModelJoint, ...] = Field(min_length=1, max_length=MAX_JOINTS)
    """The actuated joints, in action order."""
    object: ModelObject
    motion: StreamingMotion = StreamingMotion()
    twin: ModelPhysics = ModelPhysics()
    hardware: BusSettings | None = None
    """Connection settings of Dynamixel servos. Without this or `driver`, the file describes a twin."""


class ModelRigSpec(RigConnection, _ModelSections):
    """A validated rig file with `model:`."""

    mjcf: Annotated[str, Field(max_length=MAX_MJCF_CHARACTERS, repr=False), AfterValidator(validate_prepared_mjcf)] = ""
    """The repaired, self-contained model, which `load_rig` derives from `model`. It takes precedence over that file."""

    @property
    def max_step_deg(self) -> float:
        """The largest distance of a goal from its joint."""
        return self.motion.speed_deg_s * self.control_period_s

    @property
    def observation_size(self) -> int:
        return 2 * len(self.joints) + self.object.pose_size

    @property
    def joint_names(self) -> list[str]:
        return [joint.name for joint in self.joints]

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        names = self.joint_names
        errors = [f"joint {name!r} is listed twice" for name in dict.fromkeys(names) if names.count(name) > 1]
        if self.object.joint in names:
            errors.append(f"object.joint {self.object.joint!r} is also listed in joints")
        errors += [
            f"twin.joints names {name!r}, which joints does not list" for name in self.twin.joints.keys() - names
        ]
        errors += list_wiring_errors(self)
        if errors:
            raise ValueError("; ".join(errors))
        return self
