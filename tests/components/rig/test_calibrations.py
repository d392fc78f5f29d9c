"""Parsing of camera calibration files in third-party formats."""

import json

import cv2
import numpy as np
import pytest

MATRIX, DISTORTION = np.array([[500.0, 0, 320], [0, 510, 240], [0, 0, 1]]), np.array([[-0.1, 0.01, 0, 0, 0]])
K_JSON = json.dumps(MATRIX.tolist())
ROS = """image_width: 640
image_height: 480
camera_matrix: {rows: 3, cols: 3, data: [500, 0, 320, 0, 510, 240, 0, 0, 1]}
distortion_model: plumb_bob
distortion_coefficients: {rows: 1, cols: 5, data: [-0.1, 1e-2, 0, 0, 0]}
"""
OST = """# oST version 5.0 parameters

[image]

width
640

height
480

[narrow_stereo]

camera matrix
500.000000 0.000000 320.000000
0.000000 510.000000 240.000000
0.000000 0.000000 1.000000

distortion
-0.100000 0.010000 0.000000 0.000000 0.000000

rectification
1.000000 0.000000 0.000000
0.000000 1.000000 0.000000
0.000000 0.000000 1.000000
"""
KALIBR = """cam0:
  camera_model: pinhole
  intrinsics: [500, 510, 320, 240]
  distortion_model: radtan
  distortion_coeffs: [-0.1, 0.01, 0, 0]
  resolution: [640, 480]
"""
OTHER_CAMERA = {"matrix.txt": "900 0 640\n0 900 480\n0 0 1", "distortion.txt": "0 0 0 0 0"}


def assert_expected_intrinsics(cli, path):
    intrinsics = cli("rig", "intrinsics", path, "--json").json
    assert [intrinsics[key] for key in ("fx", "fy", "cx", "cy")] == [500, 510, 320, 240]
    assert intrinsics["distortion"] in ([-0.1, 0.01, 0, 0], [-0.1, 0.01, 0, 0, 0])
    assert intrinsics["image_size"] in (None, [640, 480])
    return intrinsics


def test_external_calibrations_match_expected_values(external_data, cli):
    calibrations = json.loads((external_data / "calibration" / "expected.json").read_text())["calibrations"]
    for name, expected in calibrations.items():
        intrinsics = cli("rig", "intrinsics", external_data / "calibration" / name, "--json").json
        assert intrinsics == {key: expected[key] for key in ("fx", "fy", "cx", "cy", "distortion", "image_size")}


@pytest.mark.parametrize(
    "files",
    [
        {"camera.yaml": "\ufeff" + ROS.replace("\n", "\r\n")},
        {"matrix.txt": "500 0 320\n0 510 240\n0 0 1", "distortion.txt": "-0.1\n0.01\n0\n0\n0\n"},
        {"matrix.txt": "\ufeff500,0,320\r\n0,510,240\r\n0,0,1\r\n\r\n", "distortion.txt": "-0.1, 0.01, 0, 0, 0"},
        {"camera_matrix.txt": "[[500. 0. 320.]\n [0. 510. 240.]\n [0. 0. 1.]]", "dist.txt": "[[-0.1 0.01 0 0 0]]"},
        {"ost.txt": OST, **OTHER_CAMERA},
        {"webcam2.txt": "500 0 320\n0 510 240\n0 0 1\n-0.1 1e-2 0 0 0", **OTHER_CAMERA},
        {"intrinsics.txt": f"RMS: 0.3\nCamera matrix (K):\n {MATRIX}\nDistortion coefficients:\n {DISTORTION}"},
        {"calibration.txt": f"K=np.array({K_JSON})\nD=np.array({DISTORTION.tolist()})"},
        {"camchain.yaml": KALIBR},
        {"echo.yaml": f"height: 480\nwidth: 640\nd: [-0.1, 0.01, 0, 0, 0]\nk: {K_JSON}\n---\n"},
        {"c.json": f'{{"model": "C920", "fisheye": false, "camera": {{"K": {K_JSON}, "D": [-0.1, 0.01, 0, 0, 0]}}}}'},
    ],
    ids=lambda files: next(iter(files)),
)
def test_text_formats_are_parsed(files, cli, tmp_path):
    for name, text in files.items():
        (tmp_path / name).write_text(text, newline="")
    assert_expected_intrinsics(cli, tmp_path / next(iter(files)))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", ROS.replace("plumb_bob", "equidistant"), "fisheye"),
        ("a.json", f'{{"model": "fisheye", "K": {K_JSON}, "D": [0, 0, 0, 0]}}', "fisheye"),
        ("a.json", f'{{"is_fisheye": true, "K": {K_JSON}, "D": [0, 0, 0, 0, 0]}}', "fisheye"),
        ("a.json", f'{{"DIM": [640, 480], "K": {K_JSON}, "D": [0.1, 0, 0, 0]}}', "add a fifth of 0"),
        ("a.yaml", KALIBR.replace("pinhole", "omni"), "special lens"),
        ("a.yaml", KALIBR + KALIBR.replace("cam0", "cam1"), "several cameras"),
        ("ost.txt", OST + OST, "stereo"),
        ("a.csv", "500,0,320\n0,510,240\n0,0,1\n(0.1),0.01,0,0,0", "'(0.1)'"),
        ("a.pkl", "", "pickle"),
        ("a.npz", "PK", "not a zip file"),
        ("a.yaml", ROS.replace("[500, 0", "[500, 9"), "camera matrix is not"),
        ("a.yaml", ROS.replace("[500", "[.nan"), "fx"),
        ("a.yaml", ROS.replace("0, 0, 1]", "0, 1]"), "camera matrix is not"),
        ("a.yaml", ROS.replace("1e-2, 0, 0, 0", "0"), "not 2"),
        ("a.yaml", "name: a rig", "no camera_matrix"),
        ("a.yaml", "#" * 200_000, "is over"),
        ("a.xml", "<opencv_storage><camera_matrix>", "Cannot read"),
        ("matrix.txt", "500 0 320\n0 510 240\n0 0 1", "one distortion file"),
    ],
    ids=lambda value: value[:12],
)
def test_invalid_calibration_is_rejected(name, text, message, cli, tmp_path):
    (tmp_path / name).write_text(text)
    result = cli("rig", "intrinsics", tmp_path / name)
    assert result.status == 2 and message in result.err


def test_decimal_commas_and_pickles_are_rejected(cli, tmp_path):
    (tmp_path / "matrix.txt").write_text("500 0 320\n0 510 240\n0 0 1")
    (tmp_path / "distortion.txt").write_text("-0,1 0,01 0,0 0,0")  # Eight values, if split at the commas.
    assert cli("rig", "intrinsics", tmp_path).status == 2
    (tmp_path / "distortion.txt").unlink()
    np.save(tmp_path / "distortion.npy", np.array([0, 0, 0, 0, 0], dtype=object))
    assert "allow_pickle" in cli("rig", "intrinsics", tmp_path).err


@pytest.mark.parametrize(
    "arrays",
    [
        {"ret": 0.3, "mtx": MATRIX, "dist": DISTORTION, "rvecs": np.array([[1], [2, 3]], dtype=object)},
        {"camera_matrix": MATRIX, "dist_coeffs": DISTORTION.T, "image_size": (640, 480), "corners": np.ones(50_000)},
        {"arr_0": MATRIX, "arr_1": DISTORTION},
    ],
    ids=["tutorial", "named", "unnamed"],
)
def test_npz_archives_are_parsed(arrays, cli, tmp_path):
    for save in (np.savez, np.savez_compressed):
        save(tmp_path / "calibration.npz", **arrays)
        assert_expected_intrinsics(cli, tmp_path / "calibration.npz")
    np.savez(tmp_path / "calibration.npz", **arrays, model="fisheye")
    assert "fisheye" in cli("rig", "intrinsics", tmp_path / "calibration.npz").err


@pytest.mark.parametrize("name", ["a.json", "a.yml", "a.xml"])
def test_opencv_files_and_json_output_are_parsed(name, cli, tmp_path):
    storage = cv2.FileStorage(str(tmp_path / name), cv2.FILE_STORAGE_WRITE)
    for key, value in {"width": 9, "height": 6, "cameraMatrix": MATRIX, "distCoeffs": DISTORTION}.items():
        storage.write(key, value)
    storage.release()
    (tmp_path / "again.json").write_text(json.dumps(assert_expected_intrinsics(cli, tmp_path / name), indent="\t"))
    assert_expected_intrinsics(cli, tmp_path / "again.json")


def test_matrix_file_pairs_only_with_matching_distortion_file(cli, tmp_path):
    for name, text in OTHER_CAMERA.items():
        (tmp_path / name).write_text(text)
    for name in ("webcam2.txt", "webcam2_matrix.txt"):
        np.savetxt(tmp_path / name, MATRIX)
        result = cli("rig", "intrinsics", tmp_path / name)
        assert result.status == 2 and "distortion" in result.err
    np.savetxt(tmp_path / "webcam2_dist.txt", DISTORTION)
    assert_expected_intrinsics(cli, tmp_path / "webcam2_matrix.txt")
    assert cli("rig", "intrinsics", tmp_path / "matrix.txt", "--json").json["fx"] == 900
