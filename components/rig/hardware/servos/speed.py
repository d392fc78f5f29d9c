"""Torque and speed limits. On the X series, the torque limit caps the duty cycle and therefore also the speed."""

import math
from collections.abc import Iterable

from ...gripper_spec import GripperSpec
from ...servo_models import SERVO_MODELS, ServoName
from ..wiring import WiredServo
from .tables import CONTROL_TABLES

TORQUE_MARGIN = 1.1
"""Margin for acceleration and for a supply voltage below the data sheet's."""
MAX_TORQUE_NM = SERVO_MODELS["XL-320"].stall_torque_nm
"""The highest torque that the paper's parts are exposed to. No default or advice exceeds it."""


def get_torque_cap(models: Iterable[ServoName]) -> float:
    """Return the largest `torque_fraction`, to three decimals, that keeps all `models` within `MAX_TORQUE_NM`."""
    strongest_nm = max(SERVO_MODELS[model].stall_torque_nm for model in models)
    return min(1, math.floor(1000 * MAX_TORQUE_NM / strongest_nm) / 1000)


def get_torque_advice(spec: GripperSpec) -> str:
    """Return a sentence on whether `motion.torque_fraction` of `spec` may be raised."""
    cap = get_torque_cap(joint.servo for joint in spec.joints)
    if spec.motion.torque_fraction < cap:
        return f"motion.torque_fraction may be raised to {cap:g} at most."
    return f"Do not raise motion.torque_fraction: {cap:g} is the cap for these servos."


def compute_required_torque(model: ServoName, speed_deg_s: float) -> float:
    """Return the fraction of stall torque that `model` needs to reach `speed_deg_s`.

    It is 0 for an XL-320, whose manual does not state that the torque limit caps the speed.
    """
    if not CONTROL_TABLES[model].pwm_limit:
        return 0
    return TORQUE_MARGIN * (speed_deg_s / SERVO_MODELS[model].no_load_deg_s + _get_friction_fraction(model))


def compute_max_speed_deg_s(model: ServoName, torque_fraction: float) -> float:
    """Return the speed that an X-series `model` reaches at `torque_fraction`."""
    return max(0, torque_fraction / TORQUE_MARGIN - _get_friction_fraction(model)) * SERVO_MODELS[model].no_load_deg_s


def describe_speed_problem(model: ServoName, spec: GripperSpec) -> str | None:
    """Return a warning if, by its data sheet, `model` cannot reach `motion.speed_deg_s`; otherwise None."""
    motion = spec.motion
    required_fraction = compute_required_torque(model, motion.speed_deg_s)
    if _is_speed_reachable(model, motion.speed_deg_s, motion.torque_fraction):
        return None
    reachable_deg_s = math.floor(compute_max_speed_deg_s(model, motion.torque_fraction))
    if round(required_fraction, 2) > get_torque_cap(joint.servo for joint in spec.joints):
        return (
            f"An {model} cannot reach {motion.speed_deg_s:g} deg/s within the torque cap of {MAX_TORQUE_NM:g} Nm. "
            f"Lower motion.speed_deg_s: the current torque limit allows {reachable_deg_s} deg/s."
        )
    return (
        f"An {model} needs a motion.torque_fraction of {required_fraction:.2f} to reach {motion.speed_deg_s:g} deg/s, "
        f"because the torque limit also caps its speed. Raise it from {motion.torque_fraction:g}, or lower "
        "motion.speed_deg_s."
    )


def describe_streaming_speed_problem(servo: WiredServo) -> str | None:
    """Return a warning if `servo`, on a rig with `model:`, cannot reach its speed. No torque is recommended."""
    if _is_speed_reachable(servo.servo, servo.speed_deg_s, servo.torque_fraction):
        return None
    stall_nm = SERVO_MODELS[servo.servo].stall_torque_nm
    required_fraction = compute_required_torque(servo.servo, servo.speed_deg_s)
    requirement = (
        f"takes a motion.torque_fraction of {required_fraction:.2f}, at which a blocked joint applies "
        f"{required_fraction * stall_nm:.1f} Nm"
        if required_fraction <= 1
        else "exceeds this servo's top speed"
    )
    return (
        f"An {servo.servo} reaches {math.floor(compute_max_speed_deg_s(servo.servo, servo.torque_fraction))} deg/s at "
        f"its torque limit of {servo.torque_fraction * stall_nm:.2f} Nm, which also caps its speed. Lower "
        f"motion.speed_deg_s: {servo.speed_deg_s:g} deg/s {requirement}."
    )


def _is_speed_reachable(model: ServoName, speed_deg_s: float, torque_fraction: float) -> bool:
    return torque_fraction * TORQUE_MARGIN**2 >= compute_required_torque(model, speed_deg_s)


def _get_friction_fraction(model: ServoName) -> float:
    return SERVO_MODELS[model].motor.friction_nm / SERVO_MODELS[model].stall_torque_nm
