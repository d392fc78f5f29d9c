"""The `griplab dataset` commands."""

import json
import subprocess
import sys

import h5py
import numpy as np
import pytest
from support import PROJECT_ROOT, TINY_SETTINGS, to_set_options
from support.episodes import LAYOUT, make_episodes

from griplab.components.store.dataset import DatasetStore
from griplab.components.store.episodes import Origin

DATASET_NAME = "[red]vanne d'été"


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("GRIPLAB_WORKSPACE", str(tmp_path))
    dataset = DatasetStore(tmp_path / "datasets").create(DATASET_NAME, LAYOUT, synthetic=True)
    dataset.append(make_episodes([2, 3, 4]), Origin(policy="\x1b[2J[/b]", rig={"name": "bench"}))
    return dataset


def test_list_and_info_mark_synthetic_data_and_escape_user_text(cli, dataset):
    for arguments in (["list"], ["info", DATASET_NAME]):
        text = cli("dataset", *arguments).out
        assert DATASET_NAME in text
        assert "SYNTHETIC" in text
    assert "?[2J[/b]" in text
    info = cli("dataset", "info", DATASET_NAME, "--json").json
    assert (info["episodes"], info["steps"], info["synthetic"], info["sources"][0]["rig"]) == (3, 9, True, "bench")


def test_exclude_and_include_update_counts(cli, dataset):
    assert cli("dataset", "exclude", DATASET_NAME, "0-2", "--reason", "loose horn").status == 0
    assert "0-2 (loose horn)" in cli("dataset", "info", DATASET_NAME).out
    assert cli("dataset", "include", DATASET_NAME, "0", "2", "--json").json["excluded"] == {"1": "loose horn"}
    assert cli("dataset", "info", DATASET_NAME, "--json").json["steps"] == 6
    assert cli("dataset", "list", "--json").json["datasets"][0]["episodes"] == 2


def test_verify_reports_corruption_and_repair_resolves_it(cli, dataset):
    assert cli("dataset", "verify", DATASET_NAME, "--json").json["ok"]
    (path,) = dataset.path.glob("*.h5")
    with h5py.File(path, "r+") as file:
        file["rewards"][3] = np.nan
    (dataset.path / "dataset.json").write_text("{")
    assert "unreadable" in cli("dataset", "list").out
    output = cli("dataset", "verify", DATASET_NAME)
    assert output.status == 2
    for fragment in (f"{path.name}: rewards contains NaN", "episodes lost: 1", "2 episodes (0, 2)", "dataset repair"):
        assert fragment in output.out
    assert json.loads(cli("dataset", "verify", DATASET_NAME, "--json").out)["damage"][1]["lost"] == [1]
    assert cli("dataset", "repair", DATASET_NAME).status == cli("dataset", "verify", DATASET_NAME).status == 0


def test_export_import_round_trip_preserves_digest(cli, dataset, tmp_path):
    assert cli("dataset", "export", DATASET_NAME, tmp_path / "out", "--json").json["minari_id"] == "out-v0"
    assert "SYNTHETIC" in cli("dataset", "import", tmp_path / "out", "--into", "reimported").out
    assert cli("dataset", "info", "reimported", "--json").json["digest"] == dataset.read().digest
    assert cli("dataset", "import", tmp_path / "out", "--into", "../x").status == 2


def test_list_imports_no_heavy_library_and_writes_no_file(dataset, tmp_path):
    initial_paths = sorted(tmp_path.rglob("*"))
    script = (
        "import sys; from griplab.cli.main import run_command; run_command(['dataset', 'list']); print(*sys.modules)"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    output_tokens = process.stdout.split()
    assert "SYNTHETIC" in output_tokens
    assert not {"numpy", "h5py", "torch", "prefect", "mlflow"} & set(output_tokens)
    assert sorted(tmp_path.rglob("*")) == initial_paths


@pytest.mark.parametrize("task", ["valve", "cube"])
def test_sample_datasets_pass_verification(cli, task):
    assert len(cli("dataset", "verify", f"sample-{task}", "--json", workspace=PROJECT_ROOT).json["good"]) == 30
    info = cli("dataset", "info", f"sample-{task}", "--json", workspace=PROJECT_ROOT).json
    assert info["task"] == task
    assert [source["success_rate"] > 0.9 for source in info["sources"]] == [True, False]


def test_imported_data_trains_offline_without_its_environment(cli, lab, tmp_path):
    data = make_episodes([5] * 12)
    with h5py.File(tmp_path / "hop.hdf5", "w") as file:
        file["observations"], file["actions"], file["rewards"] = data.observations[:60], data.actions, data.rewards
        file["terminals"] = data.step_terminated
        file["timeouts"] = np.arange(60) % 5 == 4
    assert cli("dataset", "import", tmp_path / "hop.hdf5", "--into", "imported hops", workspace=lab).status == 0
    settings = {key: value for key, value in TINY_SETTINGS.items() if not key.startswith(("exploration", "evaluation"))}
    result = cli("train-offline", "imported hops", "--updates", "10", *to_set_options(settings), "--json").json
    assert (result["task"], result["scored_on"], result["mean_return"]) == ("gym:d4rl/hop", None, None)
    assert result["real_steps"] == cli("dataset", "info", "imported hops", "--json").json["steps"]
