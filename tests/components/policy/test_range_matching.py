"""A loaded policy commands its trained angles in an environment whose rig has different joint ranges."""

import gymnasium
import mlflow.pyfunc
import numpy as np
import pytest
from support import TINY_SETTINGS, build_learner
from support.rigs import build_rig

import griplab.components.tasks.env  # noqa: F401 - registers the environments
from griplab.components.config import to_yaml
from griplab.components.errors import UserError
from griplab.components.learning.saving import save_policy
from griplab.flows.loading import load_policy
from griplab.flows.tracking.artifacts import write_mlflow_model


@pytest.fixture
def trained_policy(tmp_path):
    policy = build_learner("valve", TINY_SETTINGS, {"look_ahead.candidates": 0}).policy
    save_policy(tmp_path / "policy.safetensors", policy)
    return policy


@pytest.fixture
def wider_rig(trained_policy, tmp_path):
    layout, path = trained_policy.problem.layout, tmp_path / "wider.yaml"
    wider = [layout.action_low[1] - 15, layout.action_high[1] + 1]
    path.write_text(to_yaml(build_rig({"fingers.0.joints.1.range_deg": wider})))
    return path


def convert_to_degrees(action, problem):
    low, high = np.array(problem.layout.action_low), np.array(problem.layout.action_high)
    return low + (action + 1) / 2 * (high - low)


@pytest.mark.parametrize("loader", ["load_policy", "load_policy with rig", "mlflow"])
def test_loaded_policy_commands_trained_joint_angles(trained_policy, wider_rig, tmp_path, loader):
    path = tmp_path / "policy.safetensors"
    if loader == "mlflow":
        write_mlflow_model(tmp_path / "model", path, trained_policy.problem.spec)
        model = mlflow.pyfunc.load_model(str(tmp_path / "model"))
        act = lambda *inputs: model.predict(np.concatenate(inputs)[None])[0]  # noqa: E731
    else:
        act = load_policy(path, rig=wider_rig if "rig" in loader else None).act
    with gymnasium.make("griplab/Valve-v0", rig=wider_rig) as env, gymnasium.make("griplab/Valve-v0"):
        observation, info = env.reset(seed=0)
        for _ in range(3):
            inputs = info["markers"], observation["desired_goal"]
            action, expected = act(*inputs), convert_to_degrees(trained_policy.act(*inputs), trained_policy.problem)
            np.testing.assert_allclose(convert_to_degrees(action, env.unwrapped.problem), expected, atol=1e-3)
            observation, *_, info = env.step(action)


def test_ambiguous_or_conflicting_ranges_are_rejected(trained_policy, wider_rig, tmp_path):
    path = tmp_path / "policy.safetensors"
    policy, fixed_policy = load_policy(path), load_policy(path, rig=wider_rig)
    with gymnasium.make("griplab/Valve-v0", rig=wider_rig) as env:
        observation, info = env.reset(seed=0)
        filtered = info["markers"] + 0.1, observation["desired_goal"]
        with pytest.raises(UserError, match="exactly one open environment"):
            policy.act(*filtered)
        assert fixed_policy.act(*filtered).shape == (4,)
    assert np.array_equal(policy.act(*filtered), trained_policy.act(*filtered))
    with gymnasium.make("griplab/Valve-v0") as env, pytest.raises(UserError, match="was called with a different rig"):
        fixed_policy.act(env.reset(seed=0)[1]["markers"], [90])
