"""The world model: an ensemble of mixture density networks for one-step dynamics, and its training."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from ..nn.compute import ComputeSettings, check_finite, configure_torch
from ..nn.network import EnsembleMLP, Normalizer, flatten_tensors
from ..nn.updates import AdamSchedule, AdamState, Tensors, apply_adam_step, copy_state, make_update_runner
from ..settings import ModelSettings
from ..tasks.problem import Problem, ProblemSpec, Steps

LOG_STD_BOUNDS = (-5.0, 1.5)
"""In normalized units. Without a lower bound, a constant target drives the loss to minus infinity."""
SIDE_INDICATORS = torch.tensor([[0.5], [-0.5]])
"""One extra input per input block, negated for mirrored transitions."""


class GaussianMixture(NamedTuple):
    """A mixture of K diagonal Gaussians over D dimensions. G is 1 for a joint mixture, or D for one per dimension."""

    log_weights: Tensor  # [..., K, G]
    means: Tensor  # [..., K, D]
    log_stds: Tensor  # [..., K, D]

    @staticmethod
    def from_outputs(outputs: Tensor, components: int, groups: int) -> GaussianMixture:
        """Build a mixture from network `outputs` [..., K x (G + 2 D)], with soft bounds on the log stds."""
        per_component = outputs.unflatten(-1, (components, -1))
        dimension_count = (per_component.shape[-1] - groups) // 2
        logits, means, raw_log_stds = (
            tensor.contiguous() for tensor in per_component.split([groups, dimension_count, dimension_count], dim=-1)
        )
        low, high = LOG_STD_BOUNDS
        log_weights = logits - logits.logsumexp(dim=-2, keepdim=True)  # Faster than log_softmax on a short axis.
        return GaussianMixture(log_weights, means, low + softplus(high - softplus(high - raw_log_stds) - low))

    def scale_std(self, factor: float) -> GaussianMixture:
        """Return the mixture with the same mean and `factor` times the standard deviation."""
        if factor == 1:
            return self
        mean = self.mean().unsqueeze(-2)
        return GaussianMixture(self.log_weights, mean + factor * (self.means - mean), self.log_stds + math.log(factor))

    def log_prob(self, values: Tensor) -> Tensor:
        """Return the log density [...] of `values` [..., D]."""
        z = (values.unsqueeze(-2) - self.means) * (-self.log_stds).exp()
        per_dimension = -0.5 * z * z - self.log_stds - 0.5 * math.log(2 * math.pi)
        per_group = per_dimension.unflatten(-1, (self.log_weights.shape[-1], -1)).sum(dim=-1)
        return (self.log_weights + per_group).logsumexp(dim=-2).sum(dim=-1)

    def mean(self) -> Tensor:
        """Return the mean, as [..., D]."""
        return (self.log_weights.exp() * self.means).sum(dim=-2)

    def cdf(self, values: Tensor) -> Tensor:
        """Return the marginal cumulative probability [..., D] of `values` [..., D]."""
        z = (values.unsqueeze(-2) - self.means) * (-self.log_stds).exp()
        return (self.log_weights.exp() * torch.special.ndtr(z)).sum(dim=-2)

    def sample(self, rng: torch.Generator) -> Tensor:
        """Sample a component, then a value [..., D]. Averaging modes (contact, no contact) gives impossible states."""
        uniform = torch.rand(self.log_weights[..., :1, :].shape, generator=rng)
        component = (self.log_weights.exp().cumsum(dim=-2)[..., :-1, :] < uniform).sum(dim=-2, keepdim=True)
        index = component.expand(self.means[..., :1, :].shape)
        means, stds = self.means.gather(-2, index), self.log_stds.gather(-2, index).exp()
        return (means + stds * torch.randn(means.shape, generator=rng)).squeeze(-2)


@dataclass(frozen=True)
class OutputHead:
    """Splits network outputs into a mixture and the termination logit, which is the last output if learned."""

    components: int
    groups: int
    learns_termination: bool

    def __call__(self, outputs: Tensor) -> tuple[GaussianMixture, Tensor]:
        mixture_outputs = outputs[..., :-1] if self.learns_termination else outputs
        return GaussianMixture.from_outputs(mixture_outputs, self.components, self.groups), outputs[..., -1]


@dataclass(frozen=True)
class Prediction:
    """Each ensemble member's predictive distribution over normalized targets, with the inputs that decode it."""

    mixture: GaussianMixture  # [members, batch, ...]
    termination_logits: Tensor  # [members, batch]
    baseline: Tensor  # [batch, state]
    state: Tensor  # [batch, state], not normalized
    action: Tensor  # [batch, actions]

    def compute_disagreement(self) -> Tensor:
        """Return the ensemble disagreement [batch]: the RMS deviation of the members' means (epistemic uncertainty)."""
        means = self.mixture.mean()
        return (means - means.mean(dim=0)).square().mean(dim=(0, 2)).sqrt()


class WorldModel:
    """A probabilistic ensemble that predicts the next state, and the reward and termination if they are unknown.

    The targets are the next state's residual from a baseline, followed by the reward's residual if it is learned.
    `weights` is an exponential moving average of the weights that `ModelTrainer` optimizes.
    """

    def __init__(self, problem: Problem, settings: ModelSettings, rng: torch.Generator) -> None:
        problem = problem.get_model_problem()
        self.problem, self.settings = problem, settings
        template = problem.blank_steps()
        self._state_size = template.state.shape[-1]
        self._shares_finger_layers = settings.resolve_for(problem.spec).by_finger and problem.encoder.has_finger_pair
        self._has_mirror_input = settings.tells_mirror and problem.spec.rig is not None
        input_size = self._compute_raw_inputs(template.state, template.goal, template.action).shape[-1]
        target_size = self._state_size + (not problem.knows_reward)
        groups = 1 if settings.mixture == "joint" else target_size
        self.head = OutputHead(settings.components, groups, not problem.reward_function.is_termination_known)
        output_size = settings.components * (groups + 2 * target_size) + self.head.learns_termination
        sizes, parts = (input_size, *settings.hidden, output_size), 2 if self._shares_finger_layers else 1
        self.network = EnsembleMLP(sizes, settings.members, activation="silu", parts=parts)
        self.weights = self.network.initialize_weights(rng)
        self.input_normalizer = Normalizer.create_identity(input_size)
        self.target_normalizer = Normalizer.create_identity(target_size)
        self.is_trained = False
        """True for loaded weights, whose normalization must not be refitted."""

    def state_dict(self) -> dict[str, Tensor]:
        normalizers = self.input_normalizer.state_dict("model.inputs") | self.target_normalizer.state_dict(
            "model.targets"
        )
        return {"model.weights": self.weights} | normalizers | self.problem.state_dict("model.kinematics")

    def adapt_to(self, current_spec: ProblemSpec) -> WorldModel:
        """Return a model with shared weights whose actions map to the joint ranges of `current_spec`."""
        model = copy(self)
        model.problem = self.problem.adapt_action_ranges(current_spec)
        return model

    def fit_normalizers(self, transitions: Steps, inputs_only: bool) -> None:
        """Fit the input normalizer to `transitions` and, unless `inputs_only`, the target normalizer."""
        if self.is_trained:
            return
        if not inputs_only:
            self.target_normalizer.fit(self._compute_raw_targets(transitions), self.problem.encoder.min_target_scale)
        if not self.problem.encoder.has_scaled_model_inputs:
            self.input_normalizer.fit(self._compute_raw_inputs(transitions.state, transitions.goal, transitions.action))

    def build_examples(self, transitions: Steps, mirrored: bool = False) -> Tensor:
        """Return unnormalized training rows [batch, inputs + targets + 1], whose last column is `terminated`."""
        inputs = self._compute_raw_inputs(transitions.state, transitions.goal, transitions.action, mirrored)
        return torch.column_stack([inputs, self._compute_raw_targets(transitions), transitions.terminated])

    def normalize_examples(self, examples: Tensor) -> Tensor:
        """Normalize the input and target columns of `examples`, which `build_examples` returned."""
        statistics = zip(self.input_normalizer, self.target_normalizer, Normalizer.create_identity(1), strict=True)
        return Normalizer(*map(torch.cat, statistics))(examples)

    def compute_targets(self, transitions: Steps) -> Tensor:
        """Return the normalized targets [batch, targets] of `transitions`."""
        return self.target_normalizer(self._compute_raw_targets(transitions))

    def predict(self, state: Tensor, goal: Tensor, action: Tensor) -> Prediction:
        """Predict with all members from `state` [batch, state], `goal` [batch, goal] and `action` [batch, actions]."""
        outputs = self.network(self.network.unpack(self.weights), self._compute_inputs(state, goal, action))
        return self._build_prediction(outputs, state, action)

    def predict_with_random_members(
        self, state: Tensor, goal: Tensor, action: Tensor, rng: torch.Generator
    ) -> Prediction:
        """Predict each row with one random member, in equal shares. The result has a member axis of size 1."""
        batch_size, members = len(state), self.settings.members
        permutation = torch.randperm(-(-batch_size // members) * members, generator=rng)
        inputs = (
            self._compute_inputs(state, goal, action)
            .index_select(0, permutation % batch_size)
            .unflatten(0, (members, -1))
        )
        outputs = self.network(self.network.unpack(self.weights), inputs).flatten(0, 1)
        return self._build_prediction(outputs.index_select(0, permutation.argsort()[:batch_size])[None], state, action)

    def decode_next_state(self, prediction: Prediction, values: Tensor) -> Tensor:
        """Convert normalized targets `values` [..., batch, targets] to next states [..., batch, state]."""
        return self.problem.encoder.wrap_angles(
            prediction.baseline + self._denormalize_targets(values)[..., : self._state_size]
        )

    def decode_transition(self, prediction: Prediction, values: Tensor, goal: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Convert `values` [..., batch, targets] to the next state, the reward and the termination probability.

        The last two are [..., batch]. They come from the task's functions if known, and otherwise from the model.
        """
        next_state = self.decode_next_state(prediction, values)
        reward, terminated = self.problem.reward_function.compute_reward_and_termination(
            prediction.state, prediction.action, next_state, goal
        )
        if reward is None:
            baseline_reward = self.problem.reward_function.compute_baseline_reward(
                prediction.state, prediction.action, next_state
            )
            reward = baseline_reward + self._denormalize_targets(values)[..., -1]
        if terminated is None:
            return next_state, reward, prediction.termination_logits.sigmoid().mean(dim=0).expand(reward.shape)
        return next_state, reward, terminated.float()

    def _build_prediction(self, outputs: Tensor, state: Tensor, action: Tensor) -> Prediction:
        mixture, termination_logits = self.head(outputs)
        mixture = mixture.scale_std(self.settings.widening)
        return Prediction(mixture, termination_logits, self._compute_baseline(state, action), state, action)

    def _compute_inputs(self, state: Tensor, goal: Tensor, action: Tensor) -> Tensor:
        return self.input_normalizer(self._compute_raw_inputs(state, goal, action))

    def _compute_raw_inputs(self, state: Tensor, goal: Tensor, action: Tensor, mirrored: bool = False) -> Tensor:
        if self._shares_finger_layers:
            blocks = self.problem.encoder.compute_finger_inputs(state, action).unflatten(-1, (2, -1))
        else:
            blocks = self.problem.model_inputs(state, goal, action).unsqueeze(-2)
        if self._has_mirror_input:  # With shared finger layers, this identifies the physical finger of each block.
            sides = SIDE_INDICATORS[: blocks.shape[-2]] * (-1 if mirrored else 1)
            blocks = torch.cat([blocks, sides.expand(*blocks.shape[:-1], 1)], dim=-1)
        return blocks.flatten(-2)

    def _denormalize_targets(self, values: Tensor) -> Tensor:
        return values * self.target_normalizer.scale + self.target_normalizer.mean

    def _compute_baseline(self, state: Tensor, action: Tensor) -> Tensor:
        if self.settings.predicts == "absolute":
            return torch.zeros_like(state)
        return self.problem.expected_state(state, action)

    def _compute_raw_targets(self, transitions: Steps) -> Tensor:
        state_residual = self.problem.difference(
            transitions.next_state, self._compute_baseline(transitions.state, transitions.action)
        )
        if self.problem.knows_reward:
            return state_residual
        baseline_reward = self.problem.reward_function.compute_baseline_reward(
            transitions.state, transitions.action, transitions.next_state
        )
        return torch.column_stack([state_residual, transitions.reward - baseline_reward])


class ModelTrainer:
    """Trains `model` in place with AdamW, on a worker thread so that its updates overlap with those of TD3."""

    def __init__(self, model: WorldModel, compute: ComputeSettings) -> None:
        self.model = model
        self.state = AdamState.initialize(model.weights.to(compute.device, copy=True))
        self._schedule = AdamSchedule(model.settings.learning_rate, model.settings.weight_decay)
        config = (model.network.configure_for_updates(compute), model.head, model.settings.mean_error_weight)
        self._updates = make_update_runner(update_world_model, tuple(self.state), config, compute)
        self._worker = ThreadPoolExecutor(1, initializer=configure_torch, initargs=(compute,))
        # A GPU does not benefit from a second thread, and must not be used by one during CUDA graph capture.
        self._can_overlap, self._has_run = compute.device == "cpu", False

    def state_dict(self) -> dict[str, Tensor]:
        return self.state.state_dict("model_trainer") | {"model_trainer.updates": self._schedule.updates}

    def scale_hyperparameters(self, learning_rate_scale: float, weight_decay_scale: float) -> None:
        """Set the learning rate and the weight decay to these multiples of their configured values."""
        self._schedule.learning_rate = self.model.settings.learning_rate * learning_rate_scale
        self._schedule.weight_decay = self.model.settings.weight_decay * weight_decay_scale

    def start_updates(self, examples: Tensor) -> Callable[[], float]:
        """Start the updates on `examples` asynchronously. Each member trains on different rows.

        Args:
            examples: [updates x members x batch_size, columns], from `WorldModel.build_examples`.

        Returns:
            A function that waits for the updates and returns their mean loss, or raises RunStopped if it is not finite.
                The model's weights change only in that call, so no result depends on thread timing.
        """
        model, settings = self.model, self.model.settings
        batches = model.normalize_examples(examples).unflatten(0, (-1, settings.members, settings.batch_size))
        run_updates = partial(self._updates, batches, self._schedule.advance(len(batches)))
        # The first call compiles. It runs in the caller's thread, so that Ctrl-C can interrupt it.
        get_losses = (
            self._worker.submit(run_updates).result if self._has_run and self._can_overlap else run_updates().clone
        )
        self._has_run = True

        def finish_updates() -> float:
            check_finite("world model loss", loss := float(get_losses().mean()))
            ema_decay = settings.averaging ** (len(batches) / settings.updates_per_step)
            model.weights.lerp_(self.state.weights.cpu(), 1 - ema_decay)
            return loss

        return finish_updates


def update_world_model(state: Tensors, update_inputs: Tensors, config: tuple[EnsembleMLP, OutputHead, float]) -> Tensor:
    """Run one AdamW step on the negative log-likelihood, modify `state` in place, and return the loss.

    `update_inputs` holds normalized examples [members, batch, inputs + targets + 1] and the Adam factors [3].
    """
    adam_state = AdamState(*state)
    batch, factors = update_inputs
    network, head, mean_error_weight = config
    inputs, targets, terminated = batch[..., : network.sizes[0]], batch[..., network.sizes[0] : -1], batch[..., -1]

    def compute_loss(layers: list[Tensor]) -> Tensor:
        mixture, termination_logits = head(network(layers, inputs))
        loss = -mixture.log_prob(targets).mean()
        if mean_error_weight:
            loss = loss + mean_error_weight * (mixture.mean() - targets).abs().sum(dim=-1).mean()
        if head.learns_termination:
            loss = loss + binary_cross_entropy_with_logits(termination_logits, terminated)
        return loss

    gradients, loss = torch.func.grad_and_value(compute_loss)(network.unpack(adam_state.weights))
    copy_state(adam_state, apply_adam_step(adam_state, flatten_tensors(gradients), factors))
    return loss
