"""Twin Delayed DDPG (TD3; Fujimoto et al., 2018): the actor-critic networks and their update.

The critic updates, the delayed actor update, Adam and the target update compile into one graph.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..nn.compute import ComputeSettings, check_finite
from ..nn.network import EnsembleMLP, Normalizer, flatten_tensors
from ..nn.updates import AdamSchedule, AdamState, Tensors, apply_adam_step, copy_state, make_update_runner
from ..settings import TD3Settings
from ..tasks.problem import Problem, Steps
from .replay_buffer import ReplayBatch

METRIC_NAMES = ("critic_loss", "actor_loss", "q_mean")


def resolve_discount(problem: Problem, settings: TD3Settings) -> float:
    """Return `settings.discount`, or by default 1 - 2 / T for episode length T, clipped to [0.8, 0.99]."""
    default_discount = min(max(1 - 2 / problem.steps_per_episode, 0.8), 0.99)
    return default_discount if settings.discount is None else settings.discount


class ActorCritic:
    """The actor and the twin critics for inference, with their feature normalizer and reward scale.

    The weights are an exponential moving average of those that `TD3` optimizes.
    """

    def __init__(self, problem: Problem, settings: TD3Settings, rng: torch.Generator) -> None:
        self.problem, self.settings = problem, settings
        template = problem.blank_steps()
        feature_size = problem.features(template.state, template.goal).shape[-1]
        action_size = problem.layout.action_size
        self.actor = EnsembleMLP((feature_size, *settings.hidden, action_size), 1, settings.actor_norm)
        self.critics = EnsembleMLP((feature_size + action_size, *settings.hidden, 1), 2, settings.critic_norm)
        self.actor_weights = self.actor.initialize_weights(rng)
        self.critic_weights = self.critics.initialize_weights(rng)
        self.feature_normalizer = Normalizer.create_identity(feature_size)
        self.reward_scale = torch.tensor(settings.reward_scale or problem.reward_scale)
        self.is_trained = False
        """True for loaded weights, whose normalization must not be refitted."""
        self.discount = resolve_discount(problem, settings)

    def state_dict(self) -> dict[str, Tensor]:
        weights = {"actor.weights": self.actor_weights, "critics.weights": self.critic_weights}
        encoding = self.feature_normalizer.state_dict("features") | self.problem.state_dict("kinematics")
        return weights | encoding | {"reward_scale": self.reward_scale}

    def fit_normalizers(self, transitions: Steps, inputs_only: bool) -> None:
        """Fit the feature normalizer to `transitions` and, unless `inputs_only`, the reward scale."""
        if self.problem.encoder.has_scaled_features or self.is_trained:
            return
        self.feature_normalizer.fit(self.problem.features(transitions.state, transitions.goal))
        if inputs_only or self.settings.reward_scale is not None:
            return
        if max_reward := float(transitions.reward.abs().max()):
            self.reward_scale.fill_(1 / max_reward)

    def compute_features(self, state: Tensor, goal: Tensor, body_features: Tensor | None = None) -> Tensor:
        """Return the normalized network inputs [..., features]. `body_features` is their cached goal-free part."""
        features = self.problem.features(state, goal, body_features)
        return features if self.problem.encoder.has_scaled_features else self.feature_normalizer(features)

    def act(self, state: Tensor, goal: Tensor) -> Tensor:
        """Map `state` [batch, state] and `goal` [batch, goal] to deterministic actions [batch, actions] in [-1, 1]."""
        return self._compute_action(self.compute_features(state, goal))

    def estimate_value(self, state: Tensor, goal: Tensor) -> Tensor:
        """Return the actor's value of `state` and `goal` as [batch], in scaled reward and with shaping undone."""
        features = self.compute_features(state, goal)
        inputs = torch.cat([features, self.problem.action_codec.encode(self._compute_action(features))], dim=-1)
        shaped_value = self.critics(self.critics.unpack(self.critic_weights), inputs)[..., 0].mean(dim=0)
        return shaped_value + self.compute_potential(state, goal)

    def compute_potential(self, state: Tensor, goal: Tensor) -> Tensor:
        """Return the shaping potential [...]: the scaled discounted return of remaining in `state` [..., state].

        Potential-based shaping leaves the optimal policy unchanged (Ng et al., 1999).
        """
        if not self.settings.shaping:
            return torch.zeros(state.shape[:-1])
        return self.problem.reward_function.compute_idle_reward(state, goal) * (self.reward_scale / (1 - self.discount))

    def _compute_action(self, features: Tensor) -> Tensor:
        return self.problem.action_codec.decode(self.actor(self.actor.unpack(self.actor_weights), features)[0].tanh())


class TD3UpdateConfig(NamedTuple):
    """The constants of `update_td3`. Fields after the first two are copied from `TD3Settings` by name."""

    actor: EnsembleMLP
    critics: EnsembleMLP
    tau: float
    target_noise: float
    target_noise_clip: float
    saturation_penalty: float
    imitation: float


class TD3:
    """Trains `networks` in place. Holds the online weights, the target networks and the Adam state."""

    def __init__(self, networks: ActorCritic, compute: ComputeSettings) -> None:
        self.networks, settings = networks, networks.settings
        actor, critics = (
            weights.to(compute.device, copy=True) for weights in (networks.actor_weights, networks.critic_weights)
        )
        self.actor, self.critics = AdamState.initialize(actor), AdamState.initialize(critics)
        self.target_actor, self.target_critics = actor.clone(), critics.clone()
        self._actor_schedule = AdamSchedule(settings.actor_learning_rate)
        self._critic_schedule = AdamSchedule(settings.critic_learning_rate)
        architectures = networks.actor.configure_for_updates(compute), networks.critics.configure_for_updates(compute)
        config = TD3UpdateConfig(*architectures, *(getattr(settings, name) for name in TD3UpdateConfig._fields[2:]))
        # The current joint ranges in the networks' action space: narrower than [-1, 1] if a range has shrunk.
        action_limits = torch.tensor([[-1.0], [1.0]]).expand(-1, networks.problem.layout.action_size)
        bounds = networks.problem.action_codec.encode(action_limits).clamp(-1, 1).to(compute.device)
        state = (*self.actor, *self.critics, self.target_actor, self.target_critics, bounds)
        self.updates = make_update_runner(update_td3, state, config, compute)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the live training tensors by checkpoint name."""
        return {
            **self.actor.state_dict("td3.actor"),
            **self.critics.state_dict("td3.critics"),
            "td3.actor.updates": self._actor_schedule.updates,
            "td3.critics.updates": self._critic_schedule.updates,
            "td3.target_actor": self.target_actor,
            "td3.target_critics": self.target_critics,
        }

    def train(self, batch: ReplayBatch, rng: torch.Generator, horizons: Tensor | int = 1) -> dict[str, float]:
        """Run one critic update per minibatch, and one actor and target update per `policy_delay` minibatches.

        Args:
            batch: Concatenated minibatches; its length is a multiple of policy_delay x batch_size. `derived` holds the
                body features of the state and of the next state.
            rng: Source of the target policy smoothing noise.
            horizons: [batch], the number of steps that each transition spans.

        Returns:
            The mean of each of METRIC_NAMES.

        Raises:
            RunStopped: A loss is not finite. The inference weights are then unchanged.
        """
        networks, settings, transitions = self.networks, self.networks.settings, batch.steps
        noise = torch.randn(transitions.action.shape, generator=rng)
        states = torch.stack([transitions.state, transitions.next_state])
        body_features = batch.derived.unflatten(1, (2, -1))
        goals = transitions.goal.expand(2, -1, -1)
        features, next_features = networks.compute_features(states, goals, body_features.transpose(0, 1))
        potential, next_potential = networks.compute_potential(states, goals)
        # Bootstrap through truncation: only termination masks the next state's value.
        discount = networks.discount**horizons * ~transitions.terminated
        reward = transitions.reward * networks.reward_scale - batch.penalty + discount * next_potential - potential
        columns = (
            features,
            networks.problem.action_codec.encode(transitions.action),
            next_features,
            noise,
            reward,
            discount,
        )
        group_count = len(transitions) // (settings.policy_delay * settings.batch_size)
        metrics = self.updates(
            *(column.view(group_count, settings.policy_delay, settings.batch_size, -1) for column in columns),
            self._critic_schedule.advance(group_count * settings.policy_delay).view(group_count, -1, 3),
            self._actor_schedule.advance(group_count),
        )
        mean_metrics = dict(zip(METRIC_NAMES, metrics.mean(dim=0).tolist(), strict=True))
        check_finite("TD3 loss", sum(mean_metrics.values()))
        ema_decay = settings.averaging ** (group_count * settings.policy_delay / settings.updates_per_step)
        networks.actor_weights.lerp_(self.actor.weights.cpu(), 1 - ema_decay)
        networks.critic_weights.lerp_(self.critics.weights.cpu(), 1 - ema_decay)
        return mean_metrics


def update_td3(state: Tensors, batch: Tensors, config: TD3UpdateConfig) -> Tensor:
    """Run `policy_delay` critic updates, one actor update and one Polyak update.

    Args:
        state: The actor's and the critics' `AdamState`, both target weight vectors, and the action bounds [2, actions].
            Modified in place.
        batch: Features, action, next features, standard normal noise, reward and discount, each [policy_delay, batch,
            size], then the Adam factors of the critics [policy_delay, 3] and of the actor [3].
        config: Architectures and hyperparameters.

    Returns:
        The values of METRIC_NAMES, as [3].
    """
    old_actor, old_critics = AdamState(*state[:3]), AdamState(*state[3:6])
    target_actor, target_critics, bounds = state[6:]
    features, action, next_features, noise, reward, discount, critic_factors, actor_factors = batch
    inputs = torch.cat([features, action], dim=-1)
    noise = (noise * config.target_noise).clamp(-config.target_noise_clip, config.target_noise_clip)

    # The target networks are constant until the actor update, so one pass computes all TD targets.
    next_features = next_features.flatten(0, 1)
    next_action = config.actor(config.actor.unpack(target_actor), next_features)[0].tanh()
    next_inputs = torch.cat([next_features, (next_action + noise.flatten(0, 1)).clamp(*bounds)], dim=-1)
    next_value = config.critics(config.critics.unpack(target_critics), next_inputs).amin(dim=0)
    targets = reward + discount * next_value.view(reward.shape)

    critics = old_critics
    for index in range(len(inputs)):
        gradients, critic_loss = torch.func.grad_and_value(_compute_critic_loss)(
            config.critics.unpack(critics.weights), inputs[index], targets[index], config
        )
        critics = apply_adam_step(critics, flatten_tensors(gradients), critic_factors[index])

    gradients, (actor_loss, (q_mean, statistics)) = torch.func.grad_and_value(_compute_actor_loss, has_aux=True)(
        config.actor.unpack(old_actor.weights), critics.weights, features[-1], action[-1], bounds, config
    )
    actor = apply_adam_step(old_actor, flatten_tensors(gradients), actor_factors)
    actor = AdamState(config.actor.update_batch_statistics(actor.weights, statistics), *actor[1:])

    target_actor.add_(config.tau * (actor.weights - target_actor))
    target_critics.add_(config.tau * (critics.weights - target_critics))
    copy_state(old_actor, actor)
    copy_state(old_critics, critics)
    return torch.stack([critic_loss, actor_loss, q_mean])


def _compute_critic_loss(layers: list[Tensor], inputs: Tensor, targets: Tensor, config: TD3UpdateConfig) -> Tensor:
    return (config.critics(layers, inputs) - targets).square().mean(dim=(1, 2)).sum()


def _compute_actor_loss(
    layers: list[Tensor],
    critic_weights: Tensor,
    features: Tensor,
    stored_action: Tensor,
    bounds: Tensor,
    config: TD3UpdateConfig,
) -> tuple[Tensor, tuple[Tensor, list[Tensor]]]:
    """Return (loss, (mean Q-value, batch norm statistics)) for the actor weights `layers`."""
    statistics: list[Tensor] = []
    pre_tanh = config.actor(layers, features, statistics)[0]
    action = pre_tanh.tanh()
    # Straight-through clamp: an out-of-bounds action still receives a gradient.
    action = action + (action.clamp(*bounds) - action).detach()
    first_critic = [layer[:1] for layer in config.critics.unpack(critic_weights)]
    q_value = config.critics(first_critic, torch.cat([features, action], dim=-1))
    loss = config.saturation_penalty * pre_tanh.square().mean() - q_value.mean()
    if config.imitation:
        loss = loss + config.imitation * q_value.abs().mean().detach() * (action - stored_action).square().mean()
    return loss, (q_value.mean(), statistics)
