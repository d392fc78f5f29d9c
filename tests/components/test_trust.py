"""The import policy for tasks that are named in policy files and datasets."""

import json
import shutil
import sys
from dataclasses import replace

import mlflow.pyfunc
import numpy as np
import pytest
from support import TINY_SETTINGS, build_learner, collect_random_episodes

from griplab.components import trust
from griplab.components.errors import UserError
from griplab.components.learning.saving import read, save_policy, write_weights
from griplab.components.replay.selection import get_recorded_spec
from griplab.components.tasks.catalog import make_origin, make_problem
from griplab.flows.collect import collect
from griplab.flows.loading import load_dataset, load_policy
from griplab.flows.tracking.artifacts import write_mlflow_model
from griplab.flows.workspace import Workspace

MODULE = "third_party_tasks"
SOURCE = """
import gymnasium
from griplab.components.tasks.task import ValveTask

class Turn(ValveTask):
    pass

gymnasium.register("Swing-v0", "gymnasium.envs.classic_control:PendulumEnv", max_episode_steps=5)
"""
TASKS = [f"{MODULE}:Turn", f"gym:{MODULE}:Swing-v0"]
UNTRUSTED_MESSAGE = "imports no code that only a stored file names"
pytestmark = pytest.mark.filterwarnings("ignore:.*Overriding environment")


def reset_imports():
    """Return to the state of a new process."""
    sys.modules.pop(MODULE, None)
    trust._trusted.clear()
    trust._workspaces.clear()


@pytest.fixture(autouse=True)
def module_file(tmp_path, monkeypatch):
    """A module that is importable, and outside the workspace."""
    path = tmp_path / "site-packages" / f"{MODULE}.py"
    path.parent.mkdir()
    path.write_text(SOURCE)
    monkeypatch.syspath_prepend(path.parent)
    monkeypatch.setattr(trust, "_trusted", set())
    monkeypatch.setattr(trust, "_workspaces", {})
    yield path
    sys.modules.pop(MODULE, None)


@pytest.fixture(params=TASKS)
def task(request, tmp_path):
    """A task, with its dataset `copied` and its `policy.safetensors` in the workspace `tmp_path`."""
    policy = build_learner(request.param, TINY_SETTINGS).policy
    save_policy(tmp_path / "policy.safetensors", policy)
    dataset = Workspace(tmp_path).store.open_or_create("copied", policy.problem.layout)
    dataset.append(collect_random_episodes(policy.problem, 2), make_origin(policy.problem, "", "random"))
    reset_imports()
    return request.param


def test_stored_task_is_not_imported(task, tmp_path, cli):
    with pytest.raises(UserError, match=UNTRUSTED_MESSAGE):
        load_policy(tmp_path / "policy.safetensors", workspace=tmp_path)
    for command in ("train-offline", "fit-model"):
        output = cli(command, "copied", workspace=tmp_path)
        assert output.status == 2 and UNTRUSTED_MESSAGE in output.err
    if not task.startswith("gym:"):
        with pytest.raises(UserError, match=UNTRUSTED_MESSAGE):
            get_recorded_spec(Workspace(tmp_path).store.open("copied").read())
        assert len(load_dataset("copied", "valve", workspace=tmp_path))
    assert len(load_dataset("copied", workspace=tmp_path))
    assert MODULE not in sys.modules


@pytest.mark.parametrize("trust_source", ["argument", "trusted.txt", "workspace file", "plan"])
def test_task_is_imported_when_trusted(task, trust_source, module_file, tmp_path):
    workspace = Workspace(tmp_path)
    if trust_source == "argument":
        load_dataset("copied", task, workspace=tmp_path)
    elif trust_source == "trusted.txt":
        (workspace.make_state_directory() / "trusted.txt").write_text(task)
    elif trust_source == "workspace file":
        shutil.move(module_file, tmp_path)
    else:
        plan = {"problem": {"layout": {"task": task}}}
        (workspace.make_state_directory("runs", "1") / "plan.json").write_text(json.dumps(plan))
    assert load_policy(tmp_path / "policy.safetensors", workspace=tmp_path).problem.has_simulation
    assert MODULE in sys.modules


@pytest.mark.parametrize("name", ["script:Turn", "gym:script:Swing-v0", "random:Turn"])
def test_workspace_script_is_not_imported_as_a_task(name, tmp_path):
    (tmp_path / f"{name.split(':')[-2]}.py").write_text("make('Swing-v0')\nraise AssertionError('imported')")
    Workspace(tmp_path)
    with pytest.raises(UserError, match=UNTRUSTED_MESSAGE):
        trust.check_trusted(name, "task")


def test_run_records_its_task_and_legacy_run_is_trusted_by_tag(lab):
    collect(TASKS[0], into="third-party", episodes=1, workspace=lab)
    assert TASKS[0] in trust.read_trusted_names(lab)
    other_names = [name for name in trust.read_trusted_names(lab) if name != TASKS[0]]
    (lab / trust.TRUSTED_FILE).write_text("\n".join(other_names))
    reset_imports()
    # The metadata backup of a run of 0.4.0.
    record = Workspace(lab).make_state_directory("mlflow", "mlflow-records") / ".old.json"
    snapshot = Workspace(lab).store.open("third-party").read()
    record.write_text(json.dumps({"tags": {"stage": "collect", "task": TASKS[0]}}))
    try:
        assert make_problem(get_recorded_spec(snapshot)).layout.task == TASKS[0]
    finally:
        record.unlink()


@pytest.mark.parametrize("tags", [{"stage": "replay"}, {"stage": "train", "imported": "true"}])
def test_task_tag_copied_from_file_is_not_trusted(tags, tmp_path):
    record = Workspace(tmp_path).make_state_directory("mlflow", "mlflow-records") / "1.json"
    record.write_text(json.dumps({"tags": tags | {"task": TASKS[0]}}))
    with pytest.raises(UserError, match=UNTRUSTED_MESSAGE):
        trust.check_trusted(TASKS[0], "task")


def test_mlflow_model_trusts_only_its_own_task(task, tmp_path):
    path = tmp_path / "policy.safetensors"
    saved = read(path, "policy")
    layout = saved.problem.layout
    write_mlflow_model(tmp_path / "model", path, saved.problem)
    reset_imports()
    model = mlflow.pyfunc.load_model(str(tmp_path / "model"))
    rows = np.ones((1, layout.observation_size + layout.goal_size), np.float32)
    assert model.predict(rows).shape == (1, layout.action_size)
    other_problem = saved.problem.model_copy(update={"layout": layout.model_copy(update={"task": "tabnanny:Task"})})
    write_weights(path, "policy", replace(saved, problem=other_problem))
    with pytest.raises(UserError, match=UNTRUSTED_MESSAGE):
        load_policy(path, workspace=tmp_path)
