"""Collect 5,000 steps under random transient faults, and verify each observation: `python benchmarks/rig_soak.py`."""

import random
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rig_runs import read_rig_metrics, run_griplab

from griplab.components.angles import wrap_deg
from griplab.components.rig.emulator.faults import Faults
from griplab.components.rig.emulator.server import Emulator
from griplab.components.rig.gripper_spec import GripperSpec
from griplab.components.rig.spec import get_builtin_rig_path, load_rig
from griplab.components.rig.writer import write_rig_file
from griplab.components.store.dataset import DatasetStore
from griplab.components.store.episodes import Episodes

EPISODE_COUNT = 330
MIN_STEP_COUNT = 5000
MAX_OVERLOADS = 4
"""At most the number of overloads that a run tolerates for one servo."""
MIN_SETTLING_PERIODS = 3
"""Settling lasts five control periods, and each dropped hold command delays it by one."""


class GoalInterval(NamedTuple):
    """Consecutive control periods with constant servo goals. `markers` holds the true poses after each period."""

    goal_ticks: list[int]
    markers: list[np.ndarray]
    faults: Faults


def inject_faults(emulator: Emulator, stop_event: threading.Event, fault_counts: Counter[str]) -> None:
    """Inject one random fault at a time, from the first torque-on until `stop_event` is set."""
    while not (emulator.gripper.torque_enabled_ids or stop_event.wait(0.1)):
        pass
    rng = random.Random(0)
    while not stop_event.wait(rng.uniform(0.3, 1.5)):
        servo_ids, marker_ids = [rng.randint(1, 4)], [rng.randint(0, 6)]
        faults = {
            **dict.fromkeys(["lost_replies", "bad_crc", "late_replies", "empty_replies"], 0.02),
            **dict.fromkeys(["corrupt_sync_reads", "unplugged", "frozen", "stream_lost"], True),
            **dict.fromkeys(["silent", "alert", "short", "blocked", "power_cycle", "heat"], servo_ids),
            "lost_goals": 0.2,
            "hidden": marker_ids,
            "extra_markers": [rng.choice([*marker_ids, 17])],
            "queued_frames": 4,
            "camera_tilt_deg": [rng.uniform(-10, 10) for _ in range(3)],
            **({"overload": servo_ids} if fault_counts["overload"] < MAX_OVERLOADS else {}),
        }
        name = rng.choice(list(faults))
        fault_counts[name] += 1
        emulator.inject_faults(**{name: faults[name]})
        time.sleep(rng.uniform(0.05, 0.5))
        emulator.inject_faults(**{name: Faults.model_fields[name].default})


def record_ground_truth(emulator: Emulator) -> list[GoalInterval]:
    """Patch `emulator` to append its simulator state to the returned list, independently of the camera and the bus."""
    gripper, advance, intervals = emulator.gripper, emulator.gripper.advance, []

    def advance_and_record() -> None:
        goal_ticks = [servo[servo.table.goal] for servo in gripper.servos]
        if not intervals or goal_ticks != intervals[-1].goal_ticks:
            intervals.append(GoalInterval(goal_ticks, [], gripper.faults))
        advance()
        intervals[-1].markers.append(gripper.simulator.get_markers())

    gripper.advance = advance_and_record
    return intervals


def match_hold_intervals(
    episodes: Episodes, spec: GripperSpec, intervals: list[GoalInterval]
) -> Iterator[GoalInterval]:
    """Yield, for each observation in `episodes`, the interval in which the servos held position for it."""
    goal_ticks, index = np.array([interval.goal_ticks for interval in intervals]), 0
    home_ticks = [joint.to_ticks(joint.home_deg) for joint in spec.joints]
    for actions in np.split(episodes.actions, np.cumsum(episodes.lengths)[:-1]):
        for action in actions:
            commanded_ticks = [
                joint.to_ticks(np.interp(value, [-1, 1], joint.range_deg))
                for joint, value in zip(spec.joints, action, strict=True)
            ]
            index += int(np.flatnonzero(np.abs(goal_ticks[index:] - commanded_ticks).max(axis=1) <= 1)[0])
            yield _find_settled_interval(intervals, range(index - 1, -1, -1))
        # A move that ends exactly at its goals is not followed by a separate hold interval.
        next_interval = _find_settled_interval(intervals, [*range(index + 1, min(index + 9, len(intervals))), index])
        yield intervals[index] if next_interval.goal_ticks == home_ticks else next_interval


def _find_settled_interval(intervals: list[GoalInterval], indices: Iterable[int]) -> GoalInterval:
    """Return the first long interval among `indices`. Short ones occur when one servo misses a goal command."""
    return next(intervals[index] for index in indices if len(intervals[index].markers) >= MIN_SETTLING_PERIODS)


def compute_pose_errors(observation: np.ndarray, interval: GoalInterval) -> tuple[float, float]:
    """Return the maximum marker error in mm and in degrees, at the best-matching settled period of `interval`."""
    errors = observation.reshape(-1, 3) - interval.markers[MIN_SETTLING_PERIODS - 1 :]
    errors_mm, errors_deg = np.linalg.norm(errors[..., :2], axis=-1), np.abs(wrap_deg(errors[..., 2]))
    return min(zip(errors_mm.max(axis=1), errors_deg.max(axis=1), strict=True), key=max)


def main(workspace: Path) -> None:
    stop_event, fault_counts, start_s = threading.Event(), Counter[str](), time.monotonic()
    with Emulator(load_rig(get_builtin_rig_path("valve")), fast=True) as emulator:
        write_rig_file(emulator.spec, workspace / "rig.yaml", "Emulated hardware.")
        intervals = record_ground_truth(emulator)
        injector = threading.Thread(target=inject_faults, args=(emulator, stop_event, fault_counts))
        injector.start()
        try:
            options = "--episodes", EPISODE_COUNT, "--into", "soak", "--rig", "rig.yaml"
            result = run_griplab(workspace, "collect", "valve", *options)
        finally:
            stop_event.set()
            injector.join()
        episodes = DatasetStore(workspace / "datasets").open("soak").read().episodes
        unlimited_torque_count = sum(servo.unlimited_torque_count for servo in emulator.gripper.servos)
        print("Servos with torque still enabled:", emulator.gripper.torque_enabled_ids)
        print("Times that torque was enabled without limits:", unlimited_torque_count)

    hold_intervals = list(match_hold_intervals(episodes, emulator.spec, intervals))
    errors = np.array(list(map(compute_pose_errors, episodes.observations, hold_intervals, strict=True)))
    print(f"{episodes.steps} steps, {len(errors)} observations, {(time.monotonic() - start_s) / 60:.1f} minutes")
    print("Maximum errors: {:.2f} mm, {:.2f} degrees".format(*errors.max(axis=0)))
    for row in np.flatnonzero(errors.max(axis=1) > 0.5):
        active_faults = hold_intervals[row].faults.model_dump(exclude_defaults=True)
        print(f"Observation {row} has errors {errors[row]} with faults {active_faults}")
    print(f"{fault_counts.total()} faults:", dict(fault_counts))
    print(read_rig_metrics(result))
    assert episodes.steps >= MIN_STEP_COUNT, f"Collected {episodes.steps} steps, expected at least {MIN_STEP_COUNT}."


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory))
