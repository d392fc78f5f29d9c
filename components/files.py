"""Atomic, durable file writes and lock inspection."""

import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path beside `path`. If the block succeeds, sync that file and rename it to `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".draft-{uuid.uuid4().hex}{path.suffix}")
    try:
        yield temporary_path
        sync_to_disk(temporary_path)
        temporary_path.replace(path)
        sync_to_disk(path.parent)
    finally:
        temporary_path.unlink(missing_ok=True)


def is_locked(path: Path) -> bool:
    """Return whether a running process holds the `FileLock` at `path`."""
    from filelock import FileLock, Timeout  # Deferred: it imports asyncio, which would delay `rig release`.

    if not path.exists():
        return False
    # Serialize the probes: two concurrent ones would each mistake the other for the lock's owner.
    with FileLock(path.with_name(".asking.lock")):
        try:
            with FileLock(path, timeout=0):
                return False
        except Timeout:
            return True


def sync_to_disk(path: Path) -> None:
    """Flush the file or directory `path` to disk with `fsync`."""
    # Windows cannot open a directory, and syncs only a file that is open for writing.
    is_windows = sys.platform == "win32"
    if is_windows and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if is_windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
