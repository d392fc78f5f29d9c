"""The task interface, which defines a rig's goals and rewards, and the built-in tasks."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Protocol

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from ..angles import wrap_deg
from ..config import Config
from ..rig.gripper_spec import ObjectKind
from ..rig.model_spec import WORKSPACE_RADIUS_MM


class StateReader(Protocol):
    """The part of a state encoder that `RigState` needs."""

    def get_object_pose(self, state: Tensor) -> Tensor: ...

    def get_height_mm(self, state: Tensor) -> Tensor: ...

    def get_joints_deg(self, state: Tensor) -> Tensor: ...

    def get_fingertips_mm(self, state: Tensor) -> Tensor: ...

    def get_sensors(self, state: Tensor) -> dict[str, Tensor]: ...


class RigState:
    """The robot and its object at one instant. Each property is computed on access."""

    def __init__(self, reader: StateReader, state: Tensor) -> None:
        self._reader, self._state = reader, state

    @property
    def pose(self) -> Tensor:
        """The object's x_mm, y_mm and angle_deg, [..., 3]."""
        return self._reader.get_object_pose(self._state)

    @property
    def height_mm(self) -> Tensor:
        """The object's z, [...]. It is 0 on a planar gripper."""
        return self._reader.get_height_mm(self._state)

    @property
    def joints_deg(self) -> Tensor:
        """The joint angles in the rig file's order, [..., joints]."""
        return self._reader.get_joints_deg(self._state)

    @property
    def fingertips_mm(self) -> Tensor:
        """The end of each finger's last link: [..., fingers, 2] on a planar gripper, else [..., fingers, 3]."""
        return self._reader.get_fingertips_mm(self._state)

    @property
    def sensors(self) -> dict[str, Tensor]:
        """The values [..., size] of each sensor that `Task.sensors` names."""
        return self._reader.get_sensors(self._state)


@dataclass(frozen=True)
class TaskTransition:
    """The argument of `Task.judge_step`. All tensors share their leading dimensions, of which there may be none.

    Attributes:
        before: The rig before the move.
        action: [..., joints], where -1 and +1 are the ends of the joint ranges or, with `model:`, the largest steps.
        after: The rig after the move.
        goal: [..., goal_size], empty in a task without goals.
    """

    before: RigState
    action: Tensor
    after: RigState
    goal: Tensor

    @property
    def turn_deg(self) -> Tensor:
        """The object's counterclockwise rotation in this transition, [...], wrapped to within 180 degrees."""
        return wrap_deg(self.after.pose[..., 2] - self.before.pose[..., 2])


class Rules(Config):
    """Overrides of a task's parameters. Null keeps the task's default."""

    steps_per_episode: int | None = Field(None, ge=1, le=100_000)
    """Time limit: an episode is truncated after this many steps."""
    tolerance: PositiveFloat | None = None
    """Largest goal error that counts as success, in the task's unit."""
    success_bonus: float | None = Field(None, ge=0)
    """Added to the reward on success."""


class Task:
    """Base class of rig tasks. docs/tasks.md has examples.

    A subclass sets `object` and `steps_per_episode`. A goal-conditioned task also defines `tolerance`, `draw_goal` and
    `achieved`; a task without goals overrides `judge_step`. Except for `draw_goal` and `given_goal`, methods must
    accept tensors with any leading dimensions, because they score collected, relabeled and model-generated transitions.

    Args:
        rules: Overrides of `steps_per_episode`, `tolerance` and `success_bonus`.

    Attributes:
        object: "valve" for any object on a hinge, or "cube" for any that moves freely or on a tether.
        twin: The built-in rig of `--rig twin` and `--rig demo`. None selects the paper's gripper with `object`.
        sensors: The sensors that `judge_step` reads, with the size of each, or None for one value per joint.
        centre_mm: The x and y of the object's rest position, which griplab sets from the rig file.
        steps_per_episode: The time limit.
        tolerance: The largest goal error that counts as success, in the goal's unit.
        success_bonus: Added by the default `reward` on success.
        ends_on_success: If False, an episode runs to the time limit, and succeeds if its last step does.
    """

    object: ObjectKind
    steps_per_episode: int
    tolerance: float = 1.0
    success_bonus: float = 500
    ends_on_success = True
    twin: str | None = None
    sensors: Mapping[str, int | None] = MappingProxyType({})
    centre_mm = (0.0, 0.0)

    def __init__(self, rules: Rules | None = None) -> None:
        vars(self).update((rules or Rules()).model_dump(exclude_none=True))

    def draw_goal(self, pose: Tensor, rng: np.random.Generator) -> list[float]:
        """Sample the goal of an episode.

        Args:
            pose: [3], the object's initial x_mm, y_mm and angle_deg.
            rng: The only source of randomness to use, so that a seed reproduces the goals.

        Returns:
            `goal_size` finite numbers, or none in a task without goals.
        """
        return []

    def achieved(self, pose: Tensor) -> Tensor:
        """Return the achieved goal [..., goal_size] of the object's `pose` [..., 3]: x_mm, y_mm and angle_deg."""
        return pose[..., :0]

    def given_goal(self, goal: Tensor) -> Tensor:
        """Normalize a user-supplied `goal` [goal_size] to the form that `draw_goal` returns.

        Raises:
            ValueError: To reject the goal. The user sees the message.
        """
        return goal

    def offset(self, achieved: Tensor, goal: Tensor) -> Tensor:
        """Return the offset [..., goal_size] from `achieved` to `goal`. Its norm is the error. Wrap angles here."""
        return goal - achieved

    def reward(self, error: Tensor, success: Tensor) -> Tensor:
        """Return the reward [...] from the goal `error` [...] and the boolean `success` [...]."""
        return self.success_bonus * success - error

    def mirror_goal(self, goal: Tensor) -> Tensor | None:
        """Reflect `goal` [..., goal_size] about x = 0, or return None to disable mirror augmentation."""
        return None if goal.shape[-1] else goal

    def goal_pose(self, pose: Tensor, goal: Tensor) -> Tensor | None:
        """Return an object pose [..., 3] that achieves `goal`, given the current `pose`.

        It is used to render the goal and to reject unreachable goals. None disables both.
        """
        return None

    def judge(self, achieved: Tensor, goal: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the reward [...] and the boolean success [...] from `achieved` and `goal`, both [..., goal_size]."""
        error = torch.linalg.vector_norm(self.offset(achieved, goal), dim=-1)
        success = error <= self.tolerance
        return self.reward(error, success), success

    def judge_step(self, step: TaskTransition) -> tuple[Tensor, Tensor | None]:
        """Compute the reward and the success of a batch of transitions.

        Args:
            step: The transitions. The result must depend on nothing else, since they are rescored in any order.

        Returns:
            The finite reward [...], and the boolean success [...] or None for a task that is scored by its return.
        """
        return self.judge(self.achieved(step.after.pose), step.goal)

    @property
    def judges_whole_step(self) -> bool:
        """Whether `judge_step` is overridden, so that the reward may depend on more than the achieved goal."""
        return type(self).judge_step is not Task.judge_step


class ValveTask(Task):
    """Rotate the valve to a goal angle, in degrees."""

    object = "valve"
    steps_per_episode = 20
    tolerance = 3.0

    def draw_goal(self, pose: Tensor, rng: np.random.Generator) -> list[float]:
        return [wrap_deg(float(pose[2]) + rng.uniform(20, 340))]

    def achieved(self, pose: Tensor) -> Tensor:
        return pose[..., 2:]

    def offset(self, achieved: Tensor, goal: Tensor) -> Tensor:
        return wrap_deg(goal - achieved)

    def given_goal(self, goal: Tensor) -> Tensor:
        return wrap_deg(goal)

    def mirror_goal(self, goal: Tensor) -> Tensor:
        return wrap_deg(180 - goal)

    def goal_pose(self, pose: Tensor, goal: Tensor) -> Tensor:
        return torch.cat([pose[..., :2], goal], dim=-1)


class CubeTask(Task):
    """Move the cube to a goal on the left or right, in millimeters."""

    object = "cube"
    steps_per_episode = 5
    tolerance = 10.0

    def draw_goal(self, pose: Tensor, rng: np.random.Generator) -> list[float]:
        return [rng.choice([-1, 1]) * rng.uniform(46, 61), rng.uniform(80, 100)]

    def achieved(self, pose: Tensor) -> Tensor:
        return pose[..., :2]

    def mirror_goal(self, goal: Tensor) -> Tensor:
        return goal * torch.tensor([-1.0, 1.0])

    def goal_pose(self, pose: Tensor, goal: Tensor) -> Tensor:
        return torch.nn.functional.pad(goal, (0, 1))


class TurnTask(ValveTask):
    """ROBEL's DClawTurnRandom: rotate the valve to within 60 degrees of 180, and have it there at the last step."""

    twin = "turn"
    steps_per_episode = 40
    tolerance = math.degrees(0.1)
    success_bonus = 30
    ends_on_success = False

    def draw_goal(self, pose: Tensor, rng: np.random.Generator) -> list[float]:
        return [wrap_deg(rng.uniform(120, 240))]


class PushTask(Task):
    """Push a free cube 50 to 100 mm across a table, and have it at the goal at the last step. Goals are in mm."""

    object = "cube"
    twin = "push"
    steps_per_episode = 50
    tolerance = 20.0
    success_bonus = 30
    ends_on_success = False

    APPROACH_DISTANCE_MM, APPROACH_WEIGHT = 30.0, 0.5
    """Away from the goal, the fingertip's distance from a point this far behind the cube costs this weight."""
    TABLE_PENALTY = 2.0
    """Per millimeter that a fingertip is below the cube's center, to keep the robot off the table."""
    ACTION_PENALTY = 15.0
    """On the mean squared action. Without it, the arm chatters and strikes the cube instead of pushing it."""

    def draw_goal(self, pose: Tensor, rng: np.random.Generator) -> list[float]:
        position, center = complex(*pose[:2].tolist()), complex(*self.centre_mm)
        goals = position + rng.uniform(50, 100, 64) * np.exp(1j * rng.uniform(0, math.tau, 64))
        # The first goal in the workspace or, if the cube lies far outside it, the nearest.
        goal = goals[np.abs(goals - center).clip(WORKSPACE_RADIUS_MM).argmin()]
        return [goal.real, goal.imag]

    def achieved(self, pose: Tensor) -> Tensor:
        return pose[..., :2]

    def goal_pose(self, pose: Tensor, goal: Tensor) -> Tensor:
        return torch.cat([goal, pose[..., 2:]], dim=-1)

    def judge_step(self, step: TaskTransition) -> tuple[Tensor, Tensor]:
        position_mm, height_mm, tips_mm = step.after.pose[..., :2], step.after.height_mm, step.after.fingertips_mm
        reward, success = self.judge(position_mm, step.goal)
        direction = torch.nn.functional.normalize(step.goal - position_mm, dim=-1)
        approach_mm = torch.cat([position_mm - self.APPROACH_DISTANCE_MM * direction, height_mm[..., None]], dim=-1)
        distance_mm = torch.linalg.vector_norm(tips_mm - approach_mm[..., None, :], dim=-1).amin(dim=-1)
        depth_mm = (height_mm - tips_mm[..., 2].amin(dim=-1)).clamp(min=0)
        penalty = self.TABLE_PENALTY * depth_mm + self.ACTION_PENALTY * step.action.square().mean(dim=-1)
        return reward - self.APPROACH_WEIGHT * distance_mm * ~success - penalty, success
