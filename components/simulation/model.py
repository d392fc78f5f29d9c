"""Prepares a maker's MJCF or URDF file for a rig.

A prepared MJCF is self-contained, flat and in radians. It has collision geoms only, explicit inertials, and one
position actuator for each of the rig's joints, in their order and with their names.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element

import mujoco
import numpy as np

from ..errors import UserError
from .collisions import BodyPair, find_permanent_overlaps, get_joint_limits
from .documents import add_element, format_xml, get_section, remove_elements, set_attributes
from .flattening import flatten_model
from .joint_selection import check_roles, find_hinge, find_object_joint, remove_unused_parts
from .messages import RepairLog
from .servos import derive_servos
from .source_model import load_source_model
from .structure import apply_couplings, clip_to_limits, get_subtree_mask
from .table import add_cube, add_table, find_cube_centre, rest_on_table

MAX_TIMESTEP_S = 0.01


@dataclass(frozen=True)
class ModelRequest:
    """What a rig needs from its model. Exactly one of `object_joint` and `object_body` is set."""

    joint_names: tuple[str, ...]
    control_period_s: float = 0.1
    object_joint: str | None = None
    object_body: str | None = None
    ranges_deg: tuple[tuple[float, float], ...] | None = None
    """Default: the model's limits."""
    home_deg: tuple[float, ...] | None = None
    """Default: the model's rest pose."""
    cube_size_mm: float = 40
    cube_mass_kg: float = 0.04
    centre_mm: tuple[float, float] | None = None
    """Position of a free object. Default: the model's, or within the robot's reach for an added cube."""

    @property
    def object_names(self) -> tuple[str | None, str | None]:
        return self.object_joint, self.object_body


@dataclass(frozen=True)
class PreparedModel:
    mjcf: str
    repairs: tuple[str, ...]
    """One sentence for each kind of change to the maker's physics."""
    centre_mm: tuple[float, float] | None
    """Position of a free object."""
    is_cube_added: bool
    locked_joints: tuple[str, ...]


@contextmanager
def prefix_errors(subject: object) -> Iterator[None]:
    """Start the message of a UserError from the block with `subject`, such as the model's path."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{subject}: {error}") from None


def prepare_model(path: Path, request: ModelRequest) -> PreparedModel:
    """Read, repair and simplify the model file `path`. Raises UserError, which does not name the file."""
    source, repairs = load_source_model(path), RepairLog()
    joints = [find_hinge(source.model, name, "joints") for name in request.joint_names]
    object_joint = find_object_joint(source.model, *request.object_names)
    check_roles(source.model, joints, object_joint)
    root = flatten_model(source.model)
    locked_joints = remove_unused_parts(root, source.model, joints, object_joint, repairs)
    _add_servos(root, source.model, joints, request.control_period_s, repairs)
    _exclude_overlaps(root, request, source.is_urdf, repairs)
    centre_mm = _position_free_object(root, request, object_joint is None, repairs) if request.object_body else None
    remove_elements(root, [section for section in root if not len(section) and not section.attrib])
    sentences = source.repairs + repairs.get_sentences()
    return PreparedModel(format_xml(root), sentences, centre_mm, object_joint is None, locked_joints)


def compile_mjcf(mjcf: str | Element) -> mujoco.MjModel:
    """Compile a prepared MJCF, or its root element."""
    try:
        return mujoco.MjModel.from_xml_string(mjcf if isinstance(mjcf, str) else format_xml(mjcf))
    except ValueError as error:
        raise UserError(f"MuJoCo cannot compile it: {' '.join(str(error).split()):.400}") from None


def get_joint_indices(model: mujoco.MjModel, request: ModelRequest) -> list[int]:
    return [find_hinge(model, name, "joints") for name in request.joint_names]


def get_home_qpos(model: mujoco.MjModel, request: ModelRequest) -> np.ndarray:
    """Return the position of all joints of `model` with the robot at home and the object at rest."""
    qpos = clip_to_limits(model, model.qpos0)
    if request.home_deg:
        qpos[model.jnt_qposadr[get_joint_indices(model, request)]] = np.radians(request.home_deg)
        apply_couplings(model, qpos)
    return qpos


def _add_servos(root: Element, model: mujoco.MjModel, joints: list[int], period_s: float, repairs: RepairLog) -> None:
    timestep_s = period_s / math.ceil(round(period_s / MAX_TIMESTEP_S, 6))
    set_attributes(get_section(root, "option"), timestep=repr(timestep_s), integrator="implicitfast")
    elements = {joint.get("name"): joint for joint in root.findall("worldbody//joint")}
    for joint, servo in zip(joints, derive_servos(model, joints, timestep_s, repairs), strict=True):
        name, force_range = model.joint(joint).name, (-servo.torque_nm, servo.torque_nm)
        set_attributes(elements[name], damping=servo.damping, armature=servo.armature, frictionloss=servo.friction_nm)
        actuator = add_element(get_section(root, "actuator"), "position", name=name, joint=name)
        set_attributes(actuator, kp=servo.gain, forcerange=force_range)


def _exclude_overlaps(root: Element, request: ModelRequest, is_urdf: bool, repairs: RepairLog) -> None:
    """Disable the collisions between links that overlap at rest. Those of the robot with the object remain."""
    model = compile_mjcf(root)
    joints, object_joint = get_joint_indices(model, request), find_object_joint(model, *request.object_names)
    is_object = get_subtree_mask(model, [] if object_joint is None else [model.jnt_bodyid[object_joint]])
    is_moving, pairs = model.body_weldid != 0, set[BodyPair]()
    for pair in find_permanent_overlaps(model, joints, get_home_qpos(model, request) if request.home_deg else None):
        is_object_contact = is_object[list(pair)].sum() == 1
        if not is_object_contact or (request.object_joint and not is_moving[list(pair)].all()):
            pairs.add(pair)
            names = " / ".join(model.body(body).name for body in pair)
            repairs.add("Disabled collisions between links that overlap at rest: {names}.", names)
    # In URDF, no link collides with its parent. MuJoCo makes an exception for a parent that is fixed to the world.
    for body in np.flatnonzero(is_moving & ~is_moving[model.body_parentid]) if is_urdf else ():
        if parent := int(model.body_parentid[body]):
            pairs.add((parent, int(body)))
    for first, second in sorted(pairs):
        add_element(
            get_section(root, "contact"), "exclude", body1=model.body(first).name, body2=model.body(second).name
        )


def _position_free_object(
    root: Element, request: ModelRequest, is_added: bool, repairs: RepairLog
) -> tuple[float, float]:
    """Put the object on a table, adding whichever is missing, and return its position in millimeters."""
    model = compile_mjcf(root)
    joints, centre_m = get_joint_indices(model, request), np.divide(request.centre_mm or (math.nan,) * 2, 1000)
    table_m = add_table(root, model, request.object_body or "", repairs)
    model = compile_mjcf(root)
    if is_added:
        if request.centre_mm is None:
            ranges_rad = np.radians(request.ranges_deg) if request.ranges_deg else get_joint_limits(model, joints)
            home_qpos = get_home_qpos(model, request)
            centre_m = find_cube_centre(model, joints, ranges_rad, home_qpos, table_m, request.cube_size_mm / 1000)
        add_cube(root, centre_m, table_m, request.cube_size_mm / 1000, request.cube_mass_kg)
    else:
        centre_m = rest_on_table(root, model, request.object_body or "", centre_m, table_m)
    return request.centre_mm or (round(float(centre_m[0]) * 1000, 1), round(float(centre_m[1]) * 1000, 1))
