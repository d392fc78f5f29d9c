"""Without Unix-only modules, the twin and custom drivers work, and hardware commands report an error."""

import shutil
import subprocess
import sys

from support import PROJECT_ROOT

from griplab.components.rig.spec import get_builtin_rig_path

# Libraries are imported first: they select system calls by the platform name, which is still Linux.
SCRIPT = """
import sys
import cv2, cyclopts, filelock, getpass, mujoco, subprocess
sys.modules.update(dict.fromkeys(["fcntl", "termios", "tty", "pty", "resource", "pwd", "grp"]))
from pathlib import Path
from griplab.cli.main import run_command
from griplab.components.rig.driver import open_rig
from griplab.components.rig.spec import load_rig

for name in ("twin", "driver"):
    print(len(open_rig(load_rig(Path(f"{name}.yaml"))).reset(0).markers))
for command in ("markers", "detect no.png", "calibrate .", "check", "init", "release", "assign 1", "emulate valve x"):
    print(run_command(["rig", *command.split()]))
open_rig(load_rig(Path("rig.yaml")))
"""


def test_twin_and_driver_work_without_unix_modules_and_hardware_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setenv("USER", "someone")
    shutil.copy(PROJECT_ROOT / "docs/examples/ratchet.py", tmp_path)
    valve_yaml = get_builtin_rig_path("valve").read_text().replace("paper-valve", repr(str(tmp_path)[-90:]))
    intrinsics = "{fx: 900, fy: 900, cx: 640, cy: 480, distortion: [0, 0, 0, 0, 0]}"
    extra_yaml = {
        "twin": "",
        "driver": "driver: ratchet:Ratchet",
        "rig": f"hardware: {{port: tty, camera: 0, calibration: {intrinsics}}}",
    }
    for name, text in extra_yaml.items():
        (tmp_path / f"{name}.yaml").write_text(valve_yaml + text)
    result = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True)
    printed_digits = [word for word in result.stdout.split() if len(word) == 1 and word.isdecimal()]
    assert printed_digits == list("7702222222"), result.stderr
    assert "Cannot read no.png" in result.stderr and "calibration requires 8" in result.stderr
    assert result.stderr.count("needs Linux. The twin") == 6
