"""Weight files: backward compatibility, corruption and interrupted writes."""

import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import PROJECT_ROOT, TINY_SETTINGS, build_learner

from griplab.components.errors import RunStopped, UserError
from griplab.components.learning.learner import Learner
from griplab.components.learning.saving import FORMAT_VERSION, load_model, load_policy, read
from griplab.components.learning.training import Budget, TrainingLoop, restore_checkpoint, save_checkpoint
from griplab.components.policy.policy import Policy
from griplab.components.store.dataset import DatasetStore
from griplab.components.tasks.catalog import make_problem, open_environment
from griplab.flows.steps.plan import TrainingPlan

TEST_DIRECTORY = Path(__file__).parent
# Each was written by the release with that format version. Never regenerate them.
FORMAT_DIRECTORIES = [TEST_DIRECTORY / "formats" / f"v{version}" for version in range(1, FORMAT_VERSION + 1)]


@pytest.mark.parametrize("directory", FORMAT_DIRECTORIES)
@pytest.mark.parametrize("name", ["valve", "cube", "paper", "pendulum"])
def test_stored_policy_reproduces_recorded_actions(directory, name):
    policy = load_policy(directory / f"{name}.safetensors")
    for case in json.loads((directory / "expected.json").read_text())[name]:
        np.testing.assert_allclose(policy.act(case["observation"], case["goal"]), case["action"], atol=1e-4)


@pytest.mark.parametrize("directory", FORMAT_DIRECTORIES)
def test_stored_world_model_reproduces_recorded_prediction(directory):
    model = load_model(directory / "world_model.safetensors")
    expected = json.loads((directory / "expected.json").read_text())
    state = model.problem.encoder.to_state(torch.tensor([expected["valve"][0]["observation"]]))
    prediction = model.predict(state, torch.zeros(1, 1), torch.zeros(1, 4))
    next_state = model.decode_next_state(prediction, prediction.mixture.mean().mean(dim=0))
    np.testing.assert_allclose(next_state[0], expected["next_state"], atol=1e-3)


@pytest.mark.parametrize("directory", FORMAT_DIRECTORIES)
def test_stored_checkpoint_restores_all_tensors(directory):
    plan = TrainingPlan.load(directory / "plan.json")
    training = TrainingLoop(
        Learner(Policy(make_problem(plan.problem), plan.settings, plan.seed)), plan.budget, plan.seed
    )
    episodes = DatasetStore(directory).open("episodes").read().episodes
    restore_checkpoint(directory / "checkpoint.safetensors", training, episodes, None, lambda episode: None)
    stored = load_file(directory / "checkpoint.safetensors")
    assert all(torch.equal(tensor, stored[name]) for name, tensor in training.learner.state_dict().items())
    assert (training.counters.steps, len(training.learner.synthetic_buffer)) == (episodes.steps, 100)


def test_read_rejects_wrong_kind_newer_version_and_corruption(tmp_path):
    path = Path(shutil.copy(FORMAT_DIRECTORIES[-1] / "valve.safetensors", tmp_path))
    with pytest.raises(UserError, match="contains a policy, not a checkpoint"):
        read(path, "checkpoint")
    with safe_open(path, framework="pt") as file:
        description = json.loads(file.metadata()["griplab"]) | {"format_version": FORMAT_VERSION + 1}
    save_file(load_file(path), tmp_path / "newer", {"griplab": json.dumps(description)})
    with pytest.raises(UserError, match="Upgrade griplab"):
        load_policy(tmp_path / "newer")
    (tmp_path / "truncated").write_bytes(path.read_bytes()[:-10])
    with pytest.raises(UserError, match="is corrupt or is not a griplab policy"):
        load_policy(tmp_path / "truncated")
    content = bytearray(path.read_bytes())
    content[-100] ^= 1
    (tmp_path / "flipped").write_bytes(content)
    with pytest.raises(UserError, match="checksum"):
        load_policy(tmp_path / "flipped")


def test_failed_checkpoint_write_preserves_previous_checkpoint(tmp_path):
    training = TrainingLoop(build_learner("valve", TINY_SETTINGS), Budget(steps=100), seed=0)
    path = tmp_path / "checkpoint"
    save_checkpoint(path, training)
    training.run_episode(open_environment(training.learner.problem), lambda episode: None)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        with pytest.raises(RunStopped, match="Cannot save the checkpoint"):
            save_checkpoint(path, training)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read(path, "checkpoint").tensors["counters"].tolist() == [0, 0, 0]
    assert list(tmp_path.iterdir()) == [path]


def test_fifty_kills_do_not_lose_data_or_change_weights(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(PROJECT_ROOT / "tests")}
    command = [sys.executable, TEST_DIRECTORY / "kill_at_random.py", tmp_path]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert "survived 50 kills" in result.stdout, result.stderr
