"""The learning problem of a task on a rig, and its form for a planar gripper."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import UserError
from ..rig.gripper_spec import GripperSpec
from ..rig.kinematics import Kinematics
from ..rig.protocol import JointReading, Reading
from ..rig.spec import RigSpec
from .action_codec import (
    JointActionCodec,
    compute_offset_changes_deg,
    get_rig_action_ranges,
    replace_action_ranges,
    replace_joint_ranges,
    shift_ranges,
)
from .encoding import Encoding, RigStateEncoder
from .gripper_encoding import JointStateEncoder, MarkerStateEncoder
from .problem import MirrorAugmentation, Problem, ProblemSpec
from .rewards import TaskRewardFunction
from .task import Rules, Task

GOAL_BOUND = 1000.0
WORKSPACE_SAMPLE_COUNT = 4096
"""Random joint configurations that approximate the reach of the fingers."""


class RigProblem(Problem, ABC):
    """`task` on `rig`, in the state representation and encoding that `spec` selects."""

    encoder: RigStateEncoder
    action_codec: JointActionCodec
    reward_function: TaskRewardFunction
    rest_observation: Tensor
    """The observation with the joints at home and the object at its rest pose."""

    def __init__(self, spec: ProblemSpec, rig: RigSpec, task: Task) -> None:
        self.spec, self.rig, self.task = spec, rig, task
        self.steps_per_episode = task.steps_per_episode
        self.encoding = spec.encoding or Encoding.from_rig(rig, task.tolerance)
        self.action_codec = JointActionCodec(get_rig_action_ranges(rig), self.encoding.action_ranges_deg)
        if rig.hardware:  # Every invalid step aborts an episode.
            self.max_aborted_episodes = max(self.max_aborted_episodes, rig.hardware.safety.max_spoiled_steps)

    @abstractmethod
    def to_goals_deg(self, action: Tensor, state: Tensor) -> Tensor:
        """Return the joint goals [..., joints] that `action` commands in `state`."""

    @abstractmethod
    def to_observation(self, reading: Reading | JointReading, goals_deg: np.ndarray | None) -> np.ndarray:
        """Return the observation of `reading`, which followed a move to `goals_deg` or, with None, a reset."""

    @abstractmethod
    def sample_reachable_points_mm(self) -> tuple[Tensor, float]:
        """Return positions [points, 2] of the robot's links, and the distance within which they touch the object."""

    def get_object_pose(self, observation: np.ndarray | Tensor) -> Tensor:
        """Return the object's x_mm, y_mm and angle_deg [..., 3] in `observation`."""
        return self.encoder.get_object_pose(self.encoder.to_state(torch.as_tensor(observation, dtype=torch.float32)))

    @property
    def rules(self) -> Rules:
        """The effective rules, with the task's defaults filled in."""
        return Rules.model_construct(**{name: getattr(self.task, name) for name in Rules.model_fields})

    @property
    def saved_spec(self) -> ProblemSpec:
        return self.spec.model_copy(update={"rules": self.rules, "encoding": self.encoding})

    def adapt_action_ranges(self, target: ProblemSpec) -> Problem:
        assert target.rig
        inverse_changes_deg = [-change for change in compute_offset_changes_deg(self.rig, target.rig)]
        ranges = shift_ranges(get_rig_action_ranges(target.rig), inverse_changes_deg)
        if ranges == self.action_codec.ranges:
            return self
        rig, layout = replace_joint_ranges(self.rig, ranges), replace_action_ranges(self.layout, ranges)
        return type(self)(self.saved_spec.model_copy(update={"rig": rig, "layout": layout}), rig, self.task)

    def get_model_problem(self) -> Problem:
        if self.spec.model_encoding in (None, self.encoding):
            return self
        spec = self.spec.model_copy(update={"encoding": self.spec.model_encoding, "model_encoding": None})
        return type(self)(spec, self.rig, self.task)

    def sample_goal(self, observation: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Sample a goal [goal_size] from `rng` for an episode that starts at `observation`."""
        return np.array(self.task.draw_goal(self.get_object_pose(observation), rng), dtype=np.float32)

    def validate_goal(self, goal: Any) -> np.ndarray:
        goal_size, task_name = self.layout.goal_size, self.layout.task
        if not goal_size:
            raise UserError(f"The task {task_name!r} has no goal. Omit the goal.")
        try:
            values = np.array(goal, dtype=float, ndmin=1)
            if values.shape != (goal_size,) or not (np.abs(values) <= GOAL_BOUND).all():
                expected = "one number" if goal_size == 1 else f"{goal_size} numbers"
                raise ValueError(f"it takes {expected} from {-GOAL_BOUND:g} to {GOAL_BOUND:g}")
            normalized_goal = self.task.given_goal(torch.tensor(values, dtype=torch.float32))
            self._check_goal_is_reachable(normalized_goal)
            return normalized_goal.numpy()
        except (TypeError, ValueError) as error:
            reason = str(error).rstrip(".")
            raise UserError(f"{goal!r:.80} is not a goal of the task {task_name!r}: {reason}.") from None

    def _check_goal_is_reachable(self, goal: Tensor) -> None:
        """Raise ValueError if `goal` puts the object where no finger can touch it."""
        rest_pose = self.get_object_pose(self.rest_observation)
        goal_pose = self.task.goal_pose(rest_pose, goal)
        if goal_pose is None or self.rig.object.is_hinged:
            return
        points_mm, contact_distance_mm = self.sample_reachable_points_mm()
        points_mm = torch.cat([points_mm, rest_pose[None, :2]])
        distance_mm = float((points_mm - goal_pose[:2]).norm(dim=-1).min()) - contact_distance_mm
        if distance_mm > self.task.tolerance:
            raise ValueError(
                f"it is {distance_mm:.0f} mm beyond the reach of the fingers. "
                f"The object rests at x={rest_pose[0]:g}, y={rest_pose[1]:g} mm"
            )


class GripperProblem(RigProblem):
    """`task` on a planar gripper. An observation holds the marker poses, and an action spans the joint ranges."""

    rig: GripperSpec

    def __init__(self, spec: ProblemSpec, rig: GripperSpec, task: Task) -> None:
        super().__init__(spec, rig, task)
        if task.sensors and spec.view != "joints":
            raise UserError(f"The task {spec.layout.task!r} reads sensors, which requires the setting view=joints.")
        self.kinematics, task.centre_mm = Kinematics(rig), rig.object.centre_mm
        encoder_class = JointStateEncoder if spec.view == "joints" else MarkerStateEncoder
        self.encoder = encoder_class(self.kinematics, task, self.encoding, self.action_codec)
        self.reward_function = TaskRewardFunction(task, self.encoder)
        home_deg = torch.tensor([joint.home_deg for joint in rig.joints], dtype=torch.float32)
        rest_pose = torch.tensor([*rig.object.centre_mm, 0.0])
        self.rest_observation = self.kinematics.compute_markers(home_deg, rest_pose).flatten()
        if (
            isinstance(self.encoder, JointStateEncoder)
            and rig.symmetry.mirror
            and not task.sensors
            and task.mirror_goal(torch.zeros(spec.layout.goal_size)) is not None
        ):
            self.mirror_augmentation = MirrorAugmentation(task, self.encoder, self.reward_function)

    def to_goals_deg(self, action: Tensor, state: Tensor) -> Tensor:
        return self.kinematics.to_goals_deg(action)

    def to_observation(self, reading: Reading | JointReading, goals_deg: np.ndarray | None) -> np.ndarray:
        assert isinstance(reading, Reading)
        return reading.markers.astype(np.float32).ravel()

    def sample_reachable_points_mm(self) -> tuple[Tensor, float]:
        contact_distance_mm = self.rig.object.radius_mm + max(finger.width_mm for finger in self.rig.fingers) / 2
        return self.kinematics.sample_link_ends_mm(WORKSPACE_SAMPLE_COUNT), contact_distance_mm

    def get_object_pose(self, observation: np.ndarray | Tensor) -> Tensor:
        return torch.as_tensor(observation)[..., -3:].clone()
