"""Control of a rig's servos as a group: limits, goals, state reads and fault detection."""

from collections import Counter
from collections.abc import Callable, Sequence
from ctypes import c_int32
from dataclasses import dataclass

from ....errors import UserError
from ...protocol import RigFault, SpoiledStep
from ...servo_models import SERVO_MODELS
from ...spec import RigSpec
from ..wiring import WiredServo
from .bus import ServoBus, StatusPacket
from .eeprom import back_up_changes, describe_changes, plan_changes
from .layout import get_bus_settings, list_servos
from .release import disable_torque
from .tables import CONTROL_TABLES, MODEL_NAMES, VELOCITY_LIMIT, Register

MODEL_NUMBER = Register(0, 2)
SUPPLY_MARGIN_V = 0.3
MAX_GOAL_RESENDS = 5
HARDWARE_ERROR_ADVICE = {
    "voltage": "Check the power supply.",
    "overheating": "Let it cool, and lower hardware.safety.pause_above_c.",
    "encoder": "Its position cannot be trusted: replace the servo if this recurs.",
    "electrical shock": "The motor has too little power, or a circuit fault: check the supply and cables.",
    "overload": "Look for a jam, or lower motion.torque_fraction.",
}


@dataclass(frozen=True)
class ServoState:
    """One servo's decoded status block. `angle_deg` is the joint angle."""

    id: int
    angle_deg: float
    load: float
    """Fraction of stall torque, counterclockwise positive."""
    voltage_v: float
    temperature_c: float
    errors: list[str]
    goal_ticks: int
    is_torque_on: bool
    has_limits: bool
    """Whether the servo holds the speed and torque limits that were last written. A restart clears them."""


def get_error_advice(errors: Sequence[str]) -> str:
    """Return the fix for each hardware error in `errors`."""
    return " ".join(HARDWARE_ERROR_ADVICE[error] for error in errors)


def describe_errors(state: ServoState) -> str:
    """Return a predicate phrase with the hardware errors in `state` and their fixes."""
    return f"reports a hardware error ({', '.join(state.errors)}). {get_error_advice(state.errors)}"


class ServoChain:
    """The servos of `spec` on `bus`. Methods raise `SpoiledStep` for a fault that a reset may clear."""

    def __init__(self, spec: RigSpec, bus: ServoBus) -> None:
        self.spec, self.bus, self.settings, self.servos = spec, bus, get_bus_settings(spec), list_servos(spec)
        self.joints = [servo for servo in self.servos if not servo.is_passive]
        self.counts = Counter(dict.fromkeys(["servo_alerts", "servo_restarts", "servo_reboots", "goal_resends"], 0))
        self.is_torque_enabled = False
        self._reboot_counts: Counter[int] = Counter()
        self._goal_ticks: dict[int, int] = {}
        """By id, for the servos that should have torque."""
        self._speed_limits = self._get_default_speed_limits()
        self._resend_count = 0
        # Servos with the same register layout share a sync packet, so most rigs have one group.
        self._groups: dict[Register, list[WiredServo]] = {}
        for joint in self.servos:
            self._groups.setdefault(CONTROL_TABLES[joint.servo].status, []).append(joint)

    def identify(self) -> None:
        """Raise `UserError` if a model differs from the rig file. Call before any write: addresses vary by model."""
        replies = self.bus.read_all([joint.id for joint in self.servos], MODEL_NUMBER)
        for joint in self.servos:
            model_number = MODEL_NUMBER.decode(replies[joint.id].data)
            if model_number != CONTROL_TABLES[joint.servo].model_number:
                actual_model = MODEL_NAMES.get(model_number, f"unsupported model ({model_number})")
                raise UserError(
                    f"Servo {joint.id} is an {actual_model}, but the rig file says {joint.servo}. Correct that joint's "
                    "`servo` key."
                )

    def read(self) -> list[ServoState]:
        """Return the servo states in the order of `servos`, without checking them."""
        replies: dict[int, StatusPacket] = {}
        for block, joints in self._groups.items():
            replies |= self.bus.read_all([joint.id for joint in joints], block)
        self.counts["servo_alerts"] += sum(reply.alert for reply in replies.values())
        return [self._decode_state(joint, replies[joint.id].data) for joint in self.servos]

    @staticmethod
    def describe_supply_problem(joint: WiredServo, state: ServoState) -> str | None:
        """Return the voltage, its rated range and the fix, or None if the voltage in `state` is acceptable."""
        low_v, high_v = CONTROL_TABLES[joint.servo].supply_v
        if low_v - SUPPLY_MARGIN_V <= state.voltage_v <= high_v + SUPPLY_MARGIN_V:
            return None
        return (
            f"Supply voltage out of range at servo {joint.id}: {state.voltage_v:.1f} V. An {joint.servo} needs "
            f"{low_v}-{high_v} V. Check the power supply."
        )

    def check_supply(self, states: Sequence[ServoState]) -> None:
        """Raise `SpoiledStep` if a voltage in `states` is outside the servo's rated range."""
        for joint, state in zip(self.servos, states, strict=True):
            if problem := self.describe_supply_problem(joint, state):
                raise SpoiledStep(problem)

    def configure(self, report: Callable[[str], None], replace_limits: bool = False) -> None:
        """Disable torque, store the limits and reset other software's settings, which can shift the positions.

        The old EEPROM values are saved and passed to `report` before the first write, so a bus error loses none.
        `replace_limits` overwrites stored limits that are tighter than the rig file's, instead of raising `UserError`.
        """
        self.release()
        if changes := plan_changes(self.spec, self.bus, replace_limits):
            with back_up_changes(self.spec.identity, self.settings.port, changes) as path:
                report(f"Changing EEPROM values. {describe_changes(changes)} The old values are saved in {path}.")
                for change in changes:
                    self.bus.write(change.servo_id, change.target, change.new_value)
        for joint in self.servos:
            for option in CONTROL_TABLES[joint.servo].volatile_options:
                if (value := self.bus.read(joint.id, option.register)) != option.value:
                    report(f"Servo {joint.id}: {option.name} {value} -> {option.value}.")
                    self.bus.write(joint.id, option.register, option.value)

    def enable_torque(self) -> None:
        """Set the limits and a goal at the current position, then enable the joints. Call after `configure`."""
        for state in self.read():
            if state.errors:
                self._reboot(state.id, state.errors)
        states = self.read()
        for state in states:
            if state.errors:
                raise SpoiledStep(f"Servo {state.id} still {describe_errors(state)}")
        self._goal_ticks, self._speed_limits = {}, self._get_default_speed_limits()
        for servo, state in zip(self.servos, states, strict=True):
            if servo.is_passive:
                self._write_registers(servo, self._get_limits(servo))
            else:
                self.enable_servo(servo, state.angle_deg)
        self.is_torque_enabled, self._resend_count = True, 0

    def enable_servo(self, servo: WiredServo, goal_deg: float) -> None:
        """Set the limits of `servo` and the goal `goal_deg`, then enable its torque."""
        table, limits = CONTROL_TABLES[servo.servo], self._get_limits(servo)
        goal = self._goal_ticks[servo.id] = _clip_to_ticks(servo, goal_deg)
        self._write_registers(servo, limits)
        # Verify the goal only with torque on: until then, it may track the present position.
        self.bus.send(servo.id, table.goal, goal)
        # Write the limits again, in case enabling torque reset them.
        self._write_registers(servo, {table.torque_enable: 1, **limits, table.goal: goal})

    def disable_servo(self, servo: WiredServo) -> None:
        """Disable the torque of the passive `servo`."""
        self.bus.write(servo.id, CONTROL_TABLES[servo.servo].torque_enable, 0)
        self._goal_ticks.pop(servo.id, None)

    def set_speed_limits(self, speeds_deg_s: Sequence[float]) -> None:
        """Set the speed [joints] at which each servo's set point approaches its goal."""
        for joint, speed_deg_s in zip(self.joints, speeds_deg_s, strict=True):
            self._speed_limits[joint.id] = speed = _to_speed_units(joint, speed_deg_s)
            self.bus.write(joint.id, CONTROL_TABLES[joint.servo].speed_limit, speed)

    def read_max_speeds_deg_s(self) -> list[float]:
        """Return the Velocity Limit [joints] that each X-series servo stores."""
        replies = self.bus.read_all([joint.id for joint in self.joints], VELOCITY_LIMIT.register)
        limits = (int.from_bytes(replies[joint.id].data, "little") for joint in self.joints)
        return [limit / VELOCITY_LIMIT.counts_per_unit for limit in limits]

    def release(self) -> None:
        """Disable torque. Raise `SpoiledStep` unless every servo confirms."""
        self.is_torque_enabled = False
        try:
            disable_torque(self.bus, {joint.id: joint.servo for joint in self.servos})
        except RigFault as fault:
            raise SpoiledStep(str(fault)) from None

    def set_goals(self, goals_deg: Sequence[float]) -> list[float]:
        """Send `goals_deg` [joints] and return them as sent: clipped and quantized. Call directly after `poll`."""
        for joint, goal_deg in zip(self.joints, goals_deg, strict=True):
            self._goal_ticks[joint.id] = _clip_to_ticks(joint, goal_deg)
        self._send_goals()
        return [joint.to_angle_deg(self._goal_ticks[joint.id]) for joint in self.joints]

    def is_ready(self, states: Sequence[ServoState]) -> bool:
        """Return whether all `states` have their limits, no hardware error, and torque exactly where it was enabled."""
        return all(
            state.has_limits and not state.errors and state.is_torque_on == (state.id in self._goal_ticks)
            for state in states
        )

    def poll(self) -> list[ServoState]:
        """Read the states, check errors and limits, and resend lost goals."""
        states = self.read()
        for state in states:
            if state.errors and state.is_torque_on:  # The servo's Shutdown mask excludes this error.
                raise SpoiledStep(f"Servo {state.id} {describe_errors(state)}")
            if state.errors:
                advice = get_error_advice(state.errors)
                raise SpoiledStep(f"Servo {state.id} shut down ({', '.join(state.errors)}). {advice}")
            # A restart restores full torque and speed, so the servo must not receive another goal.
            if not self.is_ready([state]):
                self.counts["servo_restarts"] += 1
                raise SpoiledStep(f"Servo {state.id} restarted: check its power.")
        stale_goal_ids = [
            state.id for state in states if state.goal_ticks != self._goal_ticks.get(state.id, state.goal_ticks)
        ]
        self._resend_count = self._resend_count + 1 if stale_goal_ids else 0
        if self._resend_count > MAX_GOAL_RESENDS:
            raise SpoiledStep(
                f"Servo {stale_goal_ids[0]} did not accept its goal position after {MAX_GOAL_RESENDS} resends. Check "
                "its cable."
            )
        if stale_goal_ids:
            self.counts["goal_resends"] += 1
            self._send_goals()
        return states

    def _send_goals(self) -> None:
        for joints in self._groups.values():
            goals = {joint.id: self._goal_ticks[joint.id] for joint in joints if joint.id in self._goal_ticks}
            self.bus.send_all(CONTROL_TABLES[joints[0].servo].goal, goals)

    def _write_registers(self, joint: WiredServo, values: dict[Register, int]) -> None:
        for register, value in values.items():
            self.bus.write(joint.id, register, value)

    def _reboot(self, servo_id: int, errors: list[str]) -> None:
        """Clear `errors`, which only a reboot does. A voltage drop shuts an XL330 down but implies no wear."""
        if errors != ["voltage"]:
            if self._reboot_counts[servo_id] >= self.settings.safety.max_reboots:
                raise RigFault(
                    f"Servo {servo_id} shut down ({', '.join(errors)}) after {self._reboot_counts[servo_id]} reboots. "
                    f"{get_error_advice(errors)}"
                )
            self._reboot_counts[servo_id] += 1
        self.counts["servo_reboots"] += 1
        self.bus.reboot(servo_id)

    def _get_default_speed_limits(self) -> dict[int, int]:
        return {servo.id: _to_speed_units(servo, servo.speed_deg_s) for servo in self.servos}

    def _get_limits(self, joint: WiredServo) -> dict[Register, int]:
        table = CONTROL_TABLES[joint.servo]
        torque = max(1, round(joint.torque_fraction * table.full_torque))
        return {table.torque_limit: torque, table.speed_limit: self._speed_limits[joint.id]}

    def _decode_state(self, joint: WiredServo, block: bytes) -> ServoState:
        table = CONTROL_TABLES[joint.servo]
        block_address = table.status.address
        # With torque off, an X-series servo reports a multi-turn position.
        ticks = c_int32(table.position.decode(block, block_address)).value
        if not joint.is_passive:
            ticks %= SERVO_MODELS[joint.servo].max_tick + 1
        limits = self._get_limits(joint)
        return ServoState(
            id=joint.id,
            angle_deg=joint.to_angle_deg(ticks),
            load=joint.sign * table.decode_load(table.load.decode(block, block_address)),
            voltage_v=table.voltage.decode(block, block_address) / 10,
            temperature_c=table.temperature.decode(block, block_address),
            errors=table.decode_errors(table.errors.decode(block, block_address)),
            goal_ticks=table.goal.decode(block, block_address),
            is_torque_on=table.torque_enable.decode(block, block_address) == 1,
            has_limits=all(register.decode(block, block_address) == limit for register, limit in limits.items()),
        )


def _to_speed_units(joint: WiredServo, speed_deg_s: float) -> int:
    """Return at least 1, since 0 means unlimited."""
    return max(1, round(speed_deg_s / CONTROL_TABLES[joint.servo].deg_s_per_speed_unit))


def _clip_to_ticks(joint: WiredServo, angle_deg: float) -> int:
    low_deg, high_deg = joint.range_deg
    return joint.to_ticks(min(max(angle_deg, low_deg), high_deg))
