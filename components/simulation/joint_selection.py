"""Matches a rig's joints and object to a model, and decides what happens to the model's other joints."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element

import mujoco
import numpy as np

from ..errors import UserError, suggest_choice
from .documents import remove_elements, set_attributes
from .flattening import POSE_DECIMALS, get_enum_name
from .messages import RepairLog, format_names
from .servos import get_stated_actuators
from .structure import (
    FREE,
    HINGE,
    compute_kinematics,
    get_couplings,
    get_default_qpos,
    get_joint_names,
    get_moved_geoms,
    get_subtree_mask,
)

ADDED_CUBE = "cube"


def find_hinge(model: mujoco.MjModel, name: str, key: str) -> int:
    """Return the index of the hinge `name`, which the rig file specifies under `key`."""
    index = mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_JOINT, name)
    if index < 0:
        hinges = [
            joint for joint in np.flatnonzero(model.jnt_type == HINGE).tolist() if len(get_moved_geoms(model, [joint]))
        ]
        hint = suggest_choice(name, get_joint_names(model, hinges)) if hinges else "It has no hinge with a shape."
        raise UserError(f"It has no joint {name!r}, which `{key}` names. {hint}")
    if model.jnt_type[index] != HINGE:
        joint_type = get_enum_name(mujoco.mjtJoint, model.jnt_type[index]).replace("slide", "slide (prismatic)")
        fix = "Remove it from `joints`." if key == "joints" else "For a free object, use `object.body`."
        raise UserError(f"{name!r} is a {joint_type} joint, but `{key}` supports only hinges. {fix}")
    return index


def find_object_joint(model: mujoco.MjModel, joint_name: str | None, body_name: str | None) -> int | None:
    """Return the hinge `joint_name` or the free joint of `body_name`, or None for a cube that must be added."""
    return find_hinge(model, joint_name, "object.joint") if joint_name else _find_free_joint(model, body_name or "")


def _find_free_joint(model: mujoco.MjModel, body_name: str) -> int | None:
    body = mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_BODY, body_name)
    if body < 0 and body_name == ADDED_CUBE:
        return None
    if body < 0:
        names = [model.body(index).name for index in model.jnt_bodyid[model.jnt_type == FREE]]
        raise UserError(
            f"It has no body {body_name!r}, which `object.body` names. "
            f"{suggest_choice(body_name, {*names, ADDED_CUBE})}"
        )
    joint = int(model.body_jntadr[body])
    if joint < 0 or model.jnt_type[joint] != FREE:
        fix = "Give it a <freejoint/>, or a floating joint in URDF."
        if joint >= 0 and model.jnt_type[joint] == HINGE:
            fix = f"For its hinge, use `object: {{joint: {model.joint(joint).name}}}`."
        raise UserError(f"The object {body_name!r} is not a free body. {fix}")
    return joint


def check_roles(model: mujoco.MjModel, joints: Sequence[int], object_joint: int | None) -> None:
    """Raise UserError unless the robot's `joints` and the object are separate, and both can have contacts."""
    if not len(get_moved_geoms(model, joints)):
        raise UserError("The robot's moving links have no collision shapes. Add some.")
    if object_joint is None:
        return
    body, name = model.jnt_bodyid[object_joint], model.body(model.jnt_bodyid[object_joint]).name
    is_carried = get_subtree_mask(model, model.jnt_bodyid[list(joints)])[body]
    if is_carried or get_subtree_mask(model, [body])[model.jnt_bodyid[list(joints)]].any():
        raise UserError(
            f"The object {name!r} is part of the robot's kinematic chain. Add the object to the model as a separate "
            f"body, or use the object `{ADDED_CUBE}`, which adds a table and a cube."
        )
    if not len(get_moved_geoms(model, [object_joint])):
        raise UserError(f"The object {name!r} has no collision shape. Add one.")


def find_passive_joints(model: mujoco.MjModel, driven: set[int]) -> set[int]:
    """Return the joints outside `driven` that move without a servo: springs, linkages and mimic joints."""
    actuated, couplings = get_stated_actuators(model), get_couplings(model)
    has_linkage = np.isin(model.eq_type, (mujoco.mjtEq.mjEQ_CONNECT.value, mujoco.mjtEq.mjEQ_WELD.value)).any()
    coupled = {joint for follower, leader, _ in couplings for joint in (follower, leader)}
    passive = {
        joint
        for joint in set(range(model.njnt)) - actuated.keys() - coupled
        if model.jnt_type[joint] != FREE and (actuated or has_linkage or model.jnt_stiffness[joint] > 0)
    }
    for _ in couplings:  # Propagates along chains of mimic joints.
        passive |= {joint for *pair, _ in couplings if set(pair) & (driven | passive) for joint in pair}
    return passive - driven


def remove_unused_parts(
    root: Element, model: mujoco.MjModel, joints: Sequence[int], object_joint: int | None, repairs: RepairLog
) -> tuple[str, ...]:
    """Delete the inert bodies of the flattened `model`. Lock the joints that nothing drives, and return them."""
    driven = {*joints} if object_joint is None else {*joints, object_joint}
    kept_names = set(get_joint_names(model, driven | find_passive_joints(model, driven)))
    _delete_inert_bodies(root, model, set(get_joint_names(model, driven)), repairs)
    locked = [joint for joint in root.findall("worldbody//joint") if joint.get("name") not in kept_names]
    _lock_joints(root, model, locked, repairs)
    moving_names = {joint.get("name") for joint in root.findall("worldbody//joint")}
    if passive_names := sorted(map(str, moving_names - set(get_joint_names(model, driven)))):
        repairs.add(f"Kept {format_names(passive_names)} as passive or mimic joints, with no servo.")
    for equality in root.findall("equality/joint"):
        if {equality.get("joint1"), equality.get("joint2")} <= set(get_joint_names(model, joints)):
            remove_elements(root, [equality])
            repairs.add("Removed the coupling of {names}, since the rig drives both joints.", equality.attrib["joint1"])
    _remove_dangling_references(root)
    return tuple(joint.attrib["name"] for joint in locked if joint.get("type") != "free")


def _delete_inert_bodies(root: Element, model: mujoco.MjModel, driven_names: set[str], repairs: RepairLog) -> None:
    """Delete each subtree on a fixed parent that has no geom, no constraint and no driven joint."""
    constrained = {element.get(key) for element in root.findall("equality/*") for key in ("body1", "body2")}
    inert = [
        body
        for body in root.iter("body")
        if not model.body_weldid[model.body(body.get("name")).parentid[0]]
        and not any(
            element.tag in ("geom", "site")
            or element.get("name", "") in (driven_names if element.tag == "joint" else constrained)
            for element in body.iter()
        )
    ]
    for name in (joint.attrib["name"] for body in inert for joint in body.iter("joint")):
        repairs.add("Removed the visual-only joints {names}.", name)
    remove_elements(root, inert)


def _lock_joints(root: Element, model: mujoco.MjModel, locked: list[Element], repairs: RepairLog) -> None:
    """Remove the `locked` joints, and move their bodies to the model's default pose."""
    default_qpos, qpos, bodies = get_default_qpos(model), model.qpos0.copy(), set[str]()
    for joint in (model.joint(element.get("name")) for element in locked):
        bodies.add(model.body(joint.bodyid[0]).name)
        if joint.type[0] == FREE:
            repairs.add("Fixed the floating body {names} to the world.", model.body(joint.bodyid[0]).name)
        else:
            addresses = joint.qposadr[0] + np.arange(len(joint.qpos0))
            qpos[addresses] = default_qpos[addresses]
            repairs.add("Locked {names} in the model's default pose, with no servo.", joint.name)
    data, inverse, position_m, orientation = compute_kinematics(model, qpos), np.empty(4), np.empty(3), np.empty(4)
    for element in (body for body in root.iter("body") if body.get("name") in bodies):
        body = model.body(element.get("name"))
        mujoco.mju_negQuat(inverse, data.xquat[body.parentid[0]])
        mujoco.mju_rotVecQuat(position_m, data.xpos[body.id] - data.xpos[body.parentid[0]], inverse)
        mujoco.mju_mulQuat(orientation, inverse, data.xquat[body.id])
        set_attributes(element, pos=position_m.round(POSE_DECIMALS), quat=orientation.round(POSE_DECIMALS))
    remove_elements(root, locked)


def _remove_dangling_references(root: Element) -> None:
    """Remove the tendons, equalities and excluded pairs that refer to a deleted joint or body."""

    def find_dangling(path: str, kind: str, definitions: str) -> list[Element]:
        names = {None, "world" if kind == "body" else None} | {item.get("name") for item in root.findall(definitions)}
        keys = (kind, f"{kind}1", f"{kind}2")
        return [element for element in root.findall(path) if any(element.get(key) not in names for key in keys)]

    remove_elements(root, find_dangling("tendon/fixed/joint", "joint", "worldbody//joint"))
    remove_elements(root, [tendon for tendon in root.findall("tendon/fixed") if not len(tendon)])
    remove_elements(root, find_dangling("equality/joint", "joint", "worldbody//joint"))
    remove_elements(root, find_dangling("equality/tendon", "tendon", "tendon/*"))
    remove_elements(root, find_dangling("contact/exclude", "body", "worldbody//body"))
