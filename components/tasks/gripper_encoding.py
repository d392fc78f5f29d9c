"""The state representations of a planar gripper."""

from itertools import accumulate

import torch
from torch import Tensor

from ..angles import wrap_deg
from ..rig.kinematics import Kinematics
from .action_codec import JointActionCodec, rescale_actions
from .encoding import Encoding, RigStateEncoder
from .task import Task

LENGTH_SCALE_MM = 40.0
TRAVEL_SCALE_DEG = 30.0
PROXIMITY_SCALE_MM = 5.0
PATH_TIME_FRACTIONS = torch.tensor([[0.0], [0.25], [0.5], [1.0]])
"""Sample times along a move. A fingertip can touch the object midway and be clear of it at both ends."""


class GripperStateEncoder(RigStateEncoder):
    """Base class of the gripper's state representations."""

    def __init__(self, kinematics: Kinematics, task: Task, encoding: Encoding, action_codec: JointActionCodec) -> None:
        super().__init__(len(kinematics.spec.joints), task, encoding, action_codec)
        self.kinematics, self.rig = kinematics, kinematics.spec
        self._first_modeled_marker = 0

    def get_height_mm(self, state: Tensor) -> Tensor:
        return torch.zeros(state.shape[:-1])

    def get_fingertips_mm(self, state: Tensor) -> Tensor:
        tip_indices = [count - 1 for count in accumulate(len(finger.joints) for finger in self.rig.fingers)]
        return self.kinematics.compute_link_ends_mm(self.get_joints_deg(state))[..., tip_indices, :]

    def compute_hold_action(self, state: Tensor) -> Tensor:
        return self.kinematics.to_actions(self.get_joints_deg(state))

    def compute_errors(self, state: Tensor, true_state: Tensor) -> dict[str, Tensor]:
        differences = (self.to_observation(state) - self.to_observation(true_state)).unflatten(-1, (-1, 3))
        names = [name.replace(" ", "_") for name in self.rig.marker_names]
        errors = {
            f"{name}_{axis}_mm": differences[..., marker, column].abs()
            for marker, name in enumerate(names[:-1] if self.rig.object.is_hinged else names)
            for column, axis in enumerate("xy")
            if marker >= self._first_modeled_marker
        }
        return errors | {f"{names[-1]}_deg": wrap_deg(differences[..., -1, 2]).abs()}


class JointStateEncoder(GripperStateEncoder):
    """State: the joint angles estimated from the markers, then the unconstrained coordinates of the object's pose.

    All features are scaled to within a few units of zero.
    """

    has_scaled_model_inputs = True
    min_target_scale = 4.0  # Degrees or millimeters.

    def __init__(self, kinematics: Kinematics, task: Task, encoding: Encoding, action_codec: JointActionCodec) -> None:
        super().__init__(kinematics, task, encoding, action_codec)
        rig = self.rig
        self._first_modeled_marker = len(rig.fingers)  # The base markers are fixed, so the state omits them.
        self._center_mm = torch.tensor(rig.object.centre_mm, dtype=torch.float32)
        self._is_hinged, self._free_columns = rig.object.is_hinged, rig.object.free_columns
        self._contact_radius_mm = rig.object.radius_mm + 0.75 * rig.fingers[0].width_mm
        joint_counts = [len(finger.joints) for finger in rig.fingers]
        self.has_finger_pair = joint_counts == joint_counts[:1] * 2 and not task.sensors  # Sensors cannot be mirrored.
        # Columns of `_compute_finger_features`: all of the first finger, and its tip's proximity features.
        joints = torch.arange(self._joint_count)
        joint_of_column = torch.cat([joints, joints.repeat_interleave(2), joints.repeat(3)])
        self._first_finger_columns = (joint_of_column < self._joint_count // 2).nonzero()[:, 0]
        self._first_tip_columns = (joint_of_column == self._joint_count // 2 - 1).nonzero()[-3:, 0]

    def to_state(self, observation: Tensor) -> Tensor:
        markers = observation.unflatten(-1, (-1, 3))
        return self._join_state(self.kinematics.compute_joints_deg(markers), markers[..., -1, self._free_columns])

    def to_observation(self, state: Tensor) -> Tensor:
        pose = self.get_object_pose(state).clone()
        pose[..., 2] = wrap_deg(pose[..., 2])
        return self.kinematics.compute_markers(self.get_joints_deg(state), pose).flatten(-2)

    def get_object_pose(self, state: Tensor) -> Tensor:
        if self._is_hinged:
            return torch.cat([self._center_mm.expand(*state.shape[:-1], 2), state[..., -1:]], dim=-1)
        return state[..., -3:]

    def compute_body_features(self, state: Tensor) -> Tensor:
        finger_features = self._compute_finger_features(self.get_joints_deg(state), state)
        return torch.cat([finger_features, self._compute_object_features(state)], dim=-1)

    def compute_model_inputs(self, state: Tensor, goal: Tensor, action: Tensor) -> Tensor:
        unobstructed_deg = self.kinematics.predict_unobstructed_deg(self.get_joints_deg(state), action)
        travel = (unobstructed_deg - self.get_joints_deg(state)) / TRAVEL_SCALE_DEG
        parts = [
            self.compute_body_features(state),
            self._compute_finger_features(unobstructed_deg, state),
            travel,
            self._action_codec.encode(action),
        ]
        return torch.cat(parts, dim=-1)

    def compute_finger_inputs(self, state: Tensor, action: Tensor) -> Tensor:
        """Encode the second finger as the first finger of the mirrored state, so that both share one network."""
        kinematics, joints_per_finger = self.kinematics, self._joint_count // 2
        states, goals_deg = torch.stack([state, self.mirror_state(state)], dim=-2), kinematics.to_goals_deg(action)
        joints_deg = self.get_joints_deg(states)
        goals_deg = torch.stack([goals_deg, kinematics.mirror_joints_deg(goals_deg)], dim=-2)
        path_deg = kinematics.interpolate_move_deg(
            joints_deg[..., None, :], goals_deg[..., None, :], PATH_TIME_FRACTIONS
        )
        path_features = self._compute_finger_features(path_deg, states[..., None, :])
        endpoint_features = path_features[..., [0, -1], :][..., self._first_finger_columns]
        waypoint_features = path_features[..., 1:-1, self._first_tip_columns]
        travel = (path_deg[..., -1, :] - joints_deg) / TRAVEL_SCALE_DEG
        parts = [
            endpoint_features.flatten(-2),
            waypoint_features.flatten(-2),
            travel[..., :joints_per_finger],
            self._action_codec.encode(kinematics.to_actions(goals_deg))[..., :joints_per_finger],
            self._compute_object_features(states),
        ]
        return torch.cat(parts, dim=-1).flatten(-2)

    def predict_baseline_state(self, state: Tensor, action: Tensor) -> Tensor:
        unobstructed_deg = self.kinematics.predict_unobstructed_deg(self.get_joints_deg(state), action)
        return self._join_state(unobstructed_deg, state[..., self._sensor_columns.stop :])

    def mirror_state(self, state: Tensor) -> Tensor:
        """Reflect `state` about x = 0."""
        x_mm, y_mm, angle_deg = self.get_object_pose(state).unbind(-1)
        pose = torch.stack([-x_mm, y_mm, self.rig.object.mirror_deg - angle_deg], dim=-1)
        joints_deg = self.kinematics.mirror_joints_deg(self.get_joints_deg(state))
        return torch.cat([joints_deg, pose[..., self._free_columns]], dim=-1)

    def _compute_object_features(self, state: Tensor) -> Tensor:
        phase = state[..., -1:].deg2rad() * self._encoding.object_turns
        parts = [phase.sin(), phase.cos()]
        if not self._is_hinged:
            parts.append((state[..., -3:-1] - self._center_mm) / LENGTH_SCALE_MM)
        return torch.cat(parts, dim=-1)

    def _compute_finger_features(self, joints_deg: Tensor, state: Tensor) -> Tensor:
        """Return joint angles, link end positions, and each end's proximity and bearing in the object's frame."""
        ends_mm, pose = self.kinematics.compute_link_ends_mm(joints_deg), self.get_object_pose(state)
        x_mm, y_mm = (ends_mm[..., axis] - pose[..., axis, None] for axis in range(2))
        proximity = 2 * torch.sigmoid((self._contact_radius_mm - torch.hypot(x_mm, y_mm)) / PROXIMITY_SCALE_MM)
        phase = (torch.atan2(y_mm, x_mm) - pose[..., 2:].deg2rad()) * self._encoding.object_turns
        ends = ((ends_mm - self._center_mm) / LENGTH_SCALE_MM).flatten(-2)
        joints = rescale_actions(
            self.kinematics.to_actions(joints_deg), self._action_codec.ranges, self._encoding.joint_ranges_deg
        )
        return torch.cat([joints, ends, proximity, proximity * phase.sin(), proximity * phase.cos()], dim=-1)


class MarkerStateEncoder(GripperStateEncoder):
    """State as in the paper: x and y of every marker, then the object's angle, all unscaled."""

    def to_state(self, observation: Tensor) -> Tensor:
        markers = observation.unflatten(-1, (-1, 3))
        return torch.cat([markers[..., :2].flatten(-2), markers[..., -1, 2:]], dim=-1)

    def to_observation(self, state: Tensor) -> Tensor:
        markers = torch.nn.functional.pad(state[..., :-1].unflatten(-1, (-1, 2)), (0, 1))
        markers[..., -1, 2] = wrap_deg(state[..., -1])
        return markers.flatten(-2)

    def get_object_pose(self, state: Tensor) -> Tensor:
        return state[..., -3:]

    def get_joints_deg(self, state: Tensor) -> Tensor:
        return self.kinematics.compute_joints_deg(self.to_observation(state).unflatten(-1, (-1, 3)))

    def compute_body_features(self, state: Tensor) -> Tensor:
        return state if self.rig.object.is_hinged else state[..., :-1]

    def compute_goal_features(self, achieved: Tensor, goal: Tensor) -> Tensor:
        return goal

    def compute_model_inputs(self, state: Tensor, goal: Tensor, action: Tensor) -> Tensor:
        return torch.cat([state, self._action_codec.encode(action)], dim=-1)
