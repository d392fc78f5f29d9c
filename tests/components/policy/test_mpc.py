"""Sampling-based model-predictive control."""

import numpy as np
import pytest
import torch
from support import build_learner

from griplab.components.evaluation.episodes import run_evaluation_episodes
from griplab.components.learning.training import Budget, TrainingLoop
from griplab.components.tasks.catalog import open_environment


def compute_first_actions(task, **mpc_settings):
    """Return the first action in evaluation, and in collection without exploration noise."""
    policy, rng = build_learner(task, {"look_ahead": {"curiosity": 0} | mpc_settings}).policy, np.random.default_rng(0)
    start = open_environment(policy.problem).reset(rng, reseed=True)
    return policy(start), policy.make_exploration_actor(0, rng)(start)


def test_search_scale_applies_only_outside_collection():
    evaluation_action, collection_action = compute_first_actions("cube", spread=0.5, trust=0.25)
    assert np.abs(evaluation_action - collection_action).max() > 0.05
    np.testing.assert_allclose(evaluation_action, compute_first_actions("cube", spread=0.125, trust=1)[0], atol=1e-6)
    np.testing.assert_allclose(collection_action, compute_first_actions("cube", spread=0.5, trust=1)[0], atol=1e-6)


@pytest.mark.parametrize(
    ("task", "uses_mpc"), [("valve", True), ("gym:toy_envs:Reach-v0", True), ("gym:Pendulum-v1", False)]
)
def test_default_search_scale_disables_mpc_only_for_learned_rewards(task, uses_mpc):
    evaluation_action, collection_action = compute_first_actions(task, trust=None)
    actor_action, _ = compute_first_actions(task, candidates=0)
    assert np.abs(collection_action - actor_action).max() > 0.01
    np.testing.assert_array_equal(evaluation_action, collection_action if uses_mpc else actor_action)


def test_default_search_scale_is_reduced_for_partly_learned_rewards():
    evaluation_action, collection_action = compute_first_actions("gym:toy_envs:PartialReward-v0", trust=None)
    np.testing.assert_array_equal(
        evaluation_action, compute_first_actions("gym:toy_envs:PartialReward-v0", trust=0.3)[0]
    )
    assert np.abs(evaluation_action - collection_action).max() > 0.01


@pytest.fixture(scope="module")
def cube_policy():
    learner = build_learner("cube")
    training, environment = TrainingLoop(learner, Budget(steps=300), seed=0), open_environment(learner.problem)
    while training.counters.steps < 300:
        training.run_episode(environment, lambda episode: None)
    return learner.policy


def test_default_settings_solve_cube_task(cube_policy):
    assert run_evaluation_episodes(open_environment(cube_policy.problem), cube_policy, 40, seed=0).success.mean() >= 0.8


def test_mpc_outperforms_untrained_actor(cube_policy):
    """Only the world model is trained, so any improvement is due to MPC."""
    policy = build_learner("cube", {"look_ahead.trust": 1}).policy
    for name, tensor in policy.model.state_dict().items():
        tensor.copy_(cube_policy.state_dict()[name])

    def act_without_mpc(step_result):
        state = policy.problem.encoder.to_state(torch.tensor(step_result.observation)[None])
        return policy.networks.act(state, torch.tensor(step_result.goal)[None])[0].numpy()

    mpc_score, actor_score = (
        run_evaluation_episodes(open_environment(policy.problem), act, 20, seed=0) for act in (policy, act_without_mpc)
    )
    assert (mpc_score.returns > actor_score.returns).mean() >= 0.9
    assert mpc_score.returns.mean() > actor_score.returns.mean() + 50


def test_longer_horizon_adds_discounted_predicted_rewards():
    policy = build_learner("gym:toy_envs:KnownReward-v0", {"td3.shaping": False}).policy
    policy.networks.critic_weights.zero_()
    policy.networks.actor_weights.zero_()  # The action is (3.5, -0.5), which costs 0.75.
    policy.model.weights.zero_()  # The termination probability is 0.5.
    policy.mpc.common_random_numbers.zero_()
    prediction = policy.model.predict(torch.zeros(1, 2), torch.zeros(1, 0), torch.tensor([[1.0, -0.5]]))
    effective_discount = policy.networks.discount / 2
    costs = [-float(policy.mpc._score_candidates(prediction, torch.zeros(1, 0), horizon)) for horizon in (1, 2, 3)]
    assert costs == pytest.approx(
        [1, 1 + 0.75 * effective_discount, 1 + 0.75 * (effective_discount + effective_discount**2)]
    )


def test_exploration_bonus_increases_disagreement_only_during_collection():
    def measure_disagreement(curiosity):
        policy = build_learner("valve", {"look_ahead.curiosity": curiosity, "look_ahead.trust": 1}).policy
        start = open_environment(policy.problem).reset(np.random.default_rng(0), reseed=True)
        state, goal = (
            policy.problem.encoder.to_state(torch.tensor(start.observation)[None]),
            torch.tensor(start.goal)[None],
        )
        actions = (torch.tensor(policy.act(start.observation, start.goal, collecting))[None] for collecting in (0, 1))
        return [float(policy.model.predict(state, goal, action).compute_disagreement()) for action in actions]

    evaluation, collection = measure_disagreement(0)
    evaluation_with_bonus, collection_with_bonus = measure_disagreement(100)
    assert collection_with_bonus > collection and evaluation_with_bonus == evaluation
