"""`griplab replay`, through Prefect and MLflow."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import PROJECT_ROOT
from support.recordings import record_dataset

from griplab.components.config import to_yaml
from griplab.components.rig.emulator.server import Emulator
from griplab.components.rig.spec import get_builtin_rig_path, load_rig
from griplab.components.store.dataset import DatasetStore
from griplab.flows.tracking.client import TrackingClient
from griplab.flows.workspace import Workspace

SAMPLES_DIRECTORY = PROJECT_ROOT / "datasets"


@pytest.fixture(scope="module")
def store(lab):
    for task in ("valve", "cube"):
        shutil.copytree(SAMPLES_DIRECTORY / f"sample-{task}", lab / "datasets" / f"replayed {task}")
    return DatasetStore(lab / "datasets")


def read_page_episodes(page):
    return json.loads(re.search(r'application/json">(.*?)</script>', Path(page).read_text())[1])["episodes"]


def test_replay_logs_page_lineage_and_metrics(cli, lab, store, trained):
    options = ["--episode", "2-3", "--episode", "25", "--on", "twin", "--model", trained.run]
    result = cli("replay", "replayed valve", *options, "--json", workspace=lab).json
    assert [episode["number"] for episode in read_page_episodes(result["page"])] == result["repeated"] == [2, 3, 25]
    assert result["drift"]["fingers_mm"] < 1.5  # The sample datasets match the current twin.
    tracking = TrackingClient(Workspace(lab))
    run = tracking.repository.find_run(result["run"])
    assert run.info.status == "FINISHED"
    assert run.data.metrics["drift/object_deg"] == result["drift"]["object_deg"]
    assert run.data.metrics["model/inside_90_band"] == result["model"]["inside_90_band"]
    assert run.inputs.dataset_inputs[0].dataset.digest == store.open("replayed valve").read([2, 3, 25]).digest
    with tracking.repository.fetch_artifact(run, "replay.html", "page") as artifact_path:
        assert artifact_path.read_bytes() == Path(result["page"]).read_bytes()


def test_page_only_replay_omits_excluded_episodes(cli, lab, store, tmp_path):
    store.open("replayed cube").exclude(range(3, 30))
    output = cli("replay", "replayed cube", "--out", tmp_path / "page.html", workspace=lab)
    assert (tmp_path / "page.html").as_uri() in output.out
    assert [episode["number"] for episode in read_page_episodes(tmp_path / "page.html")] == [0, 1, 2]


def test_page_only_replay_does_not_import_prefect(lab, store):
    script = (
        "import sys; from griplab.cli.main import run_command; "
        "print(run_command(sys.argv[1:]), 'prefect' in sys.modules)"
    )
    command = [sys.executable, "-c", script, "replay", "replayed valve", "--episode", "0", "--workspace", lab]
    assert subprocess.run(command, capture_output=True, text=True).stdout.splitlines()[-1] == "0 False"


def test_hardware_replay_releases_torque_and_stores_episodes(cli, lab, store, tmp_path):
    recorded = record_dataset(store, "replayed on hardware", "cube", 1, steps=2).read().episodes
    with Emulator(load_rig(get_builtin_rig_path("cube")), fast=True, frame_width=640) as emulator:
        (tmp_path / "rig.yaml").write_text(to_yaml(emulator.spec))
        result = cli("replay", "replayed on hardware", "--on", tmp_path / "rig.yaml", "--json", workspace=lab).json
        assert not any(emulator.get_ground_truth()["torque_on"])
    stored = store.open(result["dataset"]).read()
    assert stored.episodes.actions.tolist() == recorded.actions.tolist()
    assert not stored.origins[0].simulated
    assert (result["robot_time_s"], result["spoiled_episodes"]) == (pytest.approx(stored.episodes.robot_time_s), 0)
    assert result["drift"]["fingers_mm"] < 5
    # The rig file inside that dataset names a port, which `--on twin` must not open.
    twin_output = cli("replay", result["dataset"], "--on", "twin", workspace=lab)
    assert (twin_output.status, "holds the replayed episodes" in twin_output.out) == (0, False)


def test_invalid_arguments_are_rejected_before_a_run_starts(cli, lab, store, trained):
    record_dataset(store, "replayed synthetic", "valve", 1, synthetic=True)
    record_dataset(store, "replayed pendulum", "gym:Pendulum-v1", 1)
    run_count = len(TrackingClient(Workspace(lab)).repository.search_runs())
    for arguments, expected_message in [
        (["replayed valv"], "Did you mean 'replayed valve'"),
        (["replayed valve", "--episode", "30"], "numbered 0 to 29"),
        (["replayed valve", "--on", "absent.yaml"], "Cannot read absent.yaml"),
        (["replayed valve", "--on", get_builtin_rig_path("cube")], "needs a valve"),
        (["replayed valve", "--model", "absent"], "no run 'absent'"),
        (["replayed valve", "--out", __file__], "new file"),
        (["replayed cube", "--model", trained.run], "is incompatible"),
        (["replayed synthetic", "--on", "twin"], "is synthetic"),
        (["replayed pendulum", "--on", "twin"], "no rig or twin"),
    ]:
        output = cli("replay", *arguments, workspace=lab)
        assert (output.status, output.out) == (2, ""), arguments
        assert expected_message in output.err
    assert len(TrackingClient(Workspace(lab)).repository.search_runs()) == run_count


def test_demo_rig_is_accepted_and_labeled_simulated_in_every_output(cli, lab, store, monkeypatch):
    result = cli("replay", "replayed valve", "--episode", "2", "--on", "demo", "--json", workspace=lab).json
    assert (result["repeated"], result["backend"]) == ([2], "simulated rig")
    assert "replayed on simulated-demo-valve (simulated rig)" in Path(result["page"]).read_text()
    (episode,) = read_page_episodes(cli("replay", result["dataset"], "--json").json["page"])
    assert episode["facts"]["Rig"] == "simulated-demo-valve (simulated rig)"
    (source,) = cli("dataset", "info", result["dataset"], "--json").json["sources"]
    assert (source["simulated"], source["backend"]) == (True, "simulated rig")
    monkeypatch.setenv("COLUMNS", "200")
    for arguments in (["dataset", "info", result["dataset"]], ["runs", "--rig", "demo"]):
        output = " ".join(cli(*arguments).out.split())
        assert "simulated rig" in output and "hardware" not in output
    for backend, expected in {"hardware": True, "simulated-rig": True, "physical-rig": False, "twin": False}.items():
        run_names = [row["run"] for row in cli("runs", "--on", backend, "--json").json["runs"]]
        assert (result["run"] in run_names) == expected
