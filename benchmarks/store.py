"""Time the dataset store on valve-sized episodes, with a warm disk cache: `python benchmarks/store.py`."""

import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from griplab.components.store.dataset import Dataset, DatasetStore
from griplab.components.store.episodes import Episodes, Layout, Origin
from griplab.components.store.exchange.importing import import_dataset
from griplab.components.store.exchange.minari_export import export_minari
from griplab.components.store.integrity import verify_dataset

STEPS_PER_EPISODE = 20
EPISODES_PER_ROUND = 25
LAYOUT = Layout(
    task="valve", observation_size=21, goal_size=1, action_low=(0,) * 4, action_high=(1,) * 4, has_success=True
)


def make_random_episodes(episode_count: int) -> Episodes:
    rng, step_count = np.random.default_rng(0), episode_count * STEPS_PER_EPISODE
    row_count = step_count + episode_count
    return Episodes(
        lengths=np.full(episode_count, STEPS_PER_EPISODE),
        terminated=np.zeros(episode_count, dtype=bool),
        success=np.zeros(episode_count, dtype=bool),
        observations=rng.random((row_count, LAYOUT.observation_size)),
        goals=rng.random((row_count, 1)),
        durations_s=rng.random(row_count),
        actions=rng.random((step_count, 4)),
        rewards=rng.random(step_count),
        sensors={name: rng.random((row_count, 4), dtype=np.float32) for name in ("servo_deg", "servo_load")},
    )


def measure_time_s(function: Callable[[], object], repeat_count: int = 1) -> float:
    """Return the median wall time of `repeat_count` calls of `function`."""
    durations_s = []
    for _ in range(repeat_count):
        start_s = time.perf_counter()
        function()
        durations_s.append(time.perf_counter() - start_s)
    return statistics.median(durations_s)


def measure_append_ms(dataset: Dataset) -> float:
    """Append one round of episodes to `dataset`, one at a time, and return the median time per episode."""
    return 1000 * measure_time_s(partial(dataset.append, make_random_episodes(1), Origin()), EPISODES_PER_ROUND)


def main(directory: Path) -> None:
    store = DatasetStore(directory)
    dataset, round_episodes, merge_s = store.create("rounds", LAYOUT), make_random_episodes(EPISODES_PER_ROUND), 0.0
    print(f"Empty dataset: append {measure_append_ms(dataset):.1f} ms")
    for step_count in (100_000, 1_000_000):
        # Merging after every round produces the same file layout as training.
        while len(dataset) * STEPS_PER_EPISODE < step_count:
            dataset.append(round_episodes, Origin())
            merge_s += measure_time_s(dataset.merge)
        load_s = measure_time_s(lambda: store.open("rounds").read(), repeat_count=5)
        verify_s = measure_time_s(lambda: verify_dataset(dataset.path))
        file_count = verify_dataset(dataset.path).files
        print(
            f"{step_count:,} steps in {file_count} files: load {load_s:.3f} s, verify {verify_s:.2f} s, "
            f"append {measure_append_ms(dataset):.1f} ms, cumulative merge time {merge_s:.1f} s"
        )

    unmerged_dataset = store.create("unmerged", LAYOUT)
    append_ms = [measure_append_ms(unmerged_dataset) for _ in range(2000 // EPISODES_PER_ROUND)]
    print(f"2,000 unmerged episodes: append {append_ms[0]:.1f} ms in the first round, {append_ms[-1]:.1f} in the last")

    export_s = measure_time_s(lambda: export_minari(dataset.read(range(5000)), directory / "out-v0"))
    import_s = measure_time_s(lambda: import_dataset(store, directory / "out-v0", "imported"))
    print(f"100,000 steps in Minari format: export {export_s:.1f} s, import {import_s:.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
