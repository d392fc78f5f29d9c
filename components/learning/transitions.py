"""Datasets as NumPy arrays of transitions, for external offline RL code."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..store.dataset import Snapshot
from ..tasks.compatibility import convert_snapshot
from ..tasks.problem import Problem


@dataclass(frozen=True)
class Transitions:
    """Arrays with one row per transition. Indexing returns a dict, so this is a PyTorch map-style dataset."""

    observation: np.ndarray
    goal: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_observation: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    """The episode ended without termination, so the next state's value should be bootstrapped."""
    episode: np.ndarray
    """The episode's index in the dataset."""
    sensors: dict[str, np.ndarray]
    """By name, the sensors that every episode has, such as `servo_load`, as measured with `observation`."""
    next_sensors: dict[str, np.ndarray]
    features: np.ndarray | None = None
    """The policy network's inputs before normalization. Only `load_task_transitions` sets these and `next_features`."""
    next_features: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.action)

    def __getitem__(self, rows: Any) -> dict[str, Any]:
        return {
            name: _select_rows(values, rows) if isinstance(values, dict) else values[rows]
            for name, values in vars(self).items()
            if values is not None
        }


def _select_rows(arrays: dict[str, np.ndarray], rows: Any) -> dict[str, np.ndarray]:
    return {name: values[rows] for name, values in arrays.items()}


def load_stored_transitions(snapshot: Snapshot) -> Transitions:
    """Return the transitions of `snapshot` with their stored goals and rewards."""
    episodes, rows = snapshot.episodes, snapshot.episodes.observation_rows
    is_last = np.diff(episodes.episode_indices, append=len(episodes)) > 0
    return Transitions(
        observation=episodes.observations[rows],
        goal=episodes.goals[rows],
        action=episodes.actions,
        reward=episodes.rewards,
        next_observation=episodes.observations[rows + 1],
        terminated=episodes.step_terminated,
        truncated=is_last & ~episodes.step_terminated,
        episode=snapshot.numbers[episodes.episode_indices],
        sensors=_select_rows(episodes.sensors, rows),
        next_sensors=_select_rows(episodes.sensors, rows + 1),
    )


def load_task_transitions(snapshot: Snapshot, problem: Problem) -> Transitions:
    """Return the transitions of `snapshot` with the goals, rewards and features that `problem` defines."""
    snapshot = convert_snapshot(snapshot, problem)
    stored, transitions = load_stored_transitions(snapshot), problem.to_transitions(snapshot.episodes)
    terminated = transitions.terminated.numpy()
    return replace(
        stored,
        reward=transitions.reward.numpy(),
        terminated=terminated,
        truncated=(stored.terminated | stored.truncated) & ~terminated,
        features=problem.features(transitions.state, transitions.goal).numpy(),
        next_features=problem.features(transitions.next_state, transitions.goal).numpy(),
    )
