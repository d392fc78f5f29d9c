"""Interruption of a flow run on a request from Prefect or from the live page.

Prefect stops only cancelled runs that its runner started. A deleted or paused run would keep moving the robot.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from contextvars import ContextVar, copy_context
from enum import Enum
from signal import SIGTERM
from typing import Literal, NamedTuple
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.exceptions import ObjectNotFound, TerminationSignal

from ...components.signals import StopLatch, send_signal_to_self

POLL_INTERVAL_S = 1

current_supervisor: ContextVar[FlowSupervisor | None] = ContextVar("current_supervisor", default=None)


class StopReason(Enum):
    """Why a run was stopped. The value is the message for the user."""

    CANCELLED = "The run was cancelled in Prefect."
    PAUSED = "The run was paused in Prefect."
    DELETED = "The run was deleted in Prefect."
    BUTTON = "The run was stopped from its live page."
    TERMINATED = "The run was cancelled because its process received a termination signal."


class FinalStatus(NamedTuple):
    """The outcome of a flow run, as the live page shows it."""

    status: Literal["Finished", "Failed", "Stopped"]
    message: str


class FlowSupervisor:
    """Polls the state of the outermost flow run and its subflow runs, and interrupts them on a stop request."""

    def __init__(self) -> None:
        self.flow_run_ids: list[UUID] = []
        self.stop_reason: StopReason | None = None
        self.final_status: FinalStatus | None = None
        """None until the outermost flow run has ended."""
        self.latch: StopLatch | None = None
        """None until `supervise` is entered."""
        self.exit_stack = ExitStack()
        """Holds resources with the lifetime of the flow run, such as its live page."""
        # Prefect converts SIGTERM to an exception only in the main thread. Otherwise the signal kills the process.
        self._is_main_thread = threading.current_thread() is threading.main_thread()
        self._finished, self._lock = threading.Event(), threading.Lock()

    @property
    def is_stopping(self) -> bool:
        return bool(self.latch and self.latch.is_set)

    def request_stop(self, reason: StopReason) -> None:
        """Stop the run for `reason`, from any thread. Later requests are ignored, so they cannot interrupt cleanup."""
        with self._lock:
            if self.stop_reason is None and not self._finished.is_set():
                self.stop_reason = reason
                if self._is_main_thread:
                    send_signal_to_self(SIGTERM)
                # Set after the signal, which could otherwise interrupt the cleanup that the latch has started.
                assert self.latch
                self.latch.error = TerminationSignal(SIGTERM)

    @contextmanager
    def supervise(self) -> Iterator[None]:
        """Become the current supervisor, and poll Prefect in a background thread until the context exits."""
        with closing(StopLatch()) as self.latch, self.latch.guard():
            token = current_supervisor.set(self)
            try:
                threading.Thread(target=copy_context().run, args=[self._poll_flow_runs], daemon=True).start()
                yield
            finally:
                current_supervisor.reset(token)
                with self._lock:
                    self._finished.set()

    def _poll_flow_runs(self) -> None:
        with get_client(sync_client=True) as client:
            while not self._finished.wait(POLL_INTERVAL_S):
                for flow_run_id in list(self.flow_run_ids):
                    with suppress(httpx.HTTPError):
                        reason = _read_stop_reason(client, flow_run_id)
                        if reason and flow_run_id in self.flow_run_ids:  # It may have ended during the request.
                            self.request_stop(reason)


def _read_stop_reason(client: SyncPrefectClient, flow_run_id: UUID) -> StopReason | None:
    try:
        state = client.read_flow_run(flow_run_id).state
    except ObjectNotFound:
        client.hello()  # Raises if the 404 came from a proxy that cannot reach Prefect.
        return StopReason.DELETED
    if state is None or state.is_running():
        return None
    return StopReason.PAUSED if state.is_paused() else StopReason.CANCELLED
