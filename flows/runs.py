"""Lists runs, without starting a server or creating a database."""

import math
from collections.abc import Mapping
from datetime import UTC, datetime
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Literal

from ..components.backends import DEMO_NAME_PREFIX, get_backend_label, is_simulated_run
from ..components.errors import RunStopped, UserError
from .tracking.config import read_tracking_config
from .tracking.database import get_backup_path, get_location_file
from .workspace import Workspace

if TYPE_CHECKING:
    from mlflow.entities import Run as RunRecord

MAX_RUNS = 50_000
TAG_COLUMNS = ("stage", "task", "preset", "seed", "rig", "venue")
METRIC_COLUMNS = {
    "real_steps": "real_steps",
    "simulated_steps": "simulated_steps",
    "robot_minutes": "robot_minutes",
    "success_rate": "test/success_rate",
    "mean_return": "test/mean_return",
}
COLUMNS = ("run", "run_id", "status", "started", *TAG_COLUMNS, *METRIC_COLUMNS, "backend", "simulated", "went_on_as")
SortOrder = Literal["started", "name", "score", "steps", "robot-time", "disk"]
SORT_KEYS: dict[SortOrder, tuple[tuple[str, ...], bool]] = {
    "started": (("started",), True),
    "name": (("run",), False),
    "score": (("success_rate", "mean_return"), True),
    "steps": (("real_steps",), False),
    "robot-time": (("robot_minutes",), False),
    "disk": (("bytes",), True),
}
"""The columns to sort by, and whether the order is descending."""


def list_runs(
    workspace: Workspace,
    limit: int,
    filters: Mapping[str, str] | None = None,
    query: str = "",
    order: SortOrder = "started",
    reverse: bool = False,
    include_size: bool = False,
) -> list[dict[str, Any]]:
    """Return one row per run, with the keys COLUMNS.

    Args:
        workspace: The workspace whose experiment is listed.
        limit: The maximum number of rows.
        filters: The required value of each column, compared case-insensitively.
        query: A filter in MLflow's syntax. An invalid one raises UserError.
        order: The sort key.
        reverse: Whether to reverse the order.
        include_size: Whether to add the column `bytes`, which sorting by "disk" also adds.
    """
    database = read_tracking_config(workspace).get_database_path(workspace)
    if database and not any(
        path.exists() for path in (database, get_backup_path(database), get_location_file(workspace))
    ):
        return []
    from .tracking.client import TrackingClient
    from .tracking.storage import measure_run_bytes  # These import MLflow, which takes seconds.

    tracker, filters = TrackingClient(workspace), filters or {}
    needs_only_newest = order == "started" and not (filters or reverse)
    try:
        records = tracker.repository.search_runs(query, limit if needs_only_newest else MAX_RUNS)
    except RunStopped as error:
        if not query:
            raise
        example = "metrics.real_steps < 1000 and params.seed = '3'"
        raise UserError(f"--filter {query!r} failed. Expected MLflow's syntax, such as: {example}. {error}") from None
    rows = []
    for record in records[::-1] if reverse else records:
        row = _build_row(record)
        if all(_is_match(key, str(row[key]).casefold(), value.casefold()) for key, value in filters.items()):
            if include_size or order == "disk":
                with tracker.translate_errors("Cannot list files in"):
                    row["bytes"] = measure_run_bytes(tracker, record)
            rows.append(row)
    columns, is_descending = SORT_KEYS[order]
    for column in reversed(columns):  # Runs that lack the value come last, in either direction.
        sortable_rows = [row for row in rows if row[column] is not None]
        sortable_rows.sort(key=itemgetter(column), reverse=is_descending != reverse)
        rows = sortable_rows + [row for row in rows if row[column] is None]
    return rows[:limit]


def _is_match(column: str, value: str, expected: str) -> bool:
    return value == expected or ((column, expected) == ("rig", "demo") and value.startswith(DEMO_NAME_PREFIX))


def _build_row(record: RunRecord) -> dict[str, Any]:
    info, data = record.info, record.data
    finite_metrics = {key: value for key, value in data.metrics.items() if math.isfinite(value)}
    metrics = {column: finite_metrics.get(key) for column, key in METRIC_COLUMNS.items()}
    backend, is_simulated = data.tags.get("venue"), is_simulated_run(data.tags)
    return {
        "run": info.run_name,
        "run_id": info.run_id,
        "status": info.status,
        "started": datetime.fromtimestamp(info.start_time / 1000, UTC).isoformat(timespec="seconds"),
        **{tag: data.tags.get(tag) for tag in TAG_COLUMNS},
        **metrics,
        **{
            column: int(finite_metrics[column])
            for column in ("real_steps", "simulated_steps")
            if column in finite_metrics
        },
        "backend": get_backend_label(backend, is_simulated) if backend else None,
        "simulated": is_simulated if backend else None,
        "went_on_as": data.tags.get("went_on_as"),
    }
