"""The emulated servo bus: a pseudo-terminal that serves the emulated servos."""

import os
import random
import select
import termios
import threading
import time
import tty
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

import dynamixel_sdk as sdk

from ..servo_models import PERIOD_S
from .robot import EmulatedRobot
from .servo import (
    Packet,
    ServoInstruction,
    execute_instruction,
    extract_packets,
    reject_instruction,
    split_instructions,
)

LATE_REPLY_DELAY_S = 0.05
"""Longer than the SDK's timeout of 34 ms."""
IDLE_TIMEOUT_S = 0.002
MAX_CATCH_UP_S = 2.0


class EmulatedSerialBus:
    """A pseudo-terminal, linked at `path`, that answers Dynamixel Protocol 2.0 packets.

    Args:
        gripper: The servos and physics behind the port.
        lock: Guards `gripper` against the HTTP server's threads.
        path: The symbolic link to create for the port.
        fast: Advance the physics by one period per position read, instead of in real time.
        seed: The seed of the random faults.
    """

    def __init__(self, gripper: EmulatedRobot[Any], lock: threading.Lock, path: Path, fast: bool, seed: int) -> None:
        self.path = path
        self.idle_event = threading.Event()
        """Set while there is no traffic on the bus."""
        self.received_packets: list[Packet] | None = None
        """Assign a list to record every received packet."""
        self._gripper, self._lock, self._fast = gripper, lock, fast
        self._random = random.Random(seed)
        self._descriptors: tuple[int, int] | None = None
        self._queued_replies: deque[bytes] = deque()
        self._open_port()

    def serve(self, stop_event: threading.Event) -> None:
        """Answer packets and advance the physics until `stop_event` is set."""
        received, next_step_s = bytearray(), time.monotonic()
        while not stop_event.is_set():
            if self._gripper.faults.unplugged != (self._descriptors is None):
                if self._descriptors:
                    self._close_port()
                else:
                    self._open_port()
            timeout_s = PERIOD_S if self.idle_event.is_set() else IDLE_TIMEOUT_S
            readable = select.select(self._descriptors[:1] if self._descriptors else [], [], [], timeout_s)[0]
            next_step_s = max(next_step_s, time.monotonic() - MAX_CATCH_UP_S)
            while not self._fast and next_step_s < time.monotonic():
                with self._lock:
                    self._gripper.advance()
                next_step_s += PERIOD_S
            if not readable:
                self.idle_event.set()
                continue
            self.idle_event.clear()
            received += os.read(readable[0], 4096)
            for packet in extract_packets(received):
                with self._lock:
                    replies = self._handle_packet(packet, speed_code=termios.tcgetattr(readable[0])[5])
                if replies and self._sample_fault(self._gripper.faults.late_replies):
                    time.sleep(LATE_REPLY_DELAY_S)
                with suppress(BlockingIOError):  # The client is not reading, and the buffer is full.
                    os.write(readable[0], self._delay_replies(replies))
        self._close_port()

    def _delay_replies(self, replies: bytes) -> bytes:
        """Queue `replies`, and return the part of the queue that `stale_replies` lets through now."""
        if replies:
            self._queued_replies.append(replies)
        delivered = b""
        while self._queued_replies and not self._sample_fault(self._gripper.faults.stale_replies):
            delivered += self._queued_replies.popleft()
        return delivered

    def _handle_packet(self, packet: Packet, speed_code: int) -> bytes:
        """Execute `packet`, and return the encoded replies. Servos at another baud rate than `speed_code` ignore it."""
        gripper, faults, now_s = self._gripper, self._gripper.faults, time.monotonic()
        if self.received_packets is not None:
            self.received_packets.append(packet)
        if packet.instruction == sdk.INST_SYNC_WRITE and self._sample_fault(faults.lost_goals):
            return b""
        instructions = split_instructions(packet, [servo.id for servo in gripper.servos])
        if self._fast and any(map(self._is_cycle_start, instructions)):
            gripper.advance()
        responsive_servos = [
            servo for servo in gripper.servos if now_s >= servo.unresponsive_until_s and servo.id not in faults.silent
        ]
        listening_servos = [servo for servo in responsive_servos if getattr(termios, f"B{servo.baud}") == speed_code]
        replies = b""
        for instruction in instructions:
            respond = reject_instruction if instruction.id in faults.rejecting else execute_instruction
            responses = [respond(servo, instruction) for servo in listening_servos if servo.id == instruction.id]
            if instruction.instruction == sdk.INST_WRITE:
                for servo in listening_servos:
                    servo.write_secondary_id(
                        instruction.id, int.from_bytes(instruction.params[:2], "little"), instruction.params[2:]
                    )
            if responses and instruction.expects_reply:
                is_corrupt = len(responses) > 1 or (
                    faults.corrupt_sync_reads and packet.instruction == sdk.INST_SYNC_READ
                )
                replies += self._encode_reply(responses[0], is_corrupt)
        if any(instruction.instruction != sdk.INST_READ for instruction in instructions):
            gripper.apply_control_tables()
        return replies

    def _is_cycle_start(self, instruction: ServoInstruction) -> bool:
        """Return whether `instruction` reads the first servo's position, which begins a polling cycle."""
        first_servo = self._gripper.servos[0]
        address, size = (int.from_bytes(instruction.params[offset : offset + 2], "little") for offset in (0, 2))
        covers_position = address <= first_servo.table.position.address < address + size
        return instruction.instruction == sdk.INST_READ and instruction.id == first_servo.id and covers_position

    def _encode_reply(self, reply: Packet, is_corrupt: bool) -> bytes:
        """Encode `reply` with the configured transmission faults. `is_corrupt` forces a bit error."""
        faults = self._gripper.faults
        if self._sample_fault(faults.lost_replies):
            return b""
        if self._sample_fault(faults.empty_replies):
            reply = reply._replace(params=reply.params[:1])
        encoded = bytearray(reply.encode())
        if is_corrupt or self._sample_fault(faults.bad_crc):
            encoded[self._random.randrange(8, len(encoded))] ^= 1 << self._random.randrange(8)
        return bytes(encoded)

    def _sample_fault(self, probability: float) -> bool:
        return probability > 0 and self._random.random() < probability

    def _open_port(self) -> None:
        # Keep the client's end open too: otherwise reads fail whenever no program has the port open.
        self._descriptors = server_descriptor, client_descriptor = os.openpty()
        tty.setraw(client_descriptor)
        os.set_blocking(server_descriptor, False)
        self.path.symlink_to(os.ttyname(client_descriptor))

    def _close_port(self) -> None:
        self.path.unlink(missing_ok=True)
        for descriptor in self._descriptors or ():
            os.close(descriptor)
        self._descriptors = None
