"""Measure marker pose accuracy and CPU time on rendered 1280x960 JPEG frames: `python benchmarks/rig_vision.py`."""

import time

import cv2
import numpy as np

from griplab.components.angles import wrap_deg
from griplab.components.rig.emulator.camera import encode_jpeg
from griplab.components.rig.emulator.faults import Faults
from griplab.components.rig.emulator.server import Emulator
from griplab.components.rig.gripper_spec import ObjectKind
from griplab.components.rig.hardware.vision.tracker import PoseEstimator
from griplab.components.rig.protocol import SpoiledStep
from griplab.components.rig.spec import get_builtin_rig_path, load_rig
from griplab.components.rig.twin import Twin

FRAME_COUNT = 300
FRAMES_PER_EPISODE = 5


def report_pose_accuracy(kind: ObjectKind, tilt_deg: float) -> None:
    """Print the pose errors on the built-in rig `kind`, with the camera tilted by `tilt_deg` about random axes."""
    spec, rng = load_rig(get_builtin_rig_path(kind)), np.random.default_rng(0)
    twin, errors, durations_ms = Twin(spec), [], []
    with Emulator(spec, fast=True) as emulator:
        renderer, estimator = emulator.renderer, PoseEstimator(emulator.spec)
    for frame_index in range(FRAME_COUNT):
        if frame_index % FRAMES_PER_EPISODE == 0:
            twin.reset(frame_index)
        twin.move(rng.uniform(*np.transpose([joint.range_deg for joint in spec.joints])))
        true_poses, azimuth_rad = twin.simulator.get_markers(), rng.uniform(0, 2 * np.pi)
        rotation_deg = (tilt_deg * np.cos(azimuth_rad), tilt_deg * np.sin(azimuth_rad), rng.uniform(-10, 10))
        faults = Faults(camera_tilt_deg=rotation_deg, camera_shift_mm=tuple(rng.uniform(-10, 10, 2)))
        image = renderer.add_noise(renderer.render(true_poses, faults))
        frame = cv2.imdecode(np.frombuffer(encode_jpeg(image), np.uint8), cv2.IMREAD_COLOR)
        start_s = time.thread_time()
        try:
            poses = estimator.measure(frame).poses
        except SpoiledStep:
            continue
        durations_ms.append(1000 * (time.thread_time() - start_s))
        errors.append((poses - true_poses)[len(spec.fingers) :])  # The base markers define the frame: no error.
    errors_mm, errors_deg = np.linalg.norm(np.array(errors)[..., :2], axis=-1), wrap_deg(np.array(errors)[..., 2])
    print(
        f"{kind}, tilt {tilt_deg:2}: {np.sqrt(np.mean(errors_mm**2)):.3f} mm RMS (max {errors_mm.max():.2f}), "
        f"{np.sqrt(np.mean(errors_deg**2)):.3f} degrees RMS (max {np.abs(errors_deg).max():.2f}), "
        f"{np.median(durations_ms):.1f} ms (max {max(durations_ms):.1f}), "
        f"{FRAME_COUNT - len(errors)} of {FRAME_COUNT} frames rejected"
    )


def main() -> None:
    cv2.setNumThreads(1)
    for tilt_deg in (0, 8, 15):
        report_pose_accuracy("valve", tilt_deg)
        report_pose_accuracy("cube", tilt_deg)


if __name__ == "__main__":
    main()
