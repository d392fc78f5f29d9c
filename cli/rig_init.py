"""The `rig init` command, which drafts a rig file."""

import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter, validators

from ..components.errors import UserError
from ..components.rig.hardware.system import require_linux
from .options import DEFAULT_OPTIONS, CommonOptions
from .output import format_command, print_lines, print_rows
from .rig_options import DEFAULT_RIG_FILE, Force, ObjectKindOption, RigFile, check_overwrite

if TYPE_CHECKING:
    from ..components.rig.spec import RigSpec


def initialize_rig(
    rig: RigFile = DEFAULT_RIG_FILE,
    *,
    model: Path | None = None,
    object_: str | None = None,
    task: ObjectKindOption | None = None,
    fingers: Annotated[int | None, Parameter(validator=validators.Number(gte=2, lte=4))] = None,
    port: Path | None = None,
    camera: str | None = None,
    calibration: Path | None = None,
    force: Force = False,
    common: CommonOptions = DEFAULT_OPTIONS,
) -> None:
    """Write a commented rig file: from a model file, or for the paper's gripper from the connected servos and camera.

    Args:
        model: An MJCF or URDF file of any robot. No hardware is needed, and the model is drawn beside the rig file.
        object_: With --model, the object's joint or body. `cube` adds a table and a cube.
        task: The object that the planar gripper manipulates. Default: valve.
        fingers: The number of fingers. Default: one per two servos.
        port: The servos' serial port. Default: scan all USB serial ports.
        camera: A camera index, device file or URL. Default: the camera that detects the most markers.
        calibration: An existing calibration file. Default: camera.yaml, which `griplab rig calibrate` writes.
    """
    gripper_options = {"task": task, "fingers": fingers, "port": port, "camera": camera, "calibration": calibration}
    if model is None and object_ is None:
        _initialize_gripper(rig, task or "valve", fingers, port, camera, calibration, force, common)
    elif model is None:
        raise UserError("--object names a part of a model. Add --model FILE, or use --task for the planar gripper.")
    elif conflicts := [f"--{name}" for name, value in gripper_options.items() if value is not None]:
        raise UserError(f"Remove {' and '.join(conflicts)}, which only the planar gripper has, or remove --model.")
    else:
        _initialize_model_rig(rig, model, object_, force, common)


def _initialize_model_rig(rig: Path, model: Path, object_name: str | None, force: bool, common: CommonOptions) -> None:
    if rig.suffix.lower() in (".png", ".xml", ".urdf") or rig.resolve() == model.resolve():
        raise UserError(f"{rig} is the rig file to write, which is YAML. Give it a name such as rig.yaml.")
    check_overwrite(rig, force)
    check_overwrite(picture := rig.with_suffix(".png"), force)
    from PIL import Image

    from ..components.files import write_atomically
    from ..components.rig.model_template import draft_rig

    draft, previous_rig = draft_rig(model, object_name, rig), _read_previous_rig(rig)
    with write_atomically(picture) as temporary_path:
        Image.fromarray(draft.picture).save(temporary_path)
    with write_atomically(rig) as temporary_path:
        temporary_path.write_text(draft.text, encoding="utf-8")
    request, notes = draft.request, [_describe_renaming(draft.name, previous_rig.name)] if previous_rig else []
    next_command = format_command(common, "train", draft.task, "--rig", str(rig))
    rows = [
        ("Joints", ", ".join(request.joint_names)),
        ("Object", f"{request.object_joint}, on a hinge" if request.object_joint else f"{request.object_body}, free"),
        *(("Repaired", repair) for repair in draft.repairs),
        *(("Note", note) for note in notes),
        ("Rig file", str(rig)),
        ("Image", str(picture)),
        ("First", "Check the joints' order, ranges and home pose. Without `driver:` or `hardware:`, it is simulated."),
        ("Next", next_command),
    ]
    result = {"rig": rig, "name": draft.name, "picture": picture, "joints": request.joint_names, "task": draft.task}
    common.print_result(
        result | {"repairs": draft.repairs, "notes": notes, "next": next_command}, lambda _: print_rows(rows)
    )


def _initialize_gripper(
    rig: Path,
    task: ObjectKindOption,
    fingers: int | None,
    port: Path | None,
    camera: str | None,
    calibration: Path | None,
    force: bool,
    common: CommonOptions,
) -> None:
    require_linux("`griplab rig init`")
    from ..components.rig.gripper_spec import GripperSpec
    from ..components.rig.hardware.servos.bus import format_servo_ids
    from ..components.rig.hardware.settings import redact_url
    from ..components.rig.hardware.setup.discover import find_servos
    from ..components.rig.hardware.setup.template import (
        build_initial_rig,
        count_fingers,
        find_camera,
        generate_rig_name,
        reshape_template,
    )
    from ..components.rig.hardware.vision.calibration import read_calibration
    from ..components.rig.spec import get_builtin_rig_path, load_rig
    from ..components.rig.writer import write_rig_file

    check_overwrite(rig, force)
    image_size = read_calibration(calibration).image_size if calibration else None
    paper_rig, scan = load_rig(get_builtin_rig_path(task)), find_servos(port)
    assert isinstance(paper_rig, GripperSpec)
    fingers = count_fingers(scan, fingers)
    template = reshape_template(paper_rig, fingers, len(scan.servos) // fingers)
    camera_scan = find_camera(camera, image_size, template.marker_ids)
    name, previous_rig = generate_rig_name(task), _read_previous_rig(rig)
    calibration = calibration.absolute() if calibration else _choose_calibration_path(rig, name, previous_rig)
    spec, notes = build_initial_rig(template, name, scan, camera_scan, calibration)
    origin = "the paper's" if template == paper_rig else "a guess"
    write_rig_file(
        spec, rig, f"The geometry is {origin}: measure yours, and run `griplab rig check` after each change."
    )
    rig_argument = shlex.quote(str(rig))
    if template != paper_rig:
        notes.append(
            f"The layout of the {fingers} fingers is a guess. "
            f"`griplab rig markers {rig_argument} --out markers-{name}.pdf` prints their markers."
        )
    if previous_rig:
        notes.append(_describe_renaming(name, previous_rig.name))
    next_command = "check" if (rig.parent / calibration).exists() else "calibrate"
    camera_scan = camera_scan._replace(camera=str(redact_url(camera_scan.camera)))
    markers = f"{len(camera_scan.marker_ids)} of {len(spec.marker_ids)} markers"
    lines = [
        f"Found {format_servo_ids(list(scan.servos))} on {scan.port} at {scan.baud} baud.",
        f"Camera {camera_scan.camera} gives {camera_scan.size[0]}x{camera_scan.size[1]} and sees {markers}.",
        *notes,
        f"Wrote {rig}. Next: `griplab rig {next_command} {rig_argument}`.",
    ]
    common.print_result(
        {"rig": rig, "name": name, **scan._asdict(), **camera_scan._asdict(), "notes": notes},
        lambda _: print_lines(*lines),
    )


def _describe_renaming(name: str, previous_name: str) -> str:
    return (
        f"The file now describes a new rig, {name}. If it is the same rig as before, restore "
        f"`name: {json.dumps(previous_name, ensure_ascii=False)}` to keep its datasets, fit and champion."
    )


def _read_previous_rig(path: Path) -> RigSpec | None:
    from ..components.rig.spec import read_rig_file

    try:
        return read_rig_file(path)
    except UserError:
        return None


def _choose_calibration_path(rig: Path, name: str, previous_rig: RigSpec | None) -> Path:
    """Return a path relative to `rig`: camera.yaml, unless that file exists and belongs to another rig file."""
    from ..components.rig.gripper_spec import GripperSpec

    path = rig.parent.absolute() / "camera.yaml"
    hardware = previous_rig.hardware if isinstance(previous_rig, GripperSpec) else None
    is_available = not path.exists() or (hardware and hardware.calibration == path)
    return Path(path.name if is_available and path != rig.absolute() else f"camera-{name}.yaml")
