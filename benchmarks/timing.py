"""Timing utilities and the valve learner that the microbenchmarks share."""

import functools
import os
import time
from collections.abc import Callable
from statistics import median

import psutil

from griplab.components.collect import make_random_actor
from griplab.components.evaluation.episodes import run_evaluation_episodes
from griplab.components.learning.learner import Learner
from griplab.components.nn.compute import configure_torch
from griplab.components.policy.policy import Policy
from griplab.components.seeds import RandomStream, make_numpy_rng
from griplab.components.store.episodes import Episodes
from griplab.components.tasks.catalog import describe_problem, make_problem, open_environment
from griplab.flows.presets import resolve_settings

WARMUP_CALLS = 2
"""Excluded from the result, because the first calls compile."""
TIMED_CALLS = 40


def pin_to_one_core() -> None:
    """Pin all current and future threads to one core. Call it before JAX's first use, which sizes its thread pool."""
    affinity = {min(os.sched_getaffinity(0))}
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, affinity)


def time_interleaved(**functions: Callable[[], object]) -> dict[str, float]:
    """Return the median seconds per call of each of `functions`. Interleaving exposes all to the same CPU drift."""
    durations_s = {name: [] for name in functions}
    for _ in range(WARMUP_CALLS + TIMED_CALLS):
        for name, function in functions.items():
            start_s = time.perf_counter()
            function()
            durations_s[name].append(time.perf_counter() - start_s)
    return {name: median(samples[WARMUP_CALLS:]) for name, samples in durations_s.items()}


@functools.cache
def collect_valve_episodes() -> Episodes:
    """Return 50 episodes of random actions on the valve twin."""
    environment = open_environment(make_problem(describe_problem("valve")))
    actor = make_random_actor(4, make_numpy_rng(0, RandomStream.EXPLORATION))
    return run_evaluation_episodes(environment, actor, 50, seed=0)


def build_valve_learner(preset: str, overrides: dict, seed: int = 0) -> Learner:
    """Return an untrained learner with 1,000 random transitions in its replay buffers."""
    settings = resolve_settings(preset, "valve", overrides)
    configure_torch(settings.compute)
    learner = Learner(Policy(make_problem(describe_problem("valve", view=settings.view)), settings, seed))
    learner.add_episodes(collect_valve_episodes(), 0)
    learner.fit_normalizers()
    return learner
