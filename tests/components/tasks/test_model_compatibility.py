"""Reuse of data and weights between versions of a rig with `model:`."""

import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from support import TINY_SETTINGS, build_learner, build_problem, collect_random_episodes

from griplab.components.errors import UserError
from griplab.components.learning.transitions import load_stored_transitions
from griplab.components.rig.spec import validate_rig
from griplab.components.store.dataset import DatasetStore
from griplab.components.store.summary import summarize_snapshot
from griplab.components.tasks.catalog import make_origin
from griplab.components.tasks.compatibility import (
    check_model_compatible,
    convert_snapshot,
    find_geometry_difference,
    find_rig_difference,
    validate_append,
)

TURN = build_problem("turn")
VALUES = TURN.rig.model_dump()
JOINTS, FIRST_JOINT = VALUES["joints"], TURN.rig.joint_names[0]


def edit_rig(**changes):
    return validate_rig(VALUES | changes, "The test's rig")


def edit_model(shift_mm=0.0, is_axis_reversed=False):
    root = ElementTree.fromstring(TURN.rig.mjcf)
    joint = root.find(f".//body/joint[@name='{FIRST_JOINT}']")
    joint.set("pos", f"0 0 {shift_mm / 1000}")
    if is_axis_reversed:
        joint.set("axis", " ".join(str(-float(value)) for value in joint.get("axis").split()))
    return {"mjcf": ElementTree.tostring(root, "unicode")}


def store_random_episodes(problem, directory):
    dataset = DatasetStore(directory).create("old", problem.layout)
    dataset.append(collect_random_episodes(problem, 2), make_origin(problem, "", "random"))
    return dataset


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"model": "renamed.xml", "motion": {"speed_deg_s": 30}}, None),
        ({"twin": VALUES["twin"] | {"joints": {FIRST_JOINT: {}}}}, None),
        (edit_model(shift_mm=3), None),
        (edit_model(shift_mm=20), f"its model's joint '{FIRST_JOINT}' position_mm is"),
        (edit_model(is_axis_reversed=True), f"its model's joint '{FIRST_JOINT}' axis is"),
        ({"joints": JOINTS[::-1]}, f"its list of joints is ['{FIRST_JOINT}', "),
        ({"control_period_s": 0.05}, "its control_period_s is 0.1, not 0.05"),
        ({"motion": {"torque_fraction": 0.5}}, "its motion.torque_fraction is None, not 0.5"),
        ({"twin": {"joints": {FIRST_JOINT: {"gain_factor": 2}}}}, f"twin.joints['{FIRST_JOINT}'].gain_factor is 1"),
    ],
)
def test_rig_difference_names_the_key(changes, expected_message):
    difference = find_rig_difference(TURN.rig, edit_rig(**changes))
    assert expected_message in str(difference) if expected_message else difference is None


def test_same_rig_tolerates_a_larger_correction():
    stored, corrected = edit_rig(driver="lab:Claw"), edit_rig(driver="lab:Claw", **edit_model(shift_mm=20))
    assert find_geometry_difference(stored, corrected) is None
    assert find_geometry_difference(stored, corrected.model_copy(update={"name": "other"}))


def test_gripper_and_model_rig_are_incompatible():
    with pytest.raises(UserError, match=re.escape("its kind of rig file is 'fingers:', not 'model:'")):
        check_model_compatible("The policy", build_problem("valve").spec, TURN.spec)


@pytest.mark.parametrize("speed_factor", [0.5, 1, 2])
@pytest.mark.parametrize("is_range_narrower", [False, True])
def test_converted_actions_command_the_stored_goals(tmp_path, speed_factor, is_range_narrower):
    narrow_joints = [joint | {"range_deg": (joint["home_deg"] - 5, joint["home_deg"] + 5)} for joint in JOINTS]
    motion = {"speed_deg_s": speed_factor * TURN.rig.motion.speed_deg_s}
    recording_rig = edit_rig(joints=narrow_joints if is_range_narrower else JOINTS, motion=motion)
    snapshot = store_random_episodes(build_problem("turn", rig=recording_rig), tmp_path).read()
    steps = TURN.to_transitions(convert_snapshot(snapshot, TURN).episodes)
    _, stored_goals_deg, _ = TURN.kinematics.split_observation(load_stored_transitions(snapshot).next_observation)
    np.testing.assert_allclose(TURN.to_goals_deg(steps.action, steps.state), stored_goals_deg, atol=1e-3)


def test_dataset_accepts_a_lower_speed_only(tmp_path):
    dataset, speed_deg_s = store_random_episodes(TURN, tmp_path), TURN.rig.motion.speed_deg_s
    slower, faster = (build_problem("turn", rig=edit_rig(motion={"speed_deg_s": speed_deg_s * f})) for f in (0.5, 2))
    assert validate_append(dataset, slower.spec) == slower.spec
    with pytest.raises(UserError, match=f"its motion.speed_deg_s is {speed_deg_s:g}, not {2 * speed_deg_s:g}"):
        validate_append(dataset, faster.spec)


def test_policy_keeps_its_steps_at_another_speed():
    policy = build_learner("turn", TINY_SETTINGS, {"look_ahead.candidates": 0}).policy
    faster = build_problem("turn", rig=edit_rig(motion={"speed_deg_s": 2 * TURN.rig.motion.speed_deg_s}))
    inputs = (TURN.rest_observation.numpy(), [170])
    action = policy.act(*inputs)
    assert np.abs(action).max() > 1e-3
    np.testing.assert_allclose(policy.adapt_to(faster.spec).act(*inputs), action / 2, atol=1e-6)


@pytest.mark.parametrize(("task", "pitch_deg"), [("turn", None), ("push", 0), ("push", 90)])
def test_summary_reads_the_pose_of_a_resting_object(tmp_path, task, pitch_deg):
    snapshot = store_random_episodes(build_problem(task), tmp_path).read()
    observations, expected_highs = snapshot.episodes.observations.copy(), {"object angle, deg": 180}
    if pitch_deg is None:
        observations[:, -1] = 45
    else:
        angles_deg = np.random.default_rng(0).normal([45, pitch_deg, 0], 0.05, (len(observations), 3))
        observations[:, -4:] = Rotation.from_euler("ZYX", angles_deg, degrees=True).as_quat(scalar_first=True)
        observations[:, -7:-4] = [200, 30, 20]
        expected_highs |= {"object x, mm": 200, "object y, mm": 30}
    summary = summarize_snapshot(replace(snapshot, episodes=replace(snapshot.episodes, observations=observations)))
    histograms = {entry.name: entry for entry in summary.coverage if entry.name.startswith("object")}
    assert {name: entry.high for name, entry in histograms.items()} == expected_highs
    assert histograms["object angle, deg"].counts[7] == len(observations)  # From 30 to 60 degrees.
    assert summary.object_moved_share == 0


def test_wholly_incompatible_dataset_gets_no_advice_to_exclude_episodes(tmp_path):
    dataset = store_random_episodes(TURN, tmp_path)
    dataset.append(dataset.read().episodes, make_origin(TURN, "another run", "random"))
    with pytest.raises(UserError, match=r"not 'fingers:'\.$"):
        convert_snapshot(dataset.read(), build_problem("valve"))
