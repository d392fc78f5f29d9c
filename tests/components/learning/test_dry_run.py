"""Errors in a custom learner, world model or task are detected by the dry run, or reported with their location."""

import random
import sys

import numpy as np
import pytest
import torch
from support import TINY_SETTINGS, build_problem, collect_random_episodes

from griplab.components.errors import RunStopped, UserError
from griplab.components.learning.saving import load_policy, save_policy
from griplab.components.policy.policy import make_policy
from griplab.components.tasks.catalog import describe_problem
from griplab.flows.presets import resolve_settings
from griplab.flows.steps.inputs import validate_user_settings
from griplab.flows.workspace import Workspace

BASE_CLASSES = """
import random, sys, gymnasium, torch
from gymnasium.envs.classic_control import PendulumEnv
from griplab.components.custom import CustomLearner, CustomModel, Forecast
from griplab.components.tasks.task import ValveTask

class Stateful:
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.weight, self.step_count = torch.zeros(2), 0
    def state_dict(self): return {"weight": self.weight}

class Learner(Stateful, CustomLearner):
    def remember(self, steps, episode): self.step_count += len(steps)
    def learn(self): return {"loss": random.random()}
    def act(self, state, goal, exploring): return torch.zeros(len(state), self.problem.layout.action_size)

class Model(Stateful, CustomModel):
    def learn(self, steps): return 0.0
    def predict(self, state, goal, action): return Forecast(state, torch.tensor(1.0))
"""
LOCATION = f"(user_module.py, line {len(BASE_CLASSES.splitlines()) + 2})"
SETTINGS_KEYS = {"Learner": "learner", "Model": "model.custom"}
NAME = "user_module:CustomClass"


@pytest.fixture
def write_class(tmp_path, monkeypatch):
    """Return a function that writes the class NAME, whose `body` starts at LOCATION."""
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda base, body: (tmp_path / "user_module.py").write_text(
        f"{BASE_CLASSES}class CustomClass({base}):\n    {body}\n"
    )
    sys.modules.pop("user_module", None)


def validate_class(base, task="valve", offline_steps=0):
    task, overrides = (task, {SETTINGS_KEYS[base]: NAME}) if base in SETTINGS_KEYS else (NAME, {})
    settings = resolve_settings("dyna", task, TINY_SETTINGS, overrides)
    validate_user_settings(settings, describe_problem(task), offline_steps=offline_steps)
    return settings


@pytest.mark.parametrize(
    ("base", "body", "expected"),
    [
        ("Learner", "def __init__(self): pass", "`__init__`: TypeError"),
        ("Learner", "def remember(self, steps): pass", "`remember`: TypeError"),
        ("Learner", "def learn(self): sys.exit()", "`learn`: SystemExit"),
        ("Learner", "def learn(self): return 0.5", "metrics by name or None, not 0.5"),
        ("Learner", "def learn(self): return {'phase': 'early'}", "the metric 'phase' is 'early', not a number"),
        ("Learner", "def learn(self): torch.ones(2) @ torch.ones(3)", "`learn`: RuntimeError"),
        ("Learner", "def learn(self): random.sample(range(self.step_count), 46)", "`learn`: ValueError"),
        ("Learner", "def act(self, s, g, exploring): return torch.zeros(len(s), 4) / (not exploring)", "is NaN"),
        ("Learner", "def act(self, s, g, exploring): return torch.zeros(len(s), 4).squeeze()", "[1, 4], not [4]"),
        ("Learner", "def state_dict(self): return {'a': self.weight, 'count': 3}", "'count' is int"),
        (
            "Learner",
            "def state_dict(self): return {'a': self.weight[: 1 + bool(self.step_count)]}",
            "shape [2]; the settings require [1]",
        ),
        ("Learner", "def state_dict(self): return {'a': self.weight.expand(3, 2)}", "`state_dict`: RuntimeError"),
        ("Model", "def learn(self, steps): pass", "`learn`: TypeError"),
        ("Model", "def learn(self, steps): return float('nan')", "its loss is nan"),
        ("Model", "def predict(self, s, g, a): return s", "`predict`: AttributeError"),
        ("Model", "def predict(self, s, g, a): return Forecast(s[:, :2], s)", "[3, 5] or [2, 3, 5], not [3, 2]"),
        ("Model", "def predict(self, s, g, a): return Forecast(s, -s.abs() - 1)", "Forecast.std must be within"),
        ("Model", "def predict(self, s, g, a): return Forecast(s * torch.nan, s)", "next_state contains NaN"),
        ("ValveTask", "def __init__(self): pass", "`__init__`: TypeError"),
        ("ValveTask", "def reward(self, error, success): return (-error).sqrt()", "not a finite number"),
        ("ValveTask", "def reward(self, error, success): return (error - 10).sqrt()", "not a finite number"),
        ("ValveTask", "def judge_step(self, step): return 1.0, None", "one reward"),
        ("ValveTask", "def draw_goal(self, pose, rng): sys.exit(0)", "`draw_goal`: SystemExit: 0"),
        ("ValveTask", "def given_goal(self): pass", "`given_goal`: TypeError"),
        ("ValveTask", "def goal_pose(self, pose, goal): return goal", "the shape [3], not [1]"),
        ("ValveTask", "sys.exit()", "Cannot import the task"),
    ],
)
def test_invalid_class_raises_user_error_with_file_and_line(write_class, base, body, expected):
    write_class(base, body)
    with pytest.raises(UserError) as raised:
        validate_class(base)
    assert expected in str(raised.value) and LOCATION in str(raised.value)


@pytest.mark.parametrize("task", ["valve", "gym:Pendulum-v1"])
def test_dry_run_supplies_offline_steps_and_preserves_global_generators(write_class, task):
    write_class("Learner", "def learn(self): random.sample(range(self.step_count), 300)")

    def sample_generators(function):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        function()
        return random.random(), np.random.random(), float(torch.rand(()))

    assert sample_generators(lambda: validate_class("Learner", task, 300)) == sample_generators(lambda: None)


def test_tied_and_bfloat16_weights_survive_save_and_load(write_class, tmp_path):
    write_class("Learner", "def state_dict(self): return {'a': self.weight, 'b': self.weight.view(torch.bfloat16)}")
    policy = make_policy(build_problem("valve"), validate_class("Learner"), seed=0)
    policy.actor.learner.weight += 3
    save_policy(tmp_path / "policy", policy)
    assert load_policy(tmp_path / "policy").actor.learner.weight.tolist() == [3, 3]


def test_evaluate_rejects_stored_policy_with_nan_actions(write_class, lab, tmp_path, cli):
    write_class("Learner", "def act(self, s, g, exploring): return self.weight.sqrt().repeat(len(s), 2)")
    policy = make_policy(build_problem("valve"), validate_class("Learner"), seed=0)
    policy.actor.learner.weight -= 1
    save_policy(tmp_path / "policy.safetensors", policy)
    output = cli("evaluate", tmp_path / "policy.safetensors", workspace=lab)
    assert output.status == 2 and f"an action that is NaN {LOCATION}" in output.err


def test_learner_error_during_run_is_reported_without_traceback_and_data_is_stored(write_class, lab, cli):
    write_class("Learner", "def learn(self): self.step_count < 70 or sys.exit()")
    existing_names = set(Workspace(lab).store.list_names())
    options = ["--set", f"learner={NAME}", "--set", "exploration.warmup_steps=5"]
    output = cli("train", "valve", "--steps", 200, *options, workspace=lab)
    assert output.status == 1 and f"`learn`: SystemExit {LOCATION}" in output.err and "Traceback" not in output.err
    [name] = set(Workspace(lab).store.list_names()) - existing_names
    assert 50 < Workspace(lab).store.open(name).read().episodes.steps <= 70


def test_environment_error_during_run_raises_run_stopped_with_location(write_class):
    body = "def step(self, action): return super().step(action) if abs(action[0]) < 1 else sys.exit()"
    write_class("PendulumEnv", f"{body}\ngymnasium.register('Exiting-v0', CustomClass)")
    problem = build_problem("gym:user_module:Exiting-v0")
    with pytest.raises(RunStopped) as raised:
        collect_random_episodes(problem, 1)
    assert f"`step`: SystemExit {LOCATION}" in str(raised.value)
