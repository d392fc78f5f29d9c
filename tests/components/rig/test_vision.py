"""Marker detection and pose estimation."""

import json

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from griplab.components.angles import wrap_deg
from griplab.components.rig.emulator.camera import encode_jpeg
from griplab.components.rig.emulator.faults import Faults
from griplab.components.rig.emulator.server import Emulator
from griplab.components.rig.hardware.settings import Intrinsics
from griplab.components.rig.hardware.vision.tracker import PoseEstimator, compute_expected_positions_mm, estimate_poses
from griplab.components.rig.simulator import PlanarSimulator
from griplab.components.rig.spec import get_builtin_rig_path, load_rig

VALVE = load_rig(get_builtin_rig_path("valve"))


def make_float_strategy(low, high):
    return st.floats(low, high, allow_subnormal=False)  # Training enables flush-to-zero for the process.


@pytest.fixture(scope="module")
def emulator():
    with Emulator(VALVE, fast=True) as instance:
        return instance


def render_frame(emulator, poses, **faults):
    image = emulator.renderer.add_noise(emulator.renderer.render(poses, Faults(**faults)))
    return cv2.imdecode(np.frombuffer(encode_jpeg(image), np.uint8), cv2.IMREAD_COLOR)


def compute_marker_poses(joints_deg, valve_deg):
    simulator = PlanarSimulator(VALVE)
    simulator.set_state(np.array(joints_deg), np.array([0, 0, valve_deg]))
    return simulator.get_markers()


@settings(max_examples=20)
@given(
    st.tuples(
        make_float_strategy(28, 70),
        make_float_strategy(-55, 20),
        make_float_strategy(110, 145),
        make_float_strategy(-20, 62),
    ),
    make_float_strategy(-180, 180),
    st.tuples(make_float_strategy(-10.6, 10.6), make_float_strategy(-10.6, 10.6), make_float_strategy(-20, 20)),
)
def test_poses_are_accurate_up_to_15_degrees_of_camera_tilt(emulator, joints_deg, valve_deg, tilt_deg):
    truth = compute_marker_poses(joints_deg, valve_deg)
    errors = PoseEstimator(emulator.spec).measure(render_frame(emulator, truth, camera_tilt_deg=tilt_deg)).poses - truth
    assert np.linalg.norm(errors[:, :2], axis=1).max() < 0.3
    assert np.abs(wrap_deg(errors[:, 2])).max() < 0.3
    expected = compute_expected_positions_mm(VALVE, joints_deg)
    np.testing.assert_allclose(np.column_stack([expected.real, expected.imag]), truth[:, :2], atol=1e-6)


def test_fronto_parallel_markers_have_exact_poses(emulator):
    # For the marker at (360, 240), SOLVEPNP_IPPE_SQUARE is known to give a NaN rotation. 1 mm is 5/3 pixels.
    intrinsics = Intrinsics(fx=760, fy=760, cx=320, cy=240, distortion=(0,) * 5)
    centers_mm = np.array([[31.5, 0], [-31.5, 0], [80, 30], [90, 60], [-80, 30], [-90, 60], [0, 75]])
    centers_px = [360, 240] + (centers_mm - [31.5, 0]) * [5 / 3, -5 / 3]
    corners_px = centers_px[:, None] + [[-15, -15], [15, -15], [15, 15], [-15, 15]]
    flat_markers = emulator.spec.required_hardware.markers.model_copy(update={"heights_mm": {}})
    spec = VALVE.model_copy(
        update={"hardware": emulator.spec.required_hardware.model_copy(update={"markers": flat_markers})}
    )
    measurement = estimate_poses(corners_px, spec, intrinsics)
    np.testing.assert_allclose(measurement.poses, np.column_stack([centers_mm, np.zeros(7)]), atol=1e-6)
    np.testing.assert_allclose(measurement.sizes_mm, 18)
    assert measurement.camera_height_mm == pytest.approx(760 * 3 / 5)


def test_detect_outputs_poses_and_annotated_image(emulator, emulated_rig, cli, tmp_path):
    truth = compute_marker_poses([40, 20, 140, -20], 33)
    cv2.imwrite(str(tmp_path / "frame.png"), render_frame(emulator, truth, extra_markers=(17,)))
    rig = emulated_rig.update_spec(
        hardware__calibration=emulator.spec.required_hardware.calibration.model_dump()
    ).write_rig_file()
    output = cli("rig", "detect", tmp_path / "frame.png", "--rig", rig, "--out", tmp_path / "out.jpg", "--json").json
    assert output["ids"] == [0, 1, 2, 3, 4, 5, 6, 17]
    assert output["poses"]["6"] == pytest.approx([0, 75, 33], abs=0.3)
    assert cv2.imread(str(tmp_path / "out.jpg")).shape == (960, 1280, 3)


def test_detections_in_external_photos_match_expected(external_data, cli):
    photos = json.loads((external_data / "aruco" / "expected.json").read_text())["photos"]
    for name, expected in photos.items():
        command = "rig", "detect", external_data / "aruco" / name, "--json"
        output = cli(*command, "--dictionary", expected["dictionary"]).json
        assert (output["ids"], output["image_size"]) == (expected["ids"], expected["image_size"])
        actual = [[marker_id, *xy] for marker_id, xy in sorted(zip(output["ids"], output["centres_px"], strict=True))]
        np.testing.assert_allclose(actual, [[marker["id"], *marker["xy"]] for marker in expected["centres_px"]], atol=2)
        assert cli(*command).json["ids"] == expected["ids_with_DICT_4X4_50"]


def test_detect_rejects_invalid_image(cli, tmp_path):
    (tmp_path / "notes.png").write_text("not an image")
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    for name, message in [("notes.png", "not an image"), ("huge.png", "Scale it down"), ("none.png", "No such file")]:
        result = cli("rig", "detect", tmp_path / name)
        assert result.status == 2 and message in result.err
