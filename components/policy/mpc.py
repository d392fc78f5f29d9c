"""Sampling-based model-predictive control (MPC) with the world model and the critics."""

import torch
from torch import Tensor

from ..settings import MPCSettings
from ..tasks.problem import Problem
from ..world_model.ensemble import GaussianMixture, Prediction, WorldModel
from .td3 import ActorCritic

STD_DECAY = 0.4
"""Factor on the perturbations' standard deviation from one MPC iteration to the next."""
MEAN_NOISE_STD = 0.2
"""Noise on the members' means in normalized units. It smooths the success bonus, so that near misses score too."""
PARTIAL_REWARD_SEARCH_SCALE = 0.3
"""The default search scale if the reward is a known baseline plus a learned residual."""


class SamplingMPC:
    """Refines the actor's action by iterated sampling and elite averaging, like the cross-entropy method.

    All noise is drawn once from `rng` and saved with the policy, so the action is a deterministic function of the
    observation. `disagreement_penalty` is in scaled reward per unit of ensemble disagreement.
    """

    def __init__(
        self,
        networks: ActorCritic,
        model: WorldModel,
        settings: MPCSettings,
        disagreement_penalty: float,
        rng: torch.Generator,
    ) -> None:
        self.networks, self.model, self.settings = networks, model, settings
        self.disagreement_penalty = disagreement_penalty
        self.search_scale = _get_default_search_scale(networks.problem) if settings.trust is None else settings.trust
        shape = (settings.rounds, settings.candidates, networks.problem.layout.action_size)
        stds = settings.spread * STD_DECAY ** torch.arange(settings.rounds)
        self.perturbations = torch.randn(shape, generator=rng) * stds[:, None, None]
        self.perturbations[:, 0] = 0  # Candidate 0 is the current action, unperturbed.
        # Common random numbers: all candidates share one noise sample, which reduces the variance of score differences.
        shape = (model.settings.components, model.settings.members, len(model.target_normalizer.mean))
        self.common_random_numbers = torch.randn(shape, generator=rng).unsqueeze(2)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the perturbations [rounds, candidates, actions] and the noise [components, members, 1, targets]."""
        return {"look_ahead.nudges": self.perturbations, "look_ahead.luck": self.common_random_numbers}

    def act(self, state: Tensor, goal: Tensor, collecting: bool) -> Tensor:
        """Map `state` [batch, state] and `goal` [batch, goal] to actions [batch, actions] in [-1, 1].

        With `collecting`, the search uses its full scale and adds an exploration bonus for ensemble disagreement.
        """
        action, scale = self.networks.act(state, goal), 1 if collecting else self.search_scale
        if not scale:
            return action
        candidate_count = self.settings.candidates
        states, goals = (rows[:, None].expand(-1, candidate_count, -1).flatten(0, 1) for rows in (state, goal))
        for perturbations in self.perturbations * scale:
            candidates = (action[:, None] + perturbations).clamp(-1, 1)
            prediction = self.model.predict(states, goals, candidates.flatten(0, 1))
            scores = self._score_candidates(prediction, goals, self.settings.depth).view(-1, candidate_count)
            if collecting and self.settings.curiosity and candidate_count > 1:
                disagreement = prediction.compute_disagreement().view(-1, candidate_count)
                scores = _standardize(scores) + self.settings.curiosity * _standardize(disagreement)
            elite_indices = scores.topk(min(self.settings.elite, candidate_count)).indices
            action = candidates.gather(1, elite_indices[..., None].expand(-1, -1, action.shape[-1])).mean(dim=1)
        return action

    def _score_candidates(self, prediction: Prediction, goal: Tensor, horizon: int) -> Tensor:
        """Return the expected return [batch] over `horizon` steps, with the critics as terminal value."""
        weights, outcomes = self._sample_outcomes(prediction.mixture)
        next_state, reward, termination_probability = self.model.decode_transition(prediction, outcomes, goal)
        if horizon > 1:
            state = self.model.decode_next_state(prediction, prediction.mixture.mean().mean(dim=0))
            next_prediction = self.model.predict(state, goal, self.networks.act(state, goal))
            value = self._score_candidates(next_prediction, goal, horizon - 1)
        else:
            goals = goal.expand(*reward.shape, -1)
            value = self.networks.estimate_value(next_state.flatten(0, 2), goals.flatten(0, 2)).view(reward.shape)
        returns = reward * self.networks.reward_scale + self.networks.discount * (1 - termination_probability) * value
        expected_return = (weights * returns).sum(dim=0).mean(dim=0)
        if self.disagreement_penalty:
            return expected_return - self.disagreement_penalty * prediction.compute_disagreement()
        return expected_return

    def _sample_outcomes(self, mixture: GaussianMixture) -> tuple[Tensor, Tensor]:
        """Return the outcomes' weights and their normalized targets [outcomes, members, batch, targets]."""
        if self.settings.outcomes == "members":
            return torch.ones(()), mixture.mean() + MEAN_NOISE_STD * self.common_random_numbers[:1]
        log_weights, means, log_stds = (tensor.movedim(2, 0) for tensor in mixture)
        return log_weights.exp().mean(dim=-1), means + log_stds.exp() * self.common_random_numbers


def _get_default_search_scale(problem: Problem) -> float:
    """Return a smaller scale the more of the reward is learned, because MPC exploits reward model errors."""
    if problem.knows_reward:
        return 1.0
    return PARTIAL_REWARD_SEARCH_SCALE if problem.reward_function.has_baseline_reward else 0.0


def _standardize(values: Tensor) -> Tensor:
    return (values - values.mean(dim=-1, keepdim=True)) / (values.std(dim=-1, keepdim=True) + 1e-9)
