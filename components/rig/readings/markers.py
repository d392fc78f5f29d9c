"""Validates the marker poses that the custom driver of a planar gripper returns."""

import numpy as np
import torch

from ...angles import wrap_deg
from ..gripper_spec import GripperSpec
from ..kinematics import Kinematics
from ..protocol import Reading
from .validator import ReadingValidator, check_finite, find_angle_error, format_values

MM_PER_UNIT = {"meters": 1000.0, "inches": 25.4, "centimeters": 10.0, "micrometers": 0.001}
MAX_SCALE_RATIO = 3
POSITION_TOLERANCE_MM = 40


class MarkerValidator(ReadingValidator[GripperSpec, Reading]):
    """Validates a `Reading`, and wraps its angles."""

    reading_class = Reading

    def _validate_measurements(self, reading: Reading, duration_s: float) -> Reading:
        spec, markers = self._spec, np.array(reading.markers, dtype=float)
        if markers.shape != (expected_shape := (len(spec.marker_ids), 3)):
            raise self._make_fault(
                f"markers of shape {markers.shape}, not {expected_shape}: "
                f"x_mm, y_mm and angle_deg for each of the ids {spec.marker_ids}"
            )
        for pose, marker_id, name in zip(markers, spec.marker_ids, spec.marker_names, strict=True):
            check_finite(pose, f"pose for marker {marker_id} ({name})", duration_s)
        markers[:, 2] = wrap_deg(markers[:, 2])
        return Reading(markers, duration_s)

    def _find_home_pose_error(self, reading: Reading) -> str | None:
        spec = self._spec
        home_deg = np.array([joint.home_deg for joint in spec.joints])
        object_pose = torch.tensor([*spec.object.centre_mm, 0], dtype=torch.float32)
        expected = (
            Kinematics(spec).compute_markers(torch.tensor(home_deg, dtype=torch.float32), object_pose).double().numpy()
        )
        positions, links = reading.markers[:, :2], slice(len(spec.fingers), -1)
        return (
            _find_position_error(spec, positions, expected[:, :2])
            or _find_scale_error(positions[:-1], expected[:-1, :2])
            or find_angle_error("link marker angles", reading.markers[links, 2], expected[links, 2])
            or find_angle_error("servo_deg", reading.sensors.get("servo_deg", np.zeros(0)), home_deg)
        )

    def _get_max_duration_s(self, is_reset: bool) -> float:
        motion = self._spec.motion
        timeout_s = motion.home_timeout_s if is_reset else motion.timeout_s
        travel_s = max(float(np.ptp(joint.range_deg)) for joint in self._spec.joints) / motion.speed_deg_s
        return max(timeout_s, travel_s) + (motion.home_rest_s if is_reset else motion.settle_s)


def _find_scale_error(positions: np.ndarray, expected_mm: np.ndarray) -> str | None:
    """Compare the diameters of two point sets, which depend on neither the origin nor the axes."""
    size, expected_size_mm = (
        np.linalg.norm(points[:, None] - points, axis=-1).max() for points in (positions, expected_mm)
    )
    if 1 / MAX_SCALE_RATIO <= size / expected_size_mm <= MAX_SCALE_RATIO:
        return None
    errors = {unit: abs(np.log(size * scale / expected_size_mm)) for unit, scale in MM_PER_UNIT.items() if size}
    unit = min(errors, key=errors.__getitem__, default=None)
    cause = f"They are probably in {unit}: " if unit and errors[unit] < np.log(2) else "Check their unit: "
    return (
        f"finger markers that span {size:.3g}, where the rig file's home pose spans {expected_size_mm:.0f} mm. "
        f"{cause}return millimeters"
    )


def _find_position_error(spec: GripperSpec, positions: np.ndarray, expected_mm: np.ndarray) -> str | None:
    """Check each marker separately, since a driver may measure some and compute the others from the rig file."""
    for name, position, expected in zip(spec.marker_names, positions, expected_mm, strict=True):
        errors_mm = {unit: np.linalg.norm(position * scale - expected) for unit, scale in MM_PER_UNIT.items()}
        unit = min(errors_mm, key=errors_mm.__getitem__)
        if errors_mm[unit] < POSITION_TOLERANCE_MM < np.linalg.norm(position - expected) and (
            np.linalg.norm(expected) > POSITION_TOLERANCE_MM  # Otherwise every small position would match.
        ):
            return (
                f"the position {format_values(position)} for the {name} marker, where the rig file's home pose has "
                f"{format_values(expected)} mm. It is probably in {unit}: return millimeters"
            )
    return None
