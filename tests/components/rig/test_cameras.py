"""USB and RTSP capture, which the emulator's stream does not cover."""

import re
import socket
import time
from contextlib import closing

import cv2
import numpy as np
import pytest
from support.rtsp_server import serve_h264

from griplab.components.rig.hardware.setup.template import find_camera
from griplab.components.rig.hardware.vision.camera import Camera

SESSION_DESCRIPTION = "v=0\r\nm=video 0 RTP/AVP 26\r\na=control:track1\r\n"


class FakeVideoCapture:
    """A fake `cv2.VideoCapture`. As on UVC cameras, the focus can be set only while autofocus is off."""

    def __init__(self):
        self.settings = {cv2.CAP_PROP_AUTOFOCUS: 1, cv2.CAP_PROP_FOCUS: 0}
        self.frame_count = 0

    def set(self, key, value):
        if is_allowed := not (key == cv2.CAP_PROP_FOCUS and self.settings[cv2.CAP_PROP_AUTOFOCUS]):
            self.settings[key] = value
        return is_allowed

    def get(self, key):
        return self.settings[key]

    def grab(self):
        time.sleep(0.001)
        self.frame_count += 1
        if self.settings[cv2.CAP_PROP_AUTOFOCUS]:
            self.settings[cv2.CAP_PROP_FOCUS] = min(self.frame_count, 35)
        return True

    def retrieve(self):
        """Pass an empty buffer to the decoder on every third frame, as OpenCV's V4L2 backend can."""
        jpeg = cv2.imencode(".jpg", np.full((48, 64, 3), self.frame_count % 200, np.uint8))[1]
        return True, cv2.imdecode(jpeg if self.frame_count % 3 else jpeg[:0], cv2.IMREAD_COLOR)

    def release(self):
        pass


@pytest.fixture
def webcams(monkeypatch):
    """Record each opened capture. Each starts with default settings, as after a reconnect."""
    captures = []
    monkeypatch.setattr(cv2, "VideoCapture", lambda *_: captures.append(FakeVideoCapture()) or captures[-1])
    return captures


def test_empty_frame_is_skipped(webcams):
    with closing(Camera(0, (64, 48))) as camera:
        assert len(camera.read_frames(6)) == 6
    assert camera.counts["camera_unreadable_frames"] >= 2 and len(webcams) == 1
    assert webcams[0].settings[cv2.CAP_PROP_AUTOFOCUS] == 1  # Unchanged when no focus is set.


def test_find_camera_applies_autofocus_result(webcams):
    assert find_camera("0", None, []).focus == 35
    assert [webcams[1].settings[key] for key in (cv2.CAP_PROP_AUTOFOCUS, cv2.CAP_PROP_FOCUS)] == [0, 35]
    assert len(webcams) == 3  # The third opening restores the settings.


def test_init_restores_the_focus_settings_of_every_camera(monkeypatch, tmp_path):
    cameras = {str(tmp_path / name): FakeVideoCapture() for name in ("video0", "video1")}
    cameras[str(tmp_path / "video1")].settings = {cv2.CAP_PROP_AUTOFOCUS: 0, cv2.CAP_PROP_FOCUS: 80}
    for name in cameras:
        (tmp_path / name).touch()
    expected = [dict(camera.settings) for camera in cameras.values()]
    monkeypatch.setattr("griplab.components.rig.hardware.setup.template.DEVICES", tmp_path)
    monkeypatch.setattr(cv2, "VideoCapture", lambda name, *_: cameras[name])
    assert find_camera(None, None, []).focus == 35
    assert [{key: camera.settings[key] for key in expected[0]} for camera in cameras.values()] == expected


def test_h264_without_parameter_sets_in_its_sdp_gives_frames():
    with serve_h264(first_frame_index=3) as url, closing(Camera(url, (64, 48))) as camera:
        assert camera.read_frame(timeout_s=30).shape == (48, 64, 3)


def test_rtsp_uses_tcp_transport():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        camera = Camera(f"rtsp://127.0.0.1:{server.getsockname()[1]}/live", (64, 48))
        with server.accept()[0] as client:
            while not (request := client.recv(4096).decode()).startswith("SETUP"):
                sequence_header, body = (
                    re.search(r"CSeq: \d+", request)[0],
                    SESSION_DESCRIPTION if "DESCRIBE" in request else "",
                )
                client.sendall(
                    f"RTSP/1.0 200 OK\r\n{sequence_header}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
                )
            camera._is_running = False  # Prevent a reconnect to the port after this test releases it.
        camera.close()
    assert "Transport: RTP/AVP/TCP" in request
