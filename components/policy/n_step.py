"""n-step returns, which propagate a reward to earlier states in fewer updates than one-step targets do."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..tasks.problem import Problem, Steps
from .replay_buffer import ReplayBatch


def accumulate_returns(
    problem: Problem, first: ReplayBatch, relabeled: Steps, successors: Sequence[ReplayBatch], discount: float
) -> tuple[ReplayBatch, Tensor]:
    """Extend each transition of `first` over the `successors` that continue its episode.

    Args:
        first: The sampled transitions. `derived` holds the body features of the state and of the next state.
        relabeled: `first.steps`, or a copy with other goals and their rewards.
        successors: The rows that follow those of `first` in the replay buffer, in order.

    Returns:
        Transitions with the discounted sum of the rewards and the last next state, and their horizons [batch].
    """
    total, penalty, horizons = relabeled, first.penalty, torch.ones(len(relabeled))
    body_features, next_body_features = first.derived.chunk(2, dim=1)
    is_continued = torch.ones(len(relabeled), dtype=torch.bool)
    for offset, successor in enumerate(successors, 1):
        steps = successor.steps
        is_consecutive = (steps.state == total.next_state).all(dim=1) & (steps.goal == first.steps.goal).all(dim=1)
        is_continued = is_continued & is_consecutive & ~total.terminated
        if relabeled is not first.steps:
            steps = problem.rejudged(replace(steps, goal=total.goal))
        weights = is_continued * discount**offset
        total = replace(
            total,
            reward=total.reward + weights * steps.reward,
            terminated=steps.terminated.where(is_continued, total.terminated),
            next_state=steps.next_state.where(is_continued[:, None], total.next_state),
        )
        next_body_features = successor.derived.chunk(2, dim=1)[1].where(is_continued[:, None], next_body_features)
        penalty, horizons = penalty + weights * successor.penalty, horizons + is_continued
    return ReplayBatch(total, penalty, torch.cat([body_features, next_body_features], dim=1)), horizons
