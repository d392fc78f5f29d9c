"""A short training run in simulation that detects errors in custom classes before the robot moves."""

import math
import random
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..collect import make_random_actor, run_episode
from ..errors import UserError
from ..policy.policy import CustomPolicy, Policy, make_policy
from ..rig.driver import open_rig
from ..rig.protocol import do_nothing
from ..settings import Settings
from ..store.episodes import Episodes, concatenate_episodes
from ..tasks.catalog import TASKS, make_problem, open_environment, to_twin_problem
from ..tasks.problem import Problem, ProblemSpec
from ..tasks.task_environment import StepResult, TaskEnvironment
from ..user_code import UserClass, report_as_user_error
from ..world_model.custom import CustomWorldModel
from .learner import make_learner
from .saving import read, save_policy
from .training import Budget, TrainingLoop

BATCH_SIZE = 3
ITERATION_COUNT = 3
"""Sufficient to reach a delayed actor update."""
MAX_OFFLINE_STEPS = 10_000


class _IterationsCompleted(Exception):
    """Raised to stop the dry run in the middle of an episode."""


class RandomEnvironment:
    """Returns random observations instead of a Gymnasium environment or of sensors that no twin has."""

    is_simulation = True

    def __init__(self, problem: Problem) -> None:
        self.problem, self._rng, self._step_count = problem, np.random.default_rng(0), 0

    def reset(self, rng: np.random.Generator, reseed: bool, goal: Any = None) -> StepResult:
        self._step_count = 0
        return self._sample_step_result()

    def step(self, action: np.ndarray, during_move: Callable[[], None] = do_nothing) -> StepResult:
        during_move()
        self._step_count += 1
        return self._sample_step_result()

    def get_health(self) -> dict[str, float]:
        return {}

    def close(self) -> None:
        pass

    def _sample_step_result(self) -> StepResult:
        layout, rng = self.problem.layout, self._rng
        observation, goal = (rng.random(size, np.float32) for size in (layout.observation_size, layout.goal_size))
        truncated = self._step_count >= self.problem.steps_per_episode
        templates = self.problem.encoder.get_sensors(self.problem.blank_steps().state[0])
        sensors = {name: rng.random(values.shape, np.float32) for name, values in templates.items()}
        return StepResult(observation, goal, reward=-rng.random(), truncated=truncated, sensors=sensors)


def check_training(spec: ProblemSpec, settings: Settings, offline_steps: int = 0) -> None:
    """Raise UserError if a custom class fails in the warm-up, in the first updates, or in a save and load.

    `offline_steps` is the number of stored transitions that the run starts with. All instances are discarded, and the
    global random generators are restored.
    """
    if not settings.classes and (spec.rig is None or spec.layout.task in TASKS):
        return
    settings = settings.model_copy(update={"compute": settings.compute.model_copy(update={"compile": False})})
    with _preserve_rng_state(), report_as_user_error():
        problem = make_problem(to_twin_problem(spec))
        if settings.practice.rounds and (sensors := _list_unsimulated_sensors(problem)):
            raise UserError(
                f"The task reads the sensor {sensors[0]!r}, which the twin does not simulate, so it cannot be trained "
                "in simulation. Use --preset dyna."
            )
        policy = make_policy(problem, settings, seed=0)
        with closing(_open_simulation(problem)) as environment:
            episode = _collect_random_episode(problem, environment)
            _check_inference(policy, episode)
            copy_count = math.ceil(min(offline_steps, MAX_OFFLINE_STEPS) / episode.steps)
            _run_first_iterations(policy, environment, [episode] * copy_count)
        _check_inference(policy, episode)
        _check_round_trip(policy)


def check_policy(load: Callable[[], Policy]) -> None:
    """Raise UserError if a custom class fails when the policy that `load` returns acts. The policy is discarded."""
    with _preserve_rng_state(), report_as_user_error():
        policy = load()
        problem = make_problem(to_twin_problem(policy.problem.spec))
        with closing(_open_simulation(problem)) as environment:
            start = environment.reset(np.random.default_rng(0), reseed=True)
        for collecting in (False, True):
            policy.act(start.observation, start.goal, collecting)


@contextmanager
def _preserve_rng_state() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _open_simulation(problem: Problem) -> TaskEnvironment:
    is_simulated = problem.spec.rig and not _list_unsimulated_sensors(problem)
    return open_environment(problem) if is_simulated else RandomEnvironment(problem)


def _list_unsimulated_sensors(problem: Problem) -> list[str]:
    """Return the sensors that the task reads and the twin of `problem` does not provide."""
    if not (problem.spec.rig and (sensors := problem.encoder.get_sensors(problem.blank_steps().state))):
        return []
    return sorted(sensors.keys() - open_rig(problem.spec.rig).reset().sensors.keys())


def _collect_random_episode(problem: Problem, environment: TaskEnvironment) -> Episodes:
    episodes: list[Episodes] = []
    rng = np.random.default_rng(0)
    start = environment.reset(rng, reseed=True)
    run_episode(environment, start, make_random_actor(problem.layout.action_size, rng), episodes.append)
    return episodes[0]


def _run_first_iterations(policy: Policy, environment: TaskEnvironment, offline_episodes: list[Episodes]) -> None:
    def stop_after_last_iteration(metrics: dict[str, float]) -> None:
        if training.counters.iterations >= ITERATION_COUNT:
            raise _IterationsCompleted

    training = TrainingLoop(
        make_learner(policy), Budget(episodes=ITERATION_COUNT), seed=0, on_iteration=stop_after_last_iteration
    )
    if offline_episodes:
        training.add_offline_episodes(concatenate_episodes(offline_episodes))
    with suppress(_IterationsCompleted):
        while True:
            training.run_episode(environment, lambda episode: None)


def _check_inference(policy: Policy, episode: Episodes) -> None:
    """Run the deterministic policy on a batch and on one observation, as evaluation does, and run the model."""
    transitions = policy.problem.to_transitions(episode)[torch.arange(BATCH_SIZE) % episode.steps]
    policy.networks.act(transitions.state, transitions.goal)
    if policy.model:
        policy.model.predict(transitions.state, transitions.goal, transitions.action)
    policy.act(episode.observations[0], episode.goals[0])


def _check_round_trip(policy: Policy) -> None:
    """Check that a new instance of the custom class can load the tensors that `policy` saves."""
    if not (user_class := _get_user_class(policy)):
        return
    live_tensors = make_policy(policy.problem, policy.settings, seed=0).state_dict()
    with tempfile.TemporaryDirectory() as directory, user_class.catch_errors("state_dict"):
        path = Path(directory, "policy.safetensors")
        save_policy(path, policy)
        read(path, "policy").copy_into(live_tensors, "The state saved after training")


def _get_user_class(policy: Policy) -> UserClass | None:
    if isinstance(policy, CustomPolicy):
        return policy.actor.user_class
    return policy.model.user_class if isinstance(policy.model, CustomWorldModel) else None
