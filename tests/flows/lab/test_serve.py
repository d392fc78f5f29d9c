"""End-to-end tests of one `griplab up` process with an emulated rig. They share it, and run in order."""

import re
import socket

import httpx
import psutil
import pytest
from playwright.sync_api import expect
from prefect.settings import PREFECT_API_URL, temporary_settings
from support import TIMEOUT_S, browser, wait_until
from support.processes import (
    SHORT_RUN_SETTINGS,
    BackgroundCommand,
    LabProcess,
    has_exited,
    is_torque_on,
    start_emulated_rig,
    write_yaml,
)

from griplab.flows.lab.routine import FLOWS
from griplab.flows.tracking.client import TrackingClient
from griplab.flows.workspace import Workspace

SHORT_EPISODE_SETTINGS = {"task.steps_per_episode": 3}
STEPS = [
    {"collect": {"task": "valve", "rig": "rig.yaml", "episodes": 3, "policy": "champion", "into": "nights"}},
    {"collect": {"task": "valve", "episodes": 2, "into": "simulated"}},
    {"train-offline": {"datasets": ["nights"], "updates": 20, "settings": SHORT_RUN_SETTINGS}},
    {"evaluate": {"episodes": 1}},
    {"promote": {"rig": "rig.yaml", "episodes": 1, "settings": SHORT_EPISODE_SETTINGS}},
]
for step in STEPS[:2]:
    step["collect"]["settings"] = SHORT_EPISODE_SETTINGS
requires_browser = pytest.mark.skipif(not browser.CHROMIUM, reason="Chromium is not installed.")


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return tmp_path_factory.mktemp("night lab é")


@pytest.fixture(scope="module")
def emulator(workspace):
    with start_emulated_rig(workspace / "rig.yaml") as emulator:
        yield emulator


@pytest.fixture(scope="module")
def proxy_environment():
    """Proxy variables for a port with no listener, so that any request routed through the proxy fails."""
    with socket.socket() as proxy:
        proxy.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        yield {"HTTP_PROXY": address, "http_proxy": address, "NO_PROXY": "", "no_proxy": ""}


@pytest.fixture(scope="module")
def up(workspace, emulator, proxy_environment):
    write_yaml(workspace / "schedules.yaml", {"schedules": {"nightly": {"every": "10s", "steps": STEPS}}})
    with LabProcess(workspace, environment=proxy_environment) as up:
        up.wait_until(lambda: "Started nightly" in up.err)
        schedule = up.get_deployment("nightly")
        up.call_api(
            f"deployments/{schedule['id']}/schedules/{schedule['schedules'][0]['id']}", {"active": False}, "PATCH"
        )
        yield up


@pytest.fixture(scope="module")
def scheduled_runs(up):
    """The MLflow runs of the schedule's first flow run, in step order."""
    up.wait_until(lambda: any(f"{state} nightly" in up.err for state in ("Completed", "Failed", "Crashed")))
    assert "Completed nightly" in up.err
    return up.mlflow.search_runs(["1"], "tags.schedule = 'nightly'", order_by=["start_time"])[: len(STEPS)]


@pytest.fixture(scope="module")
def page(up):
    with browser.open_browser_page() as page:
        browser.follow_links(page, up)
        yield page


def test_schedule_collects_trains_and_registers_policy(up, scheduled_runs, workspace):
    assert [(run.data.tags["stage"], run.data.tags["venue"], run.info.status) for run in scheduled_runs] == [
        ("collect", "hardware", "FINISHED"),
        ("collect", "twin", "FINISHED"),
        ("train-offline", "twin", "FINISHED"),
        ("evaluate", "twin", "FINISHED"),
        ("promote", "hardware", "FINISHED"),
    ]
    assert len(Workspace(workspace).store.open("nights")) >= 3
    champion = up.mlflow.get_model_version_by_alias("griplab-valve-paper-valve-real", "champion")
    assert champion.run_id == scheduled_runs[2].info.run_id
    assert {path.name for path in workspace.iterdir()} == {".griplab", "datasets", "rig.yaml", "schedules.yaml"}


def test_prefect_and_mlflow_runs_link_to_each_other(up, scheduled_runs):
    run = scheduled_runs[2]
    flow_run_id = run.data.tags["prefect.flow_run_id"]
    assert f"({up.urls['prefect']}/runs/flow-run/{flow_run_id})" in run.data.tags["mlflow.note.content"]
    assert up.call_api(f"flow_runs/{flow_run_id}")["name"] == run.info.run_name
    (link,) = up.call_api("artifacts/filter", {"artifacts": {"flow_run_id": {"any_": [flow_run_id]}}})
    assert f"{up.urls['mlflow'].partition('?')[0]}/{run.info.run_id}" in link["data"]


def test_all_form_fields_have_descriptions(up):
    for name in FLOWS:
        fields = up.get_deployment(name)["parameter_openapi_schema"]["properties"]
        assert fields and "workspace" not in fields
        assert all(field.get("description") for field in fields.values()), name


def test_requests_without_key_are_rejected(up):
    create_url = f"{up.urls['prefect']}/api/deployments/{up.get_deployment('train')['id']}/create_flow_run"
    delete_url = f"{up.urls['mlflow'].partition('/#')[0]}/api/2.0/mlflow/experiments/delete"
    for auth in (None, ("me", "wrong key")):
        assert httpx.post(create_url, json={}, auth=auth).status_code == 401
        assert httpx.post(delete_url, json={"experiment_id": "1"}, auth=auth).status_code == 401
    assert (up.workspace / ".griplab" / "key").stat().st_mode & 0o077 == 0
    assert up.startup_output["schedules"]["nightly"].endswith("(UTC); every 10 s")


@requires_browser
def test_mlflow_ui_compares_runs_and_plays_video(up, scheduled_runs, page):
    names = [run.info.run_name for run in scheduled_runs[:2]]
    curves = browser.compare_two_runs(page, up.urls["mlflow"], names, "collect/return")
    for run in scheduled_runs[:2]:
        logged_values = [point.value for point in up.mlflow.get_metric_history(run.info.run_id, "collect/return")]
        assert any(curve == pytest.approx(logged_values) for curve in curves)
    browser.play_video(page, f"{up.urls['mlflow'].partition('?')[0]}/{scheduled_runs[2].info.run_id}")


@requires_browser
def test_cross_origin_page_cannot_create_flow_run(up, page):
    deployment = up.get_deployment("train")["id"]
    # A body without a content type needs no CORS preflight, and Prefect parses it as JSON.
    post = "url => fetch(url, {method: 'POST', mode: 'no-cors', body: new Blob(['{}'])}).then(() => 'sent')"
    path = f"/api/deployments/{deployment}/create_flow_run"
    with browser.serve_recording() as (port, _):
        page.goto(f"http://127.0.0.1:{port}")
        with page.expect_response(f"**{path}") as response_info:
            page.evaluate(post, up.urls["prefect"] + path)
    assert response_info.value.status == 403
    for address in (up.urls["prefect"], up.urls["mlflow"]):  # DNS rebinding.
        assert page.goto(address.replace("127.0.0.1", "other.test")).status == 403
    assert up.list_flow_runs(deployment) == []
    assert page.goto(up.startup_output["prefect"]).headers["x-frame-options"] == "SAMEORIGIN"


@requires_browser
def test_external_link_authorizes_both_uis_without_leaking_key_to_other_ports(up, scheduled_runs, page):
    run, link = scheduled_runs[2].info, f'<a href="{up.startup_output["mlflow"]}">MLflow</a>'
    with page.context.browser.new_context() as context, browser.serve_recording(link) as (port, requests):
        context.set_default_timeout(TIMEOUT_S * 1000)
        page = context.new_page()
        other_url = f"http://127.0.0.1:{port}"
        page.context.add_cookies([{"name": "griplab-0123abcd", "value": up.startup_output["key"], "url": other_url}])
        page.goto(f"http://other.test:{port}")
        page.get_by_role("link").click()
        page.get_by_role("link", name=run.run_name).first.click()
        assert up.startup_output["key"] not in page.url and page.context.cookies() == []

        with page.expect_popup() as popup:  # This browser has never opened Prefect's printed link.
            page.get_by_role("link", name="This run in Prefect").click()
        prefect_page = popup.value
        expect(prefect_page.get_by_text(run.run_name).first).to_be_visible()
        prefect_page.reload(wait_until="commit")
        expect(prefect_page.get_by_text(run.run_name).first).to_be_visible()
        assert "key=" not in prefect_page.url
        open_socket = """url => new Promise(resolve => {
            Object.assign(new WebSocket(url, "prefect"), {onopen: () => resolve(true), onerror: () => resolve(false)});
        })"""
        assert prefect_page.evaluate(open_socket, up.urls["prefect"].replace("http", "ws") + "/api/events/out")

        page.get_by_role("tab", name="Artifacts").click()
        page.get_by_text("policy.safetensors").first.click()
        with page.expect_download() as download:
            page.locator("[data-component-id*='artifactview'][data-component-id*='337']").click()
        assert download.value.path().stat().st_size > 1000

        for source in (page, prefect_page):
            source.evaluate("url => fetch(url, {mode: 'no-cors', credentials: 'include'}).then(() => 0)", other_url)
            source.evaluate(
                "url => Object.assign(new Image(), {src: url}).decode().catch(() => 0)", f"{other_url}/image"
            )
            assert not source.evaluate(open_socket, other_url.replace("http", "ws"))
            source.goto(other_url)
            assert source.evaluate("localStorage.length") == 0
    assert len(requests) >= 9 and not re.search("[0-9a-f]{32}", "".join(requests))


def test_form_error_uses_field_names(up, scheduled_runs):
    flow_run_id = up.start_flow_run("train", steps=100, episodes=2)
    up.wait_until(lambda: "Give `steps` or `episodes`, not both." in up.read_log(flow_run_id))


@requires_browser
def test_cancelling_form_run_disables_torque(up, scheduled_runs, emulator, page, workspace):
    flow_run_id = browser.start_and_cancel(page, up, emulator, "from the form")
    up.wait_until(lambda: up.get_state(flow_run_id) == "Cancelled")
    assert not is_torque_on(emulator)
    (run,) = up.mlflow.search_runs(["1"], f"tags.`prefect.flow_run_id` = '{flow_run_id}'")
    assert run.info.status == "KILLED"
    assert Workspace(workspace).store.open("from the form").read().episodes.lengths.max() <= 2
    log = up.read_log(flow_run_id)
    assert "cancelled in Prefect" in log and "Retry" in log
    assert not any(text in log for text in ("Crash", "Traceback", "Finished in state"))


def test_pause_disables_torque_and_resume_continues_training_run(up, scheduled_runs, emulator, workspace):
    flow_run_id = up.start_flow_run("train", "my-try", rig="rig.yaml", steps=100000, settings=SHORT_RUN_SETTINGS)
    store = Workspace(workspace).store

    def search_runs():
        return up.mlflow.search_runs(["1"], f"tags.`prefect.flow_run_id` = '{flow_run_id}'")

    name = up.wait_until(search_runs)[0].info.run_name
    assert up.mlflow.search_runs(["1"], "attributes.run_name ILIKE '%my-try%'")[0].info.run_name == name
    assert TrackingClient(Workspace(workspace)).repository.find_run("my-try").info.run_name == name
    up.wait_until(lambda: name in store.list_names() and len(store.open(name)) and is_torque_on(emulator))
    up.call_api(f"flow_runs/{flow_run_id}/set_state", {"state": {"type": "PAUSED", "name": "Paused"}})
    up.wait_until(lambda: "Suspended train (my-try)" in up.err)
    assert not is_torque_on(emulator) and f"griplab resume {name}" in up.read_log(flow_run_id)

    stored_data = store.open(name).read()
    up.call_api(f"flow_runs/{flow_run_id}/resume", {})
    up.wait_until(lambda: len(store.open(name)) > len(stored_data.numbers) and is_torque_on(emulator))
    assert [run.info.run_name for run in search_runs()] == [name]
    assert store.open(name).read(stored_data.numbers).digest == stored_data.digest
    assert name in up.call_api(f"flow_runs/{flow_run_id}")["tags"]

    up.call_api(f"flow_runs/{flow_run_id}", method="DELETE")
    up.wait_until(lambda: search_runs()[0].info.status == "KILLED")
    assert not is_torque_on(emulator)


def test_cli_runs_queue_for_rig_and_can_be_cancelled_in_prefect(
    up, scheduled_runs, emulator, workspace, proxy_environment
):
    def start_collect(into):
        arguments = ("collect", "valve", "--rig", "rig.yaml", "--episodes", 100000, "--into", into)
        return BackgroundCommand(workspace, *arguments, environment=proxy_environment)

    def find_run(into):
        return next(iter(up.mlflow.search_runs(["1"], f"params.into = '{into}'")), None)

    with start_collect("first") as first, start_collect("second") as second:
        waiter = wait_until(
            lambda: next((command for command in (first, second) if "Waiting for the rig" in command.err), None)
        )
        holder = first if waiter is second else second
        holder_dataset, waiter_dataset = ("first", "second") if holder is first else ("second", "first")
        waiter.wait_until(lambda: f"run {wait_until(lambda: find_run(holder_dataset)).info.run_name}" in waiter.err)
        holder.wait_until(lambda: is_torque_on(emulator))
        holder.process.kill()
        waiter.wait_until(lambda: list((workspace / "datasets" / waiter_dataset).glob("episodes-*")))

        up.wait_until(lambda: find_run(holder_dataset).info.status == "KILLED")
        up.wait_until(lambda: up.get_state(find_run(holder_dataset).data.tags["prefect.flow_run_id"]) == "Crashed")

        flow_run_id = find_run(waiter_dataset).data.tags["prefect.flow_run_id"]
        up.call_api(f"flow_runs/{flow_run_id}/set_state", {"state": {"type": "CANCELLING"}})
        assert waiter.wait() == 1
        assert "cancelled in Prefect" in waiter.err and "Traceback" not in waiter.err
        assert up.get_state(flow_run_id) == "Cancelled"
        assert not is_torque_on(emulator)


def test_busy_port_and_second_instance_are_reported(up, cli, tmp_path, workspace):
    with socket.create_server(("127.0.0.1", 0)) as listener, temporary_settings(restore_defaults=[PREFECT_API_URL]):
        port = listener.getsockname()[1]
        busy = cli("up", "--prefect-port", 0, "--mlflow-port", port, workspace=tmp_path)
        second = cli("up", workspace=workspace)
    assert busy.status == 2 and f"port {port}" in busy.err and "--mlflow-port" in busy.err
    assert second.status == 2 and up.urls["prefect"] in second.err


def test_servers_listen_on_loopback_only_and_exit_with_parent(up, scheduled_runs):
    descendants = up.process.children(recursive=True)
    processes = (process for process in (up.process, *descendants) if not has_exited(process))
    connections = [connection for process in processes for connection in process.net_connections()]
    listeners = [connection for connection in connections if connection.status == psutil.CONN_LISTEN]
    assert {listener.laddr.ip for listener in listeners} == {"127.0.0.1"}
    up.process.terminate()
    assert up.wait() == 0
    wait_until(lambda: all(map(has_exited, descendants)), "the child processes to exit")
    assert "Traceback" not in up.err


def test_pause_survives_database_loss(tmp_path):
    schedules = {name: {"every": "100d", "steps": STEPS[1:2]} for name in ("paused", "active")}
    write_yaml(tmp_path / "schedules.yaml", {"schedules": schedules})
    with LabProcess(tmp_path) as first:
        assert all(timing.startswith("next on") for timing in first.startup_output["schedules"].values())
        deployment = first.get_deployment("paused")
        first.call_api(
            f"deployments/{deployment['id']}/schedules/{deployment['schedules'][0]['id']}", {"active": False}, "PATCH"
        )
    for path in tmp_path.glob(".griplab/prefect/prefect.db*"):
        path.unlink()
    with LabProcess(tmp_path) as second:
        assert second.startup_output["schedules"]["paused"].startswith("paused in Prefect")
        assert second.startup_output["schedules"]["active"].startswith("next on")
