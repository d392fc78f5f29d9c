"""Message delivery when MLflow rejects data, tracking configuration, and the wheel in a logged model."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlflow.exceptions import RestException
from support import wait_until
from support.processes import write_yaml

from griplab.components.errors import UserError
from griplab.flows.tracking import outbox
from griplab.flows.tracking.client import TrackingClient
from griplab.flows.tracking.config import TrackingConfig, read_tracking_config
from griplab.flows.tracking.database import check_run_exists, to_local_path
from griplab.flows.workspace import Workspace


@pytest.fixture
def tracker(lab):
    return TrackingClient(Workspace(lab))


@pytest.fixture
def warnings(monkeypatch):
    messages = []
    monkeypatch.setattr(outbox.logger, "warning", lambda text, *values: messages.append(text % values))
    return messages


def log_text(run, name, text):
    with run.write_artifact(name) as path:
        path.write_text(text)


def fetch_text(tracker, run, name):
    with tracker.repository.fetch_artifact(run.record, name, "file") as path:
        return path.read_text()


@pytest.mark.parametrize(
    "error",
    [
        RestException({"error_code": "PERMISSION_DENIED", "message": "no uploads here"}),
        RestException({"error_code": "ENDPOINT_NOT_FOUND", "message": "no uploads here"}),
        ModuleNotFoundError("no uploads here"),
    ],
    ids=["403", "404", "no client"],
)
def test_rejected_message_is_reported_and_does_not_block_later_messages(tracker, monkeypatch, warnings, error):
    def reject_upload(*_):
        raise error

    monkeypatch.setattr(tracker.client, "log_artifacts", reject_upload)
    with tracker.lifecycle.start_run("rejected", {}, {}) as run:
        log_text(run, "a.txt", "first")
        log_text(run, "b.txt", "second")
        run.log_metrics({"later": 2.5}, 7)
    record = tracker.client.get_run(run.id)
    assert (record.info.status, record.data.metrics) == ("FINISHED", {"later": 2.5})
    assert "no uploads here" in record.data.tags["not_logged"]
    assert len(warnings) == 1 and "a.txt" in warnings[0] and "no uploads here" in warnings[0]
    assert fetch_text(tracker, run, "a.txt") == "first" and not tracker.lifecycle.has_undelivered_messages

    next_tracker = TrackingClient(tracker.workspace)
    assert [entry.path for entry in next_tracker.client.list_artifacts(run.id)] == ["a.txt", "b.txt"]
    assert (
        "not_logged" not in next_tracker.client.get_run(run.id).data.tags
        and not next_tracker.get_outbox(run.id).directory.exists()
    )


def test_rejected_artifact_does_not_overwrite_newer_version(tracker, warnings):
    with tracker.lifecycle.start_run("replaced", {}, {}) as run:
        (blocking_file := to_local_path(run.record.info.artifact_uri)).parent.mkdir(parents=True)
        blocking_file.touch()
        log_text(run, "policy.txt", "old")
        wait_until(lambda: warnings)
        blocking_file.unlink()
        log_text(run, "policy.txt", "new")
        log_text(run, "report/stale.csv", "")
        run.remove_artifact("report")
        run.remove_artifact("never logged")
        log_text(run, "report/fresh.csv", "")
    assert fetch_text(TrackingClient(tracker.workspace), run, "policy.txt") == "new"
    assert [entry.path for entry in tracker.client.list_artifacts(run.id, "report")] == ["report/fresh.csv"]


def test_metrics_are_flushed_periodically_and_deduplicated_only_on_resume(tracker, monkeypatch):
    monkeypatch.setattr(outbox, "SEND_INTERVAL_S", 0.05)
    with tracker.lifecycle.start_run("quiet", {}, {}) as run:
        wait_until(lambda: not tracker.get_outbox(run.id).list_messages())
        run.log_metrics({"loss": 3.0}, 5)
        wait_until(lambda: tracker.client.get_run(run.id).data.metrics)
        run.log_metrics({"loss": 2.0}, 5)
    with tracker.lifecycle.reopen_run(tracker.repository.find_run(run.name)) as resumed:
        resumed.log_metrics({"loss": 9.0}, 5)
        resumed.log_metrics({"loss": 1.0}, 6)
    assert sorted(point.value for point in tracker.client.get_metric_history(run.id, "loss")) == [1, 2, 3]


def test_outbox_of_version_0_3_0_is_delivered(tracker):
    run_id = tracker.client.create_run(tracker.experiment_id).info.run_id
    tracker.workspace.make_state_directory("runs", run_id)
    messages = [
        {"kind": "metrics", "points": [["real_steps", 40.0, 1700000000000, 40]]},
        {"kind": "artifacts"},
        {"kind": "end", "status": "FINISHED", "time_ms": 1700000001000},
    ]
    for number, fields in enumerate(messages, 1):
        files_directory = tracker.workspace.make_state_directory("mlflow", "outbox", run_id, f"{number:09}", "files")
        files_directory.with_name("letter.json").write_text(json.dumps(fields))
        (files_directory / "rig.yaml").touch()
    record = TrackingClient(tracker.workspace).repository.find_run(run_id)
    assert (record.info.status, record.data.metrics) == ("FINISHED", {"real_steps": 40})
    assert [entry.path for entry in tracker.client.list_artifacts(run_id)] == ["rig.yaml"]


@pytest.mark.parametrize(
    "uri",
    [
        "postgres://lab:SECRET@127.0.0.1:1/db",
        "postgresql+pg8000://lab:SEC#R/ET@127.0.0.1:1/db",
        "postgresql://lab:SEC@RET@127.0.0.1:1/db",
        "mysql+pymysql://127.0.0.1:1/db?password=SEC@RET",
        "postgresql+pg8000://lab:SECRET@127.0.0.1:port/db",
        "http://lab:SEC#RET@127.0.0.1:1",
        "lab:SECRET@127.0.0.1:1",
    ],
)
def test_error_omits_tracking_uri_password(uri, tmp_path, cli):
    write_yaml(tmp_path / "mlflow.yaml", {"tracking_uri": uri})
    output = cli("runs", workspace=tmp_path)
    assert output.status == 2 and output.err.count("\n") == 1
    assert "SEC" not in output.err and "RET" not in output.err


@given(st.text("xyz #/?@:%&='\"", min_size=1, max_size=12))
def test_password_with_special_characters_is_redacted(password_part):
    config = TrackingConfig(tracking_uri=f"postgresql://lab:SEC{password_part}RET@host/db")
    for text in (
        config.public_uri,
        config.redact_error(OSError(f"cannot open {config.tracking_uri} today")),
        repr(config),
    ):
        assert "SEC" not in text and "RET" not in text


def test_environment_variables_apply_when_mlflow_yaml_omits_keys(tracker, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracker.uri)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "from the shell")
    with TrackingClient(Workspace(tmp_path)).lifecycle.start_run("elsewhere", {}, {}) as run:
        experiment_id = tracker.client.get_run(run.id).info.experiment_id
    assert tracker.client.get_experiment(experiment_id).name == "from the shell"

    write_yaml(tmp_path / "mlflow.yaml", {"tracking_uri": None, "experiment": "griplab"})
    assert read_tracking_config(Workspace(tmp_path)).model_dump() == TrackingConfig().model_dump()
    (tmp_path / "mlflow.yaml").unlink()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "file:./mlruns")
    with pytest.raises(UserError, match="MLFLOW_TRACKING_URI: expected a server"):
        read_tracking_config(Workspace(tmp_path))


def test_unknown_run_is_rejected_before_heavy_imports(trained, lab):
    for reference in (trained.run, trained.run[:9], trained.run_id[:6]):
        check_run_exists(Workspace(lab), reference)
    script = (
        "import sys; from griplab.cli.main import run_command; status = run_command(sys.argv[1:]); "
        "print(status, {'mlflow', 'prefect', 'torch'} & sys.modules.keys())"
    )
    arguments = ["evaluate", f"x{trained.run}", "--workspace", lab]
    output = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert output.stdout == "2 set()\n" and f"Did you mean '{trained.run}'" in output.stderr


def test_logged_model_bundles_installable_wheel(trained, tracker, tmp_path):
    model_id = tracker.repository.find_run(trained.run).data.tags["model_uri"].removeprefix("models:/")
    model_directory = shutil.copytree(
        to_local_path(tracker.client.get_logged_model(model_id).artifact_location), tmp_path / "model"
    )
    (wheel,) = (line for line in (model_directory / "requirements.txt").read_text().splitlines() if "griplab" in line)
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-compile", "--target", "../site"]
    subprocess.run([*pip, wheel], cwd=model_directory, check=True, capture_output=True)
    script = (
        "from griplab.components.rig.spec import *; path = get_builtin_rig_path('valve'); load_rig(path); print(path)"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    process = subprocess.run(
        [sys.executable, "-c", script], env=environment, cwd=model_directory, capture_output=True, text=True
    )
    assert process.stdout.startswith(str(tmp_path / "site")), process.stderr
    assert "Requires-Dist: mujoco" in next(tmp_path.glob("site/griplab-*/METADATA")).read_text()
