"""Servo parameters for the twin and the hardware driver. docs/twin.md gives the sources of the motor constants."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

ServoName = Literal[
    "XL-320",
    "XL330-M077",
    "XL330-M288",
    "XL430",
    "XC330-M181",
    "XC330-M288",
    "XC330-T181",
    "XC330-T288",
    "XM430-W210",
    "XM430-W350",
    "XH430-W210",
    "XH430-W350",
    "XH430-V210",
    "XH430-V350",
]

PERIOD_S = 0.02
"""Control period: the interval between set point updates, and between reads over USB."""


@dataclass(frozen=True)
class Motor:
    """Torque = stiffness x position error, clipped to duty limit x stall torque, minus back-EMF and dry friction."""

    stall_torque_nm: float
    stiffness_nm_per_rad: float
    back_emf_nms_per_rad: float
    friction_nm: float
    inertia_kgm2: float
    delay_s: float = 0.02
    speed_factor: float = 1.0
    zero_deg: float = 0.0


@dataclass(frozen=True)
class ServoModel:
    """The encoder resolution, position limit and nominal motor of a servo product."""

    deg_per_tick: float
    max_tick: int
    motor: Motor

    @property
    def stall_torque_nm(self) -> float:
        return self.motor.stall_torque_nm

    @property
    def no_load_deg_s(self) -> float:
        return math.degrees(self.motor.stall_torque_nm / self.motor.back_emf_nms_per_rad)

    @property
    def ideal_motor(self) -> Motor:
        """The idealized motor of version 1 of the twin."""
        return Motor(self.stall_torque_nm, 2.0, 0.01, 0.002, 2e-4, delay_s=0.0)


def _estimate_x_series(stall_torque_nm: float, no_load_rpm: float, position_gain: int) -> ServoModel:
    """Derive a servo from its manual. Friction and inertia, which no manual gives, are scaled from the XL430's."""
    back_emf = stall_torque_nm / (no_load_rpm * math.tau / 60)
    duty_per_rad = position_gain / 128 * (4096 / math.tau) / 885
    motor = Motor(stall_torque_nm, stall_torque_nm * duty_per_rad, back_emf, 0.025 * stall_torque_nm, 0.022 * back_emf)
    return ServoModel(360 / 4096, 4095, motor)


SERVO_MODELS: dict[ServoName, ServoModel] = {
    "XL-320": ServoModel(300 / 1023, 1023, Motor(0.39, 0.45, 0.011, 0.006, 0.0011)),
    "XL330-M077": ServoModel(360 / 4096, 4095, Motor(0.215, 0.5, 0.0054, 0.0034, 0.00013)),
    "XL330-M288": ServoModel(360 / 4096, 4095, Motor(0.52, 1.2, 0.048, 0.0128, 0.0018)),
    "XL430": ServoModel(360 / 4096, 4095, Motor(1.4, 5.2, 0.23, 0.035, 0.005)),
    "XC330-M181": _estimate_x_series(0.60, 129, 1200),
    "XC330-M288": _estimate_x_series(0.93, 81, 1100),
    "XC330-T181": _estimate_x_series(0.76, 104, 900),
    "XC330-T288": _estimate_x_series(0.92, 65, 900),
    "XM430-W210": _estimate_x_series(3.0, 77, 800),
    "XM430-W350": _estimate_x_series(4.1, 46, 800),
    "XH430-W210": _estimate_x_series(2.5, 50, 900),
    "XH430-W350": _estimate_x_series(3.4, 30, 900),
    "XH430-V210": _estimate_x_series(2.6, 52, 800),
    "XH430-V350": _estimate_x_series(3.3, 31, 800),
}


class ServoMounting:
    """Mixin that converts between a joint's angle and its servo's position: angle = sign x servo angle + offset."""

    if TYPE_CHECKING:

        @property
        def servo(self) -> ServoName: ...
        @property
        def sign(self) -> int: ...
        @property
        def offset_deg(self) -> float: ...
        @property
        def range_deg(self) -> tuple[float, float]: ...

    def to_ticks(self, angle_deg: float) -> int:
        """Convert the joint angle `angle_deg` to the nearest servo position in encoder ticks."""
        return round(self.sign * (angle_deg - self.offset_deg) / SERVO_MODELS[self.servo].deg_per_tick)

    def to_angle_deg(self, ticks: float) -> float:
        """Convert the servo position `ticks` to a joint angle."""
        return self.sign * ticks * SERVO_MODELS[self.servo].deg_per_tick + self.offset_deg

    def find_travel_error(self) -> str | None:
        """Describe the error if `range_deg` exceeds the servo's travel."""
        (low, high), max_tick = self.range_deg, SERVO_MODELS[self.servo].max_tick
        if all(0 <= self.to_ticks(end) <= max_tick for end in self.range_deg):
            return None
        min_deg, max_deg = sorted(map(self.to_angle_deg, (0, max_tick)))
        return (
            f"range_deg [{low:g}, {high:g}] is beyond the travel of an {self.servo}, [{min_deg:g}, {max_deg:g}]: "
            "check sign and offset_deg"
        )
