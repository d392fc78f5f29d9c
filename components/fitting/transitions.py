"""Marker-space transitions for system identification: one-step predictions, residuals and outlier detection."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ..angles import wrap_deg
from ..rig.gripper_spec import GripperSpec
from ..rig.kinematics import Kinematics
from ..rig.simulator import PlanarSimulator
from ..store.episodes import Episodes
from .robust import find_inliers, subtract_mean_angle

MIN_POSE_OUTLIER = 5.0
"""In millimeters or degrees. A link marker with a smaller pose residual is never an outlier."""
MIN_OBJECT_OUTLIER = 15.0
"""In millimeters or degrees. An object pose with a smaller one-step residual is never an outlier."""


@dataclass(frozen=True)
class MarkerTransitions:
    """Task-independent transitions of one rig. A marker pose is (x in mm, y in mm, angle in degrees)."""

    before: np.ndarray  # [transitions, markers, 3]
    goals_deg: np.ndarray  # [transitions, joints]
    after: np.ndarray  # [transitions, markers, 3]
    follows_reset: np.ndarray  # [transitions] bool

    @staticmethod
    def from_episodes(episodes: Episodes, rig: GripperSpec) -> MarkerTransitions:
        """Convert `episodes`, whose actions are normalized to the joint ranges of `rig`."""
        markers, rows = episodes.observations.reshape(len(episodes.observations), -1, 3), episodes.observation_rows
        goals_deg = Kinematics(rig).to_goals_deg(torch.as_tensor(episodes.actions)).numpy()
        return MarkerTransitions(
            markers[rows], goals_deg, markers[rows + 1], np.diff(episodes.episode_indices, prepend=-1) > 0
        )

    def __len__(self) -> int:
        return len(self.before)

    def __getitem__(self, rows: np.ndarray | slice) -> MarkerTransitions:
        return MarkerTransitions(*(values[rows] for values in vars(self).values()))

    @property
    def has_predecessor(self) -> np.ndarray:
        """A mask [transitions] of those that start on the frame on which the previous one ends."""
        return np.concatenate([[False], (self.before[1:] == self.after[:-1]).all(axis=(1, 2))])

    def compute_object_displacement(self, rig: GripperSpec) -> np.ndarray:
        """Return the object's displacement [transitions, object degrees of freedom], in millimeters and degrees."""
        return compute_pose_differences(self.after[:, -1], self.before[:, -1], rig)


def compute_joints_deg(rig: GripperSpec, markers: np.ndarray) -> np.ndarray:
    """Return the joint angles [..., joints] that the geometry of `rig` gives for `markers` [..., markers, 3]."""
    return Kinematics(rig).compute_joints_deg(torch.as_tensor(markers, dtype=torch.float32)).double().numpy()


def compute_pose_residuals(rig: GripperSpec, markers: np.ndarray) -> np.ndarray:
    """Return each link marker's residual [poses, joints, 3] from the nearest pose that `rig` permits.

    The angle is included because positions identify a link's length only through the curvature of a short arc, whereas
    the next marker's rotation identifies it much more precisely.
    """
    kinematics, measured = Kinematics(rig), torch.as_tensor(markers, dtype=torch.float32)
    nearest = kinematics.compute_markers(kinematics.compute_joints_deg(measured), measured[:, -1])
    residuals = (nearest - measured)[:, len(rig.fingers) : -1].double().numpy()
    residuals[..., 2] = subtract_mean_angle(residuals[..., 2])  # A marker's mounting angle is arbitrary.
    return residuals


def predict_markers(twins: Sequence[GripperSpec], before: np.ndarray, goals_deg: np.ndarray) -> np.ndarray:
    """Simulate one step in each of `twins`, and return the final marker poses [twins, transitions, markers, 3].

    The step starts at the measured poses `before` [transitions, markers, 3], with `goals_deg` [transitions, joints].
    """
    simulator, motion, twin_count = PlanarSimulator(twins, copies=len(before)), twins[0].motion, len(twins)
    links_deg = np.concatenate([compute_joints_deg(twin, before) for twin in twins])
    simulator.set_state(links_deg - simulator.zeros_deg, np.tile(before[:, -1], (twin_count, 1)))
    simulator.move_to(np.tile(goals_deg, (twin_count, 1)), motion.timeout_s, motion.settle_s)
    return simulator.get_markers().reshape(twin_count, *before.shape)


def compute_residuals(twins: Sequence[GripperSpec], transitions: MarkerTransitions) -> np.ndarray:
    """Return predicted minus measured joint angles and object poses, in degrees and millimeters.

    The shape is [twins, transitions, joints + object degrees of freedom].
    """
    return np.array(
        [
            np.hstack(
                [
                    compute_joints_deg(twin, predicted) - compute_joints_deg(twin, transitions.after),
                    compute_pose_differences(predicted[:, -1], transitions.after[:, -1], twin),
                ]
            )
            for twin, predicted in zip(
                twins, predict_markers(twins, transitions.before, transitions.goals_deg), strict=True
            )
        ]
    )


def compute_pose_differences(poses: np.ndarray, reference_poses: np.ndarray, rig: GripperSpec) -> np.ndarray:
    """Return `poses` - `reference_poses` [..., 3] in the object's degrees of freedom, with the angle wrapped."""
    differences = poses - reference_poses
    differences[..., 2] = wrap_deg(differences[..., 2])
    return differences[..., rig.object.free_columns]


def find_valid_link_poses(rig: GripperSpec, transitions: MarkerTransitions) -> np.ndarray:
    """Return a mask of the `transitions` whose link markers have no outlier residual under the geometry of `rig`."""
    residuals = compute_pose_residuals(rig, np.concatenate([transitions.before, transitions.after]))
    is_valid = find_inliers(residuals, MIN_POSE_OUTLIER).reshape(2, len(transitions), -1).all(axis=(0, 2))
    return is_valid if is_valid.any() else ~is_valid


def find_valid_object_poses(
    rig: GripperSpec, transitions: MarkerTransitions, object_residuals: np.ndarray
) -> np.ndarray:
    """Return a mask of the `transitions` with two plausible object poses, given one-step `object_residuals`.

    A wrong measurement, such as a flipped angle, causes a large residual in every transition that ends or starts on it,
    or a jump that the next transition reverts. Any other large residual is model error, and remains valid.
    """
    is_large = ~find_inliers(object_residuals, MIN_OBJECT_OUTLIER)  # [transitions, the object's free columns]
    displacement, has_predecessor = transitions.compute_object_displacement(rig), transitions.has_predecessor[:, None]
    previous_displacement = np.roll(displacement, 1, axis=0)
    reverts = np.abs(previous_displacement + displacement) < np.abs(previous_displacement) / 2
    has_valid_start = has_predecessor & ~np.roll(is_large, 1, axis=0)
    has_valid_end = np.roll(has_predecessor & ~is_large & ~reverts, -1, axis=0)
    follows_outlier = has_predecessor & np.roll(is_large & ~has_valid_end, 1, axis=0)
    return ~(is_large & ~(has_valid_start & has_valid_end) | follows_outlier).any(axis=1)
