"""Planning and backup of the EEPROM changes that a rig file requires.

A change may not exceed a limit that the servo's owner stored. Backups are per user, since workspaces share a rig.
"""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import c_int32
from datetime import UTC, datetime
from itertools import groupby
from pathlib import Path

from pydantic import BaseModel, ValidationError

from ....errors import UserError
from ....files import write_atomically
from ...connection import RigIdentity
from ...servo_models import SERVO_MODELS, ServoName
from ...spec import RigSpec
from ..wiring import WiredServo
from .bus import ServoBus
from .layout import get_bus_settings, list_servos
from .tables import CONTROL_TABLES, HOMING_OFFSET, MAX_HOMING_OFFSET, Register


class EepromChange(BaseModel, frozen=True):
    """One register write, with the value that it replaces."""

    servo_id: int
    model: ServoName
    name: str
    address: int
    size: int
    old_value: int
    new_value: int
    owner_limit: int | None = None
    """For a limit register: the bound that the servo's owner set, which later values must respect too."""
    is_confirmed: bool = False
    """Whether the servo read back `new_value`. Otherwise it may hold either value."""

    @property
    def target(self) -> Register:
        """The register to write."""
        return Register(self.address, self.size)


class EepromBackup(BaseModel, frozen=True):
    """The content of one backup file."""

    rig: RigIdentity | None
    port: Path
    changes: list[EepromChange]


def get_backup_directory() -> Path:
    """Return the user's backup directory under `XDG_STATE_HOME`."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state", "griplab", "eeprom")


@contextmanager
def back_up_changes(rig: RigIdentity | None, port: Path, changes: Sequence[EepromChange]) -> Iterator[Path]:
    """Sync `changes` to disk and yield the file's path. The block writes them, and on success they are confirmed."""
    path = get_backup_directory() / f"{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}.json"

    def save_backup(is_confirmed: bool) -> None:
        marked_changes = [change.model_copy(update={"is_confirmed": is_confirmed}) for change in changes]
        backup = EepromBackup(rig=rig, port=port.absolute(), changes=marked_changes)
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(backup.model_dump_json(indent=2), encoding="utf-8")

    try:
        save_backup(is_confirmed=False)
    except OSError as error:
        raise UserError(
            f"Cannot save the servos' EEPROM values in {path.parent}: {error.strerror}. No value was changed. "
            "Make that directory writable, or set XDG_STATE_HOME."
        ) from None
    yield path
    with suppress(OSError):  # The old values are on disk already.
        save_backup(is_confirmed=True)


def load_changes(rig: RigIdentity | None, port: Path) -> list[EepromChange]:
    """Return the changes saved for `rig` or on `port`, newest first. Either may have been renamed since."""
    changes = []
    for path in sorted(get_backup_directory().glob("[0-9]*.json"), reverse=True):
        try:
            backup = EepromBackup.model_validate_json(path.read_bytes())
        except OSError, ValidationError:
            continue  # Fail safe: without its record, a stored limit counts as the owner's.
        if backup.rig == rig or backup.port == port.absolute():
            changes += backup.changes
    return changes


def plan_changes(spec: RigSpec, bus: ServoBus, replace_limits: bool = False) -> list[EepromChange]:
    """Read every servo's EEPROM and return the changes that `spec` requires, in write order.

    Raises:
        UserError: `spec` exceeds a limit that the owner stored, and `replace_limits` is false.
    """
    history = load_changes(spec.identity, get_bus_settings(spec).port)
    changes, conflicts = [], []
    for joint in list_servos(spec):
        eeprom = bus.read_confirmed(joint.id, CONTROL_TABLES[joint.servo].eeprom)
        planner = _ServoPlanner(joint, eeprom, history, replace_limits)
        # Limits first: if a write fails, the Homing Offset that they refer to is still stored.
        changes += [*planner.plan_position_limits(), *planner.plan_motion_limits(), *planner.plan_options()]
        conflicts += planner.conflicts
    if conflicts:
        raise UserError(
            f"{' '.join(conflicts)} No stored value was changed. If you did not set these limits (griplab 0.4.0 kept "
            "no record of those that it wrote), run `griplab rig check` on this rig file once with --replace-limits."
        )
    return [change for change in changes if change.new_value != change.old_value]


def describe_changes(changes: list[EepromChange]) -> str:
    """Format `changes` as one sentence per servo."""
    return " ".join(
        f"Servo {servo_id}: {', '.join(f'{change.name} {change.old_value} -> {change.new_value}' for change in group)}."
        for servo_id, group in groupby(changes, lambda change: change.servo_id)
    )


class _ServoPlanner:
    """Plans one servo's changes and collects its conflicts with the owner's limits."""

    def __init__(self, joint: WiredServo, eeprom: bytes, history: list[EepromChange], replace_limits: bool) -> None:
        self._joint, self._table = joint, CONTROL_TABLES[joint.servo]
        self._eeprom, self._replace_limits = eeprom, replace_limits
        self._history = [change for change in history if (change.servo_id, change.model) == (joint.id, joint.servo)]
        self.conflicts: list[str] = []

    def plan_position_limits(self) -> Iterator[EepromChange]:
        joint, table = self._joint, self._table
        offset = self._get_stored_value(HOMING_OFFSET.register) if HOMING_OFFSET in table.options else 0
        offset = offset if abs(offset) <= MAX_HOMING_OFFSET else 0
        max_tick = SERVO_MODELS[joint.servo].max_tick
        # Clearing the Homing Offset can move a limit on the shaft, so it must hold both with and without the offset.
        owner_low = self._get_owner_limit(table.min_position, 0, margin=max(0, -offset))
        owner_high = self._get_owner_limit(table.max_position, max_tick, margin=min(0, -offset))
        low, high = sorted(joint.to_ticks(end_deg) for end_deg in joint.range_deg)
        if low < owner_low or high > owner_high:
            low_deg, high_deg = sorted(joint.to_angle_deg(ticks) for ticks in (owner_low, owner_high))
            keys = "the object's start range" if joint.is_passive else "range_deg"
            advice = "Widen them: they keep the object" if joint.is_passive else "Keep its range_deg and home_deg"
            self.conflicts.append(
                f"Servo {joint.id} stores position limits of {owner_low} to {owner_high} ticks"
                f"{f' (allowing for its Homing Offset of {offset})' if offset else ''}, but {keys} spans {low} to "
                f"{high}. {advice} within [{low_deg:.2f}, {high_deg:.2f}]."
            )
        yield self._create_change("Min Position Limit", table.min_position, low, owner_low)
        yield self._create_change("Max Position Limit", table.max_position, high, owner_high)

    def plan_motion_limits(self) -> Iterator[EepromChange]:
        for limit in self._table.motion_limits:
            required = max(1, round(getattr(self._joint, limit.motion_key) * limit.counts_per_unit))
            owner_limit = self._get_owner_limit(limit.register, max(required, limit.factory_value))
            if required > owner_limit:
                allowed = math.floor(1000 * owner_limit / limit.counts_per_unit) / 1000
                self.conflicts.append(
                    f"Servo {self._joint.id} stores a {limit.name} of {owner_limit}, but motion.{limit.motion_key} "
                    f"requires {required}. Lower that to {allowed:g} or less."
                )
            yield self._create_change(
                limit.name, limit.register, max(required, self._get_stored_value(limit.register)), owner_limit
            )

    def plan_options(self) -> Iterator[EepromChange]:
        for option in self._table.options:
            if self._get_stored_value(self._table.firmware) >= option.since_firmware:
                value = self._get_stored_value(option.register) & option.preserved_bits | option.value
                yield self._create_change(option.name, option.register, value)

    def _get_owner_limit(self, register: Register, unrestricted: int, margin: int = 0) -> int:
        """Return the stored value plus `margin`, or the backed-up owner's limit if griplab wrote that value."""
        stored = self._get_stored_value(register)
        if self._replace_limits or stored == unrestricted:
            return unrestricted
        for change in (change for change in self._history if change.target == register):
            if stored == change.new_value and change.owner_limit is not None:
                return change.owner_limit
            if change.is_confirmed or stored != change.old_value:  # Otherwise that write failed.
                break
        return stored + margin

    def _get_stored_value(self, register: Register) -> int:
        return c_int32(register.decode(self._eeprom)).value

    def _create_change(self, name: str, register: Register, value: int, owner_limit: int | None = None) -> EepromChange:
        return EepromChange(
            servo_id=self._joint.id,
            model=self._joint.servo,
            name=name,
            address=register.address,
            size=register.size,
            old_value=self._get_stored_value(register),
            new_value=value,
            owner_limit=owner_limit,
        )
