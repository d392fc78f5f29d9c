"""Open-loop replay and world model predictions, compared with recorded episodes."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.recordings import load_recorded_episodes, record_dataset

from griplab.components.angles import wrap_deg
from griplab.components.counters import RunCounters
from griplab.components.replay.comparison import (
    convert_actions,
    replay_episodes,
    sample_predictions,
    summarize_drift,
    summarize_predictions,
)
from griplab.components.replay.selection import sample_evenly
from griplab.components.rig.gripper_spec import TwinPhysics
from griplab.components.rig.protocol import RigFault, SpoiledStep
from griplab.components.rig.twin import Twin
from griplab.components.settings import ModelSettings
from griplab.components.store.dataset import DatasetStore
from griplab.components.tasks.action_codec import replace_joint_ranges
from griplab.components.tasks.catalog import describe_problem, make_problem
from griplab.components.tasks.task_environment import RigEnvironment
from griplab.components.world_model.ensemble import WorldModel


@pytest.fixture(scope="module")
def valve_episodes(tmp_path_factory):
    return load_recorded_episodes(record_dataset(DatasetStore(tmp_path_factory.mktemp("store")), "valve", "valve", 6))


def run_replays(episodes, rig, count=None, counters=None):
    replays = []
    replay_episodes(
        RigEnvironment(episodes[0].problem, rig),
        episodes,
        count or len(episodes),
        replays.append,
        counters or RunCounters(),
    )
    return replays


@pytest.mark.parametrize("task", ["valve", "cube"])
def test_drift_is_small_on_same_twin_and_identifies_weak_servo(tmp_path, task):
    episodes = load_recorded_episodes(record_dataset(DatasetStore(tmp_path), task, task, 5))
    rig = episodes[0].problem.rig
    baseline_drift = summarize_drift(run_replays(episodes, Twin(rig)))
    assert (
        max(
            baseline_drift["fingers_mm"],
            baseline_drift["object_deg"],
            baseline_drift["start_gap_deg"],
            baseline_drift["servo_3_deg"],
        )
        < 1
    )
    weak_servo_rig = rig.model_copy(update={"twin": TwinPhysics(servo_strength={3: 0.08})})
    drift = summarize_drift(run_replays(episodes, Twin(weak_servo_rig)))
    assert drift["fingers_mm"] > 3
    assert max((name for name in drift if name.startswith("servo")), key=drift.get) == "servo_3_deg"


class FakeHardwareRig:
    """A twin that replay treats as hardware, so it cannot set the valve angle. The third move raises `fault`."""

    def __init__(self, spec, valve_deg, fault=None):
        self.twin, self.fault, self.move_count = Twin(spec), fault, 0
        self.twin.simulator.set_state(self.twin.simulator.home_deg, np.array([0, 0, valve_deg]))
        self.spec, self.reset = spec.model_copy(update={"hardware": "somewhere"}), self.twin.reset

    def move(self, goals_deg, meanwhile):
        self.move_count += 1
        if self.fault and self.move_count == 3:
            raise self.fault
        return self.twin.move(goals_deg, meanwhile)


def test_hardware_replay_selects_episode_with_nearest_initial_angle(valve_episodes):
    expected = valve_episodes[3].episode
    (replay,) = run_replays(
        valve_episodes, FakeHardwareRig(valve_episodes[0].problem.rig, expected.observations[0, -1] + 270), count=1
    )
    assert replay.recorded.number == 3
    assert summarize_drift([replay])["object_deg"] < 1
    # The stored episode has the measured angle, and a goal at the same offset as in the recording.
    assert wrap_deg(replay.episode.observations[0, -1] - expected.observations[0, -1]) == pytest.approx(-90, abs=1.5)
    np.testing.assert_allclose(replay.episode.rewards, expected.rewards, atol=3)
    np.testing.assert_array_equal(replay.episode.actions, expected.actions)


def test_steps_before_fault_or_invalid_step_are_kept(valve_episodes):
    rig, partial_replays = valve_episodes[0].problem.rig, []
    replays = run_replays(
        valve_episodes, FakeHardwareRig(rig, 0, SpoiledStep("Lost.", 40)), 2, counters := RunCounters()
    )
    assert counters.aborted_episodes == 1
    assert counters.robot_time_s == pytest.approx(sum(replay.episode.robot_time_s for replay in replays))
    assert 40 < replays[0].episode.robot_time_s < 50
    assert [len(replay.compute_drift()["fingers_mm"]) for replay in replays] == [3, 6]
    with pytest.raises(RigFault):
        replay_episodes(
            RigEnvironment(valve_episodes[0].problem, FakeHardwareRig(rig, 0, RigFault())),
            valve_episodes,
            2,
            partial_replays.append,
            RunCounters(),
        )
    assert [replay.episode.steps for replay in partial_replays] == [2]


def test_consecutive_aborted_episodes_raise_rig_fault(valve_episodes):
    class OccludedRig(FakeHardwareRig):
        def move(self, goals_deg, meanwhile):
            raise SpoiledStep("The valve's marker is hidden.")

    with pytest.raises(RigFault, match="valve's marker"):
        run_replays(valve_episodes * 5, OccludedRig(valve_episodes[0].problem.rig, 0))


def test_convert_actions_preserves_angles_and_rejects_narrower_ranges(valve_episodes):
    def make_widened_problem(degrees):
        ranges = tuple((low - degrees, high + degrees) for low, high in valve_episodes[0].problem.action_codec.ranges)
        return make_problem(describe_problem("valve", replace_joint_ranges(valve_episodes[0].problem.rig, ranges)))

    widened_problem, replays = make_widened_problem(5), []
    replay_episodes(
        RigEnvironment(widened_problem, Twin(widened_problem.rig)), valve_episodes, 6, replays.append, RunCounters()
    )
    assert summarize_drift(replays)["fingers_mm"] < 1
    assert convert_actions(make_widened_problem(-20), valve_episodes[0]) is None


def test_prediction_interval_matches_model_distribution_across_angle_wrap(valve_episodes):
    model = WorldModel(valve_episodes[0].problem, ModelSettings(), torch.Generator())
    model.weights.zero_()  # Every output is then 0, and the normalizer alone sets the Gaussian.
    blank = valve_episodes[0].problem.blank_steps()
    initial_std = float(model.predict(blank.state, blank.goal, blank.action).mixture.log_stds.exp().mean())
    model.target_normalizer.mean[-1], model.target_normalizer.scale[-1] = 10, 2 / initial_std
    observations = valve_episodes[0].episode.observations.copy()
    observations[:, -1] = [165, 175, -175, -165, -165, -155]
    predictions = sample_predictions(
        model, replace(valve_episodes[0].episode, observations=observations), torch.Generator().manual_seed(0)
    )
    assert predictions.observed[:, 0].tolist() == [10, 10, 10, 0, 10]
    np.testing.assert_allclose(predictions.quantiles.mean(axis=(1, 2)), [10 - 1.645 * 2, 10, 10 + 1.645 * 2], atol=0.4)
    summary = summarize_predictions([predictions])
    assert (summary["inside_90_band"], summary["nothing_moves_object_deg"]) == (0.8, 8)
    assert summary["error_object_deg"] == pytest.approx(2, abs=0.3)


def test_sample_evenly_spans_range_and_includes_last_index():
    assert sample_evenly(101, 3).tolist() == [0, 50, 100]
    assert sample_evenly(2, 5).tolist() == [0, 1]
    assert sample_evenly(9, 1).tolist() == [8]
