"""The Dyna-style learner of all presets: train the world model, generate model rollouts, update TD3.

Also contains goal relabeling, the adapter for custom learners, and the memory estimate of the settings.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ..custom import seed_global_generators
from ..errors import UserError
from ..policy.n_step import accumulate_returns
from ..policy.policy import CustomPolicy, Policy
from ..policy.replay_buffer import ReplayBatch, ReplayBuffer
from ..policy.td3 import TD3
from ..settings import Settings
from ..store.episodes import Episodes
from ..tasks.problem import Problem, Steps
from ..world_model.custom import make_trainer
from ..world_model.rollouts import Rollouts, generate_rollouts

MIN_GOAL_OFFSET_SCALE = 0.1
"""Goal relabeling scales offsets log-uniformly between this value and 1."""
NORMALIZER_REFIT_INTERVAL, NORMALIZER_REFIT_MAX_STEPS = 5, 5000
"""Inputs of unknown scale are renormalized early in a run, because the warm-up covers little of the state space."""
DISAGREEMENT_LOG_INTERVAL = 25
"""In iterations. Ensemble disagreement needs a forward pass of all members, which is slow for only a metric."""
MAX_MEMORY_GB = 8
FLOATS_PER_TRANSITION = 400
"""The approximate size of a sampled gripper transition, including its features and temporary copies."""
COPIES_PER_WEIGHT = 6
"""The weight, its gradient, Adam's two moments, the target network and the moving average."""


def relabel_goals(problem: Problem, transitions: Steps, fraction: float, rng: torch.Generator) -> Steps:
    """Return `transitions` with new goals and recomputed rewards for a random `fraction` of them.

    A new goal is the achieved goal of `state` plus another transition's goal offset, scaled down at random so that
    nearby goals are frequent. Unlike hindsight experience replay, it never depends on `next_state`, which would bias
    stochastic dynamics toward success. Tasks without goals or without a known reward function are not relabeled.
    """
    if not (fraction and problem.layout.goal_size and problem.knows_reward):
        return transitions
    uniform, scale_exponent = torch.rand(2, len(transitions), 1, generator=rng)
    other_offset = problem.encoder.compute_goal_offset(transitions.state, transitions.goal).roll(1, dims=0)
    offset = other_offset * MIN_GOAL_OFFSET_SCALE**scale_exponent
    is_relabeled = uniform < fraction
    goal = torch.where(is_relabeled, problem.achieved(transitions.state) + offset, transitions.goal)
    # If the termination function is unknown, the stored flag may depend on the old goal, so it is cleared.
    return problem.rejudged(replace(transitions, goal=goal, terminated=transitions.terminated & ~is_relabeled[:, 0]))


def is_held_out(episode_indices: np.ndarray, interval: int) -> np.ndarray:
    """Return a mask of every `interval`-th episode from index 1, so that two episodes suffice to train and test."""
    return episode_indices % interval == 1


class Learner:
    """Trains `policy` in place, including its world model unless `frozen_model` is set.

    Attributes:
        real_buffer: Real transitions and their mirror augmentations, for TD3.
        synthetic_buffer: Transitions from model rollouts, for TD3.
        simulated_buffer: Transitions from simulation training in the twin, for TD3.
        model_buffer: Real transitions, for the world model. Excludes held-out episodes.
        simulated_model_buffer: Simulated transitions, for the world model.
        held_out_buffer: Real transitions on which the world model's accuracy is measured.
    """

    def __init__(self, policy: Policy, frozen_model: bool = False) -> None:
        self.policy, self.problem, self.settings = policy, policy.problem, policy.settings
        settings = self.settings
        self.td3 = TD3(policy.networks, settings.compute)
        self.model_trainer = make_trainer(policy.model, settings.compute) if policy.model and not frozen_model else None
        self._uses_mirror = settings.replay.mirror and self.problem.has_mirror_augmentation
        self._rows_per_transition = 2 if self._uses_mirror else 1
        capacity = settings.replay.capacity * self._rows_per_transition
        self.real_buffer = ReplayBuffer(self.problem, capacity, self._compute_body_features)
        self.synthetic_buffer = ReplayBuffer(self.problem, settings.imagination.capacity, self._compute_body_features)
        build_examples = policy.model.build_examples if policy.model else None
        self.model_buffer = ReplayBuffer(self.problem, capacity, build_examples)
        self.simulated_buffer = ReplayBuffer(self.problem, settings.practice.capacity, self._compute_body_features)
        self.simulated_model_buffer = ReplayBuffer(self.problem, settings.practice.capacity, build_examples)
        self.simulated_fraction = torch.zeros(())
        """The fraction of each batch, excluding synthetic transitions, that is sampled from the simulated buffers."""
        self.held_out_buffer = ReplayBuffer(self.problem, capacity)
        self._steps_at_normalizer_fit = 0
        self.elapsed_s: dict[str, float] = defaultdict(float)
        """Wall time in `run_iteration` by phase: "model", "imagining" (model rollouts) and "td3"."""

    @property
    def _real_step_count(self) -> int:
        return self.real_buffer.added_count // self._rows_per_transition

    def _compute_body_features(self, transitions: Steps) -> Tensor:
        """Return the goal-independent features of the state and the next state, as [batch, 2 x body features]."""
        states = torch.stack([transitions.state, transitions.next_state], dim=1)
        return self.problem.encoder.compute_body_features(states).flatten(1)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the live tensors of the policy, the optimizers and the target networks."""
        trainer_state = self.model_trainer.state_dict() if self.model_trainer else {}
        return self.policy.state_dict() | self.td3.state_dict() | trainer_state

    def add_episodes(self, episodes: Episodes, first_episode_index: int) -> None:
        """Add real `episodes` to the replay buffers. Their indices, from `first_episode_index`, decide the hold-out."""
        transitions = self.problem.to_transitions(episodes)
        episode_indices = first_episode_index + episodes.episode_indices
        is_held_out_row = torch.as_tensor(is_held_out(episode_indices, self.settings.model.hold_out_every))
        if self._uses_mirror:
            self.real_buffer.add(Steps.join([transitions, self.problem.mirror_transitions(transitions)]))
        else:
            self.real_buffer.add(transitions)
        if self.model_trainer:
            self._add_model_transitions(transitions[~is_held_out_row])
            self.held_out_buffer.add(transitions[is_held_out_row])

    def set_model_training_data(self, transitions: Steps) -> None:
        """Replace the contents of `model_buffer` with `transitions` and their mirror augmentations."""
        self.model_buffer.added_count = 0
        self._add_model_transitions(transitions)

    def _add_model_transitions(self, transitions: Steps) -> None:
        assert self.policy.model
        self.model_buffer.add(transitions)
        if self._uses_mirror and len(transitions):
            mirrored = self.problem.mirror_transitions(transitions)
            self.model_buffer.add(mirrored, derived=self.policy.model.build_examples(mirrored, mirrored=True))

    def add_simulated_transitions(self, transitions: Steps) -> None:
        """Add `transitions` from the twin to both simulated replay buffers."""
        self.simulated_buffer.add(transitions)
        self.simulated_model_buffer.add(transitions)

    def refresh_buffers(self) -> None:
        """Recompute what the replay buffers cache, after `Problem.calibrate` or the loading of its tensors."""
        td3_buffers = (self.real_buffer, self.synthetic_buffer, self.simulated_buffer)
        for buffer in (*td3_buffers, self.model_buffer, self.simulated_model_buffer):
            buffer.refresh(self.problem)

    def fit_normalizers(self, inputs_only: bool = False) -> None:
        """Fit the normalizers to the real transitions.

        Set `inputs_only` after the first update: rescaling rewards or model targets would invalidate the weights.
        """
        self._steps_at_normalizer_fit = self._real_step_count
        self.policy.networks.fit_normalizers(self.real_buffer.get_all(), inputs_only)
        if self.policy.model:
            self.policy.model.fit_normalizers(self.model_buffer.get_all(), inputs_only)

    def train_world_model(self, updates: int, rng: torch.Generator) -> dict[str, float]:
        """Run `updates` world model updates, and return the mean loss as a metric."""
        return {"model/loss": self._start_model_updates(updates, rng)()}

    def _start_model_updates(self, updates: int, rng: torch.Generator) -> Callable[[], float]:
        assert self.model_trainer
        settings = self.settings.model
        simulated_count = round(settings.batch_size * float(self.simulated_fraction))
        sources = [
            (self.model_buffer, settings.batch_size - simulated_count),
            (self.simulated_model_buffer, simulated_count),
        ]
        (batch,) = _sample_mixed_batches(sources, updates * settings.members, rng)
        return self.model_trainer.start_updates(batch.derived)

    def sample_rollouts(self, count: int, rng: torch.Generator) -> Rollouts:
        """Return `count` model rollouts of the actor, from states in the replay buffer with relabeled goals."""
        assert self.policy.model
        model, actor, settings = self.policy.model, self.policy.networks.act, self.settings
        batch = self.real_buffer.sample(count, rng).steps
        batch = relabel_goals(self.problem, batch, settings.replay.new_goal_share, rng)
        return generate_rollouts(model, actor, batch.state, batch.goal, settings.imagination, rng)

    def generate_rollouts(self, iteration: int, rng: torch.Generator) -> dict[str, float]:
        """Add the rollouts for `imagination.steps_at_once` iterations to `synthetic_buffer`, and return metrics."""
        assert self.policy.model
        settings = self.settings.imagination
        transitions = self.sample_rollouts(settings.rollouts_per_step * settings.steps_at_once, rng).steps
        metrics, penalty = {"imagination/reward": float(transitions.reward.mean())}, None
        if settings.disagreement_penalty or iteration % DISAGREEMENT_LOG_INTERVAL < settings.steps_at_once:
            prediction = self.policy.model.predict(transitions.state, transitions.goal, transitions.action)
            disagreement = prediction.compute_disagreement()
            metrics["imagination/disagreement"] = float(disagreement.mean())
            penalty = settings.disagreement_penalty * disagreement
        self.synthetic_buffer.add(transitions, penalty)
        return metrics

    def train_td3(self, updates: int, synthetic_fraction: float, rng: torch.Generator) -> dict[str, float]:
        """Run `updates` critic updates (a multiple of the policy delay) with `synthetic_fraction` of model data."""
        batch_size = self.settings.td3.batch_size
        synthetic_count = round(batch_size * synthetic_fraction)
        simulated_count = round((batch_size - synthetic_count) * float(self.simulated_fraction))
        sources = [
            (self.real_buffer, batch_size - synthetic_count - simulated_count),
            (self.simulated_buffer, simulated_count),
            (self.synthetic_buffer, synthetic_count),
        ]
        first, *successors = _sample_mixed_batches(sources, updates, rng, self.settings.td3.return_steps)
        transitions = relabel_goals(self.problem, first.steps, self.settings.replay.new_goal_share, rng)
        if successors:
            batch, horizons = accumulate_returns(
                self.problem, first, transitions, successors, self.td3.networks.discount
            )
            metrics = self.td3.train(batch, rng, horizons)
        else:
            metrics = self.td3.train(first._replace(steps=transitions), rng)
        metrics = metrics | {"imagined_share": synthetic_count / batch_size}
        return {f"td3/{name}": value for name, value in metrics.items()}

    def run_iteration(self, iteration: int, real_only: bool, rng: torch.Generator) -> dict[str, float]:
        """Run the training iteration for one real step: world model updates, model rollouts and TD3 updates.

        Args:
            iteration: The number of previous iterations.
            real_only: Exclude synthetic transitions from the TD3 batches.
            rng: Source of all randomness.

        Returns:
            Metrics by name.

        Raises:
            RunStopped: A loss is not finite.
        """
        settings = self.settings
        metrics: dict[str, float] = {}
        has_new_steps = self._steps_at_normalizer_fit < self._real_step_count < NORMALIZER_REFIT_MAX_STEPS
        is_stale = not self.problem.encoder.has_scaled_features and has_new_steps
        if is_stale and iteration % NORMALIZER_REFIT_INTERVAL == 0:
            self.fit_normalizers(inputs_only=True)
        with self._measure_time("model"):
            finish_model_updates = (
                self._start_model_updates(settings.model.updates_per_step, rng) if self.model_trainer else None
            )
        # Delay rollouts: a model with few contacts predicts that the object never moves, which suppresses exploration.
        synthetic_fraction = settings.imagination.share * (self._real_step_count >= settings.imagination.after_steps)
        is_rollout_due = iteration % settings.imagination.steps_at_once == 0 or not self.synthetic_buffer.added_count
        if synthetic_fraction and is_rollout_due:
            with self._measure_time("imagining"):
                metrics |= self.generate_rollouts(iteration, rng)
        # Updates run in multiples of policy_delay. The remainder carries over to the next iteration.
        updates_per_step, delay = settings.td3.updates_per_step, settings.td3.policy_delay
        if updates := ((iteration + 1) * updates_per_step // delay - iteration * updates_per_step // delay) * delay:
            with self._measure_time("td3"):
                metrics |= self.train_td3(updates, 0.0 if real_only else synthetic_fraction, rng)
        if finish_model_updates:
            with self._measure_time("model"):
                metrics["model/loss"] = finish_model_updates()
        return metrics

    @contextmanager
    def _measure_time(self, phase: str) -> Iterator[None]:
        start_s = time.perf_counter()
        yield
        self.elapsed_s[phase] += time.perf_counter() - start_s


def _sample_mixed_batches(
    sources: list[tuple[ReplayBuffer, int]], batch_count: int, rng: torch.Generator, length: int = 1
) -> list[ReplayBatch]:
    """Sample `batch_count` concatenated minibatches, each with a fixed row count per buffer in `sources`.

    The result has `length` entries: the sampled rows, then the rows that follow them in their buffers.
    """
    samples = [
        buffer.sample_rows(batch_count * row_count, rng, length).unflatten(0, (batch_count, row_count))
        for buffer, row_count in sources
        if row_count
    ]
    rows = torch.cat(samples, dim=1) if len(samples) > 1 else samples[0]
    return [sources[0][0].unpack(offset_rows) for offset_rows in rows.flatten(0, 1).unbind(1)]


class CustomLearnerAdapter(Learner):
    """Provides the interface of `Learner` for a `CustomLearner`, and reports its errors with their location."""

    def __init__(self, policy: CustomPolicy) -> None:
        self.policy, self.problem, self.settings = policy, policy.problem, policy.settings
        self.custom_learner, self.user_class = policy.actor.learner, policy.actor.user_class
        self.synthetic_buffer = ReplayBuffer(self.problem, capacity=0)
        self.elapsed_s = defaultdict(float)

    def state_dict(self) -> dict[str, Tensor]:
        return self.policy.state_dict()

    def add_episodes(self, episodes: Episodes, first_episode_index: int) -> None:
        transitions = self.problem.to_transitions(episodes)
        episode_indices = torch.as_tensor(first_episode_index + episodes.episode_indices)
        with self.user_class.catch_errors("remember"):
            self.custom_learner.remember(
                replace(transitions, action=self.problem.action_codec.encode(transitions.action)), episode_indices
            )

    def fit_normalizers(self, inputs_only: bool = False) -> None:
        """Do nothing, because a custom learner normalizes its own inputs."""

    def run_iteration(self, iteration: int, real_only: bool, rng: torch.Generator) -> dict[str, float]:
        start_s = time.monotonic()
        seed_global_generators(rng)
        with self.user_class.catch_errors("learn"):
            metrics = self.custom_learner.learn() or {}
        self.elapsed_s["learner"] += time.monotonic() - start_s
        if not isinstance(metrics, Mapping):
            raise self.user_class.make_error("learn", f"it must return metrics by name or None, not {metrics!r:.60}")
        return {f"learner/{name}": self._convert_metric(name, value) for name, value in metrics.items()}

    def _convert_metric(self, name: str, value: float) -> float:
        try:
            return float(value)
        except TypeError, ValueError, RuntimeError:
            raise self.user_class.make_error("learn", f"the metric {name!r} is {value!r:.60}, not a number") from None


def make_learner(policy: Policy, frozen_model: bool = False) -> Learner:
    """Return the learner for the type of `policy`. With `frozen_model`, the world model is not trained."""
    return CustomLearnerAdapter(policy) if isinstance(policy, CustomPolicy) else Learner(policy, frozen_model)


def check_memory_requirements(settings: Settings, model_updates: int | None = None) -> None:
    """Raise UserError if `settings` are individually valid, but together need more than MAX_MEMORY_GB.

    `model_updates` is the number of world model updates per call, by default `model.updates_per_step`.
    """
    for keys, float_count in _estimate_float_counts(settings, model_updates or settings.model.updates_per_step).items():
        if (size_gb := 4 * float_count / 1e9) > MAX_MEMORY_GB:
            raise UserError(
                f"These settings need about {size_gb:,.0f} GB of memory, and the limit is {MAX_MEMORY_GB} GB. "
                f"Lower {keys}."
            )
    try:
        torch.empty(settings.replay.capacity, FLOATS_PER_TRANSITION)  # Virtual memory only: no page is written.
    except RuntimeError:
        raise UserError(
            f"Cannot allocate a replay buffer of {settings.replay.capacity:,} transitions. Lower replay.capacity."
        ) from None


def _estimate_float_counts(settings: Settings, model_updates: int) -> dict[str, int]:
    """Return each component's peak number of floats, keyed by the names of the settings that determine it."""
    td3, model, rollouts = settings.td3, settings.model, settings.imagination
    critic_activations = 2 * sum(td3.hidden)
    model_activations = model.members * (2 * sum(model.hidden) + 30 * model.components)
    estimates = {
        "td3.batch_size, td3.updates_per_step or td3.hidden": (
            3 * COPIES_PER_WEIGHT * _estimate_weight_count(td3.hidden)
            + td3.batch_size
            * (td3.updates_per_step * td3.return_steps * FLOATS_PER_TRANSITION + COPIES_PER_WEIGHT * critic_activations)
        )
    }
    if model.updates_per_step:
        estimates["model.members, model.batch_size, model.updates_per_step or model.hidden"] = (
            model.members * COPIES_PER_WEIGHT * _estimate_weight_count(model.hidden)
            + model.batch_size
            * (model.members * model_updates * FLOATS_PER_TRANSITION + COPIES_PER_WEIGHT * model_activations)
        )
        estimates["look_ahead.candidates, model.members or model.components"] = settings.look_ahead.candidates * (
            model_activations + model.members * model.components * (FLOATS_PER_TRANSITION + critic_activations)
        )
    if rollouts.share:
        estimates["imagination.rollouts_per_step, imagination.steps_at_once or imagination.length"] = (
            rollouts.rollouts_per_step
            * rollouts.steps_at_once
            * rollouts.length
            * (FLOATS_PER_TRANSITION + model_activations)
        )
    return estimates


def _estimate_weight_count(hidden: tuple[int, ...]) -> int:
    return sum(inputs * outputs for inputs, outputs in pairwise((100, *hidden, 100)))
