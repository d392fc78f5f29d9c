"""The keys of a rig file with `model:` that describe its Dynamixel servos, and the servos that they imply."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field

from ...config import Config
from ..servo_models import PERIOD_S, SERVO_MODELS, ServoMounting, ServoName
from .settings import Baud, ClockName, SafetySettings

if TYPE_CHECKING:
    from ..model_spec import ModelRigSpec

DEFAULT_TORQUE_NM = 1.0
DEFAULT_TORQUE_FRACTION = 0.5
"""Without `motion.torque_fraction`, each servo gets the lower of these two limits."""
HINGE_START_RANGE_DEG = 60
"""A reset leaves an object on a hinge within this angle of zero."""


class ServoWiring(Config):
    """The servo of a joint. `servo` and `id` are required only with `hardware:`."""

    servo: ServoName | None = None
    """The servo's model."""
    id: int | None = Field(None, ge=0, le=252)
    """The servo's id on the bus."""
    sign: Literal[1, -1] = 1
    """-1 if the servo's position decreases as the model's angle increases."""
    offset_deg: float = Field(-180, ge=-1080, le=1080)
    """Joint angle = sign x servo angle + offset. The model's zero is mid-travel at -180, or at 180 with sign -1."""


class BusSettings(Config):
    """The servo port, parking and safety limits of a physical rig."""

    port: Path
    """Serial port of the servo bus. A path under /dev/serial/by-id is stable across reconnects."""
    baud: Baud = 1000000
    park: bool = True
    """Move a robot that would fall to a resting pose before torque is disabled. false disables torque in any pose."""
    park_deg: dict[str, float] | None = None
    """The resting pose by joint name; other joints keep home_deg. null derives it from the model, if one is needed."""
    clock: ClockName = "wall"
    """Time source. `bus` counts each servo read as 20 ms and never sleeps: only for a fast emulator."""
    safety: SafetySettings = SafetySettings()

    def resolve_paths(self, directory: Path) -> Self:
        """Return a copy with `port` relative to `directory` made absolute."""
        return self.model_copy(update={"port": directory.absolute() / self.port.expanduser()})


@dataclass(frozen=True)
class WiredServo(ServoMounting):
    """One servo on the bus of any rig, with its limits. The fields have the names of the rig file's keys."""

    servo: ServoName
    id: int
    sign: int
    offset_deg: float
    range_deg: tuple[float, float]
    speed_deg_s: float
    torque_fraction: float
    is_passive: bool = False
    """It measures the object over any number of revolutions, and has torque only during a reset."""


def list_model_servos(spec: ModelRigSpec) -> list[WiredServo]:
    """Return the servos of the joints of `spec`, followed by the object's. All must have `servo` and `id`."""

    def create_servo(wiring: ServoWiring, range_deg: tuple[float, float], is_passive: bool) -> WiredServo:
        assert wiring.servo is not None
        assert wiring.id is not None
        default = min(DEFAULT_TORQUE_FRACTION, DEFAULT_TORQUE_NM / SERVO_MODELS[wiring.servo].stall_torque_nm)
        torque_fraction = spec.motion.torque_fraction or default
        return WiredServo(
            servo=wiring.servo,
            id=wiring.id,
            sign=wiring.sign,
            offset_deg=wiring.offset_deg,
            range_deg=range_deg,
            speed_deg_s=spec.motion.speed_deg_s,
            torque_fraction=min(torque_fraction, default) if is_passive else torque_fraction,
            is_passive=is_passive,
        )

    return [
        *(create_servo(joint, joint.range_deg, False) for joint in spec.joints),
        create_servo(spec.object, (-HINGE_START_RANGE_DEG, HINGE_START_RANGE_DEG), True),
    ]


def list_wiring_errors(spec: ModelRigSpec) -> list[str]:
    """Return each reason why the built-in hardware cannot control `spec`. A rig without `hardware:` has none."""
    if spec.hardware is None:
        return []
    if not spec.object.is_hinged:
        return [
            f"hardware: cannot measure the free body {spec.object.body!r}, only an object on a servo's shaft. "
            "Replace it with a driver: that returns the body's pose"
        ]
    labels = [*(f"joint {name!r}" for name in spec.joint_names), "object"]
    wirings: list[ServoWiring] = [*spec.joints, spec.object]
    if unwired := [
        label for label, wiring in zip(labels, wirings, strict=True) if wiring.servo is None or wiring.id is None
    ]:
        return [f"hardware: requires the keys servo and id in {', '.join(unwired)}"]
    servos, errors = list_model_servos(spec), _list_setting_errors(spec, spec.hardware)
    servo_ids = [servo.id for servo in servos]
    errors += [f"servo id {id_} is used twice" for id_ in dict.fromkeys(servo_ids) if servo_ids.count(id_) > 1]
    for label, servo in zip(labels, servos, strict=True):
        if servo.servo == "XL-320":
            errors.append(f"{label} has an XL-320, which hardware: supports only on a planar gripper. Use a driver:")
        elif error := servo.find_travel_error():
            errors.append(f"{label}: {error.replace('range_deg', 'its start range') if servo.is_passive else error}")
    return errors


def _list_setting_errors(spec: ModelRigSpec, hardware: BusSettings) -> list[str]:
    errors, ranges_deg = [], {joint.name: joint.range_deg for joint in spec.joints}
    for name, angle_deg in (hardware.park_deg or {}).items():
        if name not in ranges_deg:
            errors.append(f"hardware.park_deg names {name!r}, which joints does not list")
        elif not ranges_deg[name][0] <= angle_deg <= ranges_deg[name][1]:
            errors.append(f"hardware.park_deg {angle_deg:g} lies outside the range_deg of joint {name!r}")
    if hardware.park_deg is not None and not hardware.park:
        errors.append("hardware.park_deg is set, but hardware.park is false: remove one")
    cycle_count = spec.control_period_s / PERIOD_S
    if hardware.clock == "bus" and not math.isclose(cycle_count, round(cycle_count)):
        errors.append(f"hardware.clock: bus requires a control_period_s that is a multiple of {PERIOD_S:g}")
    return errors
