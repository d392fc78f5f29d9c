"""Evaluation episodes and their statistics."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support import TINY_SETTINGS, build_learner, build_problem, collect_random_episodes

from griplab.components.collect import make_random_actor, run_episode
from griplab.components.evaluation.episodes import (
    EvaluationScore,
    run_batched_episodes,
    run_evaluation_episodes,
    score_episodes,
)
from griplab.components.rig.protocol import RigFault
from griplab.components.seeds import RandomStream
from griplab.components.store.episodes import concatenate_episodes
from griplab.components.tasks.catalog import open_environment


@given(st.integers(0, 100), st.integers(0, 100))
def test_success_interval_is_exact_binomial_interval(successes, failures):
    if successes + failures:
        expected = stats.binomtest(successes, successes + failures).proportion_ci()
        assert EvaluationScore(successes + failures, successes, 0, None, 1, 0).success_interval == pytest.approx(
            tuple(expected), abs=1e-6
        )


def test_return_interval_is_student_t_interval():
    episodes = collect_random_episodes(build_problem("cube"), 8)
    score = score_episodes(episodes, has_success=False)
    assert score.return_interval == pytest.approx(tuple(stats.ttest_1samp(episodes.returns, 0).confidence_interval()))
    assert score.success_rate is None


def test_starts_and_goals_depend_on_seed_and_not_on_policy():
    def get_starts_and_goals(actor_seed, seed):
        actor = make_random_actor(4, np.random.default_rng(actor_seed))
        episodes = run_evaluation_episodes(open_environment(build_problem("valve")), actor, 3, seed)
        return np.array([[*episode.observations[0], *episode.goals[0]] for episode in episodes.split()])

    assert np.array_equal(get_starts_and_goals(0, seed=5), get_starts_and_goals(1, seed=5))
    assert not np.isin(get_starts_and_goals(0, seed=5)[:, -1], get_starts_and_goals(0, seed=6)[:, -1]).any()


def make_environment_failing_on_third_move(error, is_simulation):
    environment, move_indices = open_environment(build_problem("valve")), iter(range(1000))
    environment.is_simulation, move = is_simulation, environment.rig.move

    def move_or_fail(*arguments):
        if next(move_indices) == 2:
            raise error
        return move(*arguments)

    environment.rig.move = move_or_fail
    return environment


@pytest.mark.parametrize("error", [RigFault("servo 2 is silent"), KeyboardInterrupt()])
@pytest.mark.parametrize(("is_simulation", "expected_lengths"), [(False, [2]), (True, [])])
def test_interrupted_episode_is_stored_only_on_hardware(error, is_simulation, expected_lengths):
    environment, rng, stored_episodes = (
        make_environment_failing_on_third_move(error, is_simulation),
        np.random.default_rng(0),
        [],
    )
    with pytest.raises(type(error)):
        run_episode(environment, environment.reset(rng, reseed=True), make_random_actor(4, rng), stored_episodes.append)
    assert [episode.steps for episode in stored_episodes] == expected_lengths
    assert not any(episode.terminated[0] for episode in stored_episodes)


@pytest.mark.parametrize("task", ["valve", "cube"])
def test_batched_episodes_match_sequential_episodes(task, monkeypatch):
    monkeypatch.setattr("griplab.components.evaluation.episodes.ENVIRONMENT_BATCH_SIZE", 3)
    policy = build_learner(task, TINY_SETTINGS, {"task.steps_per_episode": 3, "task.tolerance": 40}).policy
    sequential = run_evaluation_episodes(open_environment(policy.problem), policy, 7, seed=4)
    batched = concatenate_episodes(
        list(run_batched_episodes(policy.problem, policy, range(7), 4, RandomStream.FINAL_EVALUATION_GOALS))
    )
    assert np.array_equal(batched.lengths, sequential.lengths) and np.array_equal(batched.goals, sequential.goals)
    np.testing.assert_allclose(batched.actions, sequential.actions, atol=1e-3)
    np.testing.assert_allclose(batched.rewards, sequential.rewards, atol=0.1)
