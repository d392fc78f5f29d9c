"""Early stopping and uncertainty calibration in offline world model training."""

from dataclasses import replace

import pytest
import torch
from support import TINY_SETTINGS, build_learner, collect_random_episodes

from griplab.components.learning import model_fit
from griplab.components.learning.saving import load_model, save_model
from griplab.components.world_model.accuracy import calibrate_std_scale, measure_accuracy


def fit_with_scripted_errors(monkeypatch, errors):
    """Fit with `errors` as the cycles' validation errors, and return the learner and the total update count."""
    monkeypatch.setattr(model_fit, "CYCLES", ((100, 1), (200, 0.3), (300, 0.1), (400, 0.03)))
    learner, errors, update_counts, leaks = build_learner("gym:toy_envs:Coin-v0", TINY_SETTINGS), iter(errors), [], []
    episodes = collect_random_episodes(learner.problem, 30)
    learner.add_episodes(episodes, 0)
    learner.fit_normalizers()

    def get_next_error(model, transitions):
        leaks.append(torch.isin(transitions.action, learner.model_buffer.get_all().action).any())
        return next(errors)

    monkeypatch.setattr(model_fit, "compute_mean_error", get_next_error)
    transitions = learner.model_buffer.get_all()[torch.arange(len(learner.model_buffer))]
    model_fit.fit_with_early_stopping(
        learner, transitions, 0, lambda update_count, metrics: update_counts.append(update_count)
    )
    assert not any(leaks) and torch.equal(learner.model_buffer.get_all().action, transitions.action)
    return learner, update_counts[-1]


@pytest.mark.parametrize(
    ("errors", "expected_updates", "expected_retained_updates"),
    [((9, 5, 3, 1), 1200, 1200), ((9, 5, 4.9), 750, 750), ((9, 5, 7), 700, 400)],
)
def test_early_stopping_restores_best_cycle(monkeypatch, errors, expected_updates, expected_retained_updates):
    learner, updates = fit_with_scripted_errors(monkeypatch, errors)
    assert (updates, learner.state_dict()["model_trainer.updates"]) == (expected_updates, expected_retained_updates)


def test_calibrated_std_scale_is_saved_with_model(monkeypatch, tmp_path):
    monkeypatch.setattr(model_fit, "calibrate_std_scale", lambda model, transitions: 1.7)
    save_model(tmp_path / "model", fit_with_scripted_errors(monkeypatch, (1, 2))[0].policy.model)
    assert load_model(tmp_path / "model").settings.widening == 1.7


def test_calibration_recovers_threefold_std_scale(monkeypatch):
    learner = fit_with_scripted_errors(monkeypatch, (1, 2))[0]
    model, rng = learner.policy.model, torch.Generator().manual_seed(0)
    batch = learner.real_buffer.sample(3000, rng).steps
    model.settings = model.settings.model_copy(update={"widening": 3})
    prediction = model.predict_with_random_members(batch.state, batch.goal, batch.action, rng)
    next_state, reward, _ = model.decode_transition(prediction, prediction.mixture.sample(rng)[0], batch.goal)
    samples = replace(batch, next_state=next_state, reward=reward)
    model.settings = model.settings.model_copy(update={"widening": 1})
    assert measure_accuracy(model, samples).uncertainty == "overconfident"
    assert calibrate_std_scale(model, samples) == pytest.approx(3, rel=0.15)


def test_coverage_excludes_constant_targets(monkeypatch):
    learner = fit_with_scripted_errors(monkeypatch, (1, 2))[0]
    transitions = learner.real_buffer.get_all()
    shifted = replace(
        transitions, next_state=transitions.next_state + torch.tensor([500.0, 0]), reward=transitions.reward + 500
    )
    assert measure_accuracy(learner.policy.model, shifted).coverage[0.9] == 0
