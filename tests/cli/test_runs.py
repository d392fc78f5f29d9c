"""Listing, exporting, importing and removing runs."""

import csv
import io
import json
import shutil
import sys
import zipfile

import mlflow
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save
from support import EXAMPLES_DIRECTORY, TINY_SETTINGS, build_learner, get_artifact_directory
from support.processes import write_yaml

from griplab.components import trust
from griplab.components.learning.saving import load_policy
from griplab.flows.evaluate import evaluate
from griplab.flows.exchange import export_run, import_run
from griplab.flows.promote import promote
from griplab.flows.tracking.archive import describe_run
from griplab.flows.tracking.artifacts import log_policy
from griplab.flows.tracking.client import TrackingClient
from griplab.flows.tracking.database import to_local_path
from griplab.flows.tracking.references import find_policy
from griplab.flows.train import resume
from griplab.flows.workspace import Workspace

SHORT_EPISODES = {"task.steps_per_episode": 2}
POLICY_MEMBER = "artifacts/policy.safetensors"


@pytest.fixture(scope="module")
def archive(trained, lab, tmp_path_factory):
    result = export_run(Workspace(lab), trained.run, tmp_path_factory.mktemp("exported") / "run é.zip")
    assert (result["datasets"], result["left_out"]) == ([trained.dataset], [])
    return result["path"]


@pytest.fixture(scope="module")
def imported_workspace(archive, tmp_path_factory):
    import_run(workspace := Workspace(tmp_path_factory.mktemp("imported")), archive)
    return workspace.root


@pytest.fixture
def workspace(imported_workspace, tmp_path):
    return shutil.copytree(imported_workspace, tmp_path / "lab")


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("[!.]*") if path.is_file()}


def modify_archive(archive, directory, changes):
    with (
        zipfile.ZipFile(archive) as original,
        zipfile.ZipFile(directory / "modified.zip", "w", zipfile.ZIP_DEFLATED) as modified,
    ):
        for name, content in ({name: original.read(name) for name in original.namelist()} | changes).items():
            modified.writestr(name, content)
    return directory / "modified.zip"


def test_import_preserves_metrics_artifacts_dataset_and_model(trained, lab, imported_workspace):
    sender, receiver = (TrackingClient(Workspace(root)) for root in (lab, imported_workspace))
    exported, imported = (
        describe_run(tracker.client, tracker.repository.find_run(trained.run)) for tracker in (sender, receiver)
    )
    assert {key: sorted(points) for key, points in imported.metrics.items()} == {
        key: sorted(points) for key, points in exported.metrics.items()
    }
    assert (imported.params, imported.status, imported.start_ms, imported.inputs) == (
        exported.params,
        "FINISHED",
        exported.start_ms,
        exported.inputs,
    )
    record = receiver.repository.find_run(trained.run)
    assert read_files(to_local_path(record.info.artifact_uri)) == read_files(get_artifact_directory(trained))
    assert len({tracker.workspace.store.open(trained.dataset).read().digest for tracker in (sender, receiver)}) == 1
    assert (receiver.workspace.get_run_directory(record.info.run_id) / "checkpoint.safetensors").exists()

    model = receiver.client.get_logged_model(imported.tags["model_uri"].removeprefix("models:/"))
    row, policy = np.ones(22, np.float32), load_policy(get_artifact_directory(trained) / "policy.safetensors")
    action = mlflow.pyfunc.load_model(model.artifact_location).predict(row[None])[0]
    np.testing.assert_array_equal(action, policy.act(row[:21], row[21:]))


def test_imported_run_can_be_resumed(trained, workspace, prefect_server):
    result = resume(trained.run, steps=3, workspace=workspace)
    assert (result.run, result.real_steps) == (trained.run, trained.real_steps + 3)


def test_policy_file_stores_run_metadata(trained, lab):
    policy = find_policy(TrackingClient(Workspace(lab)), str(get_artifact_directory(trained) / "policy.safetensors"))
    assert (policy.name, policy.preset, policy.real_steps) == (trained.run, "dyna", trained.real_steps)
    assert policy.robot_time_s == pytest.approx(trained.robot_time_s)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"../outside.txt": ""}, "not an allowed data file path"),
        ({"artifacts/../../../../outside.txt": ""}, "not an allowed data file path"),
        ({"artifacts/..\\outside.txt": ""}, "not an allowed data file path"),
        ({"/outside.txt": ""}, "not an allowed data file path"),
        ({"datasets/x/task.py": ""}, "not an allowed data file path"),
        ({"artifacts/policy/MLmodel": ""}, "not an allowed data file path"),
        ({"artifacts/rig.yaml/a.txt": ""}, "members have conflicting paths"),
        ({"run.json": "[]"}, "not written by `griplab export`"),
        ({"run.json": '{"format": "griplab-run", "format_version": 2}'}, "newer griplab"),
        ({POLICY_MEMBER: "truncated"}, "policy.safetensors is corrupt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_archive_is_rejected_without_leaving_files(archive, changes, message, tmp_path, cli):
    output = cli("import", modify_archive(archive, tmp_path, changes), workspace=tmp_path / "lab")
    assert output.status == 2 and message in output.err
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["modified.zip"]


def test_zip_bomb_and_truncated_archive_are_rejected(archive, tmp_path, cli):
    with zipfile.ZipFile(tmp_path / "zeros.zip", "w", zipfile.ZIP_DEFLATED) as zeros:
        zeros.writestr("artifacts/zeros.txt", bytes(10**7))
    assert "100 times its size" in cli("import", tmp_path / "zeros.zip", workspace=tmp_path).err
    (tmp_path / "truncated.zip").write_bytes(archive.read_bytes()[:-100])
    assert "is corrupt or is not a zip file" in cli("import", tmp_path / "truncated.zip").err


@pytest.mark.parametrize("task", ["sweep_rig:Task", "gym:sweep_rig:Env-v0"])
def test_archive_with_untrusted_module_requires_allow(archive, trained, task, workspace, tmp_path, cli):
    (workspace / "sweep_rig.py").write_text("raise SystemExit('imported')")
    with safe_open(get_artifact_directory(trained) / "policy.safetensors", "numpy") as file:
        description, tensors = json.loads(file.metadata()["griplab"]), file.get_tensors()
    description["problem"]["layout"]["task"] = task
    run = json.loads(zipfile.ZipFile(archive).read("run.json")) | {"name": "other"}
    changes = {POLICY_MEMBER: save(tensors, {"griplab": json.dumps(description)}), "run.json": json.dumps(run)}
    output = cli("import", modify_archive(archive, tmp_path, changes), workspace=workspace)
    assert output.status == 2 and "--allow sweep_rig" in output.err
    assert cli("import", tmp_path / "modified.zip", "--allow", "sweep_rig", "--json").json["run"] == "other"
    assert "sweep_rig" not in sys.modules


def test_custom_class_is_bundled_with_model_but_not_with_archive(lab, workspace, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(EXAMPLES_DIRECTORY)])
    monkeypatch.setattr(trust, "_trusted", {"small_model:Gaussian"})
    tracker, overrides = TrackingClient(Workspace(lab)), {"model.custom": "small_model:Gaussian", "model.members": 1}
    with tracker.lifecycle.start_run("custom model", {}, {}) as run:
        log_policy(run, build_learner("valve", TINY_SETTINGS, overrides).policy)
    assert cli("export", run.name, tmp_path / "custom.zip", workspace=lab).status == 0
    assert "--allow small_model" in cli("import", tmp_path / "custom.zip", workspace=workspace).err
    shutil.copy(EXAMPLES_DIRECTORY / "small_model.py", workspace)
    assert cli("import", tmp_path / "custom.zip").status == 0 and trust.read_trusted_names(workspace) == [
        "small_model:Gaussian"
    ]

    sys.path[:] = [directory for directory in sys.path if directory not in (str(EXAMPLES_DIRECTORY), str(workspace))]
    monkeypatch.delitem(sys.modules, "small_model")
    monkeypatch.setattr(trust, "_trusted", set())
    model = tracker.client.get_logged_model(
        tracker.repository.find_run(run.name).data.tags["model_uri"].removeprefix("models:/")
    )
    assert mlflow.pyfunc.load_model(model.artifact_location).predict(np.ones((1, 22), np.float32)).shape == (1, 4)


def test_import_does_not_overwrite_run_or_dataset(archive, trained, workspace, cli):
    assert "already exists" in cli("import", archive, workspace=workspace).err
    assert cli("remove", trained.run, "--yes").status == 0
    run = json.loads(zipfile.ZipFile(archive).read("run.json")) | {"metrics": {"../x": [[1, 0, 0]]}}
    output = cli("import", modify_archive(archive, workspace, {"run.json": json.dumps(run)}))
    assert output.status == 2 and "MLflow rejected" in output.err
    store = Workspace(workspace).store
    snapshot = store.open(trained.dataset).read()
    shutil.rmtree(store.get_directory(trained.dataset))
    store.create(trained.dataset, snapshot.layout).append(snapshot.episodes.get_episode(1), snapshot.origins[0])
    assert "differs from this workspace's dataset" in cli("import", archive).err
    assert len(store.open(trained.dataset)) == 1 and cli("runs", "--json").json == {"runs": []}


def test_remove_requires_confirmation_and_frees_reported_bytes(trained, workspace, cli, monkeypatch):
    def run_remove(stdin, *arguments):
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        return cli("remove", *arguments, "--json", workspace=workspace)

    def measure_used_bytes():
        directory_names = ("datasets", ".griplab/runs", ".griplab/mlflow/artifacts")
        return sum(
            path.stat().st_size for name in directory_names for path in (workspace / name).rglob("*") if path.is_file()
        )

    initial_bytes = measure_used_bytes()
    rejected = run_remove("y\n", "--dataset", trained.dataset)
    assert rejected.status == 2 and f"{trained.run} depends on the dataset" in rejected.err
    declined, unanswered = run_remove("\n", trained.run), run_remove("", trained.run)
    assert (declined.status, unanswered.status, measure_used_bytes()) == (1, 2, initial_bytes)
    assert f"run {trained.run} (" in declined.err and "--yes" in unanswered.err
    result = run_remove("y\n", trained.run).json
    assert (result["bytes"], result["kept_datasets"]) == (initial_bytes - measure_used_bytes(), [trained.dataset])
    assert run_remove("yes\n", "--dataset", trained.dataset).status == 0 and measure_used_bytes() == 0
    assert cli("runs", "--json").json == {"runs": []}


def test_remove_rejects_champion_and_dependencies(trained, workspace, cli, prefect_server):
    evaluation = evaluate(trained.run, episodes=1, settings=SHORT_EPISODES, workspace=workspace)
    assert (
        f"{evaluation.run} depends on the run {trained.run}"
        in cli("remove", trained.run, "--yes", workspace=workspace).err
    )
    promotion, tracker = (
        promote(trained.run, episodes=2, settings=SHORT_EPISODES, workspace=workspace),
        TrackingClient(Workspace(workspace)),
    )
    for arguments in ([trained.run], ["--dataset", trained.dataset], [promotion.run]):
        output = cli("remove", *arguments, "--with-dependants", "--yes")
        assert output.status == 2 and f"{promotion.model}@champion" in output.err
    version = tracker.client.get_model_version(promotion.model, "1")
    assert (
        float(version.tags["success_rate"]) == promotion.success_rate and "in 2 episodes (twin)" in version.description
    )

    tracker.client.delete_registered_model_alias(promotion.model, "champion")
    removed = cli("remove", trained.run, "--with-dependants", "--yes", "--json").json
    assert removed["runs"].keys() == {trained.run, evaluation.run, promotion.run}
    assert not tracker.client.search_model_versions()


def test_runs_are_sorted_filtered_and_exported_to_csv(workspace, cli, tmp_path):
    write_yaml(workspace / "mlflow.yaml", {"experiment": "synthetic"})
    tracker = TrackingClient(Workspace(workspace))
    run_specs = {
        "=cmd()": ("valve", 0.5, 900),
        "b": ("cube", 0.9, 300),
        "c\x1b[2J": ("valve", None, 1),
        "d": ("valve", 1, 2e3),
    }
    for index, (name, (task, success, steps)) in enumerate(run_specs.items()):
        tags = {"task": task, "rig": f"simulated-demo-{task}" if index % 2 else "demolisher"}
        run_id = tracker.client.create_run(tracker.experiment_id, 1000 * index + 1, tags, name).info.run_id
        tracker.client.log_metric(run_id, "real_steps", steps)
        tracker.client.log_metric(run_id, "test/success_rate", float("nan") if success is None else success)

    def list_initials(*arguments):
        return "".join(run["run"][0] for run in cli("runs", *arguments, "--json", workspace=workspace).json["runs"])

    assert (list_initials(), list_initials("--reverse", "--limit", 2)) == ("dcb=", "=b")
    assert (list_initials("--sort", "score"), list_initials("--sort", "score", "--reverse")) == ("db=c", "=bdc")
    assert list_initials("--task", "valve", "--sort", "steps", "--limit", 2) == "c="
    assert (list_initials("--rig", "demo"), list_initials("--rig", "Demolisher")) == ("db", "c=")
    assert (list_initials("--filter", "metrics.real_steps > 500"), list_initials("--status", "failed")) == ("d=", "")
    assert cli("runs", "--filter", "nonsense").status == 2 and "\x1b" not in cli("runs", "--disk").out
    assert cli("runs", "--sort", "name", "--csv", tmp_path / "runs.csv").status == 0
    with (tmp_path / "runs.csv").open(encoding="utf-8-sig") as file:
        rows = [(row["run"], row["real_steps"], row["success_rate"]) for row in csv.DictReader(file)]
    assert rows[:2] == [("'=cmd()", "900", "0.5"), ("b", "300", "0.9")]
