"""Custom drivers (`driver: module:Class`): loading, reading validation, error handling and locking."""

import json
import shutil
import subprocess
import sys
import threading
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import GRIPLAB_COMMAND, PROJECT_ROOT, wait_until

from griplab.components.errors import UserError
from griplab.components.rig.driver import open_rig
from griplab.components.rig.protocol import RigFault, SpoiledStep
from griplab.components.rig.queue import queue_as
from griplab.components.rig.readings.markers import MarkerValidator
from griplab.components.rig.spec import get_builtin_rig_path, load_rig
from griplab.components.rig.twin import Twin
from griplab.components.rig.writer import write_rig_file
from griplab.components.tasks.catalog import describe_problem
from griplab.components.tasks.problem import ProblemSpec
from griplab.flows.workspace import Workspace

EXAMPLE_DRIVER_PATH = PROJECT_ROOT / "docs/examples/ratchet.py"
GOALS_DEG = np.array([50.0, 10, 130, -10])
FAILING_DRIVER_SOURCE = """
from pathlib import Path
from ratchet import Ratchet

class Driver(Ratchet):
    moves = 0

    def move(self, goals_deg, meanwhile):
        self.moves += 1
        if self.moves == 4:
            raise ConnectionError("the node disconnected")
        return super().move(goals_deg, meanwhile)

    def close(self):
        Path(__file__).with_name("closed").touch()
"""
NOISY_DRIVER_SOURCE = """
import atexit, ctypes, os, subprocess, sys
from ratchet import Ratchet

def write_output(phase):
    os.write(1, f"descriptor {phase}\\n".encode())
    ctypes.CDLL(None).puts(f"stdio {phase}".encode())
    subprocess.run(["echo", "child", phase])
    print("print", phase)
    print("original", phase, file=sys.__stdout__)

write_output("import")
atexit.register(write_output, "exit")
"""


@pytest.fixture
def make_rig_file(tmp_path, monkeypatch):
    """Return a function that writes a rig file beside the example driver. Each test's rig name has a separate queue."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("griplab.components.rig.driver.RETRY_DELAY_S", 0.01)
    shutil.copy(EXAMPLE_DRIVER_PATH, tmp_path)

    def write_file(driver="ratchet:Ratchet", name=str(tmp_path)[-90:]):
        text = get_builtin_rig_path("valve").read_text().replace("paper-valve", repr(name))
        (tmp_path / "rig.yaml").write_text(f"{text}driver: {driver}\n")
        return tmp_path / "rig.yaml"

    return write_file


@pytest.fixture
def rig(make_rig_file):
    with closing(open_rig(load_rig(make_rig_file()))) as opened_rig:
        opened_rig.reset()
        yield opened_rig


def raise_invalid_step(*_):
    raise SpoiledStep("The belt slipped.", duration_s=1.5)


def test_example_driver_markers_match_twin(rig):
    simulator = Twin(rig.spec).simulator
    simulator.set_state(GOALS_DEG)
    np.testing.assert_allclose(rig.move(GOALS_DEG).markers[:-1], simulator.get_markers()[:-1], atol=1e-6)


def test_driver_error_closes_driver_and_keeps_collected_steps(make_rig_file, cli, lab, tmp_path):
    (tmp_path / "failing.py").write_text(FAILING_DRIVER_SOURCE)
    command = "collect", "valve", "--episodes", 2, "--into", "failing"
    result = cli(*command, "--rig", make_rig_file("failing:Driver"), workspace=lab)
    assert result.status == 1 and "Traceback" not in result.err
    assert "failed in move: ConnectionError: the node disconnected (failing.py, line 11)" in result.err
    assert (tmp_path / "closed").exists()
    snapshot = Workspace(lab).store.open("failing").read()
    assert snapshot.episodes.steps == 3 and not snapshot.origins[0].simulated
    assert str(tmp_path) not in str({**snapshot.origins[0].rig, "name": ""})


def test_rig_file_in_another_directory_records_driver_directory(make_rig_file, tmp_path, cli):
    write_rig_file(load_rig(make_rig_file()), tmp_path / "fitted/rig.yaml", "Moved.")
    assert load_rig(tmp_path / "fitted/rig.yaml").driver_folder == tmp_path
    assert "specifies a custom `driver:`" in cli("rig", "release", make_rig_file()).err


def test_check_moves_each_joint_of_driver(make_rig_file, cli):
    result = cli("rig", "check", make_rig_file())
    assert result.status == 0 and result.out.count("Turned +10.0") + result.out.count("Turned -10.0") == 4


def test_stored_rig_does_not_import_driver(make_rig_file, tmp_path):
    (tmp_path / "untrusted.py").write_text("raise SystemExit('imported')")
    sys.path.append(str(tmp_path))
    stored = describe_problem("valve", load_rig(make_rig_file())).model_dump(mode="json")
    stored["rig"] |= {"driver": "untrusted:Rig", "driver_folder": str(tmp_path)}
    with pytest.raises(UserError, match="does not import its driver 'untrusted:Rig'"):
        open_rig(ProblemSpec.model_validate(stored).rig)


@pytest.mark.parametrize(
    ("driver", "code", "message"),
    [
        ("absent:Rig", None, "No module named 'absent'. Put its file in the workspace or in"),
        ("ratchet:Rachet", None, "Did you mean 'Ratchet'"),
        ("typo:Rig", "\nimport rospy", r"No module named 'rospy' \(typo.py, line 2\).$"),
        ("exits:Rig", "import sys; sys.exit()", r"Cannot import .*SystemExit.*\(exits.py, line 1\)"),
        ("quits:Rig", "class Rig:\n def __init__(self, spec): raise SystemExit", r"could not open .*SystemExit"),
        ("bare:Rig", "class Rig:\n def __init__(self, spec): pass", "must have the methods reset, move, health, close"),
        ("test:Rig", "class Rig:\n def __init__(self, spec): 1 / 0", r"could not open .* \(test.py, line 2\)"),
    ],
)
def test_open_rejects_invalid_driver_and_releases_lock(make_rig_file, tmp_path, driver, code, message):
    if code:
        (tmp_path / f"{driver.partition(':')[0]}.py").write_text(code)
    for _ in range(2):  # The first failure must have released the lock.
        with pytest.raises(UserError, match=message):
            open_rig(load_rig(make_rig_file(driver)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"markers": np.zeros((6, 3))}, r"shape \(6, 3\), not \(7, 3\)"),
        ({"duration_s": -1}, "duration_s of -1"),
        ({"sensors": {}}, "but its first reading had"),
        ({"frame_jpeg": np.zeros((4, 4))}, "not JPEG-encoded bytes"),
    ],
)
def test_malformed_reading_raises_fault_and_closes_rig(rig, changes, message):
    rig._driver.move = lambda *_: replace(rig._driver.measure(1), **changes)
    with pytest.raises(RigFault, match=message):
        rig.move(GOALS_DEG)
    with pytest.raises(RigFault, match="was closed"):
        rig.reset()


def test_reading_is_copied_and_nan_marker_invalidates_step(rig):
    reused = replace(rig._driver.measure(0.7), frame_jpeg=b"\xff\xd8")
    reused.markers[-1, 2], rig._driver.move = 370, lambda *_: reused
    first = rig.move(GOALS_DEG)
    reused.markers[-1] = np.nan
    with pytest.raises(SpoiledStep, match=r"marker 6 \(valve\)") as error:
        rig.move(GOALS_DEG)
    assert (first.markers[-1].tolist(), first.picture.jpeg, error.value.duration_s) == ([0, 75, 10], b"\xff\xd8", 0.7)


def test_move_clips_goals_and_rejects_nan(rig):
    assert rig.move(np.array([-500, 500, 90, 0])).sensors["servo_deg"].tolist() == [27.98, 62.02, 90, 0]
    with pytest.raises(UserError, match="finite"):
        rig.move(np.array([np.nan, 0, 90, 0]))


@pytest.mark.parametrize("call_count", [0, 2])
def test_move_callback_runs_once_and_its_error_propagates(rig, call_count):
    callback_calls = []
    rig._driver.move = lambda _, meanwhile: [*(meanwhile() for _ in range(call_count)), rig._driver.measure(1)][-1]
    rig.move(GOALS_DEG, lambda: callback_calls.append(1))
    assert callback_calls == [1]
    with pytest.raises(ZeroDivisionError):
        rig.move(GOALS_DEG, lambda: 1 / 0)


def test_invalid_resets_are_retried_and_counted_up_to_limit(rig):
    resets = iter([raise_invalid_step, raise_invalid_step, rig._driver.reset])
    rig._driver.reset = lambda seed: next(resets, raise_invalid_step)(seed)
    assert rig.reset().duration_s == pytest.approx(2 * 1.51 + 2)
    assert rig.health() == {"valve_turns": 0, "spoiled_steps": 0, "reset_retries": 2}
    with pytest.raises(RigFault, match=r"5 consecutive resets failed\. The belt slipped"):
        rig.reset()


def test_consecutive_invalid_steps_raise_fault(rig):
    rig._driver.move = raise_invalid_step
    for _ in range(10):
        with pytest.raises(SpoiledStep):
            rig.move(GOALS_DEG)
    with pytest.raises(RigFault, match=r"11 consecutive steps were invalid\. The belt slipped"):
        rig.move(GOALS_DEG)


def test_runs_queue_for_same_driver_and_name(rig, make_rig_file, tmp_path):
    acquisitions = []

    def acquire_and_release():
        with queue_as("run second"), closing(open_rig(rig.spec)):
            acquisitions.append(True)

    with pytest.raises(UserError, match="in use by another run"):
        open_rig(rig.spec)
    open_rig(load_rig(make_rig_file(name=f"other {tmp_path}"[-90:] + "2"))).close()
    (waiter := threading.Thread(target=acquire_and_release, daemon=True)).start()
    waiter.join(0.5)
    assert not acquisitions
    rig.close()
    wait_until(lambda: acquisitions)


@pytest.mark.parametrize("method", ["reset", "move", "health"])
def test_sys_exit_in_driver_raises_fault(rig, method):
    setattr(rig._driver, method, lambda *_: sys.exit())
    with pytest.raises(RigFault, match=f"failed in {method}: SystemExit"):
        getattr(rig, method)(*[GOALS_DEG] * (method == "move"))
    assert rig.release_error is None


def test_sys_exit_in_close_sets_release_error(rig):
    rig._driver.close = lambda: sys.exit(0)
    rig.close()
    assert rig.release_error.startswith(
        "Torque may still be on: the driver 'ratchet:Ratchet' failed in close: SystemExit"
    )


def scale_markers(rows, columns, factor):
    def scale(reading):
        reading.markers[rows, columns] *= factor
        return reading

    return scale


@pytest.mark.parametrize(
    ("convert", "unit"),
    [
        (scale_markers(np.s_[:], np.s_[:2], 0.001), "meters"),
        (scale_markers(np.s_[:], np.s_[:2], 0.1), "centimeters"),
        (scale_markers(np.s_[:], np.s_[:2], 1 / 25.4), "inches"),
        (scale_markers(np.s_[2:], np.s_[:2], 0.001), "meters"),
        (scale_markers(-1, np.s_[:2], 0.001), "meters"),
        (scale_markers(np.s_[:], 2, np.pi / 180), "radians"),
        (lambda reading: replace(reading, sensors={"servo_deg": np.radians(reading.sensors["servo_deg"])}), "radians"),
        (lambda reading: replace(reading, duration_s=2000), "milliseconds"),
        (lambda reading: replace(reading, duration_s=2e9), "nanoseconds"),
    ],
)
def test_first_reset_reports_wrong_unit(make_rig_file, convert, unit):
    with closing(open_rig(load_rig(make_rig_file()))) as rig:
        rig._driver.reset = lambda seed: convert(rig._driver.measure(2))
        with pytest.raises(RigFault, match=f"probably in {unit}:"):
            rig.reset()


def test_move_rejects_duration_in_milliseconds(rig):
    rig._driver.move = lambda *_: rig._driver.measure(duration_s=350)
    with pytest.raises(RigFault, match=r"duration_s of 350 for a move .* probably in milliseconds"):
        rig.move(GOALS_DEG)


@pytest.mark.parametrize("kind", ["valve", "cube"])
def test_unit_check_accepts_approximate_rig_file_and_fast_simulator(kind):
    spec = load_rig(get_builtin_rig_path(kind))
    reading = Twin(spec).reset(0)

    @given(arrays(int, (7, 3), elements=st.integers(-25, 25)), st.booleans())
    def check_reading(errors, has_link_angles):
        markers = reading.markers + errors
        markers[:-1, 2] *= has_link_angles
        MarkerValidator(spec).check_units(replace(reading, markers=markers), elapsed_s=0, is_reset=True)

    check_reading()


def test_json_output_excludes_driver_output(make_rig_file, lab, tmp_path):
    (tmp_path / "noisy.py").write_text(NOISY_DRIVER_SOURCE)
    options = "--episodes", "1", "--into", "noisy", "--rig", make_rig_file("noisy:Ratchet"), "--json"
    result = subprocess.run([*GRIPLAB_COMMAND, "collect", "valve", *options], cwd=lab, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["dataset"] == "noisy"
    sources = "descriptor", "stdio", "child", "print", "original"
    assert all(f"{source} {phase}" in result.stderr for source in sources for phase in ("import", "exit"))
