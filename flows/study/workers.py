"""Run a study's cells on local processes or on a Ray cluster, through Prefect's task runners."""

import logging
import multiprocessing
import os
import signal
import socket
import tempfile
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlsplit

from mlflow.entities import Run as RunRecord
from mlflow.exceptions import MlflowException
from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.futures import PrefectConcurrentFuture

from ...components.config import to_yaml
from ...components.errors import RunStopped, UserError
from ...components.nn.updates import train_seeds_batched
from ...components.tasks.catalog import TWIN
from .. import LIBRARY_DEFAULTS
from ..engine.flow import prepare_flow
from ..engine.internals import ContextProcessPoolTaskRunner
from ..steps.plan import PLAN_FILE
from ..tracking.client import SERVER_TIMEOUT_S, TrackingClient, apply_run_tags
from ..tracking.config import TrackingConfig
from ..train import resume, train
from ..workspace import Workspace
from .grid import Cell, compute_code_digest

PARENT_TAG = "mlflow.parentRunId"
CELL_TAG = "cell"
MAX_SEARCH_RESULTS = 50_000
MAX_ATTEMPTS = 3
"""Attempts at a job whose worker dies. A job that raises is not retried, because it would fail again."""
POLL_INTERVAL_S = 0.2


@dataclass(frozen=True)
class CellJob:
    """The unit of work of one worker: `cells` that differ only in their seed."""

    cells: list[Cell]
    study: str
    parent_run_id: str
    destination: Path | TrackingConfig
    """The study's workspace, or its tracking server if the worker may not share its file system."""

    @property
    def title(self) -> str:
        return ", ".join([self.cells[0].title, *(str(cell.seed) for cell in self.cells[1:])])


@task(name="cell", task_run_name="{title}", cache_policy=NO_CACHE, persist_result=False)
def run_cell(job: CellJob, title: str) -> None:
    """Train and evaluate one policy per cell of `job`. Prefect names the task run after `title`."""
    _execute_job(job)


def _execute_job(job: CellJob) -> None:
    # Separate from the Prefect task, so that it is pickled by reference instead of by value.
    with tempfile.TemporaryDirectory(prefix="griplab-cell-") as temporary_directory:
        job_directory, cell = Path(temporary_directory), job.cells[0]
        if cell.code_digest != compute_code_digest():
            raise RunStopped(
                f"This worker's code digest is {compute_code_digest()}, but the study's is {cell.code_digest}. "
                "Install the same versions of griplab and its libraries on all nodes."
            )
        if isinstance(job.destination, TrackingConfig):
            (job_directory / "mlflow.yaml").write_text(to_yaml(job.destination), encoding="utf-8")
            for name, source in cell.modules.items():
                (job_directory / name).parent.mkdir(parents=True, exist_ok=True)
                (job_directory / name).write_bytes(source)
        if cell.rig_yaml:
            (job_directory / "rig.yaml").write_text(cell.rig_yaml, encoding="utf-8")
        workspace = Workspace(job.destination if isinstance(job.destination, Path) else job_directory)
        tracking = TrackingClient.wait_for_server(workspace)
        try:
            # Concurrent cells would interleave their progress output.
            with (job_directory / "output.log").open("w", encoding="utf-8") as output, redirect_stderr(output):
                _train_cells(job, tracking, str(job_directory / "rig.yaml") if cell.rig_yaml else TWIN)
        finally:
            if workspace.root != job.destination:
                _wait_for_delivery(tracking)


def _train_cells(job: CellJob, tracking: TrackingClient, rig: str) -> None:
    # A retried cell may resume at any training iteration, so it cannot be batched with the others.
    batched_cells = [
        cell for cell in job.cells if len(job.cells) > 1 and not find_attempts(tracking, job.parent_run_id, cell.key)
    ]
    try:
        train_seeds_batched([partial(_train_cell, job, cell, tracking, rig) for cell in batched_cells])
    finally:
        for cell in job.cells:
            if cell not in batched_cells:
                _train_cell(job, cell, tracking, rig)


def _train_cell(job: CellJob, cell: Cell, tracking: TrackingClient, rig: str) -> None:
    """Train `cell`, resuming a killed attempt if this workspace has its plan."""
    root = tracking.workspace.root
    for attempt in find_attempts(tracking, job.parent_run_id, cell.key):
        run_id, status = attempt.info.run_id, attempt.info.status
        if status == "FINISHED":  # The worker died after the run finished.
            return
        if status == "KILLED" and (tracking.workspace.get_run_directory(run_id) / PLAN_FILE).exists():
            prepare_flow(resume, run_id, workspace=root)()
            return
        if status == "RUNNING":
            tracking.lifecycle.mark_killed(run_id)
    tags = {PARENT_TAG: job.parent_run_id, CELL_TAG: cell.key, "study": job.study}
    with apply_run_tags(tags | ({"variant": cell.variant} if cell.variant else {})):
        steps, episodes = cell.budget.get("steps"), cell.budget.get("episodes")
        prepare_flow(train, cell.task, cell.preset, rig, steps, episodes, cell.seed, cell.settings, workspace=root)()


def find_attempts(tracking: TrackingClient, parent_run_id: str, key: str | None = None) -> list[RunRecord]:
    """Return the runs of the cell `key`, or of all cells of the study: finished runs first, then newest first."""
    query = f"tags.`{PARENT_TAG}` = '{parent_run_id}'"
    if key:
        query += f" and tags.{CELL_TAG} = '{key}'"
    attempts = tracking.repository.search_runs(query, limit=MAX_SEARCH_RESULTS)
    return sorted(attempts, key=lambda run: run.info.status != "FINISHED")


def _wait_for_delivery(tracking: TrackingClient) -> None:
    """Wait until the outbox is empty, because it is deleted with the temporary workspace."""
    deadline_s = time.monotonic() + SERVER_TIMEOUT_S
    while tracking.lifecycle.has_undelivered_messages:
        if time.monotonic() > deadline_s:
            raise RunStopped(
                f"The tracking server was unavailable for {SERVER_TIMEOUT_S:g} s, so the cell's results are lost."
            )
        time.sleep(5)
        with suppress(MlflowException):
            tracking.lifecycle.reconcile_runs()


JobOutcome = tuple[CellJob, str | None]
"""A completed job and its error message, which is None on success."""


class WorkerPool(Protocol):
    """Runs jobs in parallel."""

    def run(self, jobs: Sequence[CellJob]) -> Generator[JobOutcome]:
        """Run `jobs`, and yield their outcomes in order of completion."""


class _SingleProcessRunner(ContextProcessPoolTaskRunner):
    """A pool of one process, because a process pool fails all of its jobs when any one process dies."""

    def __init__(self) -> None:
        super().__init__(max_workers=1, initializer=_initialize_worker)


class LocalWorkerPool:
    """Runs jobs on `worker_count` local processes, and retries a job whose process dies."""

    def __init__(self, worker_count: int) -> None:
        self.worker_count = worker_count

    def run(self, jobs: Sequence[CellJob]) -> Generator[JobOutcome]:
        pending = deque((job, 1) for job in jobs)
        unrelated_processes = set(multiprocessing.active_children())
        with ExitStack() as stack:
            idle = [stack.enter_context(_SingleProcessRunner()) for _ in range(min(self.worker_count, len(jobs)))]
            busy: list[tuple[_SingleProcessRunner, CellJob, int, PrefectConcurrentFuture]] = []
            try:
                while pending or busy:
                    while idle and pending:
                        pool, (job, attempt) = idle.pop(), pending.popleft()
                        busy.append((pool, job, attempt, pool.submit(run_cell, _get_task_parameters(job))))
                    time.sleep(POLL_INTERVAL_S)
                    for entry in [entry for entry in busy if entry[-1].wrapped_future.done()]:
                        busy.remove(entry)
                        pool, job, attempt, future = entry
                        has_died = isinstance(future.wrapped_future.exception(), BrokenProcessPool)
                        idle.append(stack.enter_context(_SingleProcessRunner()) if has_died else pool)
                        if has_died and attempt < MAX_ATTEMPTS:
                            pending.appendleft((job, attempt + 1))
                        else:
                            yield (
                                job,
                                f"Its worker died {MAX_ATTEMPTS} times." if has_died else _get_error_message(future),
                            )
            finally:
                if busy:  # Otherwise closing a pool blocks until its cell finishes.
                    for process in set(multiprocessing.active_children()) - unrelated_processes:
                        process.terminate()


class RayWorkerPool:
    """Runs jobs through a `RayTaskRunner`. Ray retries a job whose worker or node dies."""

    def __init__(self, runner: Any) -> None:
        self.runner = runner

    @property
    def is_local(self) -> bool:
        """Whether all live nodes of the cluster are on this machine."""
        import ray

        return all(node["NodeManagerHostname"] == socket.gethostname() for node in ray.nodes() if node["Alive"])

    def run(self, jobs: Sequence[CellJob]) -> Generator[JobOutcome]:
        import ray
        from prefect_ray.context import remote_options

        with remote_options(num_cpus=1, max_retries=MAX_ATTEMPTS - 1):
            futures = [self.runner.submit(run_cell, _get_task_parameters(job)) for job in jobs]
        running = {future.wrapped_future: (job, future) for job, future in zip(jobs, futures, strict=True)}
        while running:
            for reference in ray.wait(list(running), timeout=1)[0]:
                job, future = running.pop(reference)
                yield job, _get_error_message(future)


def check_ray(address: str) -> None:
    """Raise `UserError` if Ray is not installed or `address` is unreachable. Ray itself would retry for minutes."""
    if not find_spec("prefect_ray"):
        raise UserError('--ray requires the `ray` extra. In the griplab directory, run: pip install ".[ray]"')
    if address == "auto":
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not (parts.hostname and parts.port):
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except ValueError:
        raise UserError(f"--ray must be HOST:PORT, ray://HOST:PORT or auto, got {address!r}.") from None
    except OSError as error:
        raise UserError(f"Cannot reach a Ray cluster at {address} ({error}). Start it, or omit --ray.") from None


@contextmanager
def connect_ray_workers(address: str) -> Iterator[RayWorkerPool]:
    """Connect to the Ray cluster at `address`. Raise `UserError` if the connection fails."""
    from prefect_ray import RayTaskRunner

    options = {
        # Passed to `ray.init`, because the runner's `address` parameter starts a new cluster for "auto".
        "address": address,
        "runtime_env": {"env_vars": LIBRARY_DEFAULTS},
        "log_to_driver": False,
        "logging_level": logging.ERROR,
    }
    with ExitStack() as stack:
        try:
            runner: Any = stack.enter_context(RayTaskRunner(init_kwargs=options))
        except (ConnectionError, RuntimeError) as error:
            raise UserError(f"Cannot join the Ray cluster at {address}: {str(error).splitlines()[0]}") from None
        yield RayWorkerPool(runner)


def _get_task_parameters(job: CellJob) -> dict[str, Any]:
    return {"job": job, "title": job.title}


def _get_error_message(future: Any) -> str | None:
    try:
        future.result()
    except Exception as error:
        return str(error).strip().partition("\n")[0] or repr(error)
    return None


def _initialize_worker() -> None:
    """Ignore SIGINT, which the parent process handles, and exit when the parent exits."""

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
