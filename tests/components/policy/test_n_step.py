import pytest
import torch

from griplab.components.policy.n_step import accumulate_returns
from griplab.components.policy.replay_buffer import ReplayBuffer
from griplab.components.tasks.catalog import describe_problem, make_problem
from griplab.components.tasks.problem import Steps

PROBLEM = make_problem(describe_problem("valve"))
DISCOUNT = 0.5


def make_episode(angles_deg, goal_deg):
    states = torch.nn.functional.pad(torch.tensor(angles_deg)[:, None], (4, 0))
    count = len(states) - 1
    goals, flags = torch.full((count, 1), goal_deg), torch.zeros(count, dtype=torch.bool)
    return PROBLEM.rejudged(Steps(states[:-1], goals, torch.zeros(count, 4), torch.zeros(count), flags, states[1:]))


def accumulate(episodes, goal_deg=None):
    """Return the 3-step transition from every row. Its cached features are the two valve angles."""
    buffer = ReplayBuffer(PROBLEM, 100, lambda steps: torch.stack([steps.state[:, -1], steps.next_state[:, -1]], dim=1))
    buffer.add(Steps.join(episodes))
    first, *successors = (buffer.unpack(buffer.rows[: len(buffer)].roll(-offset, 0)) for offset in range(3))
    steps = first.steps
    if goal_deg is not None:
        steps = PROBLEM.rejudged(Steps(**vars(steps) | {"goal": torch.full_like(steps.goal, goal_deg)}))
    return accumulate_returns(PROBLEM, first, steps, successors, DISCOUNT)


def test_returns_sum_discounted_rewards_and_stop_at_episode_end():
    batch, horizons = accumulate([make_episode([0.0, 10, 20, 30, 40], 100.0), make_episode([-5.0, -8], 100.0)])
    assert horizons.tolist() == [3, 3, 2, 1, 1]
    assert batch.steps.reward.tolist() == pytest.approx([-90 - 40 - 17.5, -80 - 35 - 15, -70 - 30, -60, -108])
    assert batch.steps.next_state[:, -1].tolist() == [30, 40, 40, 40, -8]
    assert batch.derived.tolist() == [[0, 30], [10, 40], [20, 40], [30, 40], [-5, -8]]
    assert not batch.steps.terminated.any()


def test_episode_that_starts_where_the_last_ended_is_not_joined_to_it():
    _, horizons = accumulate([make_episode([0.0, 10], 100.0), make_episode([10.0, 20], -50.0)])
    assert horizons.tolist() == [1, 1]


def test_relabeled_goal_applies_to_successors_and_terminates_the_return():
    batch, horizons = accumulate([make_episode([0.0, 10, 20, 30], 100.0)], goal_deg=20.0)
    assert (horizons[0], batch.steps.terminated[0]) == (2, True)
    assert batch.steps.reward[0] == pytest.approx(-10 + DISCOUNT * 500)


def test_sampled_rows_are_followed_by_their_successors():
    buffer = ReplayBuffer(PROBLEM, 100)
    buffer.add(make_episode([0.0, 1, 2, 3, 4, 5], 100.0))
    rows = buffer.sample_rows(50, torch.Generator().manual_seed(0), length=2)
    first_deg, second_deg = (buffer.unpack(rows[:, offset]).steps.state[:, -1] for offset in range(2))
    assert torch.equal(second_deg, (first_deg + 1) % 5)
