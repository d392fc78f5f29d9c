"""Studies on local workers and on Ray, with worker crashes and failing cells."""

import csv
import json
import multiprocessing
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter
from support import PROJECT_ROOT, get_artifact_directory, wait_until
from support.processes import (
    SHORT_RUN_SETTINGS,
    BackgroundCommand,
    drop_model_settings,
    start_emulated_rig,
    start_tracking_server,
    write_yaml,
)
from support.ray_cluster import start_ray_cluster

from griplab.flows.evaluate import evaluate
from griplab.flows.study.grid import read_study
from griplab.flows.study.report import report
from griplab.flows.study.run import study
from griplab.flows.tracking.artifacts import fetch_weights
from griplab.flows.tracking.client import TrackingClient
from griplab.flows.train import train
from griplab.flows.workspace import Workspace

# The first worker to sample a seventh goal is killed, as by the OOM killer. With success_bonus=13, the sixth raises.
FAULTY_TASK_SOURCE = """
import os, signal
from faulty_parts import KILL_TRIGGER
from griplab.components.tasks.task import ValveTask

class Valve(ValveTask):
    goal_count = 0

    def draw_goal(self, pose, rng):
        self.goal_count += 1
        if self.goal_count == 6 and self.success_bonus == 13:
            raise RuntimeError("injected failure")
        if self.goal_count == 7:
            try:
                KILL_TRIGGER.unlink()
                os.kill(os.getpid(), signal.SIGKILL)
            except FileNotFoundError:
                pass
        return super().draw_goal(pose, rng)
"""
STUDY = {
    "name": "Größe",
    "tasks": "faulty:Valve",
    "presets": ["dyna", "td3"],
    "seeds": [3],
    "steps": 30,
    "settings": drop_model_settings(SHORT_RUN_SETTINGS),
    "variants": {"=plain": None, "failing": {"task.success_bonus": 13}},
}


def write_faulty_study(directory, kill_trigger):
    kill_trigger.touch()
    (directory / "faulty.py").write_text(FAULTY_TASK_SOURCE)
    (directory / "faulty_parts.py").write_text(f"from pathlib import Path\nKILL_TRIGGER = Path({str(kill_trigger)!r})")
    return write_yaml(directory / "study.yaml", STUDY)


def read_table(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def read_weights(workspace, row):
    tracking = TrackingClient(Workspace(workspace))
    return fetch_weights(tracking, tracking.repository.find_run(row["run_id"]), "policy").tensors


@pytest.fixture(scope="module")
def kill_trigger(tmp_path_factory):
    return tmp_path_factory.mktemp("kill_trigger") / "kill_trigger"


@pytest.fixture(scope="module")
def local_study(lab, kill_trigger):
    result = study(str(write_faulty_study(lab, kill_trigger)), workers=1, workspace=lab)
    assert not kill_trigger.exists(), "No worker died."
    return result


def test_killed_worker_and_failed_cells_do_not_stop_other_cells(local_study, lab):
    assert [(row["preset"], row["variant"], row["status"], row["real_steps"]) for row in local_study.cells] == [
        ("dyna", "=plain", "finished", 30),
        ("dyna", "failing", "failed", None),
        ("td3", "=plain", "finished", 30),
        ("td3", "failing", "failed", None),
    ]
    assert local_study.failed == 2 and "injected failure" in local_study.cells[1]["error"]
    children = TrackingClient(Workspace(lab)).repository.search_runs(
        f"tags.`mlflow.parentRunId` = '{local_study.run_id}'"
    )
    # The killed run was resumed, so it has no second attempt.
    assert {run.info.run_id for run in children} == {row["run_id"] for row in local_study.cells}
    assert not multiprocessing.active_children()


def test_cells_are_tasks_of_study_flow_run(local_study, lab):
    flow_run_id = (
        TrackingClient(Workspace(lab))
        .repository.find_run(local_study.cells[0]["run_id"])
        .data.tags["prefect.flow_run_id"]
    )
    with get_client(sync_client=True) as client:
        flow_run_filter = FlowRunFilter(id={"any_": [flow_run_id]})
        title = "faulty:Valve, td3, =plain, 30 steps, seed 3"
        wait_until(lambda: title in [task.name for task in client.read_task_runs(flow_run_filter=flow_run_filter)])
        assert client.read_flow_run(flow_run_id).name == local_study.run


def test_presets_share_metric_names_and_tags(local_study, lab):
    dyna, td3 = (
        TrackingClient(Workspace(lab)).repository.find_run(row["run_id"]).data for row in local_study.cells[::2]
    )
    assert {"test/success_rate", "collect/return", "robot_minutes"} <= set(td3.metrics) < set(dyna.metrics)
    assert [td3.tags[key] for key in ("task", "preset", "rig", "seed")] == ["faulty:Valve", "td3", "paper-valve", "3"]


def test_results_table_escapes_formulas_and_preserves_numbers(local_study):
    rows = read_table(Path(local_study.table))
    assert [row["variant"] for row in rows] == ["'=plain", "failing"] * 2
    assert float(rows[0]["mean_return"]) == local_study.cells[0]["mean_return"] < 0


def test_rerun_skips_finished_cells_and_replaces_report(local_study, lab, cli):
    excluded_path = get_artifact_directory(local_study) / "report" / "left-out.csv"
    assert [(row["learner"], "injected failure" in row["reason"]) for row in read_table(excluded_path)] == [
        ("dyna, failing", True),
        ("td3, failing", True),
    ]
    path = write_yaml(lab / "repeated.yaml", STUDY | {"variants": {"=plain": None}})
    repeated = cli("study", path, "--json", workspace=lab).json
    assert (repeated["run_id"], repeated["skipped"], repeated["failed"]) == (local_study.run_id, 2, 0)
    assert repeated["cells"] == local_study.cells[::2]
    assert not excluded_path.exists() and (excluded_path.parent / "scores.csv").exists()
    assert "=plain" in cli("study", path, workspace=lab).out


def test_report_on_selected_runs_separates_hardware(local_study, lab, cli, trained, tmp_path):
    with start_emulated_rig(tmp_path / "rig.yaml"):
        rig_evaluation = evaluate(
            trained.run, 1, str(tmp_path / "rig.yaml"), settings={"task.steps_per_episode": 2}, workspace=lab
        )
    repeated = evaluate(trained.run, 1, workspace=lab)
    other = train(
        "valve",
        steps=12,
        seed=1,
        settings=SHORT_RUN_SETTINGS | {"td3.tau": 0.5, "task.steps_per_episode": None},
        workspace=lab,
    )
    runs = [local_study.run, trained.run, rig_evaluation.run, repeated.run, other.run]
    result = cli("report", *runs, "--out", tmp_path / "out", "--json", workspace=lab).json
    assert result["report"] == str(tmp_path / "out" / "report.html")
    assert {ranking["task"] for ranking in result["verdicts"]} == {"faulty:Valve", "valve", "valve on hardware"}
    learners = {row["run"]: row["learner"] for row in read_table(tmp_path / "out" / "runs.csv")}
    assert learners.keys() == {
        local_study.cells[0]["run"],
        local_study.cells[2]["run"],
        rig_evaluation.run,
        trained.run,
        other.run,
    }
    assert learners[trained.run] != learners[other.run]
    assert any(f"{repeated.run} duplicates" in row["reason"] for row in read_table(tmp_path / "out" / "left-out.csv"))
    (hardware,) = [row for row in read_table(tmp_path / "out" / "scores.csv") if row["task"] == "valve on hardware"]
    assert [hardware[key] for key in ("real steps", "simulated steps", "episodes a seed")] == ["0", "90", "1"]
    for arguments, expected_message in [
        ([result["run"]], "evaluated no policy"),
        ([other.run, "--out", tmp_path], "must be a new directory"),
    ]:
        output = cli("report", *arguments, workspace=lab)
        assert (output.status, expected_message in output.err) == (2, True)


@pytest.mark.skipif(not find_spec("prefect_ray"), reason="prefect-ray is not installed.")
def test_ray_matches_local_results_and_retries_killed_worker(local_study, lab, kill_trigger, prefect_server, tmp_path):
    (workspace := tmp_path / "driver").mkdir()
    path = write_faulty_study(workspace, kill_trigger)
    prefect = {"PREFECT_API_URL": prefect_server.api_url, "PREFECT_API_AUTH_STRING": prefect_server.auth_string}
    with start_tracking_server(tmp_path / "server") as server, start_ray_cluster() as cluster:
        write_yaml(workspace / "mlflow.yaml", {"tracking_uri": server.url})
        arguments = ("study", path, "--ray", cluster.address, "--json")
        with BackgroundCommand(workspace, *arguments, environment=cluster.environment | prefect) as command:
            assert command.wait() == 1, command.err
            result = json.loads(command.out)
        assert not kill_trigger.exists(), "No worker died."
        assert cluster.get_listening_addresses() <= {"127.0.0.1", "::ffff:127.0.0.1"}

        def drop_run_identity(rows):
            return [{key: value for key, value in row.items() if key not in ("run", "run_id")} for row in rows]

        assert drop_run_identity(result["cells"]) == drop_run_identity(local_study.cells)
        for ray_cell, local_cell in zip(result["cells"][::2], local_study.cells[::2], strict=True):
            torch.testing.assert_close(read_weights(workspace, ray_cell), read_weights(lab, local_cell), rtol=0, atol=0)
        statuses = sorted(
            run.info.status
            for run in TrackingClient(Workspace(workspace)).repository.search_runs("tags.stage = 'train'")
        )
        assert statuses == ["FAILED", "FAILED", "FINISHED", "FINISHED", "KILLED"]
    # The workers wrote nothing to the driver's workspace.
    assert not (workspace / "datasets").exists()
    assert [path.name for path in (workspace / ".griplab" / "runs").iterdir()] == [result["run_id"]]


CUSTOM_LEARNER_SOURCE = """
import torch
from griplab.components.custom import CustomLearner
from peer_parts import ACTION

class ConstantLearner(CustomLearner):
    action = torch.tensor(ACTION)
    def remember(self, steps, episode): ...
    def learn(self): ...
    def state_dict(self):
        return {"action": self.action}
    def act(self, state, goal, exploring):
        return self.action.expand(*state.shape[:-1], 4)
"""


def test_custom_learner_and_model_appear_in_one_report(lab):
    (lab / "peer.py").write_text(CUSTOM_LEARNER_SOURCE)
    (lab / "peer_parts.py").write_text("ACTION = 0.0")
    shutil.copy(PROJECT_ROOT / "docs/examples/small_model.py", lab)
    variants = {
        "peer": {"learner": "peer:ConstantLearner"},
        "small": {"model.custom": "small_model:Gaussian", "model.members": 1},
    }
    content = {
        "tasks": "cube",
        "seeds": 1,
        "seeds_at_once": 2,
        "steps": 12,
        "settings": SHORT_RUN_SETTINGS,
        "variants": variants,
    }
    path = write_yaml(lab / "peers.yaml", content)
    cells = read_study(Workspace(lab), path)[1]
    assert [(set(cell.modules), cell.seeds_at_once) for cell in cells] == [
        ({"peer.py", "peer_parts.py"}, 1),
        ({"small_model.py"}, 1),
    ]
    result = study(str(path), workers=1, workspace=lab)
    assert [row["error"] for row in result.cells] == [None, None]
    expected = {"peer:ConstantLearner, peer", "dyna, small, model.custom=small_model:Gaussian"}
    for page in (result.report, report([result.run], workspace=lab).report):
        assert {row["learner"] for row in read_table(Path(page).with_name("scores.csv"))} == expected


def test_batched_seeds_match_single_run_and_report_is_logged(lab):
    settings = SHORT_RUN_SETTINGS | {"evaluation.rounds_end_at": [12, 21], "evaluation.progress_episodes": 1}
    content = {"tasks": "valve", "seeds": 2, "seeds_at_once": 2, "steps": 30, "settings": settings}
    result = study(str(write_yaml(lab / "batched.yaml", content)), workers=1, workspace=lab)
    single_run = train("valve", steps=30, seed=1, settings=settings, workspace=lab)
    assert [(row["seed"], row["status"]) for row in result.cells] == [(0, "finished"), (1, "finished")]
    torch.testing.assert_close(
        read_weights(lab, result.cells[1]), read_weights(lab, vars(single_run)), atol=1e-3, rtol=0
    )

    report_directory = get_artifact_directory(result) / "report"
    assert (report_directory / "report.html").read_bytes() == Path(result.report).read_bytes()
    assert [row["real steps"] for row in read_table(report_directory / "checks.csv")] == ["12", "21", "30"]


def test_twin_first_cells_store_no_fit_and_report_fallback_preset(lab, cli):
    def read_stored_fits():
        return {path: path.read_bytes() for path in (lab / ".griplab" / "fits").glob("*")}

    settings = SHORT_RUN_SETTINGS | {"exploration.warmup_steps": 20, "practice.rounds": 1}
    content = {"tasks": "cube", "presets": "twin-first", "seeds": 1, "steps": 24, "settings": settings}
    path, fits_before = write_yaml(lab / "twin-first.yaml", content), read_stored_fits()
    (cell,) = study(str(path), workers=1, workspace=lab).cells
    client = TrackingClient(Workspace(lab)).client
    assert client.get_run(cell["run_id"]).data.metrics["twin/share"] > 0 and cell["went_on_as"] is None

    client.set_tag(cell["run_id"], "went_on_as", "dyna")
    result = cli("study", path, "--json", workspace=lab).json
    assert [row["went_on_as"] for row in read_table(Path(result["table"]))] == ["dyna"]
    assert result["verdicts"][0]["headline"] == "Only twin-first, went on as dyna was scored"
    assert read_stored_fits() == fits_before
