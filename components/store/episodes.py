"""The in-memory episode batch, one array per field, and its validation."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from .manifest import CorruptDataError
from .manifest import Layout as Layout
from .manifest import Origin as Origin

PER_EPISODE = ("lengths", "terminated", "success")
PER_OBSERVATION = ("observations", "goals", "durations_s")
PER_STEP = ("actions", "rewards")
DTYPES: dict[str, np.dtype] = {
    "lengths": np.dtype("<i8"),
    **dict.fromkeys(("terminated", "success"), np.dtype(bool)),
    **dict.fromkeys(("observations", "goals", "durations_s", "actions", "rewards"), np.dtype("<f4")),
}
SENSOR_NAME = re.compile(r"\w[\w .-]{0,99}")


@dataclass(frozen=True)
class Episodes:
    """A batch of E concatenated episodes with N steps in total. An episode of T steps has T + 1 observations.

    A gripper's observation is the flattened (x_mm, y_mm, angle_deg) of its markers. That of a rig with `model:` is the
    joint angles, the last goals and the object's pose. That of a goal-conditioned Gymnasium environment is
    `observation` followed by `achieved_goal`.
    """

    lengths: np.ndarray  # [E] int64
    terminated: np.ndarray  # [E] bool; false means truncated, so the value target bootstraps
    success: np.ndarray  # [E] bool
    observations: np.ndarray  # [N + E, observation_size] float32
    goals: np.ndarray  # [N + E, goal_size] float32
    durations_s: np.ndarray  # [N + E] float32: robot time of the reset or move that led to each observation
    actions: np.ndarray  # [N, action_size] float32 within [-1, 1]
    rewards: np.ndarray  # [N] float32
    sensors: dict[str, np.ndarray] = field(default_factory=dict)  # each [N + E, ...]
    frames_jpeg: list[bytes] = field(default_factory=list)  # N + E camera frames, or none

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def steps(self) -> int:
        """The total number of steps, N."""
        return len(self.actions)

    @property
    def robot_time_s(self) -> float:
        return float(self.durations_s.sum(dtype=np.float64))

    @property
    def episode_indices(self) -> np.ndarray:
        """[N] episode index of each step."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @property
    def observation_rows(self) -> np.ndarray:
        """[N] index into `observations` of each step's observation. Its next observation is the following row."""
        return np.arange(self.steps) + self.episode_indices

    @property
    def step_terminated(self) -> np.ndarray:
        """[N] bool: true at the last step of each terminated episode."""
        flags = np.zeros(self.steps, dtype=bool)
        flags[np.cumsum(self.lengths) - 1] = self.terminated
        return flags

    @property
    def returns(self) -> np.ndarray:
        """[E] undiscounted episode returns."""
        return np.bincount(self.episode_indices, self.rewards, minlength=len(self))

    def select(self, mask: np.ndarray) -> Episodes:
        """Return a copy of the episodes where `mask` ([E] bool) is true."""
        step_mask, row_mask = np.repeat(mask, self.lengths), np.repeat(mask, self.lengths + 1)
        return Episodes(
            **{name: getattr(self, name)[mask] for name in PER_EPISODE},
            **{name: getattr(self, name)[row_mask] for name in PER_OBSERVATION},
            **{name: getattr(self, name)[step_mask] for name in PER_STEP},
            sensors={name: values[row_mask] for name, values in self.sensors.items()},
            frames_jpeg=[self.frames_jpeg[row] for row in np.flatnonzero(row_mask)] if self.frames_jpeg else [],
        )

    def get_episode(self, index: int) -> Episodes:
        """Return the episode at `index` as a batch of one."""
        return self.select(np.arange(len(self)) == index)

    def split(self, starts: Iterable[int] | None = None) -> Iterator[Episodes]:
        """Yield views that begin at the ascending episode indices `starts`; by default, one per episode."""
        step_offsets = np.concatenate([[0], np.cumsum(self.lengths)])
        for start, stop in pairwise([*(range(len(self)) if starts is None else starts), len(self)]):
            step_slice = slice(step_offsets[start], step_offsets[stop])
            row_slice = slice(step_slice.start + start, step_slice.stop + stop)
            yield Episodes(
                **{name: getattr(self, name)[start:stop] for name in PER_EPISODE},
                **{name: getattr(self, name)[row_slice] for name in PER_OBSERVATION},
                **{name: getattr(self, name)[step_slice] for name in PER_STEP},
                sensors={name: values[row_slice] for name, values in self.sensors.items()},
                frames_jpeg=self.frames_jpeg[row_slice],
            )


def concatenate_episodes(batches: Sequence[Episodes]) -> Episodes:
    """Concatenate `batches`. A sensor, or the frames, is kept only if every batch has it."""
    names = (*PER_EPISODE, *PER_OBSERVATION, *PER_STEP)
    common_sensors = [
        name
        for name, values in batches[0].sensors.items()
        if all(name in batch.sensors and batch.sensors[name].shape[1:] == values.shape[1:] for batch in batches)
    ]
    has_frames = all(batch.frames_jpeg for batch in batches)
    return Episodes(
        **{name: np.concatenate([getattr(batch, name) for batch in batches]) for name in names},
        sensors={name: np.concatenate([batch.sensors[name] for batch in batches]) for name in common_sensors},
        frames_jpeg=[frame for batch in batches for frame in batch.frames_jpeg] if has_frames else [],
    )


def cast_to_storage_dtypes(episodes: Episodes) -> Episodes:
    """Return `episodes` with its arrays cast to `DTYPES`."""
    with np.errstate(over="ignore"):  # float32 overflow gives infinity, which `check_episodes` rejects.
        columns = {name: np.asarray(getattr(episodes, name), dtype) for name, dtype in DTYPES.items()}
    return replace(episodes, **columns)  # type: ignore[arg-type]


def check_episodes(episodes: Episodes, layout: Layout) -> None:
    """Raise CorruptDataError unless shapes match `layout`, all values are finite and actions are in [-1, 1]."""
    check_shapes(episodes, layout)
    for name, values in (*((name, getattr(episodes, name)) for name in DTYPES), *episodes.sensors.items()):
        if not np.isfinite(values).all():
            row = np.argwhere(~np.isfinite(values))[0, 0]
            kind = "NaN" if np.isnan(values[row]).any() else "infinity"
            raise CorruptDataError(f"{name} contains {kind} in row {row}")
    if (max_magnitude := np.abs(episodes.actions).max()) > 1:
        raise CorruptDataError(f"an action of magnitude {max_magnitude:g} is outside [-1, 1]")


def check_shapes(episodes: Episodes, layout: Layout) -> None:
    """Raise CorruptDataError unless all arrays of `episodes` agree with `layout` and `episodes.lengths`."""
    lengths = episodes.lengths
    if lengths.ndim != 1 or not lengths.size or lengths.min() < 1 or lengths.max() > episodes.actions.size:
        raise CorruptDataError("lengths must be a non-empty vector of values from 1 to the number of actions")
    episode_count, step_count = len(lengths), int(lengths.sum())
    row_count = step_count + episode_count
    expected_shapes = {
        "terminated": (episode_count,),
        "success": (episode_count,),
        "actions": (step_count, layout.action_size),
        "rewards": (step_count,),
        "observations": (row_count, layout.observation_size),
        "goals": (row_count, layout.goal_size),
        "durations_s": (row_count,),
    }
    for name, shape in expected_shapes.items():
        if (actual_shape := getattr(episodes, name).shape) != shape:
            hint = (
                " (an episode of T steps has T + 1 observations)"
                if shape[0] == row_count and actual_shape[:1] != shape[:1]
                else ""
            )
            raise CorruptDataError(f"{name} has shape {actual_shape}, expected {shape}{hint}")
    for name, values in episodes.sensors.items():
        if not SENSOR_NAME.fullmatch(name) or values.dtype.kind not in "biuf" or values.shape[:1] != (row_count,):
            raise CorruptDataError(
                f"sensor {name!r:.100} must have {row_count} numeric rows and a name matching {SENSOR_NAME.pattern}"
            )
    if len(episodes.frames_jpeg) not in (0, row_count):
        raise CorruptDataError(f"there are {len(episodes.frames_jpeg)} frames for {row_count} observations")
