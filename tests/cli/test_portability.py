"""Commands that need no hardware work without the modules and calls that macOS or Windows lack."""

import json
import os
import subprocess
import sys

from support import PROJECT_ROOT, TIMEOUT_S, to_set_options
from support.processes import SHORT_RUN_SETTINGS, start_emulated_rig, write_yaml

# One process for all commands, since each would spend seconds on its imports.
SCRIPT = """
import contextlib, importlib, io, json, pkgutil, sys
from griplab.cli.main import run_command
import griplab.flows

def run_json_command(*arguments, status=0):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert run_command([*arguments, "--json"]) == status, arguments
    return json.loads(out.getvalue() or "null")

assert not hasattr(griplab.flows.os, "getuid")
for module in pkgutil.walk_packages(griplab.flows.__path__, "griplab.flows."):
    importlib.import_module(module.name)
run_name = run_json_command("train", "valve", "--steps", "12", *sys.argv[1:])["run"]
short_episodes = ("--set", "task.steps_per_episode=2")
run_json_command("resume", run_name, "--steps", "3")
run_json_command("collect", "valve", "--episodes", "1", "--into", "collected", "--policy", run_name, *short_episodes)
run_json_command("evaluate", run_name, "--episodes", "1", *short_episodes)
run_json_command("play", run_name, "--goal", "90")
run_json_command("promote", run_name, "--episodes", "1", *short_episodes)
run_json_command("replay", "collected", "--on", "twin")
run_json_command("study", "study.yaml")
run_json_command("export", run_name, "run.zip")
run_json_command("import", "run.zip", "--workspace", "second-workspace")
run_json_command("dataset", "verify", "collected")
print(json.dumps([run["status"] for run in run_json_command("runs")["runs"]]))

print("On hardware:", file=sys.stderr)
with contextlib.redirect_stdout(io.StringIO()):
    assert run_command(["--help"]) == 0
run_json_command("collect", "valve", "--episodes", "1", "--into", "real", "--rig", "rig.yaml", status=2)
for command in ("check", "release"):
    assert run_command(["rig", command, "rig.yaml"]) == 2, command
assert run_command(["rig", "emulate", "valve", "emulated.yaml"]) == 2
"""


def test_commands_run_without_unix_apis_and_hardware_requires_linux(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_API")}
    paths = [str(PROJECT_ROOT / "tests" / "laptop"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment |= {"PYTHONPATH": os.pathsep.join(paths), "GRIPLAB_WORKSPACE": str(tmp_path)}
    write_yaml(
        tmp_path / "study.yaml",
        {"name": "one", "tasks": "valve", "steps": 12, "seeds": 1, "settings": SHORT_RUN_SETTINGS},
    )
    with start_emulated_rig(tmp_path / "rig.yaml"):
        command = [sys.executable, "-c", SCRIPT, *to_set_options(SHORT_RUN_SETTINGS)]
        process = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=TIMEOUT_S
        )
    assert process.returncode == 0, process.stderr[-3000:]
    statuses = json.loads(process.stdout)
    assert set(statuses) == {"FINISHED"} and len(statuses) >= 7
    errors = [line for line in process.stderr.partition("On hardware:")[2].splitlines() if line.startswith("Error")]
    assert len(errors) == 4 and all("Linux" in line for line in errors), errors
