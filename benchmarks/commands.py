"""Time every command that needs no rig, at its default size and at ten times that: `python benchmarks/commands.py`.

Each command runs in a new process, in an initialized workspace. Memory is the peak total RSS of its process tree.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

COMMAND_MODULES = {
    "train": "flows.train",
    "resume": "flows.train",
    "collect": "flows.collect",
    "fit-model": "flows.world_model",
    "imagine": "flows.world_model",
    "train-policy": "flows.offline",
    "train-offline": "flows.offline",
    "evaluate": "flows.evaluate",
    "promote": "flows.promote",
    "replay": "flows.steps.replay_page",
    "study": "flows.study.run",
    "report": "flows.study.report",
    "runs": "flows.runs",
    "play": "flows.play",
    "export": "flows.exchange",
    "import": "flows.exchange",
    "remove": "flows.remove",
    "rig": "flows.fit_rig",
    "dataset": "flows.workspace",
}
TIMING_SCRIPT = """
import atexit, importlib, sys, time
from griplab.cli.main import main
importlib.import_module("griplab." + sys.argv.pop(1))
atexit.register(lambda start_s=time.monotonic(): print(time.monotonic() - start_s))
main()
"""
MAX_FIT_STEPS = 400
"""The upper limit of `rig fit --steps`."""


def measure_command(*arguments: object, workspace: Path, exclude_imports: bool = False) -> dict:
    """Run griplab with `arguments`, and return its JSON result with the added keys `wall_s` and `peak_gb`."""
    program = ["-c", TIMING_SCRIPT, COMMAND_MODULES[str(arguments[0])]] if exclude_imports else ["-m", "griplab.cli"]
    command = [sys.executable, *program, *map(str, arguments), "--json", "--workspace", str(workspace)]
    with tempfile.TemporaryFile() as output:
        start_s, peak_bytes = time.monotonic(), 0
        process = psutil.Popen(command, stdout=output)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                process_tree = [process, *process.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in process_tree))
            time.sleep(0.02 if time.monotonic() - start_s < 2 else 0.2)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        output.seek(0)
        result, *script_output = map(json.loads, output)
        wall_s = script_output[0] if exclude_imports else time.monotonic() - start_s
        return result | {"wall_s": wall_s, "peak_gb": peak_bytes / 1e9}


def run_benchmarks(workspace: Path, scale: int, selected_commands: list[str], exclude_imports: bool) -> None:
    """Measure `selected_commands`, and the commands that create their inputs, at `scale` times the default size."""

    def run_if_selected(*arguments: object, required_by: str = "", workspace: Path = workspace) -> dict:
        if {arguments[0], *required_by.split()}.isdisjoint(selected_commands):
            return {}
        result = measure_command(*arguments, workspace=workspace, exclude_imports=exclude_imports)
        label = " ".join(getattr(argument, "name", str(argument)) for argument in arguments)
        success_rate = result.get("success_rate")
        score = "" if success_rate is None else f"success rate {success_rate:.2f}"
        print(f"{label[:72]:<72} {result['wall_s']:6.1f} s  {result['peak_gb']:.2f} GB  {score}", flush=True)
        return result

    dataset = f"random-{scale}"
    minari_directory = workspace / f"{dataset}-v0"
    dataset_commands = "dataset replay fit-model imagine train-policy train-offline"
    run_if_selected("collect", "valve", "--episodes", 50 * scale, "--into", dataset, required_by=dataset_commands)
    for subcommand in ("list",), ("info", dataset), ("verify", dataset), ("export", dataset, minari_directory):
        run_if_selected("dataset", *subcommand)
    run_if_selected("dataset", "import", minari_directory, "--into", f"imported-{scale}")
    run_if_selected("replay", dataset)

    model_run = run_if_selected("fit-model", dataset, required_by="imagine train-policy").get("run")
    run_if_selected("imagine", dataset, "--model", model_run, "--into", f"imagined-{scale}", "--rollouts", 2000 * scale)
    run_if_selected("train-policy", dataset, "--model", model_run)
    run_if_selected("train-offline", dataset)
    fit_steps = min(80 * scale, MAX_FIT_STEPS)
    run_if_selected("rig", "fit", "demo", "--steps", fit_steps, "--out", workspace / f"fitted-{scale}.yaml")

    policy_commands = "evaluate play export import resume promote"
    policy_run = run_if_selected("train", "cube", "--steps", 300 * scale, required_by=policy_commands).get("run")
    run_if_selected("evaluate", policy_run, "--episodes", 100 * scale)
    run_if_selected("play", policy_run, "--goal", *[50, 90, -50, 90] * scale)
    run_if_selected("export", policy_run, workspace / f"{scale}.onnx")
    archive_path, import_workspace = workspace / f"{scale}.zip", workspace / f"import-workspace-{scale}"
    run_if_selected("export", policy_run, archive_path, required_by="import")
    import_workspace.mkdir()
    run_if_selected("import", archive_path, workspace=import_workspace)
    run_if_selected("resume", policy_run, "--steps", 20)
    run_if_selected("promote", policy_run, "--episodes", 100 * scale)

    study_path = workspace / f"{2 * scale}-cells.yaml"
    study_path.write_text(json.dumps({"tasks": "cube", "presets": "td3", "steps": 200, "seeds": 2 * scale}))
    study_run = run_if_selected("study", study_path, required_by="report remove").get("run")
    run_if_selected("report", study_run)
    run_if_selected("runs")
    run_if_selected("remove", study_run, "--with-dependants", "--yes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=COMMAND_MODULES, default=list(COMMAND_MODULES))
    parser.add_argument("--times", nargs="+", type=int, default=[1, 10], help="Multiples of the default size.")
    parser.add_argument("--python", action="store_true", help="Exclude imports, as in a first call from Python.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        workspace = Path(directory)
        measure_command("collect", "cube", "--episodes", 1, "--into", "first", workspace=workspace)
        for scale in arguments.times:
            run_benchmarks(workspace, scale, arguments.only, arguments.python)


if __name__ == "__main__":
    main()
