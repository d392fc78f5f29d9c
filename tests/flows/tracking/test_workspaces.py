"""Workspaces that are new, moved or copied, have a corrupt database, or are on a full disk."""

import re
import resource
import shutil
import subprocess
from dataclasses import dataclass

import mlflow
import numpy as np
import pytest
from prefect.settings import temporary_settings
from support import GRIPLAB_COMMAND, to_set_options, wait_until
from support.processes import SHORT_RUN_SETTINGS, BackgroundCommand, has_exited, write_yaml

from griplab.components.errors import RunStopped
from griplab.components.store.dataset import Dataset
from griplab.flows.engine.flow import flow
from griplab.flows.evaluate import evaluate
from griplab.flows.parameters import FlowParameters, WorkspaceDirectory
from griplab.flows.promote import promote
from griplab.flows.tracking.archive import describe_run
from griplab.flows.tracking.client import TrackingClient
from griplab.flows.train import resume, train
from griplab.flows.workspace import Workspace

SHORT_EPISODES = {"task.steps_per_episode": 2}


def read_files(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.fixture(scope="module")
def concurrent_runs(tmp_path_factory):
    """A new workspace after two concurrent commands, and their results."""
    workspace = tmp_path_factory.mktemp("first") / "50% done? é #1"
    workspace.mkdir()
    with (
        BackgroundCommand(
            workspace, "train", "valve", "--steps", 12, *to_set_options(SHORT_RUN_SETTINGS), "--json"
        ) as training,
        BackgroundCommand(workspace, "collect", "cube", "--episodes", 2, "--into", "cubes", "--json") as collecting,
    ):
        return workspace, training.result(), collecting.result()


def test_concurrent_commands_initialize_empty_workspace(concurrent_runs, cli):
    workspace, *results = concurrent_runs
    runs = cli("runs", "--json", workspace=workspace).json["runs"]
    assert {(run["run"], run["status"]) for run in runs} == {(result["run"], "FINISHED") for result in results}
    assert list(workspace.parent.iterdir()) == [workspace]


def test_prestarted_server_serves_command_and_exits_on_invalid_arguments(concurrent_runs):
    workspace = concurrent_runs[0]
    with BackgroundCommand(workspace, "collect", "cube", "--episodes", 0, "--into", "cubes") as invalid_command:
        (server,) = wait_until(invalid_command.process.children)
        assert invalid_command.wait() == 2 and has_exited(server)
    with BackgroundCommand(workspace, "collect", "cube", "--episodes", 1, "--into", "more", "--json") as collecting:
        assert collecting.result()["episodes"] == 1


def test_copied_or_moved_workspace_is_independent_of_original(concurrent_runs, prefect_server, tmp_path):
    original, trained, _ = concurrent_runs
    promote(trained["run"], episodes=1, settings=SHORT_EPISODES, workspace=original)
    original_files, copy, moved = read_files(original), tmp_path / "copy", tmp_path / "moved ü"

    def evaluate_champion(workspace):
        result = evaluate("champion", episodes=1, settings=SHORT_EPISODES, workspace=workspace)
        tracker = TrackingClient(Workspace(workspace))
        assert result.artifacts.startswith(workspace.as_uri())
        assert "learning_curve.png" in [entry.path for entry in tracker.client.list_artifacts(trained["run_id"])]
        version = tracker.client.get_model_version_by_alias("griplab-valve-paper-valve-twin", "champion")
        assert tracker.client.get_model_version_download_uri(version.name, version.version).startswith(
            workspace.as_uri()
        )
        mlflow.set_tracking_uri(tracker.uri)
        try:
            models = [
                mlflow.pyfunc.load_model(uri) for uri in (trained["model_uri"], f"models:/{version.name}@champion")
            ]
        finally:
            mlflow.set_tracking_uri(None)
        first, second = (model.predict(np.ones((1, 22), np.float32)) for model in models)
        np.testing.assert_array_equal(first, second)
        return result.mean_return

    shutil.copytree(original, copy)
    return_in_copy = evaluate_champion(copy)
    assert read_files(original) == original_files
    copy.rename(moved)
    assert evaluate_champion(moved) == return_in_copy
    assert not copy.exists()


def test_copy_does_not_mark_active_run_of_original_as_killed(concurrent_runs, prefect_server, tmp_path):
    database = shutil.copy(concurrent_runs[0] / ".griplab" / "mlflow" / "mlflow.db", tmp_path / "shared.db")
    (original := tmp_path / "original").mkdir()
    write_yaml(original / "mlflow.yaml", {"tracking_uri": f"sqlite:///{database}", "experiment": "shared"})
    with TrackingClient(Workspace(original)).lifecycle.start_run("alive", {}, {}) as run:
        copy = shutil.copytree(original, tmp_path / "copy", ignore=shutil.ignore_patterns("outbox"))
        assert TrackingClient(Workspace(copy)).repository.find_run(run.name).info.status == "RUNNING"


@pytest.fixture(scope="module")
def populated_workspace(concurrent_runs, prefect_server, tmp_path_factory):
    """A workspace with a finished run, a champion, and a run that was interrupted after two episodes."""
    workspace = shutil.copytree(concurrent_runs[0], tmp_path_factory.mktemp("used") / "lab")
    if not TrackingClient(Workspace(workspace)).repository.search_runs("tags.stage = 'promote'"):
        promote(concurrent_runs[1]["run"], episodes=1, settings=SHORT_EPISODES, workspace=workspace)
    append = Dataset.append

    def append_at_most_two(dataset, *args):
        if len(dataset) == 2:
            raise RunStopped("on purpose")
        append(dataset, *args)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(RunStopped):
        patch.setattr(Dataset, "append", append_at_most_two)
        train("valve", steps=12, settings=SHORT_RUN_SETTINGS, workspace=workspace)
    return (
        workspace,
        concurrent_runs[1],
        TrackingClient(Workspace(workspace)).repository.search_runs(limit=1)[0].info.run_name,
    )


def describe_store(tracker):
    runs = {run.info.run_id: describe_run(tracker.client, run).model_dump() for run in tracker.repository.search_runs()}
    for run in runs.values():
        run["inputs"].sort(key=str)
        run["metrics"] = {key: sorted(points) for key, points in run["metrics"].items()}
    versions = tracker.client.search_model_versions()
    return runs, [
        (version.name, version.version, version.run_id, version.tags, version.description) for version in versions
    ]


def test_truncated_database_is_restored_with_runs_models_and_champion(populated_workspace, tmp_path):
    original, trained, _ = populated_workspace
    workspace = shutil.copytree(original, tmp_path / "lab")
    database = workspace / ".griplab" / "mlflow" / "mlflow.db"
    database.write_bytes(truncated := database.read_bytes()[:50_000])
    tracker = TrackingClient(Workspace(workspace))
    assert describe_store(tracker) == describe_store(TrackingClient(Workspace(original)))
    assert [path.read_bytes() for path in database.parent.glob("damaged-*")] == [truncated]
    result = evaluate("champion", episodes=1, settings=SHORT_EPISODES, workspace=workspace)
    assert result.real_steps == trained["real_steps"]
    model = tracker.client.get_logged_model(result.model_uri.removeprefix("models:/"))
    assert model.artifact_location.startswith(workspace.as_uri())
    assert mlflow.pyfunc.load_model(model.artifact_location).predict(np.ones((1, 22), np.float32)).shape == (1, 4)


def test_workspace_without_backup_gets_one_when_opened(populated_workspace, tmp_path):
    original, trained, stopped_run = populated_workspace
    workspace = shutil.copytree(original, tmp_path / "lab", ignore=shutil.ignore_patterns("mlflow-backup"))
    # In a subprocess, because MLflow would keep the deleted file open in this version.
    subprocess.run([*GRIPLAB_COMMAND, "runs", "--workspace", workspace], check=True, capture_output=True)
    (workspace / ".griplab" / "mlflow" / "mlflow.db").unlink()
    assert resume(stopped_run, workspace=workspace).real_steps == 12
    assert TrackingClient(Workspace(workspace)).repository.find_run(trained["run"]).info.status == "FINISHED"
    (policy,) = workspace.glob(f".griplab/mlflow/artifacts/{trained['run_id']}/artifacts/policy.safetensors")
    by_path, by_name = (
        evaluate(run, 2, settings=SHORT_EPISODES, workspace=workspace) for run in (str(policy), trained["run"])
    )
    assert by_path.mean_return == by_name.mean_return


def test_full_disk_allows_listing_and_resume_reports_cause(populated_workspace, tmp_path):
    original, _, stopped_run = populated_workspace
    tracker = TrackingClient(Workspace(shutil.copytree(original, tmp_path / "lab")))
    tracker.client.update_run(tracker.repository.find_run(stopped_run).info.run_id, "RUNNING")  # As after a full disk.

    def run_on_full_disk(*arguments):
        return subprocess.run(
            [*GRIPLAB_COMMAND, *arguments, "--workspace", tracker.workspace.root],
            capture_output=True,
            text=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
        )

    list_output, resume_output = run_on_full_disk("runs", "--json"), run_on_full_disk("resume", stopped_run)
    assert (list_output.returncode, list_output.stderr) == (0, "") and stopped_run in list_output.stdout
    assert resume_output.returncode == 1 and "Traceback" not in resume_output.stderr, resume_output.stderr
    assert "File too large" in resume_output.stderr


def test_no_pickle_is_written_even_after_failure(concurrent_runs, prefect_server, tmp_path):
    @dataclass(frozen=True)
    class FailingParameters(FlowParameters):
        workspace: WorkspaceDirectory = None

    @flow(FailingParameters)
    def failing(parameters):
        def raise_error():
            raise RunStopped("on purpose")

        return raise_error

    with temporary_settings({"results.local_storage_path": tmp_path / "results"}), pytest.raises(RunStopped):
        failing(workspace=tmp_path)
    assert not list(tmp_path.glob("results/*"))
    files = {path: data for path, data in read_files(concurrent_runs[0]).items() if data}
    assert len(files) > 20
    pickles_and_zips = [path for path, data in files.items() if re.match(rb"\x80[\x02-\x05].*\.\Z|PK", data, re.DOTALL)]
    assert {path.suffix for path in pickles_and_zips} == {".whl"}  # The bundled wheel holds only griplab's source.
