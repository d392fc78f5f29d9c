"""The diagnostics of `griplab rig check`. No joint moves until the static servo and camera tests pass."""

import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from ....angles import wrap_deg
from ...diagnostics import DIAGNOSTIC_ERRORS, DiagnosticResult, make_diagnostic_result, run_tests
from ...gripper_spec import GripperSpec
from ..client import HardwareRig
from ..vision.camera import Camera
from ..vision.detector import MarkerDetector
from ..vision.images import draw_detections, draw_outlines, write_image
from ..vision.tracker import MarkerMeasurement, PoseEstimator, check_frame_size, compute_outlines_mm
from .joint_tests import (
    diagnose_joints,
    diagnose_range,
    is_near_range,
    list_unverified_parameters,
    measure_joint_speeds,
    run_joint_test_moves,
)
from .servo_tests import ServoDiagnostics

NOISE_FRAME_COUNT = 12
MAX_NOISE = 0.5
"""Maximum standard deviation of a marker pose, in millimeters and in degrees."""
MAX_SIZE_ERROR = 0.04
MAX_TILT_DEG = 25


class RigDiagnostics:
    """Tests of a rig's servos, camera and joints. A failure names the measured value, the limit and the fix.

    Args:
        spec: A rig with a `hardware` section.
        image_path: Output path of the annotated camera frame.
        replace_limits: Whether to overwrite stored servo limits that are tighter than the rig file's.
    """

    def __init__(self, spec: GripperSpec, image_path: Path, replace_limits: bool = False) -> None:
        self.spec, self.image_path, self._servos = spec, image_path, ServoDiagnostics(spec, replace_limits)
        self.is_image_saved = False
        self._measurement: MarkerMeasurement | None = None
        self._frame_period_s = 0.0

    def run(self, move: bool = True) -> Iterator[DiagnosticResult]:
        """Yield each test's result. If `move` is false, torque stays off and the joint tests are skipped."""
        yield from self._run_tests(move)
        yield from list_unverified_parameters(self.spec)

    def _run_tests(self, move: bool) -> Iterator[DiagnosticResult]:
        has_passed = yield from run_tests({"servos": self._servos.run, "camera": self._test_camera})
        if self._measurement and self._servos.angles_deg:
            yield diagnose_range(self.spec, self._servos.angles_deg, self._measurement)
        is_safe = has_passed and is_near_range(self.spec, self._servos.angles_deg)
        if not (move and self._measurement and is_safe):
            yield DiagnosticResult("joints", None, "Not moved" + (", because of the failures above." if move else "."))
            return
        try:
            with closing(HardwareRig(self.spec)) as rig:
                moves = rig.call_in_driver(run_joint_test_moves)
                measure_speeds = partial(rig.call_in_driver, measure_joint_speeds)
                yield from diagnose_joints(
                    self.spec, self._servos.angles_deg, self._measurement, moves, self._frame_period_s, measure_speeds
                )
        except DIAGNOSTIC_ERRORS as error:
            yield DiagnosticResult("joints", False, str(error))

    def _test_camera(self) -> Iterator[DiagnosticResult]:
        hardware = self.spec.required_hardware
        with closing(Camera(hardware.camera, hardware.expected_frame_size, hardware.focus)) as camera:
            camera.read_frame(after=hardware.stale_frames)
            started_s = time.monotonic()
            frames = camera.read_frames(NOISE_FRAME_COUNT)
            self._frame_period_s = (time.monotonic() - started_s) / NOISE_FRAME_COUNT
        frame = frames[-1]
        yield DiagnosticResult(
            "camera", True, f"{frame.shape[1]}x{frame.shape[0]} at {1 / self._frame_period_s:.0f} frames per second."
        )
        labels = dict(zip(self.spec.marker_ids, self.spec.marker_names, strict=True))
        part = "calibration"
        try:
            estimator = PoseEstimator(self.spec)
            check_frame_size(frame, estimator.intrinsics)
            yield DiagnosticResult(part, True, f"Focal length {estimator.intrinsics.fx:.0f} pixels.")
            part = "markers"
            measurements = [estimator.measure(sample) for sample in frames]
            for marker_id, (x_mm, y_mm, angle_deg) in zip(self.spec.marker_ids, measurements[-1].poses, strict=True):
                labels[marker_id] += f": ({x_mm:z.1f}, {y_mm:z.1f}) mm, {angle_deg:z.1f} deg"
            frame = draw_outlines(
                frame, compute_outlines_mm(self.spec, measurements[-1].poses), measurements[-1].mm_to_px
            )
            yield from self._test_markers(estimator, measurements)
        except DIAGNOSTIC_ERRORS as error:
            yield DiagnosticResult(part, False, str(error))
        write_image(
            draw_detections(frame, MarkerDetector(hardware.markers.dictionary).detect(frames[-1]), labels),
            self.image_path,
        )
        self.is_image_saved = True

    def _test_markers(
        self, estimator: PoseEstimator, measurements: list[MarkerMeasurement]
    ) -> Iterator[DiagnosticResult]:
        measurement = self._measurement = measurements[-1]
        markers = self.spec.required_hardware.markers
        size_errors = np.mean([sample.sizes_mm for sample in measurements], axis=0) / markers.size_mm - 1
        base_error, problem = size_errors[: len(self.spec.fingers)].mean(), None
        worst_index = int(np.argmax(np.abs(size_errors - base_error)))
        if abs(base_error) > MAX_SIZE_ERROR:
            problem = (
                f"Wrong base marker size: {base_error:+.1%} from hardware.markers.size_mm (limit "
                f"{MAX_SIZE_ERROR:.0%}). Measure size_mm and the fingers' base_mm."
            )
        elif abs(size_errors[worst_index] - base_error) > MAX_SIZE_ERROR:
            distance_mm = measurement.camera_height_mm - markers.heights_mm.get(self.spec.marker_ids[worst_index], 0)
            height_mm = measurement.camera_height_mm - distance_mm * (1 + base_error) / (1 + size_errors[worst_index])
            problem = (
                f"Wrong marker size: {size_errors[worst_index] - base_error:+.1%} relative to the base markers (limit "
                f"{MAX_SIZE_ERROR:.0%}), which implies that {estimator.describe_marker(worst_index)} is "
                f"{height_mm:.0f} mm above them. Set hardware.markers.heights_mm."
            )
        elif measurement.tilt_deg > MAX_TILT_DEG:
            problem = (
                f"Camera tilt is too large: {measurement.tilt_deg:.1f} degrees (limit {MAX_TILT_DEG}). Point the "
                "camera straight down, and make sure that every marker lies flat."
            )
        measured = (
            f"All {len(size_errors)} detected from {measurement.camera_height_mm:.0f} mm, tilted "
            f"{measurement.tilt_deg:.1f} degrees."
        )
        yield make_diagnostic_result("markers", measured, problem)
        deviations = np.array([sample.poses - measurement.poses for sample in measurements])
        noise_mm, noise_deg = deviations[..., :2].std(axis=0).max(), wrap_deg(deviations[..., 2]).std(axis=0).max()
        measured, problem = f"{noise_mm:.3f} mm and {noise_deg:.3f} degrees", None
        if max(noise_mm, noise_deg) > MAX_NOISE:
            problem = (
                f"Pose noise is too high: standard deviation {measured} (limit {MAX_NOISE} each). Add light, focus the "
                "camera, move it closer or stiffen its mount."
            )
        yield make_diagnostic_result("noise", f"Standard deviation at most {measured}.", problem)
