"""Minimal settings and builders that several test modules share."""

import sys
import time
from pathlib import Path
from urllib.parse import unquote

import torch

from griplab.components.collect import make_random_actor, run_episode
from griplab.components.learning.learner import Learner
from griplab.components.policy.policy import Policy
from griplab.components.seeds import RandomStream, make_numpy_rng
from griplab.components.store.episodes import concatenate_episodes
from griplab.components.tasks.catalog import describe_problem, make_problem, open_environment
from griplab.flows.presets import resolve_settings

GRIPLAB_COMMAND = [sys.executable, "-m", "griplab.cli"]
PROJECT_ROOT = Path(__file__).parents[2]
EXAMPLES_DIRECTORY = PROJECT_ROOT / "docs" / "examples"
TIMEOUT_S = 600

TINY_SETTINGS = {
    "compute.compile": False,
    "exploration.warmup_steps": 45,
    "td3.hidden": [16, 16],
    "td3.batch_size": 16,
    "td3.updates_per_step": 2,
    "model.hidden": [16],
    "model.members": 2,
    "model.batch_size": 16,
    "model.updates_per_step": 1,
    "imagination.after_steps": 0,
    "imagination.rollouts_per_step": 8,
    "imagination.capacity": 100,
    "look_ahead.candidates": 4,
    "look_ahead.rounds": 1,
    "practice.turns": 10,
    "practice.twins": 4,
    "evaluation.test_episodes": 2,
    "evaluation.progress_episodes": 2,
    "evaluation.rounds": 3,
}


def to_set_options(settings):
    return [argument for key, value in settings.items() for argument in ("--set", f"{key}={value}")]


def build_problem(task, **options):
    return make_problem(describe_problem(task, **options))


def collect_random_episodes(problem, count, seed=0):
    environment, episodes = open_environment(problem), []
    for episode_index in range(count):
        rng = make_numpy_rng(seed, RandomStream.GOALS, episode_index)
        act = make_random_actor(problem.layout.action_size, rng)
        run_episode(environment, environment.reset(rng, reseed=episode_index == 0), act, episodes.append)
    return concatenate_episodes(episodes)


def build_learner(task, *overrides, preset="dyna", seed=0):
    settings = resolve_settings(preset, task, *overrides)
    return Learner(Policy(build_problem(task, rules=settings.task, view=settings.view), settings, seed))


def build_learner_with_data(*overrides, task="cube", episodes=12, **options):
    learner = build_learner(task, TINY_SETTINGS, *overrides, **options)
    learner.add_episodes(collect_random_episodes(learner.problem, episodes), 0)
    learner.fit_normalizers()
    return learner


def train_for_iterations(*overrides, count=3, seed=0, **options):
    learner = build_learner_with_data(*overrides, seed=seed, **options)
    for iteration in range(count):
        learner.run_iteration(iteration, False, torch.Generator().manual_seed(iteration + seed))
    return learner


def get_artifact_directory(result):
    return Path(unquote(result.artifacts.removeprefix("file://")))


def wait_until(condition, description="a condition"):
    """Poll `condition` until it returns a truthy value, and return that value. Fail after `TIMEOUT_S`."""
    deadline_s, poll_interval_s = time.monotonic() + TIMEOUT_S, 0.005
    while not (value := condition()):
        assert time.monotonic() < deadline_s, f"Timed out waiting for {description}."
        poll_interval_s = min(1.05 * poll_interval_s, 0.3)  # Exponential backoff limits the load of a long wait.
        time.sleep(poll_interval_s)
    return value
