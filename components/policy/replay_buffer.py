"""The replay buffer."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..tasks.problem import Problem, Steps


class ReplayBatch(NamedTuple):
    """A batch of transitions (`steps`) with the additional columns of their replay buffer."""

    steps: Steps
    penalty: Tensor
    """[batch]: subtracted from the scaled reward. It is separate so that goal relabeling preserves it."""
    derived: Tensor
    """[batch, derived]: the cached result of the buffer's `compute_derived`."""


class ReplayBuffer:
    """A ring buffer of the latest `capacity` transitions, one row each, with uniform sampling.

    A transition is sampled thousands of times, so `compute_derived` (transitions -> [batch, derived]) runs once on
    insertion, and its result is cached in the row.
    """

    def __init__(
        self, problem: Problem, capacity: int, compute_derived: Callable[[Steps], Tensor] | None = None
    ) -> None:
        template = problem.blank_steps()
        self._compute_derived = compute_derived or (lambda transitions: transitions.state[:, :0])
        self._widths = [values.numel() for values in vars(template).values()] + [
            1,
            self._compute_derived(template).numel(),
        ]
        # The OS commits pages on first write, so unused capacity takes no physical memory.
        self.rows = torch.empty(capacity, sum(self._widths))
        self.added_count = 0

    def __len__(self) -> int:
        return min(self.added_count, len(self.rows))

    def add(self, transitions: Steps, penalty: Tensor | None = None, derived: Tensor | None = None) -> None:
        """Append `transitions`.

        `penalty` [batch] defaults to zero, and `derived` to the result of `compute_derived`.
        """
        self.added_count += len(transitions)
        penalty = torch.zeros(len(transitions)) if penalty is None else penalty
        derived = self._compute_derived(transitions) if derived is None else derived
        rows = torch.column_stack([*vars(transitions).values(), penalty, derived])[-len(self.rows) :]
        self.rows.index_copy_(0, torch.arange(self.added_count - len(rows), self.added_count) % len(self.rows), rows)

    @property
    def base_rows(self) -> Tensor:
        """The filled rows without their derived columns."""
        return self.rows[: len(self), : sum(self._widths[:-1])]

    def restore(self, rows: Tensor, added_count: int) -> None:
        """Load saved `rows` and the total `added_count`. Derived columns are recomputed if `rows` lacks them."""
        self.added_count, base_width = added_count, sum(self._widths[:-1])
        filled_rows = self.rows[: len(self)]
        filled_rows[:, : rows.shape[1]] = rows
        if len(rows) and rows.shape[1] == base_width:
            filled_rows[:, base_width:] = self._compute_derived(self.get_all())

    def refresh(self, problem: Problem) -> None:
        """Recompute the rewards and the derived columns of all rows, after a change to `problem`."""
        if len(self):
            batch = self.unpack(self.rows[: len(self)])
            batch.steps.reward.copy_(problem.rejudged(batch.steps).reward)
            batch.derived.copy_(self._compute_derived(batch.steps))

    def sample_rows(self, count: int, rng: torch.Generator, length: int = 1) -> Tensor:
        """Sample `count` packed rows uniformly with replacement, each with its successors: [count, length, columns]."""
        indices = torch.randint(len(self), (count, 1), generator=rng) + torch.arange(length)
        return self.rows.index_select(0, indices.flatten() % len(self)).view(count, length, -1)

    def sample(self, count: int, rng: torch.Generator) -> ReplayBatch:
        """Sample `count` transitions uniformly with replacement."""
        return self.unpack(self.sample_rows(count, rng)[:, 0])

    def get_all(self) -> Steps:
        """Return all transitions in storage order, as views of the buffer."""
        return self.unpack(self.rows[: len(self)]).steps

    def unpack(self, rows: Tensor) -> ReplayBatch:
        """Split packed `rows` [batch, columns] into their fields."""
        state, goal, action, reward, terminated, next_state, penalty, derived = rows.split(self._widths, dim=-1)
        transitions = Steps(state, goal, action, reward[:, 0], terminated[:, 0].bool(), next_state)
        return ReplayBatch(transitions, penalty[:, 0], derived)
