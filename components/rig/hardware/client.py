"""Client of the hardware driver process. If either process dies, the other disables torque.

Training holds the GIL for long periods, so only a separate process can meet the servo deadlines. An XL-320 has no
watchdog, so a separate process is also the only way to disable torque after SIGKILL.
"""

import logging
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from multiprocessing.connection import Connection
from operator import methodcaller
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...errors import UserError
from ...signals import StopLatch, check_stop
from ..model_spec import ModelRigSpec
from ..protocol import JointReading, Reading, RigFault, SpoiledStep, do_nothing, validate_goals
from ..queue import acquire_rig
from ..spec import RigSpec
from .parking import ParkingPath, compute_max_parking_s
from .servos.bus import DeviceLock
from .servos.layout import get_bus_settings
from .servos.release import release_rig

HEARTBEAT_TIMEOUT_S = 60
"""The driver sends a heartbeat every second, except during startup and while it waits for the camera."""
EXIT_TIMEOUT_S = 20
STOP_POLL_INTERVAL_S = 0.05
PARKING_NOTICE_DELAY_S = 0.3
SKIP_PARKING_SIGNAL = signal.SIGUSR1
RELEASE_UNCONFIRMED_MESSAGE = "Torque may still be on: the servos have not confirmed that it is off. Cut the power."

logger = logging.getLogger(__name__)


class DriverSetup(NamedTuple):
    """The first message to the driver."""

    spec: RigSpec
    parking_path: ParkingPath


class DriverResponse(NamedTuple):
    """The result or error of one request, with the driver's health metrics."""

    result: Any
    error: Exception | None
    health: dict[str, float]
    finished_s: float
    """Completion time on `time.monotonic`, which all processes share."""


class CoolingStatus(NamedTuple):
    """Notification that a cooling pause started or ended."""

    is_cooling: bool


def acquire_device(port: Path) -> AbstractContextManager[DeviceLock]:
    """Queue for `port` by device number, so that aliases share a queue. `DeviceLock` reports a missing port."""
    device = port.stat().st_rdev if port.exists() else port
    return acquire_rig(f"device {device}", f"on {port}", lambda: DeviceLock(port))


class _DriverProcess:
    """The driver process and its connection. It has no reference to the rig, so that the rig can be collected."""

    def __init__(self, spec: RigSpec, max_parking_s: float) -> None:
        self._spec, self._max_parking_s, self._exit_stack = spec, max_parking_s, ExitStack()
        self.release_error: str | None = None
        self.is_released = False
        self._lock = self._exit_stack.enter_context(acquire_device(get_bus_settings(spec).port))
        self._socket, child_socket = socket.socketpair()
        with child_socket:
            inherited_descriptors = child_socket.fileno(), self._lock.descriptor
            # A new session keeps Ctrl-C and signals to this process group from truncating a packet.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.driver", *map(str, inherited_descriptors)],
                pass_fds=inherited_descriptors,
                start_new_session=True,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
            )
        self.connection = Connection(self._socket.dup().detach())
        self._supervisor = threading.Thread(target=self._supervise, daemon=True)
        self._supervisor.start()

    def stop(self) -> None:
        """Disconnect, and wait for the process to park the robot and exit. Kill it after `EXIT_TIMEOUT_S`."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        try:
            if self._max_parking_s:
                self._wait_for_parking()
        finally:
            self._wait_for_exit()

    def _wait_for_parking(self) -> None:
        """Wait while the driver parks. A stop signal, an exception or a timeout makes it disable torque at once."""
        try:
            with closing(StopLatch()) as latch:  # A new latch ignores the request that closed the rig.
                self._supervisor.join(PARKING_NOTICE_DELAY_S)
                if self._supervisor.is_alive():
                    logger.warning("Parking the robot. Ctrl-C disables torque at once, and the robot may fall.")
                deadline_s = time.monotonic() + self._max_parking_s
                while self._supervisor.is_alive() and not latch.is_set and time.monotonic() < deadline_s:
                    self._supervisor.join(STOP_POLL_INTERVAL_S)
        finally:
            self.process.send_signal(SKIP_PARKING_SIGNAL)  # No effect after the process has exited.

    def _wait_for_exit(self) -> None:
        self._supervisor.join(EXIT_TIMEOUT_S)
        self.process.kill()
        self._supervisor.join(EXIT_TIMEOUT_S)
        if self._supervisor.is_alive():
            self._report_release_error(RELEASE_UNCONFIRMED_MESSAGE)
        self._socket.close()
        self.connection.close()

    def _supervise(self) -> None:
        """Disable torque from this process unless the driver exits with 0, which confirms that torque is off."""
        try:
            if self.process.wait() != 0:
                release_rig(self._spec, self._lock)
            self.is_released = True
        except (RigFault, UserError) as error:
            self._report_release_error(
                str(error) if isinstance(error, RigFault) else f"Torque may still be on. {error}"
            )
        finally:
            self._exit_stack.close()

    def _report_release_error(self, message: str) -> None:
        self.release_error = message
        logger.error("%s", message)


class HardwareRig:
    """The `Rig` implementation for physical hardware. Any error other than `SpoiledStep` closes it."""

    def __init__(self, spec: RigSpec) -> None:
        self.spec = spec
        self._health: dict[str, float] = {}
        self._learner_wait_s = 0.0
        self._is_cooling = False
        parking_path: ParkingPath = ()
        max_parking_s = 0.0
        if isinstance(spec, ModelRigSpec):
            from .statics import prepare_robot  # The driver process imports this module, and needs no MuJoCo.

            parking_path = prepare_robot(spec)
            max_parking_s = compute_max_parking_s(spec, parking_path)
        self._driver = _DriverProcess(spec, max_parking_s)
        self._finalizer = weakref.finalize(self, self._driver.stop)
        self._send_request(DriverSetup(spec, parking_path))

    @property
    def driver_pid(self) -> int:
        """The process id of the driver."""
        return self._driver.process.pid

    @property
    def release_error(self) -> str | None:
        """The reason why torque may still be on. None after `close` means that it is off. Never blocks."""
        if self._driver.is_released:
            return None
        return self._driver.release_error or (None if self._finalizer.alive else RELEASE_UNCONFIRMED_MESSAGE)

    @property
    def is_cooling(self) -> bool:
        """Whether a reset is waiting for a servo to cool. Never blocks."""
        return self._is_cooling and self._finalizer.alive

    def reset(self, seed: int | None = None) -> Reading | JointReading:
        """Enable torque, move to the home pose and measure. `seed` selects the start angle of a hinge on a servo."""
        return self.call_in_driver(methodcaller("reset", seed))

    def move(self, goals_deg: np.ndarray, meanwhile: Callable[[], None] = do_nothing) -> Reading | JointReading:
        """Move to `goals_deg` [joints] and measure. The callback `meanwhile` runs in this process during the move."""
        return self._send_request(methodcaller("move", validate_goals(self, goals_deg)), meanwhile)

    def call_in_driver(self, function: Callable[[Any], Any]) -> Any:
        """Return `function(controller)`, evaluated in the driver process. `function` must be picklable."""
        return self._send_request(function)

    def health(self) -> dict[str, float]:
        """Return the driver's latest counters and gauges, and the time that it waited for the learner."""
        return self._health | {"learner_wait_s": self._learner_wait_s}

    def close(self) -> None:
        """Park a robot that would fall, disable torque, stop the driver and release the port. Idempotent."""
        self._finalizer()

    def _send_request(self, message: object, on_sent: Callable[[], None] = do_nothing) -> Any:
        if not self._finalizer.alive:
            raise RigFault("The rig was closed by `close` or by an earlier error. Open it again.")
        try:
            check_stop()
            with suppress(OSError):  # `_receive_response` detects a dead driver.
                self._driver.connection.send(message)
            on_sent()
            callback_end_s = time.monotonic()
            response = self._receive_response()
            self._health = response.health
            self._learner_wait_s += 0 if on_sent is do_nothing else max(0, callback_end_s - response.finished_s)
            if response.error:
                raise response.error
        except SpoiledStep:
            raise
        except BaseException:
            self.close()  # Disable torque before the caller's cleanup, which may be slow.
            raise
        return response.result

    def _wait_for_message(self) -> bool:
        """Return False on timeout. A stop request raises here, so it also ends reset retries and cooling."""
        deadline_s = time.monotonic() + HEARTBEAT_TIMEOUT_S
        while not self._driver.connection.poll(STOP_POLL_INTERVAL_S):
            check_stop()
            if time.monotonic() > deadline_s:
                return False
        return True

    def _receive_response(self) -> DriverResponse:
        with suppress(EOFError, OSError):
            while self._wait_for_message():
                message = self._driver.connection.recv()
                if isinstance(message, DriverResponse):
                    return message
                if isinstance(message, CoolingStatus):
                    self._is_cooling = message.is_cooling
                elif message:
                    logger.warning("%s", message)
            self._driver.process.kill()
        raise RigFault(
            f"The servo driver process exited, or hung for over {HEARTBEAT_TIMEOUT_S:g} s. The collected data is saved."
        )
