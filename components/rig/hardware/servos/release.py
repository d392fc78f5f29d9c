"""Torque release, which must work in any state of the rig. This module must not import heavy packages."""

import shlex
from collections.abc import Mapping
from contextlib import closing

from ...protocol import RigFault
from ...servo_models import ServoName
from ...spec import RigSpec
from ..timing import iterate_attempts
from .bus import DeviceLock, ServoBus, format_servo_ids
from .layout import get_bus_settings, list_servos
from .tables import CONTROL_TABLES, MODEL_NAMES


def disable_torque(bus: ServoBus, models: Mapping[int, ServoName]) -> None:
    """Disable torque in the servos of `models` (by id), and raise `RigFault` unless every one confirms.

    Stop requests do not interrupt it, and an unresponsive servo does not delay the others.
    """
    pending = dict(models)
    for _ in iterate_attempts(bus.timeout_s):
        for register in {CONTROL_TABLES[model].torque_enable for model in pending.values()}:
            bus.send_all(
                register,
                {servo_id: 0 for servo_id, model in pending.items() if CONTROL_TABLES[model].torque_enable == register},
            )
        for servo_id in list(pending):
            # Use the reported model, so that a wrong model in the rig file cannot cause a false confirmation.
            if model := MODEL_NAMES.get(bus.ping(servo_id) or 0):
                pending[servo_id] = model
                reply = bus.try_read(servo_id, CONTROL_TABLES[model].torque_enable)
                if reply and reply.data == b"\0":
                    del pending[servo_id]
        if not pending:
            return
    raise RigFault(
        f"Torque may still be on in {format_servo_ids(list(pending))}: cut the power, or run `griplab rig release "
        f"--port {shlex.quote(str(bus.lock.path))}` after fixing the fault. {bus.describe_no_response(list(pending))}"
    )


def release_rig(spec: RigSpec, lock: DeviceLock) -> None:
    """Open the bus under `lock` and disable torque in all servos of `spec`. Raise `RigFault` if unconfirmed."""
    hardware = get_bus_settings(spec)
    with closing(ServoBus(lock, hardware.baud, hardware.safety.patience_s)) as bus:
        disable_torque(bus, {servo.id: servo.servo for servo in list_servos(spec)})
