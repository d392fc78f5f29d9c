"""The training loop: determinism, budgets, checkpoints and convergence on toy tasks."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import TINY_SETTINGS, build_learner, build_problem, collect_random_episodes

from griplab.components.evaluation.episodes import run_evaluation_episodes, score_episodes
from griplab.components.learning.training import Budget, TrainingLoop, restore_checkpoint, save_checkpoint
from griplab.components.policy.replay_buffer import ReplayBuffer
from griplab.components.store.episodes import concatenate_episodes
from griplab.components.tasks.catalog import open_environment
from griplab.flows.presets import PRESETS

FAST_LEARNING_SETTINGS = TINY_SETTINGS | {
    "td3": {"hidden": [48, 48], "batch_size": 64, "updates_per_step": 6, "tau": 0.05, "actor_learning_rate": 0.003},
    "td3.critic_learning_rate": 0.003,
    "model": {"hidden": [32, 32], "batch_size": 32, "updates_per_step": 2, "learning_rate": 0.005},
    "look_ahead.candidates": 32,
}


def run_training(task, *overrides, preset="dyna", seed=0, on_episode=lambda training: None, **budget):
    training = TrainingLoop(build_learner(task, *overrides, preset=preset, seed=seed), Budget(**budget), seed)
    environment, episodes = open_environment(training.learner.problem), []
    while training.progress < training.budget.size:
        training.run_episode(environment, episodes.append)
        on_episode(training)
    training.run_pending_iterations()
    return training, concatenate_episodes(episodes)


def assert_equal_weights(actual, expected):
    torch.testing.assert_close(actual.learner.state_dict(), expected.learner.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("preset", PRESETS)
def test_training_is_deterministic_and_unaffected_by_evaluation(preset):
    def evaluate_policy(training):
        run_evaluation_episodes(open_environment(training.learner.problem), training.learner.policy, 1, seed=0)

    settings = {"compute.compile": False, "exploration": {"warmup_steps": 12, "warmup_episodes": 3}}
    first, _ = run_training("cube", settings, preset=preset, steps=22)
    assert_equal_weights(first, run_training("cube", settings, preset=preset, steps=22, on_episode=evaluate_policy)[0])
    other_seed, _ = run_training("cube", settings, preset=preset, steps=22, seed=1)
    assert not torch.equal(first.learner.td3.actor.weights, other_seed.learner.td3.actor.weights)


def test_step_budget_includes_warmup_and_episode_budget_excludes_it():
    assert run_training("valve", TINY_SETTINGS, steps=67)[1].steps == 67
    training, episodes = run_training("valve", TINY_SETTINGS, episodes=2)
    assert len(episodes) == 3 + 2
    assert training.counters.iterations == episodes.steps - 45 + 1


def test_rollouts_start_with_first_synthetic_batch_and_are_then_batched():
    settings = {"imagination": {"after_steps": 47, "length": 1, "steps_at_once": 5}}
    training, _ = run_training("valve", TINY_SETTINGS, settings, steps=56)
    assert training.counters.iterations == 12
    assert training.learner.synthetic_buffer.added_count == 3 * 5 * 8  # At iterations 2, 5 and 10


def test_paper_mbrl_matches_algorithm_1():
    training = TrainingLoop(
        build_learner("cube", {"compute.compile": False, "exploration.warmup_episodes": 2}, preset="paper-mbrl"),
        Budget(episodes=20),
        seed=0,
    )
    learner, iterations = training.learner, []
    training.on_iteration = lambda metrics: iterations.append((training.progress, metrics["td3/imagined_share"]))
    environment = open_environment(learner.problem)
    while training.progress < 4:
        training.run_episode(environment, lambda episode: None)
    assert len(iterations) == training.counters.steps - training.counters.warmup_steps
    # Real transitions for the first 10 % of the budget, then only synthetic ones.
    assert set(iterations) == {(0, 0.0), (1, 0.0), (2, 1.0), (3, 1.0)}
    assert learner.synthetic_buffer.added_count == 20 * 32 * len(iterations)
    assert learner.state_dict()["model_trainer.updates"] == len(iterations)
    assert learner.state_dict()["td3.critics.updates"] == 5 * len(iterations) // 2 * 2
    assert learner.state_dict()["td3.actor.updates"] == 5 * len(iterations) // 2


@pytest.mark.parametrize(("saved_at", "stopped_at"), [(None, 4), (1, 2), (3, 3), (3, 5)])
@pytest.mark.parametrize("with_data", [False, True])
def test_restored_training_matches_uninterrupted_training(tmp_path, saved_at, stopped_at, with_data):
    path = tmp_path / "checkpoint"

    def restore_training(stored_episodes):
        training = TrainingLoop(build_learner("valve", TINY_SETTINGS), Budget(steps=130, first_turns=5), seed=0)
        environment = open_environment(training.learner.problem)
        if with_data:
            training.add_offline_episodes(collect_random_episodes(training.learner.problem, 3, seed=7))
        restore_checkpoint(
            path,
            training,
            concatenate_episodes(stored_episodes) if stored_episodes else None,
            environment,
            lambda episode: None,
        )
        return training, environment

    (uninterrupted, environment), episodes = restore_training([]), []
    while uninterrupted.counters.steps < 130:
        uninterrupted.run_episode(environment, episodes.append)
        if len(episodes) == saved_at:
            save_checkpoint(path, uninterrupted)
    (resumed, environment), remaining_episodes = restore_training(episodes[:stopped_at]), []
    while resumed.counters.steps < 130:
        resumed.run_episode(environment, remaining_episodes.append)
    assert_equal_weights(uninterrupted, resumed)
    assert np.array_equal(
        concatenate_episodes(remaining_episodes).observations, concatenate_episodes(episodes[stopped_at:]).observations
    )


def test_td3_finds_optimal_action_within_asymmetric_bounds():
    training, episodes = run_training(
        "gym:toy_envs:AsymmetricBounds-v0", FAST_LEARNING_SETTINGS, {"td3.discount": 0}, PRESETS["td3"], steps=200
    )
    np.testing.assert_allclose(episodes.observations[1], [3.5, -0.5] + episodes.actions[0] * [1.5, 0.5], atol=1e-5)
    evaluation = run_evaluation_episodes(open_environment(training.learner.problem), training.learner.policy, 1, seed=0)
    np.testing.assert_allclose(evaluation.observations[-1], [4, -0.75], atol=0.2)


def test_dyna_solves_goal_environment_with_sparse_reward():
    training, _ = run_training("gym:toy_envs:Reach-v0", FAST_LEARNING_SETTINGS, steps=350)
    problem = training.learner.problem
    assert score_episodes(collect_random_episodes(problem, 30), True).success_rate < 0.3
    episodes = run_evaluation_episodes(open_environment(problem), training.learner.policy, 30, seed=5)
    assert score_episodes(episodes, True).success_rate >= 0.8


@given(st.lists(st.integers(0, 30), min_size=1, max_size=6), st.integers(1, 25))
def test_replay_buffer_retains_exactly_the_latest_transitions(sizes, capacity):
    problem = build_problem("valve")
    buffer, total = ReplayBuffer(problem, capacity), sum(sizes)
    transitions = problem.blank_steps()[torch.zeros(total, dtype=torch.long)]
    transitions.reward.copy_(torch.arange(total))
    for rows in torch.arange(total).split(sizes):
        buffer.add(transitions[rows])
    assert sorted(buffer.get_all().reward.tolist()) == list(range(max(total - capacity, 0), total))


def test_no_rollouts_are_generated_before_after_steps():
    learner = build_learner("valve", TINY_SETTINGS, {"imagination.after_steps": 30, "imagination.share": 0.25})
    synthetic_usage = []
    for index, episode in enumerate(collect_random_episodes(learner.problem, 2).split()):
        learner.add_episodes(episode, 2 * index)
        metrics = learner.run_iteration(index, False, torch.Generator())
        synthetic_usage.append((metrics["td3/imagined_share"], len(learner.synthetic_buffer) > 0))
    assert synthetic_usage == [(0, False), (0.25, True)]


def test_feature_normalizer_tracks_data_and_reward_scale_is_fixed():
    learner = build_learner("gym:Pendulum-v1", TINY_SETTINGS, {"task.steps_per_episode": 3})
    learner.add_episodes(collect_random_episodes(learner.problem, 1), 0)
    learner.fit_normalizers()
    networks = learner.policy.networks
    reward_scale = float(networks.reward_scale)
    learner.add_episodes(collect_random_episodes(learner.problem, 30, seed=1), 1)
    learner.run_iteration(0, False, torch.Generator())
    torch.testing.assert_close(
        networks.feature_normalizer.scale, learner.real_buffer.get_all().state.std(0, correction=0)
    )
    assert networks.reward_scale == reward_scale


def test_target_scale_has_lower_bound_when_valve_is_stationary_in_warmup():
    learner = build_learner("valve", TINY_SETTINGS)
    transitions = learner.problem.to_transitions(collect_random_episodes(learner.problem, 1))
    transitions.next_state[:, -1] = transitions.state[:, -1] + 0.01 * torch.arange(len(transitions))
    learner.policy.model.fit_normalizers(transitions, inputs_only=False)
    assert learner.policy.model.target_normalizer.scale[-1] == 4
