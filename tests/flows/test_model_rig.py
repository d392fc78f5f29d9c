"""The commands and the Python interface on a rig with `model:`, whose model file no longer exists."""

import json

import gymnasium
import mlflow.pyfunc
import numpy as np
import onnxruntime
import pytest
from gymnasium.utils.env_checker import check_env
from support import TINY_SETTINGS, build_problem
from support.processes import write_yaml
from torch.utils.data import DataLoader

import griplab.components.tasks.env  # noqa: F401 - registers the environments
from griplab.flows.evaluate import evaluate
from griplab.flows.loading import load_dataset, load_policy
from griplab.flows.play import play
from griplab.flows.study.results import read_conditions
from griplab.flows.tracking.artifacts import POLICY_FILE, write_mlflow_model
from griplab.flows.tracking.client import TrackingClient
from griplab.flows.train import resume, train
from griplab.flows.workspace import Workspace

STEPS = 80
SETTINGS = TINY_SETTINGS | {"evaluation.rounds": 1, "evaluation.test_episodes": 1, "look_ahead.candidates": 0}


@pytest.fixture(scope="module")
def model_run(lab, tmp_path_factory):
    directory, rig = tmp_path_factory.mktemp("claw"), build_problem("turn").rig
    (model_path := directory / "claw.xml").write_text(rig.mjcf)
    values = rig.model_dump(mode="json", exclude={"mjcf"}) | {"name": "own-claw", "model": model_path.name}
    rig_path = write_yaml(directory / "rig.yaml", values)
    result = train("turn", "dyna", str(rig_path), steps=STEPS, settings=SETTINGS, workspace=lab)
    model_path.unlink()
    return result


@pytest.mark.parametrize(("name", "raw"), [("griplab/Turn-v0", True), ("griplab/Push-v0", False)])
def test_environments_pass_check_env(name, raw):
    with gymnasium.make(name, raw=raw, render_mode="rgb_array") as env:
        check_env(env.unwrapped)


def test_load_dataset_returns_the_stored_sensors(model_run, lab):
    transitions = load_dataset(model_run.dataset, "turn", workspace=lab)
    stored_loads = Workspace(lab).store.open(model_run.dataset).read([1]).episodes.sensors["servo_load"]
    assert stored_loads.any()
    np.testing.assert_array_equal(transitions.sensors["servo_load"][transitions.episode == 1], stored_loads[:-1])
    np.testing.assert_array_equal(transitions.next_sensors["servo_load"][transitions.episode == 1], stored_loads[1:])
    batch = next(iter(DataLoader(transitions, batch_size=8)))
    assert batch["next_sensors"]["servo_load"].shape == batch["action"].shape


def test_exported_policies_command_the_goals_of_the_environment(model_run, lab, cli, tmp_path):
    for name in ("policy.onnx", POLICY_FILE):
        assert cli("export", model_run.run, tmp_path / name, workspace=lab).status == 0
    policy, session = load_policy(tmp_path / POLICY_FILE), onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    write_mlflow_model(tmp_path / "model", tmp_path / POLICY_FILE, policy.problem.spec)
    logged_model, joint_count = mlflow.pyfunc.load_model(str(tmp_path / "model")), len(metadata["joint_names"])
    assert logged_model.metadata.metadata["relative_actions"] and metadata["relative_actions"]
    with gymnasium.make("griplab/Turn-v0") as env:
        observation, info = env.reset(seed=0)
        goal = observation["desired_goal"]
        for _ in range(5):
            measurement = info["measurement"]
            (action,) = session.run(["action"], {"observation": measurement[None], "goal": goal[None]})[0]
            np.testing.assert_allclose(policy.act(measurement, goal), action, atol=1e-3)
            np.testing.assert_allclose(logged_model.predict(np.append(measurement, goal)[None])[0], action, atol=1e-3)
            goals_deg = measurement[:joint_count] + action * metadata["action_high"]
            goals_deg = np.clip(goals_deg, metadata["joint_low_deg"], metadata["joint_high_deg"])
            info = env.step(action)[-1]
            np.testing.assert_allclose(info["measurement"][joint_count : 2 * joint_count], goals_deg, atol=1e-3)


def test_archive_is_usable_in_another_workspace(model_run, lab, cli, tmp_path):
    assert cli("export", model_run.run, tmp_path / "run.zip", workspace=lab).status == 0
    (workspace := tmp_path / "other").mkdir()
    assert cli("import", tmp_path / "run.zip", workspace=workspace).status == 0
    evaluation = evaluate(model_run.run, episodes=1, workspace=workspace)
    assert evaluation.mean_return == pytest.approx(model_run.mean_return)
    assert play(model_run.run, goal=[150], workspace=workspace).goals[0].goal == [150]
    assert resume(model_run.run, steps=5, workspace=workspace).real_steps == STEPS + 5


def test_report_conditions_hold_a_digest_of_the_model(model_run, lab):
    tracker = TrackingClient(Workspace(lab))
    record = tracker.repository.find_run(model_run.run)
    parameters = read_conditions(tracker, record, record).parameters
    assert len(parameters["model"]) == 8
    assert not any("<mujoco" in value for value in [*parameters.values(), *record.data.params.values()])


def test_paper_preset_is_rejected(lab, cli):
    output = cli("train", "turn", "--preset", "paper-mbrl", workspace=lab)
    assert output.status == 2 and "has no markers" in output.err
