"""Dataset durability under SIGKILL, concurrent access and a full disk."""

import multiprocessing
import shutil
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import pytest
from support import PROJECT_ROOT
from support.episodes import LAYOUT, append_as_run, append_until_killed, assert_episodes_equal, make_numbered_episode

from griplab.components.store.dataset import DatasetStore
from griplab.components.store.episodes import Origin, concatenate_episodes
from griplab.components.store.integrity import verify_dataset
from griplab.components.store.manifest import PartFile

# Children are forked from a small process with the store loaded, so each starts in milliseconds.
PROCESS_CONTEXT = multiprocessing.get_context("forkserver")
PROCESS_CONTEXT.set_forkserver_preload(["support.episodes", "filelock", "numpy.random"])


def test_sigkill_at_random_times_loses_no_stored_episode(tmp_path):
    dataset = DatasetStore(tmp_path).create("shared", LAYOUT)
    dataset.append(make_numbered_episode(0), Origin())
    for delay_s in np.random.default_rng(0).uniform(0, 0.06, 50):
        receiver, sender = PROCESS_CONTEXT.Pipe(duplex=False)
        child = PROCESS_CONTEXT.Process(target=append_until_killed, args=(tmp_path, sender))
        child.start()
        sender.close()
        stored_count = receiver.recv()
        time.sleep(delay_s)
        child.kill()
        child.join()
        assert child.exitcode == -9
        with suppress(EOFError):
            while True:
                stored_count = receiver.recv()
        assert len(dataset) in (stored_count, stored_count + 1)
        assert_episodes_equal(
            dataset.read().episodes,
            concatenate_episodes([make_numbered_episode(number) for number in range(len(dataset))]),
        )
    dataset.merge()
    assert verify_dataset(dataset.path).damage == []
    # No temporary or superseded files remain.
    assert len(list(dataset.path.glob("*.h5"))) == verify_dataset(dataset.path).files


def test_reader_sees_consistent_data_during_concurrent_appends(tmp_path):
    store = DatasetStore(tmp_path)
    writers = [PROCESS_CONTEXT.Process(target=append_as_run, args=(tmp_path, run, 30)) for run in "ab"]
    for writer in writers:
        writer.start()
    while True:
        is_done = not any(writer.is_alive() for writer in writers)
        if store.list_names() and len(store.open("shared")):
            snapshot = store.open("shared").read()
            for index in range(len(snapshot.origins)):
                run_episodes = snapshot.episodes.select(snapshot.origin_index == index)
                assert_episodes_equal(
                    run_episodes,
                    concatenate_episodes([make_numbered_episode(number) for number in range(len(run_episodes))]),
                )
        if is_done:
            break
    assert [writer.exitcode for writer in writers] == [0, 0]
    assert snapshot.numbers.tolist() == list(range(60))


def test_read_retries_after_concurrent_merge(tmp_path, monkeypatch):
    dataset = DatasetStore(tmp_path).create("shared", LAYOUT)
    for number in range(3):
        dataset.append(make_numbered_episode(number), Origin())

    def merge_then_read(part):
        monkeypatch.undo()
        dataset.merge()
        return part.read_bytes()

    monkeypatch.setattr(PartFile, "read_bytes", merge_then_read)
    assert dataset.read().numbers.tolist() == [0, 1, 2]


FULL_DISK_SCRIPT = """
import sys
from pathlib import Path
import pytest
from support.episodes import LAYOUT, assert_episodes_equal, make_numbered_episode
from griplab.components.errors import RunStopped
from griplab.components.store.dataset import DatasetStore
from griplab.components.store.episodes import Origin, concatenate_episodes

def assert_episode_prefix(count):
    expected = concatenate_episodes([make_numbered_episode(number) for number in range(count)])
    assert_episodes_equal(dataset.read().episodes, expected)

directory = Path(sys.argv[1])
filler_path = directory / "filler"
filler_path.write_bytes(bytes(300_000))
dataset, stored_count = DatasetStore(directory).create("shared", LAYOUT), 0
with pytest.raises(RunStopped, match="No space left on device. Previously stored data is intact"):
    while True:
        dataset.append(make_numbered_episode(stored_count), Origin())
        stored_count += 1
with pytest.raises(OSError), filler_path.open("ab") as filler:
    filler.write(bytes(100_000))
with pytest.raises(RunStopped, match="No space left"):
    dataset.merge()
assert_episode_prefix(stored_count)
filler_path.unlink()
dataset.append(make_numbered_episode(stored_count), Origin())
dataset.merge()
assert_episode_prefix(stored_count + 1)
print(stored_count)
"""


def test_full_disk_preserves_stored_episodes(tmp_path):
    # A small tmpfs in a private mount namespace, which is released when the process exits.
    tmpfs_prefix = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=512k small "$0" && exec "$@"', tmp_path]
    if not shutil.which("unshare") or subprocess.run([*tmpfs_prefix, "true"], capture_output=True).returncode:
        pytest.skip("unprivileged mount namespaces are not available")
    command = [*tmpfs_prefix, sys.executable, "-c", FULL_DISK_SCRIPT, tmp_path]
    result = subprocess.run(command, cwd=(PROJECT_ROOT / "tests"), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) > 5
