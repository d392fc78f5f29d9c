"""The driver process behind `HardwareRig`. It disables torque however the client process ends."""

import os
import select
import signal
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from ...errors import UserError
from ..model_spec import ModelRigSpec
from ..protocol import RigFault, SpoiledStep
from .client import SKIP_PARKING_SIGNAL, CoolingStatus, DriverResponse, DriverSetup
from .controller import ServoController
from .servos.bus import DeviceLock
from .servos.layout import get_bus_settings
from .streaming import StreamingRobot

HEARTBEAT_INTERVAL_S = 1.0
IDLE_POLL_INTERVAL_S = 0.25


class DriverShutdown(BaseException):
    """The client disconnected or died, or the driver received a termination signal."""


class DriverServer:
    """The request loop on the driver's end of `connection`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._parent_pid = os.getppid()
        self._is_signaled = self._is_shutting_down = self._is_parking_skipped = False
        self._last_sent_s = time.monotonic()
        self._busy_s = self._waiting_s = 0.0
        for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(signal_number, self._handle_signal)
        signal.signal(SKIP_PARKING_SIGNAL, self._skip_parking)

    def receive(self, on_idle: Callable[[float], None]) -> Any:
        """Return the next request, calling `on_idle(idle_s)` while waiting. Raise `DriverShutdown` to exit."""
        idle_start_s = time.monotonic()
        while not self._connection.poll(IDLE_POLL_INTERVAL_S):
            self._check_shutdown()
            on_idle(time.monotonic() - idle_start_s)
        try:
            return self._connection.recv()
        except EOFError, OSError:
            raise DriverShutdown from None

    def serve(self, controller: ServoController[Any, Any]) -> None:
        """Open `controller`, then execute requests on it until `DriverShutdown` is raised."""
        request: Callable[[Any], Any] = ServoController.open
        while True:
            started_s, result, error = time.monotonic(), None, None
            try:
                result = request(controller)
            except (SpoiledStep, RigFault, UserError) as request_error:
                error = request_error
            finished_s = time.monotonic()
            self._busy_s += finished_s - started_s
            wait_metrics = {"wait_s": self._waiting_s, "wait_share": self._waiting_s / (self._waiting_s + self._busy_s)}
            self.send(DriverResponse(result, error, controller.get_health() | wait_metrics, finished_s))
            request = self.receive(controller.monitor_while_idle)
            self._waiting_s += time.monotonic() - finished_s

    def check_interrupt(self) -> None:
        """Raise `DriverShutdown` if due, and send a heartbeat. Call only between packets, where stopping is safe."""
        if self._is_shutting_down:
            if self._is_parking_skipped:
                raise SpoiledStep("Parking was cancelled.")
            return
        self._check_shutdown()
        if time.monotonic() - self._last_sent_s > HEARTBEAT_INTERVAL_S:
            self.send("")

    def shut_down(self, controller: ServoController[Any, Any], may_park: bool) -> bool:
        """Shut `controller` down, and return whether torque is off. Only `SKIP_PARKING_SIGNAL` interrupts it."""
        self._is_shutting_down = True
        self._is_parking_skipped |= not may_park
        return controller.shut_down()

    def send(self, message: DriverResponse | CoolingStatus | str) -> None:
        """Send a response, a status or a warning to the client. An empty string is a heartbeat."""
        self._last_sent_s = time.monotonic()
        try:
            self._connection.send(message)
        except OSError:
            raise DriverShutdown from None

    def _check_shutdown(self) -> None:
        # A child that the client forked keeps the socket open after the client dies, so check the parent pid too.
        if self._is_signaled or os.getppid() != self._parent_pid or _is_disconnected(self._connection):
            raise DriverShutdown

    def _handle_signal(self, *_: object) -> None:
        self._is_signaled = True

    def _skip_parking(self, *_: object) -> None:
        self._is_signaled = self._is_parking_skipped = True


def _is_disconnected(connection: Connection) -> bool:
    poller = select.poll()
    poller.register(connection, select.POLLHUP)
    return bool(poller.poll(0))


def _create_controller(setup: DriverSetup, lock: DeviceLock, server: DriverServer) -> ServoController[Any, Any]:
    if isinstance(setup.spec, ModelRigSpec):
        return StreamingRobot(setup.spec, lock, server.check_interrupt, server.send, setup.parking_path)
    import cv2  # Slow to import, and only a planar gripper has a camera.

    from .gripper import Gripper

    cv2.setNumThreads(1)  # Leave the other cores to the learner.
    return Gripper(setup.spec, lock, server.check_interrupt, server.send)


def main(socket_descriptor: int, lock_descriptor: int) -> int:
    """Serve requests on the inherited descriptors. Return exit code 0 only if torque is confirmed off."""
    server = DriverServer(Connection(socket_descriptor))
    try:
        setup: DriverSetup = server.receive(lambda idle_s: None)
    except DriverShutdown:
        return 0
    lock = DeviceLock(get_bus_settings(setup.spec).port, lock_descriptor)
    try:
        controller = _create_controller(setup, lock, server)
    except UserError as error:
        server.send(DriverResponse(None, error, {}, time.monotonic()))
        return 0
    is_deliberate = False
    try:
        server.serve(controller)
    except DriverShutdown:
        is_deliberate = True
    finally:
        is_released = server.shut_down(controller, may_park=is_deliberate)
    if is_released:
        lock.close()  # Otherwise the client keeps the lock while it retries the release.
    return 0 if is_released else 1


if __name__ == "__main__":
    os._exit(main(*map(int, sys.argv[1:])))  # Skip cleanup: a blocked camera read must not hold the lock.
