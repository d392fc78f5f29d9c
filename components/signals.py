"""Latches stop requests, so that they take effect even if user code replaces signal handlers or swallows exceptions.

There are three complementary mechanisms. Python's wakeup descriptor records a signal whichever Python handler receives
it. The handlers are restored at every check. A thread reverts `SIG_IGN` and native handlers during a long call.
"""

import _thread
import ctypes
import functools
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NoReturn

RESEND_DELAY_S = 0.02
POLL_INTERVAL_S = 0.02
_STOP_SIGNAL_NUMBERS = {getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)}


class Terminated(BaseException):
    """Raised on SIGTERM or SIGHUP, so that `finally` blocks disable torque and update the run's status."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal.Signals(signal_number)


def get_stop_signals() -> list[signal.Signals]:
    """Return the termination signals other than SIGINT, except those that are ignored, as under `nohup`."""
    available_signals = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    return [
        signal_number for signal_number in available_signals if signal.getsignal(signal_number) is not signal.SIG_IGN
    ]


def get_signal_number(error: BaseException | None) -> signal.Signals | None:
    """Return the signal whose handler raised `error`, or None for any other exception."""
    if isinstance(error, Terminated):
        return error.signal_number
    if isinstance(error, KeyboardInterrupt):
        return signal.SIGINT
    # Prefect installs its own handler during a flow run. It is slow to import, and cannot have raised unless it was.
    prefect_class = getattr(sys.modules.get("prefect.exceptions"), "TerminationSignal", ())
    return signal.SIGTERM if isinstance(error, prefect_class) else None


def send_signal_to_self(signal_number: signal.Signals) -> None:
    """Make the main thread run the handler of `signal_number`."""
    if sys.platform == "win32":  # On Windows, `os.kill` terminates the process immediately.
        _thread.interrupt_main(signal_number)
    else:  # A real signal also wakes a blocked thread.
        os.kill(os.getpid(), signal_number)


@functools.cache
def resend_swallowed_signals() -> None:
    """Install a hook that resends a stop signal whose exception Python reports as unraisable.

    A handler runs at an arbitrary point in the main thread. Inside a finalizer or a weak reference callback, its
    exception is only printed, and the robot would continue to move.
    """
    previous_hook = sys.unraisablehook

    def resend_signal(signal_number: signal.Signals) -> None:
        time.sleep(RESEND_DELAY_S)
        if _listener.is_resend_pending:  # Otherwise a latch has raised, and the signal would interrupt the cleanup.
            send_signal_to_self(signal_number)

    def handle_unraisable(unraisable: sys.UnraisableHookArgs) -> None:
        if issubclass(unraisable.exc_type, Exception | GeneratorExit | SystemExit):
            previous_hook(unraisable)
        else:
            _listener.is_resend_pending = True
            signal_number = get_signal_number(unraisable.exc_value) or signal.SIGTERM
            # Not `threading`, whose locks the interrupted code may hold.
            _thread.start_new_thread(resend_signal, (signal_number,))

    sys.unraisablehook = handle_unraisable


# Unlike `signal.getsignal` and `signal.signal`, these access the C handler, and work in any thread.
_get_native_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_native_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)
_current_latch: ContextVar[StopLatch | None] = ContextVar("current_latch", default=None)


class StopLatch:
    """Records the first stop request between its construction and `close`. Signals require the main thread."""

    def __init__(self) -> None:
        self.signal_number: int | None = None
        self.error: BaseException | None = None
        """The exception that `check` raises for a request that is not a signal. Any thread may set it."""
        self.native_handlers: dict[int, int] = {}
        self._handlers: dict[int, Callable[..., Any]] = {}
        _listener.add_latch(self)

    def close(self) -> None:
        _listener.remove_latch(self)

    @property
    def is_set(self) -> bool:
        _listener.read_signals()
        return bool(self.error or self.signal_number)

    def check(self) -> None:
        """Restore the signal handlers, and raise the exception of the stop request if there has been one."""
        self._restore_handlers()
        if not self.is_set:
            return
        _listener.is_resend_pending = False
        if self.error:
            raise self.error
        assert self.signal_number
        if handler := self._handlers.get(self.signal_number):
            handler(self.signal_number, None)
        _raise_for_signal(self.signal_number)

    @contextmanager
    def preserve_handlers(self) -> Iterator[None]:
        """Undo each change to the handlers of the stop signals within the block."""
        is_outermost, token = not self._handlers, _current_latch.set(self)
        try:
            if is_outermost and _is_main_thread():
                handlers = {signal_number: signal.getsignal(signal_number) for signal_number in _get_signal_numbers()}
                self._handlers = {
                    signal_number: handler for signal_number, handler in handlers.items() if callable(handler)
                }
                self._restore_handlers()
                self.native_handlers = {
                    signal_number: _get_native_handler(signal_number) for signal_number in self._handlers
                }
            yield
        finally:
            self._restore_handlers()
            if is_outermost:
                self._handlers, self.native_handlers = {}, {}
            _current_latch.reset(token)

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Check before and after the block. A stop request takes precedence over an error that it may have caused."""
        with self.preserve_handlers():
            self.check()
            try:
                yield
            except Exception, SystemExit:
                self.check()
                raise
            self.check()

    def _restore_handlers(self) -> None:
        if self._handlers and _is_main_thread():
            _listener.claim_wakeup_descriptor()
            for signal_number, handler in self._handlers.items():
                signal.signal(signal_number, handler)  # Unconditionally: `getsignal` does not show a native handler.


def check_stop() -> None:
    """Raise the exception of a latched stop request, if there is one."""
    if latch := _current_latch.get():
        latch.check()


@contextmanager
def open_stop_latch() -> Iterator[StopLatch]:
    """Yield the enclosing guard's latch, or else a new one that is closed with the block."""
    if latch := _current_latch.get():
        yield latch
    else:
        with closing(StopLatch()) as latch:
            yield latch


@contextmanager
def guard_stop() -> Iterator[None]:
    """`StopLatch.guard` for a block that executes user code, inside or outside a flow run."""
    with open_stop_latch() as latch, latch.guard():
        yield


class _SignalListener:
    """Passes the stop signals to every open latch. It owns the process's wakeup descriptor while there is one."""

    def __init__(self) -> None:
        self.is_resend_pending = False
        """The exception of a stop signal was swallowed, and no latch has raised one since."""
        self._latches: list[StopLatch] = []
        self._lock = threading.RLock()
        self._sockets: tuple[socket.socket, socket.socket] | None = None
        self._previous_descriptor = -1
        self._uninstalled = threading.Event()

    def add_latch(self, latch: StopLatch) -> None:
        with self._lock:
            self.read_signals()  # Earlier signals do not apply to the new latch.
            self._latches.append(latch)
            if not self._sockets and _is_main_thread():
                self._install()

    def remove_latch(self, latch: StopLatch) -> None:
        with self._lock:
            self.read_signals()
            self._latches = [other for other in self._latches if other is not latch]
            if not self._latches and _is_main_thread():
                self._uninstall()

    def claim_wakeup_descriptor(self) -> None:
        if self._sockets:
            descriptor = self._sockets[1].fileno()
            if (previous := signal.set_wakeup_fd(descriptor, warn_on_full_buffer=False)) != descriptor:
                self._previous_descriptor = previous

    def read_signals(self) -> None:
        with self._lock, suppress(OSError):  # BlockingIOError: no signal is pending.
            while self._sockets and (signal_numbers := self._sockets[0].recv(4096)):
                for signal_number in filter(_STOP_SIGNAL_NUMBERS.__contains__, signal_numbers):
                    for latch in self._latches:
                        latch.signal_number = latch.signal_number or signal_number
                if self._previous_descriptor != -1:
                    os.write(
                        self._previous_descriptor, signal_numbers
                    )  # An asyncio event loop dispatches signals from it.

    def reset_after_fork(self) -> None:
        """A signal to a forked child must not stop its parent."""
        self._lock, self._latches = threading.RLock(), []
        self._uninstalled = threading.Event()
        self._uninstall()

    def _install(self) -> None:
        self._sockets, self._previous_descriptor = socket.socketpair(), -1
        for endpoint in self._sockets:
            endpoint.setblocking(False)
        self.claim_wakeup_descriptor()
        # The default action would end the process without closing the rig.
        _replace_handlers(signal.SIG_DFL, _raise_for_signal)
        self._uninstalled = threading.Event()
        threading.Thread(target=self._poll, args=[self._uninstalled], daemon=True).start()

    def _uninstall(self) -> None:
        if not self._sockets:
            return
        self._uninstalled.set()
        self.claim_wakeup_descriptor()
        try:
            signal.set_wakeup_fd(self._previous_descriptor)
        except OSError, ValueError:  # Its owner has closed it.
            signal.set_wakeup_fd(-1)
        sockets, self._sockets = self._sockets, None
        for endpoint in sockets:
            endpoint.close()
        _replace_handlers(_raise_for_signal, signal.SIG_DFL)

    def _poll(self, uninstalled: threading.Event) -> None:
        while not uninstalled.wait(POLL_INTERVAL_S):
            self.read_signals()
            for latch in self._latches:
                for signal_number, handler in latch.native_handlers.items():
                    _set_native_handler(signal_number, handler)


def _get_signal_numbers() -> list[int]:
    return [signal.SIGINT, *get_stop_signals()]


def _replace_handlers(old_handler: Any, new_handler: Any) -> None:
    for signal_number in _get_signal_numbers():
        if signal.getsignal(signal_number) is old_handler:
            signal.signal(signal_number, new_handler)


def _raise_for_signal(signal_number: int, frame: object = None) -> NoReturn:
    raise KeyboardInterrupt if signal_number == signal.SIGINT else SystemExit(128 + signal_number)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


_listener = _SignalListener()
if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    os.register_at_fork(after_in_child=_listener.reset_after_fork)
