"""Reuse of data and weights across tasks, joint ranges and rules, and the errors for incompatible ones."""

import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import PROJECT_ROOT, TINY_SETTINGS, build_learner, build_problem, collect_random_episodes
from support.rigs import build_rig

from griplab.components.errors import UserError
from griplab.components.learning.learner import Learner
from griplab.components.learning.saving import load_initial_weights, load_policy, read, save_model, save_policy
from griplab.components.policy.policy import Policy
from griplab.components.store.dataset import DatasetStore
from griplab.components.tasks.catalog import describe_problem, make_origin, make_problem
from griplab.components.tasks.compatibility import (
    check_policy_compatible,
    convert_for_dataset,
    convert_snapshot,
    find_rig_difference,
    validate_append,
)
from griplab.flows.presets import resolve_settings
from griplab.flows.steps.inputs import resolve_initial_weights
from griplab.flows.tracking.client import TrackingClient
from griplab.flows.workspace import Workspace

VALVE = build_problem("valve")
EPISODES = collect_random_episodes(VALVE, 3)
STEPS = VALVE.to_transitions(EPISODES)
NARROW = {"fingers.0.joints.0.range_deg": [28, 80], "fingers.1.joints.1.range_deg": [-55, -10]}
WIDE = {"fingers.0.joints.0.range_deg": [10, 160]}
DRIVER_RIG = {"driver": "nowhere:Rig"}
FITTED = {
    **{"fingers.0.base_mm": [37.5, -6], "fingers.0.joints.0.link_mm": 68, "fingers.1.joints.1.marker.across_mm": 9.5},
    **{"object.arm_length_mm": 46, "object.centre_mm": [6, 69], "symmetry": {}, "fingers.0.joints.0.offset_deg": -54},
}


@pytest.fixture(autouse=True)
def examples_on_path(monkeypatch):
    monkeypatch.syspath_prepend(PROJECT_ROOT / "docs" / "examples")


def build_valve_problem(changes):
    return build_problem("valve", rig=build_rig(changes))


def create_dataset(problem, directory):
    dataset = DatasetStore(directory).create("old", problem.layout)
    dataset.append(EPISODES, make_origin(problem, "", "random"))
    return dataset


def to_goals_deg(problem, actions):
    return problem.kinematics.to_goals_deg(torch.as_tensor(actions))


def amplify_actor_weights(policy):
    """Untrained actors output values near zero, where an error in the ranges would be hard to detect."""
    policy.networks.actor_weights *= 3
    return policy


@pytest.fixture(scope="module")
def weights_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("weights")
    policy = amplify_actor_weights(build_learner("valve", TINY_SETTINGS).policy)
    save_policy(directory / "policy.safetensors", policy)
    save_model(directory / "model.safetensors", policy.model)
    return directory


@pytest.fixture(scope="module")
def make_initial_policy(weights_directory, lab):
    """Return a function that builds a run's initial policy from the saved weights."""
    client = TrackingClient(Workspace(lab))

    def make_policy(task, changes, overrides=None, init=str(weights_directory / "policy.safetensors"), model=None):
        settings = resolve_settings("dyna", task, TINY_SETTINGS, overrides)
        problem = describe_problem(task, build_rig(changes), settings.task)
        settings, weights = resolve_initial_weights(client, problem, settings, overrides, init, model)
        policy = Policy(make_problem(weights.problem), settings, seed=0)
        load_initial_weights(policy, weights, "The initial weights")
        return policy

    return make_policy


@pytest.mark.parametrize("changes", [NARROW, WIDE, FITTED])
def test_converted_actions_command_same_joint_angles(changes, tmp_path):
    current = build_valve_problem(changes)
    actions = convert_snapshot(create_dataset(VALVE, tmp_path).read(), current).episodes.actions
    torch.testing.assert_close(to_goals_deg(current, actions), to_goals_deg(VALVE, EPISODES.actions), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("offset_deg", "change_deg"), [(-54, 6), (-100, 0)])
def test_recalibrated_offset_preserves_servo_position(offset_deg, change_deg, tmp_path):
    stored, current = (
        build_valve_problem(DRIVER_RIG),
        build_valve_problem({"fingers.0.joints.0.offset_deg": offset_deg}),
    )
    change = torch.tensor([change_deg, 0, 0, 0])
    actions = convert_snapshot(create_dataset(stored, tmp_path).read(), current).episodes.actions
    expected = to_goals_deg(stored, EPISODES.actions) + change
    torch.testing.assert_close(to_goals_deg(current, actions), expected, atol=1e-3, rtol=0)
    policy = Policy(stored, resolve_settings("td3", "valve", {"td3.hidden": [8]}), seed=0)
    inputs = EPISODES.observations[0], EPISODES.goals[0]
    expected = to_goals_deg(stored, policy.act(*inputs)) + change
    torch.testing.assert_close(
        to_goals_deg(current, policy.adapt_to(current.spec).act(*inputs)), expected, atol=1e-3, rtol=0
    )


def test_dataset_converts_to_another_task(tmp_path):
    snapshot = create_dataset(VALVE, tmp_path).read()
    to_90 = convert_snapshot(snapshot, build_problem("valve_tasks:To90"))
    error = np.abs((EPISODES.observations[EPISODES.observation_rows + 1, -1] - 90 + 180) % 360 - 180)
    np.testing.assert_allclose(to_90.episodes.rewards, 500 * (error <= 3) - error, atol=1e-3)
    assert (to_90.episodes.goals == 90).all() and to_90.digest == snapshot.digest
    assert convert_snapshot(snapshot, build_problem("valve_tasks:Spin")).episodes.goals.shape[1] == 0
    hold = build_problem("valve_tasks:Hold")
    assert np.array_equal(
        convert_snapshot(snapshot, hold).episodes.goals, convert_snapshot(snapshot, hold).episodes.goals
    )


def test_dataset_converts_without_its_original_task(tmp_path):
    dataset = DatasetStore(tmp_path).create("old", VALVE.layout.model_copy(update={"task": "deleted_module:Task"}))
    dataset.append(EPISODES, make_origin(VALVE, "", "random"))
    assert convert_snapshot(dataset.read(), VALVE).episodes.steps == EPISODES.steps


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fingers.1.joints.0.link_mm": 80, "symmetry": {}}, "its fingers.1.joints.0.link_mm is 62, not 80"),
        ({"object.arms": 3, "symmetry": {}}, "its object.arms is 4, not 3"),
        ({"object.centre_mm": [0, 90]}, "its object.centre_mm is [0, 75], not [0, 90]"),
        ({"motion.speed_deg_s": 300}, "its motion.speed_deg_s is 66.6, not 300"),
    ],
)
def test_incompatibility_error_names_key_and_both_values(changes, message, tmp_path):
    with pytest.raises(UserError, match=re.escape(f"Dataset 'old' is incompatible: {message}.")):
        convert_snapshot(create_dataset(VALVE, tmp_path).read(), build_valve_problem(changes))


def test_policy_accepts_fitted_rig_and_rejects_another_task():
    check_policy_compatible("The policy", VALVE.spec, build_valve_problem(FITTED).spec)
    with pytest.raises(UserError, match="its task is 'valve', not 'valve_tasks:To90'"):
        check_policy_compatible("The policy", VALVE.spec, describe_problem("valve_tasks:To90"))


def test_rig_difference_compares_backend_and_twin_physics():
    assert str(find_rig_difference(VALVE.rig, build_rig(DRIVER_RIG))) == "its kind of rig is 'twin', not 'hardware'"
    assert str(find_rig_difference(VALVE.rig, build_rig({"twin.version": 1}))) == "its twin.version is 2, not 1"
    assert find_rig_difference(build_rig(DRIVER_RIG), build_rig(DRIVER_RIG | FITTED | {"twin.version": 1})) is None


def test_append_accepts_narrower_ranges_and_rejects_wider_ranges(tmp_path):
    dataset, narrow = create_dataset(VALVE, tmp_path), build_valve_problem(NARROW)
    validate_append(dataset, narrow.spec)
    stored = convert_for_dataset(EPISODES, narrow.layout, dataset.layout).actions
    torch.testing.assert_close(to_goals_deg(VALVE, stored), to_goals_deg(narrow, EPISODES.actions), atol=1e-3, rtol=0)
    with pytest.raises(
        UserError, match=re.escape("its fingers.0.joints.0.range_deg is [27.98, 145.28], not [10, 160]")
    ):
        validate_append(dataset, build_valve_problem(WIDE).spec)
    with pytest.raises(UserError, match="its kind of rig is 'twin', not 'hardware'"):
        validate_append(dataset, build_valve_problem(DRIVER_RIG).spec)


@given(st.integers(0, 30), st.integers(35, 170))
def test_adapted_policy_commands_same_angles_within_any_range(weights_directory, low_deg, high_deg):
    policy = load_policy(weights_directory / "policy.safetensors")
    current = build_valve_problem({"fingers.0.joints.0.range_deg": [low_deg, high_deg]})
    adapted, kinematics = policy.adapt_to(current.spec), current.kinematics
    expected_deg = to_goals_deg(VALVE, policy.networks.act(STEPS.state, STEPS.goal))
    actual_deg = to_goals_deg(current, adapted.networks.act(STEPS.state, STEPS.goal))
    torch.testing.assert_close(
        actual_deg, expected_deg.clamp(kinematics.low_deg, kinematics.high_deg), atol=0.01, rtol=0
    )
    assert np.abs(adapted.act(EPISODES.observations[0], EPISODES.goals[0])).max() <= 1


@pytest.mark.parametrize(
    ("changes", "overrides"),
    [({"symmetry": {}}, {}), ({}, {"task.tolerance": 10, "task.steps_per_episode": 50}), (WIDE, {})],
)
def test_initial_weights_keep_their_encoding(weights_directory, make_initial_policy, changes, overrides):
    old, new = load_policy(weights_directory / "policy.safetensors"), make_initial_policy("valve", changes, overrides)
    assert new.problem.task.tolerance == overrides.get("task.tolerance", 3)
    save_policy(weights_directory / "again.safetensors", new)
    for policy in (new, load_policy(weights_directory / "again.safetensors")):
        actual_deg = to_goals_deg(policy.problem, policy.networks.act(STEPS.state, STEPS.goal))
        expected_deg = to_goals_deg(VALVE, old.networks.act(STEPS.state, STEPS.goal))
        torch.testing.assert_close(actual_deg, expected_deg, atol=0.01, rtol=0)
        values = [candidate.networks.estimate_value(STEPS.state, STEPS.goal) for candidate in (policy, old)]
        torch.testing.assert_close(*values, atol=1e-3, rtol=0)


def test_world_model_predictions_are_invariant_to_task_and_ranges(weights_directory, make_initial_policy):
    model = read(weights_directory / "model.safetensors", "world model")
    new = make_initial_policy("valve_tasks:Spin", NARROW | {"symmetry": {"mirror": True}}, init=None, model=model)
    actions = new.problem.kinematics.to_actions(to_goals_deg(VALVE, STEPS.action))
    old = load_policy(weights_directory / "policy.safetensors").model.predict(STEPS.state, STEPS.goal, STEPS.action)
    torch.testing.assert_close(
        new.model.predict(STEPS.state, STEPS.goal[:, :0], actions).mixture.means, old.mixture.means, atol=1e-4, rtol=0
    )
    assert new.problem.encoding.object_turns == 1  # The new actor does not inherit the model's encoding.


def test_critic_inputs_stay_within_narrowed_action_range(make_initial_policy, monkeypatch):
    learner = Learner(make_initial_policy("valve", NARROW))
    current, max_actions = learner.problem, []
    learner.add_episodes(collect_random_episodes(current, 1), 0)
    learner.real_buffer.added_count = 20  # Excludes the mirrored transitions, which may exceed any range.
    critics = type(learner.policy.networks.critics)
    call = critics.__call__

    def record_inputs(network, layers, inputs, *args):
        if network.sizes[-1] == 1:
            max_actions.append(float(inputs[..., -4].max().detach()))
        return call(network, layers, inputs, *args)

    monkeypatch.setattr(critics, "__call__", record_inputs)
    learner.train_td3(2, 0, torch.Generator().manual_seed(0))
    assert max(max_actions) == pytest.approx(float(VALVE.kinematics.to_actions(torch.tensor(80.0))[0]), abs=1e-4)
