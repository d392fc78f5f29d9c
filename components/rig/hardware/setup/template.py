"""Generation of an initial rig file from the paper's gripper and the connected servos and camera."""

import cmath
import math
import secrets
from collections.abc import Collection
from contextlib import ExitStack, closing
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

from ....config import validate_config
from ....errors import UserError
from ...gripper_spec import GripperSpec, Motion
from ...protocol import SpoiledStep
from ...servo_models import SERVO_MODELS, ServoName
from ..servos.bus import format_servo_ids
from ..servos.speed import compute_max_speed_deg_s, compute_required_torque, get_torque_cap
from ..settings import DEFAULT_FRAME_SIZE, MarkerSettings, redact_url
from ..vision.camera import Camera, find_focus, restore_settings
from ..vision.detector import MarkerDetector
from .discover import DEVICES, NO_SERVO_ADVICE, DiscoveredServos, get_stable_port_name

SpecValues = dict[str, Any]
MAX_JOINTS = 4
TIP_MARKER_FRACTION = 0.7
"""Position of the tip marker, as a fraction of the last link's length."""
OPPOSING_DISTANCE_MM = 95
"""Distance along +y from the cube's start position to the bases of the third and fourth fingers."""
OPPOSING_HOME_DEG = 55
"""Outward rotation of those fingers at home, which clears the cube and the first two fingers."""


class DiscoveredCamera(NamedTuple):
    """A working camera with its frame size, the rig's markers that it detects, and its autofocus result."""

    camera: str
    size: tuple[int, int]
    marker_ids: list[int]
    focus: int | None


def find_camera(source: str | None, size: tuple[int, int] | None, marker_ids: list[int]) -> DiscoveredCamera:
    """Probe `source`, or all video devices, at `size`. Return the camera that detects most of `marker_ids`.

    Raises:
        UserError: No camera delivers a frame.
    """
    names = [source] if source else sorted(map(str, DEVICES.glob("video*")))
    cameras = [camera for name in names if (camera := _probe_camera(name, size or DEFAULT_FRAME_SIZE, marker_ids))]
    if not cameras:
        raise UserError(
            f"No frame from {redact_url(source or 'any camera')}. Connect a camera, or pass its index or URL with "
            "--camera."
        )
    return max(cameras, key=lambda camera: len(camera.marker_ids))


def _probe_camera(name: str, size: tuple[int, int], marker_ids: list[int]) -> DiscoveredCamera | None:
    """Restore the focus settings afterwards: a run applies the rig's focus whenever it opens the camera."""
    focus = None
    with ExitStack() as stack:
        if "://" not in name:
            device = DEVICES / f"video{name}" if name.isdecimal() else Path(name).absolute()
            name = str(get_stable_port_name(device, DEVICES / "v4l"))
            focus, original_settings = find_focus(name, size)
            if focus is not None:
                stack.callback(restore_settings, name, size, original_settings)
        camera = stack.enter_context(closing(Camera(name, size, focus)))
        try:
            frame = camera.read_frame(after=5, timeout_s=2)  # The first frames are often underexposed.
        except SpoiledStep:
            return None
    detected_ids = {detection.id for detection in MarkerDetector(MarkerSettings().dictionary).detect(frame)}
    return DiscoveredCamera(name, (frame.shape[1], frame.shape[0]), sorted(detected_ids & set(marker_ids)), focus)


def generate_rig_name(kind: str) -> str:
    """Return `kind` with a random suffix. The name is the rig's identity, so it must be unique."""
    return f"{kind}-{secrets.token_hex(3)}"


def build_initial_rig(
    template: GripperSpec, name: str, discovered: DiscoveredServos, camera: DiscoveredCamera, calibration: Path
) -> tuple[GripperSpec, list[str]]:
    """Return `template` with the discovered hardware, and notes on its motion limits. Servos map to joints by id."""
    values: dict[str, Any] = template.model_dump() | {"name": name}
    joints = [joint for finger in values["fingers"] for joint in finger["joints"]]
    for joint, (servo_id, model) in zip(joints, sorted(discovered.servos.items()), strict=True):
        # The midpoint of the travel maps to the same joint angle for every model.
        shift_deg = joint["sign"] * (_get_midpoint_deg(joint["servo"]) - _get_midpoint_deg(model))
        joint.update(id=servo_id, servo=model, offset_deg=round(joint["offset_deg"] + shift_deg, 2))
    values["motion"], notes = choose_motion(template, set(discovered.servos.values()))
    values["hardware"] = {
        "port": discovered.port.absolute(),
        "baud": discovered.baud,
        "camera": camera.camera,
        "frame_size": camera.size,
        "focus": camera.focus,
        "calibration": calibration,
    }
    return validate_config(GripperSpec, values, "The new rig"), notes


def choose_motion(template: GripperSpec, models: Collection[ServoName]) -> tuple[Motion, list[str]]:
    """Return motion limits for `models`, and notes that explain any deviation from `template`.

    The torque equals the template's unless its speed requires more, and never exceeds `get_torque_cap`.
    """
    motion, notes = template.motion, []
    template_nm = max(SERVO_MODELS[joint.servo].stall_torque_nm for joint in template.joints)
    strongest_nm = max(SERVO_MODELS[model].stall_torque_nm for model in models)
    max_fraction = get_torque_cap(models)
    template_fraction = min(1, motion.torque_fraction * template_nm / strongest_nm)
    slowest_model = max(sorted(models), key=lambda model: compute_required_torque(model, motion.speed_deg_s))
    required_fraction = compute_required_torque(slowest_model, motion.speed_deg_s)
    changes = {"torque_fraction": round(min(max(template_fraction, required_fraction), max_fraction), 3)}
    if required_fraction > template_fraction:
        notes.append(
            f"An {slowest_model}'s torque limit also caps its speed, so motion.torque_fraction is "
            f"{changes['torque_fraction']}: a blocked joint applies "
            f"{min(required_fraction, max_fraction) * strongest_nm:.2f} Nm, against "
            f"{template_fraction * strongest_nm:.2f} Nm on the paper's gripper."
        )
    if required_fraction > max_fraction:
        speed_deg_s = changes["speed_deg_s"] = math.floor(compute_max_speed_deg_s(slowest_model, max_fraction))
        for key in ("timeout_s", "home_timeout_s"):
            changes[key] = round(getattr(motion, key) * motion.speed_deg_s / speed_deg_s, 2)
        notes.append(
            f"{motion.speed_deg_s:g} deg/s would require {required_fraction * strongest_nm:.2f} Nm, above the torque "
            f"cap for the paper's parts, so motion.speed_deg_s is {speed_deg_s} and the move timeouts are longer."
        )
    return validate_config(Motion, motion.model_dump() | changes, "The new rig"), notes


def _get_midpoint_deg(model: ServoName) -> float:
    return SERVO_MODELS[model].max_tick * SERVO_MODELS[model].deg_per_tick / 2


def count_fingers(discovered: DiscoveredServos, requested_count: int | None) -> int:
    """Return `requested_count`, or by default one finger per two servos. Raise `UserError` if the servos do not fit."""
    servo_count = len(discovered.servos)
    finger_count = requested_count or servo_count // 2
    if (
        2 <= finger_count <= 4
        and servo_count % finger_count == 0
        and servo_count // finger_count <= MAX_JOINTS
        and (requested_count or servo_count % 2 == 0)
    ):
        return finger_count
    expected_layout = (
        f"{requested_count} fingers of 1 to {MAX_JOINTS} joints each"
        if requested_count
        else "two to four fingers of two joints each"
    )
    layout_advice = "" if requested_count else "If no servo is missing, pass the finger count with --fingers. "
    raise UserError(
        f"Found {format_servo_ids(list(discovered.servos))} at {discovered.baud} baud, which do not make "
        f"{expected_layout}. {layout_advice}If one is missing: {NO_SERVO_ADVICE}"
    )


def reshape_template(template: GripperSpec, finger_count: int, joint_count: int) -> GripperSpec:
    """Return `template` with `finger_count` fingers of `joint_count` joints each.

    Two fingers stay side by side; more are arranged around the object.
    """
    values = template.model_dump()
    for finger in values["fingers"]:
        finger["joints"] = _split_links(finger["joints"], joint_count)
    if finger_count > 2:
        values |= (
            _arrange_in_ring(values, finger_count)
            if template.object.is_hinged
            else _add_opposing_fingers(values, finger_count)
        )
        values["symmetry"]["mirror"] = False
    # Markers are numbered as on the paper's gripper: the bases, then outwards across all fingers, then the object.
    for finger_index, finger in enumerate(values["fingers"]):
        finger["base_marker"] = finger_index
        for link_index, joint in enumerate(finger["joints"]):
            joint["id"] = finger_index * joint_count + link_index + 1
            joint["marker"]["id"] = (link_index + 1) * finger_count + finger_index
    values["object"]["marker"] = (joint_count + 1) * finger_count
    return GripperSpec.model_validate(values)


def _split_links(template: list[SpecValues], joint_count: int) -> list[SpecValues]:
    """Return `joint_count` equal links with the same total length and home angle as the template's two."""
    if joint_count == 2:
        return template
    base, tip = template
    link_mm = round((base["link_mm"] + tip["link_mm"]) / joint_count, 1)
    links = [base, *(tip | {"home_deg": round(tip["home_deg"] / (joint_count - 1), 2)} for _ in range(joint_count - 1))]
    along_mm = [link_mm] * (joint_count - 1) + [round(TIP_MARKER_FRACTION * link_mm, 1)]
    return [
        link | {"link_mm": link_mm, "marker": {"along_mm": position_mm}}
        for link, position_mm in zip(links, along_mm, strict=True)
    ]


def _arrange_in_ring(values: SpecValues, count: int) -> SpecValues:
    """Place `count` rotated copies of the first finger around the object, which moves to the origin."""
    first = values["fingers"][0]
    base_mm = complex(*first["base_mm"]) - complex(*values["object"]["centre_mm"])
    fingers = []
    for index in range(count):
        finger, position_mm = deepcopy(first), cmath.rect(abs(base_mm), math.tau * index / count)
        finger["base_mm"] = round(position_mm.real, 1) + 0.0, round(position_mm.imag, 1) + 0.0  # Avoid -0.0.
        _rotate_finger(finger, round(math.degrees(cmath.phase(position_mm / base_mm)), 2))
        fingers.append(finger)
    return {"fingers": fingers, "object": values["object"] | {"centre_mm": (0, 0)}}


def _add_opposing_fingers(values: SpecValues, count: int) -> SpecValues:
    """Add fingers opposite the first two. Those and the cube stay, since goals are fixed in the rig's frame."""
    fingers = list(values["fingers"])
    for original in values["fingers"][: count - 2]:
        finger, x_mm = deepcopy(original), original["base_mm"][0]
        finger["base_mm"] = -x_mm if count == 4 else 0.0, values["object"]["centre_mm"][1] + OPPOSING_DISTANCE_MM
        finger["joints"][0]["home_deg"] = 90 - math.copysign(OPPOSING_HOME_DEG, x_mm)
        _rotate_finger(finger, 180)
        fingers.append(finger)
    return {"fingers": fingers}


def _rotate_finger(finger: SpecValues, rotation_deg: float) -> None:
    joint = finger["joints"][0]
    joint["range_deg"] = [round(end_deg + rotation_deg, 2) for end_deg in joint["range_deg"]]
    joint |= {key: round(joint[key] + rotation_deg, 2) for key in ("offset_deg", "home_deg")}
