"""The records of a training run in MLflow, Prefect and the workspace."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from mlflow import MlflowClient
from PIL import Image
from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter, LogFilter
from support import PROJECT_ROOT, TINY_SETTINGS, get_artifact_directory, to_set_options, wait_until

from griplab.components.errors import RunStopped
from griplab.components.evaluation.episodes import run_evaluation_episodes
from griplab.components.learning.saving import load_policy
from griplab.components.rig.spec import get_builtin_rig_path, load_rig
from griplab.components.settings import Settings
from griplab.components.tasks.catalog import open_environment
from griplab.components.tasks.rendering import GOAL_COLOR
from griplab.flows.engine.client import flush_prefect
from griplab.flows.engine.flow import prepare_flow
from griplab.flows.presets import flatten_settings
from griplab.flows.train import train
from griplab.flows.workspace import Workspace


def test_mlflow_run_has_settings_provenance_inputs_and_metrics_by_real_step(trained, lab):
    client = MlflowClient(trained.tracking_uri)
    run = client.get_run(trained.run_id)
    assert run.info.status == "FINISHED"
    assert set(flatten_settings(Settings().model_dump())) < set(run.data.params)
    assert (run.data.params["td3.batch_size"], run.data.params["seed"]) == ("16", "0")
    assert {"version.torch", "version.mujoco", "twin_version"} < set(run.data.tags)
    if (PROJECT_ROOT / ".git").exists():
        assert len(run.data.tags["mlflow.source.git.commit"]) >= 40
    snapshot = Workspace(lab).store.open(trained.dataset).read()
    assert [entry.dataset.digest for entry in run.inputs.dataset_inputs] == [snapshot.digest]
    assert trained.real_steps == snapshot.episodes.steps == 90
    assert trained.robot_time_s == pytest.approx(snapshot.episodes.robot_time_s)

    def get_metric_steps(key):
        return [point.step for point in client.get_metric_history(trained.run_id, key)]

    assert get_metric_steps("collect/return") == np.cumsum(snapshot.episodes.lengths).tolist()
    for key in ("td3/critic_loss", "model/loss", "imagination/reward", "model/error/valve_deg", "test/success_rate"):
        assert get_metric_steps(key)[-1] == 90


def test_artifacts_are_readable_and_contain_no_pickle(trained, lab):
    artifact_directory = get_artifact_directory(trained)
    assert load_rig(artifact_directory / "rig.yaml") == load_rig(get_builtin_rig_path("valve"))
    assert json.loads((artifact_directory / "synthetic_rollouts.json").read_text())["synthetic"] is True
    assert all(
        Image.open(artifact_directory / name).width > 500 for name in ("learning_curve.png", "model_accuracy.png")
    )
    video = Image.open(artifact_directory / "test_episodes.gif")
    assert video.n_frames > 50
    assert (np.abs(np.array(video.convert("RGB"), dtype=int) - GOAL_COLOR).max(axis=-1) < 12).sum() > 100
    assert not [path for path in lab.rglob("*") if path.suffix in (".pkl", ".pt", ".pth")]


def assert_logged_model_reproduces_actions(result, directory):
    policy = load_policy(get_artifact_directory(result) / "policy.safetensors")
    episodes = run_evaluation_episodes(open_environment(policy.problem), policy, result.test_episodes, seed=0)
    assert episodes.returns.mean() == result.mean_return
    np.save(directory / "rows.npy", np.hstack([episodes.observations, episodes.goals])[episodes.observation_rows])
    script = (
        "import sys, mlflow, numpy; mlflow.set_tracking_uri(sys.argv[1]);"
        "numpy.save('actions.npy', mlflow.pyfunc.load_model(sys.argv[2]).predict(numpy.load('rows.npy')))"
    )
    subprocess.run([sys.executable, "-c", script, result.tracking_uri, result.model_uri], cwd=directory, check=True)
    assert np.array_equal(np.load(directory / "actions.npy"), episodes.actions)


def test_logged_model_reproduces_evaluation_actions(trained, tmp_path):
    assert_logged_model_reproduces_actions(trained, tmp_path)


def test_example_task_trains_and_its_model_loads_in_another_process(lab, tmp_path):
    shutil.copy(PROJECT_ROOT / "docs/examples/cube_twist.py", lab)
    result = train("cube_twist:CubeTwist", steps=60, settings=TINY_SETTINGS, workspace=lab)
    episodes = Workspace(lab).store.open(result.dataset).read().episodes
    error = np.abs((episodes.goals[:, 0] - episodes.observations[:, -1] + 180) % 360 - 180)[
        episodes.observation_rows + 1
    ]
    np.testing.assert_allclose(episodes.rewards, 200 * (error <= 5) - 2 * error, atol=1e-3)
    assert_logged_model_reproduces_actions(result, tmp_path)


def test_prefect_records_flow_run_tasks_and_round_summary(trained):
    flow_run_id = MlflowClient(trained.tracking_uri).get_run(trained.run_id).data.tags["prefect.flow_run_id"]
    flush_prefect()
    with get_client(sync_client=True) as client:
        assert client.read_flow_run(flow_run_id).state.is_completed()

        def get_completed_tasks():
            task_runs = client.read_task_runs(flow_run_filter=FlowRunFilter(id={"any_": [flow_run_id]}))
            return {task.name.partition(":")[0]: task for task in task_runs if task.state.is_completed()}

        wait_until(lambda: {"Round 2 of 3", "Round 3 of 3", "Final evaluation"} <= get_completed_tasks().keys())
        last_round = get_completed_tasks()["Round 3 of 3"]
        assert last_round.name.endswith("collect, train world model, generate rollouts, train TD3")
        assert [upstream.id for upstream in last_round.task_inputs["wait_for"]] == [
            get_completed_tasks()["Round 2 of 3"].id
        ]
        assert f"Score: {trained.score}." in client.read_flow_run(flow_run_id).state.message
        log_records = wait_until(lambda: client.read_logs(LogFilter(task_run_id={"any_": [last_round.id]})))
        phases = r"collection .*, world model training .*\(loss .*, rollouts .*, TD3 .*\(critic loss .*"
        assert re.fullmatch(rf"Round 3 of 3 took .*: {phases} Done: 90 of 90 steps\.", log_records[-1].message)


def test_json_output_is_one_object_when_task_prints(cli, lab):
    output = cli(
        "train",
        "gym:toy_envs:AsymmetricBounds-v0",
        "--steps",
        50,
        "--json",
        *to_set_options(TINY_SETTINGS),
        workspace=lab,
    )
    assert (output.json["success_rate"], output.json["real_steps"]) == (None, 50)
    assert output.json["mean_return"] < 0 and "chatty" in output.err


def test_non_finite_loss_stops_run_and_preserves_dataset(lab, cli):
    with pytest.raises(RunStopped, match="no longer a finite number"):
        train("gym:toy_envs:RewardOverflow-v0", steps=200, settings=TINY_SETTINGS, workspace=lab)
    latest_run = cli("runs", "--json", workspace=lab).json["runs"][0]
    assert latest_run["status"] == "FAILED"
    assert Workspace(lab).store.open(latest_run["run"]).read().episodes.steps >= 60


def test_gym_environment_is_validated_once(lab, caplog):
    prepare_flow(train, "gym:toy_envs:PartialReward-v0", workspace=lab)
    assert caplog.text.count("is not the whole reward") == 1
