"""The Gymnasium environment, `load_dataset` and `load_policy`, as documented in docs/python.md."""

import re
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from support import PROJECT_ROOT
from support.rigs import build_rig
from torch.utils.data import DataLoader

import griplab.components.tasks.env  # noqa: F401 - registers the environments
from griplab.components.config import to_yaml
from griplab.components.errors import UserError
from griplab.components.rig.protocol import RigFault
from griplab.components.tasks.catalog import describe_problem
from griplab.flows.loading import load_dataset, load_policy
from griplab.flows.tracking.client import TrackingClient
from griplab.flows.workspace import Workspace

DOCS_DIRECTORY = PROJECT_ROOT / "docs"
ZERO_ACTION = np.zeros(4, dtype=np.float32)
BROWNOUT_DRIVER_SOURCE = """
from griplab.components.rig.protocol import SpoiledStep
from griplab.components.rig.twin import Twin


class BrownoutRig(Twin):
    def __init__(self, spec):
        super().__init__(spec.as_twin())

    def move(self, goals_deg, meanwhile):
        reading = super().move(goals_deg, meanwhile)
        if goals_deg[0] > 145:
            raise SpoiledStep("Servo 1 lost power.", 7.0)
        return reading
"""


@pytest.fixture(autouse=True)
def add_examples_to_path(monkeypatch):
    monkeypatch.syspath_prepend(DOCS_DIRECTORY / "examples")


@pytest.fixture(scope="module")
def brownout_rig(lab):
    """A rig whose first servo loses power at the top of its range."""
    (lab / "brownout.py").write_text(BROWNOUT_DRIVER_SOURCE)
    (lab / "brownout.yaml").write_text(to_yaml(build_rig({"driver": "brownout:BrownoutRig"})))
    return lab / "brownout.yaml"


def find_recording_run(lab, dataset):
    workspace = Workspace(lab)
    return TrackingClient(workspace).repository.find_run(workspace.store.open(dataset).read().origins[0].run)


def test_reset_accepts_goal_and_rejects_invalid_options():
    with gymnasium.make("griplab/Valve-v0") as env:
        assert env.reset(seed=0, options={"goal": 270})[0]["desired_goal"].tolist() == [-90]
        observation, reward, *_ = env.step(ZERO_ACTION)
        assert reward == pytest.approx(-abs((observation["achieved_goal"][0] + 270) % 360 - 180), abs=1e-3)
        for options, message in [
            ({"goal": [1, 2]}, "takes one number"),
            ({"goal": np.nan}, "takes one number"),
            ({"goal": "left"}, "is not a goal"),
            ({"goals": 1}, "Did you mean 'goal'"),
        ]:
            with pytest.raises(UserError, match=message):
                env.reset(options=options)


@pytest.mark.parametrize("options", [{"raw": True}, {"task": "valve_tasks:Spin"}])
def test_raw_and_custom_task_environments_pass_check_env(options):
    with gymnasium.make("griplab/Valve-v0", render_mode="rgb_array", **options) as env:
        check_env(env.unwrapped)


def test_invalid_step_truncates_and_is_not_stored(lab, brownout_rig):
    with gymnasium.make("griplab/Valve-v0", rig=brownout_rig, record="brownouts", workspace=lab) as env:
        robot_time_s = env.reset(seed=0, options={"goal": 0})[1]["robot_time_s"]
        *_, last_valid_info = env.step(ZERO_ACTION - 3)
        _, reward, terminated, truncated, info = env.step(ZERO_ACTION + 1)
        assert (terminated, truncated, info["spoiled"]) == (False, True, True) and "Servo 1" in info["trouble"]
        assert np.array_equal(info["markers"], last_valid_info["markers"]) and reward == pytest.approx(
            -abs(info["markers"][-1])
        )
        with pytest.raises(gymnasium.error.ResetNeeded):
            env.step(ZERO_ACTION)
        for step_info in (last_valid_info, info, env.reset()[1], env.step(ZERO_ACTION)[-1]):
            robot_time_s += step_info["robot_time_s"]
    transitions = load_dataset("brownouts", workspace=lab)
    assert (
        transitions.action.tolist() == [[-1] * 4, [0] * 4]
        and transitions.truncated.all()
        and transitions.episode.tolist() == [0, 1]
    )
    assert np.array_equal(transitions.next_observation[0], last_valid_info["markers"])
    run = find_recording_run(lab, "brownouts")
    metrics = run.data.metrics
    assert (run.info.status, metrics["real_steps"], metrics["spoiled_episodes"]) == ("FINISHED", 2, 1)
    assert metrics["robot_minutes"] * 60 == pytest.approx(robot_time_s, abs=0.01)
    with pytest.raises(UserError, match="kind of rig is 'hardware', not 'twin'"):
        gymnasium.make("griplab/Valve-v0", record="brownouts", workspace=lab)


def test_consecutive_aborted_episodes_raise_rig_fault(lab, brownout_rig):
    with gymnasium.make("griplab/Valve-v0", rig=brownout_rig, record="broken", workspace=lab) as env:  # noqa: SIM117
        with pytest.raises(RigFault, match=r"10 consecutive episodes were aborted\. Servo 1"):
            for _ in range(10):
                env.reset(seed=0)
                env.step(ZERO_ACTION)
                env.step(ZERO_ACTION + 1)
    assert (
        len(load_dataset("broken", workspace=lab)) == 10 and find_recording_run(lab, "broken").info.status == "FAILED"
    )


def test_unclosed_environment_stores_episodes_at_exit(lab):
    script = (
        "import gymnasium, griplab.components.tasks.env\n"
        "env = gymnasium.make('griplab/Cube-v0', record='unclosed', workspace='.')\n"
        "env.reset(seed=0), env.step(env.action_space.low * 0), env.step(env.action_space.low * 0)\n"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=lab, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    run = find_recording_run(lab, "unclosed")
    assert len(load_dataset("unclosed", workspace=lab)) == run.data.metrics["real_steps"] == 2
    assert run.info.status == "FINISHED"


def test_loaded_transitions_match_environment_steps(lab):
    step_results = []
    with gymnasium.make("griplab/Cube-v0", record="cubes", workspace=lab, tolerance=1) as env:
        env.action_space.seed(0)
        for seed in range(2):
            env.reset(seed=seed)
            step_results += [env.step(env.action_space.sample()) for _ in range(5)]
    observations, rewards, _, truncated, _ = zip(*step_results, strict=True)
    transitions = load_dataset("cubes", "cube", tolerance=1, workspace=lab)
    features = np.stack([observation["observation"] for observation in observations])
    np.testing.assert_allclose(transitions.next_features[:, : features.shape[1]], features, atol=1e-4)
    np.testing.assert_allclose(transitions.reward, rewards, atol=1e-3)
    assert transitions.truncated.tolist() == list(truncated)
    assert load_dataset("cubes", "cube", tolerance=500, workspace=lab).terminated.all()
    assert load_dataset("cubes", "cube_twist:CubeTwist", workspace=lab).goal.shape == (10, 1)
    batches = list(DataLoader(transitions, batch_size=4))
    assert torch.equal(torch.cat([batch["features"] for batch in batches]), torch.tensor(transitions.features))
    assert "features" not in load_dataset("cubes", workspace=lab)[0]


def test_policy_acts_on_environment_markers(lab, trained, tmp_path):
    narrow_rig = tmp_path / "narrow.yaml"
    narrow_rig.write_text(to_yaml(build_rig({"fingers.0.joints.0.range_deg": [28, 32]})))
    policy = load_policy(trained.run, workspace=lab)
    with gymnasium.make("griplab/Valve-v0") as env, gymnasium.make("griplab/Valve-v0", raw=True) as raw_env:
        (observation, info), (markers, _) = env.reset(seed=0), raw_env.reset(seed=0)
    assert np.array_equal(markers["observation"], info["markers"])
    policy_inputs = info["markers"], observation["desired_goal"]
    expected = policy.adapt_to(describe_problem("valve", narrow_rig)).act(*policy_inputs)
    assert np.array_equal(load_policy(trained.run, rig=narrow_rig, workspace=lab).act(*policy_inputs), expected)
    assert not np.array_equal(policy.act(*policy_inputs), expected)
    with pytest.raises(UserError, match=r"shapes \(21,\) and \(1,\), not \(26,\) .*info\[\"markers\"\]"):
        policy.act(observation["observation"], observation["desired_goal"])


def test_documented_examples_run(lab, trained, monkeypatch):
    pytest.importorskip("stable_baselines3")
    monkeypatch.setenv("GRIPLAB_WORKSPACE", str(lab))
    blocks = re.findall(r"```python\n(.+?)```", (DOCS_DIRECTORY / "python.md").read_text(), re.DOTALL)
    exec("\n".join(blocks).replace('"RUN"', repr(trained.run)), {})
    assert (len(load_dataset("my-episodes")), len(load_dataset("sac"))) == (1, 110)
