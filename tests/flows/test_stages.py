"""Each pipeline stage through the CLI, in the sequences that the docs describe."""

import socket

import numpy as np
import pytest
import torch
from mlflow import MlflowClient
from support import (
    EXAMPLES_DIRECTORY,
    TINY_SETTINGS,
    build_problem,
    collect_random_episodes,
    get_artifact_directory,
    to_set_options,
)

from griplab.components.angles import wrap_deg
from griplab.components.config import to_yaml
from griplab.components.learning.saving import read
from griplab.components.rig.gripper_spec import Symmetry
from griplab.components.rig.spec import get_builtin_rig_path, load_rig
from griplab.components.store.episodes import Origin
from griplab.flows.collect import collect
from griplab.flows.offline import train_offline, train_policy
from griplab.flows.train import train
from griplab.flows.workspace import Workspace
from griplab.flows.world_model import fit_model, imagine

TINY_OPTIONS = to_set_options(TINY_SETTINGS)


def read_weights(result, name="policy"):
    return read(get_artifact_directory(result) / f"{name}.safetensors", name.replace("_", " ")).tensors


@pytest.fixture(scope="module")
def dataset_name(lab):
    return collect("valve", 4, "night one", workspace=lab).dataset


@pytest.fixture(scope="module")
def model(lab, dataset_name):
    return fit_model([dataset_name], updates=20, settings=TINY_SETTINGS, workspace=lab)


def test_collect_appends_episodes_with_new_goals(cli, lab, trained):
    first = cli("collect", "valve", "--episodes", 2, "--into", "twice", "--json", workspace=lab).json
    output = cli("collect", "valve", "--episodes", 1, "--into", "twice", "--policy", trained.run)
    assert (first["episodes"], first["steps"], output.status) == (2, 40, 0)
    assert "griplab dataset info twice" in output.out
    stored = Workspace(lab).store.open("twice").read()
    assert len(np.unique(stored.episodes.goals)) == 3
    assert [origin.policy for origin in stored.origins] == ["random", trained.run]


def test_fit_model_prints_errors_with_persistence_baseline(cli, lab, dataset_name):
    output = cli("fit-model", dataset_name, "--updates", 5, *TINY_OPTIONS, workspace=lab)
    assert all(text in output.out for text in ("Persistence", "finger 1 tip x mm", "valve deg", "20 of 80 steps"))


def test_synthetic_dataset_is_accepted_only_by_train_policy(cli, lab, dataset_name, model, trained):
    arguments = ["--model", model.run, "--into", "rollouts", "--policy", trained.run, "--rollouts", 30, "--json"]
    imagine_result = cli("imagine", dataset_name, *arguments, "--set", "imagination.length=2", workspace=lab).json
    assert (imagine_result["episodes"], imagine_result["synthetic"]) == (30, True) and 30 < imagine_result[
        "steps"
    ] <= 60
    assert Workspace(lab).store.open("rollouts").synthetic
    result = cli("train-policy", "rollouts", dataset_name, "--updates", 10, "--json", *TINY_OPTIONS).json
    assert result["real_steps"] == 80
    for command in (
        ["fit-model", "rollouts"],
        ["train-offline", "rollouts"],
        ["train", "valve", "--data", "rollouts"],
        ["collect", "valve", "--episodes", 1, "--into", "rollouts"],
        ["imagine", "rollouts", "--model", model.run, "--into", "nested rollouts"],
    ):
        output = cli(*command)
        assert output.status == 2 and "synthetic" in output.err


def test_imagine_uses_uniform_actions_without_policy(lab, dataset_name, model):
    imagine(dataset_name, model.run, "random rollouts", rollouts=200, workspace=lab)
    actions = Workspace(lab).store.open("random rollouts").read().episodes.actions
    assert actions.std() == pytest.approx(3**-0.5, abs=0.03)


def test_train_policy_keeps_world_model_frozen(lab, dataset_name, model):
    result = train_policy([dataset_name], model=model.run, updates=10, settings=TINY_SETTINGS, workspace=lab)
    assert torch.equal(read_weights(result)["model.weights"], read_weights(model, "world_model")["model.weights"])
    assert MlflowClient(result.tracking_uri).get_run(result.run_id).data.metrics["td3/imagined_share"] > 0


def test_stages_relabel_dataset_for_another_task(cli, lab, dataset_name, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES_DIRECTORY)
    task = ("--task", "valve_tasks:Spin", "--json")
    model_run = cli("fit-model", dataset_name, "--updates", 20, *task, *TINY_OPTIONS, workspace=lab).json["run"]
    assert (
        cli("imagine", dataset_name, "--model", model_run, "--into", "spins", "--rollouts", 20, *task).json["episodes"]
        == 20
    )
    spins = Workspace(lab).store.open("spins").read().episodes
    angles_deg = spins.observations[:, -1]
    rotations_deg = wrap_deg(angles_deg[spins.observation_rows + 1] - angles_deg[spins.observation_rows])
    assert spins.goals.size == 0 and spins.rewards == pytest.approx(rotations_deg, abs=1e-3) and rotations_deg.any()
    result = cli(
        "train-policy", dataset_name, "spins", "--model", model_run, "--updates", 10, *task, *TINY_OPTIONS
    ).json
    assert (result["task"], result["real_steps"], result["success_rate"]) == ("valve_tasks:Spin", 80, None)


def test_evaluate_reproduces_final_evaluation_and_accepts_id_prefix(cli, lab, trained):
    for reference in (trained.run, trained.run_id[:10]):
        result = cli("evaluate", reference, "--episodes", 2, "--json", workspace=lab).json
        assert (result["mean_return"], result["real_steps"]) == (trained.mean_return, 90)
    lenient_output = cli("evaluate", trained.run, "--episodes", 3, "--set", "task.tolerance=180")
    assert "3/3 on the twin (simulated); 95 % interval 29-100 %" in lenient_output.out


def test_train_offline_logs_lineage_and_creates_no_dataset(lab, dataset_name):
    store = Workspace(lab).store
    store.open(dataset_name).exclude([2])
    before = store.list_names()
    result = train_offline([dataset_name], updates=10, settings=TINY_SETTINGS, workspace=lab)
    store.open(dataset_name).include([2])
    assert (result.real_steps, result.scored_on, store.list_names()) == (60, "twin", before)
    (lineage,) = (get_artifact_directory(result) / "datasets").iterdir()
    assert '"numbers": "0-1, 3"' in lineage.read_text()


def test_train_offline_without_simulation_reports_no_score(cli, lab):
    problem = build_problem("gym:toy_envs:Coin-v0")
    layout = problem.layout.model_copy(update={"task": "gym:Elsewhere-v0"})
    Workspace(lab).store.create("foreign", layout).append(collect_random_episodes(problem, 3), Origin())
    output = cli("train-offline", "foreign", "--updates", 4, *TINY_OPTIONS, workspace=lab)
    assert output.status == 0 and "not scored: there is no simulation of gym:Elsewhere-v0" in output.out


def test_offline_data_replaces_warmup(lab, dataset_name):
    result = train("valve", steps=5, data=[dataset_name], settings=TINY_SETTINGS, workspace=lab)
    assert result.real_steps == 85
    assert Workspace(lab).store.open(result.dataset).read().episodes.steps == 5


def test_init_loads_weights_normalizers_and_layer_sizes(lab, trained):
    settings_without_sizes = {
        key: value for key, value in TINY_SETTINGS.items() if not key.endswith(("hidden", "members"))
    }
    low_learning_rates = {
        "td3": {"actor_learning_rate": 1e-9, "critic_learning_rate": 1e-9},
        "model.learning_rate": 1e-9,
    }
    result = train(
        "valve", steps=50, seed=4, init=trained.run, settings=settings_without_sizes | low_learning_rates, workspace=lab
    )
    for name in ("actor.weights", "critics.weights", "model.weights", "model.targets.scale"):
        torch.testing.assert_close(read_weights(result)[name], read_weights(trained)[name], atol=1e-6, rtol=0)


def test_init_accepts_mirrored_policy_on_rig_without_mirror_symmetry(lab, trained, tmp_path):
    rig = load_rig(get_builtin_rig_path("valve")).model_copy(update={"symmetry": Symmetry(object_turns=4)})
    (path := tmp_path / "rig.yaml").write_text(to_yaml(rig))
    settings = TINY_SETTINGS | {"model.learning_rate": 1e-9, "evaluation.rounds": 1}
    result = train("valve", rig=str(path), steps=50, init=trained.run, settings=settings, workspace=lab)
    torch.testing.assert_close(
        read_weights(result)["model.weights"], read_weights(trained)["model.weights"], atol=1e-6, rtol=0
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train vlave", "Unknown task 'vlave'. Did you mean 'valve'?"),
        ("train nowhere:Task", "Cannot import the task"),
        ("train json:JSONDecoder", "not a subclass of griplab"),
        ("train gym:Nothing-v0", "Cannot make the task"),
        ("train gym:CartPole-v1", "continuous actions"),
        ("train valve --preset dina", "Did you mean 'dyna'?"),
        ("train valve --set td3.batchsize=8", "Did you mean 'td3.batch_size'?"),
        ("train valve --set td3.discount=1.5", "td3.discount: must be less than 1 (got 1.5). Decrease it."),
        ("train valve --set td3.tau=.nan", "td3.tau"),
        ("train valve --set td3.tau", "KEY=VALUE"),
        ("train valve --set model.updates_per_step=0", "need model.updates_per_step above 0"),
        ("train valve --steps 30", "would end before learning starts"),
        ("train valve --preset paper-mfrl --steps 2500", "takes up to 10000"),
        ("train valve --steps 0", "nothing to learn from"),
        ("train valve --set model.members=64 --set model.batch_size=65536", "Lower model.members, model.batch_size"),
        ("train valve --set td3.batch_size=65536 --set td3.updates_per_step=1000", "Lower td3.batch_size"),
        ("train valve --set imagination.rollouts_per_step=100000 --set imagination.length=100", "Lower imagination"),
        ("train valve --steps=-1", "steps: must be at least 0"),
        ("train valve --steps many", "many"),
        ("train valve --steps 200 --episodes 5", "not both"),
        ("train valve --seed=-1", "seed: must be at least 0"),
        ("train valve --rig missing.yaml", "Cannot read missing.yaml"),
        ("train valve --init {run} --set td3.hidden=[8]", "was trained with td3.hidden=[16, 16]"),
        ("train-offline {run} --init {run} --set td3.shaping=false", "was trained with td3.shaping=true"),
        ("train valve --init {run} --set view=markers", "was trained with view=joints"),
        ("train cube --data {run}", "its object.kind is 'valve', not 'cube'"),
        ("evaluate nobody", "There is no run 'nobody'"),
        ("evaluate {run} --set td3.tau=0.1", "has no effect here"),
        ("resume {run}", "has finished"),
        ("collect cube --episodes 1 --into x --policy {run}", "its task is 'valve', not 'cube'"),
        ("fit-model nothing", "There is no dataset 'nothing'"),
        ("fit-model {run} --preset td3", "has no world model"),
        ("imagine {run} --model {run} --into {run}", "never overwritten"),
        ("frobnicate", "frobnicate"),
    ],
)
def test_invalid_input_prints_one_error_and_has_no_side_effects(cli, lab, trained, arguments, message):
    client, store = MlflowClient(trained.tracking_uri), Workspace(lab).store

    def get_workspace_state():
        return store.list_names(), len(client.search_runs([client.get_run(trained.run_id).info.experiment_id]))

    before = get_workspace_state()
    output = cli(*arguments.format(run=trained.run).split(), workspace=lab)
    assert (output.status, output.out) == (2, "")
    assert message in output.err and output.err.count("\n") == 1
    assert get_workspace_state() == before


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("experiment: [", "mlflow.yaml, line 1 is not valid YAML"),
        ("experimnet: x", "Did you mean 'experiment'?"),
        ("tracking_uri: runs", "tracking_uri: expected a server"),
        ("tracking_uri: http://me:secret@127.0.0.1:{port}", "Cannot reach the tracking server http://127.0.0.1:"),
    ],
)
def test_invalid_mlflow_yaml_is_rejected_before_training(cli, tmp_path, content, message):
    with socket.socket() as unlistened_socket:
        unlistened_socket.bind(("127.0.0.1", 0))
        (tmp_path / "mlflow.yaml").write_text(content.format(port=unlistened_socket.getsockname()[1]))
        output = cli("train", "valve", workspace=tmp_path)
    assert output.status == 2 and message in output.err and "secret" not in output.err
    assert not (tmp_path / "datasets").exists()
