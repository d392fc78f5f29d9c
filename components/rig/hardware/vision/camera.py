"""Camera capture without stale frames. A background thread drains the frames that a camera buffers."""

import os
import re
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import cv2
import numpy as np

from ...protocol import SpoiledStep, do_nothing
from ..settings import redact_url
from ..system import require_linux

OPEN_TIMEOUT_S = 5
MAX_FRAME_PERIOD_S = 0.2
AUTOFOCUS_FRAME_COUNT = 90

# Open a stream without probing its frame rate and without a web proxy. Failures are reported by `Camera`.
# Keep the default probesize: H.264 without parameter sets in its SDP must be probed up to its first keyframe.
# These options replace OpenCV's, so repeat its choice of TCP for RTSP: over UDP, packet loss corrupts frames.
CAPTURE_OPTIONS = "fpsprobesize;0|http_proxy;none|rtsp_flags;prefer_tcp"
os.environ.setdefault("OPENCV_FFMPEG_CAPTURE_OPTIONS", CAPTURE_OPTIONS)
os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)


def _count_context_switches() -> int:
    """Return this thread's voluntary context switches. Unlike elapsed time, they tell blocking from CPU contention."""
    import resource  # Unix only, and this module is imported on all platforms.

    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


class FocusSearch(NamedTuple):
    """The result of `find_focus`."""

    focus: int | None
    """The value at which autofocus converged. None if the camera has no adjustable focus."""
    original_settings: dict[int, float]
    """The capture properties to restore, in order."""


def find_focus(device: int | str, size: tuple[int, int]) -> FocusSearch:
    """Run autofocus on `device` at `size` (width, height), then restore the camera's settings."""
    capture = _open_device(device, size)
    original_settings = {key: capture.get(key) for key in (cv2.CAP_PROP_FOCUS, cv2.CAP_PROP_AUTOFOCUS)}
    try:
        if not capture.set(cv2.CAP_PROP_AUTOFOCUS, 1):
            return FocusSearch(None, original_settings)
        for _ in range(AUTOFOCUS_FRAME_COUNT):
            capture.grab()
        capture.set(cv2.CAP_PROP_AUTOFOCUS, 0)
        focus = capture.get(cv2.CAP_PROP_FOCUS)
        return FocusSearch(round(focus) if focus >= 0 else None, original_settings)
    finally:
        _restore_and_release(capture, original_settings)


def restore_settings(device: int | str, size: tuple[int, int], settings: dict[int, float]) -> None:
    """Open `device` and apply `settings`, which maps OpenCV property ids to values."""
    _restore_and_release(_open_device(device, size), settings)


def _restore_and_release(capture: cv2.VideoCapture, settings: dict[int, float]) -> None:
    for key, value in settings.items():
        if value >= 0:  # OpenCV reads an unsupported property as -1.
            capture.set(key, value)
    capture.release()


@dataclass
class _FrameRequest:
    drop_count: int
    count: int
    frames: list[np.ndarray] = field(default_factory=list)
    is_frozen: bool = False
    is_buffer_drained: bool = False
    done: threading.Event = field(default_factory=threading.Event)


class Camera:
    """A camera or stream that reconnects automatically.

    Args:
        source: Camera index, device file or stream URL.
        size: Width and height to request from a device.
        focus: Fixed focus in device units, or None to leave it unchanged.
        check_interrupt: Called while waiting for frames; raises to abort the wait.
    """

    def __init__(
        self,
        source: int | str,
        size: tuple[int, int],
        focus: int | None = None,
        check_interrupt: Callable[[], None] = do_nothing,
    ) -> None:
        require_linux("A live camera")
        self.source, self._size, self._focus, self._check_interrupt = source, size, focus, check_interrupt
        self._is_stream = "://" in str(source)
        self.counts = Counter({"camera_reconnects": 0, "camera_frozen_frames": 0, "camera_unreadable_frames": 0})
        self._request: _FrameRequest | None = None
        self._is_running, self._has_received_frame = True, False
        self._thread = threading.Thread(target=self._run_reader, daemon=True)
        self._thread.start()

    def read_frame(self, after: int = 1, timeout_s: float = OPEN_TIMEOUT_S) -> np.ndarray:
        """Drop `after` frames, and return the first later one that differs from its predecessor."""
        return self.read_frames(2, after - 1, timeout_s)[-1]

    def read_frames(self, count: int, after: int = 0, timeout_s: float = OPEN_TIMEOUT_S) -> list[np.ndarray]:
        """Drop `after` frames, and return the next `count` distinct BGR frames [height, width, 3].

        Raises:
            SpoiledStep: They did not arrive within `timeout_s` plus `MAX_FRAME_PERIOD_S` per frame.
        """
        request = self._request = _FrameRequest(after, count)
        total_timeout_s = timeout_s + (after + count) * MAX_FRAME_PERIOD_S
        deadline_s = time.monotonic() + total_timeout_s
        try:
            while not request.done.wait(0.05):
                self._check_interrupt()
                if time.monotonic() > deadline_s:
                    raise SpoiledStep(self._describe_timeout(request, total_timeout_s))
        finally:
            self._request = None
        return request.frames

    def close(self) -> None:
        """Stop the reader thread, which releases the device."""
        self._is_running = False
        self._thread.join(2 * OPEN_TIMEOUT_S)

    def _describe_timeout(self, request: _FrameRequest, timeout_s: float) -> str:
        problem = "sends no frames, or more than this computer can read"
        if request.is_frozen:
            problem = "is frozen: its frames are identical"
        advice = "Check its cable and hardware.camera."
        if re.match(r"\w+://[^/]*:[^@]*[#/?][^@]*@", str(self.source)):
            advice += " In a password, write # as %23, / as %2F and ? as %3F."
        progress = f"{len(request.frames)} of {request.count} new frames within {timeout_s:.1f} s"
        return f"The camera {redact_url(self.source)} {problem} ({progress}). {advice}"

    def _run_reader(self) -> None:
        while self._is_running:
            self._has_received_frame = False
            with suppress(cv2.error):  # The thread must survive, or no further frame would arrive.
                capture = self._open_capture()
                try:
                    self._read_until_disconnected(capture)
                finally:
                    capture.release()
            if self._is_running:
                self.counts["camera_reconnects"] += self._has_received_frame
                time.sleep(0.1)

    def _read_until_disconnected(self, capture: cv2.VideoCapture) -> None:
        while self._is_running:
            request_before_grab, switch_count = self._request, _count_context_switches()
            if not capture.grab():
                return
            self._has_received_frame, has_blocked = True, _count_context_switches() > switch_count
            # A device buffers at most four frames, but a socket can buffer seconds of video on a loaded host.
            # A grab that blocks shows that the buffer is drained.
            if request_before_grab and (has_blocked or not self._is_stream):
                request_before_grab.is_buffer_drained = True
            if (request := self._request) and (
                request.is_buffer_drained or (request is not request_before_grab and request.drop_count > 0)
            ):
                self._process_frame(capture, request)

    def _process_frame(self, capture: cv2.VideoCapture, request: _FrameRequest) -> None:
        request.drop_count -= 1
        if request.drop_count >= 0 or request.done.is_set():
            return
        try:
            is_readable, frame = capture.retrieve()
        except cv2.error:  # A USB camera occasionally sends an empty Motion JPEG frame.
            is_readable = False
        if not is_readable:
            self.counts["camera_unreadable_frames"] += 1
            return
        # Every sensor has noise, so two identical frames mean that the stream is frozen.
        request.is_frozen = bool(request.frames and np.array_equal(request.frames[-1], frame))
        self.counts["camera_frozen_frames"] += request.is_frozen
        if not request.is_frozen:
            request.frames.append(frame)
        if len(request.frames) == request.count:
            request.done.set()

    def _open_capture(self) -> cv2.VideoCapture:
        if self._is_stream:
            timeout_ms = OPEN_TIMEOUT_S * 1000
            # Each additional decoding thread would add one frame of latency.
            options = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, timeout_ms, cv2.CAP_PROP_READ_TIMEOUT_MSEC, timeout_ms]
            return cv2.VideoCapture(str(self.source), cv2.CAP_FFMPEG, [*options, cv2.CAP_PROP_N_THREADS, 1])
        capture = _open_device(self.source, self._size)
        # Focusing changes the focal length, and a reconnect resets the focus.
        if self._focus is not None:
            capture.set(cv2.CAP_PROP_AUTOFOCUS, 0)
            capture.set(cv2.CAP_PROP_FOCUS, self._focus)
        return capture


def _open_device(device: int | str, size: tuple[int, int]) -> cv2.VideoCapture:
    capture = cv2.VideoCapture(device, cv2.CAP_V4L2 if isinstance(device, str) else cv2.CAP_ANY)
    capture.set(cv2.CAP_PROP_FOURCC, cv2.VideoWriter.fourcc(*"MJPG"))  # Raw frames are too slow over USB 2.
    capture.set(cv2.CAP_PROP_FRAME_WIDTH, size[0])
    capture.set(cv2.CAP_PROP_FRAME_HEIGHT, size[1])
    return capture
