"""Gymnasium environments as tasks: success detection, and validation of their reward functions."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import toy_envs  # noqa: F401 - registers the environments
from support import TINY_SETTINGS, build_learner, build_problem, collect_random_episodes

from griplab.components.errors import UserError
from griplab.components.learning.learner import relabel_goals
from griplab.components.store.dataset import DatasetStore
from griplab.components.store.episodes import Origin
from griplab.components.tasks.catalog import describe_offline_problem, make_problem, open_environment
from griplab.components.tasks.task import Rules


@pytest.mark.parametrize(
    ("name", "has_success"), [("Reach", True), ("FinalSuccessInfo", True), ("NoSuccessInfo", False)]
)
def test_has_success_requires_success_in_info(name, has_success):
    assert build_problem(f"gym:{name}-v0").layout.has_success == has_success


@pytest.mark.parametrize("name", ["Reach", "ScaledRewardFunction", "UnbatchedReward", "WrongAxisReward", "KnownReward"])
@pytest.mark.parametrize("batch_size", [1, 2, 20])
def test_reward_function_reproduces_step_rewards(name, batch_size):
    problem = build_problem(f"gym:{name}-v0")
    episodes = collect_random_episodes(problem, 5)
    stale_steps = replace(problem.to_transitions(episodes), reward=torch.full((episodes.steps,), 7.0))[:batch_size]
    assert problem.knows_reward
    np.testing.assert_allclose(
        make_problem(problem.spec).rejudged(stale_steps).reward, episodes.rewards[:batch_size], atol=1e-5
    )


@pytest.mark.parametrize(
    ("name", "reason"),
    [("ScaledReward", "returned -1 where `step` returned -1000"), ("InfoReward", "KeyError: 'effort'")],
)
def test_function_that_fails_validation_is_not_used(name, reason, caplog):
    problem = build_problem(f"gym:{name}-v0")
    episodes = collect_random_episodes(problem, 2)
    steps = relabel_goals(problem, problem.to_transitions(episodes), 1.0, torch.Generator().manual_seed(0))
    assert np.array_equal(steps.reward, episodes.rewards) and not problem.knows_reward
    assert reason in caplog.text


def test_model_rollouts_use_step_reward_function():
    learner = build_learner("gym:KnownReward-v0", TINY_SETTINGS)
    learner.add_episodes(collect_random_episodes(learner.problem, 3), 0)
    learner.fit_normalizers()
    steps = learner.sample_rollouts(8, torch.Generator().manual_seed(0)).steps
    first_action = 3.5 + 1.5 * steps.action[:, 0]
    torch.testing.assert_close(steps.reward, -(first_action - 4).abs() - (steps.next_state[:, 1] + 0.75).abs())
    assert np.abs(learner.policy.act(np.zeros(2), np.zeros(0))).max() <= 1


def test_model_learns_residual_of_partial_step_reward(caplog):
    learner = build_learner("gym:PartialReward-v0", TINY_SETTINGS)
    learner.add_episodes(collect_random_episodes(learner.problem, 3), 0)
    learner.fit_normalizers()
    learner.train_world_model(100, torch.Generator().manual_seed(0))
    steps = learner.sample_rollouts(200, torch.Generator().manual_seed(0)).steps
    residual = steps.reward - learner.problem.reward_function.compute_baseline_reward(
        steps.state, steps.action, steps.next_state
    )
    assert float(residual.median()) == pytest.approx(-5, abs=0.2) and "is not the whole reward" in caplog.text


def test_model_targets_exclude_angle_wrap_and_repeated_action():
    problem = build_problem("gym:Dial-v0")
    steps = problem.to_transitions(collect_random_episodes(problem, 3))
    targets = problem.difference(steps.next_state, problem.expected_state(steps.state, steps.action))
    assert (steps.next_state[:, 0] < steps.state[:, 0]).any()
    torch.testing.assert_close(targets, torch.column_stack([(steps.action + 1) / 2, torch.zeros(len(steps))]))


def test_model_rollouts_wrap_angles():
    learner = build_learner("gym:Dial-v0", TINY_SETTINGS)
    learner.add_episodes(collect_random_episodes(learner.problem, 10), 0)
    learner.fit_normalizers()
    learner.train_world_model(100, torch.Generator().manual_seed(0))
    steps = learner.sample_rollouts(200, torch.Generator().manual_seed(0)).steps
    assert steps.next_state[:, 0].abs().max() <= torch.pi
    assert ((steps.state[:, 0] > 2.5) & (steps.next_state[:, 0] < -2.5)).any()


def test_data_with_other_action_bounds_has_no_simulation(tmp_path, caplog):
    pendulum = build_problem("gym:Pendulum-v1", rules=Rules(steps_per_episode=3))
    halved = pendulum.layout.model_copy(update={"action_low": (-1.0,), "action_high": (1.0,)})
    for name, layout, has_simulation in (("bare", pendulum.layout, True), ("wrapped", halved, False)):
        dataset = DatasetStore(tmp_path).create(name, layout)
        dataset.append(collect_random_episodes(pendulum, 1), Origin())
        assert (
            make_problem(describe_offline_problem(dataset.read(), Rules(), "joints")).has_simulation == has_simulation
        )
    assert "its action_low is [-1], not [-2]" in caplog.text


def test_reset_rejects_explicit_goal():
    with pytest.raises(UserError, match="samples its goals internally"):
        open_environment(build_problem("gym:Reach-v0")).reset(np.random.default_rng(0), True, goal=[0, 0])
