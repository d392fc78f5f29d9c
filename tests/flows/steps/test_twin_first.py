"""System identification and simulation training in a twin-first run."""

import shlex
from pathlib import Path

import hidden_builds
import pytest
import torch
from hidden_builds import write_driver_rig_file
from mlflow import MlflowClient
from support import TINY_SETTINGS, get_artifact_directory

from griplab.components.errors import RunStopped
from griplab.components.learning import sim_training
from griplab.components.learning.saving import load_policy
from griplab.components.learning.sim_training import SimulationTrainer
from griplab.components.rig.gripper_spec import GripperSpec
from griplab.components.rig.spec import get_builtin_rig_path, load_rig
from griplab.components.rig.strength import list_higher_torque_fractions
from griplab.flows.evaluate import evaluate
from griplab.flows.presets import resolve_settings
from griplab.flows.steps.fits import load_fit, save_fit
from griplab.flows.steps.plan import PLAN_FILE, TrainingPlan
from griplab.flows.tracking.client import TrackingClient
from griplab.flows.train import resume, train
from griplab.flows.workspace import Workspace

SHORT_RUN_SETTINGS = TINY_SETTINGS | {
    "exploration.warmup_steps": 20,
    "practice.rounds": 2,
    "task.steps_per_episode": 5,
}


@pytest.fixture(autouse=True)
def shorten_identification(monkeypatch):
    monkeypatch.setattr(sim_training, "INITIAL_MAX_EVALUATIONS", 4)
    monkeypatch.setattr(sim_training, "WARM_START_MAX_EVALUATIONS", 1)
    monkeypatch.setattr(sim_training, "EVALUATION_EPISODES", 8)


def get_metrics(result):
    return MlflowClient(result.tracking_uri).get_run(result.run_id).data.metrics


def get_stopped_run_name(error):
    return error.value.__notes__[-1].split()[-1]


def test_twin_first_trains_in_simulation_with_rig_closed_and_next_run_reuses_fit(lab, tmp_path, monkeypatch):
    rig = write_driver_rig_file(tmp_path, "cube", "off-first")
    open_driver_counts, original_train = [], SimulationTrainer.train

    def count_drivers_and_train(*arguments):
        open_driver_counts.append(len(hidden_builds.open_drivers))
        original_train(*arguments)

    monkeypatch.setattr(SimulationTrainer, "train", count_drivers_and_train)
    result = train("cube", rig=rig, steps=30, settings=SHORT_RUN_SETTINGS, workspace=lab)
    metrics, episodes = get_metrics(result), Workspace(lab).store.open(result.dataset).read().episodes
    assert "twin-first" in result.run and open_driver_counts == [0, 0]
    assert (result.real_steps, result.robot_time_s) == (30, pytest.approx(episodes.robot_time_s))
    assert result.simulated_steps == metrics["simulated_steps"] >= 180
    assert result.expected_success_rate == metrics["twin/expected_success"]
    fitted_rig = load_rig(get_artifact_directory(result) / "fitted_rig.yaml")
    assert fitted_rig.get_motor(fitted_rig.joints[0]).zero_deg == pytest.approx(3, abs=1.5)
    evaluation_rig = load_rig(get_artifact_directory(evaluate(result.run, episodes=1, workspace=lab)) / "rig.yaml")
    assert evaluation_rig.is_twin and evaluation_rig.get_motor(evaluation_rig.joints[0]).zero_deg == pytest.approx(
        3, abs=1.5
    )

    fit = load_fit(Workspace(lab), load_rig(Path(rig)))
    assert fit.source.robot_time_s_by_run_id == {result.run_id: pytest.approx(episodes.robot_time_s)}
    robot_time_s_by_run_id = fit.source.robot_time_s_by_run_id | {"earlier run": 300}
    source = fit.source.model_copy(update={"robot_time_s_by_run_id": robot_time_s_by_run_id})
    save_fit(Workspace(lab), load_rig(Path(rig)), fit.twin, source)

    settings = SHORT_RUN_SETTINGS | {"practice.rounds": 1}
    second_run = train("cube", rig=rig, steps=0, data=[result.dataset], settings=settings, workspace=lab)
    prior_twin = TrainingPlan.load(Workspace(lab).get_run_directory(second_run.run_id) / PLAN_FILE).twin
    assert prior_twin.get_motor(prior_twin.joints[0]).zero_deg == pytest.approx(
        fitted_rig.get_motor(fitted_rig.joints[0]).zero_deg, abs=0.001
    )
    assert (second_run.real_steps, second_run.dataset) == (30, None) and second_run.simulated_steps
    # The data behind the reused fit is counted once, although part of it is also an input dataset.
    assert second_run.initial_fit_run == result.run
    assert second_run.robot_time_s == pytest.approx(episodes.robot_time_s + 300)


def test_run_interrupted_in_simulation_training_resumes_to_identical_weights(lab, monkeypatch):
    parameters = {"preset": "twin-first", "steps": 30, "settings": SHORT_RUN_SETTINGS, "workspace": lab}
    uninterrupted, original_train = train("cube", **parameters), SimulationTrainer.train

    def train_and_interrupt(self, *arguments):
        original_train(self, *arguments)
        if self.round_count == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as error:
        patch.setattr(SimulationTrainer, "train", train_and_interrupt)
        train("cube", **parameters)
    resumed = resume(get_stopped_run_name(error), workspace=lab)
    weights = (
        load_policy(get_artifact_directory(run) / "policy.safetensors").state_dict() for run in (uninterrupted, resumed)
    )
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert resumed.simulated_steps == uninterrupted.simulated_steps


def test_poor_fit_falls_back_to_dyna(lab, tmp_path):
    result = train(
        "valve",
        rig=write_driver_rig_file(tmp_path, "valve", "disc-1"),
        steps=25,
        settings=SHORT_RUN_SETTINGS,
        workspace=lab,
    )
    assert (result.simulated_steps, result.expected_success_rate, get_metrics(result)["twin/share"]) == (0, None, 0)
    settings = load_policy(get_artifact_directory(result) / "policy.safetensors").settings
    assert settings == resolve_settings("dyna", "valve", SHORT_RUN_SETTINGS, {"practice.rounds": 0})
    assert resume(result.run, steps=5, workspace=lab).real_steps == 30


def test_low_torque_limit_stops_run_and_run_resumes(lab, tmp_path, monkeypatch):
    def estimate_success_rate(trainer, posterior, modify_twin=lambda twin: twin):
        return 0.9 if modify_twin(posterior.twin).motion.torque_fraction > 0.3 else 0.2

    monkeypatch.setattr(SimulationTrainer, "estimate_success_rate", estimate_success_rate)
    rig, settings = write_driver_rig_file(tmp_path, "cube", "off-weak"), SHORT_RUN_SETTINGS | {"practice.rounds": 3}
    with pytest.raises(RunStopped, match=r"torque_fraction at 0.31 instead of 0.156.* 90 instead of 20") as error:
        train("cube", rig=rig, steps=45, settings=settings, workspace=lab)
    command = shlex.join(
        ["griplab", "resume", get_stopped_run_name(error), "--rig", "RIG.yaml", "--workspace", str(lab)]
    )
    assert str(error.value).endswith(command)
    assert Workspace(lab).store.open(get_stopped_run_name(error)).read().episodes.steps < 36
    assert resume(get_stopped_run_name(error), workspace=lab).real_steps == 45


def test_seized_valve_stops_run_and_reports_stationary_object(lab, tmp_path, monkeypatch):
    monkeypatch.setattr(sim_training, "INITIAL_MAX_EVALUATIONS", 1)
    rig, settings = write_driver_rig_file(tmp_path, "valve", "seized-1"), SHORT_RUN_SETTINGS | {"practice.rounds": 3}
    with pytest.raises(RunStopped, match=r"The object did not move in 30 steps") as error:
        train("valve", rig=rig, steps=45, settings=settings, workspace=lab)
    data = TrackingClient(Workspace(lab)).repository.find_run(get_stopped_run_name(error)).data
    assert [data.metrics[f"twin/{name}"] for name in ("object_moved", "explained", "share")] == [0, 0, 0]
    assert data.tags["fit_summary"].startswith("the object did not move")


@pytest.mark.parametrize(
    ("servo", "torque_fraction", "expected"),
    [
        ("XL-320", 0.098, [0.15, 0.2, 0.29]),
        ("XL-320", 0.6, [0.9, 1]),
        ("XL330-M077", 0.6, [0.9, 1]),
        ("XL330-M288", 0.4, [0.6, 0.75]),
        ("XL430", 0.238, [0.278]),
        ("XL430", 0.279, []),
        ("XL430", 0.5, []),
    ],
)
def test_advised_torque_stays_within_cap_of_strongest_servo(servo, torque_fraction, expected):
    values = load_rig(get_builtin_rig_path("valve")).model_dump()
    values["fingers"][1]["joints"][0]["servo"], values["motion"]["torque_fraction"] = servo, torque_fraction
    assert list_higher_torque_fractions(GripperSpec.model_validate(values)) == expected


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train gym:Pendulum-v1 --preset twin-first", "has no twin"),
        ("rig fit demo --out fitted.txt", "must name a .yaml file"),
        ("rig fit nowhere.yaml --out fitted.yaml", "Cannot read nowhere.yaml"),
    ],
)
def test_invalid_arguments_are_reported(cli, lab, command, message):
    output = cli(*command.split(), workspace=lab)
    assert output.status == 2 and message in output.err
