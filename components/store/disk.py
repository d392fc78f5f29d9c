"""Directory locks and staging directories for concurrent writers.

The locks are reader-writer locks, which the operating system releases when a process dies. POSIX uses `flock` on the
directory itself, which needs no write permission. Windows has no `flock`, but refuses to delete a file, or to rename
its directory, while any process has that file open.
"""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..errors import RunStopped

try:
    import fcntl
except ModuleNotFoundError:  # Windows
    MARKER_FILE = ".in-use"

    @contextmanager
    def lock_shared(directory: Path) -> Iterator[None]:
        with ExitStack() as stack:
            with suppress(PermissionError):  # A read-only directory cannot be removed either.
                stack.enter_context((directory / MARKER_FILE).open("a"))
            yield

    @contextmanager
    def try_lock_exclusive(directory: Path) -> Iterator[bool]:
        is_acquired = False
        with suppress(PermissionError):
            (directory / MARKER_FILE).unlink(missing_ok=True)
            is_acquired = True
        yield is_acquired

else:

    @contextmanager
    def lock_shared(directory: Path) -> Iterator[None]:
        """Protect `directory` from removal. Raise FileNotFoundError if it has been removed."""
        with _lock_directory(directory, fcntl.LOCK_SH):
            directory.stat()  # The holder of the exclusive lock may have removed it while this call was blocked.
            yield

    @contextmanager
    def try_lock_exclusive(directory: Path) -> Iterator[bool]:
        """Yield whether the lock was acquired, without blocking."""
        with _lock_directory(directory, fcntl.LOCK_EX | fcntl.LOCK_NB) as is_acquired:
            yield is_acquired

    @contextmanager
    def _lock_directory(directory: Path, operation: int) -> Iterator[bool]:
        with ExitStack() as stack:
            descriptor = os.open(directory, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            is_acquired = True
            try:
                fcntl.flock(descriptor, operation)
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # A forked child shares the descriptor.
            except OSError as error:  # Any other error means that the file system does not support `flock`.
                is_acquired = not isinstance(error, BlockingIOError)
            yield is_acquired


@contextmanager
def lock_for_writing(directory: Path) -> Iterator[None]:
    """Hold the single-writer lock of `directory`, blocking until it is free. OSError becomes RunStopped."""
    from filelock import FileLock  # Slow to import, and readers never need it.

    with translate_disk_errors(directory), lock_shared(directory), FileLock(directory / ".lock"):
        yield


@contextmanager
def translate_disk_errors(directory: Path) -> Iterator[None]:
    """Convert an OSError, such as a full disk, into a RunStopped that names `directory`."""
    try:
        yield
    except OSError as error:
        raise RunStopped(
            f"Cannot write to {directory}: {error.strerror}. Previously stored data is intact. Free disk space "
            "or check the directory's permissions, then retry."
        ) from error


@contextmanager
def create_staging_directory(parent: Path) -> Iterator[Path]:
    """Yield a new hidden directory in `parent`, which is deleted on exit unless the caller has renamed it."""
    parent.mkdir(parents=True, exist_ok=True)
    delete_abandoned_staging_directories(parent)
    with lock_shared(parent):
        staging_directory = parent / f".draft-{uuid.uuid4().hex}"
        staging_directory.mkdir()
        try:
            yield staging_directory
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)


def delete_abandoned_staging_directories(parent: Path) -> None:
    """Delete the staging directories of killed processes. Live processes hold a shared lock on `parent`."""
    with try_lock_exclusive(parent) as is_acquired:
        if is_acquired:
            for staging_directory in (*parent.glob(".draft-*/"), *parent.glob(".removed-*/")):
                shutil.rmtree(staging_directory, ignore_errors=True)
