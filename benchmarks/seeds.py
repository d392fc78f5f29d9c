"""Compare TD3 updates batched across seeds with those of one seed: `python benchmarks/seeds.py [--device cuda]`."""

import argparse
import time
from functools import partial

import torch
from timing import build_valve_learner, pin_to_one_core

from griplab.components.nn.updates import train_seeds_batched

ITERATION_COUNT = 40
UPDATES_PER_ITERATION = 20


def measure_update_time_s(preset: str, device: str, seed: int) -> float:
    """Return the mean wall time of one TD3 update with `preset` on `device`."""
    learner, rng = build_valve_learner(preset, {"compute.device": device}, seed), torch.Generator().manual_seed(seed)
    learner.train_td3(UPDATES_PER_ITERATION, 0, rng)  # Warm-up: compiles the update.
    start_s = time.perf_counter()
    for _ in range(ITERATION_COUNT):
        learner.train_td3(UPDATES_PER_ITERATION, 0, rng)
    return (time.perf_counter() - start_s) / (ITERATION_COUNT * UPDATES_PER_ITERATION)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    pin_to_one_core()
    for preset in ("paper-mfrl", "td3"):
        runs = [partial(measure_update_time_s, preset, arguments.device, seed) for seed in range(arguments.seeds)]
        single_ms = runs[0]() * 1000
        batched_ms = max(train_seeds_batched(runs)) / len(runs) * 1000
        print(
            f"{preset:<11} one seed {single_ms:.3f} ms  batch of {len(runs)} {batched_ms:.3f} ms per seed  "
            f"speedup {single_ms / batched_ms:.2f}"
        )


if __name__ == "__main__":
    main()
