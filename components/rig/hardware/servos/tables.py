"""Control tables, from the ROBOTIS e-manual: https://emanual.robotis.com/docs/en/dxl/x/."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from ...servo_models import ServoName


class Register(NamedTuple):
    """A byte range in a servo's control table."""

    address: int
    size: int

    @property
    def end(self) -> int:
        """The first address after the register."""
        return self.address + self.size

    def encode(self, value: int) -> bytes:
        """Encode `value` as little-endian. Raise `OverflowError` if it does not fit; the SDK would wrap it."""
        return value.to_bytes(self.size, "little")

    def decode(self, block: bytes | bytearray, block_address: int = 0) -> int:
        """Return the register's unsigned value from `block`, which starts at `block_address`."""
        return int.from_bytes(block[self.address - block_address : self.end - block_address], "little")


class RegisterSetting(NamedTuple):
    """The required value of a register that, if other software changed it, shifts positions or bypasses limits."""

    name: str
    register: Register
    value: int = 0
    preserved_bits: int = 0
    since_firmware: int = 0


class MotionLimit(NamedTuple):
    """An upper bound in EEPROM on the rig file's `motion.<motion_key>`."""

    name: str
    register: Register
    motion_key: str
    counts_per_unit: float
    factory_value: int


@dataclass(frozen=True)
class ControlTable:
    """The register layout and units of one servo model."""

    model_number: int
    # EEPROM, which is locked while torque is on.
    firmware: Register
    id: Register
    baud: Register
    min_position: Register
    max_position: Register
    # RAM, which a restart clears.
    torque_enable: Register
    goal: Register
    speed_limit: Register
    torque_limit: Register
    position: Register
    load: Register
    voltage: Register
    temperature: Register
    errors: Register

    bauds: tuple[int, ...]
    """Baud rates, indexed by register value."""
    deg_s_per_speed_unit: float
    full_torque: int
    full_load: int
    load_has_direction_bit: bool
    """Whether bit 10 means clockwise. Otherwise the load is in two's complement."""
    supply_v: tuple[float, float]
    error_bits: tuple[tuple[str, int], ...]
    eeprom: Register
    """One block from address 0 that covers all of `options` and the stored limits."""
    options: tuple[RegisterSetting, ...]
    motion_limits: tuple[MotionLimit, ...]
    volatile_options: tuple[RegisterSetting, ...] = ()
    """Options in RAM."""
    pwm_limit: Register | None = None
    """Set only if the torque limit is Goal PWM, which this register bounds and which also caps the speed."""

    @property
    def status(self) -> Register:
        """The contiguous block that each control cycle reads."""
        return Register(
            self.torque_enable.address, max(self.errors.end, self.temperature.end) - self.torque_enable.address
        )

    def decode_load(self, raw: int) -> float:
        """Convert `raw` to a fraction of stall torque, positive towards increasing ticks."""
        if self.load_has_direction_bit:
            return (raw & 0x3FF) * (-1 if raw & 0x400 else 1) / self.full_load
        return (raw - 0x10000 if raw & 0x8000 else raw) / self.full_load

    def decode_errors(self, raw: int) -> list[str]:
        """Return the names of the hardware error bits set in `raw`."""
        return [name for name, bit in self.error_bits if raw >> bit & 1]


XL320 = ControlTable(
    model_number=350,
    firmware=Register(2, 1),
    id=Register(3, 1),
    baud=Register(4, 1),
    min_position=Register(6, 2),
    max_position=Register(8, 2),
    torque_enable=Register(24, 1),
    goal=Register(30, 2),
    speed_limit=Register(32, 2),
    torque_limit=Register(35, 2),
    position=Register(37, 2),
    load=Register(41, 2),
    voltage=Register(45, 1),
    temperature=Register(46, 1),
    errors=Register(50, 1),
    bauds=(9600, 57600, 115200, 1000000),
    deg_s_per_speed_unit=0.111 * 6,
    full_torque=1023,
    full_load=1023,
    load_has_direction_bit=True,
    supply_v=(6.0, 8.4),
    error_bits=(("overload", 0), ("overheating", 1), ("voltage", 2)),
    eeprom=Register(0, 19),
    options=(RegisterSetting("Control Mode", Register(11, 1), value=2),),
    motion_limits=(MotionLimit("Max Torque", Register(15, 2), "torque_fraction", 1023, 1023),),
)

X_DEG_S_PER_SPEED_UNIT = 0.229 * 6
PWM_LIMIT = MotionLimit("PWM Limit", Register(36, 2), "torque_fraction", 885, 885)
VELOCITY_LIMIT = MotionLimit("Velocity Limit", Register(44, 4), "speed_deg_s", 1 / X_DEG_S_PER_SPEED_UNIT, 265)
CURRENT_LIMIT = MotionLimit("Current Limit", Register(38, 2), "torque_fraction", 1470, 1750)
"""Position mode ignores it, so it is compared with the XL330's stall current of 1470 mA at the torque limit."""
HOMING_OFFSET = RegisterSetting("Homing Offset", Register(20, 4))
MAX_HOMING_OFFSET = 1024
"""Position mode ignores a larger offset."""
X_OPTIONS = (
    RegisterSetting("Operating Mode", Register(11, 1), value=3),
    # A time-based profile would read the speed limit as a duration, and a goal must never turn torque on.
    RegisterSetting("Drive Mode", Register(10, 1), preserved_bits=0b1),
    RegisterSetting("Secondary ID", Register(12, 1), value=255),  # Disabled, so that it ignores other servos' goals.
    HOMING_OFFSET,
)
X_VOLATILE_OPTIONS = (
    RegisterSetting("Bus Watchdog", Register(98, 1)),  # A tripped watchdog rejects goals.
    RegisterSetting("Profile Acceleration", Register(108, 4)),
)
STARTUP = RegisterSetting("Startup Configuration", Register(60, 1), since_firmware=45)
"""This register can enable torque after a restart, before any limit is set."""

XL430 = ControlTable(
    model_number=1060,
    firmware=Register(6, 1),
    id=Register(7, 1),
    baud=Register(8, 1),
    min_position=Register(52, 4),
    max_position=Register(48, 4),
    torque_enable=Register(64, 1),
    goal=Register(116, 4),
    speed_limit=Register(112, 4),
    torque_limit=Register(100, 2),
    position=Register(132, 4),
    load=Register(126, 2),
    voltage=Register(144, 2),
    temperature=Register(146, 1),
    errors=Register(70, 1),
    bauds=(9600, 57600, 115200, 1000000, 2000000, 3000000, 4000000),
    deg_s_per_speed_unit=X_DEG_S_PER_SPEED_UNIT,
    full_torque=885,
    full_load=1000,
    load_has_direction_bit=False,
    supply_v=(6.5, 12.0),
    error_bits=(("voltage", 0), ("overheating", 2), ("encoder", 3), ("electrical shock", 4), ("overload", 5)),
    eeprom=Register(0, 64),
    options=(*X_OPTIONS, STARTUP),
    motion_limits=(PWM_LIMIT, VELOCITY_LIMIT),
    volatile_options=X_VOLATILE_OPTIONS,
    pwm_limit=PWM_LIMIT.register,
)

XL330 = replace(
    XL430,
    model_number=1200,
    # The XL330 has no load register. Present Current is the supply current (motor current times duty cycle), which
    # does not measure torque. Present PWM does, for a servo at rest.
    load=Register(124, 2),
    full_load=885,
    supply_v=(3.7, 6.0),
    options=(*X_OPTIONS, STARTUP._replace(since_firmware=46)),
    motion_limits=(PWM_LIMIT, VELOCITY_LIMIT, CURRENT_LIMIT),
)


def _create_xc330(model_number: int, supply_v: tuple[float, float], stall_ma: int, current_limit: int) -> ControlTable:
    """Like the XL330, it measures the supply current."""
    limit = CURRENT_LIMIT._replace(counts_per_unit=stall_ma, factory_value=current_limit)
    return replace(
        XL330, model_number=model_number, supply_v=supply_v, motion_limits=(PWM_LIMIT, VELOCITY_LIMIT, limit)
    )


def _create_x430(
    model_number: int, supply_v: tuple[float, float], stall_current: float, current_limit: int
) -> ControlTable:
    """An XM430 or XH430 reports its motor current in place of Present Load. Currents are in register units."""
    limit = CURRENT_LIMIT._replace(counts_per_unit=stall_current, factory_value=current_limit)
    return replace(
        XL430,
        model_number=model_number,
        full_load=round(stall_current),
        supply_v=supply_v,
        motion_limits=(PWM_LIMIT, VELOCITY_LIMIT, limit),
    )


SUPPLY_12_V = (10.0, 14.8)
SUPPLY_24_V = (22.8, 25.2)
"""The manual rates these servos at exactly 24 V. This allows for a supply's tolerance of 5 %."""

CONTROL_TABLES: dict[ServoName, ControlTable] = {
    "XL-320": XL320,
    "XL330-M077": replace(XL330, model_number=1190),
    "XL330-M288": XL330,
    "XL430": XL430,
    "XC330-M181": _create_xc330(1230, XL330.supply_v, 1800, 2352),
    "XC330-M288": _create_xc330(1240, XL330.supply_v, 1800, 2352),
    "XC330-T181": _create_xc330(1210, XL430.supply_v, 800, 910),
    "XC330-T288": _create_xc330(1220, XL430.supply_v, 800, 910),
    "XM430-W210": _create_x430(1030, SUPPLY_12_V, 2300 / 2.69, 1193),
    "XM430-W350": _create_x430(1020, SUPPLY_12_V, 2300 / 2.69, 1193),
    "XH430-W210": _create_x430(1010, SUPPLY_12_V, 1300 / 2.69, 648),
    "XH430-W350": _create_x430(1000, SUPPLY_12_V, 1300 / 2.69, 648),
    "XH430-V210": _create_x430(1050, SUPPLY_24_V, 700 / 1.34, 689),
    "XH430-V350": _create_x430(1040, SUPPLY_24_V, 700 / 1.34, 689),
}
MODEL_NAMES = {table.model_number: name for name, table in CONTROL_TABLES.items()}
