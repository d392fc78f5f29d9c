"""Import of a Minari directory or a D4RL file as a new dataset."""

from pathlib import Path

import numpy as np

from ...errors import UserError
from ..dataset import DatasetStore
from ..episodes import cast_to_storage_dtypes, check_episodes
from ..manifest import MANIFEST_FILE, CorruptDataError
from .common import ImportedData
from .d4rl import read_d4rl
from .minari_import import MAIN_FILE, METADATA_FILE, read_minari


def import_dataset(
    store: DatasetStore, path: Path, name: str, task: str | None = None, episode_steps: int | None = None
) -> ImportedData:
    """Atomically create dataset `name` in `store` from Minari or D4RL data.

    Args:
        store: The destination store.
        path: A Minari dataset directory, one of its data files, or a D4RL-style HDF5 file.
        name: The name of the new dataset.
        task: The task to assign, such as `gym:ID`. By default, the recorded task or a placeholder.
        episode_steps: The time limit in steps, for data that does not flag truncations.

    Raises:
        UserError: `name` exists, or the data is invalid or unsupported.
    """
    store.check_name_available(name)
    if episode_steps is not None and episode_steps < 1:
        raise UserError(f"--episode-steps must be at least 1, got {episode_steps}.")
    try:
        imported = _read_source(path, task, episode_steps)
        episodes = cast_to_storage_dtypes(imported.episodes)
        check_episodes(episodes, imported.layout)
    except CorruptDataError as error:
        raise UserError(f"Cannot import {path}: {error}. Nothing was imported.") from None
    starts = np.flatnonzero(np.diff(imported.origin_index, prepend=-1))
    with store.create_atomically(name, imported.layout, imported.synthetic) as dataset:
        for start, batch in zip(starts, episodes.split(starts), strict=True):
            dataset.append(batch, imported.origins[imported.origin_index[start]])
        dataset.merge()
    return imported


def _read_source(path: Path, task: str | None, episode_steps: int | None) -> ImportedData:
    if not path.exists():
        raise UserError(f"{path} does not exist. Pass a Minari dataset directory or a D4RL-style HDF5 file.")
    candidates = [path.parent] if path.name in (MAIN_FILE, METADATA_FILE) else [path / "data", path]
    for directory in candidates:
        if (directory / METADATA_FILE).is_file():
            return read_minari(directory, task, episode_steps)
    if path.is_file():
        return read_d4rl(path, task, episode_steps)
    if (path / MANIFEST_FILE).exists():
        raise UserError(f"{path} is already a griplab dataset. Copy the directory into datasets/ instead.")
    raise UserError(f"{path} has no data/{METADATA_FILE}. Pass a Minari dataset directory or a D4RL-style HDF5 file.")
