"""Custom drivers of a rig with `model:`: reading validation, goal limits and `griplab rig check`."""

import shutil
import sys
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import pytest
from support import PROJECT_ROOT

from griplab.components.errors import UserError
from griplab.components.rig.driver import open_rig
from griplab.components.rig.motion_tests import MotionDiagnostics
from griplab.components.rig.protocol import JointReading, Reading, RigFault, SpoiledStep
from griplab.components.rig.readings.joints import JointValidator
from griplab.components.rig.spec import get_builtin_rig_path, load_rig

CLAW = load_rig(get_builtin_rig_path("turn"))
HOME_DEG = np.array([joint.home_deg for joint in CLAW.joints])


@pytest.fixture
def rig_file(tmp_path, monkeypatch):
    """The built-in claw with the example driver. Each test's rig name has a separate queue."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("griplab.components.rig.driver.RETRY_DELAY_S", 0.01)
    shutil.copy(PROJECT_ROOT / "docs/examples/toy_claw.py", tmp_path)
    source = get_builtin_rig_path("turn")
    text = source.read_text().replace("builtin-claw", repr(str(tmp_path)[-90:]))
    text = text.replace("claw.xml", repr(str(source.with_name("claw.xml"))))
    (tmp_path / "rig.yaml").write_text(f"{text}driver: toy_claw:ToyClaw\nsimulated: true\n")
    return tmp_path / "rig.yaml"


@pytest.fixture
def open_driver(rig_file):
    with ExitStack() as stack:
        yield lambda **changes: stack.enter_context(closing(open_rig(load_rig(rig_file).model_copy(update=changes))))


def convert_readings(rig, convert):
    driver = rig._driver
    reset, move = driver.reset, driver.move
    driver.reset, driver.move = lambda *args: convert(reset(*args)), lambda *args: convert(move(*args))


def test_goals_are_limited_by_step_and_range(open_driver):
    rig = open_driver()
    with pytest.raises(UserError, match="Call reset before the first move"):
        rig.move(HOME_DEG)
    rig.reset(0)
    reading = rig.move(np.add(HOME_DEG, [500, -500, 3, 0, 0, 0]))
    assert reading.joints_deg - HOME_DEG == pytest.approx([9.6, -9.6, 2.4, 0, 0, 0])
    readings = [rig.move(np.full(6, 500)) for _ in range(12)]
    assert readings[-1].joints_deg == pytest.approx([joint.range_deg[1] for joint in CLAW.joints], abs=0.01)


def test_hinge_angle_is_not_wrapped(open_driver):
    rig = open_driver()
    rig.reset(0)
    rig._driver.valve_deg = 725
    assert rig.move(HOME_DEG).object_pose.tolist() == [725]


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda reading: Reading(np.zeros((7, 3)), 1), "Reading, not a JointReading"),
        (lambda reading: replace(reading, joints_deg=HOME_DEG[:5]), r"joints_deg of shape \(5,\), not \(6,\)"),
        (lambda reading: replace(reading, object_pose=np.zeros(7)), r"shape \(7,\), not \(1,\): \[angle_deg\]"),
        (lambda reading: replace(reading, joints_deg=np.radians(HOME_DEG)), "probably in radians"),
        (lambda reading: replace(reading, joints_deg=-HOME_DEG), r"-\d+ for the joint 'bend1' after a reset"),
        (lambda reading: replace(reading, duration_s=1000), "probably in milliseconds"),
        (lambda reading: replace(reading, object_pose=[np.nan]), "5 consecutive resets failed.* in object_pose"),
    ],
)
def test_first_reset_rejects_invalid_reading(open_driver, convert, message):
    convert_readings(rig := open_driver(), convert)
    with pytest.raises(RigFault, match=message):
        rig.reset()


def test_nan_invalidates_step_and_joint_far_outside_range_raises_fault(open_driver):
    rig = open_driver()
    rig.reset()
    offsets_deg = iter([np.nan, 56])
    convert_readings(rig, lambda reading: replace(reading, joints_deg=reading.joints_deg + next(offsets_deg)))
    with pytest.raises(SpoiledStep, match="non-finite value in joints_deg"):
        rig.move(HOME_DEG)
    with pytest.raises(RigFault, match=r"for the joint 'bend1', which is \d+ degrees outside its range_deg"):
        rig.move(HOME_DEG)


def test_first_moves_reveal_radians_when_home_is_zero(open_driver):
    joints = tuple(joint.model_copy(update={"home_deg": 0}) for joint in CLAW.joints)
    rig = open_driver(joints=joints)
    convert_readings(rig, lambda reading: replace(reading, joints_deg=np.radians(reading.joints_deg)))
    rig.reset()
    with pytest.raises(RigFault, match=r"over the first 20 moves.* probably in radians"):
        for goals_deg in np.random.default_rng(0).uniform(-10, 10, (20, 6)):
            rig.move(goals_deg)


@pytest.mark.parametrize(
    ("pose", "message"),
    [
        ([150, 20, 20, 0.9, 0, 0, 0.44], None),
        ([150, 20, 20, 0.707, 0.707, 0, 0], None),
        ([0.15, 0.02, 0.02, 1, 0, 0, 0], "probably in meters"),
        ([150, 20, 20, 0, 0, 0.44, 0.9], r"probably \[qx, qy, qz, qw\]"),
        ([150, 20, 20, 0, 0, 30, 0], "of norm 30"),
    ],
)
def test_free_body_pose_is_validated(pose, message):
    spec = load_rig(get_builtin_rig_path("push"))
    validator = JointValidator(spec)
    with pytest.raises(RigFault, match=message) if message else ExitStack():
        reading = validator.validate(JointReading([joint.home_deg for joint in spec.joints], pose, 1))
        validator.check_units(reading, 0, is_reset=True)
        assert np.linalg.norm(reading.object_pose[3:]) == pytest.approx(1)


def test_check_passes_example_driver(rig_file, cli):
    result = cli("rig", "check", rig_file)
    assert result.status == 0 and result.out.count("ok    joint") == 6 and "Median 100.0 ms" in result.out
    assert "applies only to a planar gripper" in cli("rig", "calibrate", rig_file).err


def test_example_driver_keeps_period_in_real_time(open_driver, monkeypatch):
    rig, now_s = open_driver(simulated=False), [0.0]
    monkeypatch.setattr("time.monotonic", lambda: now_s[0])
    monkeypatch.setattr("time.sleep", lambda duration_s: now_s.append(now_s.pop() + duration_s))
    assert all(result.passed for result in MotionDiagnostics(rig).run())
    monkeypatch.setattr("time.sleep", lambda duration_s: None)
    assert "returns after 0 ms" in list(MotionDiagnostics(rig).run())[-1].text


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda joints_deg: joints_deg[[2, 1, 0, 3, 4, 5]], "The joint 'swing2' moved instead"),
        (lambda joints_deg: joints_deg * [-1, 1, 1, 1, 1, 1], "The direction is wrong"),
        (lambda joints_deg: joints_deg * [0, 1, 1, 1, 1, 1], "Check that the joint is free"),
    ],
)
def test_check_diagnoses_joint_that_does_not_track(open_driver, convert, message):
    rig = open_driver()
    convert_readings(rig, lambda reading: replace(reading, joints_deg=convert(reading.joints_deg)))
    result = list(MotionDiagnostics(rig).run())[1]
    assert (result.part, result.passed) == ("joint 'swing1'", False) and message in result.text
