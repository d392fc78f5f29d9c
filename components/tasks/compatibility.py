"""Compatibility of stored data and weights with the current rig, and conversion of episodes to the current problem.

Episodes belong to a rig, so they are reusable for any task and any joint ranges on it. Every error names the key that
differs and both of its values.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from ..errors import UserError
from ..rig.connection import RigIdentity
from ..rig.gripper_spec import GripperSpec
from ..rig.model_spec import JointPhysics, ModelRigSpec
from ..rig.spec import RigSpec, migrate_stored_rig, validate_rig
from ..store.dataset import Dataset, Snapshot
from ..store.episodes import Episodes, Layout, Origin
from ..store.manifest import GYM_PREFIX
from ..store.numbering import format_numbers
from .action_codec import (
    compute_offset_changes_deg,
    get_action_ranges,
    get_joint_ranges,
    replace_action_ranges,
    rescale_actions,
    shift_offsets,
    shift_ranges,
)
from .model_geometry import measure_geometry
from .problem import Problem, ProblemSpec
from .rig_problem import RigProblem

GEOMETRY_TOLERANCE_MM = 8
"""The largest difference in a length at which two rigs can use the same policy, or a twin's data."""
SAME_RIG_TOLERANCE_MM = 30
"""The largest correction of a length in one rig's file: `rig fit` accepts markers 25 mm from their stated positions."""
AXIS_TOLERANCE_DEG = 5
"""The largest angle between the axes of a joint in two models."""
MOTION_RELATIVE_TOLERANCE = 0.1
RANGE_TOLERANCE_DEG = 0.1
"""Less than a tick of most servos."""
STEP_TOLERANCE_DEG = 1e-6
MOTION_KEYS = ("speed_deg_s", "torque_fraction", "timeout_s")
"""The `motion` keys that determine where a gripper's move ends."""
MODEL_MOTION_KEYS = ("torque_fraction",)
"""The same with `model:`. There the speed only scales the actions, which are convertible."""


class Difference(NamedTuple):
    """A `key` whose `stored` and `current` values are incompatible. `str` gives a clause for an error message."""

    key: str
    stored: Any
    current: Any

    def __str__(self) -> str:
        return f"its {self.key} is {_format_value(self.stored)}, not {_format_value(self.current)}"


def check_policy_compatible(subject: str, stored: ProblemSpec, current: ProblemSpec) -> None:
    """Raise UserError about `subject` unless both specs have the same task and geometry. Joint ranges may differ."""
    _raise_if_different(subject, _find_unequal_attribute(stored.layout, current.layout, "task"))
    check_model_compatible(subject, stored, current)
    _raise_if_different(subject, _find_unequal_attribute(stored.layout, current.layout, "goal_size"))


def check_model_compatible(subject: str, stored: ProblemSpec, current: ProblemSpec) -> None:
    """Raise UserError about `subject` unless both specs have the same geometry. A world model suits any task on it."""
    _raise_if_different(subject, find_environment_difference(stored, current))


def check_data_compatible(snapshot: Snapshot, current: ProblemSpec) -> None:
    """Raise UserError if `snapshot` has episodes of another environment, rig, geometry or motion than `current`."""
    origins = range(len(snapshot.origins))
    differences = [_find_data_difference(parse_stored_problem(snapshot, origin), current) for origin in origins]
    if difference := next(filter(None, differences), None):
        is_incompatible = np.array([entry is not None for entry in differences])[snapshot.origin_index]
        numbers, hint = snapshot.numbers[is_incompatible], ""
        if not is_incompatible.all():
            hint = f" This affects episodes {format_numbers(numbers)}; omit them with `griplab dataset exclude`."
        raise UserError(f"Dataset {snapshot.name!r} is incompatible: {difference}.{hint}")


def validate_append(dataset: Dataset, current: ProblemSpec) -> ProblemSpec:
    """Check that episodes of `current` can be appended to `dataset`, and return `current` as the dataset stores it.

    System identification shifts a joint's range with its offset. Such a rig is stored with the dataset's offsets, which
    describe the same servo positions and keep the actions within the dataset's ranges.

    Raises:
        UserError: The dataset has another task or rig, or narrower action ranges.
    """
    rigs = [rig for origin in dataset.read_origins() if (rig := parse_stored_rig(origin, dataset.name))]
    differences = [find_rig_difference(rig, current.rig) for rig in rigs if current.rig]
    difference = next(filter(None, differences), None)
    if not difference and rigs and _find_layout_difference(dataset.layout, current):
        aligned = _align_offsets(current, rigs[0])
        if not _find_layout_difference(dataset.layout, aligned):
            return aligned
    if difference := _find_layout_difference(dataset.layout, current) or difference:
        raise UserError(
            f"Cannot append to dataset {dataset.name!r}: {difference}. "
            "Choose another dataset name: training accepts any number of datasets."
        )
    return current


def find_environment_difference(stored: ProblemSpec, current: ProblemSpec) -> Difference | None:
    """Return the first difference in rig geometry or, for Gymnasium environments, in layout."""
    if stored.rig and current.rig:
        return find_geometry_difference(stored.rig, current.rig)
    keys = ("task", "observation_size", "goal_size", "action_low", "action_high")
    return _find_unequal_attribute(stored.layout, current.layout, *keys)


def find_rig_difference(stored: RigSpec, current: RigSpec) -> Difference | None:
    """Return the first difference in backend, identity, geometry, motion or twin physics. None means the same rig."""
    if stored.is_twin != current.is_twin:
        return Difference("kind of rig", stored.backend_label, current.backend_label)
    if not current.is_twin:
        return (
            find_identity_difference(stored, current)
            or find_geometry_difference(stored, current)
            or find_motion_difference(stored, current)
        )
    return (
        _compare_geometry(stored, current, GEOMETRY_TOLERANCE_MM)
        or find_motion_difference(stored, current)
        or _find_physics_difference(stored, current)
    )


def find_identity_difference(stored: RigSpec, current: RigSpec) -> Difference | None:
    """Return the difference between the identities of `stored` and `current`, if any."""
    return None if stored.identity == current.identity else Difference("rig", stored.identity, current.identity)


def find_geometry_difference(stored: RigSpec, current: RigSpec) -> Difference | None:
    """Return the first difference in geometry or control period.

    The length tolerance is wider between two files of the same rig.
    """
    is_same_rig = current.identity is not None and stored.identity == current.identity
    return _compare_geometry(stored, current, SAME_RIG_TOLERANCE_MM if is_same_rig else GEOMETRY_TOLERANCE_MM)


def find_motion_difference(stored: RigSpec, current: RigSpec) -> Difference | None:
    """Return the first `motion` key that changes the dynamics by more than `MOTION_RELATIVE_TOLERANCE`."""
    keys = MODEL_MOTION_KEYS if isinstance(current, ModelRigSpec) else MOTION_KEYS
    return _find_format_difference(stored, current) or _find_relative_difference(
        stored.motion, current.motion, *keys, prefix="motion."
    )


def parse_stored_rig(origin: Origin, dataset: str) -> RigSpec | None:
    """Return the rig of `origin`, if it has one, without importing its driver. Errors name `dataset`."""
    if not origin.rig:
        return None
    return validate_rig(migrate_stored_rig(origin.rig), f"The rig file in dataset {dataset!r}")


def parse_stored_problem(snapshot: Snapshot, origin: int) -> ProblemSpec:
    """Return the layout and rig of the episodes with the origin index `origin`, without importing anything."""
    layout, rig = snapshot.layout, parse_stored_rig(snapshot.origins[origin], snapshot.name)
    if not rig and not layout.task.startswith(GYM_PREFIX):
        raise UserError(f"Dataset {snapshot.name!r} has no rig description, so its observations cannot be interpreted.")
    return ProblemSpec(layout=layout, rig=rig)


def convert_snapshot(snapshot: Snapshot, problem: Problem) -> Snapshot:
    """Convert `snapshot` to the action ranges and the task of `problem`. The digest remains that of the stored data.

    Actions exceed [-1, 1] where the current range is narrower. Clipping would make them inconsistent with the dynamics.

    Raises:
        UserError: The data is incompatible with `problem`.
    """
    check_data_compatible(snapshot, problem.spec)
    if not isinstance(problem, RigProblem):
        return snapshot
    episodes, actions = snapshot.episodes, torch.tensor(snapshot.episodes.actions)
    origin_of_step = torch.tensor(snapshot.origin_index[episodes.episode_indices])
    for index, origin in enumerate(snapshot.origins):
        rig, mask = parse_stored_rig(origin, snapshot.name), origin_of_step == index
        assert rig
        source = shift_ranges(get_action_ranges(snapshot.layout), compute_offset_changes_deg(rig, problem.rig))
        actions[mask] = rescale_actions(actions[mask], source, get_action_ranges(problem.layout))
        if isinstance(problem.rig, ModelRigSpec) and get_joint_ranges(rig) != get_joint_ranges(problem.rig):
            # The stored actions were clipped to other joint ranges.
            actions[mask] = _derive_relative_actions(episodes, problem.rig)[mask]
    episodes = replace(episodes, actions=actions.numpy())
    if (snapshot.layout.task, snapshot.layout.goal_size) != (problem.layout.task, problem.layout.goal_size):
        goals = _resample_goals(episodes, snapshot.numbers, problem)
        episodes = recompute_rewards(replace(episodes, goals=goals), problem)
    return replace(snapshot, layout=problem.layout, episodes=episodes)


def recompute_rewards(episodes: Episodes, problem: RigProblem) -> Episodes:
    """Return `episodes` with rewards, termination and success recomputed by the task of `problem`."""
    steps, last_rows = problem.to_transitions(episodes), np.cumsum(episodes.lengths) - 1
    _, success = problem.reward_function.compute_reward_and_success(
        steps.state, steps.action, steps.next_state, steps.goal
    )
    terminated = steps.terminated.numpy()[last_rows]
    return replace(episodes, rewards=steps.reward.numpy(), terminated=terminated, success=success.numpy()[last_rows])


def convert_for_dataset(episodes: Episodes, current: Layout, stored: Layout) -> Episodes:
    """Rescale the actions of `episodes` from `current` to a dataset's `stored` ranges, after `validate_append`."""
    actions = rescale_actions(torch.tensor(episodes.actions), get_action_ranges(current), get_action_ranges(stored))
    return replace(episodes, actions=actions.clamp(-1, 1).numpy())


def _find_data_difference(stored: ProblemSpec, current: ProblemSpec) -> Difference | None:
    """Return why transitions of `stored` cannot be used to train on `current`."""
    if not (stored.rig and current.rig):
        return find_environment_difference(stored, current)
    # A twin's data counts as simulated, and a twin without an identity accepts the data of any one rig.
    requires_same_identity = not stored.rig.is_twin and current.rig.identity
    return (
        (find_identity_difference(stored.rig, current.rig) if requires_same_identity else None)
        or find_geometry_difference(stored.rig, current.rig)
        or find_motion_difference(stored.rig, current.rig)
    )


def _find_layout_difference(stored: Layout, current: ProblemSpec) -> Difference | None:
    """Return why episodes of `current` cannot be appended to a dataset. Narrower joint ranges are convertible."""
    difference = _find_unequal_attribute(stored, current.layout, "task", "observation_size", "goal_size", "action_size")
    if difference or not current.rig:
        return difference or _find_unequal_attribute(stored, current.layout, "action_low", "action_high")
    if isinstance(rig := current.rig, ModelRigSpec):
        if rig.max_step_deg <= stored.action_high[0] + STEP_TOLERANCE_DEG:
            return None
        return Difference("motion.speed_deg_s", stored.action_high[0] / rig.control_period_s, rig.motion.speed_deg_s)
    for key, (stored_low, stored_high), (low, high) in zip(
        _list_joint_keys(rig), get_action_ranges(stored), get_action_ranges(current.layout), strict=True
    ):
        if low < stored_low - RANGE_TOLERANCE_DEG or high > stored_high + RANGE_TOLERANCE_DEG:
            return Difference(f"{key}.range_deg", (stored_low, stored_high), (low, high))
    return None


def _find_format_difference(stored: RigSpec, current: RigSpec) -> Difference | None:
    """Return the difference between a planar gripper and a rig with `model:`."""
    stored_key, current_key = ("model:" if isinstance(rig, ModelRigSpec) else "fingers:" for rig in (stored, current))
    return None if stored_key == current_key else Difference("kind of rig file", stored_key, current_key)


def _compare_geometry(stored: RigSpec, current: RigSpec, tolerance_mm: float) -> Difference | None:
    if isinstance(stored, GripperSpec) and isinstance(current, GripperSpec):
        return _compare_measurements(_iter_geometry(stored), _iter_geometry(current), tolerance_mm)
    if isinstance(stored, ModelRigSpec) and isinstance(current, ModelRigSpec):
        return _compare_models(stored, current, tolerance_mm)
    return _find_format_difference(stored, current)


def _compare_models(stored: ModelRigSpec, current: ModelRigSpec, tolerance_mm: float) -> Difference | None:
    if stored.joint_names != current.joint_names:
        return Difference("list of joints", stored.joint_names, current.joint_names)
    difference = _find_unequal_attribute(
        stored.object, current.object, "mounting", "joint", "body", prefix="object."
    ) or _find_relative_difference(stored, current, "control_period_s")
    if difference or stored.mjcf == current.mjcf:
        return difference
    return _compare_measurements(measure_geometry(stored), measure_geometry(current), tolerance_mm)


def _compare_measurements(
    stored: Iterable[tuple[str, Any]], current: Iterable[tuple[str, Any]], tolerance_mm: float
) -> Difference | None:
    for (key, stored_value), (_, current_value) in zip(stored, current, strict=True):
        if key.endswith("_mm") and np.shape(stored_value) == np.shape(current_value):
            is_different = np.abs(np.subtract(stored_value, current_value)).max(initial=0) > tolerance_mm
        elif key.endswith(" axis"):
            is_different = np.linalg.norm(np.subtract(stored_value, current_value)) > np.radians(AXIS_TOLERANCE_DEG)
        else:
            is_different = stored_value != current_value
        if is_different:
            return Difference(key, stored_value, current_value)
    return None


def _find_physics_difference(stored: RigSpec, current: RigSpec) -> Difference | None:
    """Return the first difference in `twin:` between two rigs of the same geometry."""
    keys = list(type(current.twin).model_fields)
    if isinstance(stored, ModelRigSpec) and isinstance(current, ModelRigSpec):
        keys.remove("joints")
        for name in current.joint_names:
            old, new = (rig.twin.joints.get(name, JointPhysics()) for rig in (stored, current))
            if difference := _find_unequal_attribute(old, new, *JointPhysics.model_fields):
                return difference._replace(key=f"twin.joints[{name!r}].{difference.key}")
    return _find_unequal_attribute(stored.twin, current.twin, *keys, prefix="twin.")


def _iter_geometry(rig: GripperSpec) -> Iterator[tuple[str, Any]]:
    """Yield counts and kinds before the lengths that depend on them, so that the first difference is the cause."""
    yield "number of joints in each finger", [len(finger.joints) for finger in rig.fingers]
    yield "object.kind", rig.object.kind
    yield from ((f"object.{key}", value) for key, value in rig.object if key != "marker")
    yield from ((f"fingers.{index}.base_mm", finger.base_mm) for index, finger in enumerate(rig.fingers))
    for key, joint in zip(_list_joint_keys(rig), rig.joints, strict=True):
        yield f"{key}.link_mm", joint.link_mm
        yield f"{key}.marker.along_mm", joint.marker.along_mm
        yield f"{key}.marker.across_mm", joint.marker.across_mm


def _list_joint_keys(rig: GripperSpec) -> list[str]:
    return [
        f"fingers.{finger_index}.joints.{joint_index}"
        for finger_index, finger in enumerate(rig.fingers)
        for joint_index in range(len(finger.joints))
    ]


def _find_unequal_attribute(stored: object, current: object, *keys: str, prefix: str = "") -> Difference | None:
    pairs = (Difference(prefix + key, getattr(stored, key), getattr(current, key)) for key in keys)
    return next((pair for pair in pairs if pair.stored != pair.current), None)


def _find_relative_difference(stored: object, current: object, *keys: str, prefix: str = "") -> Difference | None:
    """Return the first of `keys` that differs by more than `MOTION_RELATIVE_TOLERANCE`, or is None in only one."""
    for key in keys:
        old, new = getattr(stored, key), getattr(current, key)
        if old != new and (None in (old, new) or abs(old - new) > MOTION_RELATIVE_TOLERANCE * max(old, new)):
            return Difference(prefix + key, old, new)
    return None


def _raise_if_different(subject: str, difference: Difference | None) -> None:
    if difference:
        raise UserError(f"{subject} is incompatible: {difference}.")


def _format_value(value: Any) -> str:
    if isinstance(value, list | tuple) and not isinstance(value, RigIdentity):
        return f"[{', '.join(map(_format_value, value))}]"
    if isinstance(value, float):
        return f"{value:g}"
    return f"{value!r:.200}" if isinstance(value, str | Mapping) else str(value)


def _align_offsets(spec: ProblemSpec, reference: RigSpec) -> ProblemSpec:
    if not isinstance(spec.rig, GripperSpec):
        return spec
    rig = shift_offsets(spec.rig, compute_offset_changes_deg(spec.rig, reference))
    return spec.model_copy(update={"rig": rig, "layout": replace_action_ranges(spec.layout, get_joint_ranges(rig))})


def _derive_relative_actions(episodes: Episodes, rig: ModelRigSpec) -> torch.Tensor:
    """Return the actions [steps, joints] on `rig` that command the goals which each next observation records."""
    joint_count, rows = len(rig.joints), episodes.observation_rows
    joints_deg = episodes.observations[rows, :joint_count]
    goals_deg = episodes.observations[rows + 1, joint_count : 2 * joint_count]
    return torch.tensor(goals_deg - joints_deg) / rig.max_step_deg


def _resample_goals(episodes: Episodes, numbers: np.ndarray, problem: RigProblem) -> np.ndarray:
    """Sample one goal per episode, seeded by its number, so that every read of a dataset gives the same goals."""
    first_rows = np.cumsum(episodes.lengths + 1) - episodes.lengths - 1
    starts = zip(episodes.observations[first_rows], numbers.tolist(), strict=True)
    goals = [problem.sample_goal(observation, np.random.default_rng(number)) for observation, number in starts]
    return np.repeat(np.stack(goals), episodes.lengths + 1, axis=0)
