from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom, binomtest
from support import build_problem
from support.processes import SHORT_RUN_SETTINGS, drop_model_settings, start_emulated_rig

from griplab.components.errors import UserError
from griplab.components.evaluation.comparison import SignTestResult, run_paired_comparison
from griplab.components.evaluation.episodes import EpisodeEvaluator
from griplab.components.tasks.catalog import describe_problem, open_environment
from griplab.flows.promote import promote
from griplab.flows.tracking.artifacts import fetch_policy, log_policy
from griplab.flows.tracking.client import TrackingClient
from griplab.flows.tracking.registry import format_model_name, set_champion_alias
from griplab.flows.train import train
from griplab.flows.workspace import Workspace


@given(st.integers(0, 60), st.integers(0, 60))
def test_p_value_matches_exact_sign_test(wins, losses):
    expected = binomtest(wins, wins + losses, alternative="greater").pvalue if wins + losses else 1
    assert SignTestResult(wins, losses).p_value == pytest.approx(expected)


@given(st.integers(1, 100))
def test_false_positive_rate_is_below_five_percent(discordant_count):
    significant_wins = [
        wins for wins in range(discordant_count + 1) if SignTestResult(wins, discordant_count - wins).is_significant
    ]
    assert sum(binom.pmf(wins, discordant_count, 0.5) for wins in significant_wins) < 0.05


def test_paired_comparison_shares_goals_and_stops_early_on_hardware():
    def select_zero_action(step_result):
        return np.zeros(4)

    with closing(open_environment(build_problem("cube"))) as environment:
        goals = []
        evaluator = EpisodeEvaluator(environment, 5, on_episode=lambda act, episode: goals.append(episode.goals[0]))
        results = run_paired_comparison(evaluator, select_zero_action, select_zero_action, 7, 0, has_success=True)
        assert SignTestResult.from_results(*results, True) == SignTestResult(0, 0)
        np.testing.assert_array_equal(goals[::2], goals[1::2])
        assert len(np.unique(goals, axis=0)) == 7
        environment.is_simulation = False
        results = run_paired_comparison(
            EpisodeEvaluator(environment, 5), select_zero_action, select_zero_action, 7, 0, True
        )
        assert len(results[0]) == 3  # The remaining four goals cannot reach significance.


def test_only_significantly_better_policy_is_promoted(lab, cli):
    """MountainCar penalizes the squared force, so the constant policy with the smaller force always wins."""
    tracker, name = TrackingClient(Workspace(lab)), "griplab-gym_MountainCarContinuous-v0"
    trained = train(
        "gym:MountainCarContinuous-v0", "td3", steps=12, settings=drop_model_settings(SHORT_RUN_SETTINGS), workspace=lab
    )
    policy = fetch_policy(tracker, tracker.repository.find_run(trained.run))

    def promote_constant_policy(force):
        policy.networks.actor_weights.zero_()[-1] = force  # The last bias.
        with tracker.lifecycle.start_run("constant", {}, {}) as run:
            log_policy(run, policy)
        arguments = ("promote", run.name, "--episodes", 6, "--set", "task.steps_per_episode=3", "--json")
        result = cli(*arguments, workspace=lab).json
        assert result["model"] == name
        return result, tracker.repository.find_run(f"{name}@champion").info.run_name == run.name

    for version, (force, wins, promoted) in enumerate(
        [(0.5, None, True), (0.9, 0, False), (0.5, 0, False), (0.1, 6, True)], 1
    ):
        result, is_champion = promote_constant_policy(force)
        assert (result["version"], result["wins"]) == (version, wins)
        assert result["promoted"] == is_champion == promoted
    with pytest.raises(UserError, match="already the champion"):
        promote(f"{name}@champion", workspace=lab)
    # A delayed promotion must not replace a newer champion.
    set_champion_alias(tracker.client, name, "2", instead_of="1")
    assert tracker.repository.find_run(f"{name}@champion").info.run_name == result["challenger"]


def test_twin_promotion_does_not_set_hardware_champion(lab, trained, tmp_path):
    tracker = TrackingClient(Workspace(lab))
    with start_emulated_rig(tmp_path / "rig.yaml"):
        hardware_model_name = format_model_name("griplab", describe_problem("valve", tmp_path / "rig.yaml"))
    result = promote(trained.run, episodes=1, workspace=lab)
    assert (result.model, hardware_model_name) == ("griplab-valve-paper-valve-twin", "griplab-valve-paper-valve-real")
    assert tracker.repository.find_run(f"models:/{result.model}@champion").info.run_id == trained.run_id
    with pytest.raises(UserError, match="There is no run"):
        tracker.repository.find_run(f"{hardware_model_name}@champion")
