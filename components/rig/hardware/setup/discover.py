"""Discovery of serial ports and servos, and assignment of servo ids."""

from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from serial.tools.list_ports import comports

from ....errors import UserError
from ...protocol import SpoiledStep
from ...servo_models import ServoName
from ..servos.bus import DeviceLock, ServoBus, format_servo_ids
from ..servos.eeprom import EepromChange, back_up_changes
from ..servos.release import disable_torque
from ..servos.tables import CONTROL_TABLES, MODEL_NAMES
from ..settings import Baud

DEVICES = Path("/dev")
BAUDS: tuple[Baud, ...] = (1000000, 57600, 115200, 2000000, 3000000, 4000000)
"""In order of likelihood. 9600 is omitted: it is too slow for control and takes seconds to scan."""
NO_SERVO_ADVICE = (
    "Check the power supply and cables. New servos all have id 1: connect each alone and run `griplab rig assign`."
)


class DiscoveredServos(NamedTuple):
    """The servo models by id on one port and baud rate."""

    port: Path
    baud: Baud
    servos: dict[int, ServoName]


def get_stable_port_name(device: Path, link_directory: Path) -> Path:
    """Return the by-id, else by-path, link to `device` in `link_directory`. Without one, return `device`."""
    links = [*sorted(link_directory.glob("by-id/*")), *sorted(link_directory.glob("by-path/*"))]
    return next((link for link in links if link.resolve() == device.absolute()), device)


def list_usb_ports() -> list[Path]:
    """Return the device paths of all USB serial ports."""
    return [Path(port.device) for port in sorted(comports()) if port.vid is not None]


def scan_bus(lock: DeviceLock, baud: Baud) -> dict[int, ServoName]:
    """Return the supported servo models that reply at `baud`, by id."""
    with closing(ServoBus(lock, baud)) as bus:
        model_numbers = {servo_id: bus.ping(servo_id) or bus.ping(servo_id) or 0 for servo_id in bus.scan()}
    return {
        servo_id: MODEL_NAMES[model_number]
        for servo_id, model_number in model_numbers.items()
        if model_number in MODEL_NAMES
    }


def find_servos(port: Path | None, bauds: Sequence[Baud] = BAUDS) -> DiscoveredServos:
    """Scan `port`, or all USB ports, and return the first match in `bauds`. Raise `UserError` if there is none."""
    ports = [port] if port else list_usb_ports()
    if not ports:
        raise UserError("Found no USB serial port. Plug in the servos' adapter, or name its port with --port.")
    problems = []
    for path in ports:
        try:
            with closing(DeviceLock(path)) as lock:
                for baud in bauds:
                    if servos := scan_bus(lock, baud):
                        return DiscoveredServos(get_stable_port_name(path, DEVICES / "serial"), baud, servos)
            problems.append(f"No supported servo replies on {path}. {NO_SERVO_ADVICE}")
        except UserError as error:
            problems.append(str(error))
    raise UserError(" ".join(problems))


def release_discovered_servos(port: Path) -> list[int]:
    """Disable torque in all servos that reply on `port`, and return their ids."""
    discovered = find_servos(port)
    with closing(DeviceLock(port)) as lock, closing(ServoBus(lock, discovered.baud)) as bus:
        disable_torque(bus, discovered.servos)
    return list(discovered.servos)


def assign_id(port: Path | None, new_id: int, baud: Baud, report: Callable[[str], None]) -> DiscoveredServos:
    """Set `new_id` and `baud` on the only connected servo. `report` receives a message with the backup's path.

    Raises:
        UserError: A value is unsupported, there is not exactly one servo, or the servo does not confirm the change.
    """
    if not 0 <= new_id <= 252:
        raise UserError(f"The servo id must be between 0 and 252, not {new_id}.")
    discovered = find_servos(port)
    if len(discovered.servos) > 1:
        raise UserError(
            f"Found {format_servo_ids(list(discovered.servos))}. Connect only the one that gets id {new_id}."
        )
    [(old_id, model)] = discovered.servos.items()
    table = CONTROL_TABLES[model]
    if baud not in table.bauds:
        raise UserError(f"An {model} cannot run at {baud} baud. Choose from: {', '.join(map(str, table.bauds))}.")
    changes = [
        EepromChange(servo_id=old_id, model=model, name=name, **register._asdict(), old_value=old, new_value=new)
        for name, register, old, new in [
            ("ID", table.id, old_id, new_id),
            ("Baud Rate", table.baud, table.bauds.index(discovered.baud), table.bauds.index(baud)),
        ]
    ]
    try:
        with closing(DeviceLock(discovered.port)) as lock, back_up_changes(None, discovered.port, changes) as path:
            report(f"The servo's old id and baud rate are saved in {path}.")
            with closing(ServoBus(lock, discovered.baud)) as bus:
                disable_torque(bus, discovered.servos)  # The EEPROM is locked while torque is on.
                bus.send(old_id, table.id, new_id)
                bus.read(new_id, table.id)
                bus.send(new_id, table.baud, table.bauds.index(baud))
            with closing(ServoBus(lock, baud)) as bus:
                bus.read(new_id, table.id)
    except SpoiledStep as error:
        raise UserError(f"The servo did not confirm id {new_id} at {baud} baud. {error} Then try again.") from None
    return DiscoveredServos(discovered.port, baud, {new_id: model})
