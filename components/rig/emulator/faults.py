"""The faults that can be injected into the emulator."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from ...config import Config, validate_config

Probability = Annotated[float, Field(ge=0, le=1)]
Ids = tuple[int, ...]
UNDERSHOOT_TICKS = 6


class Faults(Config):
    """Injectable faults. Each persists until changed, except the one-shot faults at the end.

    `Probability` fields apply per packet or frame. `Ids` fields list servo IDs, except `hidden` (marker IDs).
    """

    lost_replies: Probability = 0
    bad_crc: Probability = 0
    late_replies: Probability = 0
    stale_replies: Probability = 0
    """Replies are delayed, in order, until after later requests."""
    empty_replies: Probability = 0
    lost_goals: Probability = 0
    corrupt_sync_reads: bool = False
    silent: Ids = ()
    rejecting: Ids = ()
    """These servos answer every request with Result Fail."""
    alert: Ids = ()
    encoder_error: Ids = ()
    electrical_shock: Ids = ()
    short: Ids = ()
    """These servos stop `UNDERSHOOT_TICKS` before their goal."""
    blocked: Ids = ()
    unplugged: bool = False
    supply_v: NonNegativeFloat | None = None
    room_c: float = Field(25, ge=0, le=100)
    """The ambient temperature."""

    hidden: Ids = ()
    extra_markers: tuple[Annotated[int, Field(ge=0, lt=30)], ...] = Field((), max_length=4)
    queued_frames: int = Field(1, ge=0, le=30)
    empty_frames: Probability = 0
    frozen: bool = False
    stream_lost: bool = False
    frame_scale: float = Field(1, ge=0.25, le=2)
    camera_tilt_deg: tuple[float, float, float] = (4, -3, 2)
    camera_shift_mm: tuple[float, float] = (0, 0)
    show_board: bool = False

    cube_stuck: bool = False

    # One-shot faults, triggered on injection.
    power_cycle: Ids = ()
    voltage_dip: Ids = ()
    overload: Ids = ()
    heat: Ids = ()
    brief_frames: NonNegativeInt = 0
    """If set, `hidden`, `extra_markers` and `frozen` end after this many frames."""

    def with_changes(self, changes: dict[str, object]) -> Faults:
        """Return a copy with `changes` applied. Raise UserError for an unknown fault or an invalid value."""
        return validate_config(Faults, dict(self) | changes, "Fault")
