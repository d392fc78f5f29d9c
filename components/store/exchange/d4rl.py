"""Import of D4RL-style HDF5 files: flat arrays with one row per step, and flags for the episode boundaries."""

from pathlib import Path

import h5py
import numpy as np

from ...errors import UserError
from ..episodes import Episodes, Layout, Origin
from ..hdf5 import BoundedArrayReader, get_subgroup, open_hdf5, reject_links
from ..manifest import GYM_PREFIX, CorruptDataError
from .common import (
    MAX_IMPORT_BYTES,
    ImportedData,
    InstalledEnvironment,
    inspect_environment,
    make_placeholder_task,
    normalize_actions,
    resolve_terminations,
    to_column,
    to_flags,
    to_matrix,
)

# Array names for episode boundaries, which differ between the libraries that write such files.
TERMINATION_KEYS = ("terminals", "terminations", "terminated", "terminateds", "is_terminal", "dones", "done")
TRUNCATION_KEYS = ("timeouts", "timeout", "truncations", "truncated", "truncateds", "TimeLimit.truncated")
LAST_STEP_KEYS = ("episode_terminals", "episode_ends", "is_last", "dones", "done", "dones_float")
"""Flags that cover both termination and truncation."""
FIRST_STEP_KEYS = ("episode_starts", "is_first")
EPISODE_ID_KEYS = ("episode_ids", "episode_id", "episode_index", "episodes", "episode", "traj_ids", "trajectory_ids")
LENGTH_KEYS = ("episode_lengths", "traj_lengths", "trajectory_lengths")


def read_episode_ends(
    file: h5py.File, reader: BoundedArrayReader, step_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return three [step_count] bool masks: terminated steps, truncated steps, and all last steps of episodes."""
    groups = [file, get_subgroup(file, "infos")] if isinstance(file.get("infos"), h5py.Group) else [file]

    def read_arrays(names: tuple[str, ...]) -> list[tuple[str, np.ndarray]]:
        return [(name, reader.read_array(group, name)) for group in groups for name in names if name in group]

    if not (termination_arrays := read_arrays(TERMINATION_KEYS)):
        raise CorruptDataError("'terminals' is missing, and so are 'terminations' and 'dones'")
    name, values = termination_arrays[0]
    terminated, truncated = to_flags(values, name, step_count), np.zeros(step_count, dtype=bool)
    for name, values in read_arrays(TRUNCATION_KEYS):
        truncated |= to_flags(values, name, step_count)
    is_last = terminated | truncated
    for name, values in read_arrays(LAST_STEP_KEYS):
        has_row_indices = name == "episode_ends" and values.max(initial=0) > 1
        is_last |= (
            _convert_stops_to_mask(values, name, step_count) if has_row_indices else to_flags(values, name, step_count)
        )
    for name, values in read_arrays(FIRST_STEP_KEYS):
        is_last[:-1] |= to_flags(values, name, step_count)[1:]
    for name, values in read_arrays(EPISODE_ID_KEYS):
        is_last[:-1] |= np.diff(to_column(values, name, step_count)) != 0
    for name, values in read_arrays(LENGTH_KEYS):
        is_last |= _convert_stops_to_mask(np.cumsum(values), name, step_count)
    return terminated, truncated, is_last


def compute_step_indices(is_last: np.ndarray) -> np.ndarray:
    """Return each step's index within its episode, given the [N] bool mask `is_last` of last steps."""
    steps = np.arange(len(is_last))
    return steps - np.maximum.accumulate(np.where(np.roll(is_last, 1), steps, 0))


def _convert_stops_to_mask(stops: np.ndarray, name: str, step_count: int) -> np.ndarray:
    """Convert `stops`, the exclusive end row of each episode, to a [step_count] bool mask of last steps."""
    stops = stops.ravel()
    if not stops.size or stops[-1] != step_count or (stops % 1).any() or (np.diff(stops, prepend=0) <= 0).any():
        raise CorruptDataError(f"{name} does not partition the {step_count:,} steps into episodes")
    return np.isin(np.arange(1, step_count + 1), stops)


def read_d4rl(path: Path, task: str | None, episode_steps: int | None) -> ImportedData:
    """Read the D4RL-style file at `path`. See `import_dataset` for `task` and `episode_steps`."""
    if task and not task.startswith(GYM_PREFIX):
        raise UserError(f"D4RL files contain Gymnasium tasks, so --task must be gym:ID, not {task!r}.")
    notes: list[str] = []
    with open_hdf5(path) as file:
        reject_links(file)
        if "format_version" in file.attrs:
            raise UserError(f"{path} is part of a griplab dataset. Copy its directory into datasets/ instead.")
        reader = BoundedArrayReader(MAX_IMPORT_BYTES)
        arrays = {name: reader.read_array(file, name) for name in ("observations", "actions", "rewards")}
        if not arrays["actions"].size or not arrays["observations"].size:
            raise CorruptDataError("the file contains no steps")
        step_count = len(arrays["actions"])
        terminated, truncated, is_last = read_episode_ends(file, reader, step_count)
        next_observations = None
        if name := next((name for name in ("next_observations", "next_obs") if name in file), None):
            next_observations = to_matrix(reader.read_array(file, name), name, step_count)
    step_observations = to_matrix(arrays["observations"], "observations", step_count)
    actions = to_matrix(arrays["actions"], "actions", step_count)
    env = inspect_environment(task, step_observations.shape[1], actions.shape[1], notes) if task else None

    is_contiguous = np.ones(step_count, dtype=bool)
    if next_observations is None:
        next_observations = np.roll(step_observations, -1, axis=0)
    elif next_observations.shape != step_observations.shape:
        raise CorruptDataError(
            f"next_observations has shape {next_observations.shape}, expected {step_observations.shape}"
        )
    else:  # Compare in float32, because the two arrays may have different dtypes.
        is_equal = next_observations[:-1].astype(np.float32) == step_observations[1:].astype(np.float32)
        is_contiguous[:-1] = is_equal.all(axis=1)
        is_contiguous[-1] = False
    is_last = np.append((is_last | ~is_contiguous)[:-1], True)
    terminated[is_last] = resolve_terminations(
        compute_step_indices(is_last)[is_last] + 1,
        terminated[is_last],
        truncated[is_last],
        notes,
        stated_limit=episode_steps,
        default_limit=env.steps_per_episode if env else None,
    )
    is_last = _apply_time_limit(is_last, terminated, episode_steps, env, notes)

    # The row after a last step is a reset observation. Vector environments also store it as the next observation.
    lacks_final_observation = is_last & is_contiguous
    next_observations = np.where(lacks_final_observation[:, None], step_observations, next_observations)
    is_kept = terminated | ~lacks_final_observation
    is_last = is_last | np.roll(~is_kept, -1)
    if lacks_final_observation.any():
        notes.append(
            f"The file has no final observations, so {step_count - is_kept.sum():,} truncated steps were dropped "
            f"and {(terminated & lacks_final_observation).sum():,} terminal steps repeat their previous observation."
        )
    if not is_kept.any():
        raise CorruptDataError("no step has both an observation and a next observation")

    low, high = (env.action_low, env.action_high) if env else _infer_action_bounds(actions, notes)
    last_indices = np.flatnonzero(is_last[is_kept])
    observations = np.insert(
        step_observations[is_kept].astype(np.result_type(step_observations, next_observations)),
        last_indices + 1,
        next_observations[is_kept][last_indices],
        axis=0,
    )
    episodes = Episodes(
        lengths=np.diff(last_indices, prepend=-1),
        terminated=terminated[is_kept][last_indices],
        success=np.zeros(len(last_indices), dtype=bool),
        observations=observations,
        goals=np.zeros((len(observations), 0)),
        durations_s=np.zeros(len(observations)),
        actions=normalize_actions(actions[is_kept], low, high, notes),
        rewards=to_column(arrays["rewards"], "rewards", step_count)[is_kept],
    )
    layout = Layout(
        task=task or make_placeholder_task("d4rl", path.stem),
        observation_size=step_observations.shape[1],
        goal_size=0,
        action_low=tuple(low.tolist()),
        action_high=tuple(high.tolist()),
        has_success=False,
    )
    return ImportedData(layout, episodes, [Origin(policy="imported")], np.zeros_like(last_indices), False, notes)


def _apply_time_limit(
    is_last: np.ndarray,
    terminated: np.ndarray,
    episode_steps: int | None,
    env: InstalledEnvironment | None,
    notes: list[str],
) -> np.ndarray:
    """Add episode ends every `episode_steps` or, as D4RL's loader does, at the time limit of `env`."""
    if not episode_steps and not (is_last & ~terminated)[:-1].any():
        if not (env and env.steps_per_episode):
            notes.append("The file flags no truncations. If its episodes had a time limit, pass --episode-steps N.")
        elif compute_step_indices(is_last).max() >= env.steps_per_episode:
            episode_steps = env.steps_per_episode
            notes.append(
                f"The file flags no truncations, so the environment's time limit of {episode_steps:,} steps was used. "
                "Pass --episode-steps N to override it."
            )
    if episode_steps:
        return is_last | (compute_step_indices(is_last) % episode_steps == episode_steps - 1)
    return is_last


def _infer_action_bounds(actions: np.ndarray, notes: list[str]) -> tuple[np.ndarray, np.ndarray]:
    high = np.abs(actions, dtype=float).max(axis=0, initial=1, where=np.isfinite(actions))
    if high.max() > 1:
        notes.append("Actions exceed D4RL's usual range of [-1, 1], so their maximum magnitudes were used as bounds.")
    return -high, high
