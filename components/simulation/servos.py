"""Derives a position servo for each actuated joint from the model's actuators, or else from its masses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import mujoco
import numpy as np

from ..errors import UserError
from .geometry import list_ancestors
from .messages import RepairLog
from .structure import compute_kinematics, get_subtree_mask

GRAVITY_M_S2 = 9.81
TORQUE_RESERVE = 3.5
"""Estimated torque limit, as a multiple of the largest gravity load."""
MIN_TORQUE_NM = 0.1
NO_LOAD_SPEED_RAD_S = 4.0
SATURATION_ERROR_RAD = math.radians(4)
"""Position error at which an estimated servo reaches its torque limit."""
UNLIMITED_ERROR_RAD = math.radians(30)
"""The same for an actuator with no stated limit. It is large enough to leave its behavior unchanged."""
ROTOR_TIME_CONSTANT_S = 0.015
"""Rotor inertia divided by damping."""
NEGLIGIBLE_TIME_CONSTANT_S = 0.001
"""The same for a servo that the model describes without rotor inertia. A factor can still scale it."""
MAX_FRICTION_FRACTION = 0.1
GAIN_MARGIN = 4
"""Factor by which system identification may raise a gain before the integrator becomes unstable."""
MAX_GAIN_REDUCTION = 1000


@dataclass
class StatedActuator:
    """What a model file states about a joint's actuator, in joint coordinates. Zero means unstated."""

    gain: float = 0
    velocity_gain: float = 0
    armature: float = 0
    torque_nm: float = 0
    range_rad: tuple[float, float] = (-math.inf, math.inf)


@dataclass(frozen=True)
class Servo:
    """A position actuator, and the dynamics of its joint, in SI units."""

    gain: float
    torque_nm: float
    damping: float
    armature: float
    friction_nm: float


def get_stated_actuators(model: mujoco.MjModel) -> dict[int, StatedActuator]:
    """Return the combined actuators of each joint that has one, directly or through a fixed tendon."""
    actuators: dict[int, StatedActuator] = {}
    for index, transmission in enumerate(model.actuator_trntype):
        target = int(model.actuator_trnid[index, 0])
        if transmission == mujoco.mjtTrn.mjTRN_TENDON:
            wraps = slice(model.tendon_adr[target], model.tendon_adr[target] + model.tendon_num[target])
            for joint in model.wrap_objid[wraps][model.wrap_type[wraps] == mujoco.mjtWrap.mjWRAP_JOINT.value]:
                actuators.setdefault(int(joint), StatedActuator())
        elif transmission in (mujoco.mjtTrn.mjTRN_JOINT.value, mujoco.mjtTrn.mjTRN_JOINTINPARENT.value):
            _accumulate_actuator(model, index, actuators.setdefault(target, StatedActuator()))
    return actuators


def _accumulate_actuator(model: mujoco.MjModel, index: int, stated: StatedActuator) -> None:
    gear, gain = model.actuator_gear[model.actuator_outadr[index], 0], model.actuator_gainprm[index, 0]
    control = model.actuator_ctrladr[index]
    if model.actuator_gaintype[index] != mujoco.mjtGain.mjGAIN_FIXED or not gear:
        return
    is_affine = model.actuator_biastype[index] == mujoco.mjtBias.mjBIAS_AFFINE
    offset, stiffness, damping = model.actuator_biasprm[index, :3] * [1, -1, -1] * is_affine
    stated.gain += stiffness * gear**2
    stated.velocity_gain += (damping + model.actuator_damping[index]) * gear**2
    stated.armature += model.actuator_armature[index] * gear**2
    forces = [np.abs(model.actuator_forcerange[index]).max()] if model.actuator_forcelimited[index] else []
    if model.actuator_ctrllimited[control] and model.actuator_dyntype[index] != mujoco.mjtDyn.mjDYN_INTEGRATOR:
        if stiffness > 0:
            low, high = sorted((model.actuator_ctrlrange[control] * gain + offset) / stiffness / gear)
            stated.range_rad = (low, high)
        elif not is_affine:
            forces.append(np.abs(model.actuator_ctrlrange[control] * gain).max())
    stated.torque_nm = max(stated.torque_nm, min(forces, default=0) * abs(gear))


def derive_servos(model: mujoco.MjModel, joints: Sequence[int], timestep_s: float, repairs: RepairLog) -> list[Servo]:
    """Return a servo for each of the hinges `joints`, which is stable at `timestep_s`."""
    actuators, loads_nm = get_stated_actuators(model), _get_gravity_loads(model, joints)
    estimate_nm = max(MIN_TORQUE_NM, TORQUE_RESERVE * max(loads_nm))  # Low-cost robots use one servo model throughout.
    servos = []
    for joint, load_nm in zip(joints, loads_nm, strict=True):
        name, dof, stated = model.joint(joint).name, model.jnt_dofadr[joint], actuators.get(joint, StatedActuator())
        limits_nm = [stated.torque_nm, np.abs(model.jnt_actfrcrange[joint]).max() * model.jnt_actfrclimited[joint]]
        stated_nm = min((limit for limit in limits_nm if limit > 0), default=0)
        if min(stated.gain, stated.velocity_gain, model.dof_damping[dof], model.dof_armature[dof]) < 0:
            raise UserError(f"Joint {name!r} has a negative gain, damping or armature, which makes it unstable.")
        if stated.gain:
            torque_nm = stated_nm or max(estimate_nm, stated.gain * UNLIMITED_ERROR_RAD)
            servos.append(_convert_servo(model, joint, stated, torque_nm, timestep_s, repairs))
            continue
        # A stated limit is often a placeholder: far too high, or too low to lift the link.
        torque_nm = min(stated_nm, estimate_nm) if stated_nm > load_nm / 2 else estimate_nm
        servos.append(_estimate_servo(model, joint, torque_nm, repairs))
        action = "Replaced the actuators of {names} by" if joint in actuators else "Gave {names}"
        repairs.add(
            f"{action} position servos of up to {estimate_nm:.2g} Nm, with gain, damping and rotor inertia estimated "
            "from the links' masses.",
            name,
        )
    return servos


def _get_gravity_loads(model: mujoco.MjModel, joints: Sequence[int]) -> list[float]:
    """Return the torque on each joint if the links beyond it were stretched out horizontally."""
    data, loads_nm = compute_kinematics(model, model.qpos0), []
    for joint in joints:
        moved, moment_kg_m = get_subtree_mask(model, [model.jnt_bodyid[joint]]), 0.0
        for body in np.flatnonzero(moved).tolist():
            chain = [link for link in list_ancestors(model, body)[::-1] if moved[link] and model.body_jntnum[link]]
            path_m = np.array([data.xipos[body], *data.xanchor[model.body_jntadr[chain]]])
            moment_kg_m += model.body_mass[body] * np.linalg.norm(np.diff(path_m, axis=0), axis=1).sum()
        loads_nm.append(GRAVITY_M_S2 * moment_kg_m)
    return loads_nm


def _estimate_servo(model: mujoco.MjModel, joint: int, torque_nm: float, repairs: RepairLog) -> Servo:
    dof, damping = model.jnt_dofadr[joint], torque_nm / NO_LOAD_SPEED_RAD_S
    max_friction_nm = MAX_FRICTION_FRACTION * torque_nm
    if model.dof_damping[dof] > 2 * damping or model.dof_frictionloss[dof] > max_friction_nm:
        repairs.add("Reduced the damping or friction of {names}, which would stall a servo.", model.joint(joint).name)
    return Servo(
        gain=torque_nm / SATURATION_ERROR_RAD,
        torque_nm=torque_nm,
        damping=np.clip(model.dof_damping[dof], damping, 2 * damping),
        armature=model.dof_armature[dof] or damping * ROTOR_TIME_CONSTANT_S,
        friction_nm=min(model.dof_frictionloss[dof], max_friction_nm),
    )


def _convert_servo(
    model: mujoco.MjModel, joint: int, stated: StatedActuator, torque_nm: float, timestep_s: float, repairs: RepairLog
) -> Servo:
    """Keep a position actuator, with its velocity gain moved to the joint."""
    name, dof = model.joint(joint).name, model.jnt_dofadr[joint]
    # Unlike a velocity gain, joint damping acts outside the torque limit, so too much of it would limit the speed.
    max_damping = max(model.dof_damping[dof], torque_nm / NO_LOAD_SPEED_RAD_S)
    damping = min(model.dof_damping[dof] + stated.velocity_gain, max_damping)
    if not damping:
        damping = min(stated.gain * SATURATION_ERROR_RAD / NO_LOAD_SPEED_RAD_S, max_damping)
        repairs.add("Added damping to {names}, whose servos had none.", name)
    armature = model.dof_armature[dof] + stated.armature or damping * NEGLIGIBLE_TIME_CONSTANT_S
    # The stability limit of a spring that is integrated explicitly, with implicit damping.
    inertia = max(armature, 1 / model.dof_invweight0[dof])
    max_gain = (4 * inertia / GAIN_MARGIN + damping * timestep_s) / timestep_s**2
    if stated.gain > MAX_GAIN_REDUCTION * max_gain:
        raise UserError(
            f"The simulation would be unstable: joint {name!r} has the gain {stated.gain:g} Nm/rad, "
            f"but its inertia and damping allow about {max_gain:.2g}. Correct kp."
        )
    if stated.gain > max_gain:
        repairs.add(f"Lowered the gain of {{names}} to keep a timestep of {timestep_s * 1000:.3g} ms stable.", name)
    return Servo(min(stated.gain, max_gain), torque_nm, damping, armature, model.dof_frictionloss[dof])
