"""Fixtures for tests on emulated hardware."""

from contextlib import ExitStack

import numpy as np
import pytest
from support import PROJECT_ROOT

from griplab.components.angles import wrap_deg
from griplab.components.rig.driver import open_rig
from griplab.components.rig.emulator.server import Emulator
from griplab.components.rig.gripper_spec import GripperSpec
from griplab.components.rig.spec import get_builtin_rig_path, load_rig
from griplab.components.rig.writer import format_rig_file

EXTERNAL_DATA_DIRECTORY = PROJECT_ROOT.parent / "shared" / "data"


class EmulatorFixture:
    """An emulated rig with test helpers. By default it runs faster than real time and renders small frames."""

    def __init__(self, stack, directory, rig="valve", fast=True, frame_width=640, truth=None):
        rig = load_rig(get_builtin_rig_path(rig)) if isinstance(rig, str) else rig
        self.emulator = stack.enter_context(Emulator(rig, truth=truth, fast=fast, frame_width=frame_width))
        self.inject_faults, self.spec = self.emulator.inject_faults, self.emulator.spec
        self._stack, self._directory = stack, directory
        self._rng = np.random.default_rng(0)

    def update_spec(self, **values):
        """Change the rig spec but not the emulated hardware. Keys are paths: `hardware__safety__patience_s`."""
        spec_values = self.spec.model_dump(mode="json")
        for key, value in values.items():
            *parents, field_name = (int(part) if part.isdecimal() else part for part in key.split("__"))
            section = spec_values
            for parent in parents:
                section = section[parent]
            section[field_name] = value
        self.spec = type(self.spec).model_validate(spec_values)
        return self

    def shorten_timeouts(self):
        """Shorten the retry timeouts, for tests of persistent faults."""
        return self.update_spec(hardware__safety__patience_s=0.3, hardware__safety__give_up_s=0)

    def open(self):
        rig = open_rig(self.spec)
        self._stack.callback(rig.close)
        return rig

    def open_and_reset(self):
        rig = self.open()
        rig.reset()
        return rig

    def write_rig_file(self):
        path = self._directory / "rig.yaml"
        path.write_text(format_rig_file(self.spec, "For a test."))
        return path

    def sample_goals(self):
        return self._rng.uniform(*np.transpose([joint.range_deg for joint in self.spec.joints]))

    @property
    def torque_enabled_ids(self):
        return self.emulator.get_ground_truth()["torque_on"]

    @property
    def servos(self):
        return self.emulator.gripper.servos

    def assert_matches_ground_truth(self, reading):
        """Assert that `reading` matches the emulator's ground truth."""
        truth = self.emulator.get_ground_truth()
        errors = reading.markers - truth["markers"]
        assert np.abs(errors[:, :2]).max() < 0.6
        assert np.abs(wrap_deg(errors[:, 2])).max() < 0.6
        np.testing.assert_allclose(reading.sensors["servo_deg"], truth["servo_deg"], atol=0.3)


@pytest.fixture(autouse=True)
def backup_directory(tmp_path_factory, monkeypatch):
    state_directory = tmp_path_factory.mktemp("state")
    monkeypatch.setenv("XDG_STATE_HOME", str(state_directory))
    return state_directory / "griplab" / "eeprom"


@pytest.fixture
def make_emulated_rig(tmp_path):
    with ExitStack() as stack:
        yield lambda *args, **options: EmulatorFixture(stack, tmp_path, *args, **options)


@pytest.fixture
def emulated_rig(make_emulated_rig):
    return make_emulated_rig()


@pytest.fixture
def external_data():
    if not EXTERNAL_DATA_DIRECTORY.is_dir():
        pytest.skip(
            f"The external photos, calibrations and packet captures are missing from {EXTERNAL_DATA_DIRECTORY}."
        )
    return EXTERNAL_DATA_DIRECTORY


@pytest.fixture
def other_gripper():
    """XL330 servos, other ids, signs, markers and lengths, and a valve with three arms."""

    def build_finger(side, servo_ids, marker_ids):
        base = {"servo": "XL330-M288", "id": servo_ids[0], "sign": -1, "offset_deg": 270, "link_mm": 70}
        base |= {"range_deg": [35, 145], "home_deg": 90 - 50 * side, "marker": {"id": marker_ids[1], "along_mm": 55}}
        tip = {"servo": "XL330-M077", "id": servo_ids[1], "sign": 1, "offset_deg": -180, "link_mm": 50}
        marker = {"id": marker_ids[2], "along_mm": 35, "across_mm": -12 * side}
        tip |= {"range_deg": [-60, 60], "home_deg": 50 * side, "marker": marker}
        return {"base_mm": [38 * side, 0], "base_marker": marker_ids[0], "joints": [base, tip]}

    valve = {"kind": "valve", "marker": 20, "centre_mm": [0, 85], "arms": 3, "arm_length_mm": 42, "arm_width_mm": 14}
    return GripperSpec.model_validate(
        {
            "name": "three-armed",
            "fingers": [build_finger(1, (21, 12), (14, 9, 11)), build_finger(-1, (7, 30), (8, 13, 10))],
            "object": valve,
            "motion": {"speed_deg_s": 80, "torque_fraction": 0.15},
            "symmetry": {"object_turns": 3},
        }
    )
