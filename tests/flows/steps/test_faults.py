"""Scores, robot time and stored episodes on a rig with faults."""

from contextlib import closing

import av
import numpy as np
import pytest
from faulty_rig import OCCLUSION_MESSAGE, PICTURE_BGR, FaultInjector
from hypothesis import given
from hypothesis import strategies as st
from mlflow import MlflowClient
from support import TINY_SETTINGS, build_problem, collect_random_episodes, get_artifact_directory, to_set_options

from griplab.components.errors import RunStopped
from griplab.components.evaluation.comparison import SignTestResult
from griplab.components.evaluation.episodes import EpisodeEvaluator, EpisodeResult, score_results
from griplab.components.rig.protocol import RigFault, SpoiledStep
from griplab.components.tasks.catalog import make_origin, open_environment
from griplab.flows.collect import collect
from griplab.flows.evaluate import evaluate
from griplab.flows.offline import train_offline
from griplab.flows.promote import promote
from griplab.flows.train import resume, train
from griplab.flows.workspace import Workspace

SHORT_RUN_SETTINGS = TINY_SETTINGS | {
    "evaluation.rounds": 1,
    "task.steps_per_episode": 5,
    "exploration.warmup_steps": 10,
}


@pytest.fixture
def injector(tmp_path):
    return FaultInjector(tmp_path)


def get_stopped_run_name(error):
    return error.value.__notes__[-1].split()[-1]


@pytest.mark.parametrize("move", [1, 2])
@pytest.mark.parametrize(
    "command", ["evaluate {run} --episodes 1", "promote {run}", "collect valve --episodes 3 --into aborted{move}"]
)
def test_marker_occluded_in_every_episode_stops_flow_with_its_message(cli, lab, trained, injector, command, move):
    injector.invalidate_steps(lambda _, move_number: move_number == move)
    output = cli(*command.format(run=trained.run, move=move).split(), "--rig", injector.file, workspace=lab)
    assert output.status == 1 and OCCLUSION_MESSAGE in output.err and injector.reset_count <= 10


def test_fault_in_failing_episodes_does_not_change_success_rate(lab, trained, injector):
    rules = {"task.tolerance": 90, "task.steps_per_episode": 4}
    baseline = evaluate(trained.run, 8, injector.file, settings=rules, workspace=lab)
    lengths = Workspace(lab).store.open(baseline.test_dataset).read().episodes.lengths
    assert 0 < baseline.success_rate == np.mean(lengths < 4) < 1
    injector.invalidate_steps(lambda _, move: move == 4)
    injector.reset_count = injector.robot_time_s = 0
    with_faults = evaluate(trained.run, 8, injector.file, settings=rules, workspace=lab)
    assert (with_faults.success_rate, with_faults.test_spoiled_episodes, injector.reset_count) == (
        baseline.success_rate,
        sum(lengths == 4),
        8,
    )
    assert with_faults.test_robot_time_s == pytest.approx(injector.robot_time_s) and injector.robot_time_s > 100


def test_interrupted_comparison_resumes_and_aborted_episode_is_a_loss(lab, trained, injector):
    challenger_run = train_offline(
        [trained.run], updates=2, settings=SHORT_RUN_SETTINGS | {"evaluation.test_episodes": 0}, workspace=lab
    )
    parameters = {"rig": injector.file, "episodes": 9, "settings": {"task.tolerance": 180}, "workspace": lab}
    assert promote(trained.run, **parameters).promoted
    # The challenger acts first on the first goal, so the first reset is its episode.
    faults = {1: SpoiledStep(OCCLUSION_MESSAGE, 3), 3: KeyboardInterrupt()}
    injector.fault, injector.reset_count, injector.robot_time_s = lambda reset, move: faults.get(reset), 0, 0
    with pytest.raises(KeyboardInterrupt):
        promote(challenger_run.run, **parameters)
    result = promote(challenger_run.run, **parameters)
    assert (result.wins, result.losses, result.spoiled_episodes, result.holder_spoiled_episodes) == (0, 1, 1, 0)
    assert injector.reset_count == 2 * result.goals + 1
    assert result.test_robot_time_s == pytest.approx(injector.robot_time_s)
    assert result.summary.startswith(f"{challenger_run.run} is not significantly better than {trained.run}")


@given(st.lists(st.integers(-100, 100), min_size=2, max_size=6), st.integers(0, 5))
def test_aborted_episode_never_outscores_complete_episode(rewards, abort_index):
    def make_result(rewards, **fields):
        return EpisodeResult(steps=len(rewards), total_reward=sum(rewards), worst_reward=min([0, *rewards]), **fields)

    abort_index = min(abort_index, len(rewards) - 1)
    complete, aborted = (
        make_result(rewards),
        make_result(rewards[:abort_index], trouble="overheated", missed_steps=len(rewards) - abort_index),
    )
    assert score_results([complete, aborted], False).mean_return <= sum(rewards) + 1e-9
    assert SignTestResult.from_results([aborted, complete], [complete, complete], has_success=False) == SignTestResult(
        wins=0, losses=1
    )


def test_episode_with_rig_fault_is_not_retried_on_resume(injector, tmp_path):
    def run_two_episodes():
        with closing(open_environment(build_problem("valve", rig=injector.file))) as environment:
            evaluator = EpisodeEvaluator(environment, 20, journal_path=tmp_path / "journal")
            return [evaluator.run_episode(lambda result: np.zeros(4), np.random.default_rng(seed)) for seed in range(2)]

    injector.fault = lambda reset, move: RigFault("Servo 2 is stuck.", 7) if (reset, move) == (2, 3) else None
    with pytest.raises(RigFault):
        run_two_episodes()
    first, second = run_two_episodes()
    assert (first.is_aborted, second.trouble, second.steps, injector.reset_count) == (False, "Servo 2 is stuck.", 2, 2)
    assert first.robot_time_s + second.robot_time_s == pytest.approx(injector.robot_time_s)


def test_robot_time_and_evaluation_persist_across_two_interruptions(cli, lab, injector):
    store = Workspace(lab).store
    injector.invalidate_steps(lambda reset, move: (reset, move) == (1, 3) or reset > 2)
    with pytest.raises(RunStopped, match="10 consecutive episodes were aborted") as error:
        train(
            "valve",
            rig=injector.file,
            steps=17,
            settings=SHORT_RUN_SETTINGS | {"evaluation.test_episodes": 3},
            workspace=lab,
        )
    run = get_stopped_run_name(error)

    def interrupt_second_evaluation_episode(reset, move):
        if f"{run}-tests" in store.list_names() and len(store.open(f"{run}-tests")) == 1 and move == 2:
            return KeyboardInterrupt()

    injector.fault = interrupt_second_evaluation_episode
    with pytest.raises(KeyboardInterrupt):
        resume(run, workspace=lab)
    injector.fault, injector.reset_count = lambda reset, move: None, 0
    result = resume(run, workspace=lab)
    assert (result.real_steps, result.spoiled_episodes, result.test_episodes, injector.reset_count) == (17, 11, 3, 2)
    assert result.robot_time_s + result.test_robot_time_s == pytest.approx(injector.robot_time_s)
    assert result.robot_time_s == pytest.approx(store.open(run).read().episodes.robot_time_s)
    assert cli("dataset", "info", result.test_dataset, "--json", workspace=lab).json["tests"] == [0, 1, 2, 3]
    assert resume(run, steps=4, workspace=lab).real_steps == 21

    with av.open(get_artifact_directory(result) / "test_episodes.mp4") as video:
        codec = video.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt, codec.width, codec.height) == ("h264", "yuv420p", 320, 240)
        np.testing.assert_allclose(next(video.decode()).to_ndarray(format="bgr24")[-5, 5], PICTURE_BGR, atol=8)


def test_twin_input_data_counts_as_simulated_in_hardware_run(cli, lab, trained, injector):
    settings = to_set_options(SHORT_RUN_SETTINGS | {"evaluation.test_episodes": 0})
    arguments = ["train", "valve", "--preset", "dyna", "--rig", injector.file, "--data", trained.run, "--steps", 6]
    result = cli(*arguments, "--json", *settings, workspace=lab).json
    assert (result["real_steps"], result["simulated_steps"]) == (6, 90)
    assert result["robot_time_s"] == pytest.approx(injector.robot_time_s)
    metrics = MlflowClient(trained.tracking_uri).get_run(result["run_id"]).data.metrics
    assert (metrics["real_steps"], metrics["simulated_steps"]) == (6, 90)
    offline_result = train_offline(
        [trained.run, result["dataset"]], updates=2, settings=SHORT_RUN_SETTINGS, workspace=lab
    )
    assert (offline_result.real_steps, offline_result.simulated_steps) == (6, 90)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({}, "is 'twin', not 'hardware'"),
        ({"driver": None, "motion.speed_deg_s": 300}, "motion.speed_deg_s"),
        ({"driver": None, "fingers.0.joints.0.link_mm": 90}, "link_mm"),
    ],
)
def test_collect_rejects_dataset_of_another_rig(cli, lab, trained, tmp_path, overrides, message):
    injector = FaultInjector(tmp_path, overrides | {"symmetry.mirror": False})
    output = cli("collect", "valve", "--episodes", 1, "--into", trained.run, "--rig", injector.file, workspace=lab)
    assert (output.status, injector.reset_count) == (2, 0) and message in output.err


def test_actions_of_narrower_joint_ranges_are_converted_on_append(lab, tmp_path):
    collect("valve", 1, "narrowed", workspace=lab)
    dataset = Workspace(lab).store.open("narrowed")
    low, high = dataset.layout.action_low[0], dataset.layout.action_high[0]
    injector = FaultInjector(tmp_path, {"driver": None, "fingers.0.joints.0.range_deg": [low, high - (high - low) / 4]})
    collect("valve", 1, "narrowed", rig=injector.file, workspace=lab)
    assert dataset.read([0]).episodes.actions[:, 0].max() > 0.5 >= dataset.read([1]).episodes.actions[:, 0].max()


def test_offline_training_selects_one_rig_of_mixed_legacy_dataset(lab, injector, tmp_path, caplog):
    twin, hardware = build_problem("valve"), build_problem("valve", rig=injector.file)
    dataset = Workspace(lab).store.create("mixed", twin.layout)
    for problem, count in ((twin, 1), (hardware, 2), (twin, 2)):
        dataset.append(collect_random_episodes(twin, count), make_origin(problem, "", "random"))
    result = train_offline(["mixed"], updates=2, settings=SHORT_RUN_SETTINGS, workspace=lab)
    assert (result.real_steps, result.simulated_steps) == (dataset.read([1, 2]).episodes.steps, 0)
    assert "Episodes 0, 3-4 of dataset 'mixed' are left out" in caplog.text
