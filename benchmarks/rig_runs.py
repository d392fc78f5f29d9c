"""Run the command line end to end on emulated hardware: `python benchmarks/rig_runs.py SCENARIO [TASK]`.

transfer  Train on the twin, then evaluate the policy on the twin and on the emulator.
train     Train and evaluate on an emulator that has the demo rig's errors relative to its rig file.
wait      Train in real time, and report how long the rig was idle during computation.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from griplab.components.config import to_yaml
from griplab.components.rig.demo import apply_hidden_errors
from griplab.components.rig.spec import get_builtin_rig_path, load_rig

GRIPLAB_COMMAND = [sys.executable, "-m", "griplab.cli"]
REAL_TIME_STEPS = 200


def run_griplab(workspace: Path, *arguments: object) -> dict[str, Any]:
    """Run griplab with `arguments` in `workspace`, and return its JSON result."""
    command = [*GRIPLAB_COMMAND, *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, cwd=workspace, stdout=subprocess.PIPE, check=True).stdout)


@contextmanager
def start_emulator(workspace: Path, task: str, *options: str) -> Iterator[dict[str, str]]:
    """Run `griplab rig emulate`, which writes rig.yaml in `workspace`, and yield its JSON startup output."""
    command = [*GRIPLAB_COMMAND, "rig", "emulate", task, "rig.yaml", "--json", *options]
    with subprocess.Popen(command, cwd=workspace, stdout=subprocess.PIPE) as emulator:
        try:
            assert emulator.stdout
            yield json.loads(emulator.stdout.readline())
        finally:
            emulator.terminate()


def read_rig_metrics(result: dict[str, Any]) -> dict[str, float]:
    """Return the nonzero `rig/` metrics of the run whose JSON output is `result`."""
    import griplab.flows  # noqa: F401 - disables MLflow's telemetry

    # isort: split
    from mlflow import MlflowClient

    metrics = MlflowClient(result["tracking_uri"]).get_run(result["run_id"]).data.metrics
    return {
        name.removeprefix("rig/"): round(value, 3)
        for name, value in sorted(metrics.items())
        if name.startswith("rig/") and value
    }


def measure_transfer(workspace: Path, task: str) -> None:
    run_name = run_griplab(workspace, "train", task)["run"]
    print("Success rate on the twin:", run_griplab(workspace, "evaluate", run_name, "--episodes", 200)["success_rate"])
    with start_emulator(workspace, task, "--fast"):
        result = run_griplab(workspace, "evaluate", run_name, "--episodes", 200, "--rig", "rig.yaml")
    print("Success rate on the emulator:", result["success_rate"], read_rig_metrics(result))


def measure_training(workspace: Path, task: str) -> None:
    (workspace / "truth.yaml").write_text(to_yaml(apply_hidden_errors(load_rig(get_builtin_rig_path(task)))))
    with start_emulator(workspace, task, "--fast", "--truth", "truth.yaml"):
        result = run_griplab(workspace, "train", task, "--rig", "rig.yaml", "--set", "evaluation.test_episodes=50")
    keys = ("success_rate", "expected_success_rate", "real_steps", "robot_time_s")
    print({key: result[key] for key in keys}, read_rig_metrics(result))


def measure_idle_time(workspace: Path, task: str) -> None:
    with start_emulator(workspace, task):
        options = "--steps", REAL_TIME_STEPS, "--set", "evaluation.test_episodes=0"
        result = run_griplab(workspace, "train", task, "--rig", "rig.yaml", *options)
    print(f"{result['robot_time_s']:.0f} s of robot time in {result['real_steps']} steps", read_rig_metrics(result))


def main(scenario: str, task: str = "valve") -> None:
    scenarios = {"transfer": measure_transfer, "train": measure_training, "wait": measure_idle_time}
    start_s = time.monotonic()
    with tempfile.TemporaryDirectory() as workspace:
        scenarios[scenario](Path(workspace), task)
    print(f"{scenario} {task} took {(time.monotonic() - start_s) / 60:.1f} minutes")


if __name__ == "__main__":
    main(*sys.argv[1:])
