"""Kill a run 50 times while it collects, merges and checkpoints, then compare it with an uninterrupted run.

This is a script, because forking is only safe in a process without threads. Forking avoids importing torch again.
"""

import os
import random
import signal
import sys
import time
from functools import partial
from pathlib import Path

import torch
from support import TINY_SETTINGS, build_learner

from griplab.components.learning.training import Budget, TrainingLoop, restore_checkpoint, save_checkpoint
from griplab.components.store.dataset import DatasetStore
from griplab.components.store.episodes import Origin
from griplab.components.tasks.catalog import open_environment

KILL_COUNT = 50


def resume_training(directory, episode_count, on_restored=lambda: None, on_stored=lambda count: None):
    training = TrainingLoop(
        build_learner("gym:toy_envs:Reach-v0", TINY_SETTINGS, {"task.steps_per_episode": 2}), Budget(steps=10**6), 0
    )
    environment = open_environment(training.learner.problem)
    dataset = DatasetStore(directory).open_or_create("data", training.learner.problem.layout)
    stored_episodes = dataset.read().episodes if len(dataset) else None
    restore_checkpoint(directory / "checkpoint", training, stored_episodes, environment, lambda episode: None)
    on_restored()
    while training.counters.episodes < episode_count:
        training.run_episode(environment, lambda episode: dataset.append(episode, Origin()))
        on_stored(training.counters.episodes)
        dataset.merge()
        save_checkpoint(directory / "checkpoint", training)
    return training.learner.state_dict(), dataset


def main(directory):
    torch.set_num_threads(1)
    # Trigger PyTorch's lazy imports, or each child would be killed before completing them.
    resume_training(directory / "first", 30)
    rng, stored_count = random.Random(0), 0
    for _ in range(KILL_COUNT):
        read_end, write_end = os.pipe()
        if (child_pid := os.fork()) == 0:
            pipe = os.fdopen(write_end, "w", buffering=1)
            report_count = partial(print, file=pipe)
            resume_training(directory / "killed", 10**6, partial(report_count, 0), report_count)
            os._exit(1)
        os.close(write_end)
        with os.fdopen(read_end) as pipe:
            assert pipe.readline(), "the run did not resume"
            time.sleep(rng.uniform(0, 0.08))
            os.kill(child_pid, signal.SIGKILL)
            assert os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]) == -signal.SIGKILL
            stored_count = max([stored_count, *map(int, pipe)])
        assert len(DatasetStore(directory / "killed").open("data")) >= stored_count

    (resumed, resumed_data), (uninterrupted, uninterrupted_data) = (
        resume_training(directory / name, stored_count + 30) for name in ("killed", "uninterrupted")
    )
    torch.testing.assert_close(resumed, uninterrupted, atol=0, rtol=0)
    assert resumed_data.read().digest == uninterrupted_data.read().digest
    assert not list((directory / "killed").glob(".draft-*"))
    print(f"survived {KILL_COUNT} kills")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
