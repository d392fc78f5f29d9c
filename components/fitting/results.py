"""Results of identifying a planar gripper: its twin's accuracy, its symmetries, the fitted rig and its overlay."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import torch

from ..config import validate_config
from ..rig.gripper_spec import GripperSpec, Joint, Symmetry
from ..rig.hardware.vision.images import draw_outlines, write_image
from ..rig.hardware.vision.tracker import compute_outlines_mm
from ..rig.kinematics import Kinematics
from ..rig.protocol import Picture
from .accuracy import MIN_DISPLACEMENT, MIN_DISPLACEMENT_SIGMAS, TwinAccuracy, is_motion_significant
from .priors import round_floats
from .transitions import (
    MarkerTransitions,
    compute_joints_deg,
    compute_pose_differences,
    compute_residuals,
    find_valid_link_poses,
    find_valid_object_poses,
)

SHIFT_DECIMALS, ANGLE_DECIMALS = 3, 6
MIN_EXPLAINED_FOR_SYMMETRY = 0.5
MAX_MIRROR_EXPLAINED_LOSS = 0.1
"""Mirror symmetry holds if mirroring the transitions reduces `TwinAccuracy.explained` by less than this."""
REMOVED_OBJECT_POSITION_MM = (0.0, 1000.0)
CANVAS_SIZE_PX, CANVAS_GRAY_LEVEL, MARKER_COLOR = 720, 60, (255, 255, 255)


def measure_twin_accuracy(
    twin: GripperSpec, transitions: MarkerTransitions, selected: np.ndarray | None = None
) -> TwinAccuracy:
    """Evaluate `twin` on `transitions`, averaged over the mask `selected` (default: `find_valid_transitions`).

    `object_moved` always refers to all `transitions`.
    """
    residuals = compute_residuals([twin], transitions)[0]
    selected = _find_valid_rows(twin, transitions, residuals) if selected is None else selected
    displacements = transitions.compute_object_displacement(twin)[selected]
    return TwinAccuracy.from_residuals(residuals[selected], displacements, has_object_moved(twin, transitions))


def find_valid_transitions(twin: GripperSpec, transitions: MarkerTransitions) -> np.ndarray:
    """Return a mask of the `transitions` without measurement outliers. They must be consecutive, not a sample."""
    return _find_valid_rows(twin, transitions, compute_residuals([twin], transitions)[0])


def has_object_moved(twin: GripperSpec, transitions: MarkerTransitions) -> bool:
    """Return whether the object's displacement in `transitions` exceeds marker noise and outliers."""
    noise = np.array([twin.twin.marker_noise_mm, twin.twin.marker_noise_mm, twin.twin.marker_noise_deg])
    threshold = np.maximum(MIN_DISPLACEMENT, MIN_DISPLACEMENT_SIGMAS * noise[twin.object.free_columns])

    def exceeds_threshold(starts: np.ndarray) -> np.ndarray:
        return (np.abs(compute_pose_differences(transitions.after[:, -1], starts[:, -1], twin)) > threshold).any(axis=1)

    # After an outlier in one frame, the object is measured where it was two frames earlier.
    reverts = transitions.has_predecessor & ~exceeds_threshold(np.roll(transitions.before, 1, axis=0))
    return is_motion_significant(exceeds_threshold(transitions.before) & ~reverts & ~np.roll(reverts, -1))


def _find_valid_rows(twin: GripperSpec, transitions: MarkerTransitions, residuals: np.ndarray) -> np.ndarray:
    return find_valid_link_poses(twin, transitions) & find_valid_object_poses(
        twin, transitions, residuals[:, len(twin.joints) :]
    )


def build_fitted_rig(rig: GripperSpec, twin: GripperSpec, symmetry: Symmetry) -> GripperSpec:
    """Return `rig` with the geometry and physics of `twin`. Its identity, connection and limits are unchanged.

    With `hardware:`, each servo's zero moves into its joint's angles, which still denote the same servo ticks.
    """
    identified = round_floats(twin.model_dump(include={"fingers", "object", "twin"}))
    joint_entries = [entry for finger in identified["fingers"] for entry in finger["joints"]]
    for entry, joint in zip(joint_entries, rig.joints, strict=True):
        if rig.hardware:
            joint = _shift_joint_angles(joint, identified["twin"]["servos"][joint.id].pop("zero_deg"))
        entry |= joint.model_dump(exclude={"link_mm", "marker"})
    return validate_config(GripperSpec, dict(rig) | identified | {"symmetry": symmetry}, "The fitted rig")


def detect_symmetry(twin: GripperSpec, transitions: MarkerTransitions) -> Symmetry:
    """Return the symmetries of `twin` that `transitions` support, or none if it predicts the object poorly."""
    is_valid = find_valid_transitions(twin, transitions)
    explained = measure_twin_accuracy(twin, transitions, is_valid).explained
    if explained < MIN_EXPLAINED_FOR_SYMMETRY:
        return Symmetry()
    order = max(order for order in range(1, 13) if twin.object.has_rotational_symmetry(order))
    mirror = (
        twin.is_mirror_symmetric
        and measure_twin_accuracy(twin, _mirror_transitions(twin, transitions), is_valid).explained
        > explained - MAX_MIRROR_EXPLAINED_LOSS
    )
    return Symmetry(mirror=mirror, object_turns=order)


def remove_object(rig: GripperSpec) -> GripperSpec:
    """Return `rig` with its object out of the fingers' reach."""
    return rig.model_copy(update={"object": rig.object.model_copy(update={"centre_mm": REMOVED_OBJECT_POSITION_MM})})


def mask_object_poses(transitions: MarkerTransitions) -> MarkerTransitions:
    """Return `transitions` with all object poses at the position that `remove_object` sets."""
    before, after = transitions.before.copy(), transitions.after.copy()
    before[:, -1] = after[:, -1] = (*REMOVED_OBJECT_POSITION_MM, 0)
    return replace(transitions, before=before, after=after)


def _shift_joint_angles(joint: Joint, shift_deg: float) -> Joint:
    """Add `shift_deg` to offset_deg, range_deg and home_deg, so that the joint's travel in ticks is unchanged."""
    shift_deg = round(shift_deg, SHIFT_DECIMALS)
    shifted = joint.model_copy(update={"offset_deg": round(joint.offset_deg + shift_deg, ANGLE_DECIMALS)})

    def shift_angle(angle_deg: float) -> float:
        result_deg, ticks = round(angle_deg + shift_deg, ANGLE_DECIMALS), joint.to_ticks(angle_deg)
        # Rounding can move an angle that lies midway between two ticks to the other one.
        correction_deg = (ticks - shifted.to_ticks(result_deg)) * joint.sign * 2 * 10**-ANGLE_DECIMALS
        return round(result_deg + correction_deg, ANGLE_DECIMALS)

    low_deg, high_deg = map(shift_angle, joint.range_deg)
    home_deg = min(max(shift_angle(joint.home_deg), low_deg), high_deg)
    return shifted.model_copy(update={"range_deg": (low_deg, high_deg), "home_deg": home_deg})


def _mirror_transitions(twin: GripperSpec, transitions: MarkerTransitions) -> MarkerTransitions:
    """Reflect `transitions` across the symmetry axis of `twin`."""
    kinematics = Kinematics(twin)

    def mirror_joints(angles_deg: np.ndarray) -> torch.Tensor:
        return kinematics.mirror_joints_deg(torch.tensor(angles_deg, dtype=torch.float32))

    def mirror_markers(markers: np.ndarray) -> np.ndarray:
        pose = torch.tensor(markers[:, -1] * [-1, 1, -1] + [0, 0, twin.object.mirror_deg], dtype=torch.float32)
        return kinematics.compute_markers(mirror_joints(compute_joints_deg(twin, markers)), pose).numpy()

    return MarkerTransitions(
        mirror_markers(transitions.before),
        mirror_joints(transitions.goals_deg).numpy(),
        mirror_markers(transitions.after),
        transitions.follows_reset,
    )


def write_overlay(path: Path, rig: GripperSpec, markers: np.ndarray, picture: Picture | None) -> None:
    """Draw the outlines of `rig` at the poses `markers` [markers, 3], and write the image to `path`.

    The background is `picture` or, without a calibrated one, a plain canvas with the marker positions.
    """
    if picture and picture.mm_to_px is not None:
        image, mm_to_px = cv2.imdecode(np.frombuffer(picture.jpeg, np.uint8), cv2.IMREAD_COLOR), picture.mm_to_px
    else:
        image, mm_to_px = _render_markers(rig, markers)
    kinematics, measured = Kinematics(rig), torch.tensor(markers, dtype=torch.float32)
    poses = kinematics.compute_markers(kinematics.compute_joints_deg(measured), measured[-1]).numpy()
    assert image is not None
    write_image(draw_outlines(image, compute_outlines_mm(rig, poses), mm_to_px), path)


def _render_markers(rig: GripperSpec, markers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a canvas that shows `markers`, and its homography [3, 3] from millimeters to pixels."""
    low_mm, high_mm = markers[:, :2].min(axis=0), markers[:, :2].max(axis=0)
    px_per_mm = CANVAS_SIZE_PX / ((high_mm - low_mm).max() + 3 * rig.object.radius_mm)
    scales = np.array([px_per_mm, -px_per_mm])
    shift_px = CANVAS_SIZE_PX / 2 - scales * (low_mm + high_mm) / 2
    image = np.full((CANVAS_SIZE_PX, CANVAS_SIZE_PX, 3), CANVAS_GRAY_LEVEL, np.uint8)
    for center_px in (markers[:, :2] * scales + shift_px).round().astype(int).tolist():
        cv2.drawMarker(image, center_px, MARKER_COLOR)
    return image, np.vstack([np.column_stack([np.diag(scales), shift_px]), [0, 0, 1]])
