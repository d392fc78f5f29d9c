"""The servo bus of either kind of rig: its settings and its servos."""

from ....errors import UserError
from ...gripper_spec import GripperSpec
from ...spec import RigSpec
from ..settings import HardwareSettings
from ..wiring import BusSettings, WiredServo, list_model_servos


def get_bus_settings(spec: RigSpec) -> HardwareSettings | BusSettings:
    """Return the `hardware` section of `spec`. Raise UserError if there is none."""
    if isinstance(spec, GripperSpec):
        return spec.required_hardware
    if spec.hardware is None:
        raise UserError(
            f"The rig {spec.name!r} is a twin. Add `hardware: {{port: PATH}}` and the `servo` and `id` of each joint "
            "and the object, or a `driver:`."
        )
    return spec.hardware


def list_servos(spec: RigSpec) -> list[WiredServo]:
    """Return the servos of `spec`: one per joint in order, then the object's if it has one."""
    if not isinstance(spec, GripperSpec):
        return list_model_servos(spec)
    limits = spec.motion.speed_deg_s, spec.motion.torque_fraction
    return [
        WiredServo(joint.servo, joint.id, joint.sign, joint.offset_deg, joint.range_deg, *limits)
        for joint in spec.joints
    ]
