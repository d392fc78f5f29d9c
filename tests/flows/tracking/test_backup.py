"""Backup and restoration of MLflow's SQLite database.

MLflow keeps a database open for the life of the process, so these tests corrupt or delete a copy of the workspace.
"""

import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from griplab.components.errors import UserError
from griplab.flows.remove import remove_runs_and_datasets
from griplab.flows.tracking import backup as backup_module
from griplab.flows.tracking.backup import DatabaseBackup
from griplab.flows.tracking.client import TrackingClient
from griplab.flows.tracking.config import TrackingConfig
from griplab.flows.tracking.database import check_run_exists, is_database_corrupt, read_run_ids
from griplab.flows.workspace import Workspace


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """A workspace with one finished run, and that run."""
    tracker = TrackingClient(Workspace(tmp_path_factory.mktemp("template")))
    with tracker.lifecycle.start_run("first", {}, {}) as run:
        run.log_metrics({"loss": 2.5}, 1)
    return tracker.workspace, run


@pytest.fixture
def backup(template, tmp_path):
    return copy_workspace(template[0], tmp_path / "lab")


@pytest.fixture
def warnings(monkeypatch):
    messages = []
    monkeypatch.setattr(backup_module.logger, "warning", lambda text, *values: messages.append(text % values))
    return messages


def copy_workspace(source, directory):
    workspace = Workspace(shutil.copytree(source.root, directory, ignore=shutil.ignore_patterns("outbox", "*-journal")))
    return DatabaseBackup(workspace, TrackingConfig().get_database_path(workspace))


def restore_in_copy(source, directory):
    backup = copy_workspace(source, directory)
    backup.database.unlink()
    return TrackingClient(backup.workspace)


def execute_sql(database, statement):
    with closing(sqlite3.connect(database)) as connection, connection:
        return connection.execute(statement).fetchall()


def corrupt_metrics_page(database):
    ((page_number, page_size),) = execute_sql(
        database, "SELECT rootpage, page_size FROM sqlite_master, pragma_page_size WHERE name = 'metrics'"
    )
    with database.open("r+b") as file:
        file.seek((page_number - 1) * page_size)
        file.write(b"\xff" * page_size)


DATA_LOSSES = {
    "deleted": lambda database: database.unlink(),
    "zero bytes": lambda database: database.write_bytes(b""),
    "overwritten": lambda database: database.write_bytes(b"not a database" * 100),
    "no runs": lambda database: execute_sql(database, "DELETE FROM runs"),
}


@pytest.mark.parametrize("loss", DATA_LOSSES)
def test_lost_database_is_restored_and_never_backed_up(template, backup, loss):
    run, backup_bytes = template[1], backup.path.read_bytes()
    DATA_LOSSES[loss](backup.database)
    backup.save()
    assert backup.path.read_bytes() == backup_bytes
    check_run_exists(backup.workspace, run.name)
    record = TrackingClient(backup.workspace).repository.find_run(run.name)
    assert (record.info.run_id, record.info.status, record.data.metrics) == (run.id, "FINISHED", {"loss": 2.5})
    assert record.info.artifact_uri.startswith(backup.workspace.root.as_uri())


def test_corrupt_page_is_not_backed_up(backup, warnings):
    backup_bytes = backup.path.read_bytes()
    corrupt_metrics_page(backup.database)
    backup.save()
    assert backup.path.read_bytes() == backup_bytes and "malformed" in warnings[0]
    assert not list(backup.path.parent.glob(".*"))


def test_corrupt_backup_is_replaced(template, backup):
    backup.path.write_bytes(backup.path.read_bytes()[:50_000])
    TrackingClient(backup.workspace)
    assert read_run_ids(backup.path) == {template[1].id}


def test_corrupt_backup_is_not_restored(backup, warnings):
    corrupt_metrics_page(backup.path)
    backup.database.unlink()
    backup.restore_if_lost()
    assert not backup.database.exists() and "backup is corrupt" in warnings[0]


def test_backup_with_runs_that_database_lacks_is_preserved(template, backup):
    execute_sql(backup.database, "UPDATE runs SET run_uuid = 'other'")
    backup.save()
    (superseded_path,) = backup.path.parent.glob("superseded-*")
    assert (read_run_ids(superseded_path), read_run_ids(backup.path)) == ({template[1].id}, {"other"})


def test_corrupt_file_at_custom_path_is_not_moved(tmp_path):
    (tmp_path / "mlflow.yaml").write_text("tracking_uri: sqlite:///notes.txt")
    (tmp_path / "notes.txt").write_text("not a database" * 100)
    with pytest.raises(UserError, match=r"notes\.txt is corrupt or is not an SQLite database"):
        TrackingClient(Workspace(tmp_path))
    assert (tmp_path / "notes.txt").read_text() == "not a database" * 100


def test_active_run_is_restored_with_params(backup, tmp_path):
    with TrackingClient(backup.workspace).lifecycle.start_run("active", {}, {"seed": 3}) as run:
        record = restore_in_copy(backup.workspace, tmp_path / "copy").repository.find_run(run.name)
    assert (record.info.run_id, record.info.status, record.data.params) == (run.id, "KILLED", {"seed": "3"})


def test_removed_run_is_not_restored(template, backup, tmp_path):
    remove_runs_and_datasets(backup.workspace, [template[1].name], [], False, lambda plan: None)
    tracker = restore_in_copy(backup.workspace, tmp_path / "copy")
    assert tracker.repository.search_runs() == []
    assert tracker.client.get_run(template[1].id).info.lifecycle_stage == "deleted"


def test_backup_is_relocated_on_every_move(template, backup, tmp_path):
    TrackingClient(backup.workspace)
    record = restore_in_copy(backup.workspace, tmp_path / "copy").repository.find_run(template[1].name)
    assert record.info.artifact_uri.startswith((tmp_path / "copy").as_uri())


def test_concurrent_runs_are_all_backed_up(template, backup, warnings):
    tracker = TrackingClient(backup.workspace)

    def execute_run(index):
        with tracker.lifecycle.start_run("concurrent", {}, {"index": index}) as run:
            return run.id

    with ThreadPoolExecutor(4) as pool:
        run_ids = set(pool.map(execute_run, range(8)))
    assert read_run_ids(backup.path) == run_ids | {template[1].id} and warnings == []
    assert execute_sql(backup.path, "SELECT DISTINCT status FROM runs") == [("FINISHED",)]
    assert not is_database_corrupt(backup.path, full_check=True)
