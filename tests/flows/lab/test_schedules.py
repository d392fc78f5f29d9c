"""Validation, deployment and execution of schedules."""

import json
import shutil
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import pytest
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st
from prefect import get_client
from prefect.client.schemas.schedules import CronSchedule
from prefect.states import AwaitingRetry, Pending, Scheduled
from support import PROJECT_ROOT
from support.processes import SHORT_RUN_SETTINGS, write_yaml

from griplab.components.errors import RunStopped, UserError
from griplab.components.store.dataset import Dataset
from griplab.flows.engine.flow import prepare_flow
from griplab.flows.lab.deployments import check_schedules, deploy
from griplab.flows.lab.forms import parse_form_values, rename_flags
from griplab.flows.lab.routine import FIELD_NAMES, routine, validate_steps
from griplab.flows.lab.runner import FlowRunner, find_missed_runs
from griplab.flows.lab.schedules import ScheduleConfig
from griplab.flows.lab.timings import is_withdrawn, read_timings
from griplab.flows.servers.server import ServerAddresses, write_addresses
from griplab.flows.tracking.archive import get_dataset_inputs
from griplab.flows.tracking.client import TrackingClient
from griplab.flows.workspace import Workspace

EXAMPLE_PATH = PROJECT_ROOT / "docs" / "examples" / "schedules.yaml"
STEPS = [{"collect": {"task": "valve", "episodes": 1, "into": "nights"}}]


def test_example_schedule_is_valid(tmp_path):
    shutil.copy(EXAMPLE_PATH, tmp_path)
    steps = check_schedules(tmp_path).schedules["nightly"].steps
    assert [name for step in steps for name in step] == ["collect", "train-offline", "evaluate", "promote"]


def test_example_schedule_uses_separate_dataset_for_twin(tmp_path):
    shutil.copy(EXAMPLE_PATH, tmp_path)
    collect_step, train_step, *_ = check_schedules(tmp_path).schedules["nightly"].steps
    assert train_step["train-offline"]["datasets"] == [collect_step["collect"]["into"]] == ["nights-on-twin"]


class ScheduleDeployer:
    """Writes and deploys schedules.yaml, as each start of `griplab up` does."""

    def __init__(self, workspace_root, client):
        self.workspace_root, self.client = workspace_root, client

    def deploy_schedules(self, schedules):
        write_yaml(self.workspace_root / "schedules.yaml", {"timezone": "Pacific/Auckland", "schedules": schedules})
        summary = deploy(self.workspace_root, {}, is_shared_server=True)
        self.timings, self.notices = read_timings(self.client, summary), summary.notices
        return {name: self.client.read_deployment(deployment_id) for deployment_id, name in summary.names.items()}

    def list_scheduled_runs(self, deployment):
        return self.client.get_scheduled_flow_runs_for_deployments([deployment.id])


@pytest.fixture
def client(prefect_server):
    with get_client(sync_client=True) as client:
        yield client


def test_redeploy_preserves_timings_and_pauses_and_marks_overdue_runs_missed(client, tmp_path):
    deployer = ScheduleDeployer(tmp_path, client)
    schedules = {
        "often": {"every": "90 min", "steps": STEPS},
        "nuits légères": {"cron": "30 1 * * mon-fri", "steps": STEPS},
        "dropped": {"every": "1d", "steps": STEPS},
    }
    before = deployer.deploy_schedules(schedules)
    often = before["often"]
    client.update_deployment_schedule(often.id, often.schedules[0].id, active=False)
    for hours in (1, 2, 3):
        overdue_state = Scheduled(scheduled_time=datetime.now(UTC) - timedelta(hours=hours))
        client.create_flow_run_from_deployment(often.id, state=overdue_state)
    for name in ("dropped", "nuits légères"):
        client.create_deployment_schedules(before[name].id, [(CronSchedule(cron="0 12 * * *"), True)])
    del schedules["dropped"]
    after = deployer.deploy_schedules(schedules)

    assert before["dropped"].id not in [deployment.id for deployment in client.read_deployments()]
    assert deployer.notices == ["Schedule dropped was removed, including cron 0 12 * * * (added in Prefect)."]
    assert [(timing.schedule, timing.active) for timing in after["often"].schedules] == [
        (often.schedules[0].schedule, False)
    ]
    assert deployer.timings["often"] == "paused in Prefect: every 1.5 h"
    assert {"cron 30 1 * * mon-fri", "cron 0 12 * * * (added in Prefect)"} < set(
        deployer.timings["nuits légères"].split("; ")
    )
    runner = FlowRunner(Workspace(tmp_path), client, is_shared_server=True)
    runner.deployment_ids = [often.id]
    runner.poll()
    runner.stop()
    assert [run.state_name for run in client.read_flow_runs() if run.deployment_id == often.id] == ["Missed"] * 3


def test_due_run_of_paused_timing_is_withdrawn_unless_retried(client, tmp_path):
    deployer = ScheduleDeployer(tmp_path, client)
    names = ("active", "timing paused", "deployment paused", "retried")
    deployments = deployer.deploy_schedules({name: {"every": "1h", "steps": STEPS} for name in names})
    active, paused, paused_deployment, retried = (deployments[name] for name in names)
    for deployment in (
        active,
        paused,
        paused_deployment,
        retried,
    ):  # A pause does not delete runs that are already due.
        last_hour = {"start_time": (datetime.now(UTC) - timedelta(hours=1)).isoformat(), "max_runs": 1}
        client.request("POST", "/deployments/{id}/schedule", path_params={"id": deployment.id}, json=last_hour)
    for deployment in (paused, retried):
        client.update_deployment_schedule(deployment.id, deployment.schedules[0].id, active=False)
    client.pause_deployment(paused_deployment.id)
    (retried_run,) = deployer.list_scheduled_runs(retried)
    client.set_flow_run_state(retried_run.id, AwaitingRetry(), force=True)
    assert deployer.list_scheduled_runs(paused)

    assert not any(
        is_withdrawn(client, deployer.list_scheduled_runs(deployment)[0]) for deployment in (active, retried)
    )
    runner = FlowRunner(Workspace(tmp_path), client, is_shared_server=True)
    runner.deployment_ids = [paused.id, paused_deployment.id]
    runner.poll()
    runner.stop()
    assert [run.state_name for run in client.read_flow_runs() if run.deployment_id in runner.deployment_ids] == []


@pytest.mark.parametrize("is_legacy", [False, True], ids=["killed", "version 0.4.0"])
def test_schedule_with_unknown_last_state_is_recreated_paused(client, tmp_path, is_legacy):
    deployer, schedules = ScheduleDeployer(tmp_path, client), {"nightly": {"every": "1d", "steps": STEPS}}
    if is_legacy:
        Workspace(tmp_path).make_state_directory()
        write_addresses(Workspace(tmp_path), ServerAddresses())
    else:
        for deployment in deployer.deploy_schedules(schedules).values():
            client.delete_deployment(deployment.id)
        assert deployer.timings["nightly"].startswith("next on")
    assert not deployer.list_scheduled_runs(deployer.deploy_schedules(schedules)["nightly"])
    assert deployer.timings["nightly"].startswith("paused in Prefect") and "may have been paused" in deployer.notices[0]
    deployer.deploy_schedules(schedules | {"new": {"every": "1d", "steps": STEPS}})
    assert deployer.timings["nightly"].startswith("paused in Prefect") and deployer.timings["new"].startswith("next on")


@pytest.mark.parametrize("timing", [{"cron": "0 1 * * *"}, {"every": "1d"}, {"every": "90 min"}], ids=str)
def test_run_planned_before_timing_edit_is_withdrawn(client, tmp_path, timing):
    deployer = ScheduleDeployer(tmp_path, client)
    old_runs = deployer.list_scheduled_runs(deployer.deploy_schedules({"edited": timing | {"steps": STEPS}})["edited"])
    assert old_runs and not any(is_withdrawn(client, run) for run in old_runs)
    new_runs = deployer.list_scheduled_runs(
        deployer.deploy_schedules({"edited": {"cron": "7 2 * * *", "steps": STEPS}})["edited"]
    )
    assert all(is_withdrawn(client, run) for run in old_runs)
    assert new_runs and not any(is_withdrawn(client, run) for run in new_runs)


def test_step_paths_resolve_against_workspace_except_builtin_names(lab):
    steps = [{"study": {"file": "paper", "quick": True}}, {"play": {"run": "a", "rig": "demo", "video": "a.gif"}}]
    study, play = validate_steps(Workspace(lab), "nightly", ScheduleConfig(every="1d", steps=steps))
    assert study.parameters["file"] == "paper"
    assert (play.parameters["rig"], play.parameters["video"]) == ("demo", str(lab / "a.gif"))


def test_report_step_uses_latest_run_and_unused_output_path(lab):
    train = {"task": "valve", "steps": 12, "settings": SHORT_RUN_SETTINGS}
    steps = [{"train": train}, {"report": {"runs": ["latest"], "out": "nightly report"}}]
    write_yaml(lab / "schedules.yaml", {"schedules": {"reported": {"every": "1d", "steps": steps}}})
    (lab / "nightly report").mkdir()
    try:
        routine("reported", lab)
    finally:
        (lab / "schedules.yaml").unlink()
    assert list((lab / "nightly report-2").glob("*.html"))


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Give --steps or --episodes, not both.", "Give `steps` or `episodes`, not both."),
        ("Leave out --no-object. Try `--set a=1`.", "Leave out `no_object`. Try `settings a=1`."),
        ("Use `griplab train X --rig RIG`, or --data.", "Use `griplab train X --rig RIG`, or `data`."),
        ("To go on: griplab resume a.b --steps N. Or --init.", "To go on: griplab resume a.b --steps N. Or `init`."),
        ("The run's --rig '--rig' isn't /a/--rig.", "The run's `rig` '--rig' isn't /a/--rig."),
        ("Start the server with --artifacts-destination.", "Start the server with --artifacts-destination."),
    ],
)
def test_flags_are_renamed_to_fields_outside_commands_and_values(message, expected):
    assert rename_flags(message, FIELD_NAMES) == rename_flags(expected, FIELD_NAMES) == expected


def test_runner_ignores_run_deleted_during_poll(client, tmp_path, monkeypatch):
    often = ScheduleDeployer(tmp_path, client).deploy_schedules({"often": {"every": "1d", "steps": STEPS}})["often"]
    run = client.create_flow_run_from_deployment(often.id, state=Scheduled())
    due_runs = client.get_scheduled_flow_runs_for_deployments([often.id], scheduled_before=datetime.now(UTC))
    client.delete_flow_run(run.id)
    monkeypatch.setattr(client, "get_scheduled_flow_runs_for_deployments", lambda *args, **kwargs: due_runs)
    FlowRunner(Workspace(tmp_path), client, is_shared_server=True).poll()
    assert len(due_runs) == 1 and not (tmp_path / ".griplab" / "logs").exists()


def test_timing_descriptions_match_scheduled_runs_and_errors_are_isolated(client, tmp_path):
    deployer = ScheduleDeployer(tmp_path, client)
    # Cron implementations disagree on this expression: odd days that are Mondays, or odd days and Mondays.
    schedules = {name: {"cron": "0 9 */2 * 1", "steps": STEPS} for name in ("odd", "off", "mistyped")}
    before = deployer.deploy_schedules(schedules)
    first_start = min(run.expected_start_time for run in deployer.list_scheduled_runs(before["odd"]))
    expected_description = (
        f"next on {first_start.astimezone(ZoneInfo('Pacific/Auckland')):%a %d %b} at 09:00 (Pacific/Auckland)"
    )
    assert deployer.timings["odd"].startswith(expected_description) and first_start - datetime.now(UTC) <= timedelta(
        hours=49
    )

    client.create_deployment_schedules(before["off"].id, [(CronSchedule(cron="0 12 * * *"), True)])
    schedules["off"]["active"], schedules["mistyped"]["activ"] = False, False
    after = deployer.deploy_schedules(schedules | {"never": {"cron": "0 0 31 2 *", "steps": STEPS}})
    assert deployer.list_scheduled_runs(after["odd"]) and not deployer.list_scheduled_runs(after["off"])
    assert deployer.timings["off"] == "paused in Prefect: cron 0 12 * * * (added in Prefect)"
    assert "`active: false` has paused" in deployer.notices[0]
    assert (
        "schedules.mistyped.activ" in deployer.timings["mistyped"]
        and "'0 0 31 2 *' matches no date" in deployer.timings["never"]
    )
    assert callable(prepare_flow(routine, "odd", tmp_path))
    with pytest.raises(UserError, match="unknown key"):
        prepare_flow(routine, "mistyped", tmp_path)


def test_retry_skips_finished_steps_and_collects_remaining_episodes(client, lab, monkeypatch):
    short_arguments = {"task": "valve", "settings": {"task.steps_per_episode": 2}}
    steps = [{"collect": short_arguments | {"episodes": count, "into": f"retried {count}"}} for count in (1, 4)]
    write_yaml(lab / "schedules.yaml", {"schedules": {"retried": {"every": "1d", "steps": steps}}})
    work = prepare_flow(routine, "retried", lab)
    (lab / "schedules.yaml").unlink()
    append, flow_run = Dataset.append, client.create_flow_run(routine)

    def append_then_fail(dataset, *args):
        append(dataset, *args)
        if len(dataset) == 3:
            raise RunStopped("A servo disconnected.")

    monkeypatch.setattr(Dataset, "append", append_then_fail)
    for expected_state in ("Failed", "Completed"):
        client.set_flow_run_state(flow_run.id, Pending(), force=True)
        routine.run_scheduled(work, client.read_flow_run(flow_run.id), Workspace(lab))
        assert client.read_flow_run(flow_run.id).state_name == expected_state
    assert [len(Workspace(lab).store.open(f"retried {count}")) for count in (1, 4)] == [1, 4]
    (run,) = TrackingClient(Workspace(lab)).repository.search_runs("params.into = 'retried 4'")
    assert [json.loads(dataset.profile)["episodes"] for dataset in get_dataset_inputs(run)] == [4]


def test_parse_form_values_strips_whitespace_and_drops_empty_fields():
    form = {
        "task": "valve\n",
        "init": "",
        "data": ["a\n", ""],
        "seed": 0,
        "settings": "td3.tau = 1e-3\r\n\nview=markers\n",
    }
    assert parse_form_values(form) == {
        "task": "valve",
        "data": ["a"],
        "seed": 0,
        "settings": {"td3.tau": 0.001, "view": "markers"},
    }


@given(st.lists(st.integers(0, 2000), min_size=1, unique=True), st.integers(0, 2000))
def test_only_newest_due_run_starts_and_only_within_delay_limit(ages_s, uptime_s):
    now = datetime(2027, 1, 1, tzinfo=UTC)
    due_runs = [
        SimpleNamespace(deployment_id=1, auto_scheduled=True, next_scheduled_start_time=now - timedelta(seconds=age_s))
        for age_s in ages_s
    ]
    missed_runs = find_missed_runs(due_runs, now - timedelta(seconds=uptime_s), now)
    started_ages_s = [age_s for age_s, run in zip(ages_s, due_runs, strict=True) if run not in missed_runs]
    assert started_ages_s == ([min(ages_s)] if min(ages_s) <= min(uptime_s, 300) else [])


@pytest.mark.usefixtures("prefect_server")
def test_routine_is_skipped_while_previous_run_holds_lock(tmp_path):
    write_yaml(tmp_path / "schedules.yaml", {"schedules": {"often": {"every": "1h", "steps": STEPS}}})
    with FileLock(Workspace(tmp_path).make_state_directory("schedules") / "often.lock"):
        assert routine("often", tmp_path, return_state=True).name == "Skipped"
    assert not (tmp_path / "datasets").exists()
