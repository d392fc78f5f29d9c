"""A backup of MLflow's SQLite database, and its automatic restoration when the database is lost or corrupt."""

import logging
import sqlite3
import time
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from ...components.errors import UserError
from ...components.files import write_atomically
from ..workspace import Workspace
from .config import TrackingConfig
from .database import (
    copy_database,
    get_backup_path,
    get_location_file,
    has_runs,
    is_database_corrupt,
    read_run_ids,
    replace_path_prefix,
    to_local_path,
)

IMPORTED_TAG = "imported"

logger = logging.getLogger("griplab")


class DatabaseBackup:
    """The latest intact snapshot of the SQLite file `database`, stored at `path`."""

    def __init__(self, workspace: Workspace, database: Path) -> None:
        self.workspace = workspace
        self.database = database
        self.path = get_backup_path(database)

    @property
    def recovery_hint(self) -> str:
        """Instructions for the user when the database is corrupt."""
        return f"Replace {self.database} with a copy, or move it away: the next command then restores {self.path}."

    def save(self) -> None:
        """Replace the backup atomically, unless the database is empty or corrupt. A failure only logs a warning."""
        try:
            if not has_runs(self.database):
                return
            # The lock prevents an older snapshot from replacing one that another process took later.
            with self._create_lock():
                for abandoned_path in self.path.parent.glob(".*"):  # Temporary files of killed processes.
                    abandoned_path.unlink()
                with write_atomically(self.path) as temporary_path:
                    copy_database(self.database, temporary_path)
                    self._preserve_missing_runs(temporary_path)
        except (OSError, sqlite3.Error) as error:
            logger.warning("Cannot back up %s: %s. The previous backup is unchanged.", self.database, error)

    def save_if_missing(self) -> None:
        """Create the first backup, as for a workspace of version 0.4.0, or replace an unreadable one."""
        if not has_runs(self.path):
            self.save()

    def restore_if_lost(self) -> None:
        """Restore the backup if the database is missing, empty or corrupt. Call this before MLflow opens it.

        Raises:
            UserError: The database is corrupt and is not at the default path.
        """
        if is_database_corrupt(self.database):
            # `tracking_uri` may name an unrelated file by mistake.
            if self.database != TrackingConfig().get_database_path(self.workspace):
                raise UserError(f"{self.database} is corrupt or is not an SQLite database. {self.recovery_hint}")
            logger.warning("MLflow's database is corrupt. Moved it to %s.", _move_aside(self.database, "damaged"))
        # Any MLflow client replaces a missing database with an empty one, so the file's existence proves nothing.
        if has_runs(self.database):
            return
        if is_database_corrupt(self.path, full_check=True):
            logger.warning("The database backup is corrupt. Moved it to %s.", _move_aside(self.path, "damaged"))
        if has_runs(self.path):
            _move_aside(self.database, "empty")  # Also its journal, which SQLite would apply to the restored file.
            with write_atomically(self.database) as temporary_path:
                copy_database(self.path, temporary_path)
            logger.warning("Restored MLflow's database from %s. If `griplab up` is running, restart it.", self.path)
        elif not self.database.exists() and any(self.database.parent.glob(f"{self.database.stem}-records/*.json")):
            logger.warning(
                "%s is lost and has no backup, so a new database is created. To recover the runs of griplab 0.4.0, "
                "delete the new file and run `griplab runs` with that version.",
                self.database,
            )

    def relocate_paths(self) -> None:
        """Update the absolute paths in the database and its backup if the workspace was moved or copied."""
        location_file, current_uri = get_location_file(self.workspace), self.workspace.root.as_uri() + "/"
        previous_uri = location_file.read_text() if location_file.exists() else None
        if previous_uri == current_uri:
            return
        # A database outside the workspace was not copied with it, so it serves the original while that exists.
        is_inside_workspace = self.database.resolve().is_relative_to(self.workspace.root)
        if previous_uri and (is_inside_workspace or not to_local_path(previous_uri).exists()):
            with self._create_lock():
                replace_path_prefix(self.database, previous_uri, current_uri)
                if has_runs(self.path) and not is_database_corrupt(self.path, full_check=True):
                    replace_path_prefix(self.path, previous_uri, current_uri)
        with write_atomically(location_file) as temporary_path:
            temporary_path.write_text(current_uri)

    def _preserve_missing_runs(self, snapshot: Path) -> None:
        """Move the backup aside if it has runs that `snapshot` lacks, as when the user replaced the database."""
        with suppress(sqlite3.DatabaseError):  # The backup is missing or corrupt.
            if missing_ids := read_run_ids(self.path, active_only=True) - read_run_ids(snapshot):
                logger.warning(
                    "%s lacks %d runs of its previous backup. Moved that backup to %s.",
                    *(self.database, len(missing_ids), _move_aside(self.path, "superseded")),
                )

    def _create_lock(self) -> FileLock:
        return FileLock(self.path.with_name("backup.lock"))


def _move_aside(database: Path, prefix: str) -> Path:
    """Rename `database` and its journal files to a timestamped name that starts with `prefix`, and return it."""
    target = database.with_name(f"{prefix}-{time.strftime('%Y%m%d-%H%M%S')}-{database.name}")
    for suffix in ("-journal", "-wal", "-shm", ""):
        if (path := Path(f"{database}{suffix}")).exists():
            path.replace(f"{target}{suffix}")
    return target
