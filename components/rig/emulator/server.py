"""The emulator: a serial port for the servos, and a loopback HTTP server for the camera, faults and ground truth."""

import json
import tempfile
import threading
import time
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, Self

import numpy as np

from ...errors import UserError
from ..gripper_spec import GripperSpec
from ..hardware.settings import Baud, ClockName, HardwareSettings, MarkerSettings
from ..hardware.wiring import BusSettings, list_wiring_errors
from ..model_spec import ModelRigSpec
from ..spec import RigSpec
from .bus import EmulatedSerialBus
from .camera import FRAME_PERIOD_S, CameraRenderer, MjpegStream, make_intrinsics
from .faults import Faults
from .gripper import EmulatedGripper
from .model_robot import EmulatedModelRobot, add_default_servos
from .robot import EmulatedRobot

OBJECT_HEIGHT_MM = 8
BAUD: Baud = 1000000
MAX_REQUEST_BYTES = 10_000
BRIEF_FAULT_DEFAULTS = {"hidden": (), "extra_markers": (), "frozen": False}


class Emulator:
    """A context manager that emulates the hardware of a rig. Inside it, `spec` works like a hardware rig's.

    Args:
        rig: The nominal rig, on which `spec` is based.
        truth: The rig to simulate and render, if it differs from the nominal one.
        fast: Advance the physics with the bus traffic instead of in real time.
        seed: The seed of the initial object angle, the image noise and the random faults.
        frame_width: The camera frame width in pixels. A rig with `model:` has no camera.
    """

    def __init__(
        self,
        rig: RigSpec,
        *,
        truth: RigSpec | None = None,
        fast: bool = False,
        seed: int = 0,
        frame_width: int = 1280,
    ) -> None:
        self.fast, truth, rng = fast, truth or rig, np.random.default_rng(seed)
        clock: ClockName = "bus" if fast else "wall"
        self.gripper: EmulatedRobot[Any]
        self.renderer: CameraRenderer | None = None
        hardware: HardwareSettings | BusSettings
        if isinstance(rig, ModelRigSpec) and isinstance(truth, ModelRigSpec):
            hardware = (rig.hardware or BusSettings(port=Path())).model_copy(update={"baud": BAUD, "clock": clock})
            rig, truth = _connect_servos(rig, hardware), _connect_servos(truth, BusSettings(port=Path()))
            self.gripper = EmulatedModelRobot(truth, BAUD, rng)
        elif isinstance(rig, GripperSpec) and isinstance(truth, GripperSpec):
            intrinsics, default_heights_mm = make_intrinsics(frame_width), {rig.object.marker: OBJECT_HEIGHT_MM}
            markers = rig.hardware.markers if rig.hardware else MarkerSettings(heights_mm=default_heights_mm)
            hardware = HardwareSettings(
                port=Path(), baud=BAUD, camera=0, calibration=intrinsics, clock=clock, markers=markers
            )
            self.gripper = EmulatedGripper(truth, BAUD, rng)
            true_markers = truth.hardware.markers if truth.hardware else markers
            self.renderer = CameraRenderer(truth, true_markers, intrinsics, rng)
        else:
            raise UserError("The emulated rig and its --truth must both have `model:`, or both have `fingers:`.")
        self._lock, self._stop_event = threading.Lock(), threading.Event()
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="griplab-emulator-")
        self.bus = EmulatedSerialBus(
            self.gripper, self._lock, Path(self._temporary_directory.name) / "servos", fast, seed
        )
        self._http_server = _EmulatorHttpServer(self)
        self.url = f"http://127.0.0.1:{self._http_server.server_port}"
        addresses = {"port": self.bus.path, **({"camera": f"{self.url}/camera"} if self.renderer else {})}
        connected_hardware = hardware.model_copy(update=addresses)
        self.spec = rig.as_twin().model_copy(update={"hardware": connected_hardware, "twin_of": None})
        self._threads = [
            threading.Thread(target=self.bus.serve, args=(self._stop_event,), daemon=True),
            threading.Thread(target=self._http_server.serve_forever, args=(0.05,), daemon=True),
        ]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.inject_faults(stream_lost=True)
        self._stop_event.set()
        self._http_server.shutdown()
        for thread in self._threads:
            thread.join()
        self._http_server.server_close()
        self._temporary_directory.cleanup()

    def inject_faults(self, /, **changes: object) -> None:
        """Set the `Faults` fields in `changes`. Raise UserError for an unknown fault or an invalid value."""
        with self._lock:
            self.gripper.inject_faults(changes)

    def get_ground_truth(self) -> dict[str, Any]:
        """Return the true state of the joints and the object, and the servo IDs with `torque_on`."""
        with self._lock:
            return self.gripper.get_ground_truth() | {"torque_on": self.gripper.torque_enabled_ids}

    def get_camera_state(self) -> tuple[np.ndarray, Faults]:
        """Return the marker poses [markers, 3] and the faults for the next frame, and count down `brief_frames`."""
        assert isinstance(self.gripper, EmulatedGripper)
        # In fast mode, wait for a move to end: its frames would queue in the socket and be stale when read.
        deadline_s = time.monotonic() + FRAME_PERIOD_S
        while self.fast and self.bus.idle_event.wait() and self.gripper.is_moving and time.monotonic() < deadline_s:
            time.sleep(0.002)
        with self._lock:
            faults = self.gripper.faults
            if faults.brief_frames:
                cleared_faults = BRIEF_FAULT_DEFAULTS if faults.brief_frames == 1 else {}
                self.gripper.faults = faults.with_changes({"brief_frames": faults.brief_frames - 1, **cleared_faults})
            return self.gripper.simulator.get_markers(), faults


def _connect_servos(rig: ModelRigSpec, hardware: BusSettings) -> ModelRigSpec:
    """Return `rig` with `hardware` and any missing servos. Raise UserError if servos cannot control it."""
    connected = add_default_servos(rig).model_copy(update={"hardware": hardware})
    if errors := list_wiring_errors(connected):
        raise UserError(f"Cannot emulate the servos of the rig {rig.name!r}: {'; '.join(errors)}.")
    return connected


class _EmulatorHttpServer(ThreadingHTTPServer):
    def __init__(self, emulator: Emulator) -> None:
        super().__init__(("127.0.0.1", 0), _EmulatorRequestHandler)
        self.emulator = emulator


class _EmulatorRequestHandler(BaseHTTPRequestHandler):
    server: _EmulatorHttpServer
    timeout = 10
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        emulator = self.server.emulator
        if self.path == "/truth":
            self._send_json(HTTPStatus.OK, emulator.get_ground_truth())
        elif self.path == "/camera" and emulator.renderer:
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            with suppress(OSError):  # The client disconnected.
                for jpeg in MjpegStream(emulator.renderer, emulator.get_camera_state, emulator.fast):
                    header = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
                    self.wfile.write(header.encode() + jpeg + b"\r\n")
        else:
            paths = f"{'GET /camera, ' if emulator.renderer else ''}GET /truth or PUT /faults"
            self._send_json(HTTPStatus.NOT_FOUND, {"error": f"Unknown path. Use {paths}."})

    def do_PUT(self) -> None:
        """Update the faults. The method is PUT because browsers send a cross-origin PUT only after a CORS preflight."""
        try:
            content_length = int(self.headers.get("Content-Length", 0))
            changes = json.loads(self.rfile.read(content_length)) if 0 < content_length <= MAX_REQUEST_BYTES else None
            if self.path != "/faults" or not isinstance(changes, dict):
                raise UserError(f"PUT /faults takes a JSON object of at most {MAX_REQUEST_BYTES:,} bytes.")
            self.server.emulator.inject_faults(**changes)
        except ValueError as error:
            self._send_json(HTTPStatus.BAD_REQUEST, {"error": str(error)})
        else:
            self._send_json(HTTPStatus.OK, self.server.emulator.gripper.faults.model_dump())

    def log_message(self, *_: Any) -> None:
        pass

    def _send_json(self, status: HTTPStatus, body: dict[str, Any]) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode() + b"\n")
