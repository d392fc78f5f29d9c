"""The state representation of a rig with `model:`."""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..angles import wrap_deg
from ..rig.model_kinematics import ModelKinematics
from .action_codec import JointActionCodec
from .encoding import Encoding, RigStateEncoder
from .task import Task

POSITION_SCALE_MM = 80.0
NEAR_SCALE_MM = 30.0
"""Fingertip offsets from the object are also given at this scale, saturated, to resolve contacts."""
CONTACT_RADIUS_RATIO, CONTACT_SOFTNESS = 1.3, 0.15
"""A fingertip is near a hinged object within this multiple of its radius, with this transition width."""


class ModelStateEncoder(RigStateEncoder):
    """State: the joint angles, each servo's tracking error (its last goal minus its angle), and the object's pose.

    The pose is the hinge's angle, or a free body's x, y and z with its roll, pitch and yaw. Tracking errors stand in
    for the velocities and loads that a reading lacks. Features derive from the fingertips' positions relative to the
    object, and are scaled to within a few units of zero.
    """

    has_scaled_model_inputs = True
    min_target_scale = 1.0  # Degrees or millimeters.

    def __init__(
        self, kinematics: ModelKinematics, task: Task, encoding: Encoding, action_codec: JointActionCodec
    ) -> None:
        super().__init__(len(kinematics.spec.joints), task, encoding, action_codec)
        self.kinematics, self._is_hinged = kinematics, kinematics.spec.object.is_hinged
        self._error_columns = slice(self._sensor_columns.stop, self._sensor_columns.stop + self._joint_count)
        self._low_deg, self._high_deg = torch.tensor(encoding.joint_ranges_deg, dtype=torch.float32).T
        self._error_scale_deg = encoding.action_ranges_deg[0][1]

    def to_state(self, observation: Tensor) -> Tensor:
        joints_deg, goals_deg, pose = self.kinematics.split_observation(observation)
        if not self._is_hinged:
            pose = torch.cat([pose[..., :3], _to_euler_deg(pose[..., 3:])], dim=-1)
        return self._join_state(joints_deg, goals_deg - joints_deg, pose)

    def to_observation(self, state: Tensor) -> Tensor:
        joints_deg, pose = self.get_joints_deg(state), state[..., self._error_columns.stop :]
        if not self._is_hinged:
            pose = torch.cat([pose[..., :3], _to_quaternion(pose[..., 3:])], dim=-1)
        return torch.cat([joints_deg, joints_deg + state[..., self._error_columns], pose], dim=-1)

    def get_object_pose(self, state: Tensor) -> Tensor:
        return torch.cat([self._get_position_mm(state)[..., :2], wrap_deg(state[..., -1:])], dim=-1)

    def get_height_mm(self, state: Tensor) -> Tensor:
        return self._get_position_mm(state)[..., 2]

    def get_fingertips_mm(self, state: Tensor) -> Tensor:
        return self.kinematics.compute_fingertips_mm(self.get_joints_deg(state))

    def compute_hold_action(self, state: Tensor) -> Tensor:
        return torch.zeros_like(self.get_joints_deg(state))

    def compute_body_features(self, state: Tensor) -> Tensor:
        joints_deg = self.get_joints_deg(state)
        phase = state[..., -1:].deg2rad() * self._encoding.object_turns
        parts = [
            self._compute_fingertip_features(joints_deg, state),
            (joints_deg - self._low_deg) / (self._high_deg - self._low_deg) * 2 - 1,
            state[..., self._error_columns] / self._error_scale_deg,
            phase.sin(),
            phase.cos(),
        ]
        if not self._is_hinged:
            parts.append((self._get_position_mm(state) - self.kinematics.object_center_mm) / POSITION_SCALE_MM)
        return torch.cat(parts, dim=-1)

    def compute_goal_features(self, achieved: Tensor, goal: Tensor) -> Tensor:
        offset = self._task.offset(achieved, goal) / self._encoding.tolerance
        return torch.cat([super().compute_goal_features(achieved, goal), offset.tanh()], dim=-1)

    def compute_features(self, state: Tensor, goal: Tensor, body_features: Tensor | None = None) -> Tensor:
        """If the goal is a position on the table, add each fingertip's offset along and across the way there."""
        features = super().compute_features(state, goal, body_features)
        if self._is_hinged or goal.shape[-1] != 2:
            return features
        direction = normalize(self.compute_goal_offset(state, goal), dim=-1, eps=self._encoding.tolerance)
        cosine, sine = direction[..., :1], direction[..., 1:]
        offsets = features[..., : 6 * self.kinematics.fingertip_count] * (POSITION_SCALE_MM / NEAR_SCALE_MM)
        x, y = offsets[..., 0::6], offsets[..., 1::6]
        along, across = cosine * x + sine * y, cosine * y - sine * x
        return torch.cat([features, direction, along.tanh(), across.tanh()], dim=-1)

    def compute_model_inputs(self, state: Tensor, goal: Tensor, action: Tensor) -> Tensor:
        goals_deg = self.kinematics.to_goals_deg(action, self.get_joints_deg(state))
        parts = [
            self.compute_body_features(state),
            self._compute_fingertip_features(goals_deg, state),
            (goals_deg - self.get_joints_deg(state)) / self._error_scale_deg,
        ]
        return torch.cat(parts, dim=-1)

    def predict_baseline_state(self, state: Tensor, action: Tensor) -> Tensor:
        goals_deg = self.kinematics.to_goals_deg(action, self.get_joints_deg(state))
        return self._join_state(goals_deg, torch.zeros_like(goals_deg), state[..., self._error_columns.stop :])

    def compute_difference(self, state: Tensor, other: Tensor) -> Tensor:
        difference, angle_count = state - other, 1 if self._is_hinged else 3
        return torch.cat([difference[..., :-angle_count], wrap_deg(difference[..., -angle_count:])], dim=-1)

    def compute_errors(self, state: Tensor, true_state: Tensor) -> dict[str, Tensor]:
        differences, kind = self.compute_difference(state, true_state).abs(), self.kinematics.spec.object.kind
        errors = {f"joint_{index + 1}_deg": differences[..., index] for index in range(self._joint_count)}
        if not self._is_hinged:
            errors |= {f"{kind}_{axis}_mm": differences[..., column - 6] for column, axis in enumerate("xyz")}
        return errors | {f"{kind}_deg": differences[..., -1]}

    def _get_position_mm(self, state: Tensor) -> Tensor:
        if self._is_hinged:
            return self.kinematics.object_center_mm.expand(*state.shape[:-1], 3)
        return state[..., -6:-3]

    def _compute_fingertip_features(self, joints_deg: Tensor, state: Tensor) -> Tensor:
        """Return each fingertip's offset from the object and, for a hinge, its phase between the object's arms."""
        kinematics = self.kinematics
        offsets_mm = kinematics.compute_fingertips_mm(joints_deg) - self._get_position_mm(state)[..., None, :]
        if not self._is_hinged:
            parts = [(offsets_mm / POSITION_SCALE_MM).clamp(-3, 3), (offsets_mm / NEAR_SCALE_MM).tanh()]
            return torch.cat(parts, dim=-1).flatten(-2)
        x, y, z = (offsets_mm @ kinematics.object_axes / kinematics.object_radius_mm).unbind(-1)
        radius = torch.hypot(x, y)
        proximity = 2 * torch.sigmoid((CONTACT_RADIUS_RATIO - torch.hypot(radius, z)) / CONTACT_SOFTNESS)
        phase = (torch.atan2(y, x) - state[..., -1:].deg2rad()) * self._encoding.object_turns
        parts = [x, y, 2 * z, 2 * (radius - 1), proximity * phase.sin(), proximity * phase.cos()]
        return torch.cat(parts, dim=-1).clamp(-4, 4)


def _to_euler_deg(quaternion: Tensor) -> Tensor:
    """Convert `quaternion` [..., 4], scalar first, to extrinsic roll, pitch and yaw [..., 3].

    A body whose x axis is near vertical would be in gimbal lock. It is first rotated by 90 degrees about its y axis,
    which maps a cube onto itself.
    """
    w, x, y, z = quaternion.unbind(-1)
    is_locked = (2 * (w * y - x * z)).abs() > math.sqrt(0.5)
    rotated = torch.stack([w - y, x - z, y + w, z + x], dim=-1) * math.sqrt(0.5)
    w, x, y, z = torch.where(is_locked[..., None], rotated, quaternion).unbind(-1)
    roll = torch.atan2(2 * (w * x + y * z), w * w - x * x - y * y + z * z)
    pitch = (2 * (w * y - x * z)).clamp(-1, 1).asin()
    yaw = torch.atan2(2 * (w * z + x * y), w * w + x * x - y * y - z * z)
    return torch.stack([roll, pitch, yaw], dim=-1).rad2deg()


def _to_quaternion(euler_deg: Tensor) -> Tensor:
    """Convert extrinsic roll, pitch and yaw [..., 3] to a quaternion [..., 4], scalar first."""
    half_angles = euler_deg.deg2rad() / 2
    (cos_x, cos_y, cos_z), (sin_x, sin_y, sin_z) = half_angles.cos().unbind(-1), half_angles.sin().unbind(-1)
    components = [
        cos_x * cos_y * cos_z + sin_x * sin_y * sin_z,
        sin_x * cos_y * cos_z - cos_x * sin_y * sin_z,
        cos_x * sin_y * cos_z + sin_x * cos_y * sin_z,
        cos_x * cos_y * sin_z - sin_x * sin_y * cos_z,
    ]
    return torch.stack(components, dim=-1)
