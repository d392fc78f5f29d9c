"""Checks a prepared model against its rig, before the robot moves."""

import math
from typing import NamedTuple

import mujoco
import numpy as np

from ..errors import UserError
from .collisions import find_overlaps, get_joint_limits, silence_warnings
from .joint_selection import check_roles, find_object_joint
from .messages import format_names
from .model import ModelRequest, compile_mjcf, get_home_qpos, get_joint_indices
from .structure import HINGE, get_subtree_mask

LIMIT_TOLERANCE_DEG = 2.0
"""How far a range may exceed the model's limit, which makers round."""
MAX_HOME_OVERLAP_M = 0.001
OBJECT_ANGLE_COUNT = 36
TRIAL_DURATION_S = 0.5
TRIAL_STEP_RAD = math.radians(3)
MAX_SPEED_RAD_S = 200


class ModelCheckResult(NamedTuple):
    centre_mm: tuple[float, float] | None
    """The rest position of a free object."""
    blocking_bodies: list[str]
    """The robot's bodies that a hinged object hits at the home pose, as it rotates."""


def check_model(mjcf: str, request: ModelRequest) -> ModelCheckResult:
    """Raise UserError unless the prepared `mjcf` matches `request`, is collision-free at home, and is stable."""
    model = compile_mjcf(mjcf)
    joints = get_joint_indices(model, request)
    object_joint = find_object_joint(model, *request.object_names)
    actuator_names = [model.actuator(index).name for index in range(model.nu)]
    step_count = request.control_period_s / model.opt.timestep
    if (
        object_joint is None
        or actuator_names != list(request.joint_names)
        or list(model.actuator_trnid[:, 0]) != joints
        or not math.isclose(step_count, round(step_count), rel_tol=1e-4)
    ):
        raise UserError(
            f"It was prepared for another object, control period or list of joints ({format_names(actuator_names)})."
        )
    check_roles(model, joints, object_joint)
    _check_ranges(model, joints, request)
    qpos = get_home_qpos(model, request)
    _check_home(model, object_joint, qpos)
    _check_stability(model, joints, qpos)
    if request.object_joint:
        return ModelCheckResult(None, _find_blocking_bodies(model, object_joint, qpos))
    x_mm, y_mm = (1000 * model.body_pos[model.jnt_bodyid[object_joint], :2]).round(1).tolist()
    if request.centre_mm and math.dist(request.centre_mm, (x_mm, y_mm)) > 1:
        raise UserError(f"It was prepared for object.centre_mm [{x_mm:g}, {y_mm:g}].")
    return ModelCheckResult((x_mm, y_mm), [])


def _find_blocking_bodies(model: mujoco.MjModel, object_joint: int, home_qpos: np.ndarray) -> list[str]:
    is_object, data = get_subtree_mask(model, [model.jnt_bodyid[object_joint]]), mujoco.MjData(model)
    qpos, bodies = home_qpos.copy(), set[int]()
    low, high = get_joint_limits(model, [object_joint])[0].clip(-np.pi, np.pi)
    for angle in np.linspace(low, high, OBJECT_ANGLE_COUNT):
        qpos[model.jnt_qposadr[object_joint]] = angle
        for pair, depth_m in find_overlaps(model, data, qpos).items():
            if depth_m > MAX_HOME_OVERLAP_M and is_object[list(pair)].any():
                bodies |= {body for body in pair if model.body_weldid[body] and not is_object[body]}
    return [model.body(body).name for body in sorted(bodies)]


def _check_ranges(model: mujoco.MjModel, joints: list[int], request: ModelRequest) -> None:
    for joint, (low, high) in zip(joints, request.ranges_deg or (), strict=False):
        minimum, maximum = np.degrees(model.jnt_range[joint])
        if model.jnt_limited[joint] and max(minimum - low, high - maximum) > LIMIT_TOLERANCE_DEG:
            raise UserError(
                f"range_deg [{low:g}, {high:g}] of joint {model.joint(joint).name!r} exceeds the model's limits "
                f"[{minimum:.1f}, {maximum:.1f}]. Narrow range_deg, or correct the model."
            )


def _check_home(model: mujoco.MjModel, object_joint: int, qpos: np.ndarray) -> None:
    """Refuse a collision of the robot with itself or its surroundings. A hinged object yields, so it is exempt."""
    is_object = get_subtree_mask(model, [model.jnt_bodyid[object_joint]])
    for pair, depth_m in find_overlaps(model, mujoco.MjData(model), qpos).items():
        has_object = is_object[list(pair)].any()
        if depth_m <= MAX_HOME_OVERLAP_M or (has_object and model.jnt_type[object_joint] == HINGE):
            continue
        first, second = (repr(model.body(body).name) if body else "the table or a fixed shape" for body in pair)
        fix = "Change home_deg. `griplab rig init --model` finds a free pose."
        if has_object:
            fix = "Change home_deg or object.centre_mm, or remove the obstacle from the model."
        raise UserError(f"At the home pose, {second} penetrates {first} by {depth_m * 1000:.0f} mm. {fix}")


def _check_stability(model: mujoco.MjModel, joints: list[int], qpos: np.ndarray) -> None:
    """Simulate a small step of all servos from `qpos`. It changes the options of `model`."""
    model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_AUTORESET.value
    data = mujoco.MjData(model)
    data.qpos[:], data.ctrl[:] = qpos, qpos[model.jnt_qposadr[joints]] + TRIAL_STEP_RAD
    silence_warnings(data)
    for _ in range(math.ceil(TRIAL_DURATION_S / model.opt.timestep)):
        try:
            mujoco.mj_step(model, data)
        except mujoco.FatalError as error:
            raise UserError(f"The simulation fails: {' '.join(str(error).split()):.200}") from None
        speeds = np.nan_to_num(np.abs(data.qvel), nan=np.inf)
        if speeds.max() > MAX_SPEED_RAD_S:
            raise UserError(
                f"The simulation is unstable: joint {model.joint(model.dof_jntid[speeds.argmax()]).name!r} diverges "
                f"after {data.time:.2f} s at the home pose. Check its stiffness, damping and mass, and gravity."
            )
