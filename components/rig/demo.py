"""`--rig demo`: a simulated robot with the assembly errors of a hand-built one, which its rig file omits."""

from itertools import cycle

from ..backends import DEMO_DRIVER, DEMO_MODEL_DRIVER, DEMO_NAME_PREFIX
from ..errors import UserError
from .gripper_spec import GripperSpec
from .model_spec import JointPhysics, ModelPhysics, ModelRigSpec
from .model_twin import ModelTwin
from .spec import RigSpec, get_builtin_rig_path, load_rig
from .twin import Twin

LINK_ERRORS_MM = (1.2, -2.5, -0.8, 2.0)
SERVO_OVERRIDES = (
    {"zero_deg": 2.2, "friction_nm": 0.009, "speed_factor": 0.97},
    {"zero_deg": -1.8, "friction_nm": 0.011, "stiffness_nm_per_rad": 0.38},
    {"zero_deg": -2.4, "stall_torque_nm": 0.43, "delay_s": 0.035},
    {"zero_deg": 1.1, "friction_nm": 0.010, "speed_factor": 0.9},
)
PHYSICS_OVERRIDES = {
    "object_shift_mm": (2.5, -2.0),
    "object_turn_deg": 3.5,
    "contact_friction": 0.45,
    "valve_friction_nm": 0.0035,
    "cube_friction_n": 0.14,
    "backlash_deg": 0.4,
}
MODEL_JOINT_ERRORS = (
    JointPhysics(zero_deg=3.2, gain_factor=0.75, damping_factor=1.4, friction_deg=0.6),
    JointPhysics(zero_deg=-2.6, gain_factor=1.2, damping_factor=1.1, friction_deg=0.3),
    JointPhysics(zero_deg=1.4, gain_factor=0.9, damping_factor=0.8, friction_deg=0.9),
    JointPhysics(zero_deg=-3.6, gain_factor=1.3, damping_factor=1.3, friction_deg=0.5),
    JointPhysics(zero_deg=2.1, gain_factor=0.8, friction_deg=0.7),
)
MODEL_ERRORS = ModelPhysics(
    delay_s=0.035,
    base_shift_mm=(7, -5, 4),
    base_rotation_deg=(0.8, -0.6, 2),
    contact_friction_factor=0.7,
    object_damping_factor=1.4,
    object_friction_factor=1.5,
    object_mass_factor=1.3,
)


def make_demo_rig(builtin: RigSpec) -> RigSpec:
    """Return the `builtin` rig with the demo driver."""
    if isinstance(builtin, ModelRigSpec):
        suffix, driver = builtin.name, DEMO_MODEL_DRIVER
    else:
        suffix, driver = builtin.object.kind, DEMO_DRIVER
    return builtin.model_copy(update={"name": DEMO_NAME_PREFIX + suffix, "driver": driver, "simulated": True})


def apply_hidden_errors(spec: GripperSpec) -> GripperSpec:
    """Return the twin of the four-joint rig `spec`, with the demo's link, servo and contact errors."""
    values = spec.as_twin().model_dump(exclude={"symmetry"})
    joints = [joint for finger in values["fingers"] for joint in finger["joints"]]
    for joint, error_mm in zip(joints, LINK_ERRORS_MM, strict=True):
        joint["link_mm"] += error_mm
    values["twin"] = PHYSICS_OVERRIDES | {
        "servos": {joint["id"]: servo for joint, servo in zip(joints, SERVO_OVERRIDES, strict=True)}
    }
    return GripperSpec.model_validate(values)


class DemoRig(Twin):
    """The demo driver. It reads only `motion` and `home_deg` from `spec`, so fitted values never alter its physics."""

    def __init__(self, spec: GripperSpec) -> None:
        builtin = load_rig(get_builtin_rig_path("valve" if spec.object.is_hinged else "cube"))
        assert isinstance(builtin, GripperSpec)
        true_rig = apply_hidden_errors(builtin)
        if (joint_counts := [len(finger.joints) for finger in spec.fingers]) != [2, 2]:
            raise UserError(
                f"The demo rig has two fingers of two joints, but the fingers of {spec.name!r} have {joint_counts}. "
                "Remove `driver:` from the rig file to simulate that gripper."
            )
        fingers = []
        for finger, commanded_finger in zip(true_rig.fingers, spec.fingers, strict=True):
            pairs = zip(finger.joints, commanded_finger.joints, strict=True)
            joints = tuple(joint.model_copy(update={"home_deg": commanded.home_deg}) for joint, commanded in pairs)
            fingers.append(finger.model_copy(update={"joints": joints}))
        super().__init__(true_rig.model_copy(update={"fingers": tuple(fingers), "motion": spec.motion}))


class DemoModelRig(ModelTwin):
    """The demo driver of any rig with `model:`. It ignores `spec.twin`, so fitted values never alter its physics."""

    def __init__(self, spec: ModelRigSpec) -> None:
        joints = dict(zip(spec.joint_names, cycle(MODEL_JOINT_ERRORS)))
        super().__init__(spec.model_copy(update={"twin": MODEL_ERRORS.model_copy(update={"joints": joints})}))
