"""The `study` flow: run the unfinished cells of a study, then publish its results table and report."""

import logging
import shutil
from collections import defaultdict
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import joblib
from mlflow.entities import Run as RunRecord
from prefect.settings import get_current_settings

from ...components.errors import UserError, to_printable
from ...components.files import write_atomically
from ...components.hints import hint_on_failure
from ...components.report.results import ExcludedRun
from ...components.report.statistics import TaskRanking
from ...components.spreadsheet import Row, write_csv
from ..engine.flow import Work, flow
from ..engine.tasks import as_task
from ..parameters import StudyParameters
from ..servers.server import LOOPBACK_NAMES
from ..steps.progress import show_progress_bar
from ..steps.run_context import get_result_fields
from ..tracking.client import TrackingClient
from ..tracking.config import TrackingConfig
from ..tracking.run import TrackedRun
from ..workspace import Workspace
from .grid import Cell, read_study, resolve_study_file
from .report import ReportResult, publish_report
from .results import TABLE_FILE, build_result_row, describe_fallback, get_exclusion_reason, read_run_result
from .workers import (
    CELL_TAG,
    MAX_SEARCH_RESULTS,
    CellJob,
    LocalWorkerPool,
    RayWorkerPool,
    WorkerPool,
    check_ray,
    connect_ray_workers,
    find_attempts,
)

MAX_DEFAULT_WORKERS = 8
logger = logging.getLogger("griplab")


@dataclass(frozen=True, kw_only=True)
class StudyResult(ReportResult):
    """The result of `study`. `cells` holds the rows of the CSV file `table`."""

    study: str
    cells: list[Row]
    skipped: int
    """The number of cells that an earlier run of the study had finished."""
    failed: int
    table: str


@flow(StudyParameters)
def study(parameters: StudyParameters) -> Work[StudyResult]:
    workspace, ray_address, worker_count = Workspace(parameters.workspace), parameters.ray, parameters.workers
    path = resolve_study_file(parameters.file, parameters.quick)
    name, cells = read_study(workspace, path, parameters.seeds)
    if ray_address and worker_count:
        raise UserError("--workers sets the number of local processes, and cannot be combined with --ray. Omit one.")
    if ray_address:
        check_ray(ray_address)
    tracking = TrackingClient(workspace)

    def run_study() -> StudyResult:
        with ExitStack() as stack:
            pool: WorkerPool = LocalWorkerPool(worker_count or min(joblib.cpu_count(), MAX_DEFAULT_WORKERS))
            destination: Path | TrackingConfig = workspace.root
            if ray_address:
                pool = stack.enter_context(connect_ray_workers(ray_address))
                destination = _resolve_destination(pool, tracking)
            run = stack.enter_context(_open_parent_run(tracking, name))
            with run.write_artifact("study.yaml") as artifact_path:
                shutil.copyfile(path, artifact_path)
            return _run_cells(tracking, run, name, cells, pool, destination)

    return run_study


def _run_cells(
    tracking: TrackingClient,
    run: TrackedRun,
    name: str,
    cells: list[Cell],
    pool: WorkerPool,
    destination: Path | TrackingConfig,
) -> StudyResult:
    finished_keys = {key for key, record in _find_cell_runs(tracking, run).items() if record.info.status == "FINISHED"}
    pending = [cell for cell in cells if cell.key not in finished_keys]
    jobs = [CellJob(batch, name, run.id, destination) for batch in _batch_seeds(pending)]
    logger.info("Study %s: %d cells, %d of them already finished.", name, len(cells), len(cells) - len(pending))
    if outdated_keys := finished_keys - {cell.key for cell in cells}:
        logger.info(
            "Ignoring %d finished cells whose settings or code differ from the current study.", len(outdated_keys)
        )
    errors: dict[str, str | None] = {}
    with (
        hint_on_failure("Finished cells are kept. Repeat the command to run the remaining cells."),
        show_progress_bar("Cells", len(pending)) as advance,
        closing(pool.run(jobs)) as job_outcomes,
    ):
        for job, error in job_outcomes:
            errors |= {cell.key: error for cell in job.cells}
            logger.info("%s: %s", job.title, f"failed. {to_printable(error)}" if error else "finished")
            advance(len(errors), "")

    tracking = TrackingClient.wait_for_server(tracking.workspace)
    for attempt in find_attempts(tracking, run.id):
        if attempt.info.status == "RUNNING":  # Its worker died.
            tracking.lifecycle.mark_killed(attempt.info.run_id)
    records = _find_cell_runs(tracking, run)
    grid_keys = list(dict.fromkeys(key for cell in cells for key in cell.point))
    rows = [build_result_row(cell, grid_keys, records.get(cell.key), errors.get(cell.key)) for cell in cells]
    table_path = tracking.workspace.get_run_directory(run.id) / TABLE_FILE
    failed_count = sum(row["status"] == "failed" for row in rows)
    with write_atomically(table_path) as temporary_path, run.write_artifact(TABLE_FILE) as artifact_path:
        write_csv(temporary_path, rows, list(rows[0]))
        shutil.copyfile(temporary_path, artifact_path)
    run.set_tags({"cells": str(len(rows)), "cells_failed": str(failed_count)})
    page, rankings = publish_study_report(tracking, run, name, cells, rows, records)
    return StudyResult(
        **get_result_fields(tracking, run),
        study=name,
        cells=rows,
        skipped=len(cells) - len(pending),
        failed=failed_count,
        table=str(table_path),
        report=str(page),
        verdicts=rankings,
    )


@as_task
def publish_study_report(
    tracking: TrackingClient,
    run: TrackedRun,
    name: str,
    cells: list[Cell],
    rows: list[Row],
    records: Mapping[str, RunRecord],
) -> tuple[Path, list[TaskRanking]]:
    """Log the report on `cells` to the study's `run`, and return the page's path and the rankings."""
    budgets = defaultdict(set)
    for cell in cells:
        budgets[cell.task, cell.learner].add(cell.budget_label)
    results, excluded_runs = [], []
    for cell, row in zip(cells, rows, strict=True):
        label = cell.learner if len(budgets[cell.task, cell.learner]) == 1 else f"{cell.learner}, {cell.budget_label}"
        if reason := row["error"] or get_exclusion_reason(records[cell.key]):
            excluded_runs.append(ExcludedRun(cell.task, label, cell.seed, reason))
        else:
            results.append(read_run_result(tracking, records[cell.key], label + describe_fallback(records[cell.key])))
    return publish_report(tracking, run, f"Study {name}", results, excluded_runs)


def _batch_seeds(cells: list[Cell]) -> list[list[Cell]]:
    """Group cells of one combination into batches of at most `seeds_at_once`."""
    batches: list[list[Cell]] = []
    open_batches: dict[str, list[Cell]] = {}
    for cell in cells:
        if len(open_batches.get(cell.combination, [])) in (0, cell.seeds_at_once):
            open_batches[cell.combination] = []
            batches.append(open_batches[cell.combination])
        open_batches[cell.combination].append(cell)
    return batches


def _find_cell_runs(tracking: TrackingClient, parent: TrackedRun) -> dict[str, RunRecord]:
    """Return the finished run of each cell, or else its newest run, by cell key."""
    return {record.data.tags.get(CELL_TAG, ""): record for record in reversed(find_attempts(tracking, parent.id))}


def _open_parent_run(tracking: TrackingClient, name: str) -> AbstractContextManager[TrackedRun]:
    """Reopen the parent run of the study `name`, or start it. All invocations of a study share one parent run."""
    for record in tracking.repository.search_runs("tags.stage = 'study'", MAX_SEARCH_RESULTS):
        if record.data.tags.get("study") == name:
            return tracking.lifecycle.reopen_run(record)
    return tracking.lifecycle.start_run(f"study-{name}", {"stage": "study", "study": name}, {})


def _resolve_destination(pool: RayWorkerPool, tracking: TrackingClient) -> Path | TrackingConfig:
    """Return where Ray workers log. Raise `UserError` if a remote worker could not reach MLflow or Prefect."""
    config = tracking.config
    if not pool.is_local:
        artifact_uri = tracking.client.get_experiment(tracking.experiment_id).artifact_location
        if not config.is_server or urlsplit(config.get_uri(tracking.workspace)).hostname in LOOPBACK_NAMES:
            raise UserError(
                "Remote Ray workers need a tracking server that is not on loopback. Set tracking_uri in mlflow.yaml."
            )
        if urlsplit(artifact_uri).scheme in ("", "file"):
            raise UserError(
                f"The experiment {config.experiment!r} stores artifacts in the local directory {artifact_uri}, which "
                "remote workers cannot write to. Start the server with --artifacts-destination, and set a new "
                "experiment in mlflow.yaml."
            )
        if urlsplit(get_current_settings().api.url or "").hostname in LOOPBACK_NAMES:
            raise UserError(
                "Remote Ray workers cannot reach Prefect on loopback. Set PREFECT_API_URL to a reachable server."
            )
    return config if config.is_server else tracking.workspace.root
