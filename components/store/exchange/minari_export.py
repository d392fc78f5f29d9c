"""Export of a snapshot as a Minari dataset, using the minari package."""

import re
import shutil
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict

from ...errors import UserError
from ...files import sync_to_disk
from ..dataset import Snapshot
from ..disk import create_staging_directory, translate_disk_errors
from ..episodes import Episodes, Layout
from ..manifest import GYM_PREFIX
from .minari_import import MinariExtras

EPISODE_OVERHEAD_BYTES = 64_000
"""An upper bound on the groups, indexes and padding that Minari stores for each episode."""


def check_destination(path: Path) -> None:
    """Raise UserError unless `path` does not exist or is an empty directory."""
    if path.is_symlink() or (path.exists() and not (path.is_dir() and not any(path.iterdir()))):
        raise UserError(f"{path} already exists and is never overwritten. Pass a new directory, such as my-data-v0.")


def export_minari(snapshot: Snapshot, path: Path) -> str:
    """Atomically write `snapshot` as a Minari dataset in the new directory `path`.

    Returns:
        The Minari dataset ID, which loads if `path` is in Minari's dataset root.

    Raises:
        UserError: minari is not installed, `path` exists, or there is not enough free disk space.
    """
    try:
        import minari
    except ImportError:
        raise UserError("Exporting requires the minari package. Run: pip install 'minari[hdf5]'") from None
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    check_destination(path)
    path, layout = path.resolve(), snapshot.layout
    dataset_id = re.sub(r"[^\w-]+", "-", path.name)
    dataset_id += "" if re.fullmatch(r".+-v[0-9]+", dataset_id) else "-v0"
    observation_spaces = {
        name: Box(-np.inf, np.inf, values.shape[1:])
        for name, values in _split_observations(snapshot.episodes, layout).items()
    }
    action_space = _make_action_space(layout)
    extras = MinariExtras(
        layout=layout,
        synthetic=snapshot.synthetic,
        origins=snapshot.origins,
        origin_index=snapshot.origin_index.tolist(),
    )
    subject = "SYNTHETIC rollouts of a world model, not measurements," if snapshot.synthetic else "Episodes"
    with translate_disk_errors(path.parent), create_staging_directory(path.parent) as staging_directory:
        _check_disk_space(snapshot.episodes, staging_directory)
        storage = MinariStorage.new(
            staging_directory / "data",
            observation_space=Dict([*observation_spaces.items()])
            if layout.goal_size
            else observation_spaces["observation"],
            action_space=action_space,
            env_spec=gymnasium.registry.get(layout.task.removeprefix(GYM_PREFIX)),
        )
        storage.update_metadata(
            {
                "dataset_id": dataset_id,
                "minari_version": minari.__version__,
                "algorithm_name": ", ".join(dict.fromkeys(origin.policy for origin in snapshot.origins)),
                "description": f"{subject} of the task {layout.task}, from the griplab dataset {snapshot.name}.",
                "griplab": extras.model_dump(mode="json"),
            }
        )
        storage.update_episodes(
            EpisodeBuffer(**_to_buffer_fields(episode, snapshot, action_space)) for episode in snapshot.episodes.split()
        )
        for file in (staging_directory / "data").iterdir():
            sync_to_disk(file)
        if path.exists():  # It is empty, but Windows cannot rename onto an existing directory.
            path.rmdir()
        staging_directory.rename(path)
    return dataset_id


def _check_disk_space(episodes: Episodes, directory: Path) -> None:
    """Raise UserError if the export may not fit: Minari writes directly to disk, and HDF5 crashes on a full disk."""
    arrays = (episodes.observations, episodes.goals, episodes.actions, episodes.rewards, *episodes.sensors.values())
    required_bytes = 2 * sum(array.nbytes for array in arrays) + len(episodes) * EPISODE_OVERHEAD_BYTES
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise UserError(
            f"The export may need {required_bytes / 1e6:,.1f} MB, but only {free_bytes / 1e6:,.1f} MB are free in "
            f"{directory.parent}. Free disk space or pass another destination."
        )


def _make_action_space(layout: Layout) -> Box:
    """Return the environment's action space, which is [-1, 1] for a rig."""
    if layout.task.startswith(GYM_PREFIX):
        return Box(np.array(layout.action_low, np.float32), np.array(layout.action_high, np.float32))
    return Box(-1, 1, (layout.action_size,))


def _split_observations(episodes: Episodes, layout: Layout) -> dict[str, np.ndarray]:
    if not layout.goal_size:
        return {"observation": episodes.observations}
    if not layout.task.startswith(GYM_PREFIX) or layout.observation_size <= layout.goal_size:
        return {"observation": episodes.observations, "desired_goal": episodes.goals}
    observation, achieved_goal = np.split(episodes.observations, [-layout.goal_size], axis=1)
    return {"observation": observation, "achieved_goal": achieved_goal, "desired_goal": episodes.goals}


def _to_buffer_fields(episode: Episodes, snapshot: Snapshot, action_space: Box) -> dict[str, Any]:
    layout, is_last = snapshot.layout, np.arange(episode.steps) == episode.steps - 1
    observations = _split_observations(episode, layout)
    infos: dict[str, Any] = {"durations_s": episode.durations_s}
    if episode.sensors:
        infos["griplab_sensors"] = episode.sensors
    if layout.has_success:
        infos["is_success"] = np.append(False, is_last & episode.success)
    if snapshot.synthetic:  # Per episode, because Minari drops custom metadata when it combines datasets.
        infos["synthetic"] = np.ones(episode.steps + 1, dtype=bool)
    center, half_range = (action_space.high + action_space.low) / 2, (action_space.high - action_space.low) / 2
    return {
        "observations": observations if layout.goal_size else observations["observation"],
        "actions": np.clip(center + half_range * episode.actions, action_space.low, action_space.high),
        "rewards": episode.rewards,
        "terminations": is_last & episode.terminated,
        "truncations": is_last & ~episode.terminated,
        "infos": infos,
    }
