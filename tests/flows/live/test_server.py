"""The live page of a running `collect` flow, over HTTP and in a browser."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from contextvars import copy_context
from types import SimpleNamespace

import cv2
import httpx
import numpy as np
import pytest
from faulty_rig import FaultInjector
from playwright.sync_api import expect
from support import TIMEOUT_S, browser, build_problem, wait_until
from support.processes import is_torque_on, start_emulated_rig

from griplab.components.errors import RunStopped
from griplab.components.rig.driver import open_rig
from griplab.components.rig.protocol import RigFault
from griplab.components.tasks.catalog import open_environment
from griplab.components.tasks.rendering import MARKER_COLOR
from griplab.flows.collect import collect
from griplab.flows.live.server import LiveState, MonitoredEnvironment
from griplab.flows.workspace import Workspace

requires_browser = pytest.mark.skipif(not browser.CHROMIUM, reason="Chromium is not installed.")


def wait_for_link(capsys):
    return wait_until(lambda: re.search(r"Watch or stop it: (\S+)", capsys.readouterr().err))[1]


def send_stop(link):
    httpx.post(link.replace("/?", "/stop?"), follow_redirects=True)


def start_collect(pool, *args, **kwargs):
    return pool.submit(copy_context().run, collect, *args, **kwargs)


def fetch_picture(link):
    jpeg = httpx.get(link.replace("/?", "/picture?"), follow_redirects=True, timeout=TIMEOUT_S).content
    return cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB) if jpeg else None


@requires_browser
def test_page_shows_rig_state_and_stop_disables_torque(lab, tmp_path, capsys):
    def check_page_and_stop():
        link = wait_for_link(capsys)
        try:
            with browser.open_browser_page() as page:
                page.goto(link)
                expect(page.locator("#rate")).to_contain_text("of the last")
                expect(page.locator("#done")).to_contain_text("of 100,000")
                expect(page.locator("#temperatures li")).to_have_text([re.compile(r"\d+ °C")] * 4)
                expect(page.get_by_role("status")).to_have_text("valve, on hardware")
                wait_until(lambda: page.locator("#picture").evaluate("image => image.naturalWidth") == 640)
                assert (np.abs(fetch_picture(link).astype(int) - MARKER_COLOR).max(axis=-1) < 60).sum() > 50
                assert httpx.post(f"{page.url}stop").status_code == 401
                page.screenshot(path=tmp_path / "live.png")
                page.get_by_role("button", name="Stop").click()
                expect(page.get_by_role("status")).to_have_text("Stopped. This run turned torque off.")
                expect(page.locator("#result")).to_contain_text("stopped from its live page")
        except BaseException:
            send_stop(link)
            raise

    with start_emulated_rig(tmp_path / "rig.yaml") as emulator, ThreadPoolExecutor() as pool:
        browser_future, settings = pool.submit(check_page_and_stop), {"task.steps_per_episode": 2}
        with pytest.raises(RunStopped, match="stopped from its live page"):
            collect("valve", 100_000, "watched", rig=str(tmp_path / "rig.yaml"), settings=settings, workspace=lab)
        assert not is_torque_on(emulator)
        browser_future.result()
    assert len(Workspace(lab).store.open("watched")) >= 1


@pytest.mark.parametrize("task", ["cube", "turn"])
def test_page_renders_twin_and_stops_flow_in_worker_thread(lab, capsys, task):
    with ThreadPoolExecutor() as pool:
        future = start_collect(pool, task, 100_000, f"watched {task}", workspace=lab)
        link = wait_for_link(capsys)
        try:
            wait_until(lambda: fetch_picture(link) is not None)
            assert fetch_picture(link).shape == (360, 480, 3)
        finally:
            send_stop(link)
        with pytest.raises(RunStopped, match="stopped from its live page"):
            future.result(TIMEOUT_S)
    with pytest.raises(httpx.ConnectError):
        httpx.get(link)


def test_rendering_of_streaming_rig_waits_until_goals_are_sent():
    problem = build_problem("turn")
    environment = open_environment(problem)
    state = LiveState(
        "run", problem, "open", SimpleNamespace(spec=problem.rig.model_copy(update={"control_period_s": TIMEOUT_S}))
    )
    monitored = MonitoredEnvironment(environment, state)
    monitored.reset(np.random.default_rng(0), reseed=True)
    state.move_started.set()
    with ThreadPoolExecutor() as pool:
        future = pool.submit(state.render_jpeg)
        wait_until(lambda: not state.move_started.is_set())
        assert not wait([future], timeout=0.3).done
        monitored.step(np.zeros(problem.layout.action_size))
        assert future.result(TIMEOUT_S).startswith(b"\xff\xd8")


@requires_browser
def test_page_reports_cooling_connection_loss_and_release_failure(lab, tmp_path, capsys):
    with (
        start_emulated_rig(tmp_path / "rig.yaml") as emulator,
        ThreadPoolExecutor() as pool,
        browser.open_browser_page() as page,
    ):
        future = start_collect(pool, "valve", 100_000, "unplugged", rig=str(tmp_path / "rig.yaml"), workspace=lab)
        link, status, alert = wait_for_link(capsys), page.get_by_role("status"), page.locator("#alert")
        try:
            page.goto(link)
            expect(page.locator("#temperatures li")).to_have_count(4)
            emulator.inject_faults(room_c=50, heat=[2])
            expect(status).to_contain_text("cooling, with torque off")
            expect(page.locator("#messages")).to_contain_text("Torque is off until it cools")
            page.screenshot(path=tmp_path / "cooling.png")
            emulator.inject_faults(room_c=25)
            expect(status).not_to_contain_text("cooling")

            page.route(re.compile("/(state|stop)"), lambda route: None)  # These requests never get a response.
            page.get_by_role("button", name="Stop").click()
            expect(status).to_have_text("No connection to the run")
            expect(alert).to_contain_text("Stop was not confirmed")
            page.screenshot(path=tmp_path / "hung.png")
            page.unroute_all(behavior="ignoreErrors")
            expect(status).to_contain_text("valve, on")
        finally:
            emulator.inject_faults(unplugged=True)
            send_stop(link)
        expect(status).to_have_text("Stopped. Torque may still be on.")
        expect(alert).to_contain_text("Torque may still be on")
        page.screenshot(path=tmp_path / "unplugged.png")
        with pytest.raises(RunStopped):
            future.result(TIMEOUT_S)


@requires_browser
@pytest.mark.parametrize(
    ("fault", "expected_status", "expected_message"),
    [(None, "Finished", "1 episode"), (RigFault("Servo <b>2</b> is jammed."), "Failed", "Servo <b>2</b> is jammed.")],
)
def test_page_shows_rig_queue_and_final_status(lab, tmp_path, capsys, fault, expected_status, expected_message):
    injector, continue_event = FaultInjector(tmp_path, {"simulated": True}), threading.Event()
    injector.fault = lambda reset, move: fault if continue_event.wait(TIMEOUT_S) else None
    with ThreadPoolExecutor() as pool, browser.open_browser_page() as page:
        status = page.get_by_role("status")
        try:
            with closing(open_rig(injector.spec)):
                future = start_collect(pool, "valve", 1, f"queued {expected_status}", rig=injector.file, workspace=lab)
                page.goto(wait_for_link(capsys))
                expect(status).to_contain_text("Waiting for the rig: a program")
                page.screenshot(path=tmp_path / "queued.png")
            expect(status).to_have_text("valve, on a simulated rig")
        finally:
            continue_event.set()
        assert future.exception(TIMEOUT_S) is fault
        expect(status).to_have_text(f"{expected_status}. This run turned torque off.")
        expect(page.locator("#result")).to_contain_text(expected_message)
        expect(page.get_by_role("button", name="Stop")).to_be_disabled()
        page.screenshot(path=tmp_path / f"{expected_status}.png")
