"""Train `dyna` from scratch on surrogate rigs: `python benchmarks/stand_in_baseline.py valve 0 1 2 --at 950 3000`.

This baseline also selects the reported builds. Counting from 0, they are the first five with stiff servos and the first
five with high-friction servos that have a `torque_margin` of at least 4 and reach the paper's 80 % success rate on the
valve after 3,000 steps. Builds from 100 are reserved for tuning.
"""

import argparse
import json

from stand_ins.rig import SurrogateRig, parse_build_number

from griplab.components.evaluation.episodes import run_evaluation_episodes
from griplab.components.learning.learner import Learner
from griplab.components.learning.training import Budget, TrainingLoop
from griplab.components.nn.compute import configure_torch
from griplab.components.policy.policy import Policy
from griplab.components.rig.spec import get_builtin_rig_path, load_rig
from griplab.components.tasks.catalog import describe_problem, make_problem
from griplab.components.tasks.task_environment import RigEnvironment
from griplab.flows.presets import resolve_settings

EVALUATION_EPISODES = 100


def train_and_evaluate(task: str, build: str, evaluation_steps: list[int]) -> dict[int, int]:
    """Train on `build`, with its number as the seed. Return the success count at each of `evaluation_steps`."""
    settings, seed = resolve_settings("dyna", task), parse_build_number(build)
    spec = load_rig(get_builtin_rig_path(task)).model_copy(update={"name": f"stand-in-{build}"})
    configure_torch(settings.compute)
    problem = make_problem(describe_problem(task, spec))
    policy, environment = Policy(problem, settings, seed), RigEnvironment(problem, SurrogateRig(spec))
    training = TrainingLoop(Learner(policy), Budget(), seed)
    success_counts = {}
    for step_count in evaluation_steps:
        training.budget = Budget(steps=step_count)
        while training.counters.steps < step_count:
            training.run_episode(environment, lambda episode: None)
        training.run_pending_iterations()
        evaluation_environment = RigEnvironment(problem, SurrogateRig(spec))
        episodes = run_evaluation_episodes(evaluation_environment, policy, EVALUATION_EPISODES, seed)
        success_counts[step_count] = int(episodes.success.sum())
    return success_counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task")
    parser.add_argument("builds", nargs="+", help="Build numbers, or other-NUMBER for a three-armed valve.")
    parser.add_argument("--at", type=int, nargs="+", default=[950, 3000], help="Step counts at which to evaluate.")
    arguments = parser.parse_args()
    for build in arguments.builds:
        success_counts = train_and_evaluate(arguments.task, build, arguments.at)
        print(json.dumps({"task": arguments.task, "build": build, "scores": success_counts}), flush=True)


if __name__ == "__main__":
    main()
