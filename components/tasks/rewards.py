"""Reward and termination functions, which score collected, relabeled and model-generated transitions alike."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from .encoding import RigStateEncoder
from .task import RigState, Task, TaskTransition


class RewardFunction(ABC):
    """The known part of the reward and the termination condition. The world model learns the rest."""

    scale = 1.0
    """Factor on rewards for the critics."""
    is_reward_known = False
    is_termination_known = False
    has_baseline_reward = False
    """`compute_baseline_reward` returns part of the reward."""

    @abstractmethod
    def compute_reward_and_termination(
        self, state: Tensor, action: Tensor, next_state: Tensor, goal: Tensor
    ) -> tuple[Tensor | None, Tensor | None]:
        """Return the reward and the termination flag of each transition, or None for one that must be learned.

        `next_state` may have more leading dimensions than the other arguments, which are broadcast to it.
        """

    def compute_baseline_reward(self, state: Tensor, action: Tensor, next_state: Tensor) -> Tensor | float:
        """Return the known part of a learned reward. The world model predicts the residual."""
        return 0.0

    def compute_idle_reward(self, state: Tensor, goal: Tensor) -> Tensor:
        """Return the reward [...] for remaining in `state` without reaching `goal`, or zero if it is unknown."""
        return torch.zeros(state.shape[:-1])


class TaskRewardFunction(RewardFunction):
    """Evaluates a rig's `task` on the states of `encoder`."""

    scale = 0.01
    is_reward_known = is_termination_known = True

    def __init__(self, task: Task, encoder: RigStateEncoder) -> None:
        self._task, self._encoder = task, encoder

    def make_transition(self, state: Tensor, action: Tensor, next_state: Tensor, goal: Tensor) -> TaskTransition:
        """Build the argument of `Task.judge_step`, broadcast to the leading dimensions of `next_state`."""
        state, action, goal = (part.expand(*next_state.shape[:-1], -1) for part in (state, action, goal))
        return TaskTransition(RigState(self._encoder, state), action, RigState(self._encoder, next_state), goal)

    def compute_reward_and_success(
        self, state: Tensor, action: Tensor, next_state: Tensor, goal: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the reward and the success flag of each transition. A task without success gives False."""
        reward, success = self._task.judge_step(self.make_transition(state, action, next_state, goal))
        return reward.float(), torch.zeros_like(reward, dtype=torch.bool) if success is None else success

    def compute_reward_and_termination(
        self, state: Tensor, action: Tensor, next_state: Tensor, goal: Tensor
    ) -> tuple[Tensor, Tensor]:
        reward, success = self.compute_reward_and_success(state, action, next_state, goal)
        return reward, success if self._task.ends_on_success else torch.zeros_like(success)

    def compute_idle_reward(self, state: Tensor, goal: Tensor) -> Tensor:
        if self._task.judges_whole_step:
            hold_action = self._encoder.compute_hold_action(state)
            reward, success = self.compute_reward_and_success(state, hold_action, state, goal)
            return reward.where(~success, 0)
        error = torch.linalg.vector_norm(self._encoder.compute_goal_offset(state, goal), dim=-1)
        return self._task.reward(error, torch.zeros_like(error, dtype=torch.bool))
