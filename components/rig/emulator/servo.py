"""An emulated Dynamixel servo: its control table, packet framing and instruction set.

It follows the ROBOTIS e-manual (https://emanual.robotis.com/docs/en/dxl/protocol2/), including registers that the
driver's tables omit or only clear.
"""

import struct
import time
from collections.abc import Sequence
from ctypes import c_int32
from typing import NamedTuple

import dynamixel_sdk as sdk

from ..hardware.servos.tables import CONTROL_TABLES, Register
from ..servo_models import SERVO_MODELS, ServoName

MODE = Register(11, 1)
MAX_TORQUE = Register(15, 2)  # XL-320 only.
# X series only.
DRIVE_MODE = Register(10, 1)
SECONDARY_ID = Register(12, 1)
HOMING_OFFSET = Register(20, 4)
PWM_LIMIT = Register(36, 2)
CURRENT_LIMIT = Register(38, 2)
VELOCITY_LIMIT = Register(44, 4)
STARTUP = Register(60, 1)
WATCHDOG = Register(98, 1)
PROFILE_ACCELERATION = Register(108, 4)
PRESENT_PWM = Register(124, 2)
PRESENT_CURRENT = Register(126, 2)

TORQUE_ON_BY_GOAL = 0b1000
WATCHDOG_ERROR = 0xFF
MAX_HOMING_OFFSET = 1024
"""Position control mode ignores a homing offset of larger magnitude."""
MEMORY_BYTES = 256
FULL_SPEED_DEG_S = 600.0
BOOT_TIME_S = 0.1

PACKET_HEADER = b"\xff\xff\xfd\x00"
STUFFED_SEQUENCE = b"\xff\xff\xfd\xfd"
MAX_PACKET_BYTES = 1024


class FactoryDefaults(NamedTuple):
    """The factory settings of one servo model."""

    firmware: int
    position_mode: int
    shutdown: Register
    shutdown_mask: int
    """The hardware error bits that disable torque until a reboot."""
    voltage_limits_v: tuple[float, float]
    limits: dict[Register, int]
    stall_ma: int | None = None
    """The stall current, for models that report a current in place of Present Load."""
    motor_current_unit_ma: float | None = None
    """The unit of Present Current if it is the motor's. Otherwise it is the supply's, in mA."""
    max_temperature_c: float = 65


_XL330_LIMITS = {PWM_LIMIT: 885, CURRENT_LIMIT: 1750, VELOCITY_LIMIT: 445}
_XL330 = FactoryDefaults(46, 3, Register(63, 1), 53, (3.5, 7.0), _XL330_LIMITS, stall_ma=1470)
_XC330_5_V = FactoryDefaults(46, 3, Register(63, 1), 52, (3.5, 7.0), {CURRENT_LIMIT: 2352}, 1800, None, 70)
_XC330_12_V = FactoryDefaults(46, 3, Register(63, 1), 52, (5.5, 14.0), {CURRENT_LIMIT: 910}, 800, None, 70)
_XM430 = FactoryDefaults(45, 3, Register(63, 1), 52, (9.5, 16.0), {CURRENT_LIMIT: 1193}, 2300, 2.69, 80)
_XH430_12_V = FactoryDefaults(45, 3, Register(63, 1), 52, (9.5, 16.0), {CURRENT_LIMIT: 648}, 1300, 2.69, 80)
_XH430_24_V = FactoryDefaults(45, 3, Register(63, 1), 52, (11.0, 30.0), {CURRENT_LIMIT: 689}, 700, 1.34, 80)


def _add_velocity_limit(family: FactoryDefaults, velocity_limit: int) -> FactoryDefaults:
    return family._replace(limits=family.limits | {PWM_LIMIT: 885, VELOCITY_LIMIT: velocity_limit})


FACTORY_DEFAULTS: dict[ServoName, FactoryDefaults] = {
    "XL-320": FactoryDefaults(30, 2, Register(18, 1), 3, (6.0, 9.0), {MAX_TORQUE: 1023}),
    "XL330-M077": _XL330._replace(limits=_XL330_LIMITS | {VELOCITY_LIMIT: 1620}),
    "XL330-M288": _XL330,
    "XL430": FactoryDefaults(45, 3, Register(63, 1), 52, (6.0, 14.0), {PWM_LIMIT: 885, VELOCITY_LIMIT: 265}),
    "XC330-M181": _add_velocity_limit(_XC330_5_V, 545),
    "XC330-M288": _add_velocity_limit(_XC330_5_V, 350),
    "XC330-T181": _add_velocity_limit(_XC330_12_V, 510),
    "XC330-T288": _add_velocity_limit(_XC330_12_V, 320),
    "XM430-W210": _add_velocity_limit(_XM430, 330),
    "XM430-W350": _add_velocity_limit(_XM430, 200),
    "XH430-W210": _add_velocity_limit(_XH430_12_V, 210),
    "XH430-W350": _add_velocity_limit(_XH430_12_V, 130),
    "XH430-V210": _add_velocity_limit(_XH430_24_V, 380),
    "XH430-V350": _add_velocity_limit(_XH430_24_V, 135),
}


class EmulatedServo:
    """The control table of one servo and its write rules. Index it with a `Register` for unchecked access."""

    def __init__(self, model: ServoName, servo_id: int, baud: int) -> None:
        self.table, self.factory = CONTROL_TABLES[model], FACTORY_DEFAULTS[model]
        self.max_tick = SERVO_MODELS[model].max_tick
        self.model_number, self.firmware = self.table.model_number, self.factory.firmware
        self.is_x_series = model != "XL-320"
        self.memory = bytearray(MEMORY_BYTES)
        self.shaft_ticks = 0
        """The physical position of the output shaft, over any number of revolutions."""
        self._revolution_offset_ticks = 0
        """The whole revolutions of `shaft_ticks` that Present Position omits."""
        self.queued_write = b""
        self.unresponsive_until_s = 0.0
        self.unlimited_torque_count = 0
        """The number of times that torque was enabled without a torque limit or a speed limit."""
        self[self.table.id] = servo_id
        self.factory_reset()
        self[self.table.baud] = self.table.bauds.index(baud)

    def __getitem__(self, register: Register) -> int:
        return register.decode(self.memory)

    def __setitem__(self, register: Register, value: int) -> None:
        self.memory[register.address : register.end] = register.encode(value % 256**register.size)

    @property
    def id(self) -> int:
        return self[self.table.id]

    @property
    def baud(self) -> int:
        return self.table.bauds[self[self.table.baud]]

    @property
    def torque_fraction(self) -> float:
        """The torque limit as a fraction of full torque, or 0 while torque is disabled."""
        return self[self.table.torque_enable] * self[self.table.torque_limit] / self.table.full_torque

    @property
    def speed_deg_s(self) -> float:
        return self[self.table.speed_limit] * self.table.deg_s_per_speed_unit or FULL_SPEED_DEG_S

    @property
    def shaft_goal_ticks(self) -> int:
        """The goal as a value of `shaft_ticks`."""
        return c_int32(self[self.table.goal]).value - self._homing_offset + self._revolution_offset_ticks

    def factory_reset(self) -> None:
        """Restore the EEPROM defaults, except the ID and baud rate, and restart."""
        table, servo_id, baud = self.table, self.id, self[self.table.baud]
        self.memory[: table.torque_enable.address] = bytes(table.torque_enable.address)
        self[Register(0, 2)], self[table.firmware] = self.model_number, self.firmware
        self[table.id], self[table.baud], self[table.max_position] = servo_id, baud, self.max_tick
        self[MODE], self[self.factory.shutdown] = self.factory.position_mode, self.factory.shutdown_mask
        for register, value in self.factory.limits.items():
            self[register] = value
        if self.is_x_series:
            self[SECONDARY_ID] = 255
        self.restart()

    def restart(self) -> None:
        """Reset RAM as at power-on: clear the errors, and remove the torque and speed limits."""
        self[self.table.torque_enable] = self[self.table.errors] = 0
        self._remove_limits()
        self.clear_revolutions()
        self[self.table.goal] = self[self.table.position]
        if self.is_x_series:
            self[WATCHDOG] = 0
            self[self.table.torque_enable] = is_enabled_at_startup = self[STARTUP] & 1
            self.unlimited_torque_count += is_enabled_at_startup

    def set_shaft_position(self, shaft_ticks: int) -> None:
        """Set the physical position, and Present Position, which includes the homing offset."""
        self.shaft_ticks = shaft_ticks
        self[self.table.position] = shaft_ticks - self._revolution_offset_ticks + self._homing_offset

    def clear_revolutions(self) -> None:
        """Reset Present Position to one revolution, as a restart, a mode change and enabling torque do."""
        self._revolution_offset_ticks = self.shaft_ticks - self.shaft_ticks % (self.max_tick + 1)
        self.set_shaft_position(self.shaft_ticks)

    def set_supply_voltage(self, voltage_v: float) -> None:
        """Set Present Voltage, and the voltage error if `voltage_v` is outside the factory limits."""
        self[self.table.voltage] = min(round(voltage_v * 10), 256**self.table.voltage.size - 1)
        low_v, high_v = self.factory.voltage_limits_v
        if not low_v <= voltage_v <= high_v:
            self.set_hardware_error("voltage")

    def set_hardware_error(self, error: str) -> None:
        """Latch the hardware error bit named `error` until the next reboot."""
        self[self.table.errors] |= 1 << dict(self.table.error_bits)[error]
        self._shut_down_on_errors()

    def report_load(self, fraction: float) -> None:
        """Set the load and current registers from the signed `fraction` of stall torque."""
        fraction, factory = min(max(fraction, -1), 1), self.factory
        if not self.is_x_series:
            self[self.table.load] = round(abs(fraction) * 1023) | (0x400 if fraction < 0 else 0)
        elif factory.stall_ma is None:
            self[self.table.load] = round(fraction * 1000)
        elif factory.motor_current_unit_ma:
            self[PRESENT_CURRENT] = round(fraction * factory.stall_ma / factory.motor_current_unit_ma)
        else:  # Supply current is motor current times the PWM duty cycle.
            self[PRESENT_PWM] = round(fraction * 885)
            self[PRESENT_CURRENT] = round(fraction * abs(fraction) * factory.stall_ma)

    def write_secondary_id(self, servo_id: int, address: int, data: bytes) -> None:
        """Apply a write if `servo_id` is the Secondary ID. Such a write affects only RAM and has no reply."""
        if self.is_x_series and servo_id == self[SECONDARY_ID] != self.id and address >= self.table.status.address:
            self.write(address, data)

    def write(self, address: int, data: bytes) -> int:
        """Write `data` at `address`, and return the protocol's error number. A failed write changes nothing."""
        table, end = self.table, address + len(data)

        def is_written(register: Register) -> bool:
            return address < register.end and register.address < end

        read_only = (Register(0, 3), table.position, table.load, table.voltage, table.temperature, table.errors)
        is_eeprom_locked = self[table.torque_enable] and address < table.torque_enable.address
        if end > MEMORY_BYTES or is_eeprom_locked or any(map(is_written, read_only)):
            return sdk.ERRNUM_ACCESS
        previous_memory, was_enabled, mode = bytes(self.memory), self[table.torque_enable], self[MODE]
        self.memory[address:end] = data
        if error := self._validate_write(is_written(table.goal), is_written(table.torque_limit)):
            self.memory[:] = previous_memory
            return error
        if self.is_x_series and self[MODE] != mode:
            self._remove_limits()
            self.clear_revolutions()
        self.set_shaft_position(self.shaft_ticks)
        # The worst case for a driver: writing a goal alone enables an XL-320's torque.
        if is_written(table.goal) and (not self.is_x_series or self[DRIVE_MODE] & TORQUE_ON_BY_GOAL):
            self[table.torque_enable] = 1
        self._shut_down_on_errors()
        if self[table.torque_enable] and not was_enabled:
            self.clear_revolutions()
            self.unlimited_torque_count += self.torque_fraction == 1 or not self[table.speed_limit]
        return 0

    @property
    def _homing_offset(self) -> int:
        offset = c_int32(self[HOMING_OFFSET]).value if self.is_x_series else 0
        is_ignored = self[MODE] == self.factory.position_mode and abs(offset) > MAX_HOMING_OFFSET
        return 0 if is_ignored else offset

    def _validate_write(self, is_goal_write: bool, is_torque_limit_write: bool) -> int:
        """Return the protocol's error number for the current control table, or 0 if it is valid."""
        table = self.table
        if self[table.baud] >= len(table.bauds) or self.id > sdk.MAX_ID or self[table.torque_enable] > 1:
            return sdk.ERRNUM_DATA_RANGE
        if self.is_x_series and (is_goal_write or is_torque_limit_write) and self[WATCHDOG] == WATCHDOG_ERROR:
            return sdk.ERRNUM_DATA_RANGE
        if is_goal_write and not self[table.min_position] <= self[table.goal] <= self[table.max_position]:
            return sdk.ERRNUM_DATA_LIMIT
        if self.is_x_series and is_torque_limit_write and self[table.torque_limit] > self[PWM_LIMIT]:
            return sdk.ERRNUM_DATA_LIMIT
        return 0

    def _remove_limits(self) -> None:
        self[self.table.speed_limit] = 0
        self[self.table.torque_limit] = self[PWM_LIMIT if self.is_x_series else MAX_TORQUE]
        if self.is_x_series:
            self[PROFILE_ACCELERATION] = 0

    def _shut_down_on_errors(self) -> None:
        if self[self.table.errors] & self[self.factory.shutdown]:
            self[self.table.torque_enable] = 0


def _compute_crc_table_entry(byte: int) -> int:
    value = byte << 8
    for _ in range(8):
        value = (value << 1 ^ (0x8005 if value & 0x8000 else 0)) & 0xFFFF
    return value


_CRC_TABLE = [_compute_crc_table_entry(byte) for byte in range(256)]


def compute_crc(data: bytes | bytearray) -> bytes:
    """Return the Protocol 2.0 CRC-16 of `data` as two little-endian bytes."""
    value = 0
    for byte in data:
        value = (value << 8 & 0xFFFF) ^ _CRC_TABLE[value >> 8 ^ byte]
    return value.to_bytes(2, "little")


class Packet(NamedTuple):
    """A Protocol 2.0 instruction or status packet."""

    id: int
    instruction: int
    params: bytes
    """In a status packet, the first byte is the error field."""

    def encode(self) -> bytes:
        """Return the packet's bytes, with header, byte stuffing and CRC."""
        body = (bytes([self.instruction]) + self.params).replace(STUFFED_SEQUENCE[:3], STUFFED_SEQUENCE)
        framed = PACKET_HEADER + bytes([self.id]) + (len(body) + 2).to_bytes(2, "little") + body
        return framed + compute_crc(framed)


def extract_packets(received: bytearray) -> list[Packet]:
    """Remove and return the complete packets in `received`, discarding preceding noise and corrupt packets."""
    packets = []
    while (start := received.find(PACKET_HEADER)) >= 0:
        del received[:start]
        end = 7 + int.from_bytes(received[5:7], "little")
        # Byte stuffing excludes the header from packet bodies, so a second header starts the next packet.
        if len(received) < end and received.find(PACKET_HEADER, 1) < 0:
            break
        if 10 <= end <= MAX_PACKET_BYTES and compute_crc(received[: end - 2]) == received[end - 2 : end]:
            body = bytes(received[7 : end - 2]).replace(STUFFED_SEQUENCE, STUFFED_SEQUENCE[:3])
            packets.append(Packet(received[4], body[0], body[1:]))
            del received[:end]
        else:
            del received[0]
    return packets


class ServoInstruction(NamedTuple):
    """The part of a packet that addresses one servo."""

    id: int
    instruction: int
    params: bytes
    expects_reply: bool = True


def split_instructions(packet: Packet, servo_ids: Sequence[int]) -> list[ServoInstruction]:
    """Split a sync, bulk or broadcast `packet` into per-servo instructions, in reply order."""
    params = packet.params
    match packet.instruction:
        case sdk.INST_SYNC_READ:
            return [ServoInstruction(servo_id, sdk.INST_READ, params[:4]) for servo_id in params[4:]]
        case sdk.INST_BULK_READ:
            return [
                ServoInstruction(params[offset], sdk.INST_READ, params[offset + 1 : offset + 5])
                for offset in range(0, len(params), 5)
            ]
        case sdk.INST_SYNC_WRITE:
            stride = 1 + int.from_bytes(params[2:4], "little")
            starts = range(4, len(params), stride)
            return [
                ServoInstruction(
                    params[offset], sdk.INST_WRITE, params[:2] + params[offset + 1 : offset + stride], False
                )
                for offset in starts
            ]
        case sdk.INST_BULK_WRITE:
            instructions = []
            while params:
                end = 5 + int.from_bytes(params[3:5], "little")
                instructions.append(ServoInstruction(params[0], sdk.INST_WRITE, params[1:3] + params[5:end], False))
                params = params[end:]
            return instructions
    if packet.id == sdk.BROADCAST_ID:
        return [
            ServoInstruction(servo_id, packet.instruction, params, packet.instruction == sdk.INST_PING)
            for servo_id in sorted(set(servo_ids))
        ]
    return [ServoInstruction(*packet)]


def execute_instruction(servo: EmulatedServo, instruction: ServoInstruction) -> Packet:
    """Execute `instruction` on `servo`, and return its status packet."""
    error, data, params = 0, b"", instruction.params
    match instruction.instruction:
        case sdk.INST_PING:
            data = struct.pack("<HB", servo.model_number, servo.firmware)
        case sdk.INST_READ if len(params) == 4:
            address, size = struct.unpack("<HH", params)
            error = sdk.ERRNUM_ACCESS if address + size > MEMORY_BYTES else 0
            data = b"" if error else bytes(servo.memory[address : address + size])
        case sdk.INST_WRITE:
            error = servo.write(int.from_bytes(params[:2], "little"), params[2:])
        case sdk.INST_REG_WRITE:
            servo.queued_write = params
        case sdk.INST_ACTION if servo.queued_write:
            queued, servo.queued_write = servo.queued_write, b""
            return execute_instruction(servo, instruction._replace(instruction=sdk.INST_WRITE, params=queued))
        case sdk.INST_FACTORY_RESET:
            servo.factory_reset()
        case sdk.INST_REBOOT:
            power_cycle(servo)
        case sdk.INST_CLEAR:
            servo.clear_revolutions()
        case _:
            error = sdk.ERRNUM_INSTRUCTION
    alert = sdk.ERRBIT_ALERT if servo[servo.table.errors] else 0
    return Packet(instruction.id, sdk.INST_STATUS, bytes([error | alert]) + data)


def reject_instruction(servo: EmulatedServo, instruction: ServoInstruction) -> Packet:
    """Return a Result Fail status packet without executing `instruction`."""
    return Packet(servo.id, sdk.INST_STATUS, bytes([sdk.ERRNUM_RESULT_FAIL]))


def power_cycle(servo: EmulatedServo) -> None:
    """Restart `servo`, which then does not respond for `BOOT_TIME_S`."""
    servo.restart()
    servo.unresponsive_until_s = time.monotonic() + BOOT_TIME_S
