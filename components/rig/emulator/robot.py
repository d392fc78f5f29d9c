"""Couples the control tables of emulated servos to a simulator, with a thermal model and injected faults."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from ...simulation.simulator import ServoSimulator
from ..hardware.servos.layout import list_servos
from ..servo_models import PERIOD_S
from ..spec import RigSpec
from .faults import UNDERSHOOT_TICKS, Faults
from .servo import EmulatedServo, power_cycle

HOT_C = 60
COOLING_TIME_S = 30
"""Thermal time constant. It is much shorter than a real servo's, so that a cooling pause is quick to test."""
STALL_HEATING_C = 200


class EmulatedRobot[SimulatorT: ServoSimulator](ABC):
    """The servos of `spec`, each of which drives the joint of `simulator` with the same index."""

    def __init__(self, spec: RigSpec, baud: int, simulator: SimulatorT) -> None:
        self.joints, self.simulator = list_servos(spec), simulator
        self.servos = [EmulatedServo(joint.servo, joint.id, baud) for joint in self.joints]
        self.faults = Faults()
        self._temperatures_c = [self.faults.room_c] * len(self.servos)
        self._elapsed_periods = 0
        self._update_sensors()
        for servo in self.servos:
            servo.restart()
        self._goal_ticks = [servo.shaft_goal_ticks for servo in self.servos]
        self.apply_control_tables()

    @property
    def torque_enabled_ids(self) -> list[int]:
        """The IDs of the servos whose torque is enabled."""
        return [servo.id for servo in self.servos if servo.torque_fraction]

    @abstractmethod
    def get_ground_truth(self) -> dict[str, Any]:
        """Return the true `servo_deg` of the joints, and the true state of the object."""

    def inject_faults(self, changes: dict[str, object]) -> None:
        """Apply `changes` to `faults`, and trigger the one-shot faults among them."""
        faults = self.faults.with_changes(changes)
        for index, servo in enumerate(self.servos):
            if servo.id in faults.power_cycle:
                power_cycle(servo)
            if servo.id in faults.overload:
                servo.set_hardware_error("overload")
            if servo.id in faults.voltage_dip:
                servo.set_hardware_error("voltage")
            if servo.id in faults.heat:
                self._temperatures_c[index] = HOT_C
        self.faults = faults.with_changes({"power_cycle": (), "voltage_dip": (), "overload": (), "heat": ()})
        self.simulator.set_jammed([servo.id in faults.blocked for servo in self.servos])
        self._update_sensors()
        self.apply_control_tables()

    def apply_control_tables(self) -> None:
        """Copy the goals, speed limits and torque limits from the control tables to the simulator."""
        simulator, goal_ticks = self.simulator, [servo.shaft_goal_ticks for servo in self.servos]
        for index, (joint, servo, goal) in enumerate(zip(self.joints, self.servos, goal_ticks, strict=True)):
            if goal != self._goal_ticks[index] or not servo.torque_fraction:
                travel_ticks = goal - servo.shaft_ticks
                undershoot_ticks = (
                    min(max(travel_ticks, -UNDERSHOOT_TICKS), UNDERSHOOT_TICKS) if servo.id in self.faults.short else 0
                )
                simulator.set_goal(index, joint.to_angle_deg(goal - undershoot_ticks))
        self._goal_ticks = goal_ticks
        simulator.speeds_deg_s[:] = [servo.speed_deg_s for servo in self.servos]
        simulator.set_torque_limits(np.array([servo.torque_fraction for servo in self.servos]))

    def advance(self) -> None:
        """Step the simulator and the thermal model by one `PERIOD_S`."""
        steps_per_period, period = PERIOD_S / self.simulator.period_s, self._elapsed_periods
        self.simulator.advance(round((period + 1) * steps_per_period) - round(period * steps_per_period))
        self._elapsed_periods += 1
        for index, load in enumerate(self._update_sensors()):
            steady_state_c = self.faults.room_c + STALL_HEATING_C * load**2
            self._temperatures_c[index] += (steady_state_c - self._temperatures_c[index]) * PERIOD_S / COOLING_TIME_S
            if self._temperatures_c[index] > self.servos[index].factory.max_temperature_c:
                self.servos[index].set_hardware_error("overheating")
                self.apply_control_tables()

    @abstractmethod
    def _get_loads(self) -> np.ndarray:
        """Return the torques [servos] as fractions of each servo's stall torque."""

    def _update_sensors(self) -> list[float]:
        """Write the simulated sensor values and injected errors to the control tables, and return the loads."""
        angles_deg, loads = self.simulator.get_servos_deg().tolist(), self._get_loads().tolist()
        faults = self.faults
        errors = {"voltage": faults.alert, "encoder": faults.encoder_error, "electrical shock": faults.electrical_shock}
        for index, (joint, servo) in enumerate(zip(self.joints, self.servos, strict=True)):
            table, ticks = servo.table, joint.to_ticks(angles_deg[index])
            supply_v = sum(table.supply_v) / 2 if self.faults.supply_v is None else self.faults.supply_v
            servo.set_shaft_position(ticks if servo.is_x_series else min(max(ticks, 0), servo.max_tick))
            servo.set_supply_voltage(supply_v)
            servo[table.temperature] = round(self._temperatures_c[index])
            servo.report_load(joint.sign * loads[index])
            for error, servo_ids in errors.items():
                if servo.id in servo_ids and error in dict(table.error_bits):
                    servo.set_hardware_error(error)
        return loads
