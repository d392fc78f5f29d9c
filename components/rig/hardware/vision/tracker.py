"""Marker pose estimation in the rig's frame, with rejection of inconsistent frames.

Solving each marker's pose separately is noisy in depth, and some solvers return NaN for a fronto-parallel marker. All
markers lie flat, so they share one tilt: the one that rectifies all of them to squares. The base markers then give the
origin, orientation and scale. Each frame is solved independently, so camera displacement has no effect. Points in a
plane are complex numbers, x + iy.
"""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

from ...gripper_spec import GripperSpec
from ...protocol import Picture, SpoiledStep, do_nothing
from ..settings import Intrinsics
from ..timing import iterate_attempts
from .calibration import load_intrinsics
from .camera import Camera
from .detector import MarkerDetection, MarkerDetector

UNIT_SQUARE = np.array([-1 + 1j, 1 + 1j, 1 - 1j, -1 - 1j]) / 2
"""The corners of a marker with side 1, in the detector's order."""
UNDISTORT_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 50, 1e-4)
MAX_TILT_ITERATIONS = 8
DIFFERENCE_STEP_RAD = 1e-5
SIZE_TOLERANCE = 0.25
"""A larger relative size error indicates a false detection or a wrong calibration."""
JPEG_QUALITY = 80


class MarkerMeasurement(NamedTuple):
    """The marker poses and camera geometry estimated from one frame."""

    poses: np.ndarray
    """[markers, 3]: x_mm, y_mm and angle_deg."""
    sizes_mm: np.ndarray
    """[markers]: apparent side lengths. A deviation indicates a wrong height or a foreign marker."""
    tilt_deg: float
    camera_height_mm: float
    mm_to_px: np.ndarray
    """[3, 3]: the least-squares homography from the rig's plane to the image."""

    def compute_residuals_mm(self, spec: GripperSpec, joints_deg: list[float]) -> np.ndarray:
        """Return each marker's distance [markers] from its position at `joints_deg`; 0 for a tethered object."""
        residuals = (
            self.poses[:, 0]
            + 1j * self.poses[:, 1]
            - compute_expected_positions_mm(spec, joints_deg)[: len(self.poses)]
        )
        if not spec.object.is_hinged:
            residuals[len(spec.marker_ids) - 1 :] = 0
        return np.abs(residuals)


def undistort_points(points_px: np.ndarray, intrinsics: Intrinsics) -> np.ndarray:
    """Convert `points_px` [..., 2] to normalized camera coordinates [..., 2], at depth 1."""
    matrix, distortion = np.array(intrinsics.matrix), np.array(intrinsics.distortion)
    flat_points = points_px.reshape(-1, 1, 2).astype(float)
    return cv2.undistortPoints(flat_points, matrix, distortion, criteria=UNDISTORT_CRITERIA).reshape(points_px.shape)


def estimate_poses(corners_px: np.ndarray, spec: GripperSpec, intrinsics: Intrinsics) -> MarkerMeasurement:
    """Estimate poses from `corners_px` [markers, 4, 2], ordered as `spec.marker_ids`; the object's is optional."""
    rays = np.concatenate([undistort_points(corners_px, intrinsics), np.ones((len(corners_px), 4, 1))], axis=-1)
    tilt = _estimate_tilt(rays)
    rectified = _rectify(rays, tilt)
    base_count = len(spec.fingers)
    bases_mm = np.array([complex(*finger.marker_mm) for finger in spec.fingers])
    bases_rectified = rectified[:base_count].mean(axis=1)
    to_mm = 1 / _fit_similarity(bases_mm - bases_mm.mean(), bases_rectified - bases_rectified.mean())
    height_mm = abs(to_mm)
    heights_mm = np.array(
        [spec.required_hardware.markers.heights_mm.get(marker_id, 0) for marker_id in spec.marker_ids[: len(rectified)]]
    )
    corners_mm = (rectified * (1 - heights_mm[:, None] / height_mm) - bases_rectified.mean()) * to_mm + bases_mm.mean()
    centers_mm, sides_mm = corners_mm.mean(axis=1), _fit_similarity(UNIT_SQUARE, corners_mm)
    poses = np.column_stack([centers_mm.real, centers_mm.imag, np.angle(sides_mm, deg=True)])
    mm_to_px, _ = cv2.findHomography(corners_mm.ravel().view(float).reshape(-1, 2), corners_px.reshape(-1, 2))
    return MarkerMeasurement(
        poses, np.abs(sides_mm), float(np.degrees(np.linalg.norm(tilt))), float(height_mm), mm_to_px
    )


def compute_expected_positions_mm(spec: GripperSpec, joints_deg: list[float]) -> np.ndarray:
    """Return marker positions [markers] by forward kinematics at `joints_deg`, with the object at its center."""
    links, angles_deg = [], iter(joints_deg)
    for finger in spec.fingers:
        origin, heading = complex(*finger.base_mm), 1 + 0j
        for joint in finger.joints:
            heading *= np.exp(1j * np.radians(next(angles_deg)))
            links.append(origin + heading * complex(joint.marker.along_mm, joint.marker.across_mm))
            origin += heading * joint.link_mm
    return np.array([*(complex(*finger.marker_mm) for finger in spec.fingers), *links, complex(*spec.object.centre_mm)])


def compute_outlines_mm(spec: GripperSpec, poses: np.ndarray) -> list[np.ndarray]:
    """Return the outline of each link and object piece in `spec`, placed at the marker `poses` [markers, 3]."""
    centers, headings = poses[:, 0] + 1j * poses[:, 1], np.exp(1j * np.radians(poses[:, 2]))
    widths_mm = [width_mm for finger in spec.fingers for width_mm in finger.widths_mm]
    round_end = np.exp(1j * np.linspace(-np.pi / 2, np.pi / 2, 9)) / 2
    outlines = []
    for index, (joint, width_mm) in enumerate(zip(spec.joints, widths_mm, strict=True), len(spec.fingers)):
        link = np.concatenate([joint.link_mm + width_mm * round_end, -width_mm * round_end])
        outlines.append(
            centers[index] + headings[index] * (link - complex(joint.marker.along_mm, joint.marker.across_mm))
        )
    heading = headings[-1] * np.exp(1j * np.radians(spec.twin.object_turn_deg))
    return outlines + [centers[-1] + heading * np.array(piece) for piece in spec.object.pieces_mm]


def _fit_similarity(centered: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the least-squares rotation and scale, as a complex factor, that maps `centered` to `points`."""
    return points @ centered.conj() / np.vdot(centered, centered)


def _rectify(rays: np.ndarray, tilt: np.ndarray) -> np.ndarray:
    rotated_rays = rays @ cv2.Rodrigues(np.append(tilt, 0))[0]
    return (rotated_rays[..., 0] - 1j * rotated_rays[..., 1]) / rotated_rays[..., 2]  # The image's y axis points down.


def _estimate_tilt(rays: np.ndarray) -> np.ndarray:
    """Minimize the markers' deviation from squares by Gauss-Newton. It is independent of their sizes and heights."""

    def compute_residuals(tilt: np.ndarray) -> np.ndarray:
        corners = _rectify(rays, tilt)
        corners -= corners.mean(axis=1, keepdims=True)
        return (corners / _fit_similarity(UNIT_SQUARE, corners)[:, None] - UNIT_SQUARE).ravel().view(float)

    tilt = np.zeros(2)
    for _ in range(MAX_TILT_ITERATIONS):
        residuals = compute_residuals(tilt)
        jacobian = np.column_stack(
            [
                (compute_residuals(tilt + delta) - residuals) / DIFFERENCE_STEP_RAD
                for delta in DIFFERENCE_STEP_RAD * np.eye(2)
            ]
        )
        step = np.linalg.lstsq(jacobian, residuals)[0]
        tilt -= step
        if np.abs(step).max() < DIFFERENCE_STEP_RAD:
            break
    return tilt


def check_frame_size(frame: np.ndarray, intrinsics: Intrinsics) -> None:
    """Raise `SpoiledStep` unless `frame` has the size that `intrinsics` were calibrated for.

    Cameras may ignore a size request, and a wrong size gives wrong positions with no other symptom.
    """
    height, width = frame.shape[:2]
    if intrinsics.image_size:
        is_matching, calibrated_size = intrinsics.image_size == (width, height), "{}x{}".format(*intrinsics.image_size)
    else:
        is_matching = max(abs(intrinsics.cx / width - 0.5), abs(intrinsics.cy / height - 0.5)) < 0.12
        calibrated_size = f"about {2 * intrinsics.cx:.0f}x{2 * intrinsics.cy:.0f}, judging by its principal point"
    if not is_matching:
        raise SpoiledStep(
            f"The camera's frames are {width}x{height}, but its calibration is for {calibrated_size}. "
            "Set hardware.frame_size, or run `griplab rig calibrate` at this size."
        )


class PoseEstimator:
    """Estimates the poses of the markers of `spec` from single frames."""

    def __init__(self, spec: GripperSpec) -> None:
        self.spec, self.intrinsics = spec, load_intrinsics(spec.required_hardware)
        self.detector = MarkerDetector(spec.required_hardware.markers.dictionary)
        self.foreign_marker_count = 0
        self._marker_ids = spec.marker_ids

    def detect_markers(self, frame: np.ndarray) -> list[MarkerDetection]:
        """Detect markers in `frame`, at full resolution only if the downscaled search misses one."""
        detections = self.detector.detect_downscaled(frame)
        return (
            detections
            if {detection.id for detection in detections} >= set(self._marker_ids)
            else self.detector.detect(frame)
        )

    def measure(self, frame: np.ndarray, require_object: bool = True) -> MarkerMeasurement:
        """Estimate the marker poses in `frame`. Unless `require_object`, the object's marker may be missing.

        Raises:
            SpoiledStep: The frame size is wrong, or a marker is missing, duplicated or of the wrong size.
        """
        check_frame_size(frame, self.intrinsics)
        detections = self.detect_markers(frame)
        self.foreign_marker_count += sum(detection.id not in self._marker_ids for detection in detections)
        detection_counts = Counter(detection.id for detection in detections)
        expected_ids = (
            self._marker_ids if require_object or detection_counts[self._marker_ids[-1]] else self._marker_ids[:-1]
        )
        if missing := [
            self.describe_marker(index)
            for index, marker_id in enumerate(expected_ids)
            if not detection_counts[marker_id]
        ]:
            raise SpoiledStep(f"The camera cannot see {', '.join(missing)}. Clear the view and check the light.")
        if repeated := [
            self.describe_marker(index)
            for index, marker_id in enumerate(self._marker_ids)
            if detection_counts[marker_id] > 1
        ]:
            raise SpoiledStep(f"The camera detects {repeated[0]} more than once. Remove spare markers from the view.")
        corners_px = {detection.id: detection.corners_px for detection in detections}
        measurement = estimate_poses(
            np.array([corners_px[marker_id] for marker_id in expected_ids]), self.spec, self.intrinsics
        )
        size_mm = self.spec.required_hardware.markers.size_mm
        worst_index = int(np.argmax(np.abs(measurement.sizes_mm - size_mm)))
        if not abs(measurement.sizes_mm[worst_index] / size_mm - 1) < SIZE_TOLERANCE:  # Negated so that NaN fails too.
            raise SpoiledStep(
                f"Wrong marker size: {self.describe_marker(worst_index)} measures "
                f"{measurement.sizes_mm[worst_index]:.0f} mm instead of {size_mm:g} (limit {SIZE_TOLERANCE:.0%}). "
                "Check hardware.markers (size_mm, heights_mm), the fingers' base_mm and the calibration."
            )
        return measurement

    def check_agreement(self, measurement: MarkerMeasurement, joints_deg: list[float]) -> None:
        """Raise `SpoiledStep` if `measurement` contradicts the servo angles `joints_deg`.

        This detects a stale frame, a loose marker, a slipped horn and a false detection of an occluded marker.
        """
        residuals_mm = measurement.compute_residuals_mm(self.spec, joints_deg)
        worst_index = int(np.argmax(residuals_mm))
        tolerance_mm = self.spec.required_hardware.markers.tolerance_mm
        if residuals_mm[worst_index] > tolerance_mm:
            raise SpoiledStep(
                f"The camera detects {self.describe_marker(worst_index)} {residuals_mm[worst_index]:.0f} mm from where "
                f"the servos and the rig file predict; hardware.markers.tolerance_mm is {tolerance_mm:g}. Run `griplab "
                "rig check` to find a loose marker or link, or camera latency."
            )

    def describe_marker(self, index: int) -> str:
        """Return the id and name of the marker at `index` in `spec.marker_ids`."""
        return f"marker {self._marker_ids[index]} ({self.spec.marker_names[index]})"


class MarkerTracker:
    """Measures marker poses with the live camera, retrying rejected frames."""

    def __init__(self, spec: GripperSpec, check_interrupt: Callable[[], None] = do_nothing) -> None:
        self._hardware, self._check_interrupt = spec.required_hardware, check_interrupt
        self.pose_estimator = PoseEstimator(spec)
        self.camera = Camera(
            spec.required_hardware.camera,
            spec.required_hardware.expected_frame_size,
            spec.required_hardware.focus,
            check_interrupt,
        )
        self._rejected_frame_count = 0

    def open(self) -> None:
        """Wait for the first frame and check its size against the calibration."""
        check_frame_size(self.camera.read_frame(), self.pose_estimator.intrinsics)

    def verify_joint_angles(self, joints_deg: list[float]) -> None:
        """Raise SpoiledStep unless a live frame confirms `joints_deg`. A finger may still cover the object's marker."""
        self.measure(joints_deg, require_object=False)

    def measure(self, joints_deg: list[float], require_object: bool = True) -> tuple[np.ndarray, Picture]:
        """Return the poses [markers, 3] and their frame, captured after this call began.

        Raises:
            SpoiledStep: No frame was valid and consistent with `joints_deg` within `safety.patience_s`.
        """
        timeout_s, message = self._hardware.safety.patience_s, ""
        for attempt in iterate_attempts(timeout_s):
            self._check_interrupt()
            frame = self.camera.read_frame(1 if attempt else self._hardware.stale_frames, timeout_s)
            try:
                measurement = self.pose_estimator.measure(frame, require_object)
                self.pose_estimator.check_agreement(measurement, joints_deg)
                jpeg = cv2.imencode(".jpg", frame, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1]
                return measurement.poses, Picture(jpeg.tobytes(), measurement.mm_to_px)
            except SpoiledStep as error:
                self._rejected_frame_count += 1
                message = str(error)
        raise SpoiledStep(message)

    def get_health(self) -> dict[str, int]:
        """Return the counters of rejected frames, foreign markers and camera faults."""
        counts = {
            "refused_frames": self._rejected_frame_count,
            "foreign_markers": self.pose_estimator.foreign_marker_count,
        }
        return counts | self.camera.counts
