"""Hypothetical rigs with stronger servos, which show in simulation whether torque limits a task."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from .gripper_spec import GripperSpec
from .hardware.servos.speed import get_torque_cap
from .model_spec import JointPhysics, ModelRigSpec
from .spec import RigSpec

TORQUE_FACTORS = (1.5, 2, 3)


class StrongerVariant(NamedTuple):
    """A change that `apply` makes to a twin, its `description`, and the setting that is the `remedy` on the rig."""

    apply: Callable[[Any], RigSpec]
    description: str
    remedy: str


def list_stronger_variants(rig: RigSpec) -> list[StrongerVariant]:
    """Return changes that strengthen the twins of `rig`, from the smallest."""
    if isinstance(rig, ModelRigSpec):
        remedy = "the servos' position gain, their torque limit or motion.speed_deg_s"
        return [
            StrongerVariant(partial(_scale_servo_torques, factor), f"{factor:g} times the servo torque", remedy)
            for factor in TORQUE_FACTORS
        ]
    return [
        StrongerVariant(
            partial(_set_torque_fraction, fraction),
            f"motion.torque_fraction at {fraction:g} instead of {rig.motion.torque_fraction:g}",
            "it",
        )
        for fraction in list_higher_torque_fractions(rig)
    ]


def list_higher_torque_fractions(rig: GripperSpec) -> list[float]:
    """Return ascending values above the `motion.torque_fraction` of `rig` at which no servo exceeds its torque cap."""
    current_fraction = rig.motion.torque_fraction
    max_fraction = get_torque_cap([joint.servo for joint in rig.joints])
    fractions = {min(round(current_fraction * factor, 2), max_fraction) for factor in TORQUE_FACTORS}
    return sorted(fraction for fraction in fractions if fraction > current_fraction)


def _set_torque_fraction(fraction: float, twin: GripperSpec) -> GripperSpec:
    return twin.model_copy(update={"motion": twin.motion.model_copy(update={"torque_fraction": fraction})})


def _scale_servo_torques(factor: float, twin: ModelRigSpec) -> ModelRigSpec:
    """Scale each servo's gain and torque limit, at the same joint damping and dry friction."""

    def scale_joint(joint: JointPhysics) -> JointPhysics:
        changes = {
            "gain_factor": joint.gain_factor * factor,
            "damping_factor": joint.damping_factor / factor,
            "friction_deg": joint.friction_deg / factor,
        }
        return joint.model_copy(update=changes)

    joints = {name: scale_joint(twin.twin.joints.get(name, JointPhysics())) for name in twin.joint_names}
    return twin.model_copy(update={"twin": twin.twin.model_copy(update={"joints": joints})})
