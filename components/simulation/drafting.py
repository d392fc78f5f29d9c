"""Proposes the joints, ranges and home pose of a rig from its model file alone."""

from dataclasses import replace
from pathlib import Path

import mujoco
import numpy as np

from ..errors import UserError, suggest_choice
from .collisions import get_joint_limits
from .home_pose import HomeSearch
from .joint_selection import ADDED_CUBE, find_object_joint
from .messages import format_names
from .model import ModelRequest, compile_mjcf, get_home_qpos, get_joint_indices, prepare_model
from .servos import get_stated_actuators
from .source_model import load_source_model
from .structure import (
    FREE,
    HINGE,
    get_couplings,
    get_default_qpos,
    get_joint_names,
    get_moved_geoms,
    get_subtree_mask,
)

RANGE_MARGIN_DEG = 2
"""Between a drafted range and the model's limit, so that a zero error does not drive a joint into its stop."""
MAX_DRAFTED_ANGLE_DEG = 180


def draft_request(path: Path, object_name: str | None, max_joint_count: int) -> ModelRequest:
    """Return a complete request for the model file `path` and its joint or body `object_name`."""
    source = load_source_model(path).model
    object_joint = _find_object(source, object_name)
    joints = _select_joints(source, object_joint)
    if not 0 < len(joints) <= max_joint_count:
        raise UserError(f"It has {len(joints)} hinges for servos, but a rig needs 1 to {max_joint_count}.")
    ranges_deg = _draft_ranges(source, joints)
    request = ModelRequest(tuple(get_joint_names(source, joints)), ranges_deg=_to_pairs(ranges_deg))
    if object_joint is None:
        request = replace(request, object_body=ADDED_CUBE)
    elif source.jnt_type[object_joint] == FREE:
        request = replace(request, object_body=source.body(source.jnt_bodyid[object_joint]).name)
    else:
        request = replace(request, object_joint=source.joint(object_joint).name)
    prepared = prepare_model(path, request)
    default_deg = np.degrees(get_default_qpos(source)[source.jnt_qposadr[joints]]).clip(*ranges_deg.T)
    request = replace(request, centre_mm=prepared.centre_mm, home_deg=tuple(default_deg))
    return _draft_home(prepared.mjcf, request, has_keyframe=source.nkey > 0)


def _find_object(model: mujoco.MjModel, name: str | None) -> int | None:
    """Return the joint of the object `name`, or None for the added cube."""
    actuated, root_bodies = get_stated_actuators(model), model.body_rootid[model.jnt_bodyid]
    shaped = [joint for joint in range(model.njnt) if len(get_moved_geoms(model, [joint]))]
    if name and (joint := mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_JOINT, name)) >= 0:
        return joint
    if name and (body := mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_BODY, name)) > 0:
        joints = np.flatnonzero(get_subtree_mask(model, [body])[model.jnt_bodyid])
        if len(joints) != 1 and model.body_jntnum[body] != 1:
            problem = f"several joints: {format_names(get_joint_names(model, joints))}" if len(joints) else "no joint"
            raise UserError(f"The body {name!r} has {problem}. An object needs one hinge or one free joint.")
        return int(joints[0])
    if name == ADDED_CUBE:
        return None
    # An object is not connected to another moving body, and the robot's joints usually have actuators.
    candidates = [
        model.body(model.jnt_bodyid[joint]).name if model.jnt_type[joint] == FREE else model.joint(joint).name
        for joint in shaped
        if model.jnt_type[joint] in (HINGE, FREE)
        and np.sum(model.body_treeid[model.jnt_bodyid] == model.body_treeid[model.jnt_bodyid[joint]]) == 1
        and (joint not in actuated or np.sum(root_bodies == root_bodies[joint]) == 1)
    ]
    choices = (f"{format_names(candidates)}, or " if candidates else "") + f"{ADDED_CUBE!r} to add a table and a cube"
    if not name:
        raise UserError(f"Specify the object with --object: {choices}.")
    hint = suggest_choice(name, [*candidates, ADDED_CUBE])
    raise UserError(f"It has no joint or body {name!r}. {hint if hint.startswith('Did') else f'Use {choices}.'}")


def _select_joints(model: mujoco.MjModel, object_joint: int | None) -> list[int]:
    """Return the hinges with an actuator, in the actuators' order. If there are none, return all that move a shape."""
    object_body = [] if object_joint is None else [model.jnt_bodyid[object_joint]]
    is_object = get_subtree_mask(model, object_body)[model.jnt_bodyid]
    followers = {follower for follower, _, _ in get_couplings(model)}
    hinges = [joint for joint in range(model.njnt) if model.jnt_type[joint] == HINGE and joint != object_joint]
    hinges = [joint for joint in hinges if not is_object[joint]] or hinges
    actuated = get_stated_actuators(model)
    followers -= {joint for joint, actuator in actuated.items() if actuator.gain}
    if joints := [joint for joint in actuated if joint in hinges and joint not in followers]:
        return joints
    joints = [joint for joint in hinges if joint not in followers and len(get_moved_geoms(model, [joint]))]
    names = get_joint_names(model, joints)
    # Joints that are named by a number are numbered like their servos.
    return sorted(joints, key=lambda joint: int(model.joint(joint).name)) if all(map(str.isdecimal, names)) else joints


def _draft_ranges(model: mujoco.MjModel, joints: list[int]) -> np.ndarray:
    """Return ranges [joints, 2] in degrees, inside the limits of the joints and of their actuators."""
    actuators, ranges_deg = get_stated_actuators(model), []
    for joint, (low, high) in zip(joints, get_joint_limits(model, joints), strict=True):
        if joint in actuators and max(low, actuators[joint].range_rad[0]) < min(high, actuators[joint].range_rad[1]):
            low, high = np.clip(actuators[joint].range_rad, low, high)
        low, high = np.degrees([low, high])
        if high - low > 2 * MAX_DRAFTED_ANGLE_DEG:  # A servo's position covers one revolution.
            middle = np.clip(0, low + MAX_DRAFTED_ANGLE_DEG, high - MAX_DRAFTED_ANGLE_DEG)
            low, high = middle - MAX_DRAFTED_ANGLE_DEG, middle + MAX_DRAFTED_ANGLE_DEG
        if high - low < 4 * RANGE_MARGIN_DEG:
            raise UserError(
                f"Joint {model.joint(joint).name!r} can move only from {low:.2g} to {high:.2g} degrees. "
                'If its range is in radians, add <compiler angle="radian"/>.'
            )
        ranges_deg.append((np.ceil(round(low, 3) + RANGE_MARGIN_DEG), np.floor(round(high, 3) - RANGE_MARGIN_DEG)))
    return np.array(ranges_deg)


def _draft_home(mjcf: str, request: ModelRequest, has_keyframe: bool) -> ModelRequest:
    """Replace the default pose in `request` by a home pose. For an arm with a free object, also narrow the ranges."""
    model = compile_mjcf(mjcf)
    joints, ranges_rad = get_joint_indices(model, request), np.radians(request.ranges_deg or ())
    object_joint = find_object_joint(model, *request.object_names)
    assert object_joint is not None
    search, qpos = HomeSearch(mjcf, joints, object_joint, ranges_rad), get_home_qpos(model, request)
    if request.object_body and (pushing := search.find_pushing_pose(mjcf, qpos)):
        qpos, ranges_rad = pushing
    elif not (has_keyframe and search.is_clear(qpos)):
        qpos = search.find_nearby_pose(qpos)
    ranges_deg = np.degrees(ranges_rad).round()
    home_deg = np.degrees(qpos[search.addresses]).round(1).clip(*ranges_deg.T) + 0
    return replace(request, ranges_deg=_to_pairs(ranges_deg), home_deg=tuple(home_deg.tolist()))


def _to_pairs(ranges_deg: np.ndarray) -> tuple[tuple[float, float], ...]:
    return tuple((low + 0, high + 0) for low, high in ranges_deg.tolist())
