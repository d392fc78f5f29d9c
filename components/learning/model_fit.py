"""Offline training of the world model, with early stopping and uncertainty calibration on a validation split."""

from collections.abc import Callable, Iterator

import numpy as np
import torch

from ..seeds import RandomStream, make_torch_rng
from ..tasks.problem import Steps
from ..world_model.accuracy import calibrate_std_scale, compute_mean_error
from ..world_model.ensemble import ModelTrainer
from .learner import Learner

UPDATES_PER_CALL = 50
CYCLES = ((2000, 1.0), (4000, 0.3), (8000, 0.1), (16_000, 0.03))
"""The update count and the scale on `model.weight_decay` of each cycle. Each continues from the previous one."""
MAX_UPDATES = sum(updates for updates, _ in CYCLES) + CYCLES[-1][0] // 2
MAX_ERROR_RATIO = 0.97
"""Training stops after a cycle whose validation error exceeds this fraction of the best previous one."""
VALIDATION_FRACTION = 0.2
VALIDATION_BLOCK_LENGTH = 20
MIN_TRANSITIONS = 50

UpdateCallback = Callable[[int, dict[str, float]], None]
"""Receives the total number of updates and the latest metrics."""


def fit_with_fixed_updates(learner: Learner, updates: int, seed: int, on_updates: UpdateCallback) -> None:
    """Train the world model of `learner` for `updates` updates at a constant learning rate."""
    for update_count in range(0, updates, UPDATES_PER_CALL):
        call_updates = min(UPDATES_PER_CALL, updates - update_count)
        rng = make_torch_rng(seed, RandomStream.LEARNING, update_count)
        on_updates(update_count + call_updates, learner.train_world_model(call_updates, rng))


def has_validation_data(learner: Learner) -> bool:
    """Return whether `learner` has the built-in ensemble and enough transitions for `fit_with_early_stopping`."""
    return isinstance(learner.model_trainer, ModelTrainer) and len(learner.model_buffer) >= MIN_TRANSITIONS


def fit_with_early_stopping(learner: Learner, transitions: Steps, seed: int, on_updates: UpdateCallback) -> None:
    """Train the world model through CYCLES until the validation error stalls, and calibrate `model.widening`.

    A validation split selects the best cycle. Its weights are restored and then trained on all `transitions` for half
    of that cycle.

    Args:
        learner: Its world model is trained in place.
        transitions: In chronological order. Must exclude the held-out episodes, which remain the test set.
        seed: Seed of the minibatch sampling.
        on_updates: Called every UPDATES_PER_CALL updates, and with each validation error.
    """
    trainer, model, update_count = learner.model_trainer, learner.policy.model, 0
    assert isinstance(trainer, ModelTrainer) and model
    is_validation = torch.as_tensor(_make_validation_mask(transitions))

    def run_cycle(updates: int, weight_decay_scale: float) -> dict[str, float]:
        nonlocal update_count
        for learning_rate_scale in _schedule_learning_rate(updates):
            trainer.scale_hyperparameters(learning_rate_scale, weight_decay_scale)
            rng = make_torch_rng(seed, RandomStream.LEARNING, update_count)
            metrics = learner.train_world_model(UPDATES_PER_CALL, rng)
            update_count += UPDATES_PER_CALL
            on_updates(update_count, metrics)
        return metrics

    learner.set_model_training_data(transitions[~is_validation])
    best_error = np.inf
    for cycle in CYCLES:
        metrics = run_cycle(*cycle)
        error = compute_mean_error(model, transitions[is_validation])
        on_updates(update_count, metrics | {"model/validation_error": error})
        has_stalled = error > MAX_ERROR_RATIO * best_error
        if error < best_error:
            best_error, best_cycle = error, cycle
            std_scale = calibrate_std_scale(model, transitions[is_validation])
            best_state = {name: tensor.clone() for name, tensor in learner.state_dict().items()}
        if has_stalled:
            break
    for name, tensor in learner.state_dict().items():
        tensor.copy_(best_state[name])
    learner.set_model_training_data(transitions)
    run_cycle(best_cycle[0] // 2, best_cycle[1])
    model.settings = model.settings.model_copy(update={"widening": std_scale})


def _schedule_learning_rate(updates: int) -> Iterator[float]:
    """Return the learning rate scale per call: 1 for the first half of `updates`, then decaying linearly."""
    return (min(1, 2 * (1 - update_count / updates)) for update_count in range(0, updates, UPDATES_PER_CALL))


def _make_validation_mask(transitions: Steps) -> np.ndarray:
    """Select contiguous blocks, because adjacent transitions are correlated. Small datasets get shorter blocks."""
    block_length = min(VALIDATION_BLOCK_LENGTH, max(int(len(transitions) * VALIDATION_FRACTION) // 10, 1))
    return np.arange(len(transitions)) // block_length % round(1 / VALIDATION_FRACTION) == 1
