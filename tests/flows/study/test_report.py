"""Reports on tracked runs that were evaluated under different conditions."""

import csv
from pathlib import Path

import pytest
from support.processes import SHORT_RUN_SETTINGS, write_yaml

from griplab.components.config import to_yaml
from griplab.components.rig.gripper_spec import TwinPhysics
from griplab.components.rig.spec import get_builtin_rig_path, load_rig
from griplab.flows.evaluate import evaluate
from griplab.flows.study.report import report
from griplab.flows.tracking.client import TrackingClient
from griplab.flows.train import train
from griplab.flows.workspace import Workspace

SETTINGS = SHORT_RUN_SETTINGS | {"evaluation.test_episodes": 1}
TAGS_SINCE_0_4_0 = ("simulated", "rig_identity", "task_rules", "dataset_name")


def read_table(result, name):
    with Path(result.report).with_name(f"{name}.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def get_details(result):
    return {ranking.task: " ".join(ranking.details) for ranking in result.verdicts}


def remove_new_tags(client, run_id):
    for tag in client.get_run(run_id).data.tags.keys() & set(TAGS_SINCE_0_4_0):
        client.delete_tag(run_id, tag)


@pytest.fixture(scope="module")
def client(lab):
    return TrackingClient(Workspace(lab)).client


@pytest.fixture(scope="module")
def demo_runs(lab):
    return [train("cube", "dyna", "demo", steps=9, seed=seed, settings=SETTINGS, workspace=lab) for seed in (0, 1)]


def test_different_rules_and_twins_get_separate_headings(lab, client, demo_runs, tmp_path):
    def evaluate_policy(rig="twin", **rules):
        settings = {f"task.{name}": value for name, value in rules.items()}
        return evaluate(demo_runs[0].run, 1, str(rig), settings=settings, workspace=lab)

    cube_path = get_builtin_rig_path("cube")
    rig = load_rig(cube_path)
    backlash_rig = rig.model_copy(update={"twin": TwinPhysics(backlash_deg=3)})
    (tmp_path / "backlash.yaml").write_text(to_yaml(backlash_rig))
    default = evaluate_policy(cube_path)
    explicit = evaluate_policy(cube_path, tolerance=10)
    lenient = evaluate_policy(cube_path, tolerance=70)
    backlash = evaluate_policy(tmp_path / "backlash.yaml")
    remove_new_tags(client, default.run_id)

    result = report([default.run, explicit.run, lenient.run], workspace=lab)
    details = get_details(result)
    assert details.keys() == {"cube, task.tolerance=10", "cube, task.tolerance=70"}
    assert "task.tolerance is 70 here, not 10" in details["cube, task.tolerance=70"]
    assert not Path(result.report).with_name("comparisons.csv").exists()
    assert [row["reason"] for row in read_table(result, "left-out")] == [f"{default.run} duplicates {explicit.run}."]
    details = get_details(report([explicit.run, backlash.run], workspace=lab))
    assert len(details) == 2 and "twin.backlash_deg is 3 here" in details["cube, twin.backlash_deg=3"]


def test_seeds_on_one_rig_are_grouped_despite_rename_or_0_4_0_tags(lab, client, demo_runs, cli):
    first, second = demo_runs
    client.update_run(first.run_id, name="renamed seed")
    remove_new_tags(client, first.run_id)
    client.set_tag(second.run_id, "initial_fit_run", first.run)
    client.log_metric(second.run_id, "initial_fit_robot_minutes", 0.25)
    try:
        result = report([first.run_id, second.run_id], workspace=lab)
        listed_runs = {row["run_id"]: row for row in cli("runs", "--rig", "demo", "--json", workspace=lab).json["runs"]}
    finally:
        client.update_run(first.run_id, name=first.run)
    (row,) = read_table(result, "scores")
    expected = {"task": "cube on a simulated rig", "learner": "dyna", "seeds": "2", "real steps": "9"}
    assert {key: row[key] for key in expected} == expected
    assert "1 of 2 seeds started from an earlier run's fit" in get_details(result)["cube on a simulated rig"]
    assert [row["initial fit robot minutes"] for row in read_table(result, "runs")] == ["", "0.2"]
    page = Path(result.report).read_text()
    assert "not independent" in page and "all simulated" in page and "on hardware" not in page
    assert [listed_runs[run.run_id]["backend"] for run in demo_runs] == ["simulated rig"] * 2


def test_rigs_with_same_name_are_not_ranked_together(lab, demo_runs):
    (lab / "second_rig.py").write_text("from griplab.components.rig.demo import DemoRig\nclass Rig(DemoRig): ...\n")
    rig_values = load_rig(get_builtin_rig_path("cube")).model_dump(mode="json")
    path = write_yaml(lab / "second_rig.yaml", rig_values | {"name": "simulated-demo-cube", "driver": "second_rig:Rig"})
    other = evaluate(demo_runs[1].run, 1, str(path), workspace=lab)
    details = get_details(report([demo_runs[0].run, other.run], workspace=lab))
    assert len(details) == 2 and all("second_rig:Rig" in text and "DemoRig" in text for text in details.values())


def test_run_with_fallback_preset_is_separate_learner(lab, client, demo_runs, cli):
    client.set_tag(demo_runs[1].run_id, "went_on_as", "td3")
    try:
        result = report([run.run for run in demo_runs], workspace=lab)
        assert "finished as td3" in " ".join(cli("runs", "--rig", "demo", workspace=lab).out.split())
    finally:
        client.delete_tag(demo_runs[1].run_id, "went_on_as")
    assert [row["learner"] for row in read_table(result, "runs")] == ["dyna", "dyna, went on as td3"]
