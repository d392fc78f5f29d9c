"""Adapter for Gymnasium environments with continuous actions and vector or goal-dictionary observations.

An environment's reward and termination functions are validated against a few of its steps before they are used.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Dict
from torch import Tensor

from ..errors import RunStopped, UserError
from ..rig.protocol import do_nothing
from ..store.episodes import Layout
from ..store.manifest import GYM_PREFIX
from ..trust import check_trusted
from ..user_code import USER_CODE_ERRORS, UserCodeError, describe_error, import_module
from .action_codec import ActionCodec
from .encoding import StateEncoder, StateRepresentation
from .problem import Problem, ProblemSpec
from .rewards import RewardFunction
from .task import Rules
from .task_environment import StepResult

logger = logging.getLogger("griplab")

REWARD, TERMINATED, STEP_REWARD = "compute_reward", "compute_terminated", "compute_step_reward"
BASELINE_REWARD = "compute_step_reward, as a first guess"
"""Stored in `ProblemSpec.functions` if the step reward omits an unobserved term, which the world model then learns."""
DEFAULT_STEPS_PER_EPISODE = 1000
GOAL_KEYS = {"observation", "achieved_goal", "desired_goal"}
MIN_VALIDATION_STEPS = 3


class BatchedFunction:
    """Applies the function `name` of `env` to any batch, whether or not the function is vectorized."""

    def __init__(self, env: gymnasium.Env, name: str) -> None:
        # The outermost wrapper's function is the one that matches the rewards of `env.step`.
        self._function: Callable[..., Any] = env.get_wrapper_attr(name)
        self._extra_arguments: tuple[dict, ...] = () if name == STEP_REWARD else ({},)
        self._name = name
        self._is_vectorized: bool | None = None

    def __call__(self, *arguments: Tensor) -> Tensor:
        """Broadcast the leading dimensions of `arguments`, each [..., size], and return the results [...]."""
        shape = torch.broadcast_shapes(*(argument.shape[:-1] for argument in arguments))
        arrays = [argument.expand(*shape, -1).reshape(-1, argument.shape[-1]).numpy().copy() for argument in arguments]
        with _catch_environment_errors(self._name):
            if self._is_vectorized is None:
                self._is_vectorized = self._detect_vectorization(arrays)
            results = self._call_batched(arrays) if self._is_vectorized else self._call_per_row(arrays)
        return torch.tensor(results).reshape(shape)

    def _detect_vectorization(self, arrays: list[np.ndarray]) -> bool:
        # The row count differs from every argument's size, so that a function that confuses the axes fails.
        row_count = 2 + max(array.shape[-1] for array in arrays)
        samples = [np.resize(array, (row_count, array.shape[-1])) for array in arrays]
        try:
            expected = self._call_per_row(samples)
        except Exception:  # It accepts only batches, or it will raise again for the caller.
            return True
        try:
            return np.allclose(self._call_batched(samples), expected, rtol=1e-4, atol=1e-5)
        except Exception:
            return False

    def _call_batched(self, arrays: list[np.ndarray]) -> np.ndarray:
        return np.asarray(self._function(*arrays, *self._extra_arguments), dtype=np.float32).reshape(len(arrays[0]))

    def _call_per_row(self, arrays: list[np.ndarray]) -> np.ndarray:
        results = [self._function(*row, *self._extra_arguments) for row in zip(*arrays, strict=True)]
        return np.array(results, dtype=np.float32).reshape(len(results))


class GymActionCodec(ActionCodec):
    """Passes actions to the networks unchanged, and converts them to the action bounds of `layout` on request."""

    def __init__(self, layout: Layout) -> None:
        self.low, self.high = torch.tensor(layout.action_low), torch.tensor(layout.action_high)

    def to_env_units(self, action: Tensor) -> Tensor:
        """Rescale `action` from [-1, 1] to the environment's action space."""
        return self.low + (action + 1) / 2 * (self.high - self.low)


class GymRewardFunction(RewardFunction):
    """Calls those functions of `env` that `spec.functions` lists. Without `env`, nothing is known."""

    def __init__(self, spec: ProblemSpec, env: gymnasium.Env | None, action_codec: GymActionCodec) -> None:
        self._goal_size, self._action_codec = spec.layout.goal_size, action_codec
        names = set(spec.functions) & ({REWARD, TERMINATED} if self._goal_size else {STEP_REWARD})
        self._functions = {name: BatchedFunction(env, name) for name in names if env and env.has_wrapper_attr(name)}
        if BASELINE_REWARD in spec.functions and env and env.has_wrapper_attr(STEP_REWARD):
            self._functions[BASELINE_REWARD] = BatchedFunction(env, STEP_REWARD)
        self.is_reward_known = REWARD in self._functions or STEP_REWARD in self._functions
        self.is_termination_known = TERMINATED in self._functions
        self.has_baseline_reward = BASELINE_REWARD in self._functions

    def compute_reward_and_termination(
        self, state: Tensor, action: Tensor, next_state: Tensor, goal: Tensor
    ) -> tuple[Tensor | None, Tensor | None]:
        reward = terminated = None
        if function := self._functions.get(STEP_REWARD):
            reward = function(state, self._action_codec.to_env_units(action), next_state)
        if function := self._functions.get(REWARD):
            reward = function(next_state[..., -self._goal_size :], goal)
        if function := self._functions.get(TERMINATED):
            terminated = function(next_state[..., -self._goal_size :], goal).bool()
        return reward, terminated

    def compute_baseline_reward(self, state: Tensor, action: Tensor, next_state: Tensor) -> Tensor | float:
        function = self._functions.get(BASELINE_REWARD)
        return function(state, self._action_codec.to_env_units(action), next_state) if function else 0.0

    def compute_idle_reward(self, state: Tensor, goal: Tensor) -> Tensor:
        if function := self._functions.get(STEP_REWARD) or self._functions.get(BASELINE_REWARD):
            # Costs only: a bonus is a discontinuity that the critics would have to learn to cancel.
            return function(state, (self._action_codec.low + self._action_codec.high) / 2, state).clamp(max=0)
        return super().compute_idle_reward(state, goal)


class GymStateEncoder(StateEncoder):
    """State: the observation, then the achieved goal. The world model gets the goal only if `has_goal_input`."""

    def __init__(self, spec: ProblemSpec, action_codec: GymActionCodec, has_goal_input: bool) -> None:
        self._spec, self._action_codec, self._has_goal_input = spec, action_codec, has_goal_input
        self._is_angle = torch.tensor([column in spec.angles for column in range(spec.layout.observation_size)])

    def get_achieved_goal(self, state: Tensor) -> Tensor:
        return state[..., state.shape[-1] - self._spec.layout.goal_size :]

    def compute_model_inputs(self, state: Tensor, goal: Tensor, action: Tensor) -> Tensor:
        return torch.cat([self.compute_features(state, goal) if self._has_goal_input else state, action], dim=-1)

    def predict_baseline_state(self, state: Tensor, action: Tensor) -> Tensor:
        if not self._spec.repeated_actions:
            return state
        state_columns, action_columns = zip(*self._spec.repeated_actions, strict=True)
        baseline = state.clone()
        baseline[..., list(state_columns)] = self._action_codec.to_env_units(action)[..., list(action_columns)]
        return baseline

    def wrap_angles(self, state: Tensor) -> Tensor:
        if not self._spec.angles:
            return state
        return torch.where(self._is_angle, (state + np.pi) % (2 * np.pi) - np.pi, state)


class GymProblem(Problem):
    """The learning problem of a Gymnasium environment. `env` is None if only its stored data is available."""

    def __init__(self, spec: ProblemSpec, env: gymnasium.Env | None) -> None:
        self.spec = spec
        # Data that was recorded through other wrappers must not be evaluated on this environment.
        self.has_simulation = env is not None and _has_layout(env, spec.layout)
        self.steps_per_episode = (env and env.spec and env.spec.max_episode_steps) or DEFAULT_STEPS_PER_EPISODE
        self.action_codec = action_codec = GymActionCodec(spec.layout)
        self.reward_function = GymRewardFunction(spec, env, action_codec)
        has_goal_input = not (self.reward_function.is_reward_known and self.reward_function.is_termination_known)
        self.encoder = GymStateEncoder(spec, action_codec, has_goal_input)


class GymEnvironment:
    """The `TaskEnvironment` that steps a new instance of the Gymnasium environment of `problem`."""

    is_simulation = True

    def __init__(self, problem: Problem) -> None:
        self.problem, spec = problem, problem.spec
        self.env = make_gym_env(spec.layout.task, spec.rules)
        self._low, self._high = np.array(spec.layout.action_low), np.array(spec.layout.action_high)
        unwrapped = self.env.unwrapped
        self._step_duration_s = float(getattr(unwrapped, "dt", 1 / (unwrapped.metadata.get("render_fps") or np.inf)))

    def reset(self, rng: np.random.Generator, reseed: bool, goal: Any = None) -> StepResult:
        if goal is not None:
            self.problem.validate_goal(goal)
        with _catch_environment_errors("reset"):
            return StepResult(*_split_observation(self.env.reset(seed=int(rng.integers(2**31)))[0]))

    def step(self, action: np.ndarray, during_move: Callable[[], None] = do_nothing) -> StepResult:
        during_move()
        env_action = np.clip(self._low + (action + 1) / 2 * (self._high - self._low), self._low, self._high)
        env_action = env_action.astype(self.env.action_space.dtype)
        with _catch_environment_errors("step"):
            observation, reward, terminated, truncated, info = self.env.step(env_action)
            flags = bool(terminated), bool(truncated), bool(_get_success(info))
            return StepResult(*_split_observation(observation), self._step_duration_s, float(reward), *flags)

    def get_health(self) -> dict[str, float]:
        return {}

    def close(self) -> None:
        self.env.close()


def make_gym_env(task: str, rules: Rules) -> gymnasium.Env:
    """Make the environment `task` (`gym:ID` or `gym:module:ID`) with a time limit. Raises UserError on failure."""
    check_trusted(task, "task")
    module_name, _, env_id = task.removeprefix(GYM_PREFIX).rpartition(":")
    try:
        if module_name:
            import_module(module_name)
        env = gymnasium.make(env_id, max_episode_steps=rules.steps_per_episode)
    except gymnasium.error.Error as error:
        raise UserError(f"Cannot make the task {task!r}: {error}") from None
    except USER_CODE_ERRORS as error:
        raise UserError(f"Cannot make the task {task!r}: {describe_error(error)}") from None
    if env.spec is None or env.spec.max_episode_steps is None:
        return gymnasium.wrappers.TimeLimit(env, DEFAULT_STEPS_PER_EPISODE)
    return env


def describe_environment(task: str, rules: Rules, view: StateRepresentation) -> ProblemSpec:
    """Step the environment `task` a few times to detect its layout, its success flag and its usable functions.

    Raises:
        UserError: The environment fails, has unsupported spaces, or `rules` overrides its reward.
    """
    if rules.tolerance is not None or rules.success_bonus is not None:
        raise UserError(f"{task} defines its reward itself. Remove task.tolerance and task.success_bonus.")
    with make_gym_env(task, rules) as env:
        action_space = _validate_spaces(task, env)
        try:
            columns, has_success = _collect_validation_steps(env, action_space)
        except USER_CODE_ERRORS as error:
            raise UserError(f"{task} failed in its first steps: {describe_error(error)}") from None
        if not all(np.isfinite(column).all() for column in columns):
            raise UserError(f"{task} returned an observation or reward that is not a finite number in its first steps.")
        state, action, next_state, goal, reward, terminated = columns
        cases: dict[str, tuple[tuple[np.ndarray, ...], np.ndarray]]
        if goal_size := goal.shape[1]:
            goals = next_state[:, -goal_size:], goal
            cases = {REWARD: (goals, reward), TERMINATED: (goals, terminated)}
        else:
            cases = {STEP_REWARD: ((state, action, next_state), reward)}
        functions = tuple(filter(None, (_validate_function(task, env, name, *case) for name, case in cases.items())))
        angles = _find_angle_indices(env.observation_space)
    layout = Layout(
        task=task,
        observation_size=next_state.shape[1],
        goal_size=goal_size,
        action_low=action_space.low.tolist(),
        action_high=action_space.high.tolist(),
        has_success=has_success,
    )
    is_repeated_action = (next_state[:, :, None] == action[:, None, :]).all(axis=0)
    return ProblemSpec(
        layout=layout,
        rig=None,
        rules=rules,
        view=view,
        functions=functions,
        angles=angles,
        repeated_actions=np.argwhere(is_repeated_action).tolist(),
    )


def _validate_spaces(task: str, env: gymnasium.Env) -> Box:
    """Return the action space of `env`, or raise UserError if either space is unsupported."""
    action_space, observation_space = env.action_space, env.observation_space
    if not (_is_vector(action_space) and isinstance(action_space, Box) and action_space.is_bounded()):
        raise UserError(
            f"{task} has the action space {action_space}; griplab requires a bounded vector of continuous actions."
        )
    subspaces = [observation_space]
    if isinstance(observation_space, Dict) and set(observation_space) == GOAL_KEYS:
        subspaces = list(observation_space.values())
    if not all(map(_is_vector, subspaces)):
        raise UserError(
            f"{task} has the observation space {observation_space}; griplab requires a vector or a goal dictionary."
        )
    return action_space


def _collect_validation_steps(env: gymnasium.Env, action_space: Box) -> tuple[list[np.ndarray], bool]:
    """Return arrays of state, action, next state, goal, reward and termination, and whether `env` reports success."""
    steps: list[tuple] = []
    rng, has_success = np.random.default_rng(0), False
    state, goal = _split_observation(env.reset(seed=0)[0])
    while len(steps) < DEFAULT_STEPS_PER_EPISODE:
        # Actions stay near the center of their range, since the environment may control a physical machine.
        fraction = rng.uniform(0.4, 0.6, action_space.shape)
        action = (action_space.low + fraction * (action_space.high - action_space.low)).astype(action_space.dtype)
        observation, reward, terminated, truncated, info = env.step(action)
        next_state, next_goal = _split_observation(observation)
        steps.append((state, action, next_state, goal, float(reward), bool(terminated)))
        state, goal, has_success = next_state, next_goal, has_success or _get_success(info) is not None
        # Some goal environments report success only at the end of an episode.
        if terminated or truncated or (len(steps) >= MIN_VALIDATION_STEPS and (has_success or not goal.size)):
            break
    return [np.array(column, dtype=np.float32) for column in zip(*steps, strict=True)], has_success


def _validate_function(
    task: str, env: gymnasium.Env, name: str, arguments: Sequence[np.ndarray], expected: np.ndarray
) -> str | None:
    """Return the entry of `ProblemSpec.functions` for `name`, or None. Warn unless it reproduces `expected`."""
    if not env.has_wrapper_attr(name):
        return None
    try:
        actual = BatchedFunction(env, name)(*map(torch.tensor, arguments)).numpy()
    except Exception as error:  # It may need an `info`, which datasets do not store.
        reason = f"it raised {describe_error(error.__cause__ or error)}"
    else:
        if (is_close := np.isclose(actual, expected, rtol=1e-3, atol=1e-3)).all():
            return name
        reason = f"it returned {actual[~is_close][0]:g} where `step` returned {expected[~is_close][0]:g}."
        if name == STEP_REWARD and np.isfinite(actual).all():
            logger.warning("%s of %s is not the whole reward: %s The residual is learned.", name, task, reason)
            return BASELINE_REWARD
    logger.warning("%s of %s is not used: %s Training uses the values from `step`.", name, task, reason)
    return None


@contextmanager
def _catch_environment_errors(method: str) -> Iterator[None]:
    """Raise UserCodeError for an exception in `method` of a Gymnasium environment."""
    try:
        yield
    except RunStopped:
        raise
    except USER_CODE_ERRORS as error:
        raise UserCodeError(f"The environment failed in `{method}`: {describe_error(error)}") from error


def _find_angle_indices(observation_space: gymnasium.Space) -> list[int]:
    subspaces = [observation_space]
    if isinstance(observation_space, Dict):
        subspaces = [observation_space["observation"], observation_space["achieved_goal"]]
    low, high = (np.concatenate([getattr(subspace, bound) for subspace in subspaces]) for bound in ("low", "high"))
    return np.flatnonzero(np.isclose(low, -np.pi) & np.isclose(high, np.pi)).tolist()


def _is_vector(gym_space: gymnasium.Space) -> bool:
    return isinstance(gym_space, Box) and len(gym_space.shape) == 1


def _split_observation(observation: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the state and the desired goal, which is empty for a vector `observation`."""
    if isinstance(observation, dict):
        state = np.concatenate([observation["observation"], observation["achieved_goal"]], dtype=np.float32)
        return state, np.array(observation["desired_goal"], dtype=np.float32)
    return np.array(observation, dtype=np.float32), np.zeros(0, dtype=np.float32)


def _get_success(info: dict[str, Any]) -> Any:
    return info.get("is_success", info.get("success"))


def _has_layout(env: gymnasium.Env, layout: Layout) -> bool:
    action_space, size = env.action_space, gymnasium.spaces.flatdim(env.observation_space)
    return (
        isinstance(action_space, Box)
        and (action_space.shape, size) == ((layout.action_size,), layout.observation_size + layout.goal_size)
        and np.allclose([action_space.low, action_space.high], [layout.action_low, layout.action_high])
    )
