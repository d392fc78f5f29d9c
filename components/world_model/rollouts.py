"""Model rollouts: synthetic transitions from running a policy in the world model."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..settings import RolloutSettings
from ..store.episodes import Episodes
from ..tasks.problem import Problem, Steps
from .ensemble import WorldModel


@dataclass(frozen=True)
class Rollouts:
    """Synthetic transitions (`steps`), ordered by time step and then by rollout."""

    steps: Steps
    rollout_index: Tensor
    """[transitions]: the index of each transition's start state."""

    def to_episodes(self, problem: Problem) -> Episodes:
        """Convert each rollout to an episode with zero robot time."""
        transitions = self.steps[self.rollout_index.argsort(stable=True)]
        lengths = self.rollout_index.bincount().numpy()
        ends = np.cumsum(lengths)
        terminated = transitions.terminated.numpy()[ends - 1]

        def append_final_rows(rows: Tensor, next_rows: Tensor) -> np.ndarray:
            return np.insert(rows.numpy(), ends, next_rows.numpy()[ends - 1], axis=0)

        sensors, next_sensors = map(problem.encoder.get_sensors, (transitions.state, transitions.next_state))
        return Episodes(
            lengths=lengths,
            terminated=terminated,
            success=terminated & (problem.reward_function.is_termination_known and problem.layout.has_success),
            observations=append_final_rows(
                problem.encoder.to_observation(transitions.state),
                problem.encoder.to_observation(transitions.next_state),
            ),
            goals=append_final_rows(transitions.goal, transitions.goal),
            durations_s=np.zeros(len(transitions) + len(lengths), dtype=np.float32),
            actions=transitions.action.numpy(),
            rewards=transitions.reward.numpy(),
            sensors={name: append_final_rows(sensors[name], next_sensors[name]) for name in sensors},
        )


def generate_rollouts(
    model: WorldModel,
    act: Callable[[Tensor, Tensor], Tensor],
    state: Tensor,
    goal: Tensor,
    settings: RolloutSettings,
    rng: torch.Generator,
) -> Rollouts:
    """Roll out the policy `act` in `model` for `settings.length` steps, or until termination.

    Args:
        model: The world model.
        act: Maps states and goals to actions [batch, actions].
        state: Start states, [rollouts, state].
        goal: [rollouts, goal]. Constant within a rollout.
        settings: Horizon, action noise and ensemble sampling mode.
        rng: Source of all randomness.
    """
    rollout_index = torch.arange(len(state))
    transitions, rollout_indices = [], []
    for _ in range(settings.length):
        action = act(state, goal)
        action = (action + settings.noise * torch.randn(action.shape, generator=rng)).clamp(-1, 1)
        if settings.average_members:
            prediction = model.predict(state, goal, action)
        else:
            prediction = model.predict_with_random_members(state, goal, action, rng)
        targets = prediction.mixture.sample(rng).mean(dim=0)
        next_state, reward, termination_probability = model.decode_transition(prediction, targets, goal)
        terminated = torch.rand(termination_probability.shape, generator=rng) < termination_probability
        transitions.append(Steps(state, goal, action, reward, terminated, next_state))
        rollout_indices.append(rollout_index)
        state, goal, rollout_index = next_state[~terminated], goal[~terminated], rollout_index[~terminated]
        if not len(rollout_index):
            break
    return Rollouts(Steps.join(transitions), torch.cat(rollout_indices))
