"""Twin-first training and `rig fit` on rigs with a model."""

import shutil

import mujoco
import pytest
import torch
from support import TINY_SETTINGS, get_artifact_directory

from griplab.components.errors import RunStopped
from griplab.components.learning import sim_training
from griplab.components.learning.learner import Learner
from griplab.components.learning.sim_training import SimulationTrainer
from griplab.components.rig.demo import DemoModelRig
from griplab.components.rig.spec import get_builtin_rig_path, load_rig
from griplab.flows import fit_rig as fit_rig_module
from griplab.flows.loading import load_policy
from griplab.flows.train import resume, train

SHORT_RUN_SETTINGS = TINY_SETTINGS | {
    "exploration.warmup_steps": 40,
    "task.steps_per_episode": 20,
    "practice.steps_per_turn": 20,
    "practice.reuse_fit": False,
}


@pytest.fixture(autouse=True)
def shorten_identification(monkeypatch):
    monkeypatch.setattr(sim_training, "INITIAL_MAX_EVALUATIONS", 4)
    monkeypatch.setattr(sim_training, "WARM_START_MAX_EVALUATIONS", 1)
    monkeypatch.setattr(sim_training, "EVALUATION_EPISODES", 4)
    monkeypatch.setattr(fit_rig_module, "INITIAL_FIT_EVALUATIONS", 4)
    monkeypatch.setattr(fit_rig_module, "FINAL_FIT_EVALUATIONS", 1)


def get_stopped_run_name(error):
    return error.value.__notes__[-1].split()[-1]


def test_run_trains_between_episodes_logs_its_fit_and_resumes_to_identical_weights(lab, monkeypatch):
    parameters = {"preset": "twin-first", "steps": 80, "settings": SHORT_RUN_SETTINGS, "workspace": lab}
    original_move, original_iteration, events = DemoModelRig.move, Learner.run_iteration, []

    def record_move(*arguments):
        events.append("move")
        return original_move(*arguments)

    def record_iteration(*arguments):
        events.append("iteration")
        return original_iteration(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(DemoModelRig, "move", record_move)
        patch.setattr(Learner, "run_iteration", record_iteration)
        uninterrupted = train("turn", rig="demo", **parameters)
    moves_before_iterations = {
        events[:index].count("move") for index, event in enumerate(events) if event == "iteration"
    }
    assert moves_before_iterations == {40, 60, 80}
    assert uninterrupted.real_steps == 80 and uninterrupted.robot_time_s > 8 and uninterrupted.simulated_steps >= 400
    artifacts = get_artifact_directory(uninterrupted)
    assert load_rig(artifacts / "fitted_rig.yaml").twin.joints["swing1"].damping_factor > 1.1
    assert mujoco.MjModel.from_xml_path(str(artifacts / "fitted_model.xml")).nu == 6

    original_train = SimulationTrainer.train

    def train_and_interrupt(self, *arguments):
        original_train(self, *arguments)
        if self.round_count == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as error:
        patch.setattr(SimulationTrainer, "train", train_and_interrupt)
        train("turn", rig="demo", **parameters)
    resumed = resume(get_stopped_run_name(error), workspace=lab)
    weights = (
        load_policy(get_artifact_directory(run) / "policy.safetensors").state_dict() for run in (uninterrupted, resumed)
    )
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_weak_rig_stops_after_the_excitation(lab, monkeypatch):
    def estimate_success_rate(trainer, posterior, modify_twin=lambda twin: twin):
        gains = (twin.twin.joints["bend1"].gain_factor for twin in (posterior.twin, modify_twin(posterior.twin)))
        return 0.9 if 1.9 * next(gains) < next(gains) else 0.1

    monkeypatch.setattr(SimulationTrainer, "estimate_success_rate", estimate_success_rate)
    with pytest.raises(RunStopped, match=r"too low.* 2 times the servo torque.* 90 instead of 10.*position gain"):
        train("turn", rig="demo", steps=80, settings=SHORT_RUN_SETTINGS, workspace=lab)


def test_rig_fit_writes_a_rig_file_that_finds_its_model_and_an_mjcf(lab, tmp_path):
    shutil.copy(get_builtin_rig_path("turn").with_name("claw.xml"), tmp_path)
    rig_path, output_path = tmp_path / "rig.yaml", tmp_path / "fits" / "fitted.yaml"
    rig_path.write_text(get_builtin_rig_path("turn").read_text() + "driver: griplab.components.rig.demo:DemoModelRig\n")
    output_path.parent.mkdir()
    result = fit_rig_module.fit_rig(rig=str(rig_path), out=output_path, steps=40, workspace=lab)
    rig, fitted = load_rig(rig_path), load_rig(output_path)
    assert (fitted.model, fitted.mjcf, fitted.identity) == ("../claw.xml", rig.mjcf, rig.identity)
    assert (fitted.joints, fitted.motion) == (rig.joints, rig.motion)
    assert result.held_out_steps == 8 and result.after.joints_deg < result.before.joints_deg / 2
    assert "object_friction_factor" in result.unsettled
    model = mujoco.MjModel.from_xml_path(result.model)
    assert model.actuator_delay[0] == pytest.approx(fitted.twin.delay_s, abs=1e-5)
    assert output_path.with_suffix(".png").stat().st_size > 5000
