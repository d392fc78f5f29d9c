"""Measure step time and memory against replay buffer size, on one core: `python benchmarks/growth.py`.

Between measurements, the buffers are filled with repeated offline episodes, which use as much memory as collected ones.
"""

import time
from statistics import median

import psutil
from timing import build_valve_learner, collect_valve_episodes, pin_to_one_core

from griplab.components.evaluation.episodes import run_evaluation_episodes
from griplab.components.learning.training import Budget, TrainingLoop
from griplab.components.policy.policy import Policy
from griplab.components.tasks.catalog import describe_problem, make_problem, open_environment
from griplab.components.tasks.task_environment import TaskEnvironment
from griplab.flows.presets import resolve_settings

TRANSITION_COUNTS = (3000, 30_000, 100_000)
TIMED_STEPS = 100
INFERENCE_STEPS = 400


def measure_step_time_ms(training: TrainingLoop, environment: TaskEnvironment) -> float:
    """Train for at least `TIMED_STEPS` environment steps, and return the mean wall time per step."""
    first_step, start_s = training.counters.steps, time.perf_counter()
    while training.counters.steps < first_step + TIMED_STEPS:
        training.run_episode(environment, lambda episode: None)
    return (time.perf_counter() - start_s) / (training.counters.steps - first_step) * 1000


def report_inference_latency(task: str) -> None:
    """Print the time that an untrained `dyna` policy takes to select an action in `task`."""
    policy = Policy(make_problem(describe_problem(task)), resolve_settings("dyna", task), seed=0)
    latencies_ms = []

    def select_action(step_result):
        start_s = time.perf_counter()
        action = policy(step_result)
        latencies_ms.append((time.perf_counter() - start_s) * 1000)
        return action

    episode_count = INFERENCE_STEPS // policy.problem.steps_per_episode
    run_evaluation_episodes(open_environment(policy.problem), select_action, episode_count, seed=0)
    print(f"Inference latency, {task}: median {median(latencies_ms):.1f} ms, max {max(latencies_ms):.1f} ms")


def main() -> None:
    pin_to_one_core()
    learner, offline_episodes = build_valve_learner("dyna", {}), collect_valve_episodes()
    training, environment = TrainingLoop(learner, Budget(steps=10**6), seed=0), open_environment(learner.problem)
    training.add_offline_episodes(offline_episodes)
    measure_step_time_ms(training, environment)  # Warm-up: compiles the updates and fills the synthetic buffer.
    for transition_count in TRANSITION_COUNTS:
        while len(learner.real_buffer) < 2 * transition_count:  # Mirror augmentation stores two rows per transition.
            training.add_offline_episodes(offline_episodes)
        step_ms = measure_step_time_ms(training, environment)
        buffers = (learner.real_buffer, learner.model_buffer, learner.held_out_buffer)
        buffers_mb = sum(len(buffer) * buffer.rows[0].nbytes for buffer in buffers) / 1e6
        other_mb = psutil.Process().memory_info().rss / 1e6 - buffers_mb
        print(
            f"{transition_count:>7} transitions  {step_ms:.1f} ms per step  "
            f"replay buffers {buffers_mb:.0f} MB  other memory {other_mb:.0f} MB"
        )
    for task in ("valve", "cube"):
        report_inference_latency(task)


if __name__ == "__main__":
    main()
