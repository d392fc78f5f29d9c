"""Custom learners and custom world models."""

import sys

import pytest
import torch
from mlflow import MlflowClient
from support import EXAMPLES_DIRECTORY, TINY_SETTINGS, build_learner, collect_random_episodes, get_artifact_directory

from griplab.components import trust
from griplab.components.custom import CustomModel, Forecast
from griplab.components.errors import UserError
from griplab.components.learning.saving import load_model, load_policy
from griplab.components.world_model.accuracy import measure_accuracy
from griplab.flows.evaluate import evaluate
from griplab.flows.train import resume, train
from griplab.flows.workspace import Workspace

INVALID_LEARNERS_SOURCE = """
import torch
from griplab.components.custom import CustomLearner

class MissingAct(CustomLearner):
    def remember(self, steps, episode): pass
    def learn(self): pass
    def state_dict(self): return {"weight": WEIGHT}

class UnbatchedAction(MissingAct):
    def act(self, state, goal, exploring): return torch.zeros(4)

class CopiedState(UnbatchedAction):
    def state_dict(self): return {"weight": WEIGHT.clone()}

class RaisingAct(MissingAct):
    def act(self, state, goal, exploring): return 1 / 0

WEIGHT = torch.zeros(1)
"""


@pytest.fixture(autouse=True)
def add_examples_to_path(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES_DIRECTORY)


def test_sac_example_trains_deterministically_and_reloads(lab):
    pytest.importorskip("stable_baselines3")
    settings = TINY_SETTINGS | {"learner": "sb3_sac:SAC"}
    first, second = (train("valve", steps=60, settings=settings, workspace=lab) for _ in range(2))
    assert first.run.startswith("valve-sac-") and first.mean_return == second.mean_return
    assert evaluate(first.run, 2, workspace=lab).mean_return == first.mean_return
    assert MlflowClient(first.tracking_uri).get_run(first.run_id).data.metrics["learner/loss"] > 0
    assert resume(first.run, steps=3, workspace=lab).real_steps == 63


def test_stored_policy_imports_only_trusted_classes(lab, tmp_path, monkeypatch):
    settings = TINY_SETTINGS | {"model.custom": "small_model:Gaussian", "model.members": 1}
    result = train("valve", steps=60, settings=settings, workspace=lab)
    assert MlflowClient(result.tracking_uri).get_run(result.run_id).data.metrics["td3/imagined_share"] > 0
    monkeypatch.delitem(sys.modules, "small_model")
    monkeypatch.setattr(trust, "_trusted", set())
    Workspace(tmp_path)
    for load, name in ((load_policy, "policy"), (load_model, "world_model")):
        with pytest.raises(UserError, match="imports no code that only a stored file names"):
            load(get_artifact_directory(result) / f"{name}.safetensors")
    assert "small_model" not in sys.modules
    assert evaluate(result.run, 2, workspace=lab).mean_return == result.mean_return


class ConstantDriftModel(CustomModel):
    """Predicts a change of 3 in every state dimension, with a standard deviation of 2."""

    def learn(self, transitions):
        return 0.0

    def predict(self, state, goal, action):
        return Forecast(state + 3, torch.tensor(2.0))

    def state_dict(self):
        return {"placeholder": PLACEHOLDER_WEIGHT}


PLACEHOLDER_WEIGHT = torch.zeros(1)


def test_rollouts_and_accuracy_use_custom_model_prediction():
    learner = build_learner(
        "valve", TINY_SETTINGS, {"model.custom": f"{__name__}:ConstantDriftModel", "imagination.length": 1}
    )
    learner.add_episodes(collect_random_episodes(learner.problem, 2), 0)
    learner.fit_normalizers()
    transitions = learner.sample_rollouts(4000, torch.Generator().manual_seed(0)).steps
    change = learner.problem.difference(transitions.next_state, transitions.state)
    torch.testing.assert_close(change.mean(dim=0), torch.full((5,), 3.0), atol=0.15, rtol=0)
    torch.testing.assert_close(change.std(dim=0), torch.full((5,), 2.0), atol=0.15, rtol=0)
    assert measure_accuracy(learner.policy.model, transitions).uncertainty == "honest"


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("learner=invalid:MissingAct", "must define act"),
        ("learner=invalid:UnbatchedAction", "must return the shape [3, 4], not [4]"),
        ("learner=invalid:CopiedState", "live tensors"),
        ("learner=invalid:RaisingAct", "ZeroDivisionError: division by zero (invalid.py, line"),
        ("model.custom=invalid:UnbatchedAction", "not a subclass of griplab.components.custom.CustomModel"),
        ("learner=absent:Class", "Cannot import the learner"),
    ],
)
def test_invalid_custom_class_is_rejected_before_training(cli, tmp_path, setting, message):
    (tmp_path / "invalid.py").write_text(INVALID_LEARNERS_SOURCE)
    output = cli("train", "valve", "--set", setting, workspace=tmp_path)
    assert output.status == 2 and message in output.err and not (tmp_path / "datasets").exists()
