"""Helpers of the Minari and D4RL importers: array validation, action normalization and time-limit handling."""

import re
from dataclasses import dataclass

import numpy as np

from ..episodes import Episodes, Layout, Origin
from ..manifest import GYM_PREFIX, CorruptDataError

MAX_IMPORT_BYTES = 3 * 2**30


@dataclass(frozen=True)
class ImportedData:
    """A dataset read from another format."""

    layout: Layout
    episodes: Episodes
    origins: list[Origin]
    origin_index: np.ndarray  # [E], into origins
    synthetic: bool
    notes: list[str]
    """Messages for the user about assumptions and conversions."""


@dataclass(frozen=True)
class InstalledEnvironment:
    """The action bounds and time limit of a registered Gymnasium environment."""

    action_low: np.ndarray
    action_high: np.ndarray
    steps_per_episode: int | None


def inspect_environment(
    task: str, observation_size: int, action_size: int, notes: list[str]
) -> InstalledEnvironment | None:
    """Instantiate the environment of `task` (`gym:ID`). If that fails, append to `notes` and return None.

    Raises:
        CorruptDataError: Its spaces do not match `observation_size` and `action_size`.
    """
    import gymnasium

    try:
        with gymnasium.make(task.removeprefix(GYM_PREFIX)) as env:
            observation_space, action_space, spec = env.observation_space, env.action_space, env.spec
    except (gymnasium.error.Error, ImportError) as error:
        notes.append(f"{task} cannot be instantiated ({error}), so offline training will run without evaluation.")
        return None
    sizes = (gymnasium.spaces.flatdim(observation_space), gymnasium.spaces.flatdim(action_space))
    if not isinstance(action_space, gymnasium.spaces.Box) or sizes != (observation_size, action_size):
        raise CorruptDataError(
            f"the observation and action sizes are {(observation_size, action_size)}, but {task} has sizes {sizes} "
            f"and the action space {action_space}"
        )
    low, high = action_space.low.ravel().astype(float), action_space.high.ravel().astype(float)
    return InstalledEnvironment(low, high, spec.max_episode_steps if spec else None)


def make_placeholder_task(namespace: str, name: str) -> str:
    """Return a task name with no registered environment: such data trains offline without evaluation."""
    return f"{GYM_PREFIX}{namespace}/" + re.sub(r"[^\w.-]+", "-", name)[:100]


def to_matrix(values: np.ndarray, name: str, row_count: int) -> np.ndarray:
    """Reshape the array `name` to [row_count, size], or raise CorruptDataError."""
    if len(values) != row_count:
        raise CorruptDataError(f"{name} has {len(values)} rows, expected {row_count}")
    return values.reshape(row_count, -1)


def to_column(values: np.ndarray, name: str, row_count: int) -> np.ndarray:
    """Reshape the array `name` from [row_count] or [row_count, 1] to [row_count], or raise CorruptDataError."""
    if to_matrix(values, name, row_count).shape[1] != 1:
        raise CorruptDataError(f"{name} has shape {values.shape}, expected one value per step")
    return values.reshape(row_count)


def to_flags(values: np.ndarray, name: str, row_count: int) -> np.ndarray:
    """Convert the array `name` to [row_count] bool, or raise CorruptDataError."""
    if not np.isfinite(values).all():
        raise CorruptDataError(f"{name} contains NaN or infinity")
    return to_column(values, name, row_count).astype(bool)


def normalize_actions(actions: np.ndarray, low: np.ndarray, high: np.ndarray, notes: list[str]) -> np.ndarray:
    """Scale `actions` [N, action_size] from [`low`, `high`] to [-1, 1]. Clipping is reported in `notes`."""
    if not low.shape == high.shape == actions.shape[1:] or not (np.isfinite(high - low) & (low < high)).all():
        raise CorruptDataError(
            f"actions of size {actions.shape[1]} require finite bounds of the same size with low < high"
        )
    scaled = (actions - (high + low) / 2) / ((high - low) / 2)
    if clipped_count := int((np.abs(scaled) > 1 + 1e-5).any(axis=1).sum()):
        notes.append(f"{clipped_count:,} actions were outside their bounds and were clipped.")
    # Infinite values are not clipped, so that `check_episodes` rejects them.
    return np.where(np.isfinite(scaled), np.clip(scaled, -1, 1), scaled)


def resolve_terminations(
    lengths: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    notes: list[str],
    *,
    stated_limit: int | None,
    default_limit: int | None,
) -> np.ndarray:
    """Return `terminated` without the episodes that only reached a time limit. Arrays have one entry per episode.

    `stated_limit` is the time limit of the recording, from the user or the metadata. `default_limit` is that of the
    registered environment, which the recording may have overridden. Raises CorruptDataError if the flags are ambiguous.
    """
    if truncated.any():
        if not terminated[truncated].all():
            return terminated
        notes.append("Every truncated step is also flagged as terminal. These steps were imported as truncated.")
        return terminated & ~truncated
    # The end of the file truncates the last episode, which is no evidence of how time limits are flagged.
    is_complete = np.append(np.ones(len(lengths) - 1, dtype=bool), terminated[-1])
    limit, max_length = stated_limit or default_limit, int(lengths[is_complete].max(initial=0))
    if not stated_limit and max_length != limit:
        _reject_ambiguous_limit(lengths[is_complete], terminated[is_complete], max_length)
    if not limit:
        return terminated
    is_at_limit = is_complete & (lengths % limit == 0)
    if not (is_at_limit.any() and terminated[is_at_limit].all()):
        return terminated
    notes.append(
        f"{is_at_limit.sum():,} episodes are flagged as terminal at the time limit of {limit:,} steps, and none as "
        "truncated. They were imported as truncated."
    )
    return terminated & ~is_at_limit


def _reject_ambiguous_limit(lengths: np.ndarray, terminated: np.ndarray, max_length: int) -> None:
    """Raise CorruptDataError if terminal episode lengths peak at `max_length`, which suggests a time limit."""
    is_longest = lengths == max_length
    if is_longest.sum() > max(1, (lengths == max_length - 1).sum()) and terminated[is_longest].all():
        raise CorruptDataError(
            f"the {is_longest.sum():,} longest episodes are all flagged as terminal after exactly {max_length} steps "
            "and none as truncated, so the flag may include a time limit. "
            f"If it does, add --episode-steps {max_length}. "
            f"If they are terminal states, pass the true time limit or --episode-steps {max_length + 1}"
        )
