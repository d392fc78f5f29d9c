"""`resume` on finished runs, and on runs with corrupt or missing datasets."""

import shutil
from copy import deepcopy

import mlflow.pyfunc
import numpy as np
import pytest
import torch
from support import EXAMPLES_DIRECTORY, TINY_SETTINGS, get_artifact_directory, to_set_options

from griplab.components.learning.saving import load_policy, read
from griplab.flows.collect import collect
from griplab.flows.promote import promote
from griplab.flows.train import resume, train
from griplab.flows.workspace import Workspace

SHORT_RUN_SETTINGS = TINY_SETTINGS | {
    "evaluation": {"rounds": 1, "test_episodes": 1},
    "exploration.warmup_steps": 10,
    "task": {"steps_per_episode": 5, "tolerance": 0.01},
}


def read_weights(result):
    """Return copies, since the file is memory-mapped and may be overwritten."""
    return deepcopy(read(get_artifact_directory(result) / "policy.safetensors", "policy").tensors)


def test_resume_extends_finished_run_with_its_data_and_weights(cli, lab, trained, monkeypatch):
    data = collect("valve", 2, "resume-input", settings={"task.steps_per_episode": 5}, workspace=lab)
    original = train(
        "valve", steps=10, data=["resume-input"], init=trained.run, settings=SHORT_RUN_SETTINGS, workspace=lab
    )
    initial_actor = read_weights(original)["actor.weights"]
    resumed = cli("resume", original.run, "--steps", 10, "--json", workspace=lab).json
    assert (resumed["run"], resumed["real_steps"]) == (original.run, data.steps + 20)
    assert 0 < (read_weights(original)["actor.weights"] - initial_actor).abs().max() < 0.02  # Ten Adam steps of 0.001.
    checkpoint = read(Workspace(lab).get_run_directory(original.run_id) / "checkpoint.safetensors", "checkpoint")
    assert checkpoint.tensors["counters"][1] == 1 + data.steps + 20

    monkeypatch.setenv("MLFLOW_TRACKING_URI", original.tracking_uri)
    episodes = Workspace(lab).store.open("resume-input").read().episodes
    action = mlflow.pyfunc.load_model(resumed["model_uri"]).predict(
        np.hstack([episodes.observations, episodes.goals])[:1]
    )
    policy = load_policy(get_artifact_directory(original) / "policy.safetensors")
    np.testing.assert_array_equal(action[0], policy.act(episodes.observations[0], episodes.goals[0]))


def test_resume_of_registered_policy_branches_into_new_run(lab):
    original = train(
        "gym:toy_envs:AsymmetricBounds-v0",
        steps=15,
        settings=TINY_SETTINGS | {"exploration.warmup_steps": 10},
        workspace=lab,
    )
    promote(original.run, episodes=5, workspace=lab)
    expected_weights = read_weights(original)
    resumed = resume(original.run, steps=5, workspace=lab)
    assert resumed.run != original.run and resumed.real_steps == 20
    torch.testing.assert_close(read_weights(original), expected_weights, atol=0, rtol=0)
    assert Workspace(lab).store.open(original.run).read().episodes.steps == 15


def test_resume_accepts_repaired_dataset_and_rejects_missing_dataset(cli, lab):
    store = Workspace(lab).store
    for _ in range(2):
        collect("valve", 1, "repairable", settings={"task.steps_per_episode": 5, "task.tolerance": 0.01}, workspace=lab)
    settings = SHORT_RUN_SETTINGS | {"evaluation": {"rounds": 2, "test_episodes": 0, "progress_episodes": 0}}
    run = train("valve", steps=20, data=["repairable"], settings=settings, workspace=lab).run
    for name in (run, "repairable"):
        min(store.get_directory(name).glob("*.h5")).write_bytes(b"truncated")
        output = cli("resume", run, "--steps", 5, workspace=lab)
        assert output.status == 2 and f"dataset verify {name}" in output.err
        assert cli("dataset", "repair", name).status == 0
    result = resume(run, steps=5, workspace=lab)
    assert result.real_steps == 5 + 10 + 5
    assert store.open(run).read().numbers.tolist() == [2, 3, 4]

    shutil.rmtree(store.get_directory(run))
    output = cli("resume", run, "--steps", 5)
    assert (
        output.status == 2 and "cannot be resumed without its dataset" in output.err and run not in store.list_names()
    )


@pytest.mark.parametrize("command", ["train {task} --data {run} --steps 0", "train-offline {run} --task {task}"])
def test_new_task_trains_offline_on_existing_dataset(cli, lab, trained, command, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES_DIRECTORY)
    monkeypatch.setattr("griplab.flows.steps.plan.MIN_OFFLINE_ITERATIONS", 1)
    dataset_names, task = Workspace(lab).store.list_names(), "valve_tasks:To90"
    result = cli(
        *command.format(run=trained.run, task=task).split(), "--json", *to_set_options(TINY_SETTINGS), workspace=lab
    ).json
    assert (result["task"], result["real_steps"], result["test_episodes"]) == (task, 90, 2)
    assert Workspace(lab).store.list_names() == dataset_names
