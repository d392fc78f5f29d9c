"""Joint-space transitions of a rig with `model:`, and their one-step predictions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from ..angles import wrap_deg
from ..rig.model_kinematics import ModelKinematics
from ..rig.model_simulator import ModelSimulator
from ..rig.model_spec import ModelRigSpec
from ..store.episodes import Episodes

RESTING_HEIGHT_TOLERANCE_MM, RESTING_TILT_TOLERANCE_DEG = 5.0, 3.5
"""A free object that is measured within both of lying flat on the table is taken to lie flat."""
MIN_HINGE_DISPLACEMENT_DEG, MIN_FREE_DISPLACEMENT = 1.5, 4.5
"""An encoder measures a hinge, and a camera measures a free object, in millimeters and degrees."""
UP = np.array([0.0, 0.0, 1.0])


@dataclass(frozen=True)
class JointTransitions:
    """Task-independent transitions of one rig. An object's pose has the format of `JointReading.object_pose`."""

    joints_deg: np.ndarray  # [transitions, 2, joints]: before and after
    goals_deg: np.ndarray  # [transitions, 2, joints]: of the previous control period and of this one
    object_poses: np.ndarray  # [transitions, 2, pose]
    durations_s: np.ndarray  # [transitions]

    @staticmethod
    def from_episodes(episodes: Episodes, rig: ModelRigSpec) -> JointTransitions:
        """Convert `episodes`. Their observations hold the goals, so their actions are not read."""
        rows = episodes.observation_rows
        pairs = episodes.observations[rows[:, None] + [0, 1]].astype(float)
        return JointTransitions(*ModelKinematics(rig).split_observation(pairs), episodes.durations_s[rows + 1])

    def __len__(self) -> int:
        return len(self.joints_deg)

    def __getitem__(self, rows: np.ndarray | slice) -> JointTransitions:
        return JointTransitions(*(values[rows] for values in vars(self).values()))

    @property
    def displacements(self) -> np.ndarray:
        """The object's displacement in each transition, in the columns of `compute_pose_differences`."""
        return compute_pose_differences(self.object_poses[:, 1], self.object_poses[:, 0])

    @property
    def is_displaced(self) -> np.ndarray:
        """A mask of the transitions in which the object moved by more than measurement noise."""
        return exceeds_noise(self.displacements)

    def find_sequences(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the first index and the length [sequences] of each sequence of consecutive transitions."""
        pairs = np.concatenate([self.joints_deg, self.goals_deg, self.object_poses], axis=-1)
        starts = np.flatnonzero(np.concatenate([[True], (pairs[1:, 0] != pairs[:-1, 1]).any(axis=1)]))
        return starts, np.diff(starts, append=len(self))


def compute_residuals(twins: Sequence[ModelRigSpec], transitions: JointTransitions) -> np.ndarray:
    """Return predicted minus measured joint angles and object poses, as [twins, transitions, joints + object].

    A reading has no velocities, so each sequence is simulated with teacher forcing: the measured positions replace the
    simulated ones before every control period, and the simulated velocities carry over. A free object that was
    measured at rest starts at rest, even if a wrong twin has launched it.
    """
    starts, lengths = transitions.find_sequences()
    simulator, twin_count = ModelSimulator(twins, copies=len(starts)), len(twins)
    starts, lengths = np.tile(starts, twin_count), np.tile(lengths, twin_count)
    twin_indices = np.arange(len(starts)) // (len(starts) // twin_count)
    joints_deg, goals_deg = transitions.joints_deg, transitions.goals_deg
    start_poses = _rest_on_table(transitions.object_poses[:, 0], simulator.rest_pose)
    starts_at_rest = ~np.roll(transitions.is_displaced, 1)
    predicted_deg = np.empty((twin_count, *joints_deg[:, 0].shape))
    predicted_poses = np.empty((twin_count, *start_poses.shape))

    simulator.set_state(joints_deg[starts, 0], start_poses[starts], goals_deg[starts, 0])
    for step in range(lengths.max()):
        rows, active = starts + np.minimum(step, lengths - 1), np.flatnonzero(step < lengths)
        simulator.set_positions(joints_deg[rows, 0], start_poses[rows])
        if not simulator.spec.object.is_hinged:
            simulator.stop_object(np.flatnonzero(starts_at_rest[rows]))
        simulator.stream(goals_deg[rows, 1], active)
        predicted_deg[twin_indices[active], rows[active]] = simulator.get_servos_deg()[active]
        predicted_poses[twin_indices[active], rows[active]] = simulator.get_object_pose()[active]
    object_residuals = compute_pose_differences(predicted_poses, transitions.object_poses[:, 1])
    return np.concatenate([predicted_deg - joints_deg[:, 1], object_residuals], axis=-1)


def exceeds_noise(displacements: np.ndarray) -> np.ndarray:
    """Return a mask of the `displacements` [transitions, columns] that are too large for measurement noise."""
    threshold = MIN_HINGE_DISPLACEMENT_DEG if displacements.shape[-1] == 1 else MIN_FREE_DISPLACEMENT
    return (np.abs(displacements) > threshold).any(axis=-1)


def compute_pose_differences(poses: np.ndarray, reference_poses: np.ndarray) -> np.ndarray:
    """Return `poses` - `reference_poses`: a hinge's angle [..., 1], or x, y and the rotation about z [..., 3]."""
    if poses.shape[-1] == 1:
        return wrap_deg(poses - reference_poses)
    rotations = _get_orientation(poses) * _get_orientation(reference_poses).inv()
    return np.concatenate([(poses - reference_poses)[..., :2], rotations.as_rotvec(degrees=True)[..., 2:]], axis=-1)


def _rest_on_table(poses: np.ndarray, rest_pose: np.ndarray) -> np.ndarray:
    """Remove the noise in the height and tilt of `poses` [poses, pose], which would make a free object bounce."""
    if poses.shape[-1] == 1:
        return poses
    orientations = _get_orientation(poses)
    local_up = orientations.inv().apply(UP)
    normals = orientations.apply(local_up.round())  # The face normal that is nearest to vertical.
    is_resting = (np.abs(poses[:, 2] - rest_pose[2]) < RESTING_HEIGHT_TOLERANCE_MM) & (
        np.abs(local_up).max(axis=1) > np.cos(np.radians(RESTING_TILT_TOLERANCE_DEG))
    )
    flat_poses = poses.copy()
    flat_poses[:, 2] = rest_pose[2]
    flat_poses[:, 3:] = (Rotation.from_rotvec(np.cross(normals, UP)) * orientations).as_quat(scalar_first=True)
    return np.where(is_resting[:, None], flat_poses, poses)


def _get_orientation(poses: np.ndarray) -> Rotation:
    return Rotation.from_quat(poses[..., 3:], scalar_first=True)
