"""Import of Minari's HDF5 format. It avoids the minari package, which would instantiate the file's environment."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import h5py
import numpy as np
from pydantic import AliasPath, BaseModel, Field, Json, NonNegativeInt, PositiveInt, ValidationError

from ...errors import UserError
from ...trust import is_import_free
from ..episodes import Episodes, Layout, Origin, concatenate_episodes
from ..hdf5 import BoundedArrayReader, get_member, get_subgroup, open_hdf5, reject_links
from ..manifest import GYM_PREFIX, MAX_MANIFEST_BYTES, CorruptDataError, read_limited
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

Bounds = tuple[np.ndarray, np.ndarray]
PASSIVE_WRAPPERS = {
    "DataCollector",
    "HumanRendering",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
    "TimeLimit",
}
"""Wrappers that do not change transitions."""
INVERTIBLE_WRAPPERS = {"ClipAction", "RescaleAction"}
RENDER_KWARGS = {"render_mode", "width", "height", "camera_id", "camera_name"}
METADATA_FILE = "metadata.json"
MAIN_FILE = "main_data.hdf5"
MAX_MINARI_EPISODES = 1_000_000


class MinariWrapperSpec(BaseModel):
    """The subset of Gymnasium's WrapperSpec that the importer reads."""

    name: str


class MinariEnvSpec(BaseModel):
    """The subset of Gymnasium's EnvSpec that the importer reads."""

    id: str
    max_episode_steps: PositiveInt | None = None
    settings: dict[str, Any] = Field({}, validation_alias=AliasPath("kwargs"))
    additional_wrappers: list[MinariWrapperSpec] = []

    @property
    def wrapper_names(self) -> list[str]:
        return [wrapper.name for wrapper in self.additional_wrappers]

    def list_modifications(self) -> list[str]:
        """List the wrappers and keyword arguments that may change transitions from the registered environment's."""
        import gymnasium

        registered = gymnasium.registry.get(self.id)
        ignored_wrappers, default_kwargs = set(PASSIVE_WRAPPERS), {}
        if registered:
            ignored_wrappers |= INVERTIBLE_WRAPPERS | {wrapper.name for wrapper in registered.additional_wrappers}
            # The JSON round trip turns tuples into lists, as in the file.
            default_kwargs = json.loads(json.dumps(registered.kwargs, default=str))
        wrappers = [name for name in self.wrapper_names if name not in ignored_wrappers]
        changed_keys = [
            key for key, value in self.settings.items() if key not in default_kwargs or default_kwargs[key] != value
        ]
        return wrappers + [f"custom {key}" for key in changed_keys if key not in RENDER_KWARGS]


def parse_action_bounds(action_space: dict[str, Any]) -> Bounds:
    """Return (low, high) of a serialized `action_space`. Raise CorruptDataError unless it is a bounded Box."""
    if action_space.get("type") != "Box":
        raise CorruptDataError(
            f"the action space is {action_space.get('type')!r:.40}, but only continuous (Box) actions are supported"
        )
    try:
        low, high = (np.array(action_space[key], dtype=float).ravel() for key in ("low", "high"))
    except KeyError, TypeError, ValueError:
        raise CorruptDataError("the action space has no numeric bounds") from None
    if not low.size or low.shape != high.shape or not np.isfinite(np.stack([low, high])).all():
        raise CorruptDataError("the action space has no finite bounds")
    return low, high


class MinariExtras(BaseModel):
    """The metadata that `export_minari` adds to make a round trip lossless."""

    layout: Layout
    synthetic: bool
    origins: list[Origin]
    origin_index: list[NonNegativeInt]


class MinariMetadata(BaseModel):
    """The subset of Minari's metadata.json that the importer reads."""

    dataset_id: str = "unnamed"
    data_format: Literal["hdf5"] = "hdf5"
    total_episodes: NonNegativeInt
    action_space: Json[dict[str, Any]]
    env_spec: Json[MinariEnvSpec] | None = None
    algorithm_name: str | None = None
    griplab: MinariExtras | None = None


def read_minari(directory: Path, task: str | None, episode_steps: int | None = None) -> ImportedData:
    """Read the dataset whose metadata.json is in `directory`. See `import_dataset` for the other arguments."""
    metadata = _read_metadata(directory / METADATA_FILE)
    with open_hdf5(directory / MAIN_FILE) as file:
        if not 0 < len(file) == metadata.total_episodes <= MAX_MINARI_EPISODES:
            raise CorruptDataError(
                f"the file has {len(file):,} episodes and total_episodes is {metadata.total_episodes:,}; they must be "
                f"equal, and from 1 to {MAX_MINARI_EPISODES:,}"
            )
        reject_links(file)
        reader = BoundedArrayReader(MAX_IMPORT_BYTES)
        flagged_episodes = [_read_episode(file, f"episode_{number}", reader) for number in range(len(file))]
    batches = [episode for episode, _ in flagged_episodes]
    if len({(batch.observations.shape[1], batch.goals.shape[1], batch.actions.shape[1]) for batch in batches}) > 1:
        raise CorruptDataError("the episodes have different observation or action sizes")
    episodes, extras = concatenate_episodes(batches), metadata.griplab
    notes: list[str] = []
    if task and not task.startswith(GYM_PREFIX) and not (extras and extras.layout.task == task):
        raise UserError(f"This dataset was not recorded on {task!r}. Omit --task, or pass gym:ID.")
    task = task or _resolve_task(metadata, notes)
    if extras:
        low, high = parse_action_bounds(metadata.action_space)
        task_low, task_high = np.array(extras.layout.action_low), np.array(extras.layout.action_high)
    else:
        env = _find_environment(metadata, task, episodes, notes)
        (low, high), (task_low, task_high) = _resolve_action_bounds(metadata, task, env, notes)
        terminated = resolve_terminations(
            episodes.lengths,
            episodes.terminated,
            np.array(["truncated" in flags for _, flags in flagged_episodes]),
            notes,
            stated_limit=episode_steps or (metadata.env_spec.max_episode_steps if metadata.env_spec else None),
            default_limit=env.steps_per_episode if env else None,
        )
        episodes = replace(episodes, terminated=terminated)
    reports_success = any("success" in flags for _, flags in flagged_episodes)
    layout = Layout(
        task=task,
        observation_size=episodes.observations.shape[1],
        goal_size=episodes.goals.shape[1],
        action_low=tuple(task_low.tolist()),
        action_high=tuple(task_high.tolist()),
        has_success=reports_success or episodes.goals.shape[1] > 0,
    )
    if layout.has_success and not reports_success:
        notes.append("The dataset has goals but no success flags, so no episode is marked as successful.")
    if extras and len(extras.origin_index) == len(episodes) and max(extras.origin_index) < len(extras.origins):
        origins, origin_index = extras.origins, np.array(extras.origin_index)
    else:
        origins = [Origin(policy=(metadata.algorithm_name or "imported")[:200])]
        origin_index = np.zeros(len(episodes), dtype=np.int64)
    synthetic = bool(extras and extras.synthetic) or any("synthetic" in flags for _, flags in flagged_episodes)
    episodes = replace(episodes, actions=normalize_actions(episodes.actions, low, high, notes))
    return ImportedData(layout, episodes, origins, origin_index, synthetic, notes)


def _read_metadata(path: Path) -> MinariMetadata:
    try:
        return MinariMetadata.model_validate_json(read_limited(path, MAX_MANIFEST_BYTES))
    except ValidationError as error:
        first_error = error.errors()[0]
        key = ".".join(map(str, first_error["loc"])) or "top level"
        raise CorruptDataError(f"{METADATA_FILE} is invalid ({key}: {first_error['msg']})") from None


def _resolve_task(metadata: MinariMetadata, notes: list[str]) -> str:
    """Return the recorded task or a placeholder. Reject a task that names a module, which training would import."""
    env_spec, placeholder_task = metadata.env_spec, make_placeholder_task("minari", metadata.dataset_id)
    if metadata.griplab:
        task = metadata.griplab.layout.task
    elif env_spec:
        task = f"{GYM_PREFIX}{env_spec.id}"
    else:
        return placeholder_task
    if not is_import_free(task):
        raise UserError(
            f"The dataset's task {task!r:.200} names a Python module, which training would import. If you trust that "
            "module, pass the same task with --task."
        )
    if env_spec and (modifications := env_spec.list_modifications()):
        notes.append(
            f"The dataset was recorded in {task} with {', '.join(modifications)[:200]}, so policies trained on it "
            "are not evaluated. To evaluate them, register an equivalent environment and import with "
            "--task gym:MODULE:ID."
        )
        return placeholder_task
    return task


def _has_environment(metadata: MinariMetadata, task: str) -> bool:
    return task != make_placeholder_task("minari", metadata.dataset_id) and metadata.action_space.get("type") == "Box"


def _find_environment(
    metadata: MinariMetadata, task: str, episodes: Episodes, notes: list[str]
) -> InstalledEnvironment | None:
    if not _has_environment(metadata, task):
        return None
    return inspect_environment(
        task, episodes.observations.shape[1] + episodes.goals.shape[1], episodes.actions.shape[1], notes
    )


def _resolve_action_bounds(
    metadata: MinariMetadata, task: str, env: InstalledEnvironment | None, notes: list[str]
) -> tuple[Bounds, Bounds]:
    """Return the bounds of the recorded actions, and the corresponding bounds in the task's environment."""
    wrappers = metadata.env_spec.wrapper_names if metadata.env_spec else []
    if env is None:
        if "RescaleAction" in wrappers and _has_environment(metadata, task):
            raise CorruptDataError(
                f"the actions were rescaled by RescaleAction; install {task} to provide the original bounds"
            )
        return parse_action_bounds(metadata.action_space), parse_action_bounds(metadata.action_space)
    env_bounds = env.action_low, env.action_high
    if "ClipAction" in wrappers and "RescaleAction" not in wrappers:  # ClipAction declares unbounded actions.
        return env_bounds, env_bounds
    recorded_bounds = parse_action_bounds(metadata.action_space)
    if recorded_bounds[0].shape == env_bounds[0].shape and not np.allclose(recorded_bounds, env_bounds):
        notes.append(f"The action bounds differ from those of {task}, so the actions were treated as rescaled.")
    return recorded_bounds, env_bounds


def _read_episode(file: h5py.File, name: str, reader: BoundedArrayReader) -> tuple[Episodes, set[str]]:
    """Return the episode `name` and its flags: "success" (it is recorded at all), "synthetic" and "truncated"."""
    try:
        group = get_subgroup(file, name)
        actions = reader.read_array(group, "actions")
        if not actions.size:
            raise CorruptDataError("there are no steps")
        step_count = len(actions)
        observations, goals = _read_observations(group, reader, step_count)
        infos = _read_infos(group, reader)
        success = infos.get("is_success", infos.get("success"))
        episode = Episodes(
            lengths=np.array([step_count]),
            terminated=to_flags(reader.read_array(group, "terminations"), "terminations", step_count)[-1:],
            success=np.array([success is not None and success[-1:].any()]),
            observations=observations,
            goals=goals,
            durations_s=to_column(infos.get("durations_s", np.zeros(step_count + 1)), "durations_s", step_count + 1),
            actions=to_matrix(actions, "actions", step_count),
            rewards=to_column(reader.read_array(group, "rewards"), "rewards", step_count),
            sensors={key.removeprefix("sensors/"): values for key, values in infos.items() if "/" in key},
        )
        truncated = (
            "truncations" in group and to_flags(reader.read_array(group, "truncations"), "truncations", step_count)[-1]
        )
    except CorruptDataError as error:
        raise CorruptDataError(f"in {name}, {error}") from None
    synthetic = infos.get("synthetic", np.zeros(0)).any()
    flags = {"success": success is not None, "synthetic": synthetic, "truncated": truncated}
    return episode, {flag for flag, is_set in flags.items() if is_set}


def _read_observations(group: h5py.Group, reader: BoundedArrayReader, step_count: int) -> tuple[np.ndarray, np.ndarray]:
    def read_vectors(parent: h5py.Group, name: str) -> np.ndarray:
        values = reader.read_array(parent, name)
        if values.ndim > 2:
            raise CorruptDataError(f"{name} has shape {values.shape}, but only vector observations are supported")
        if len(values) != step_count + 1 or not values.size:
            raise CorruptDataError(
                f"{name} has shape {values.shape}, but {step_count} steps require {step_count + 1} observations"
            )
        return values.reshape(step_count + 1, -1)

    member = get_member(group, "observations")
    if not isinstance(member, h5py.Group):
        return read_vectors(group, "observations"), np.zeros((step_count + 1, 0))
    if set(member) - {"achieved_goal"} != {"observation", "desired_goal"}:
        raise CorruptDataError(
            "observations must be vectors, or dictionaries of observation, achieved_goal and desired_goal"
        )
    components = [read_vectors(member, name) for name in ("observation", "achieved_goal") if name in member]
    return np.hstack(components), read_vectors(member, "desired_goal")


def _read_infos(group: h5py.Group, reader: BoundedArrayReader) -> dict[str, np.ndarray]:
    if "infos" not in group:
        return {}
    infos = get_subgroup(group, "infos")
    names = ("is_success", "success", "synthetic", "durations_s")
    arrays = {name: reader.read_array(infos, name) for name in names if name in infos}
    if "griplab_sensors" in infos:
        sensors = get_subgroup(infos, "griplab_sensors")
        arrays |= {f"sensors/{name}": reader.read_array(sensors, name) for name in sensors}
    return arrays
