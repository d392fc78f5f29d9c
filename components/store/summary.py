"""Dataset statistics: size, success rate, provenance and state-action coverage."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..angles import wrap_deg
from .dataset import Dataset, Snapshot
from .manifest import read_dataset_overview

HISTOGRAM_BINS = 12
MOTION_THRESHOLD_MM = 2.0
MOTION_THRESHOLD_DEG = 2.0
"""Motion thresholds: over four standard deviations of the difference between two readings of a static marker."""
MAX_COLUMNS = 12


def find_incomplete_episodes(snapshot: Snapshot) -> np.ndarray:
    """Return an [episodes] bool mask of those that neither terminated nor reached their `steps_per_episode`.

    A fault, an interrupt or the end of a step budget leaves such an episode. An origin that records no time limit has
    none, nor has a synthetic dataset, whose rollouts end at the world model's horizon by design.
    """
    limits = [origin.rules.get("steps_per_episode") for origin in snapshot.origins]
    known_limits = np.array([limit if isinstance(limit, int) and not snapshot.synthetic else 0 for limit in limits])
    return ~snapshot.episodes.terminated & (snapshot.episodes.lengths < known_limits[snapshot.origin_index])


@dataclass(frozen=True)
class SourceSummary:
    """Statistics of the episodes of one origin: one run, policy and rig."""

    run: str
    policy: str
    rig: str | None
    simulated: bool
    """Whether the episodes come from a simulation and not from hardware."""
    backend: str
    """`twin`, `gym`, `simulated rig` or `hardware`."""
    twin_version: int | None
    test: bool
    episodes: int
    steps: int
    success_rate: float | None


@dataclass(frozen=True)
class Coverage:
    """A histogram of one quantity over its bounds or, if those are unknown, over its observed range."""

    name: str
    low: float
    high: float
    counts: list[int]


@dataclass(frozen=True)
class DatasetSummary:
    """Statistics of a snapshot. The field names are JSON keys of `griplab dataset info`."""

    episodes: int
    steps: int
    robot_time_s: float
    success_rate: float | None
    mean_return: float | None
    """Like `success_rate`, over the complete episodes."""
    incomplete: list[int]
    """The numbers of the episodes that a fault, an interrupt or a step budget ended early."""
    object_moved_share: float | None
    """The fraction of steps in which the object moved."""
    tests: list[int]
    """The numbers of the evaluation episodes."""
    sensors: list[str]
    digest: str
    sources: list[SourceSummary]
    coverage: list[Coverage]


def describe_dataset(dataset: Dataset) -> dict[str, Any]:
    """Return the overview, layout and `DatasetSummary` fields of `dataset`, ignoring excluded episodes."""
    description = read_dataset_overview(dataset.path) | {
        "layout": dataset.layout.model_dump(),
        "excluded": dataset.read_manifest().excluded,
    }
    return description | (vars(summarize_snapshot(dataset.read())) if description["episodes"] else {"steps": 0})


def summarize_snapshot(snapshot: Snapshot) -> DatasetSummary:
    """Compute the statistics of `snapshot`. Success rates and returns omit incomplete episodes."""
    episodes, has_success = snapshot.episodes, snapshot.layout.has_success
    episode_counts, step_counts = (np.bincount(snapshot.origin_index, weights) for weights in (None, episodes.lengths))
    is_complete = ~find_incomplete_episodes(snapshot)

    def compute_success_rate(mask: np.ndarray) -> float | None:
        return _compute_mean(episodes.success[mask]) if has_success else None

    sources = [
        SourceSummary(
            run=origin.run,
            policy=origin.policy,
            rig=str(origin.rig.get("name", "unnamed")) if origin.rig else None,
            simulated=origin.backend_label != "hardware",
            backend=origin.backend_label,
            twin_version=origin.twin_version,
            test=origin.test,
            episodes=int(episode_counts[index]),
            steps=int(step_counts[index]),
            success_rate=compute_success_rate(is_complete & (snapshot.origin_index == index)),
        )
        for index, origin in enumerate(snapshot.origins)
    ]
    is_evaluation = np.array([origin.test for origin in snapshot.origins])
    poses = _read_object_poses(snapshot)
    return DatasetSummary(
        episodes=len(episodes),
        steps=episodes.steps,
        robot_time_s=episodes.robot_time_s,
        success_rate=compute_success_rate(is_complete),
        mean_return=_compute_mean(episodes.returns[is_complete]),
        incomplete=snapshot.numbers[~is_complete].tolist(),
        object_moved_share=None if poses is None else _compute_object_motion_fraction(snapshot, poses),
        tests=snapshot.numbers[is_evaluation[snapshot.origin_index]].tolist(),
        sensors=sorted(episodes.sensors),
        digest=snapshot.digest,
        sources=sources,
        coverage=_compute_coverage(snapshot, poses),
    )


def _compute_mean(values: np.ndarray) -> float | None:
    return float(values.mean()) if len(values) else None


def _read_object_poses(snapshot: Snapshot) -> np.ndarray | None:
    """Return the object's x_mm, y_mm and angle_deg in each observation, or None if there is no object.

    A hinge of a rig with `model:` has only the angle. The angle of a free body is its yaw.
    """
    observations, rigs = snapshot.episodes.observations, [origin.rig for origin in snapshot.origins]
    if not all(rigs):
        return None
    if not any(rig and "model" in rig for rig in rigs):
        return observations[:, -3:] if observations.shape[1] >= 3 else None
    poses = observations[:, 2 * snapshot.layout.action_size :]
    if poses.shape[1] != 7:
        return poses if poses.shape[1] == 1 else None
    return np.column_stack([poses[:, :2], _compute_heading_deg(poses[:, 3:].astype(float))])


def _compute_heading_deg(quaternions: np.ndarray) -> np.ndarray:
    """Return the yaw [rows] of `quaternions` [rows, 4], from the y axis where the x axis is nearly vertical."""
    w, x, y, z = quaternions.T
    x_axis = w * w + x * x - y * y - z * z + 2j * (x * y + w * z)
    y_axis = 2 * (x * y - w * z) + 1j * (w * w - x * x + y * y - z * z)
    return np.angle(np.where(np.abs(x_axis) > np.abs(y_axis) / 2, x_axis, y_axis / 1j), deg=True)


def _compute_object_motion_fraction(snapshot: Snapshot, poses: np.ndarray) -> float:
    rows = snapshot.episodes.observation_rows
    deltas = poses[rows + 1] - poses[rows]
    has_translated = np.linalg.norm(deltas[:, :-1], axis=1) > MOTION_THRESHOLD_MM
    return float(np.mean(has_translated | (np.abs(wrap_deg(deltas[:, -1])) > MOTION_THRESHOLD_DEG)))


def _compute_coverage(snapshot: Snapshot, poses: np.ndarray | None) -> list[Coverage]:
    episodes = snapshot.episodes

    def compute_histograms(name: str, columns: np.ndarray, bounds: tuple[float, float] | None = None) -> list[Coverage]:
        numbered_columns = enumerate(columns.T[:MAX_COLUMNS], 1)
        return [
            _compute_histogram(f"{name} {number}" if columns.shape[1] > 1 else name, column, bounds)
            for number, column in numbered_columns
        ]

    if poses is not None:
        *positions_mm, angle_deg = poses.T
        state_histograms = [
            *(_compute_histogram(f"object {axis}, mm", mm) for axis, mm in zip("xy", positions_mm, strict=False)),
            _compute_histogram("object angle, deg", wrap_deg(angle_deg), (-180, 180)),
        ]
    else:
        state_histograms = compute_histograms("observation", episodes.observations)
    return [
        *state_histograms,
        *compute_histograms("goal", episodes.goals),
        *compute_histograms("action", episodes.actions, (-1, 1)),
    ]


def _compute_histogram(name: str, values: np.ndarray, bounds: tuple[float, float] | None = None) -> Coverage:
    low, high = bounds or (float(values.min()), float(values.max()))
    bin_positions = (values.astype(float) - low) / ((high - low) or 1) * HISTOGRAM_BINS
    return Coverage(
        name,
        low,
        high,
        np.bincount(np.clip(bin_positions, 0, HISTOGRAM_BINS - 1).astype(int), minlength=HISTOGRAM_BINS).tolist(),
    )
