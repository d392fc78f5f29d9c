"""Direct access to MLflow's SQLite file, and the checks of a run reference that it allows.

This module must not import MLflow, which takes seconds. Review its SQL when MLflow's schema changes.
"""

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from difflib import get_close_matches
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from ...components.errors import UserError, suggest_choice
from ..workspace import Workspace
from .config import read_tracking_config

PATH_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "storage_location"),
    ("model_versions", "source"),
)
BUSY_TIMEOUT_S = 60
POLICY_SUFFIX = ".safetensors"
MAX_SUGGESTIONS = 5
FLOW_RUN_NAME_TAG = "flow_run_name"
"""The run name that the user entered in Prefect's form."""


def get_backup_path(database: Path) -> Path:
    """Return the path of the backup of `database`."""
    return database.with_name(f"{database.stem}-backup") / database.name


def get_location_file(workspace: Workspace) -> Path:
    """Return the file that records the URI at which `workspace` last opened a database."""
    return workspace.state_directory / "mlflow" / "location"


def to_local_path(file_uri: str) -> Path:
    """Convert a `file://` URI to a path."""
    return Path(url2pathname(urlsplit(file_uri).path))


def is_database_corrupt(database: Path, full_check: bool = False) -> bool:
    """Return whether `database` is truncated or overwritten or, with `full_check`, has any corrupt page."""
    try:
        with _connect(database) as connection:
            connection.execute("SELECT count(*) FROM sqlite_master")
            return full_check and connection.execute("PRAGMA quick_check(1)").fetchone() != ("ok",)
    except sqlite3.DatabaseError as error:
        return error.sqlite_errorname in ("SQLITE_CORRUPT", "SQLITE_NOTADB")


def has_runs(database: Path) -> bool:
    """Return whether `database` exists, is readable and has a run, even a deleted one."""
    if not database.exists() or is_database_corrupt(database):
        return False
    with _connect(database) as connection:
        has_table = connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'runs'").fetchall()
        return bool(has_table and connection.execute("SELECT 1 FROM runs LIMIT 1").fetchall())


def read_run_ids(database: Path, active_only: bool = False) -> set[str]:
    """Return the ids of all runs in `database`, without the deleted ones if `active_only`."""
    with _connect(database) as connection:
        rows = connection.execute("SELECT run_uuid, lifecycle_stage FROM runs")
        return {run_id for run_id, stage in rows if stage == "active" or not active_only}


def copy_database(source: Path, target: Path) -> None:
    """Write a consistent snapshot of `source` to the new file `target`, which the caller syncs to disk.

    Raises:
        sqlite3.Error: `source` is corrupt or stays locked for BUSY_TIMEOUT_S, or `target` cannot be written.
    """
    with _connect(source) as source_connection, closing(sqlite3.connect(target)) as target_connection:
        target_connection.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
        # Take the read lock first, because `backup` retries a locked database without a timeout.
        source_connection.executescript("BEGIN; SELECT count(*) FROM sqlite_master")
        source_connection.backup(target_connection)
    # `backup` copies pages without parsing them. Checking the copy does not block writers of the source.
    if is_database_corrupt(target, full_check=True):
        raise sqlite3.DatabaseError("database disk image is malformed")


def replace_path_prefix(database: Path, old_prefix: str, new_prefix: str) -> None:
    """Replace `old_prefix` with `new_prefix` in every artifact URI, which MLflow's client cannot change."""
    with _connect(database) as connection:
        for table, column in PATH_COLUMNS:
            connection.execute(
                f"UPDATE {table} SET {column} = :new || substr({column}, :length + 1) "
                f"WHERE substr({column}, 1, :length) = :old",
                {"new": new_prefix, "old": old_prefix, "length": len(old_prefix)},
            )


def resolve_policy_path(workspace: Workspace, reference: str) -> Path | None:
    """Return the file that `reference` names, relative to the working directory or else `workspace`, or None.

    Raises:
        UserError: `reference` ends in POLICY_SUFFIX and no such file exists.
    """
    if not _is_path_like(reference):
        return None
    expanded_path = Path(os.path.expanduser(reference))  # noqa: PTH111 - Path.expanduser raises for an unknown user
    for path in (expanded_path, workspace.root / expanded_path):
        if os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises for a name that is too long
            return path.absolute()
    if expanded_path.suffix == POLICY_SUFFIX:
        raise make_unknown_run_error(reference, [])
    return None  # A run that was renamed in MLflow can have a slash in its name.


def check_run_exists(workspace: Workspace, reference: str) -> None:
    """Raise UserError if `RunRepository.find_run` is certain not to find `reference`, without importing MLflow."""
    config = read_tracking_config(workspace)
    if resolve_policy_path(workspace, reference) or not (database := config.get_database_path(workspace)):
        return
    try:
        if not has_runs(database) and get_backup_path(database).exists():
            return  # TrackingClient restores the backup.
        names_by_id, flow_run_names, aliases = _read_run_references(database, config.experiment)
    except sqlite3.Error:  # TrackingClient creates or restores the database, or reports the error.
        return
    has_prefix_match = any(
        name.startswith(reference) for name in (*names_by_id, *names_by_id.values(), *flow_run_names)
    )
    if not has_prefix_match and reference.removeprefix("models:/").rpartition("@")[2] not in aliases:
        raise make_unknown_run_error(reference, list(names_by_id.values()))


def make_unknown_run_error(reference: str, run_names: Sequence[str]) -> UserError:
    """Return the error for an unknown `reference`, with suggestions from `run_names`, which are newest first."""
    if _is_path_like(reference):
        return UserError(f"There is no file {reference!r}. Pass a run name or the path of a {POLICY_SUFFIX} policy.")
    if not run_names:
        return UserError(f"There is no run {reference!r}. This workspace has no runs.")
    suggestions = get_close_matches(reference, run_names, n=1) or run_names[:MAX_SUGGESTIONS]
    return UserError(
        f"There is no run {reference!r}. {suggest_choice(reference, suggestions)} `griplab runs` lists the runs."
    )


def _is_path_like(reference: str) -> bool:
    path = Path(reference)
    return not reference.startswith("models:/") and (len(path.parts) > 1 or path.suffix == POLICY_SUFFIX)


def _read_run_references(database: Path, experiment: str) -> tuple[dict[str, str], list[str], list[str]]:
    """Return the run names of `experiment` by id, newest first; all flow run names; and all registry aliases."""
    with _connect(database) as connection:
        runs = connection.execute(
            "SELECT run_uuid, runs.name FROM runs JOIN experiments USING (experiment_id) "
            "WHERE experiments.name = ? AND runs.lifecycle_stage = 'active' ORDER BY start_time DESC",
            [experiment],
        )
        flow_run_names = connection.execute("SELECT DISTINCT value FROM tags WHERE key = ?", [FLOW_RUN_NAME_TAG])
        aliases = connection.execute("SELECT alias FROM registered_model_aliases")
        return dict(runs), [name for (name,) in flow_run_names], [alias for (alias,) in aliases]


@contextmanager
def _connect(database: Path) -> Iterator[sqlite3.Connection]:
    """Yield a connection that commits on exit. A missing file raises an error and is not created."""
    uri = f"{database.as_uri()}?mode=rw"
    with closing(sqlite3.connect(uri, timeout=BUSY_TIMEOUT_S, uri=True)) as connection, connection:
        yield connection
