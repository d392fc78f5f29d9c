"""Renamed runs, invalid metric names, interrupted commands, and what a logged model contains."""

import json
import math
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import metadata
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlflow import MlflowClient
from mlflow.utils.validation import _validate_metric_name
from support import TINY_SETTINGS, build_learner, build_problem, collect_random_episodes

from griplab.components.errors import UserError
from griplab.components.learning.saving import save_policy
from griplab.components.store.disk import create_staging_directory
from griplab.components.store.manifest import Origin
from griplab.flows.exchange import export_run, import_run
from griplab.flows.remove import remove_runs_and_datasets
from griplab.flows.steps.recording import EpisodeRecorder
from griplab.flows.tracking.artifacts import POLICY_FILE, log_policy, write_mlflow_model
from griplab.flows.tracking.client import TrackingClient, apply_run_tags
from griplab.flows.tracking.database import FLOW_RUN_NAME_TAG, check_run_exists
from griplab.flows.tracking.dataset_names import DATASET_NAME_TAG, get_dataset_name
from griplab.flows.tracking.metrics import MAX_KEY_LENGTH, KeyMapper, read_metric_history
from griplab.flows.workspace import Workspace

WRITE_METHODS = (
    *("create_run", "log_batch", "log_inputs", "set_terminated", "log_artifacts", "create_logged_model"),
    *("finalize_logged_model", "delete_logged_model", "delete_run"),
)


class SimulatedKill(BaseException):
    pass


@pytest.fixture(scope="module")
def template_workspace(tmp_path_factory):
    """Copying a database is much faster than creating one."""
    return TrackingClient(Workspace(tmp_path_factory.mktemp("template"))).workspace.root


@pytest.fixture
def tracker(template_workspace, tmp_path):
    return TrackingClient(Workspace(shutil.copytree(template_workspace, tmp_path / "lab")))


@pytest.fixture
def receiver(template_workspace, tmp_path):
    return TrackingClient(Workspace(shutil.copytree(template_workspace, tmp_path / "receiver")))


@pytest.fixture(scope="module")
def problem():
    return build_problem("valve")


@pytest.fixture(scope="module")
def episode(problem):
    return collect_random_episodes(problem, 1)


@pytest.fixture
def recorded_run(tracker, problem, episode):
    with tracker.lifecycle.start_run("valve", {}, {}) as run:
        recorder = EpisodeRecorder(tracker.workspace, run.dataset_name, problem, run)
        recorder.add_episode(episode, run.dataset_name)
        recorder.log_dataset("training")
    return run


def remove_confirmed(tracker, runs=(), datasets=()):
    return remove_runs_and_datasets(tracker.workspace, runs, datasets, False, lambda removal: None)


def iterate_kill_points(operation):
    """Run `operation` and yield, with a kill after its first write to MLflow, then its second, until it completes."""

    def wrap_method(method):
        def call_method(*arguments, **keywords):
            nonlocal remaining_writes
            if remaining_writes:  # After the kill no write succeeds, as if no exception handler had run.
                result = method(*arguments, **keywords)
                if remaining_writes := remaining_writes - 1:
                    return result
            raise SimulatedKill

        return call_method

    for write_count in count(1):
        remaining_writes = write_count
        with pytest.MonkeyPatch.context() as patch:
            for name in WRITE_METHODS:
                patch.setattr(MlflowClient, name, wrap_method(getattr(MlflowClient, name)))
            try:
                operation()
                return
            except SimulatedKill:
                pass
        yield write_count


@pytest.mark.parametrize(
    ("name", "is_tagged"), [("Monday's best", True), ('lr 1/2 "it\'s" 100% @x\\y', False), ("champion", True)]
)
def test_renamed_run_retains_dataset_through_export_and_import(
    tracker, receiver, recorded_run, name, is_tagged, tmp_path
):
    tracker.client.update_run(recorded_run.id, name=name)
    if not is_tagged:
        tracker.client.delete_tag(recorded_run.id, DATASET_NAME_TAG)
    check_run_exists(tracker.workspace, name)
    assert get_dataset_name(tracker.workspace, tracker.repository.find_run(name)) == recorded_run.name
    assert export_run(tracker.workspace, name, tmp_path / "run.zip")["datasets"] == [recorded_run.name]

    run_id = import_run(receiver.workspace, tmp_path / "run.zip")["run_id"]
    with receiver.lifecycle.reopen_run(receiver.repository.find_run(name)) as run:
        assert (run.name, run.dataset_name) == (name, recorded_run.name)
    receiver.client.update_run(run_id, name="renamed again")
    import_run(receiver.workspace, tmp_path / "run.zip")
    copy_name = get_dataset_name(receiver.workspace, receiver.repository.find_run(name))
    assert receiver.workspace.store.list_names() == [recorded_run.name, copy_name]
    assert remove_confirmed(tracker, [name]).kept_datasets == [recorded_run.name]


def test_untagged_runs_are_matched_to_datasets_by_origin(tracker, problem, episode):
    parent, branch, play_run, collect_run = (
        tracker.client.create_run(tracker.experiment_id, run_name="renamed").info.run_id for _ in range(4)
    )
    tracker.client.log_param(collect_run, "into", "shared-000004")
    origins_by_dataset = {
        "a-branch-000001": [(parent, "parent-000002"), (branch, "a-branch-000001")],
        "parent-000002": [(parent, "parent-000002")],
        "play-000003-tests": [(play_run, "parent-000002")],
        "shared-000004": [(collect_run, "random")],
    }
    for name, origins in origins_by_dataset.items():
        dataset = tracker.workspace.store.create(name, problem.layout)
        for run_id, policy in origins:
            dataset.append(episode, Origin(run=run_id, policy=policy))
    records = map(tracker.client.get_run, (parent, branch, play_run, collect_run))
    expected_names = ["parent-000002", "a-branch-000001", "play-000003", "renamed"]
    assert [get_dataset_name(tracker.workspace, record) for record in records] == expected_names


def test_dependency_survives_renaming(tracker, recorded_run):
    tracker.client.update_run(recorded_run.id, name="second name")
    with tracker.lifecycle.start_run("child", {}, {"init": "second name"}) as child:
        pass
    tracker.client.update_run(recorded_run.id, name="third name")
    with pytest.raises(UserError, match=f"{child.name} depends on the run third name"):
        remove_confirmed(tracker, ["third name"])


def test_name_from_prefect_form_finds_the_run(tracker):
    with apply_run_tags({FLOW_RUN_NAME_TAG: "My try"}), tracker.lifecycle.start_run("valve", {}, {}) as run:
        assert run.name.startswith("my-try-")
    check_run_exists(tracker.workspace, "My try")
    assert tracker.repository.find_run("My try").info.run_id == run.id


@given(st.lists(st.text("a/._@( é\n", max_size=6) | st.text("a/.@", min_size=245, max_size=255), unique=True))
def test_keys_are_valid_distinct_and_stable(names):
    mapper = KeyMapper()
    keys = mapper.map_names(names)
    assert len(set(keys.values())) == len(names) and mapper.map_names(reversed(names)) == keys
    for key in keys.values():
        _validate_metric_name(key)
        assert len(key) <= MAX_KEY_LENGTH


def test_invalid_name_or_value_does_not_affect_other_entities(tracker, tmp_path):
    with tracker.lifecycle.start_run("names", {"tag?": "\udcff"}, {"lr (log)": 1, "long": "x" * 7000}) as run:
        run.log_metrics({"temperature (C)": 31, "loss@1": 2, "loss_1": 3, "state": "hot", "nan": math.nan}, 1, "rig/")
        run.log_metrics({"real_steps": 5}, 5)
    data = tracker.client.get_run(run.id).data
    assert math.isnan(data.metrics.pop("rig/nan")) and "not_logged" not in data.tags
    (renamed_key,) = (key for key in data.metrics if key.startswith("rig/loss_1-"))
    assert data.metrics == {"rig/temperature _C_": 31, renamed_key: 2, "rig/loss_1": 3, "real_steps": 5}
    assert (data.params, data.tags["tag_"]) == ({"lr _log_": "1", "long": "x" * 6000}, r"\udcff")
    assert export_run(tracker.workspace, run.name, tmp_path / "run.zip")["left_out"] == []

    with tracker.lifecycle.reopen_run(tracker.repository.find_run(run.name)) as resumed:
        resumed.log_params({"long": "MLflow does not change a param", "other": 1})
    assert tracker.client.get_run(run.id).data.params["other"] == "1"


def test_rejected_batch_of_version_0_4_0_is_delivered(tracker, recorded_run):
    directory = tracker.workspace.make_state_directory("mlflow", "outbox", recorded_run.id, "000000001")
    points = [["rig/temperature (C)", 31.0, 1700000000000, 40], ["real_steps", 40.0, 1700000000000, 40]]
    (directory / "message.json").write_text(json.dumps({"kind": "metrics", "points": points}))
    (directory / "refusal.txt").write_text("Invalid value")
    tracker.client.set_tag(recorded_run.id, "not_logged", "Invalid value")
    data = TrackingClient(tracker.workspace).repository.find_run(recorded_run.name).data
    assert data.metrics == {"rig/temperature _C_": 31, "real_steps": 40} and "not_logged" not in data.tags


def test_final_metrics_are_those_of_the_last_attempt(tracker):
    with tracker.lifecycle.start_run("repaired", {}, {}) as run:
        for step in (25, 50):
            run.log_metrics({"real_steps": step, "test/mean_return": -step}, step)
    with (
        pytest.raises(KeyboardInterrupt),
        tracker.lifecycle.reopen_run(tracker.repository.find_run(run.name)) as resumed,
    ):
        resumed.log_metrics({"real_steps": 25}, 25)
        raise KeyboardInterrupt
    assert tracker.repository.find_run(run.name).data.metrics["real_steps"] == 50
    with (
        pytest.raises(KeyboardInterrupt),
        tracker.lifecycle.reopen_run(tracker.repository.find_run(run.name)) as resumed,
    ):
        resumed.log_metrics({"real_steps": 25}, 25)
        resumed.mark_restored()
        resumed.log_metrics({"real_steps": 30}, 30)
        raise KeyboardInterrupt
    assert tracker.repository.find_run(run.name).data.metrics["real_steps"] == 30
    with tracker.lifecycle.reopen_run(tracker.repository.find_run(run.name)) as resumed:
        resumed.log_metrics({"real_steps": 35, "test/mean_return": -99}, 35)
        assert resumed.get_latest_value("real_steps") == 35
    assert tracker.repository.find_run(run.name).data.metrics == {"real_steps": 35, "test/mean_return": -99}
    assert read_metric_history(tracker.client, run.id, "real_steps")[50].value == 35


def test_dataset_of_active_run_is_not_removed(tracker, problem, episode):
    store = tracker.workspace.store
    with tracker.lifecycle.start_run("play", {}, {}) as run:
        recorder = EpisodeRecorder(tracker.workspace, "demos", problem, run)
        with pytest.raises(UserError, match="writing or reading dataset 'demos'"):
            remove_confirmed(tracker, datasets=["demos"])
        recorder.add_episode(episode, "random")
    with tracker.lifecycle.start_run("reader", {}, {}) as run:
        run.log_dataset(store.open("demos").read(), "output")
        with pytest.raises(UserError, match="writing or reading dataset 'demos'"):
            remove_confirmed(tracker, datasets=["demos"])
    remove_confirmed(tracker, datasets=["demos"])
    assert store.list_names() == []


def test_only_abandoned_staging_directories_are_deleted(tmp_path):
    script = (
        "import os, sys, pathlib; from griplab.components.store.disk import create_staging_directory\n"
        "with create_staging_directory(pathlib.Path(sys.argv[1])): os._exit(0)"
    )
    with create_staging_directory(tmp_path) as active_directory:
        subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
        assert active_directory.exists()
    assert len(list(tmp_path.glob(".draft-*"))) == 1
    with create_staging_directory(tmp_path) as staging_directory:
        assert list(tmp_path.glob(".draft-*")) == [staging_directory]


def test_export_rejects_corrupt_checkpoint_and_dataset(tracker, recorded_run, tmp_path):
    checkpoint = tracker.workspace.get_run_directory(recorded_run.id) / "checkpoint.safetensors"
    checkpoint.write_text("truncated")
    with pytest.raises(UserError, match=r"cannot be exported.*checkpoint\.safetensors"):
        export_run(tracker.workspace, recorded_run.name, tmp_path / "run.zip")
    checkpoint.unlink()
    (part,) = tracker.workspace.store.get_directory(recorded_run.name).glob("*.h5")
    part.write_bytes(part.read_bytes()[:-100])
    with pytest.raises(UserError, match=f"griplab dataset repair {recorded_run.name}"):
        export_run(tracker.workspace, recorded_run.name, tmp_path / "run.zip")
    assert not (tmp_path / "run.zip").exists()


def test_import_and_remove_can_be_repeated_after_a_kill(tracker, receiver, recorded_run, tmp_path):
    with tracker.lifecycle.reopen_run(tracker.repository.find_run(recorded_run.name)) as run:
        log_policy(run, build_learner("valve", TINY_SETTINGS).policy)
    archive = export_run(tracker.workspace, run.name, tmp_path / "run.zip")["path"]

    def import_archive():
        import_run(receiver.workspace, archive)

    def remove_all():
        remove_confirmed(receiver, ["other", run.name], [run.name])

    for write_count in iterate_kill_points(import_archive):
        with pytest.raises(UserError, match="is incomplete"):
            receiver.repository.find_run(run.name)
        if write_count == 1:
            assert list(remove_confirmed(receiver, [run.name]).runs) == [run.name]
    assert write_count >= len(WRITE_METHODS) - 2  # All but the two deletions.
    record = receiver.repository.find_run(run.name)
    assert (
        record.info.status == "FINISHED"
        and "model_uri" in record.data.tags
        and len(receiver.repository.search_runs()) == 1
    )

    def create_other_run():
        receiver.client.set_terminated(receiver.client.create_run(receiver.experiment_id, run_name="other").info.run_id)

    create_other_run()
    for write_count in iterate_kill_points(remove_all):  # noqa: B007 - asserted below
        remove_all()
        assert (receiver.repository.search_runs(), receiver.workspace.store.list_names()) == ([], [])
        import_archive()
        create_other_run()
    assert write_count == 3


def test_remove_reads_every_page_of_experiments(tracker, recorded_run, monkeypatch):
    search_experiments = MlflowClient.search_experiments
    monkeypatch.setattr(
        MlflowClient,
        "search_experiments",
        lambda client, **keywords: search_experiments(client, **keywords | {"max_results": 1}),
    )
    tracker.client.create_experiment("newest")
    with pytest.raises(UserError, match=f"{recorded_run.name} depends on the dataset"):
        remove_confirmed(tracker, datasets=[recorded_run.name])


def test_model_contains_nothing_from_the_working_directory(problem, tmp_path, monkeypatch):
    for name in ("pyproject.toml", "uv.lock", ".python-version"):
        (tmp_path / name).write_text("# SECRET-TOKEN")
    monkeypatch.chdir(tmp_path)
    save_policy(tmp_path / POLICY_FILE, build_learner("valve", TINY_SETTINGS).policy, {})
    write_mlflow_model(model_directory := tmp_path / "model", tmp_path / POLICY_FILE, problem.spec)
    for path in filter(lambda path: path.is_file(), model_directory.rglob("*")):
        assert b"SECRET-TOKEN" not in path.read_bytes(), path
        assert str(tmp_path.parent).encode() not in path.read_bytes(), path
    with zipfile.ZipFile(next(model_directory.glob("wheels/*.whl"))) as wheel:
        (name,) = (name for name in wheel.namelist() if name.endswith("/METADATA"))
        assert f"Requires-Python: {metadata('griplab')['Requires-Python']}\n" in wheel.read(name).decode()
