"""Dynamixel Protocol 2.0 transport: the serial port, its lock, and validated reads and writes with retries.

The SDK builds and parses the packets. Its read helpers are not used, because they return zeros after a timeout, the CRC
as data for an empty reply, and a late reply as the response to the next request.

A status packet does not identify its request, but a servo replies in order. So after any unanswered request, the servo
must answer a barrier before its next reply is trusted. A barrier is a read whose size no other request has. Two sizes
alternate, so that a late reply to the previous barrier cannot satisfy the current one (the alternating bit protocol).
"""

import fcntl
import os
import select
import termios
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import dynamixel_sdk as sdk
from dynamixel_sdk import PortHandler

from ....errors import UserError
from ...protocol import RigInUseError, SpoiledStep, do_nothing
from ..timing import iterate_attempts
from .tables import Register

LOCK_TIMEOUT_S = 2
"""Long enough for a run that was just stopped to disable torque."""
MAX_BYTES_PER_EXCHANGE = 8192
PORT_ERRORS = (OSError, termios.error)
PING_REPLY_SIZE = 3
MAX_SYNC_FAILURES = 5
SYNC_FALLBACK_CYCLES = 500
BARRIERS = (Register(0, 5), Register(0, 6))
PROTOCOL_ERRORS = {
    sdk.ERRNUM_RESULT_FAIL: "Result Fail",
    sdk.ERRNUM_INSTRUCTION: "Instruction Error",
    sdk.ERRNUM_CRC: "CRC Error",
    sdk.ERRNUM_DATA_RANGE: "Data Range Error",
    sdk.ERRNUM_DATA_LENGTH: "Data Length Error",
    sdk.ERRNUM_DATA_LIMIT: "Data Limit Error",
    sdk.ERRNUM_ACCESS: "Access Error",
}


class DeviceLock:
    """An exclusive `flock` on the serial device, which holds across workspaces, users and aliases of the port.

    Args:
        path: The serial port.
        descriptor: An inherited descriptor that holds the lock already. The lock lasts while either process lives.

    Raises:
        UserError: `path` cannot be opened or is not a serial port.
        RigInUseError: Another process holds the lock for longer than `LOCK_TIMEOUT_S`.
    """

    def __init__(self, path: Path, descriptor: int | None = None) -> None:
        self.path = path
        self.descriptor = _open_and_lock(path) if descriptor is None else descriptor

    def reacquire(self) -> None:
        """Lock the new device if the adapter was reconnected under the same path."""
        if not os.path.samestat(os.fstat(self.descriptor), self.path.stat()):
            new_descriptor = _open_and_lock(self.path)
            os.close(self.descriptor)
            self.descriptor = new_descriptor

    def close(self) -> None:
        """Release the lock for all processes that share it."""
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)  # After only a close, forked children would still hold it.
        os.close(self.descriptor)


def _open_and_lock(path: Path) -> int:
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_NOCTTY | os.O_NONBLOCK)
    except PermissionError:
        raise UserError(f"No permission to open {path}. Join its group (often `dialout`) and log in again.") from None
    except OSError as error:
        raise UserError(
            f"Cannot open the servo port {path}: {error.strerror}. "
            "Plug in the adapter (or start `griplab rig emulate`), or correct hardware.port."
        ) from None
    if not os.isatty(descriptor):
        os.close(descriptor)
        raise UserError(f"{path} is not a serial port. Correct hardware.port.")
    for _ in iterate_attempts(LOCK_TIMEOUT_S):
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return descriptor
        except BlockingIOError:
            time.sleep(0.05)
    os.close(descriptor)
    raise RigInUseError(f"The rig on {path} is in use by another run. Wait for it, or stop it, which turns torque off.")


class SerialPort(PortHandler):
    """The SDK's port handler, changed to sleep while it waits, to detect a disconnect and to bound every wait."""

    def __init__(self, path: Path, baud: int) -> None:
        super().__init__(str(path))
        self.setBaudRate(baud)
        self.ser.write_timeout = 0.5
        # A USB adapter otherwise buffers each reply for 16 ms. Other ports do not support this setting.
        with suppress(ValueError):
            self.ser.set_low_latency_mode(True)
        self._buffer = bytearray()
        self._received_byte_count = 0

    def clearPort(self) -> None:
        super().clearPort()
        self._buffer.clear()
        self._received_byte_count = 0

    def readPort(self, length: int) -> bytearray:
        # The SDK checks its deadline only when no bytes arrive, so continuous noise needs a byte limit.
        is_reading = len(self._buffer) < length and self._received_byte_count < MAX_BYTES_PER_EXCHANGE
        if is_reading and select.select([self.ser], [], [], 0.004)[0]:
            chunk = os.read(self.ser.fileno(), MAX_BYTES_PER_EXCHANGE)
            if not chunk:
                raise OSError("the device is disconnected")
            self._buffer += chunk
            self._received_byte_count += len(chunk)
        data = self._buffer[:length]
        del self._buffer[:length]
        return data

    def getCurrentTime(self) -> float:
        return time.monotonic() * 1000


class StatusPacket(NamedTuple):
    """The payload and alert flag of a servo's reply."""

    data: bytes
    alert: bool
    """Whether the servo has a hardware error. `data` is still valid."""


def format_servo_ids(servo_ids: Sequence[int]) -> str:
    """Format `servo_ids` as `servo 1` or `servos 1, 2`."""
    return f"{'servos' if len(servo_ids) > 1 else 'servo'} {', '.join(map(str, servo_ids))}"


class ServoBus:
    """Register access on one serial bus. The port is reopened automatically after a disconnect.

    Methods that retry raise `SpoiledStep` on timeout.

    Args:
        lock: The lock on the port.
        baud: The baud rate.
        timeout_s: Retry timeout of each read or write.
        check_interrupt: Called between read attempts; raises to abort them.
    """

    def __init__(
        self, lock: DeviceLock, baud: int, timeout_s: float = 1, check_interrupt: Callable[[], None] = do_nothing
    ) -> None:
        self.lock, self.baud, self.timeout_s, self.check_interrupt = lock, baud, timeout_s, check_interrupt
        self.counts = Counter(dict.fromkeys(["bus_retries", "bus_sync_fallbacks", "bus_reconnects"], 0))
        self._packet_handler = sdk.PacketHandler(2.0)
        # By servo id. Both barriers are due at first, as replies to another process may still be in transit.
        self._pending_barriers: defaultdict[int, int] = defaultdict(lambda: len(BARRIERS))
        self._completed_barriers: Counter[int] = Counter()
        self._error_numbers: dict[int, int] = {}  # By servo id, for its last failed request.
        self._sync_failures = self._fallback_cycles_left = 0
        try:
            self._port: SerialPort | None = SerialPort(lock.path, baud)
        except PORT_ERRORS as error:
            raise UserError(f"Cannot use {lock.path} at {baud} baud: {error}. Check hardware.port.") from None

    def close(self) -> None:
        """Close the port without releasing the lock."""
        if self._port:
            with suppress(*PORT_ERRORS):
                self._port.closePort()
        self._port = None

    def scan(self) -> list[int]:
        """Return the ids that reply to a broadcast ping. Replies of servos that share an id collide and are lost."""
        models_by_id: dict[int, list[int]] = {}
        with self._use_port() as port:
            if port:
                models_by_id, _ = self._packet_handler.broadcastPing(port)
        return sorted(models_by_id)

    def ping(self, servo_id: int) -> int | None:
        """Ping `servo_id` once. Return its model number, or None without a reply."""
        packet = [0, 0, 0, 0, servo_id, 3, 0, sdk.INST_PING, 0, 0]

        def send_ping(port: SerialPort) -> None:
            self._packet_handler.txPacket(port, packet)
            port.setPacketTimeout(11 + PING_REPLY_SIZE)

        reply = self._send_request(send_ping, [servo_id], PING_REPLY_SIZE).get(servo_id)
        return None if reply is None else int.from_bytes(reply.data[:2], "little")

    def try_read(self, servo_id: int, register: Register) -> StatusPacket | None:
        """Read `register` once, after any pending barriers. Return None without a valid reply."""
        while self._pending_barriers[servo_id]:
            if not self._request_read(servo_id, BARRIERS[self._completed_barriers[servo_id] % len(BARRIERS)]):
                return None
            self._completed_barriers[servo_id] += 1
            self._pending_barriers[servo_id] -= 1
        return self._request_read(servo_id, register)

    def read_confirmed(self, servo_id: int, block: Register) -> bytes:
        """Read a constant `block` until two consecutive replies are equal."""
        previous = None
        for _ in iterate_attempts(self.timeout_s):
            data = self._read_individually([servo_id], block)[servo_id].data
            if data == previous:
                return data
            previous = data
        raise SpoiledStep(
            f"Servo {servo_id} returns different values on each read of its EEPROM. Check its cable and id."
        )

    def read(self, servo_id: int, register: Register) -> int:
        """Return the unsigned value of `register`, with retries."""
        return int.from_bytes(self._read_individually([servo_id], register)[servo_id].data, "little")

    def read_all(self, servo_ids: Sequence[int], block: Register) -> dict[int, StatusPacket]:
        """Return `block` by servo id, from one sync read and individual reads for any missing replies."""
        replies: dict[int, StatusPacket] = {}
        if self._fallback_cycles_left:
            self._fallback_cycles_left -= 1
        elif ready_ids := [servo_id for servo_id in servo_ids if not self._pending_barriers[servo_id]]:
            replies = self._send_request(
                lambda port: self._packet_handler.syncReadTx(port, *block, ready_ids, len(ready_ids), False),
                ready_ids,
                block.size,
            )
            self._sync_failures = 0 if len(replies) == len(servo_ids) else self._sync_failures + 1
        replies |= self._read_individually([servo_id for servo_id in servo_ids if servo_id not in replies], block)
        if self._sync_failures >= MAX_SYNC_FAILURES:
            self._sync_failures, self._fallback_cycles_left = 0, SYNC_FALLBACK_CYCLES
            self.counts["bus_sync_fallbacks"] += 1
        return replies

    def write(self, servo_id: int, register: Register, value: int) -> None:
        """Write `value` until it reads back. Skip the write if it is set already, which limits EEPROM wear."""
        error = None
        for _ in iterate_attempts(self.timeout_s):
            if self.read(servo_id, register) == value:
                return
            error = self.send(servo_id, register, value)
        cause = f" ({error})" if error else ""
        raise SpoiledStep(
            f"Servo {servo_id} rejects the value {value} at address {register.address}{cause}. Check its model."
        )

    def send(self, servo_id: int, register: Register, value: int) -> str | None:
        """Write `value` once, unverified. Return the name of the protocol error in the reply, if any."""

        def send_write(port: SerialPort) -> None:
            self._packet_handler.writeTxOnly(port, servo_id, *register, list(register.encode(value)))
            port.setPacketTimeout(11)

        return None if self._send_request(send_write, [servo_id], 0) else self._get_error_name(servo_id)

    def send_all(self, register: Register, values: Mapping[int, int]) -> None:
        """Send `values` by servo id in one sync write. It has no reply, so the caller must read them back."""
        data = [byte for servo_id, value in values.items() for byte in (servo_id, *register.encode(value))]
        with self._use_port() as port:
            if port:
                self._packet_handler.syncWriteTxOnly(port, *register, data, len(data))

    def reboot(self, servo_id: int) -> None:
        """Reboot `servo_id`, which clears its hardware errors and its RAM registers."""
        with self._use_port() as port:
            if port:
                self._packet_handler.reboot(port, servo_id)
        self._require_barrier(servo_id)

    def describe_no_response(self, servo_ids: Sequence[int]) -> str:
        """Return the cause and the fix for the missing replies of `servo_ids`."""
        if self._port is None:
            return f"The servo port {self.lock.path} is disconnected. Check the adapter's USB cable."
        errors = {servo_id: error for servo_id in servo_ids if (error := self._get_error_name(servo_id))}
        sentences = [f"Servo {servo_id} rejects the request with {error}." for servo_id, error in errors.items()]
        if errors:
            sentences.append("Check the model in the rig file, the firmware and the cables.")
        if silent_ids := [servo_id for servo_id in servo_ids if servo_id not in errors]:
            sentences.append(f"No valid reply from {format_servo_ids(silent_ids)} at {self.baud} baud.")
            sentences.append("Check the power supply, cables and ids.")
        return " ".join(sentences)

    def _get_error_name(self, servo_id: int) -> str | None:
        error_number = self._error_numbers.get(servo_id)
        return PROTOCOL_ERRORS.get(error_number, f"error {error_number}") if error_number else None

    def _require_barrier(self, servo_id: int) -> None:
        self._pending_barriers[servo_id] = max(1, self._pending_barriers[servo_id])

    def _request_read(self, servo_id: int, register: Register) -> StatusPacket | None:
        return self._send_request(
            lambda port: self._packet_handler.readTx(port, servo_id, *register), [servo_id], register.size
        ).get(servo_id)

    def _read_individually(self, servo_ids: Sequence[int], register: Register) -> dict[int, StatusPacket]:
        replies: dict[int, StatusPacket] = {}
        for attempt in iterate_attempts(self.timeout_s):
            if attempt:
                self.check_interrupt()
            replies |= {
                servo_id: reply
                for servo_id in servo_ids
                if servo_id not in replies and (reply := self.try_read(servo_id, register))
            }
            if len(replies) == len(servo_ids):
                return replies
        raise SpoiledStep(self.describe_no_response([servo_id for servo_id in servo_ids if servo_id not in replies]))

    def _send_request(
        self, send: Callable[[SerialPort], object], servo_ids: Sequence[int], size: int
    ) -> dict[int, StatusPacket]:
        replies: dict[int, StatusPacket] = {}
        error_numbers: dict[int, int] = {}
        try:
            with self._use_port() as port:
                if port:
                    send(port)
                    self._receive_replies(port, servo_ids, size, replies, error_numbers)
        finally:  # An interrupted request is unanswered too.
            for servo_id in set(servo_ids) - set(replies):
                self._require_barrier(servo_id)
                self._error_numbers[servo_id] = error_numbers.get(servo_id, 0)
                self.counts["bus_retries"] += 1
        return replies

    def _receive_replies(
        self,
        port: SerialPort,
        servo_ids: Sequence[int],
        size: int,
        replies: dict[int, StatusPacket],
        error_numbers: dict[int, int],
    ) -> None:
        corrupt_count = 0
        while len(replies | error_numbers) + corrupt_count < len(servo_ids):
            packet, result = self._packet_handler.rxPacket(port, False)
            if result == sdk.COMM_RX_TIMEOUT:
                return
            if result != sdk.COMM_SUCCESS:
                corrupt_count += 1
                continue
            servo_id, error = packet[sdk.PKT_ID], packet[sdk.PKT_ERROR]
            data_size = sdk.DXL_MAKEWORD(packet[sdk.PKT_LENGTH_L], packet[sdk.PKT_LENGTH_H]) - 4
            if servo_id in servo_ids and (error_number := error & ~sdk.ERRBIT_ALERT):
                error_numbers[servo_id] = error_number
            elif servo_id in servo_ids and data_size == size:
                replies[servo_id] = StatusPacket(bytes(packet[sdk.PKT_ERROR + 1 :][:size]), bool(error))

    @contextmanager
    def _use_port(self) -> Iterator[SerialPort | None]:
        """Yield the port, or None while it is disconnected. A disconnect in the block counts as no reply."""
        if self._port is None:
            try:
                self.lock.reacquire()
                self._port = SerialPort(self.lock.path, self.baud)
                self.counts["bus_reconnects"] += 1
            except (*PORT_ERRORS, UserError):
                time.sleep(0.02)
        if self._port:
            self._port.is_using = False  # An interrupted packet leaves it set, which blocks all sends.
        try:
            yield self._port
        except PORT_ERRORS:
            self.close()
