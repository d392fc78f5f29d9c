"""The checks that apply to the readings of every custom driver.

Every reading is validated, since one malformed reading would cost the dataset its whole episode. The unit checks have
tolerances far wider than the error of an approximate rig file, and far narrower than the ratio between two units.
"""

import re
from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np

from ...angles import wrap_deg
from ..protocol import JointReading, Picture, Reading, RigFault, SpoiledStep
from ..spec import RigSpec

MAX_FLOAT32 = float(np.finfo(np.float32).max)
JPEG_SIGNATURE = b"\xff\xd8"
UNIT_CHECK_COUNT = 5
"""Units do not change, so only the first readings are checked. A simulator may report a long pause later."""
SECONDS_PER_UNIT = {"milliseconds": 1e-3, "microseconds": 1e-6, "nanoseconds": 1e-9}
ANGLE_TOLERANCE_DEG = 30
MAX_DURATION_RATIO = 20


class ReadingValidator[SpecT: RigSpec, ReadingT: (Reading, JointReading)](ABC):
    """Checks the readings of the driver of `spec` for type, shape, finiteness and units."""

    reading_class: type[ReadingT]

    def __init__(self, spec: SpecT) -> None:
        self._spec = spec
        self._sensor_shapes: dict[str, tuple[int, ...]] | None = None
        self._reading_count = 0

    def validate(self, reading: object) -> ReadingT:
        """Return a normalized copy of `reading`. A driver may reuse its arrays.

        Raises:
            RigFault: The reading is malformed.
            SpoiledStep: A measurement or sensor value is not finite.
        """
        if not isinstance(reading, self.reading_class):
            raise self._make_fault(f"{type(reading).__name__}, not a {self.reading_class.__name__}")
        duration_s = float(reading.duration_s)
        if not 0 <= duration_s < MAX_FLOAT32:
            raise self._make_fault(f"a duration_s of {duration_s}, which must be finite and at least 0")
        sensors = {name: np.array(values, dtype=float, ndmin=1) for name, values in reading.sensors.items()}
        self._check_sensor_shapes(sensors)
        frame, picture = reading.frame_jpeg, reading.picture
        for jpeg in (frame, picture and picture.jpeg):
            if not (jpeg is None or (isinstance(jpeg, bytes) and jpeg.startswith(JPEG_SIGNATURE))):
                raise self._make_fault("a frame_jpeg or picture that is not JPEG-encoded bytes")
        picture = picture or (Picture(frame) if frame else None)
        validated = self._validate_measurements(reading, duration_s)
        for name, values in sensors.items():
            check_finite(values, f"value for the sensor {name}", duration_s)
        return replace(validated, duration_s=duration_s, sensors=sensors, frame_jpeg=frame, picture=picture)

    def check_units(self, reading: ReadingT, elapsed_s: float, is_reset: bool) -> None:
        """Raise RigFault if `reading`, which took `elapsed_s` of wall-clock time, is implausible in its units."""
        self._reading_count += 1
        error = None
        if is_reset and self._reading_count == 1:
            error = self._find_home_pose_error(reading)
        if self._reading_count <= (1 if is_reset else UNIT_CHECK_COUNT):
            error = error or self._find_duration_unit_error(reading.duration_s, elapsed_s, is_reset)
        if error:
            raise self._make_fault(error)

    def limit_goals(self, goals_deg: list[float]) -> np.ndarray:
        """Return `goals_deg` [joints] within the limits of the rig file."""
        low_deg, high_deg = np.transpose([joint.range_deg for joint in self._spec.joints])
        return np.asarray(np.clip(goals_deg, low_deg, high_deg))

    @abstractmethod
    def _validate_measurements(self, reading: ReadingT, duration_s: float) -> ReadingT:
        """Return a new reading with copies of the measurements of `reading`."""

    @abstractmethod
    def _find_home_pose_error(self, reading: ReadingT) -> str | None:
        """Describe what is implausible in a `reading` at the home pose, or return None."""

    @abstractmethod
    def _get_max_duration_s(self, is_reset: bool) -> float:
        """Return the longest duration of a reset or a move according to the rig file."""

    def _check_sensor_shapes(self, sensors: dict[str, np.ndarray]) -> None:
        shapes = {name: values.shape for name, values in sensors.items()}
        if self._sensor_shapes is None:
            if invalid_names := [name for name in shapes if not re.fullmatch(r"\w{1,100}", name)]:
                raise self._make_fault(f"a sensor named {invalid_names[0]!r}: use 1 to 100 letters, digits and _")
            self._sensor_shapes = shapes
        if shapes != self._sensor_shapes:
            raise self._make_fault(f"the sensor shapes {shapes}, but its first reading had {self._sensor_shapes}")

    def _find_duration_unit_error(self, duration_s: float, elapsed_s: float, is_reset: bool) -> str | None:
        """Describe the wrong unit of `duration_s`, unless the rig file or the wall-clock `elapsed_s` explains it."""
        expected_s = self._get_max_duration_s(is_reset)
        limit_s = MAX_DURATION_RATIO * expected_s + 2 * elapsed_s
        if duration_s <= limit_s:
            return None
        unit = next((name for name, scale in SECONDS_PER_UNIT.items() if duration_s * scale <= limit_s), "another unit")
        return (
            f"a duration_s of {duration_s:g} for a {'reset' if is_reset else 'move'} that returned after "
            f"{elapsed_s:.2f} s and takes at most {expected_s:.3g} s by the rig file. It is probably in {unit}: "
            "return seconds"
        )

    def _make_fault(self, description: str) -> RigFault:
        return RigFault(
            f"The driver {self._spec.driver!r} returned {description}. "
            "The driver is closed, and the collected data is kept."
        )


def check_finite(values: np.ndarray, description: str, duration_s: float) -> None:
    """Raise SpoiledStep unless all `values` are finite in single precision, which datasets store."""
    if not (np.abs(values) < MAX_FLOAT32).all():
        raise SpoiledStep(f"The driver returned a non-finite {description}.", duration_s)


def find_angle_error(name: str, angles: np.ndarray, expected_deg: np.ndarray) -> str | None:
    """Describe the error if `angles` match `expected_deg` only as radians."""
    if angles.shape != expected_deg.shape or np.abs(angles).max() > 2 * np.pi:
        return None
    error_deg, converted_error_deg = (
        np.abs(wrap_deg(values - expected_deg)).mean() for values in (angles, np.degrees(angles))
    )
    if not converted_error_deg < min(ANGLE_TOLERANCE_DEG, error_deg / 2):
        return None
    return (
        f"{name} of {format_values(angles)}, where the rig file's home pose has {format_values(expected_deg)} "
        "degrees. They are probably in radians: return degrees"
    )


def format_values(values: np.ndarray) -> str:
    """Return `values` as a list with three significant digits."""
    return f"[{', '.join(f'{value:.3g}' for value in values)}]"
