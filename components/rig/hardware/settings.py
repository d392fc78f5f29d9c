"""The `hardware:` section of a rig file."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Discriminator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    Tag,
    field_serializer,
    field_validator,
    model_validator,
)

from ...config import Config

Pixels = Annotated[int, Field(ge=16, le=10_000)]
Baud = Literal[9600, 57600, 115200, 1000000, 2000000, 3000000, 4000000]
ClockName = Literal["wall", "bus"]
DEFAULT_FRAME_SIZE = (1280, 960)
DICTIONARY_PATTERN = r"^DICT_([4-7]X[4-7]_\d+|APRILTAG_\d+[hH]\d+|ARUCO_\w+)$"
SECRET_PATTERN = re.compile(r"(?is)[?#].*|/[^/?]*(pass|pwd|token|key)[^/?]*=.*")


def redact_url(camera: int | str) -> int | str:
    """Remove the credentials, the query and any password in the path from a stream URL.

    A URL parser is not sufficient, because users paste passwords with unescaped `#`, `/`, `?` and `@`.
    """
    scheme, is_url, remainder = str(camera).partition("://")
    if not is_url:
        return camera
    credentials, _, location = remainder.rpartition("@")
    if SECRET_PATTERN.search(credentials) and "=" in credentials:
        location = "hidden"  # The @ may belong to a password in the query, so no part is known to be safe.
    return f"{scheme}://{SECRET_PATTERN.sub('', location)}"


class Intrinsics(Config):
    """Pinhole camera intrinsics in pixels, with OpenCV's distortion coefficients."""

    fx: PositiveFloat
    fy: PositiveFloat
    cx: PositiveFloat
    cy: PositiveFloat
    distortion: tuple[float, ...]
    image_size: tuple[Pixels, Pixels] | None = None

    @field_validator("distortion")
    @classmethod
    def _validate_distortion(cls, values: tuple[float, ...]) -> tuple[float, ...]:
        if len(values) not in (4, 5, 8, 12, 14):
            raise ValueError(f"expected 4, 5, 8, 12 or 14 coefficients (k1 k2 p1 p2 k3 ...), not {len(values)}")
        return values

    @property
    def matrix(self) -> list[list[float]]:
        """The 3 x 3 camera matrix."""
        return [[self.fx, 0, self.cx], [0, self.fy, self.cy], [0, 0, 1]]


def _get_calibration_tag(value: Any) -> str:
    return "numbers" if isinstance(value, dict | Intrinsics) else "file"


class MarkerSettings(Config):
    """The ArUco markers on the rig."""

    dictionary: str = Field("DICT_4X4_50", pattern=DICTIONARY_PATTERN)
    size_mm: float = Field(18, ge=5, le=80)
    """Side length of the black square."""
    heights_mm: dict[int, float] = Field(default_factory=dict)
    """Height above the base markers, by marker id. An error of 10 mm shifts a position by up to 3 mm."""
    tolerance_mm: PositiveFloat = 10
    """A frame is rejected if a marker is farther than this from the position that the servo angles predict."""


class SafetySettings(Config):
    """Thermal limits, timeouts and retry limits."""

    pause_above_c: float = Field(55, ge=30, le=70)
    """Servo temperature at which the run pauses with torque off."""
    resume_below_c: float = Field(45, ge=20)
    """The run resumes when all servos have cooled to this temperature."""
    cooling_timeout_s: float = Field(1800, gt=0, le=86_400)
    max_reboots: NonNegativeInt = 5
    """Maximum reboots of one servo per run, not counting those after a voltage error."""
    max_spoiled_steps: NonNegativeInt = 10
    """Maximum number of consecutive invalid steps."""
    patience_s: float = Field(1, gt=0, le=10)
    """Retry timeout for an unresponsive servo or an occluded marker, after which the step is invalid."""
    give_up_s: float = Field(30, ge=0, le=3600)
    """Retry timeout for a failing reset, after which the run stops."""
    idle_release_s: float = Field(300, gt=0, le=86_400)
    """Idle timeout: torque is disabled after this long without a command."""

    @model_validator(mode="after")
    def _validate_temperatures(self) -> Self:
        if self.resume_below_c >= self.pause_above_c:
            raise ValueError(
                f"resume_below_c ({self.resume_below_c:g}) must be lower than pause_above_c ({self.pause_above_c:g})"
            )
        return self


class GripperSafetySettings(SafetySettings):
    """Thermal limits, timeouts, retry limits and the tolerance of a tethered object's reset."""

    cube_return_mm: PositiveFloat = 15
    """Maximum distance of a tethered object from its start position after a reset."""


class HardwareSettings(Config):
    """The servo port, camera, markers and safety limits of a physical rig."""

    port: Path
    """Serial port of the servo bus. A path under /dev/serial/by-id is stable across reconnects."""
    baud: Baud = 1000000
    camera: NonNegativeInt | Annotated[str, Field(min_length=1)]
    """Camera index, device file or stream URL."""
    frame_size: tuple[Pixels, Pixels] | None = None
    """Width and height to request from the camera. null uses the calibration's size, or else 1280 x 960."""
    focus: NonNegativeInt | None = None
    """Fixed focus of a USB camera, in device units. Recalibrate after a change. null leaves the focus unchanged."""
    stale_frames: int = Field(5, ge=1, le=60)
    """Frames dropped after a move, to cover the camera's latency. `griplab rig check` measures the latency."""
    calibration: Annotated[
        Annotated[Path, Tag("file")] | Annotated[Intrinsics, Tag("numbers")], Discriminator(_get_calibration_tag)
    ]
    """Camera intrinsics: a calibration file, a directory or inline values."""
    record_frames: bool = False
    """Store a JPEG of every observation in datasets."""
    clock: ClockName = "wall"
    """Time source for moves. `bus` counts each servo read as 20 ms and never sleeps: only for a fast emulator."""
    markers: MarkerSettings = MarkerSettings()
    safety: GripperSafetySettings = GripperSafetySettings()

    @field_serializer("camera", when_used="json")
    def _serialize_camera(self, camera: int | str) -> int | str:
        """Redact credentials: datasets, policies and MLflow store the rig file and may be shared."""
        return redact_url(camera)

    @property
    def expected_frame_size(self) -> tuple[int, int]:
        """Width and height from `frame_size`, else from inline intrinsics, else the default."""
        calibrated_size = self.calibration.image_size if isinstance(self.calibration, Intrinsics) else None
        return self.frame_size or calibrated_size or DEFAULT_FRAME_SIZE

    def resolve_paths(self, directory: Path) -> Self:
        """Return a copy with paths relative to `directory` made absolute.

        Symlinks are not resolved, because their target changes when a device is reconnected.
        """

        def make_absolute(path: Path | str) -> Path:
            return directory.absolute() / Path(path).expanduser()

        changes: dict[str, Any] = {"port": make_absolute(self.port)}
        if isinstance(self.calibration, Path):
            changes["calibration"] = make_absolute(self.calibration)
        if isinstance(self.camera, str) and "://" not in self.camera:
            changes["camera"] = int(self.camera) if self.camera.isdecimal() else str(make_absolute(self.camera))
        return self.model_copy(update=changes)
