"""The dynamics ensemble: training, rollouts and accuracy metrics."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support import TINY_SETTINGS, build_learner, build_problem, collect_random_episodes

from griplab.components.learning.learner import Learner
from griplab.components.nn.network import EnsembleMLP
from griplab.components.policy.policy import Policy
from griplab.components.rig.gripper_spec import Symmetry, TwinPhysics
from griplab.components.rig.spec import get_builtin_rig_path, load_rig
from griplab.components.settings import ModelSettings
from griplab.components.world_model.accuracy import measure_accuracy
from griplab.components.world_model.ensemble import WorldModel
from griplab.components.world_model.rollouts import generate_rollouts
from griplab.flows.presets import resolve_settings

SMALL_SETTINGS = TINY_SETTINGS | {"model.hidden": [32, 32], "model.batch_size": 64, "model.learning_rate": 0.005}
SMALL_SETTINGS |= {"model.mean_error_weight": 2, "model.weight_decay": 0.2}


def train_model(task, episodes, updates):
    learner = build_learner(task, SMALL_SETTINGS)
    learner.add_episodes(collect_random_episodes(learner.problem, episodes), 0)
    learner.fit_normalizers()
    learner.train_world_model(updates, torch.Generator().manual_seed(0))
    return learner


def run_rollouts(learner, action, **settings):
    """Return 1000 rollouts with the constant `action`, and `settings` as overrides of the rollout settings."""
    start_transitions = learner.real_buffer.sample(1000, torch.Generator().manual_seed(1)).steps
    rollout_settings = learner.settings.imagination.model_copy(update={"noise": 0} | settings)

    def act(state, goal):
        return torch.full((len(state), learner.problem.layout.action_size), action)

    return generate_rollouts(
        learner.policy.model,
        act,
        start_transitions.state,
        start_transitions.goal,
        rollout_settings,
        torch.Generator().manual_seed(2),
    )


@pytest.fixture(scope="module")
def coin_learner():
    return train_model("gym:toy_envs:Coin-v0", episodes=200, updates=700)


@pytest.fixture(scope="module")
def valve_learner():
    return train_model("valve", episodes=25, updates=400)


def test_mixture_preserves_bimodal_outcomes_and_their_rewards(coin_learner):
    transitions = run_rollouts(coin_learner, 0.0, length=1).steps
    side = transitions.next_state[:, 0]
    assert ((side.abs() - 1).abs() < 0.3).float().mean() > 0.95
    assert (side > 0).float().mean() == pytest.approx(0.5, abs=0.08)
    assert ((transitions.reward > 0.5) == (side > 0)).float().mean() > 0.97


def test_averaging_members_generates_outcomes_between_modes(coin_learner):
    side = run_rollouts(coin_learner, 0.0, length=1, average_members=True).steps.next_state[:, 0]
    assert (side.abs() < 0.3).float().mean() == pytest.approx(0.5, abs=0.1)


def test_constant_state_dimension_remains_constant(coin_learner):
    assert (run_rollouts(coin_learner, 0.0).steps.next_state[:, 1] - 3).abs().mean() < 0.05


def test_learned_termination_ends_rollouts():
    learner = train_model("gym:toy_envs:Cliff-v0", episodes=200, updates=300)
    assert len(run_rollouts(learner, 0.7, length=3).steps) < 1050
    assert len(run_rollouts(learner, -0.7, length=3).steps) > 2900


def test_hold_out_applies_to_whole_episodes_added_separately():
    learner = build_learner("valve", TINY_SETTINGS, {"model.hold_out_every": 3})
    episodes = collect_random_episodes(learner.problem, 6)
    for index, episode in enumerate(episodes.split()):
        learner.add_episodes(episode, index)
    held_out = episodes.select(np.isin(np.arange(6), [1, 4]))
    assert torch.equal(learner.held_out_buffer.get_all().action, torch.tensor(held_out.actions))
    assert not torch.isin(learner.model_buffer.get_all().action[:, 0], torch.tensor(held_out.actions[:, 0])).any()


@pytest.mark.parametrize("task", ["valve", "cube"])
def test_mirroring_swaps_finger_inputs(task):
    problem = build_problem(task)
    transitions = problem.to_transitions(collect_random_episodes(problem, 2))
    mirrored = problem.mirror_transitions(transitions)
    original, swapped = (
        problem.encoder.compute_finger_inputs(batch.state, batch.action).unflatten(1, (2, -1))
        for batch in (transitions, mirrored)
    )
    torch.testing.assert_close(original, swapped.flip(1), atol=1e-4, rtol=0)


def test_mirror_input_reduces_error_on_asymmetric_rig():
    rig = load_rig(get_builtin_rig_path("valve"))
    asymmetric_rig = rig.model_copy(update={"twin": TwinPhysics(servos={1: {"zero_deg": 15}})})
    problem, errors_mm = build_problem("valve", rig=asymmetric_rig), {}
    episodes = collect_random_episodes(problem, 15)
    for has_mirror_input in (True, False):
        settings = resolve_settings(
            "dyna", "valve", SMALL_SETTINGS, {"model.tells_mirror": has_mirror_input, "model.averaging": 0}
        )
        learner = Learner(Policy(problem, settings, seed=0))
        learner.add_episodes(episodes, 0)
        learner.fit_normalizers()
        learner.train_world_model(1000, torch.Generator().manual_seed(0))
        accuracy = measure_accuracy(learner.policy.model, learner.held_out_buffer.get_all())
        errors_mm[has_mirror_input] = accuracy.overall.model["finger_1_tip_x_mm"]
    assert errors_mm[True] < 0.85 * errors_mm[False]


def test_finger_inputs_are_independent_of_other_finger():
    problem = build_problem("valve")
    transitions = problem.to_transitions(collect_random_episodes(problem, 2))
    state, action = transitions.state.clone(), transitions.action.clone()
    state[:, 2:4], action[:, 2:] = state[:, 2:4].roll(7, dims=0), action[:, 2:].roll(7, dims=0)
    before = problem.encoder.compute_finger_inputs(transitions.state, transitions.action).unflatten(1, (2, -1))
    after = problem.encoder.compute_finger_inputs(state, action).unflatten(1, (2, -1))
    assert torch.equal(before[:, 0], after[:, 0])
    assert (before[:, 1] != after[:, 1]).any(dim=1).all()


def test_input_blocks_pass_hidden_layers_separately():
    rng = torch.Generator().manual_seed(0)
    network, inputs = EnsembleMLP((6, 8, 5, 2), members=3, parts=2), torch.randn(7, 6, generator=rng)
    w1, b1, w2, b2, w3, b3 = layers = network.unpack(network.initialize_weights(rng))
    hidden = [((part @ w1 + b1).relu() @ w2 + b2).relu() for part in inputs.chunk(2, dim=1)]
    torch.testing.assert_close(network(layers, inputs), torch.cat(hidden, dim=-1) @ w3 + b3)


def test_rig_without_symmetry_does_not_share_finger_layers():
    rig = load_rig(get_builtin_rig_path("valve")).model_copy(update={"symmetry": Symmetry()})
    models = [
        WorldModel(build_problem("valve", **options), ModelSettings(), torch.Generator())
        for options in ({"rig": rig}, {})
    ]
    assert [model.network.parts for model in models] == [1, 2]


def test_accuracy_reports_physical_units_and_persistence_baseline(valve_learner):
    episodes = collect_random_episodes(valve_learner.problem, 5, seed=9)
    accuracy = measure_accuracy(valve_learner.policy.model, valve_learner.problem.to_transitions(episodes))
    displacements = (
        episodes.observations[episodes.observation_rows + 1] - episodes.observations[episodes.observation_rows]
    )
    persistence_errors = accuracy.overall.nothing_moves
    assert persistence_errors["finger_1_tip_x_mm"] == pytest.approx(np.abs(displacements[:, 9]).mean(), rel=0.02)
    assert persistence_errors["valve_deg"] == pytest.approx(
        np.abs((displacements[:, -1] + 180) % 360 - 180).mean(), rel=1e-3
    )
    assert accuracy.overall.model["finger_1_tip_x_mm"] < persistence_errors["finger_1_tip_x_mm"] / 2
    assert accuracy.in_contact.nothing_moves["valve_deg"] > persistence_errors["valve_deg"]


def test_model_is_calibrated_on_its_samples_and_overconfident_on_shifted_data(valve_learner):
    samples = run_rollouts(valve_learner, 0.3, length=1).steps
    accuracy = measure_accuracy(valve_learner.policy.model, samples)
    assert accuracy.coverage == pytest.approx({0.5: 0.5, 0.8: 0.8, 0.9: 0.9, 0.95: 0.95}, abs=0.03)
    assert accuracy.uncertainty == "honest"
    shifted = replace(samples, next_state=samples.next_state + 40)
    assert measure_accuracy(valve_learner.policy.model, shifted).uncertainty == "overconfident"


def test_rollout_episodes_match_task_reward_and_termination(valve_learner):
    rollouts = valve_learner.sample_rollouts(3000, torch.Generator().manual_seed(0))
    episodes = rollouts.to_episodes(valve_learner.problem)
    assert len(episodes) == 3000 and set(episodes.lengths) == {1, 2, 3}
    assert episodes.terminated[episodes.lengths < 3].all()
    assert episodes.robot_time_s == 0
    recomputed = valve_learner.problem.to_transitions(episodes)
    np.testing.assert_allclose(recomputed.reward, episodes.rewards, atol=0.01)
    assert np.array_equal(recomputed.terminated, episodes.step_terminated)
