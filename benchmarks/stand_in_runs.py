"""Train on surrogate rigs: `python benchmarks/stand_in_runs.py valve [BUILD...] [--steps N] [--preset P]`.

The default builds are the ten in the reported results. Each run uses its build number as the seed.
"""

import argparse
import json
import tempfile
import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from unittest.mock import patch

from stand_ins.rig import SurrogateRig, parse_build_number

from griplab.components.config import parse_yaml, to_yaml
from griplab.components.evaluation.episodes import run_evaluation_episodes
from griplab.components.fitting.identifier import ParameterPosterior
from griplab.components.rig.spec import get_builtin_rig_path, load_rig
from griplab.components.seeds import RandomStream
from griplab.components.tasks.task_environment import RigEnvironment
from griplab.flows.steps.twin_first import TwinStages
from griplab.flows.train import train

# isort: split
from mlflow import MlflowClient  # Must follow griplab, which disables MLflow's telemetry.

REPORTED_BUILDS = ["4", "6", "14", "16", "30", "3", "17", "27", "43", "73"]
CURVE_EPISODES = 50


def write_surrogate_rig_file(directory: Path, task: str, build: str) -> Path:
    """Write the built-in rig file of `task` with the surrogate `build` as its driver, and return its path."""
    overrides = {"name": f"stand-in-{build}", "driver": "stand_ins.rig:SurrogateRig"}
    path = directory / f"{task}-{build}.yaml"
    path.write_text(to_yaml(load_rig(get_builtin_rig_path(task)).model_copy(update=overrides)))
    return path


def record_round_scores(scores: list[int]) -> AbstractContextManager:
    """Return a patch that appends each round's success percentage to `scores`.

    It evaluates on a separate instance of the surrogate rig, so the run's data and robot time are unaffected.
    """
    evaluate_in_simulation = TwinStages.evaluate_in_simulation

    def evaluate_and_record(stages: TwinStages, posterior: ParameterPosterior) -> None:
        evaluate_in_simulation(stages, posterior)
        environment = RigEnvironment(stages.trainer.problem, SurrogateRig(stages.rig))
        policy = stages.trainer.learner.policy
        episodes = run_evaluation_episodes(
            environment, policy, CURVE_EPISODES, 0, RandomStream.PERIODIC_EVALUATION_GOALS
        )
        scores.append(round(100 * episodes.success.mean()))

    return patch.object(TwinStages, "evaluate_in_simulation", evaluate_and_record)


def measure_run(
    workspace: Path, task: str, build: str, settings: dict, curve: bool, rig: str = "", **train_options
) -> dict:
    """Train on the planar `build` or on the rig file `rig`, and return one output row, with rates in percent."""
    start_s, start_cpu_s, round_scores = time.monotonic(), time.process_time(), []
    with record_round_scores(round_scores) if curve else nullcontext():
        result = train(
            task,
            rig=rig or str(write_surrogate_rig_file(workspace, task, build)),
            seed=parse_build_number(build),
            settings={"evaluation.test_episodes": 100} | settings,
            workspace=workspace,
            **train_options,
        )
    client = MlflowClient(result.tracking_uri)
    robot_minutes, expected_success_rates = (
        [point.value for point in client.get_metric_history(result.run_id, key)]
        for key in ("twin/after_robot_minutes", "twin/expected_success")
    )
    return {
        "task": task,
        "build": build,
        "score": round(result.success_rate * 100),
        "steps": result.real_steps,
        "robot_minutes": round(result.robot_time_s / 60, 2),
        "expected": [
            (round(minutes, 2), round(success_rate * 100))
            for minutes, success_rate in zip(robot_minutes, expected_success_rates, strict=True)
        ],
        "by_round": round_scores,
        "wall_s": round(time.monotonic() - start_s),
        "cpu_s": round(time.process_time() - start_cpu_s),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task")
    parser.add_argument(
        "builds", nargs="*", default=REPORTED_BUILDS, help="Build numbers, or other-NUMBER for a three-armed valve."
    )
    parser.add_argument("--steps", type=int)
    parser.add_argument("--preset")
    parser.add_argument("--curve", action="store_true", help="Also evaluate the policy after each round.")
    parser.add_argument("--init", help="A policy file with the initial weights.")
    parser.add_argument("--settings", default="{}", type=lambda text: parse_yaml(text, "--settings"))
    arguments = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as workspace:
        for build in arguments.pop("builds"):
            print(json.dumps(measure_run(Path(workspace), build=build, **arguments)), flush=True)


if __name__ == "__main__":
    main()
