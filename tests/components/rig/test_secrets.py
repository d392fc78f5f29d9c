"""Redaction of camera credentials from stored rig files."""

import pytest
from support import build_problem

from griplab.components.config import to_yaml
from griplab.components.rig.hardware.settings import redact_url
from griplab.components.rig.spec import get_builtin_rig_path, load_rig
from griplab.components.rig.writer import format_rig_file
from griplab.components.tasks.catalog import make_origin


@pytest.mark.parametrize(
    ("camera", "expected"),
    [
        *((f"rtsp://lab:hun{character}ter2@camera:554/live", "rtsp://camera:554/live") for character in "#/?@[:= "),
        ("http://camera/video.cgi?user=lab&pwd=hun#ter2", "http://camera/video.cgi"),
        ("http://camera/video.cgi?user=lab&pwd=hun@ter2", "http://hidden"),
        ("rtsp://camera/user=lab_password=hun/ter2_channel=1.sdp", "rtsp://camera"),
        ("rtsp://[::1]:554/channel=1", "rtsp://[::1]:554/channel=1"),
    ],
)
def test_redact_url_removes_password_with_special_characters(camera, expected):
    assert redact_url(camera) == expected


def test_camera_password_is_written_only_to_rig_file(tmp_path):
    camera = "rtsp://lab:hunter2@127.0.0.1:554/live?pwd=hunter2"
    calibration = "{fx: 900, fy: 900, cx: 640, cy: 480, distortion: [0, 0, 0, 0, 0]}"
    hardware = f"hardware: {{port: tty, camera: '{camera}', calibration: {calibration}}}"
    (tmp_path / "rig.yaml").write_text(get_builtin_rig_path("valve").read_text() + hardware)
    rig = load_rig(tmp_path / "rig.yaml")
    problem = build_problem("valve", rig=rig)
    assert problem.rig.hardware.camera == camera and camera in format_rig_file(rig, "")
    for serialized in (to_yaml(rig), problem.spec.model_dump_json(), make_origin(problem, "", "").model_dump_json()):
        assert "rtsp://127.0.0.1:554/live" in serialized and "hunter2" not in serialized
