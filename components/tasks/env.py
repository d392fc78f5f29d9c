"""Rig tasks as Gymnasium environments, for use with other RL libraries. Importing this module registers them."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakSet

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Dict

from ..config import validate_config
from ..errors import UserError, suggest_choice
from ..rig.model_spec import ModelRigSpec
from ..rig.protocol import SpoiledStep
from .catalog import TASKS, TWIN, describe_problem, make_problem, open_environment
from .rendering import render_schematic
from .rig_problem import GOAL_BOUND, RigProblem
from .task import Rules
from .task_environment import StepResult, TaskEnvironment

FEATURE_BOUND = 20.0
MEASUREMENT_BOUND = 1e6
"""Bounds the raw observation of a rig with `model:`, whose hinge may make any number of revolutions."""
ENTRY_POINT = "griplab.flows.environment:make_env"
"""Adds the `record` argument, which logs to MLflow. Gymnasium imports it only in `make`."""
OPEN_ENVIRONMENTS: WeakSet[GripperEnv] = WeakSet()
"""A loaded policy searches these for the joint ranges to which its action will be scaled."""


class GripperEnv(gymnasium.Env):
    """A task on a rig. Observations are goal dictionaries if the task has goals, which are in degrees or millimeters.

    Args:
        task: `valve`, `cube`, `turn`, `push` or `module:Task`.
        rig: `twin`, `demo` or the path of a rig file.
        render_mode: `rgb_array` or None.
        raw: Observe the measurements as datasets store them, instead of the scaled features of griplab's learner.
        environment_factory: Opens the underlying environment.
        **rules: Overrides of `steps_per_episode`, `tolerance` and `success_bonus`.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 1}  # noqa: RUF012 - Gymnasium declares it as a mutable class attribute

    def __init__(
        self,
        task: str,
        rig: str | Path = TWIN,
        render_mode: str | None = None,
        raw: bool = False,
        environment_factory: Callable[[RigProblem], TaskEnvironment] = open_environment,
        **rules: float,
    ) -> None:
        problem = make_problem(describe_problem(task, rig, validate_config(Rules, rules, "The environment's settings")))
        if not isinstance(problem, RigProblem):
            raise UserError(f"{task} is already a Gymnasium environment. Pass {', '.join(TASKS)} or module:Task.")
        self.problem, self.render_mode, self._is_raw = problem, render_mode, raw
        layout, features = problem.layout, problem.encoder.compute_body_features(problem.blank_steps().state[0])
        raw_bound = GOAL_BOUND
        if isinstance(problem.rig, ModelRigSpec):
            raw_bound = MEASUREMENT_BOUND
            self.metadata = self.metadata | {"render_fps": max(1, round(1 / problem.rig.control_period_s))}
        size, bound = (layout.observation_size, raw_bound) if raw else (len(features), FEATURE_BOUND)
        self.observation_space = vector_space = Box(-bound, bound, (size,))
        if layout.goal_size:
            goal_space = Box(-GOAL_BOUND, GOAL_BOUND, (layout.goal_size,))
            self.observation_space = Dict(observation=vector_space, achieved_goal=goal_space, desired_goal=goal_space)
        self.action_space = Box(-1, 1, (layout.action_size,))
        self.environment = environment_factory(problem)
        self._last_result: StepResult | None = None
        OPEN_ENVIRONMENTS.add(self)

    def has_observed(self, measurement: np.ndarray) -> bool:
        """Return whether `measurement` is this environment's latest observation."""
        return self._last_result is not None and np.array_equal(self._last_result.observation, measurement)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict[str, Any]]:
        """Start an episode. `seed` also reseeds a simulated rig, and `options={"goal": ...}` sets the goal."""
        options = options or {}
        if unknown_keys := [str(key) for key in options if key != "goal"]:
            raise UserError(
                f"Unknown option {unknown_keys[0]!r} for reset. {suggest_choice(unknown_keys[0], ['goal'])}"
            )
        super().reset(seed=seed)
        reseed = seed is not None or self._last_result is None
        self._last_result = self.environment.reset(self.np_random, reseed, options.get("goal"))
        return self._make_observation(self._last_result)

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Execute `action`. An invalid step truncates, repeats the last observation and sets `info["spoiled"]`."""
        if self._last_result is None:
            raise gymnasium.error.ResetNeeded("Call reset() before the first step.")
        fault_info = {}
        try:
            self._last_result = self.environment.step(action)
        except SpoiledStep as error:
            self._last_result = self._truncate_episode(self._last_result, error.duration_s)
            fault_info = {"spoiled": True, "trouble": str(error)}
        observation, info = self._make_observation(self._last_result)
        return (
            observation,
            self._last_result.reward,
            self._last_result.terminated,
            self._last_result.truncated,
            info | fault_info,
        )

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        """Return the reward [...] for goals [..., goal_size]. Raises UserError if the task overrides `judge_step`."""
        return self._compute_reward_and_success(achieved_goal, desired_goal)[0]

    def compute_terminated(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        """Return the termination flag [...], with the arguments and errors of `compute_reward`."""
        return self._compute_reward_and_success(achieved_goal, desired_goal)[1] & self.problem.task.ends_on_success

    def render(self) -> Any:
        if self.render_mode and self._last_result:
            return render_schematic(self.problem, self._last_result.observation, self._last_result.goal)
        return None

    def close(self) -> None:
        OPEN_ENVIRONMENTS.discard(self)
        self.environment.close()

    def _compute_reward_and_success(
        self, achieved_goal: np.ndarray, desired_goal: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        if self.problem.task.judges_whole_step:
            raise UserError(
                f"The task {self.problem.layout.task!r} overrides `judge_step`, so its reward is not a function of "
                "the goals alone. Train without hindsight experience replay."
            )
        reward, success = self.problem.task.judge(torch.tensor(achieved_goal), torch.tensor(desired_goal))
        return reward.numpy(), success.numpy()

    def _truncate_episode(self, previous: StepResult, duration_s: float) -> StepResult:
        """Use the idle reward, so that a learner that ignores `info` gains nothing from a fault."""
        encoder = self.problem.encoder
        state = encoder.add_sensors(encoder.to_state(torch.from_numpy(previous.observation)), previous.sensors)
        reward = float(self.problem.reward_function.compute_idle_reward(state, torch.from_numpy(previous.goal)))
        return replace(previous, duration_s=duration_s, reward=reward, terminated=False, truncated=True, success=False)

    def _make_observation(self, result: StepResult) -> tuple[Any, dict[str, Any]]:
        layout, state = self.problem.layout, self.problem.encoder.to_state(torch.from_numpy(result.observation))
        vector = (
            result.observation.copy() if self._is_raw else self.problem.encoder.compute_body_features(state).numpy()
        )
        info = {"measurement": result.observation.copy(), "robot_time_s": result.duration_s, "spoiled": False}
        if not isinstance(self.problem.rig, ModelRigSpec):
            info["markers"] = result.observation.copy()
        if layout.has_success:
            info["is_success"] = result.success
        if not layout.goal_size:
            return vector, info
        achieved = self.problem.achieved(state).numpy().copy()
        return {"observation": vector, "achieved_goal": achieved, "desired_goal": result.goal.copy()}, info


gymnasium.register("griplab/Valve-v0", ENTRY_POINT, kwargs={"task": "valve"})
gymnasium.register("griplab/Cube-v0", ENTRY_POINT, kwargs={"task": "cube"})
gymnasium.register("griplab/Turn-v0", ENTRY_POINT, kwargs={"task": "turn"})
gymnasium.register("griplab/Push-v0", ENTRY_POINT, kwargs={"task": "push"})
