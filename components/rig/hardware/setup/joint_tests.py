"""The joint tests of `griplab rig check`, which compare the servo angles, the marker poses and the rig file.

`run_joint_test_moves` and `measure_joint_speeds` run in the driver process and only measure. The `diagnose_*` functions
evaluate their measurements in the client.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from ....angles import wrap_deg
from ...diagnostics import TEST_MOVE_DEG, DiagnosticResult, make_diagnostic_result
from ...gripper_spec import MIRROR_TOLERANCE_MM, GripperSpec, Joint
from ...kinematics import Kinematics
from ..controller import MAX_OUTSIDE_RANGE_DEG
from ..gripper import Gripper
from ..servos.speed import describe_speed_problem, get_torque_advice
from ..timing import BusClock
from ..vision.tracker import MarkerMeasurement

EXTRA_FRAME_COUNT = 10
MOTION_THRESHOLD_MM = 1.0
SETTLE_S = 0.3
SWEEP_DEG, SWEEP_S = 30, 0.5
MAX_MEASURABLE_SPEED_DEG_S = 120
"""A sweep is too short for a servo to accelerate much beyond this speed."""
SPEED_WINDOW_CYCLES = 4
MAX_OFFSET_DEG = 4
SERVO_RANGE_TOLERANCE_DEG = 2
"""Steady-state error allowed for a servo that was commanded to the end of its range."""
MIN_SPEED_FRACTION = 0.6


class JointTestMove(NamedTuple):
    """The measurements of one joint's test move."""

    servo_rotation_deg: float
    poses_before: np.ndarray
    """Marker poses [markers, 3] before the move: x_mm, y_mm and angle_deg."""
    poses_after: np.ndarray
    stale_frames: int
    """Number of frames after the end of the move that still showed an earlier pose."""


def run_joint_test_moves(gripper: Gripper) -> list[JointTestMove]:
    """Rotate each joint by `TEST_MOVE_DEG` and back. Skip homing, which a wrong rig file could make a large move."""
    gripper.prepare()
    start_deg = [state.angle_deg for state in gripper.hold_position(gripper.spec.motion.home_rest_s)]
    return [_run_test_move(gripper, start_deg, index) for index in range(len(start_deg))]


def measure_joint_speeds(gripper: Gripper) -> list[float]:
    """Return each joint's peak speed in deg/s. Sweeps are larger than test moves, which must pass first."""
    gripper.prepare()
    start_deg = [state.angle_deg for state in gripper.hold_position(SETTLE_S)]
    # The object or the end of the range may block one direction.
    return [
        max(_measure_sweep_speed(gripper, start_deg, index, direction) for direction in (1, -1))
        for index in range(len(start_deg))
    ]


def _measure_sweep_speed(gripper: Gripper, start_deg: list[float], index: int, direction: int) -> float:
    motion, goals_deg = gripper.spec.motion, list(start_deg)
    goals_deg[index] += direction * SWEEP_DEG
    gripper.chain.poll()
    gripper.chain.set_goals(goals_deg)
    samples = [
        (gripper.chain.poll()[index].angle_deg, gripper.clock.get_time_s(), gripper.chain.bus.counts["bus_retries"])
        for _ in gripper.clock.iterate_cycles(SWEEP_S)
    ]
    gripper.move_to(start_deg, motion.home_timeout_s)
    gripper.hold_position(SETTLE_S)
    stride = max(1, min(SPEED_WINDOW_CYCLES, len(samples) - 1))  # A slow bus gives few samples.
    rotations_deg, times_s, retry_counts = (np.array(samples[stride:]) - samples[:-stride]).reshape(-1, 3).T
    speeds_deg_s = np.abs(rotations_deg) / times_s
    if isinstance(gripper.clock, BusClock) and not retry_counts.all():
        # A repeated read advances the emulator's physics but not this clock, which would overstate the speed.
        speeds_deg_s = speeds_deg_s[retry_counts == 0]
    return float(np.max(speeds_deg_s, initial=0))


def _run_test_move(gripper: Gripper, start_deg: list[float], index: int) -> JointTestMove:
    motion, camera, estimator = gripper.spec.motion, gripper.tracker.camera, gripper.tracker.pose_estimator
    frame_count = gripper.spec.required_hardware.stale_frames + EXTRA_FRAME_COUNT

    def measure_at_rest() -> tuple[float, np.ndarray]:
        """Read the servo along with the camera, because static friction stops it short of its goal."""
        angle_deg = gripper.hold_position(SETTLE_S)[index].angle_deg
        return angle_deg, estimator.measure(camera.read_frame(after=frame_count)).poses

    from_deg, poses_before = measure_at_rest()
    inward_direction = 1 if start_deg[index] < sum(gripper.spec.joints[index].range_deg) / 2 else -1
    for direction in (inward_direction, -inward_direction):  # The object may block one direction.
        goals_deg = list(start_deg)
        goals_deg[index] += direction * TEST_MOVE_DEG
        gripper.move_to(goals_deg, motion.timeout_s)
        if abs(gripper.hold_position(0)[index].angle_deg - from_deg) > TEST_MOVE_DEG / 2:
            break
    poses = np.array([estimator.measure(frame).poses for frame in camera.read_frames(frame_count)])
    is_stale = np.abs(poses - poses[-1])[:, :-1, :2].max(axis=(1, 2)) > MOTION_THRESHOLD_MM
    to_deg, poses_after = measure_at_rest()
    gripper.move_to(start_deg, motion.timeout_s)
    return JointTestMove(
        to_deg - from_deg, poses_before, poses_after, int(max(np.flatnonzero(is_stale) + 1, default=0))
    )


def is_near_range(spec: GripperSpec, servos_deg: list[float]) -> bool:
    """Return whether all `servos_deg` are near `range_deg`. Enabling torque moves each joint into its range."""
    pairs = zip(spec.joints, servos_deg, strict=True)
    return all(_get_excess_deg(joint, servo_deg) <= MAX_OUTSIDE_RANGE_DEG for joint, servo_deg in pairs)


def diagnose_range(spec: GripperSpec, servos_deg: list[float], measurement: MarkerMeasurement) -> DiagnosticResult:
    """Fail a joint that is outside `range_deg` by its servo angle, marker position or marker orientation."""
    angles_deg = (
        servos_deg,
        _compute_camera_angles_deg(spec, measurement.poses),
        _compute_orientation_angles_deg(spec, measurement.poses),
    )
    for joint, servo_deg, camera_deg, orientation_deg in zip(spec.joints, *angles_deg, strict=True):
        if _get_excess_deg(joint, servo_deg) > SERVO_RANGE_TOLERANCE_DEG:
            tolerance_deg = SERVO_RANGE_TOLERANCE_DEG
            advice = "Rotate the link into range by hand. If it cannot get there, remount the servo's horn."
        elif _get_excess_deg(joint, camera_deg) > MAX_OFFSET_DEG:
            tolerance_deg = MAX_OFFSET_DEG
            advice = "Measure its marker's along_mm and across_mm, then follow the advice for its joint."
        elif _get_excess_deg(joint, orientation_deg) > MAX_OFFSET_DEG:
            tolerance_deg = MAX_OFFSET_DEG
            advice = (
                f"The orientation of marker {joint.marker.id} gives {orientation_deg:.1f} degrees. Align that marker "
                "with its link. If it is aligned, measure its along_mm and across_mm: a wrong offset_deg is masking "
                "their error."
            )
        else:
            continue
        measured = (
            f"The joint of servo {joint.id} is outside its range_deg {list(joint.range_deg)} by over {tolerance_deg} "
            f"degrees: the servo reads {servo_deg:.1f} degrees, and the camera measures {camera_deg:.1f}."
        )
        return DiagnosticResult("range", False, f"{measured} {advice}")
    return DiagnosticResult("range", True, "Every joint is in its range.")


def describe_calibration(joint: Joint, sign: int, offset_deg: float) -> str:
    """Return advice to set `sign` and `offset_deg`, with the `range_deg` and `home_deg` that keep the same ticks."""
    offset_deg = round(float(offset_deg), 1)
    *ends_deg, home_deg = (
        round(sign * joint.sign * (angle_deg - joint.offset_deg) + offset_deg, 6)
        for angle_deg in (*joint.range_deg, joint.home_deg)
    )
    return (
        f"Set {f'sign: {sign} and ' if sign != joint.sign else ''}offset_deg: {offset_deg}, together with "
        f"range_deg: {sorted(ends_deg)} and home_deg: {home_deg}, which preserve the servo's travel."
    )


def diagnose_joints(
    spec: GripperSpec,
    servos_deg: list[float],
    measurement: MarkerMeasurement,
    moves: list[JointTestMove],
    frame_period_s: float,
    measure_speeds: Callable[[], list[float]],
) -> Iterator[DiagnosticResult]:
    """Yield the results for each joint and the camera latency, then for speed, geometry and symmetry.

    Args:
        spec: The rig under test.
        servos_deg: Joint angles [joints] that the servos reported at rest.
        measurement: Marker poses in the same configuration.
        moves: One test move per joint.
        frame_period_s: The camera's frame period.
        measure_speeds: Sweeps the joints and returns their speeds in deg/s. Called only if all joints pass.
    """
    offsets_deg = wrap_deg(_compute_camera_angles_deg(spec, measurement.poses) - servos_deg)
    joint_results = [
        _diagnose_joint(spec, index, move, servos_deg[index], offsets_deg[index]) for index, move in enumerate(moves)
    ]
    yield from joint_results
    yield _diagnose_latency(spec, max(move.stale_frames for move in moves), frame_period_s)
    if not all(result.passed for result in joint_results):
        yield DiagnosticResult("speed and geometry", None, "Not tested until the joints pass.")
        return
    speeds_deg_s = np.array(measure_speeds())
    yield _diagnose_speed(spec, speeds_deg_s)
    yield _diagnose_geometry(spec, servos_deg, measurement)
    if spec.symmetry.mirror:
        yield _diagnose_mirror(spec, measurement, offsets_deg, speeds_deg_s)


def list_unverified_parameters(spec: GripperSpec) -> Iterator[DiagnosticResult]:
    """Yield an untested result for each part of `spec` that affects training but that markers cannot measure."""
    kind = spec.object.kind
    text = (
        "Markers do not measure the fingertip position (the last link_mm), the finger's width_mm, or the size of the "
        f"{kind} and its alignment with its marker. Compare the outlines in the image with the parts, and measure "
        "them."
    )
    yield DiagnosticResult("outlines", None, text)
    if (symmetry_order := spec.symmetry.object_turns) > 1:
        text = (
            f"A marker cannot verify that the {kind} is symmetric under a rotation of {360 / symmetry_order:g} "
            "degrees. Check it visually."
        )
        yield DiagnosticResult("object_turns", None, text)
    text = "Friction, backlash and servo compliance are not tested. `griplab rig fit` identifies them and the outlines."
    yield DiagnosticResult("contacts", None, text)


def _compute_camera_angles_deg(spec: GripperSpec, poses: np.ndarray) -> np.ndarray:
    return Kinematics(spec).compute_joints_deg(torch.tensor(poses, dtype=torch.float32)).numpy()


def _compute_orientation_angles_deg(spec: GripperSpec, poses: np.ndarray) -> np.ndarray:
    """Return joint angles, with each finger's last one from its marker's orientation, modulo 90 degrees.

    Unlike the marker's position, its orientation does not depend on `along_mm` and `across_mm`.
    """
    angles_deg, start = _compute_camera_angles_deg(spec, poses).astype(float), 0
    for finger in spec.fingers:
        end = start + len(finger.joints)
        difference_deg = poses[len(spec.fingers) + end - 1, 2] - angles_deg[start:end].sum()
        angles_deg[end - 1] += (difference_deg + 45) % 90 - 45
        start = end
    return angles_deg


def _get_excess_deg(joint: Joint, angle_deg: float) -> float:
    """Return the distance of `angle_deg` outside `range_deg`, which is negative inside the range."""
    return max(joint.range_deg[0] - angle_deg, angle_deg - joint.range_deg[1])


def _diagnose_joint(
    spec: GripperSpec, index: int, move: JointTestMove, servo_deg: float, offset_deg: float
) -> DiagnosticResult:
    joint = spec.joints[index]
    rotations_deg = wrap_deg(
        _compute_camera_angles_deg(spec, move.poses_after) - _compute_camera_angles_deg(spec, move.poses_before)
    )
    moved_index, problem = int(np.argmax(np.abs(rotations_deg))), None
    rotations = (
        f"the servo turned {move.servo_rotation_deg:+.1f} degrees and marker {joint.marker.id} "
        f"{rotations_deg[index]:+.1f}"
    )
    if abs(move.servo_rotation_deg) < TEST_MOVE_DEG / 2:
        advice = describe_speed_problem(joint.servo, spec) or f"Free its link. {get_torque_advice(spec)}"
        problem = (
            f"Rotation is too small: the servo turned {abs(move.servo_rotation_deg):.1f} of {TEST_MOVE_DEG} degrees "
            f"(minimum {TEST_MOVE_DEG / 2:g}). {advice}"
        )
    elif abs(rotations_deg[moved_index]) < TEST_MOVE_DEG / 4:
        problem = (
            f"No marker followed the servo: {rotations} (minimum {TEST_MOVE_DEG / 4:g}). Tighten the servo's horn."
        )
    elif moved_index != index:
        moved_joint = spec.joints[moved_index]
        problem = (
            f"Wrong link moved: marker {moved_joint.marker.id} turned {rotations_deg[moved_index]:+.1f} degrees, and "
            f"the expected marker {joint.marker.id} only {rotations_deg[index]:+.1f}. Swap ids {joint.id} and "
            f"{moved_joint.id} in the rig file."
        )
    elif rotations_deg[index] * move.servo_rotation_deg < 0:
        corrected_offset_deg = 2 * servo_deg + offset_deg - joint.offset_deg
        problem = (
            f"Wrong direction: {rotations}, but the signs must match. "
            f"{describe_calibration(joint, -joint.sign, corrected_offset_deg)}"
        )
    elif abs(rotations_deg[index] - move.servo_rotation_deg) > MAX_OFFSET_DEG:
        problem = (
            f"Rotation mismatch: {rotations} (limit {MAX_OFFSET_DEG} degrees apart). Check the link for backlash, and "
            "measure its marker's along_mm and across_mm."
        )
    elif abs(offset_deg) > MAX_OFFSET_DEG:
        problem = (
            f"Angle mismatch: the camera measures {offset_deg:+.1f} degrees from the servo's angle (limit "
            f"{MAX_OFFSET_DEG}). Measure its marker's along_mm and across_mm. If they are correct: "
            f"{describe_calibration(joint, joint.sign, joint.offset_deg + offset_deg)}"
        )
    measured = (
        f"Turned {move.servo_rotation_deg:+.1f} degrees, and marker {joint.marker.id} {rotations_deg[index]:+.1f}."
    )
    return make_diagnostic_result(f"joint of servo {joint.id}", measured, problem)


def _diagnose_speed(spec: GripperSpec, speeds_deg_s: np.ndarray) -> DiagnosticResult:
    target_deg_s, slowest_joint, problem = spec.motion.speed_deg_s, spec.joints[int(np.argmin(speeds_deg_s))], None
    min_speed_deg_s = MIN_SPEED_FRACTION * min(target_deg_s, MAX_MEASURABLE_SPEED_DEG_S)
    if speeds_deg_s.min() < min_speed_deg_s:
        advice = f"Free its link and check the supply, or lower motion.speed_deg_s. {get_torque_advice(spec)}"
        problem = (
            f"Servo {slowest_joint.id} is too slow: {speeds_deg_s.min():.0f} deg/s (minimum {min_speed_deg_s:.0f} for "
            f"motion.speed_deg_s {target_deg_s:g}). {describe_speed_problem(slowest_joint.servo, spec) or advice}"
        )
    speed_range = f"{speeds_deg_s.min():.0f} to {speeds_deg_s.max():.0f}"
    return make_diagnostic_result(
        "speed", f"The joints reached {speed_range} deg/s; motion.speed_deg_s is {target_deg_s:g}.", problem
    )


def _diagnose_latency(spec: GripperSpec, latency_frames: int, frame_period_s: float) -> DiagnosticResult:
    stale_frames, recommended_frames = spec.required_hardware.stale_frames, latency_frames + 1
    latency = f"{latency_frames} frames ({1000 * latency_frames * frame_period_s:.0f} ms)"
    measured, problem = f"The camera lags by {latency}.", None
    if stale_frames > recommended_frames:
        measured += f" hardware.stale_frames: {recommended_frames} would save robot time."
    if latency_frames > stale_frames:
        problem = (
            f"Camera latency is too high: {latency}, but only {stale_frames} are dropped after a move. Set "
            f"hardware.stale_frames: {recommended_frames}."
        )
    return make_diagnostic_result("delay", measured, problem)


def _diagnose_geometry(spec: GripperSpec, servos_deg: list[float], measurement: MarkerMeasurement) -> DiagnosticResult:
    residuals_mm = measurement.compute_residuals_mm(spec, servos_deg)
    worst_index, problem = int(np.argmax(residuals_mm)), None
    # The residual grows in other poses, so the limit is half of the tolerance during a run.
    limit_mm = spec.required_hardware.markers.tolerance_mm / 2
    if residuals_mm[worst_index] > limit_mm:
        x_mm, y_mm, _ = measurement.poses[worst_index]
        keys = "object.centre_mm" if worst_index == len(residuals_mm) - 1 else "link_mm, along_mm and across_mm"
        problem = (
            f"Position mismatch: marker {spec.marker_ids[worst_index]} at ({x_mm:.1f}, {y_mm:.1f}) mm is "
            f"{residuals_mm[worst_index]:.1f} mm from its position in the rig file (limit {limit_mm:g} mm, half of "
            f"hardware.markers.tolerance_mm). Measure {keys} again."
        )
    return make_diagnostic_result(
        "geometry", f"Markers are within {residuals_mm[worst_index]:.1f} mm of the rig file.", problem
    )


def _diagnose_mirror(
    spec: GripperSpec, measurement: MarkerMeasurement, offsets_deg: np.ndarray, speeds_deg_s: np.ndarray
) -> DiagnosticResult:
    """Compare each joint with its mirror image, and a hinged object's position with the midline."""
    chains = np.split(np.arange(len(spec.joints)), np.cumsum([len(finger.joints) for finger in spec.fingers])[:-1])
    mirror_indices = np.concatenate(chains[::-1])
    # At the joint angles that the camera measures, only a length error leaves a residual.
    camera_angles_deg = _compute_camera_angles_deg(spec, measurement.poses).tolist()
    length_errors_mm = measurement.compute_residuals_mm(spec, camera_angles_deg)[len(spec.fingers) : -1]
    length_differences_mm = np.abs(length_errors_mm - length_errors_mm[mirror_indices])
    offset_differences_deg = np.abs(offsets_deg + offsets_deg[mirror_indices])
    differences = []
    for index in np.flatnonzero(length_differences_mm > MIRROR_TOLERANCE_MM)[:1]:
        differences.append((index, f"length by {length_differences_mm[index]:.1f} mm (limit {MIRROR_TOLERANCE_MM:g})"))
    for index in np.flatnonzero(offset_differences_deg > MAX_OFFSET_DEG)[:1]:
        differences.append((index, f"offset_deg by {offset_differences_deg[index]:.1f} (limit {MAX_OFFSET_DEG})"))
    for index in np.flatnonzero(speeds_deg_s < speeds_deg_s[mirror_indices] / 2)[:1]:
        speeds = f"{speeds_deg_s[index]:.0f} and {speeds_deg_s[mirror_indices[index]]:.0f} deg/s"
        differences.append((index, f"speed, at {speeds} (limit a factor of 2)"))
    problems = [
        f"the joints of servos {spec.joints[index].id} and {spec.joints[mirror_indices[index]].id} differ in "
        f"{difference}"
        for index, difference in differences
    ]
    if spec.object.is_hinged and abs(measurement.poses[-1, 0]) > MIRROR_TOLERANCE_MM:
        problems.append(
            f"the {spec.object.kind} is {abs(measurement.poses[-1, 0]):.1f} mm off the midline (limit "
            f"{MIRROR_TOLERANCE_MM:g})"
        )
    if problems:
        return DiagnosticResult(
            "mirror", False, f"Not symmetric: {'; '.join(problems)}. Correct the rig, or set symmetry.mirror: false."
        )
    return DiagnosticResult("mirror", True, "Both sides agree in length, angle and speed.")
