"""The environment interface used for data collection, and its implementation for a task on a rig."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch

from ..rig.clearance import TableGuard
from ..rig.model_spec import ModelRigSpec
from ..rig.protocol import JointReading, Picture, Reading, Rig, do_nothing
from ..signals import check_stop
from .problem import Problem
from .rig_problem import RigProblem


@dataclass(frozen=True)
class StepResult:
    """The result of a reset or a step. `duration_s` and the last three fields are those of the rig's `Reading`."""

    observation: np.ndarray
    goal: np.ndarray
    duration_s: float = 0.0
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    success: bool = False
    sensors: dict[str, np.ndarray] = field(default_factory=dict)
    frame_jpeg: bytes | None = None
    picture: Picture | None = None


class TaskEnvironment(Protocol):
    """What a policy acts on: a rig with a task, or a Gymnasium environment."""

    is_simulation: bool

    @property
    def problem(self) -> Problem: ...

    def reset(self, rng: np.random.Generator, reseed: bool, goal: Any = None) -> StepResult:
        """Start an episode.

        Args:
            rng: Source of the simulator's seed and of the goal.
            reseed: Reseed a simulated rig, so that the episode does not depend on earlier ones.
            goal: The episode's goal. None samples one.

        Raises:
            UserError: The task rejects `goal`.
        """

    def step(self, action: np.ndarray, during_move: Callable[[], None] = do_nothing) -> StepResult:
        """Execute `action` [action_size] in [-1, 1], and call `during_move` once while the robot moves.

        Raises:
            SpoiledStep: The next state could not be measured. Reset before the next step.
            RigFault: The rig needs an operator.
        """

    def get_health(self) -> dict[str, float]:
        """Return the rig's diagnostic metrics."""

    def close(self) -> None:
        """Disable torque and release the rig."""


class RigEnvironment:
    """The `TaskEnvironment` that runs the task of `problem` on an open `rig`."""

    def __init__(self, problem: RigProblem, rig: Rig) -> None:
        self.problem, self.rig = problem, rig
        self.is_simulation = rig.spec.is_twin
        self._table_guard = TableGuard(problem.rig) if isinstance(problem.rig, ModelRigSpec) else None
        self._goal = np.zeros(0, dtype=np.float32)
        self._observation, self._state = problem.rest_observation.numpy(), problem.blank_steps().state[0]
        self._step_count = 0

    def reset(self, rng: np.random.Generator, reseed: bool, goal: Any = None) -> StepResult:
        goal = None if goal is None else self.problem.validate_goal(goal)  # Before the rig moves.
        seed = int(rng.integers(2**63))  # Always sampled, so that the goal does not depend on reseeding.
        check_stop()
        reading = self.rig.reset(seed if reseed else None)
        self._observe(reading, goals_deg=None)
        self._goal = self.problem.sample_goal(self._observation, rng) if goal is None else goal
        self._step_count = 0
        return self._make_result(reading, reward=0.0, success=False)

    def step(self, action: np.ndarray, during_move: Callable[[], None] = do_nothing) -> StepResult:
        if np.shape(action) != (self.problem.layout.action_size,) or not np.isfinite(action).all():
            raise ValueError(f"action must be {self.problem.layout.action_size} finite numbers, not {action!r}.")
        clipped_action = torch.tensor(action, dtype=torch.float32).clamp(-1, 1)
        check_stop()
        previous_state = self._state
        goals_deg = self.problem.to_goals_deg(clipped_action, previous_state).double().numpy()
        if self._table_guard:
            joints_deg = self.problem.encoder.get_joints_deg(previous_state).double().numpy()
            goals_deg = self._table_guard.limit_goals(goals_deg, joints_deg)
        reading = self.rig.move(goals_deg, during_move)
        self._observe(reading, goals_deg)
        self._step_count += 1
        reward, success = self.problem.reward_function.compute_reward_and_success(
            previous_state, clipped_action, self._state, torch.from_numpy(self._goal)
        )
        return self._make_result(reading, float(reward), bool(success))

    def get_health(self) -> dict[str, float]:
        return self.rig.health()

    def close(self) -> None:
        self.rig.close()

    def _observe(self, reading: Reading | JointReading, goals_deg: np.ndarray | None) -> None:
        encoder, self._observation = self.problem.encoder, self.problem.to_observation(reading, goals_deg)
        self._state = encoder.add_sensors(encoder.to_state(torch.from_numpy(self._observation)), reading.sensors)

    def _make_result(self, reading: Reading | JointReading, reward: float, success: bool) -> StepResult:
        terminated = success and self.problem.task.ends_on_success
        return StepResult(
            observation=self._observation,
            goal=self._goal,
            duration_s=reading.duration_s,
            reward=reward,
            terminated=terminated,
            truncated=not terminated and self._step_count >= self.problem.steps_per_episode,
            success=success,
            sensors=reading.sensors,
            frame_jpeg=reading.frame_jpeg,
            picture=reading.picture,
        )
