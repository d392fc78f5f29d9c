"""Hints on how to continue interrupted work, which reach the user whichever exception ends the command.

A note on an exception is not sufficient. Prefect, the stop latch, a second signal and a failing cleanup each replace
the exception, and a library may discard it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_pending_hints: ContextVar[list[str] | None] = ContextVar("pending_hints", default=None)


@contextmanager
def record_hints(hints: list[str]) -> Iterator[None]:
    """Keep in `hints` the hint of each `hint_on_failure` block inside this one that has started and not succeeded."""
    token = _pending_hints.set(hints)
    try:
        yield
    finally:
        _pending_hints.reset(token)


@contextmanager
def hint_on_failure(hint: str, unless: tuple[type[BaseException], ...] = ()) -> Iterator[None]:
    """Register `hint` until the block succeeds, and add it as a note to an exception whose type is not in `unless`."""
    hints = _pending_hints.get()
    if hints is None:
        hints = []
    hints.append(hint)
    try:
        yield
    except unless:
        hints.remove(hint)
        raise
    except BaseException as error:
        error.add_note(hint)
        raise
    hints.remove(hint)


def list_exception_chain(error: BaseException) -> list[BaseException]:
    """Return `error` and the exceptions that it replaced, latest first."""
    chain = [error]
    while (context := chain[-1].__context__) is not None and not any(context is other for other in chain):
        chain.append(context)
    return chain


def collect_notes(error: BaseException) -> list[str]:
    """Return the distinct notes of `error` and of the exceptions that it replaced."""
    notes = (note for link in list_exception_chain(error) for note in getattr(link, "__notes__", []))
    return list(dict.fromkeys(notes))
