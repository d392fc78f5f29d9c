"""State representations: from observations to states, and from states to network inputs.

An observation is what datasets store. A state is what the world model predicts. Features are the inputs of the actor
and the critics. All methods accept any leading batch dimensions, and are traceable by torch.compile and torch.export.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from ..angles import wrap_deg
from ..config import Config
from ..errors import UserError
from ..rig.model_kinematics import ModelKinematics
from ..rig.model_spec import ModelRigSpec
from ..rig.spec import RigSpec
from .action_codec import JointActionCodec, Ranges, get_joint_ranges, get_rig_action_ranges, shift_ranges
from .task import Task

StateRepresentation = Literal["joints", "markers"]

MOTION_THRESHOLD = 1.5
"""Object displacement, in mm or degrees, that counts as contact. It is well above the camera noise."""


class Encoding(Config):
    """The constants that define a rig's features and actions. Trained weights keep them on any rig file."""

    object_turns: int
    """Order of the object's rotational symmetry."""
    tolerance: float
    """Unit of the goal offset in the features."""
    joint_ranges_deg: Ranges
    action_ranges_deg: Ranges

    @staticmethod
    def from_rig(rig: RigSpec, tolerance: float) -> Encoding:
        """Return the encoding for new weights on `rig`, with the task's `tolerance`."""
        order = ModelKinematics(rig).symmetry_order if isinstance(rig, ModelRigSpec) else rig.symmetry.object_turns
        return Encoding(
            object_turns=order,
            tolerance=tolerance,
            joint_ranges_deg=get_joint_ranges(rig),
            action_ranges_deg=get_rig_action_ranges(rig),
        )

    def shift_action_ranges(self, changes_deg: list[float]) -> Encoding:
        """Return a copy with `changes_deg` added to the action ranges."""
        return self.model_copy(update={"action_ranges_deg": shift_ranges(self.action_ranges_deg, changes_deg)})


class StateEncoder(ABC):
    """Converts observations to states, and states to network inputs. The defaults assume no structure."""

    has_scaled_features = False
    """Features and rewards have a known scale, so no normalization is estimated from data."""
    has_scaled_model_inputs = False
    has_finger_pair = False
    """The gripper has two fingers with equal joint counts, so `compute_finger_inputs` is available."""
    min_target_scale = 0.0
    """Lower bound on the scale of the world model's targets, since a short warm-up may never move the object."""

    def to_state(self, observation: Tensor) -> Tensor:
        """Convert `observation` [..., observation_size] to a state [..., state_size]."""
        return observation

    def to_observation(self, state: Tensor) -> Tensor:
        """Convert `state` [..., state_size] to an observation [..., observation_size]."""
        return state

    def get_sensors(self, state: Tensor) -> dict[str, Tensor]:
        """Return the values [..., size] in `state` of each sensor that the task reads."""
        return {}

    def add_sensors(self, state: Tensor, sensors: Mapping[str, Any]) -> Tensor:
        """Return `state` with the arrays of `sensors` that the task reads. `to_state` leaves those at zero."""
        return state

    @abstractmethod
    def get_achieved_goal(self, state: Tensor) -> Tensor:
        """Return the goal [..., goal_size] that `state` achieves."""

    def compute_goal_offset(self, state: Tensor, goal: Tensor) -> Tensor:
        """Return the offset [..., goal_size] from the achieved goal of `state` to `goal`."""
        return goal - self.get_achieved_goal(state)

    def compute_body_features(self, state: Tensor) -> Tensor:
        """Return the features of `state` that do not depend on the goal."""
        return state

    def compute_goal_features(self, achieved: Tensor, goal: Tensor) -> Tensor:
        """Return the features that relate the `achieved` goal to the desired `goal`."""
        return goal - achieved

    def compute_features(self, state: Tensor, goal: Tensor, body_features: Tensor | None = None) -> Tensor:
        """Return the actor and critic inputs for `state` and `goal`, reusing `body_features` if they are cached."""
        body_features = self.compute_body_features(state) if body_features is None else body_features
        return torch.cat([body_features, self.compute_goal_features(self.get_achieved_goal(state), goal)], dim=-1)

    @abstractmethod
    def compute_model_inputs(self, state: Tensor, goal: Tensor, action: Tensor) -> Tensor:
        """Return the world model inputs for taking `action` in `state` under `goal`."""

    def compute_finger_inputs(self, state: Tensor, action: Tensor) -> Tensor:
        """Return the world model inputs as two concatenated blocks, one per finger. Requires `has_finger_pair`."""
        raise NotImplementedError

    def predict_baseline_state(self, state: Tensor, action: Tensor) -> Tensor:
        """Return an analytic estimate of the state after `action`. The world model predicts the residual."""
        return state

    def compute_difference(self, state: Tensor, other: Tensor) -> Tensor:
        """Return `state - other`, with angles wrapped."""
        return self.wrap_angles(state - other)

    def wrap_angles(self, state: Tensor) -> Tensor:
        """Wrap the angles in `state` whose features are not periodic."""
        return state

    def compute_errors(self, state: Tensor, true_state: Tensor) -> dict[str, Tensor]:
        """Return the absolute error [batch] of `state` per measured quantity. Keys end in the unit, if known."""
        differences = self.compute_difference(state, true_state)
        return {f"observation_{index}": error for index, error in enumerate(differences.abs().unbind(-1))}

    def has_object_moved(self, state: Tensor, next_state: Tensor) -> Tensor | None:
        """Return whether the object moved from `state` to `next_state`, or None if there is no object."""
        return None


class RigStateEncoder(StateEncoder):
    """Base class of a rig's state representations.

    A state starts with the joint angles and the sensors that the task reads, and ends with the object's angle.
    """

    has_scaled_features = True

    def __init__(self, joint_count: int, task: Task, encoding: Encoding, action_codec: JointActionCodec) -> None:
        self._joint_count, self._task, self._encoding, self._action_codec = joint_count, task, encoding, action_codec
        self._sensor_sizes = {name: size or joint_count for name, size in task.sensors.items()}
        self._sensor_columns = slice(joint_count, joint_count + sum(self._sensor_sizes.values()))

    @abstractmethod
    def get_object_pose(self, state: Tensor) -> Tensor:
        """Return the object's x_mm, y_mm and angle_deg [..., 3] in `state`."""

    @abstractmethod
    def get_height_mm(self, state: Tensor) -> Tensor:
        """Return the object's z [...] in `state`."""

    @abstractmethod
    def get_fingertips_mm(self, state: Tensor) -> Tensor:
        """Return the fingertip positions [..., fingers, 2 or 3] in `state`."""

    @abstractmethod
    def compute_hold_action(self, state: Tensor) -> Tensor:
        """Return the action [..., joints] that keeps the joints at their angles in `state`."""

    def get_joints_deg(self, state: Tensor) -> Tensor:
        """Return the joint angles [..., joints] in `state`."""
        return state[..., : self._joint_count]

    def get_sensors(self, state: Tensor) -> dict[str, Tensor]:
        values = state[..., self._sensor_columns].split(list(self._sensor_sizes.values()), dim=-1)
        return dict(zip(self._sensor_sizes, values, strict=True))

    def add_sensors(self, state: Tensor, sensors: Mapping[str, Any]) -> Tensor:
        if not self._sensor_sizes:
            return state
        state = state.clone()
        for name, columns in self.get_sensors(state).items():
            values = torch.as_tensor(sensors.get(name, ()), dtype=torch.float32)
            if values.numel() != columns.numel():
                available = ", ".join(map(repr, sensors)) or "none"
                raise UserError(
                    f"The task reads a sensor {name!r} of size {columns.shape[-1]}, which the rig or the dataset does "
                    f"not provide. Its sensors are: {available}. Correct `sensors` in the task."
                )
            columns.copy_(values.view(columns.shape))
        return state

    def _join_state(self, joints_deg: Tensor, *other_parts: Tensor) -> Tensor:
        """Return the state of `joints_deg` and `other_parts`, with zero sensor values."""
        padding = self._sensor_columns.stop - self._sensor_columns.start
        return torch.cat([torch.nn.functional.pad(joints_deg, (0, padding)), *other_parts], dim=-1)

    def compute_goal_features(self, achieved: Tensor, goal: Tensor) -> Tensor:
        # A coarse and a fine scale: a single one cannot resolve both 180 degrees and the last few.
        offset = self._task.offset(achieved, goal) / self._encoding.tolerance
        return torch.cat([(offset / 30).clamp(-3, 3), (offset / 4).tanh()], dim=-1)

    def get_achieved_goal(self, state: Tensor) -> Tensor:
        return self._task.achieved(self.get_object_pose(state))

    def compute_goal_offset(self, state: Tensor, goal: Tensor) -> Tensor:
        return self._task.offset(self.get_achieved_goal(state), goal)

    def compute_difference(self, state: Tensor, other: Tensor) -> Tensor:
        difference = state - other
        difference[..., -1] = wrap_deg(difference[..., -1])
        return difference

    def has_object_moved(self, state: Tensor, next_state: Tensor) -> Tensor:
        displacement = wrap_deg(self.get_object_pose(next_state) - self.get_object_pose(state))
        return displacement.abs().amax(dim=-1) > MOTION_THRESHOLD
