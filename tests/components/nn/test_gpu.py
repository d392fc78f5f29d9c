"""Gradient updates on a GPU match those on the CPU."""

from functools import partial

import pytest
import torch
from support import train_for_iterations

from griplab.components.nn.updates import train_seeds_batched

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

GPU_SETTINGS = {"compute.device": "cuda", "compute.compile": True}


def assert_same_weights(first, second, tolerance=1e-4):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=tolerance, rtol=1e-3, check_device=False)


@pytest.mark.parametrize("task", ["cube", "gym:Pendulum-v1"])
def test_compiled_gpu_updates_match_eager_cpu_updates(task):
    gpu_learner = train_for_iterations(GPU_SETTINGS, task=task)
    assert gpu_learner.td3.updates.is_compiled and gpu_learner.model_trainer._updates.is_compiled
    assert_same_weights(gpu_learner, train_for_iterations(task=task))


def test_eager_gpu_updates_match_cpu_updates():
    assert_same_weights(train_for_iterations(GPU_SETTINGS, {"compute.compile": False}), train_for_iterations())


def test_paper_preset_gpu_updates_match_cpu_updates():
    # Batch norm cancels the preceding bias, so its gradient is rounding error, which Adam amplifies.
    assert_same_weights(
        train_for_iterations(GPU_SETTINGS, preset="paper-mbrl"),
        train_for_iterations(preset="paper-mbrl"),
        tolerance=2e-3,
    )


def test_gpu_training_is_deterministic():
    first, second = train_for_iterations(GPU_SETTINGS, count=50), train_for_iterations(GPU_SETTINGS, count=50)
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)


def test_batched_seeds_on_gpu_match_separate_cpu_runs():
    runs = [partial(train_for_iterations, count=count, seed=seed) for seed, count in enumerate([1, 4, 3])]
    for batched, run in zip(train_seeds_batched([partial(run, GPU_SETTINGS) for run in runs]), runs, strict=True):
        assert_same_weights(batched, run())
