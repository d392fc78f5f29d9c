"""The `rig` commands: setup, diagnostics, system identification and emulation. Only `fit` starts Prefect and MLflow."""

import hashlib
import logging
import signal
import threading
from collections.abc import Callable, Iterable
from contextlib import closing
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

from cyclopts import App, Parameter, validators

from ..components.durations import format_duration
from ..components.errors import UserError, suggest_choice
from ..components.rig.hardware.system import require_linux
from ..components.signals import get_stop_signals
from ..flows.parameters import FitRigParameters
from . import rig_camera, rig_init
from .flow_command import FlowArguments, define_flow_command
from .options import DEFAULT_OPTIONS, CommonOptions, Flag, get_console
from .output import LabeledRows, format_command, print_lines, print_rows, print_table
from .rig_options import (
    DEFAULT_RIG_FILE,
    Baud,
    Force,
    ObjectKindOption,
    RigFile,
    check_overwrite,
    inline_model,
    read_hardware_rig,
)

if TYPE_CHECKING:
    from ..components.rig.diagnostics import DiagnosticResult
    from ..components.rig.spec import RigSpec
    from ..flows.fit_rig import RigFitResult

ERROR_LABELS = {"joints_deg": "joints, degrees", "object_deg": "object, degrees", "object_mm": "object, mm"}
STATUS_LABELS = {True: "ok  ", False: "FAIL", None: "--  "}
CHECKSUM_PREFIX = "# Unless you edit this file, the emulator replaces it when it starts. "
"""Precedes the checksum in an emulator's rig file. Existing files are recognized by this exact text."""
logger = logging.getLogger(__name__)


def assign_servo_id(
    id_: int, /, *, port: Path | None = None, baud: Baud = 1000000, common: CommonOptions = DEFAULT_OPTIONS
) -> None:
    """Set the ID and baud rate of the only connected servo. All new servos have ID 1.

    Args:
        id_: The new servo ID.
        port: The servo's serial port. Default: scan all USB serial ports.
        baud: The new baud rate.
    """
    require_linux("`griplab rig assign`")
    from ..components.rig.hardware.setup.discover import assign_id

    scan = assign_id(port, id_, baud, logger.warning)
    common.print_result(
        scan._asdict(), lambda _: print_lines(f"The {scan.servos[id_]} now has id {id_} at {baud} baud.")
    )


def check_rig(
    rig: RigFile = DEFAULT_RIG_FILE,
    *,
    move: bool = True,
    picture: Path = Path("rig-check.png"),
    replace_limits: Flag = False,
    common: CommonOptions = DEFAULT_OPTIONS,
) -> int:
    """Run diagnostics on each component, move and time each joint, and suggest fixes. Exits with 2 on a failure.

    Args:
        move: Whether to enable torque and test the joints.
        picture: The output file for a gripper's camera image, with markers and outlines. It is overwritten.
        replace_limits: Back up and overwrite limits in the servos' EEPROM that are tighter than the rig file's.
    """
    from ..components.rig.model_spec import ModelRigSpec
    from ..components.rig.spec import read_rig_file

    spec, diagnostics = inline_model(read_rig_file(rig), rig), None
    if not spec.driver:
        require_linux("`griplab rig check` of a rig without `driver:`")
    results: Iterable[DiagnosticResult]
    if spec.driver:
        from ..components.rig.motion_tests import diagnose_driver

        results = diagnose_driver(spec, move)
    elif isinstance(spec, ModelRigSpec):
        from ..components.rig.hardware.setup.model_check import ModelRigDiagnostics

        results = ModelRigDiagnostics(spec, replace_limits).run(move)
    else:
        from ..components.rig.hardware.setup.check import RigDiagnostics

        diagnostics = RigDiagnostics(spec, picture, replace_limits)
        results = diagnostics.run(move)
    findings = []
    for finding in results:
        findings.append(finding._asdict())
        if not common.json:
            print_lines(f"{STATUS_LABELS[finding.passed]}  {finding.part}: {finding.text}")
    is_image_saved = bool(diagnostics and diagnostics.is_image_saved)
    failure_count = sum(finding["passed"] is False for finding in findings)
    result: dict[str, Any] = {
        "ok": not failure_count,
        "findings": findings,
        "picture": picture if is_image_saved else None,
    }
    untested = ", ".join(finding["part"] for finding in findings if finding["passed"] is None)
    summary = f"{failure_count} failed." if failure_count else f"Nothing failed. Not verified: {untested}."
    if is_image_saved:
        summary += f" The camera image is in {picture}."
    common.print_result(result, lambda _: print_lines(summary))
    return 2 if failure_count else 0


@define_flow_command(FitRigParameters)
def run_fit_rig(arguments: FlowArguments, common: CommonOptions) -> None:
    from ..flows.fit_rig import fit_rig

    common.print_result(fit_rig(**arguments), lambda result: _print_fit_result(result, common))


def _print_fit_result(result: RigFitResult, common: CommonOptions) -> None:
    before, after = result.before.to_metrics(), result.after.to_metrics()
    error_names = [name for name in ERROR_LABELS if name in after]
    errors = ([ERROR_LABELS[name], f"{before[name]:.2f}", f"{after[name]:.2f}"] for name in error_names)
    get_console().print()
    print_table(
        [f"Mean error on {result.held_out_steps} held-out steps", "Before", "After"], errors, ["Before", "After"]
    )
    get_console().print()
    changes = ([name, f"{old:.1f}", f"{new:.1f}"] for name, (old, new) in result.changes.items())
    print_table(["Largest changes", "Before", "After"], changes, ["Before", "After"])
    get_console().print()
    robot_time = format_duration(result.robot_time_s)
    rows = [
        ("Run", result.run),
        ("Robot time", f"{robot_time} for {result.real_steps:,} real steps on the {result.backend}"),
        ("Fit", result.after.summary),
        *([("Symmetry", _describe_symmetry(result.symmetry))] if result.symmetry else []),
        ("Poorly identified", ", ".join(result.unsettled) or "none"),
        ("Rig file", result.rig),
        *([("MJCF", result.model)] if result.model else []),
        ("Image", result.picture),
    ]
    print_rows([*rows, *_describe_next_step(result, common)])


def _describe_symmetry(symmetry: dict[str, int]) -> str:
    symmetries = ["left-right mirror symmetry"] if symmetry["mirror"] else []
    if (order := symmetry["object_turns"]) > 1:
        symmetries.append(f"{order}-fold rotational symmetry of the object")
    return ", ".join(symmetries) or "none detected"


def _describe_next_step(result: RigFitResult, common: CommonOptions) -> LabeledRows:
    """Return the `Next` row, a complete command, preceded by a `First` row if manual action is required."""
    if result.after.object_moved:
        data = ["--data", result.dataset] if result.dataset else []
        return [("Next", format_command(common, "train", result.task, "--rig", result.rig, *data))]
    if result.after.object_deg is None:
        action, rig = "Put the object back.", result.rig
    else:
        # The fitted friction is that of a jammed object, which is a poor prior for the next fit.
        measurement = "its pose is measured" if result.model else "its marker is fixed to it"
        action = f"Check that the object moves freely, that the fingers reach it and that {measurement}."
        rig = result.source_rig or ""
    if not result.source_rig:  # The new file describes a twin, and cannot move the rig.
        return [("Next", f"{action} Then fit the hardware's rig file, without --data.")]
    output_path = Path(result.rig)
    candidates = (output_path.with_stem(f"{output_path.stem}-{number}") for number in count(2))
    suffixes = output_path.suffix, ".png", ".xml"
    unused_path = next(path for path in candidates if not any(path.with_suffix(suffix).exists() for suffix in suffixes))
    return [("First", action), ("Next", format_command(common, "rig", "fit", rig, "--out", str(unused_path)))]


def release_servos(
    rig: RigFile = DEFAULT_RIG_FILE, *, port: Path | None = None, common: CommonOptions = DEFAULT_OPTIONS
) -> None:
    """Disable the torque of all servos at once, without parking. Support a robot that could fall.

    Args:
        port: Release all servos that respond on this serial port. No rig file is needed.
    """
    require_linux("`griplab rig release`")
    from ..components.rig.hardware.servos.bus import DeviceLock, format_servo_ids
    from ..components.rig.hardware.servos.layout import get_bus_settings, list_servos
    from ..components.rig.hardware.servos.release import release_rig

    if port:
        from ..components.rig.hardware.setup.discover import release_discovered_servos

        servo_ids = release_discovered_servos(port)
    else:
        spec = read_hardware_rig(rig)
        with closing(DeviceLock(get_bus_settings(spec).port)) as lock:
            release_rig(spec, lock)
        servo_ids = [servo.id for servo in list_servos(spec)]
    common.print_result(
        {"released": servo_ids}, lambda _: print_lines(f"Torque is off in {format_servo_ids(servo_ids)}.")
    )


def run_emulator(
    task: str,
    rig: Path,
    /,
    *,
    truth: Path | None = None,
    fast: Flag = False,
    fault: Annotated[tuple[str, ...], Parameter(negative="")] = (),
    seed: Annotated[int, Parameter(validator=validators.Number(gte=0))] = 0,
    force: Force = False,
    common: CommonOptions = DEFAULT_OPTIONS,
) -> None:
    """Emulate the servos and the camera until stopped. Other commands use it as hardware, labeled simulated.

    Args:
        task: valve, cube, turn, or the rig file of another gripper or robot.
        rig: The rig file to write once the emulator is ready.
        truth: A rig file with the ground-truth parameters to emulate, if they differ from the written file.
        fast: Run as fast as possible instead of in real time.
        fault: A fault to inject at startup, such as lost_replies=0.02 or hidden=[6]. Repeatable.
        seed: The random seed for the initial valve angle, the noise and the faults.
    """
    require_linux("The emulator")
    from ..components.config import parse_yaml
    from ..components.files import write_atomically
    from ..components.rig.spec import get_builtin_rig_path, read_rig_file
    from ..components.rig.writer import format_rig_file

    builtin_paths = {kind: get_builtin_rig_path(kind) for kind in (*get_args(ObjectKindOption), "turn", "push")}
    source = builtin_paths.get(task, Path(task))
    if not source.is_file():
        raise UserError(f"{task!r} is neither a task nor a rig file. {suggest_choice(task, builtin_paths)}")
    source_spec, true_spec = read_rig_file(source), read_rig_file(truth) if truth else None
    if _is_unedited(rig):
        rig.unlink()  # Before the slow imports: a script that polls for the file must not find a stale one.
    check_overwrite(rig, force)
    from ..components.rig.emulator.server import Emulator

    nominal_spec = inline_model(source_spec, source)
    if truth and true_spec:
        true_spec = inline_model(true_spec, truth)
    assignments = (assignment.partition("=") for assignment in fault)
    faults = {name: parse_yaml(value, f"--fault {name}") for name, _, value in assignments}
    stop_event = threading.Event()
    for signal_number in (signal.SIGINT, *get_stop_signals()):
        signal.signal(signal_number, lambda *_: stop_event.set())
    with Emulator(nominal_spec, truth=true_spec, fast=fast, seed=seed) as emulator:
        emulator.inject_faults(**faults)
        with write_atomically(rig) as temporary_path:
            spec = _reference_model(emulator.spec, source_spec, source).model_copy(update={"simulated": True})
            text = format_rig_file(spec, "Emulated hardware. It works while `griplab rig emulate` runs.")
            temporary_path.write_text(_append_checksum(text), encoding="utf-8")
        result = {"rig": rig, "port": emulator.bus.path, "url": emulator.url}
        view = f"Watch at {emulator.url}/camera" if emulator.renderer else f"The true state is at {emulator.url}/truth"
        common.print_result(result, lambda _: print_lines(f"Wrote {rig}. {view}. Ctrl-C stops the emulator."))
        while not stop_event.wait(0.5):
            pass


def _reference_model(spec: RigSpec, source_spec: RigSpec, source: Path) -> RigSpec:
    """Return `spec` with the model as the rig file `source` specifies it, but with an absolute `model` path."""
    from ..components.rig.model_loading import get_model_path
    from ..components.rig.model_spec import ModelRigSpec

    if not isinstance(source_spec, ModelRigSpec):
        return spec
    return spec.model_copy(update={"model": str(get_model_path(source_spec.model, source)), "mjcf": source_spec.mjcf})


def _append_checksum(text: str) -> str:
    return f"{text}{CHECKSUM_PREFIX}{hashlib.sha256(text.encode()).hexdigest()[:16]}\n"


def _is_unedited(path: Path) -> bool:
    """Return whether `path` is a rig file that the emulator wrote and whose checksum still matches."""
    from ..components.config import MAX_YAML_BYTES

    if not path.is_file() or path.stat().st_size > MAX_YAML_BYTES:
        return False
    text = path.read_text(encoding="utf-8", errors="replace")
    return text == _append_checksum(text.partition(CHECKSUM_PREFIX)[0])


COMMANDS: dict[str, Callable[..., object]] = {
    "assign": assign_servo_id,
    "markers": rig_camera.write_marker_sheets,
    "init": rig_init.initialize_rig,
    "calibrate": rig_camera.calibrate_camera,
    "check": check_rig,
    "fit": run_fit_rig,
    "release": release_servos,
    "detect": rig_camera.detect_markers,
    "intrinsics": rig_camera.show_intrinsics,
    "emulate": run_emulator,
}
"""In the order of `--help`, which is the order of use when setting up a rig."""
app = App(name="rig", help="Set up, check, identify, release or emulate a physical rig.")
for _index, (_name, _command) in enumerate(COMMANDS.items()):
    app.command(_command, name=_name, sort_key=_index)
