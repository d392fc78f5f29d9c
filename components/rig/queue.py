"""A first-in, first-out queue for exclusive access to a rig, across workspaces and users.

A lock provides the mutual exclusion. Tickets add only ordering and the holder's name. Each ticket is a file that its
owner keeps locked, so it expires when that process exits.
"""

import getpass
import hashlib
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Protocol

from filelock import lock_descriptor, unlock_descriptor

from ..signals import check_stop
from .protocol import RigInUseError

logger = logging.getLogger(__name__)

POLL_INTERVAL_S = 0.2
STALE_TICKET_AGE_S = 60
"""An unlocked ticket that is younger than this may be about to be locked."""

_requester: ContextVar[str | None] = ContextVar("requester", default=None)
_on_wait: ContextVar[Callable[[str | None], None]] = ContextVar("on_wait", default=lambda holder: None)


class Lock(Protocol):
    """An acquired lock, which `close` releases."""

    def close(self) -> None: ...


@contextmanager
def queue_as(requester: str) -> Iterator[None]:
    """Wait for a busy rig under the name `requester`. Outside this context, opening one raises RigInUseError."""
    with _requester.set(requester):
        yield


@contextmanager
def report_waiting(on_wait: Callable[[str | None], None]) -> Iterator[None]:
    """Call `on_wait` with the holder's name while waiting for a rig in this context, and with None on acquiring it."""
    with _on_wait.set(on_wait):
        yield


@contextmanager
def acquire_rig[L: Lock](key: str, rig_name: str, acquire_lock: Callable[[], L]) -> Iterator[L]:
    """Hold a rig's lock, after waiting in its queue if called within `queue_as`.

    Args:
        key: Identifies the queue.
        rig_name: Names the rig in log messages.
        acquire_lock: Returns the lock, or raises RigInUseError if it is held.
    """
    requester = _requester.get()
    with (
        closing(_Ticket(key)) as ticket,
        closing(_wait_for_lock(ticket, rig_name, acquire_lock) if requester else acquire_lock()) as lock,
    ):
        ticket.write_holder(requester or "a program")
        yield lock


class NamedLock:
    """A file lock on `key`, for a rig without a device to lock. Raises RigInUseError if it is held."""

    def __init__(self, key: str, rig_name: str) -> None:
        path = _get_path_prefix(key).with_suffix(".lock")
        with suppress(FileExistsError):
            _create_shared_file(path)
        self._file = path.open("rb")
        if not lock_descriptor(self._file.fileno(), blocking=False):
            self._file.close()
            raise RigInUseError(f"The rig {rig_name} is in use by another run. Wait for that run, or stop it.")

    def close(self) -> None:
        with self._file:
            unlock_descriptor(self._file.fileno())  # Closing alone would leave the lock held by forked processes.


class _Ticket:
    """A position in the queue. Its file is empty until its owner holds the rig."""

    def __init__(self, key: str) -> None:
        self._prefix = _get_path_prefix(key)
        self._path = Path(f"{self._prefix}-{time.monotonic_ns():020}-{os.urandom(4).hex()}")
        _create_shared_file(self._path)
        self._file = self._path.open("r+b", buffering=0)
        lock_descriptor(self._file.fileno())

    def scan_queue(self) -> tuple[str | None, int]:
        """Return the rig's holder and the number of waiting tickets before this one. Delete stale tickets."""
        holder, waiting_count = None, 0
        for path in filter(Path.is_file, self._prefix.parent.glob(f"{self._prefix.name}-*")):
            with suppress(OSError):  # The file was just deleted, or belongs to another user.
                content = _read_ticket(path)
                if content:
                    holder = content
                elif content is None and time.time() - path.stat().st_mtime > STALE_TICKET_AGE_S:
                    path.unlink()
                elif content is not None and path.name < self._path.name:
                    waiting_count += 1
        return holder, waiting_count

    def write_holder(self, name: str) -> None:
        self._file.write(f" {name} (user {getpass.getuser()}, process {os.getpid()})".encode())

    def close(self) -> None:
        self._file.close()
        with suppress(OSError):  # Temporary directories get cleaned, and Windows cannot delete an open file.
            self._path.unlink()


def _read_ticket(path: Path) -> str | None:
    """Return the holder's name, "" for a waiting ticket, or None if the ticket's owner has exited."""
    with path.open("rb", buffering=0) as file:
        if lock_descriptor(file.fileno(), blocking=False):
            unlock_descriptor(file.fileno())
            return None
        file.seek(1)  # On Windows, other processes cannot read the locked byte.
        return "".join(filter(str.isprintable, file.read(300).decode(errors="replace")))


def _wait_for_lock[L: Lock](ticket: _Ticket, rig_name: str, acquire_lock: Callable[[], L]) -> L:
    logged_state = None
    while True:
        check_stop()
        holder, waiting_count = ticket.scan_queue()
        if not (holder or waiting_count):
            with suppress(RigInUseError):
                lock = acquire_lock()
                break
        if (holder, waiting_count) != logged_state and (holder or not logged_state):
            logged_state = holder, waiting_count
            suffix = f", with {waiting_count} more in front" if waiting_count else ""
            logger.warning("Waiting for the rig %s: %s holds it%s.", rig_name, holder or "another program", suffix)
        _on_wait.get()(holder or "another program")
        time.sleep(POLL_INTERVAL_S)
    _on_wait.get()(None)
    if logged_state:
        logger.warning("The rig is free, and this run has acquired it.")
    return lock


def _get_path_prefix(key: str) -> Path:
    directory = Path(tempfile.gettempdir(), "griplab-rig-queue")
    with suppress(FileExistsError):
        directory.mkdir()
        directory.chmod(0o1777)  # All users have one queue.
    return directory / hashlib.sha256(key.encode()).hexdigest()[:16]


def _create_shared_file(path: Path) -> None:
    path.touch(exist_ok=False)
    path.chmod(0o644)  # Other users must be able to read it, regardless of the umask.
