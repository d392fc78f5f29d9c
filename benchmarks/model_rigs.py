"""Train on surrogates of D'Claw (`turn`) or the SO-101 (`push`): `python benchmarks/model_rigs.py TASK [BUILD...]`.

The default builds are those of the reported results. The baselines of `--method` use no real steps, and at least as
many simulated steps and updates as `twin-first`.
The models must be at the paths in stand_ins/dclaw.yaml and stand_ins/so101.yaml.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from unittest.mock import patch

import numpy as np
from stand_in_runs import measure_run
from stand_ins.model_rig import DCLAW_GAIN, BatchedSurrogate, ModelSurrogateRig, sample_build

from griplab.components.config import parse_yaml, to_yaml
from griplab.components.evaluation.episodes import run_evaluation_episodes
from griplab.components.learning import sim_training
from griplab.components.learning.learner import Learner
from griplab.components.nn.compute import configure_torch
from griplab.components.policy.policy import Policy
from griplab.components.rig.model_spec import JointPhysics, ModelPhysics, ModelRigSpec
from griplab.components.rig.spec import load_rig
from griplab.components.tasks.catalog import describe_problem, make_problem
from griplab.components.tasks.task_environment import RigEnvironment
from griplab.flows.presets import get_default_budget, resolve_settings

RIG_FILES = {"turn": "dclaw.yaml", "push": "so101.yaml"}
MIN_STRENGTH = 0.75
REPORTED_BUILD_COUNTS = {"turn": 8, "push": 4}
FIRST_RANDOMIZATION_BUILD = 1000
"""Builds from 100 are for tuning, and those from here on for domain randomization."""
EVALUATION_EPISODES, TWIN_TIMESTEP_S = 100, 0.01


def iterate_builds(task: str, first_number: int = 0) -> Iterator[int]:
    """Yield the build numbers that are strong enough. Every SO-101 is."""
    return (
        number for number in count(first_number) if task == "push" or sample_build(number, 9).strength >= MIN_STRENGTH
    )


def load_surrogate_rig(task: str, build: int) -> ModelRigSpec:
    rig = load_rig(Path(__file__).parent / "stand_ins" / RIG_FILES[task])
    driver = "stand_ins.model_rig:ModelSurrogateRig"
    return rig.model_copy(update={"name": f"{rig.name}-{build}", "driver": driver, "simulated": True})


def approximate_build(rig: ModelRigSpec, number: int) -> ModelRigSpec:
    """Return the twin of D'Claw with the errors of a build. Load-dependent friction becomes a lower gain."""
    build = sample_build(number, len(rig.joints))
    gains = build.gain_factors * (1 - build.load_friction)
    joints = {
        name: JointPhysics(
            zero_deg=build.zeros_deg[index],
            gain_factor=gains[index],
            damping_factor=build.damping_factors[index] / gains[index],
            friction_deg=np.degrees(build.friction_nm[index] / (DCLAW_GAIN * gains[index])),
        )
        for index, name in enumerate(rig.joint_names)
    }
    physics = ModelPhysics(
        joints=joints,
        delay_s=build.delay_s,
        base_shift_mm=tuple(build.mount_shift_mm),
        base_rotation_deg=(0, 0, build.mount_yaw_deg),
        contact_friction_factor=build.contact_friction_factor,
        object_damping_factor=build.object_factor,
    )
    return rig.model_copy(update={"twin": physics})


class FixedTwins:
    """Replaces the posterior: the nominal model or, with `builds`, one twin for each of the next builds."""

    def __init__(self, rig: ModelRigSpec, builds: Iterator[int] | None = None) -> None:
        self.rig, self.builds = rig, builds

    def sample_twins(self, twin_count: int, *_: object) -> list[ModelRigSpec]:
        if self.builds is None:
            return [self.rig] * twin_count
        return [approximate_build(self.rig, number) for number in islice(self.builds, twin_count)]


def train_without_rig(task: str, twins: FixedTwins, seed: int, overrides: dict) -> Policy:
    """Train in `twins` for the simulation rounds of a default run, and for its iterations on real steps."""
    settings = resolve_settings("twin-first", task, overrides)
    real_iterations = get_default_budget("twin-first", task)["steps"] - settings.exploration.warmup_steps
    iterations = settings.practice.rounds * settings.practice.turns + real_iterations
    round_count = 10  # Each samples new twins.
    settings = resolve_settings("twin-first", task, overrides, {"practice.turns": iterations // round_count})
    configure_torch(settings.compute)
    learner = Learner(Policy(make_problem(describe_problem(task, twins.rig)), settings, seed))
    learner.simulated_fraction.fill_(1)
    trainer = sim_training.SimulationTrainer(learner, twins.rig, seed)
    for _ in range(round_count):
        trainer.round_count += 1
        trainer.train(twins, lambda *_: None)
    return learner.policy


def train_in_true_physics(task: str, build: int, overrides: dict) -> Policy:
    """Train in the surrogate itself, with its backlash and load-dependent friction, at the twin's timestep."""
    rig = load_surrogate_rig(task, build).as_twin()

    def make_batch(twins, rng, max_threads=None):
        return BatchedSurrogate(rig, sample_build(build, len(rig.joints)), len(twins), rng, TWIN_TIMESTEP_S)

    with patch.object(sim_training, "_make_batched_twin", make_batch):
        return train_without_rig(task, FixedTwins(rig), build, overrides)


def measure_baselines(task: str, method: str, builds: list[int], overrides: dict) -> Iterator[dict]:
    """Yield one output row per build. Only the method `true` trains a policy for each."""
    if method != "true":
        randomization_builds = iterate_builds(task, FIRST_RANDOMIZATION_BUILD) if method == "randomized" else None
        twins = FixedTwins(load_surrogate_rig(task, 0).as_twin(), randomization_builds)
        policy = train_without_rig(task, twins, 0, overrides)
    for build in builds:
        start_cpu_s = time.process_time()
        if method == "true":
            policy = train_in_true_physics(task, build, overrides)
        environment = RigEnvironment(policy.problem, ModelSurrogateRig(load_surrogate_rig(task, build)))
        episodes = run_evaluation_episodes(environment, policy, EVALUATION_EPISODES, build)
        score, cpu_s = round(100 * episodes.success.mean()), round(time.process_time() - start_cpu_s)
        yield {"task": task, "method": method, "build": build, "score": score, "cpu_s": cpu_s}


def measure_twin_first(task: str, builds: list[int], overrides: dict) -> Iterator[dict]:
    with tempfile.TemporaryDirectory() as directory:
        for build in builds:
            rig_path = Path(directory) / f"rig-{build}.yaml"
            rig_path.write_text(to_yaml(load_surrogate_rig(task, build)))
            yield measure_run(Path(directory), task, str(build), overrides, curve=False, rig=str(rig_path))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=RIG_FILES)
    parser.add_argument("builds", nargs="*", type=int)
    parser.add_argument("--method", choices=("twin-first", "nominal", "randomized", "true"), default="twin-first")
    parser.add_argument("--settings", default="{}", type=lambda text: parse_yaml(text, "--settings"))
    arguments = parser.parse_args()
    task, method, overrides = arguments.task, arguments.method, arguments.settings
    if (task, method) == ("push", "randomized"):
        parser.error("--method randomized is defined for turn only.")
    builds = arguments.builds or list(islice(iterate_builds(task), REPORTED_BUILD_COUNTS[task]))
    is_baseline = method != "twin-first"
    rows = (
        measure_baselines(task, method, builds, overrides)
        if is_baseline
        else measure_twin_first(task, builds, overrides)
    )
    for row in rows:
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
