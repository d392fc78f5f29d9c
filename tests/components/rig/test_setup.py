"""The `griplab rig` setup commands, tested on the emulator."""

import json
import re
import shlex
import subprocess
import sys
from itertools import product

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import GRIPLAB_COMMAND

from griplab.components.config import parse_yaml
from griplab.components.rig.emulator.camera import make_intrinsics
from griplab.components.rig.gripper_spec import GripperSpec, Joint
from griplab.components.rig.hardware.servos.speed import describe_speed_problem, get_torque_advice
from griplab.components.rig.hardware.servos.tables import XL320
from griplab.components.rig.hardware.settings import MarkerSettings
from griplab.components.rig.hardware.setup.calibrate import find_board
from griplab.components.rig.hardware.setup.joint_tests import describe_calibration
from griplab.components.rig.hardware.setup.printout import PIXELS_PER_MM, render_marker_tile, render_pages
from griplab.components.rig.hardware.setup.template import reshape_template
from griplab.components.rig.hardware.vision.detector import MarkerDetector
from griplab.components.rig.spec import get_builtin_rig_path, load_rig, read_rig_file
from griplab.components.rig.twin import Twin
from griplab.components.rig.writer import format_rig_file

VALVE = load_rig(get_builtin_rig_path("valve"))


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def get_check_failures(cli, emulated_rig, *options):
    """Run `rig check` and return the failure messages by part."""
    result = cli("rig", "check", emulated_rig.write_rig_file(), "--json", *options)
    report = json.loads(result.out)
    assert result.status == (0 if report["ok"] else 2)
    return {finding["part"]: finding["text"] for finding in report["findings"] if finding["passed"] is False}


def test_check_passes_after_init_and_calibrate(make_emulated_rig, cli, tmp_path):
    emulated_rig = make_emulated_rig(frame_width=960)
    device_options = (
        "--port",
        emulated_rig.spec.required_hardware.port,
        "--camera",
        emulated_rig.spec.required_hardware.camera,
    )
    assert cli("rig", "init", *device_options, "--json").json["servos"] == dict.fromkeys("1234", "XL-320")
    assert "--force" in cli("rig", "init", *device_options).err
    assert "rig calibrate" in cli("rig", "check").out

    emulated_rig.inject_faults(show_board=True)
    intrinsics = cli("rig", "calibrate", "--views", 12, "--json").json
    truth = make_intrinsics(960)
    assert [intrinsics[key] for key in ("fx", "fy", "cx", "cy")] == pytest.approx(
        [truth.fx, truth.fy, truth.cx, truth.cy], abs=4
    )
    assert "--force" in cli("rig", "calibrate").err

    emulated_rig.inject_faults(show_board=False)
    result = cli("rig", "check")
    assert result.status == 0, result.out
    assert re.search(r"ok +joint of servo 4: Turned \+\d+\.\d degrees, and marker 5 \+", result.out)
    assert cv2.imread("rig-check.png").shape == (720, 960, 3)
    assert emulated_rig.torque_enabled_ids == []

    spec = load_rig(tmp_path / "rig.yaml")
    (tmp_path / "camera.yaml").unlink()
    assert GripperSpec.model_validate(spec.model_dump(mode="json")) == spec
    assert spec.required_hardware.calibration.fx == intrinsics["fx"]


def test_calibrate_estimates_intrinsics_from_photos(emulated_rig, cli, tmp_path):
    (tmp_path / "photos").mkdir()
    for index in range(14):
        if index == 4:
            assert "calibration requires 8" in cli("rig", "calibrate", "photos").err
        cv2.imwrite(f"photos/{index}.JPG", emulated_rig.emulator.renderer.render_calibration_board())
    cli("rig", "calibrate", "--photos", "photos", "--out", "lens.xml")
    intrinsics = cli("rig", "intrinsics", "lens.xml", "--json").json
    assert intrinsics["fx"] == pytest.approx(make_intrinsics(640).fx, rel=0.01)
    assert intrinsics["image_size"] == [640, 480]
    for index in range(1, 14):
        (tmp_path / f"photos/{index}.JPG").write_bytes((tmp_path / "photos/0.JPG").read_bytes())
    assert cli("rig", "calibrate", "photos").status == 2


def test_init_adapts_to_other_servos(make_emulated_rig, other_gripper, cli, tmp_path):
    emulated_rig = make_emulated_rig(other_gripper)
    for servo in emulated_rig.servos:
        servo[servo.table.baud] = 1
    cli(
        "rig",
        "init",
        "--port",
        emulated_rig.spec.required_hardware.port,
        "--camera",
        emulated_rig.spec.required_hardware.camera,
    )
    spec = read_rig_file(tmp_path / "rig.yaml")
    assert (spec.required_hardware.baud, [joint.id for joint in spec.joints]) == (57600, [7, 12, 21, 30])
    assert [joint.to_angle_deg(2048) for joint in spec.joints] == pytest.approx([90, 0, 90, 0], abs=0.1)
    assert spec.motion.torque_fraction == 0.145


def replace_servo_model(rig, model):
    values = rig.model_dump()
    for joint in (joint for finger in values["fingers"] for joint in finger["joints"]):
        joint.update(servo=model, offset_deg=joint["offset_deg"] - 30 * joint["sign"])
    return GripperSpec.model_validate(values)


def test_init_torque_lets_xl430_pass_speed_check(make_emulated_rig, cli, tmp_path):
    emulated_rig = make_emulated_rig(replace_servo_model(VALVE, "XL430"))
    result = cli(
        "rig",
        "init",
        "--port",
        emulated_rig.spec.required_hardware.port,
        "--camera",
        emulated_rig.spec.required_hardware.camera,
    )
    assert "a blocked joint applies 0.33 Nm" in result.out
    emulated_rig.update_spec(motion=read_rig_file(tmp_path / "rig.yaml").motion.model_dump())
    emulated_rig.inject_faults(lost_replies=0.005)  # Retries, as on a loaded host, must not change the result.
    assert re.search(
        r"ok +speed: The joints reached 6\d to [67]\d deg/s", cli("rig", "check", emulated_rig.write_rig_file()).out
    )
    failures = get_check_failures(cli, emulated_rig.update_spec(motion__torque_fraction=0.1))
    assert re.search(r"too slow: 2\d deg/s \(minimum 40 .* needs a motion.torque_fraction of 0.24", failures["speed"])


def test_init_supports_three_fingers(make_emulated_rig, cli, tmp_path):
    emulated_rig = make_emulated_rig(reshape_template(VALVE, 3, 2))
    init_command = (
        "rig",
        "init",
        "--port",
        emulated_rig.spec.required_hardware.port,
        "--camera",
        emulated_rig.spec.required_hardware.camera,
    )
    assert "do not make 4 fingers" in cli(*init_command, "--fingers", 4).err
    assert "sees 10 of 10 markers" in cli(*init_command).out
    assert read_rig_file(tmp_path / "rig.yaml").fingers == emulated_rig.spec.fingers
    assert get_check_failures(cli, emulated_rig) == {}
    emulated_rig.inject_faults(silent=[6])
    assert "with --fingers" in cli(*init_command, "--force").err


@pytest.mark.parametrize("kind", ["valve", "cube"])
def test_reshape_template_yields_valid_rigs_and_preserves_default(kind):
    paper = load_rig(get_builtin_rig_path(kind))
    assert reshape_template(paper, 2, 2) == paper
    for fingers, joints in product((2, 3, 4), (1, 2, 3, 4)):
        spec = reshape_template(paper, fingers, joints)
        assert sorted(spec.marker_ids) == list(range(fingers * (joints + 1) + 1))
        origin_fingers = spec.fingers if kind == "valve" else spec.fingers[:2]
        assert np.mean([finger.base_mm for finger in origin_fingers], axis=0) == pytest.approx([0, 0], abs=0.1)


@pytest.mark.parametrize("finger_count", [3, 4])
def test_cube_goals_are_reachable_with_more_fingers(finger_count):
    spec = reshape_template(load_rig(get_builtin_rig_path("cube")), finger_count, 2)
    twin, other_joints_deg = Twin(spec), [joint.home_deg for joint in spec.joints[4:]]
    moves_by_goal = {(-46, 80): [[145, -20, 127, 42]], (53, 90): [[88, -23, 33, 51], [36, -49, 28, 60]]}
    for goal_mm, moves_deg in moves_by_goal.items():
        assert twin.reset(0).markers[-1, :2] == pytest.approx([0, 85], abs=3)
        readings = [twin.move(np.array([*move_deg, *other_joints_deg])) for move_deg in moves_deg]
        assert np.linalg.norm(readings[-1].markers[-1, :2] - goal_mm) < 10


def test_init_generates_unique_name_and_valid_next_command(emulated_rig, cli, tmp_path):
    (tmp_path / "camera.yaml").write_text("Another rig's calibration.")
    path = tmp_path / "emulated_rig two.yaml"
    init_command = (
        "rig",
        "init",
        path.name,
        "--port",
        emulated_rig.spec.required_hardware.port,
        "--camera",
        emulated_rig.spec.required_hardware.camera,
    )
    next_arguments = shlex.split(re.search(r"Next: `griplab (.*)`", cli(*init_command).out)[1])
    first_name = read_rig_file(path).name
    assert re.fullmatch("valve-[0-9a-f]{6}", first_name)
    emulated_rig.inject_faults(show_board=True)
    assert cli(*next_arguments, "--views", 10).status == 0
    assert load_rig(path).required_hardware.calibration.image_size == (640, 480)
    assert f'restore `name: "{first_name}"`' in cli(*init_command, "--force").out
    assert read_rig_file(path).name != first_name


@given(st.sampled_from(VALVE.joints), st.sampled_from([1, -1]), st.floats(-360, 360, allow_subnormal=False))
def test_calibration_advice_preserves_servo_ticks(joint, sign, offset_deg):
    advice = describe_calibration(joint, sign, offset_deg)
    changes = parse_yaml("\n".join(re.findall(r"\w+: (?:\[.*?\]|[-\d.e]+)", advice)), "advice")
    corrected = Joint.model_validate(joint.model_dump() | changes)
    assert (corrected.sign, corrected.offset_deg) == (sign, round(offset_deg, 1))
    assert sorted(map(corrected.to_ticks, corrected.range_deg)) == [300, 700]
    assert corrected.to_ticks(corrected.home_deg) == joint.to_ticks(joint.home_deg)


def test_torque_advice_stays_within_the_cap():
    spec = replace_servo_model(load_rig(get_builtin_rig_path("cube")), "XL430")
    assert get_torque_advice(spec) == "motion.torque_fraction may be raised to 0.278 at most."
    assert "within the torque cap of 0.39 Nm. Lower motion.speed_deg_s" in describe_speed_problem("XL430", spec)
    capped = spec.model_copy(update={"motion": spec.motion.model_copy(update={"torque_fraction": 0.278})})
    assert get_torque_advice(capped).startswith("Do not raise")


def test_check_fails_a_joint_outside_its_range(make_emulated_rig, cli):
    """The true joint is at -63 degrees, and a displaced marker hides the wrong offset_deg from the marker positions."""
    values = VALVE.model_dump()
    joint = values["fingers"][1]["joints"][1]
    marker_mm = complex(32.5, 15.5) * np.exp(1j * np.radians(10.8))
    joint.update(range_deg=(-70, 62), home_deg=-63.15)
    joint["marker"].update(along_mm=marker_mm.real, across_mm=marker_mm.imag)
    emulated_rig = make_emulated_rig(truth=GripperSpec.model_validate(values))
    assert re.search(r"servo 4 is outside .* reads -63\.", get_check_failures(cli, emulated_rig, "--no-move")["range"])
    failures = get_check_failures(cli, emulated_rig.update_spec(fingers__1__joints__1__offset_deg=160.8), "--no-move")
    assert re.search(r"reads -52\..* orientation of marker 5 gives -6[23]\.", failures["range"])


def test_init_stores_stable_port_name(emulated_rig, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("griplab.components.rig.hardware.setup.discover.DEVICES", tmp_path)
    link, device = tmp_path / "serial/by-id/usb-U2D2", emulated_rig.spec.required_hardware.port.resolve()
    link.parent.mkdir(parents=True)
    link.symlink_to(device)
    cli("rig", "init", "--port", device, "--camera", emulated_rig.spec.required_hardware.camera)
    assert read_rig_file(tmp_path / "rig.yaml").required_hardware.port == link


def test_check_lists_unverified_parameters(make_emulated_rig, cli):
    values = VALVE.model_dump()
    values["object"]["arm_length_mm"] -= 10
    for finger in values["fingers"]:
        finger["joints"][1]["link_mm"] += 10
    emulated_rig = make_emulated_rig(truth=GripperSpec.model_validate(values))
    assert (
        emulated_rig.spec.object.arm_length_mm,
        emulated_rig.emulator.gripper.simulator.spec.object.arm_length_mm,
    ) == (40, 30)
    result = cli("rig", "check", emulated_rig.write_rig_file())
    assert result.status == 0
    assert "Not verified: outlines" in result.out and "the last link_mm" in result.out and "rig fit" in result.out


def test_assign_sets_id_and_baud_of_single_servo(emulated_rig, cli):
    assign_command = "rig", "assign", 9, "--port", emulated_rig.spec.required_hardware.port, "--baud", 115200
    assert "Connect only the one" in cli(*assign_command).err
    emulated_rig.inject_faults(silent=[2, 3, 4])
    assert cli(*assign_command).status == 0
    assert (emulated_rig.servos[0].id, emulated_rig.servos[0].baud) == (9, 115200)


def test_check_reports_swapped_ids_wrong_sign_and_latency(emulated_rig, cli):
    emulated_rig.inject_faults(queued_frames=7)
    first, second = (finger.joints[1] for finger in emulated_rig.spec.fingers)
    emulated_rig.update_spec(fingers__0__joints__1__id=second.id, fingers__1__joints__1__id=first.id)
    emulated_rig.update_spec(fingers__1__joints__0__sign=-1, fingers__1__joints__0__offset_deg=250)
    failures = get_check_failures(cli, emulated_rig)
    assert "Swap ids 4 and 2" in failures["joint of servo 4"]
    assert re.search(r"Set sign: 1 and offset_deg: -(59\.[5-9]|60\.[0-5])", failures["joint of servo 3"])
    assert re.search(r"latency is too high: \d frames .* only \d are dropped .*stale_frames: [7-9]", failures["delay"])
    assert "joint of servo 1" not in failures


def test_check_reports_blocked_joint_and_wrong_offset(emulated_rig, cli):
    emulated_rig.inject_faults(blocked=[2])
    failures = get_check_failures(cli, emulated_rig.update_spec(fingers__1__joints__0__offset_deg=-68))
    assert set(failures) == {"joint of servo 2", "joint of servo 3"}
    assert re.match(
        r"Rotation is too small: .* \d\.\d of 10 degrees \(minimum 5\)\. Free", failures["joint of servo 2"]
    )
    assert re.search(r"offset_deg: -(59\.[5-9]|60\.[0-5])", failures["joint of servo 3"])


def test_check_reports_violated_mirror_symmetry(make_emulated_rig, cli):
    off_center = VALVE.model_copy(update={"twin": VALVE.twin.model_copy(update={"object_shift_mm": (3.5, 0)})})
    emulated_rig = make_emulated_rig(off_center)
    failures = get_check_failures(cli, emulated_rig)
    assert list(failures) == ["mirror"]
    assert re.search(r"valve is 3\.\d mm off the midline \(limit \d", failures["mirror"])


def test_geometry_failure_names_residual_limit_and_fix(emulated_rig, cli):
    failures = get_check_failures(cli, emulated_rig.update_spec(object__centre_mm=[0, 82]))
    assert re.fullmatch(
        r"Position mismatch: marker 6 .* is [67]\.\d mm from .* \(limit 5 mm, .*\)\. Measure object.centre_mm again\.",
        failures["geometry"],
    )


def test_check_moves_nothing_after_a_failure(emulated_rig, cli):
    emulated_rig.inject_faults(silent=[3], hidden=[6])
    failures = get_check_failures(cli, emulated_rig.shorten_timeouts())
    assert "No valid reply from servo 3" in failures["servos"] and "a scan finds servos 1, 2, 4" in failures["servos"]
    assert "marker 6 (valve)" in failures["markers"]
    assert emulated_rig.emulator.get_ground_truth()["servo_deg"] == pytest.approx(
        [joint.home_deg for joint in VALVE.joints], abs=0.2
    )
    assert emulated_rig.servos[0][XL320.max_position] == 1023


def test_check_estimates_a_marker_height(emulated_rig, cli):
    failures = get_check_failures(cli, emulated_rig.update_spec(hardware__markers__heights_mm={6: -20}), "--no-move")
    assert re.search(r"marker 6 \(valve\) is ([5-9]|1[01]) mm above", failures["markers"])


def test_release_turns_torque_off_without_heavy_imports(emulated_rig, cli):
    script = "import sys; from griplab.cli.main import run_command; run_command(sys.argv[1:]); print(*sys.modules)"
    emulated_rig.servos[2][XL320.torque_enable] = 1
    result = subprocess.run(
        [sys.executable, "-c", script, "rig", "release", emulated_rig.write_rig_file()], capture_output=True, text=True
    )
    assert "Torque is off in servos 1, 2, 3, 4." in result.stdout
    assert emulated_rig.torque_enabled_ids == []
    assert not {"numpy", "cv2", "torch", "prefect", "mlflow"} & set(result.stdout.split())

    emulated_rig.servos[2][XL320.torque_enable] = 1
    assert cli("rig", "release", "--port", emulated_rig.spec.required_hardware.port, "--json").json == {
        "released": [1, 2, 3, 4]
    }
    assert emulated_rig.torque_enabled_ids == []
    emulated_rig.inject_faults(silent=[2])
    result = cli("rig", "release", emulated_rig.shorten_timeouts().write_rig_file())
    assert result.status == 1 and "Torque may still be on in servo 2" in result.err


def test_printed_sheets_are_true_to_scale(cli, tmp_path):
    sheet, board = (np.array(page.convert("L")) for page in render_pages(VALVE))
    detections = MarkerDetector("DICT_4X4_50").detect(
        cv2.resize(sheet, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)
    )
    assert [detection.id for detection in detections] == list(range(7))
    assert [4 * detection.side_px / PIXELS_PER_MM for detection in detections] == pytest.approx([18] * 7, abs=0.05)
    corners_px = find_board(cv2.resize(board, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)).points_px
    assert 4 * np.ptp(corners_px, axis=0) / PIXELS_PER_MM == pytest.approx([5 * 24, 7 * 24], abs=0.1)

    assert cli("rig", "markers").status == 0
    boxes = re.findall(rb"/MediaBox \[ 0 0 ([\d.]+) ([\d.]+)", (tmp_path / "markers.pdf").read_bytes())
    np.testing.assert_allclose(
        np.array(boxes, dtype=float) / 72 * 25.4, [np.array(sheet.shape[::-1]) / PIXELS_PER_MM] * 2
    )


@pytest.mark.parametrize("background", [30, 150])
def test_marker_tile_has_tick_and_label_and_is_detected(background):
    tile = np.array(render_marker_tile(MarkerSettings(), 6, "finger 2 joint 2").convert("L"))
    rim = 2 * PIXELS_PER_MM
    assert tile[len(tile) // 2, -rim // 2] == 0 and tile[-rim:].min() == 0 and tile[:rim].min() == 255
    for pixels_per_mm in (1.75, 3.5):
        scale = pixels_per_mm / PIXELS_PER_MM
        image = cv2.resize(
            np.pad(tile, 400, constant_values=background), None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA
        )
        [detection] = MarkerDetector("DICT_4X4_50").detect(cv2.GaussianBlur(image, (0, 0), 0.7))
        assert detection.id == 6
        assert (detection.center_px + 0.5) / pixels_per_mm == pytest.approx([33, 33], abs=0.05)


def test_rig_file_round_trips_with_paths_relative_to_file(emulated_rig, tmp_path):
    emulated_rig.update_spec(
        name='a "rig": #1\nport: x', hardware__port="dev/ü: #", hardware__camera="2", hardware__calibration="c.yml"
    )
    (tmp_path / "moved").mkdir()
    (tmp_path / "moved" / "rig.yaml").write_text(format_rig_file(emulated_rig.spec, "Two\nlines"), encoding="utf-8")
    spec = read_rig_file(tmp_path / "moved" / "rig.yaml")
    assert (spec.name, spec.fingers) == (emulated_rig.spec.name, emulated_rig.spec.fingers)
    hardware = spec.required_hardware
    assert (hardware.port, hardware.camera, hardware.calibration) == (
        tmp_path / "moved/dev/ü: #",
        2,
        tmp_path / "moved/c.yml",
    )


def test_emulate_writes_valid_rig_file_and_preserves_edited_file(cli, tmp_path):
    command = ["rig", "emulate", "cube", "rig.yaml", "--fast", "--fault", "hidden=[3]", "--json"]
    for _ in range(2):  # The second start finds the file from the first.
        with subprocess.Popen([*GRIPLAB_COMMAND, *command], stdout=subprocess.PIPE) as emulator:
            try:
                assert json.loads(emulator.stdout.readline())["rig"] == "rig.yaml"
                assert "cannot see marker 3" in cli("rig", "check", "--no-move").out
            finally:
                emulator.terminate()
        assert emulator.returncode == 0
    assert "Plug in the adapter" in cli("rig", "release").err
    (tmp_path / "rig.yaml").write_text((tmp_path / "rig.yaml").read_text().replace("frames: false", "frames: true"))
    assert "--force" in cli(*command).err
    assert read_rig_file(tmp_path / "rig.yaml").required_hardware.record_frames
    assert read_rig_file(tmp_path / "rig.yaml").simulated
