"""Drafts a short, commented rig file and a picture from a model file."""

import os
import re
import secrets
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..config import parse_yaml
from ..simulation.drafting import draft_request
from ..simulation.model import ModelRequest, compile_mjcf, get_home_qpos, prefix_errors
from ..simulation.model_checks import check_model
from ..simulation.rendering import ModelRenderer
from .model_loading import prepare_storable_model
from .model_spec import MAX_JOINTS, StreamingMotion
from .spec import validate_rig

PUSH_SPEED_DEG_S = 60
"""An arm's long links turn the default speed into steps that are longer than the cube."""
PICTURE_SIZE_PX = (960, 720)
MAX_NAME_STEM_CHARACTERS = 40
PLAIN_SCALAR = re.compile(r"(?!(?:null|true|false)$)(?:[A-Za-z_/]|\.\.?/)[\w./-]*", re.ASCII | re.IGNORECASE)
HARDWARE_EXAMPLE = """\
# Or, for Dynamixel X servos, add `servo: XM430-W210, id: 10` to each joint and to the object, and:
# hardware: {port: /dev/ttyUSB0, baud: 1000000}
"""


@dataclass(frozen=True)
class RigDraft:
    name: str
    request: ModelRequest
    repairs: tuple[str, ...]
    text: str
    picture: np.ndarray
    """The RGB image of the collision model at the home pose."""

    @property
    def task(self) -> str:
        return "turn" if self.request.object_joint else "push"


def draft_rig(model_path: Path, object_name: str | None, rig_path: Path) -> RigDraft:
    """Draft the rig file `rig_path`, without writing it. Raises UserError unless `load_rig` would accept it."""
    with prefix_errors(model_path):
        request = draft_request(model_path, object_name, MAX_JOINTS)
        prepared = prepare_storable_model(model_path, request)
        check_model(prepared.mjcf, request)
    stem = re.sub("[^a-z0-9]+", "-", model_path.stem.lower())[:MAX_NAME_STEM_CHARACTERS].strip("-") or "rig"
    name = f"{stem}-{secrets.token_hex(3)}"
    text = _format_draft(name, _get_relative_path(model_path, rig_path), request, prepared.is_cube_added)
    validate_rig(parse_yaml(text, str(model_path)), str(model_path))
    model = compile_mjcf(prepared.mjcf)
    body = model.joint(request.object_joint).bodyid[0] if request.object_joint else model.body(request.object_body).id
    qpos = get_home_qpos(model, request)
    picture = ModelRenderer(model, int(body), qpos, *PICTURE_SIZE_PX).render_frame(qpos)
    return RigDraft(name, request, prepared.repairs, text, picture)


def _get_relative_path(model_path: Path, rig_path: Path) -> str:
    path = model_path.parent.resolve() / model_path.name
    try:
        return Path(os.path.relpath(path, rig_path.parent.resolve())).as_posix()
    except ValueError:  # On another drive.
        return path.as_posix()


def _format_draft(name: str, model: str, request: ModelRequest, is_cube_added: bool) -> str:
    assert request.ranges_deg
    assert request.home_deg
    joints = "".join(
        f"  - {{name: {_quote(joint)}, range_deg: [{low:g}, {high:g}], home_deg: {home:g}}}\n"
        for joint, (low, high), home in zip(request.joint_names, request.ranges_deg, request.home_deg, strict=True)
    )
    speed_deg_s = StreamingMotion().speed_deg_s if request.object_joint else PUSH_SPEED_DEG_S
    return f"""\
# The name identifies this rig's datasets, fit and champion. Do not change it after the first run.
name: {_quote(name)}
# MJCF or URDF, relative to this file.
model: {_quote(model)}
# Goals are streamed at this period, and the robot does not stop between them.
control_period_s: {request.control_period_s:g}
# In action order, which is the order of a driver's goals and readings. Angles are the model's, in degrees.
# No goal lies outside range_deg: check that each range is safe on your robot.
joints:
{joints}{_format_object(request, is_cube_added)}
# No goal is further from its joint than one period at this speed.
motion: {{speed_deg_s: {speed_deg_s:g}}}

# So far this file describes a simulation. To run a robot, name your driver's class:
# driver: my_driver:MyRobot
{HARDWARE_EXAMPLE if request.object_joint else ""}"""


def _format_object(request: ModelRequest, is_cube_added: bool) -> str:
    if request.object_joint:
        return f"# The hinge of the object.\nobject: {{joint: {_quote(request.object_joint)}}}"
    assert request.object_body
    assert request.centre_mm
    keys = f"body: {_quote(request.object_body)}, centre_mm: [{request.centre_mm[0]:g}, {request.centre_mm[1]:g}]"
    if is_cube_added:
        keys += f", size_mm: {request.cube_size_mm:g}, mass_kg: {request.cube_mass_kg:g}"
    return (
        f"# A free body on a table. centre_mm is the center of its workspace, in the model's frame.\nobject: {{{keys}}}"
    )


def _quote(text: str) -> str:
    """Return `text` as a YAML scalar that is read back unchanged."""
    if PLAIN_SCALAR.fullmatch(text):
        return text
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    return '"' + "".join(symbol if symbol.isprintable() else f"\\U{ord(symbol):08x}" for symbol in escaped) + '"'
