"""Help text, error reporting and output sanitization, which all commands share."""

import logging
import sqlite3
import subprocess
import sys

import pytest

from griplab.cli.main import COMMANDS
from griplab.flows.parameters import TrainParameters

HELP_SCRIPT = """
import sys
from griplab.cli.main import COMMANDS, run_command
for arguments in (["--help"], *([name, "--help"] for name in COMMANDS)):
    assert run_command(arguments) == 0
sys.exit(" ".join({"torch", "prefect", "mlflow"} & set(sys.modules)) or 0)
"""


def test_help_uses_flow_parameters_without_heavy_imports():
    command = [sys.executable, "-c", HELP_SCRIPT]
    process = subprocess.run(command, capture_output=True, text=True, env={"COLUMNS": "300"})
    assert process.returncode == 0, process.stderr
    assert process.stdout.count(TrainParameters.__doc__) == 2
    assert all(f"griplab {name} " in process.stdout for name in COMMANDS)
    assert "reinforcement learning" in process.stdout


def test_exit_prints_nothing_after_importing_triton():
    pytest.importorskip("triton")
    program = "import triton; from griplab.cli.main import main; main()"
    process = subprocess.run([sys.executable, "-c", program, "--version"], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")


def test_output_replaces_escape_characters(cli, monkeypatch, capsys):
    def warn_and_fail(*args, **kwargs):
        logging.getLogger("griplab").warning("%s", "in \x1b[2Ja log")
        error = OSError("in \x1b[2Jan error")
        error.add_note("in \x9b2Ja note")
        raise error

    monkeypatch.setattr(logging.getLogger("griplab"), "handlers", [])
    monkeypatch.setattr("griplab.cli.main.validate_run_arguments", warn_and_fail)
    assert cli("runs").err == "in ?[2Ja log\nStopped: in ?[2Jan error\nin ?2Ja note\n"
    for arguments in (["\x1b[2J"], ["runs", "--\x1b[2J"], ["train", "valve", "--seed", "\x1b[2J"]):
        output = cli(*arguments)
        assert output.status == 2 and "\x1b" not in output.out + output.err


def test_wrapped_disk_full_error_is_reported_in_one_line(cli, monkeypatch):
    def raise_wrapped_disk_full(*args, **kwargs):
        try:
            sqlite3.connect(":memory:").executescript("PRAGMA max_page_count = 1; CREATE TABLE runs (name)")
        except sqlite3.Error as error:
            raise RuntimeError("The session was rolled back.") from error

    monkeypatch.setattr("griplab.cli.main.validate_run_arguments", raise_wrapped_disk_full)
    output = cli("runs")
    assert (output.status, output.err) == (1, "Stopped: the disk is full. Free some space.\n")
