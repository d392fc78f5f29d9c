"""An exported ONNX policy matches the PyTorch policy."""

import json

import numpy as np
import onnxruntime
import pytest
import toy_envs  # noqa: F401 - registers the environments
from support import PROJECT_ROOT, TINY_SETTINGS, build_learner

from griplab.components.collect import run_episode
from griplab.components.errors import UserError
from griplab.components.learning.saving import load_policy
from griplab.components.policy.onnx_export import export_onnx
from griplab.components.seeds import RandomStream, make_numpy_rng
from griplab.components.store.episodes import concatenate_episodes
from griplab.components.tasks.catalog import open_environment
from griplab.components.tasks.task import ValveTask

MPC_SETTINGS = TINY_SETTINGS | {"look_ahead.candidates": 12, "look_ahead.elite": 3, "look_ahead.trust": 1.0}


class NumpyReward(ValveTask):
    def reward(self, error, success):
        return error.new_tensor(-np.sqrt(error.numpy()))


def run_episodes(problem, act, count):
    environment, episodes = open_environment(problem), []
    for index in range(count):
        run_episode(
            environment,
            environment.reset(make_numpy_rng(0, RandomStream.GOALS, index), reseed=True),
            act,
            episodes.append,
        )
    return concatenate_episodes(episodes)


def assert_export_matches(policy, path):
    """Run both policies in closed loop on the same goals, compare them, and return the ONNX session."""
    session = onnxruntime.InferenceSession(path)

    def act_with_onnx(step_result):
        inputs = {name: np.float32(getattr(step_result, name))[None] for name in ("observation", "goal")}
        (action,) = session.run(["action"], inputs)[0]
        np.testing.assert_allclose(action, policy(step_result), atol=1e-3)
        return action

    expected, actual = (run_episodes(policy.problem, act, 4) for act in (policy, act_with_onnx))
    assert len(np.unique(expected.actions)) > 4
    np.testing.assert_array_equal(actual.success, expected.success)
    np.testing.assert_allclose(actual.returns, expected.returns, rtol=0.01)
    return session


def test_exported_run_matches_original_actions_and_returns(trained, lab, cli, tmp_path):
    result = cli("export", trained.run, tmp_path / "policy.onnx", "--json", workspace=lab).json
    assert cli("export", trained.run, tmp_path / "policy.safetensors", workspace=lab).status == 0
    policy = load_policy(tmp_path / "policy.safetensors")
    session = assert_export_matches(policy, result["path"])
    assert [(graph_input.name, graph_input.shape) for graph_input in session.get_inputs()] == [
        ("observation", [1, 21]),
        ("goal", [1, 1]),
    ]
    assert json.loads(session.get_modelmeta().custom_metadata_map["action_low"]) == [*policy.problem.layout.action_low]
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".onnx", ".safetensors"]
    assert str(PROJECT_ROOT).encode() not in (tmp_path / "policy.onnx").read_bytes()
    repeated_export = cli("export", trained.run, tmp_path / "policy.onnx", workspace=lab)
    assert repeated_export.status == 2 and "--force" in repeated_export.err


@pytest.mark.parametrize(
    ("task", "preset", "settings"),
    [
        ("cube_twist:CubeTwist", "dyna", MPC_SETTINGS),
        ("cube", "paper-mfrl", {"td3.hidden": [16], "compute.compile": False}),
        ("gym:Pendulum-v1", "dyna", MPC_SETTINGS | {"task.steps_per_episode": 5}),
    ],
)
def test_export_supports_custom_task_paper_preset_and_gym_task(task, preset, settings, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(PROJECT_ROOT / "docs" / "examples")
    policy = build_learner(task, settings, preset=preset).policy
    export_onnx(policy, tmp_path / "policy.onnx")
    assert_export_matches(policy, tmp_path / "policy.onnx")


def test_export_rejects_numpy_reward_function(tmp_path, capsys):
    for task in (f"{__name__}:NumpyReward", "gym:Reach-v0"):
        with pytest.raises(UserError, match="cannot be exported to ONNX"):
            export_onnx(build_learner(task, MPC_SETTINGS).policy, tmp_path / "policy.onnx")
    assert not list(tmp_path.iterdir()) and not capsys.readouterr().err
