"""User actions in the Prefect and MLflow UIs, in headless Chromium.

`take_screenshot` is called with the name of each view.
"""

import re
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from playwright.sync_api import expect, sync_playwright

from support import wait_until
from support.processes import TIMEOUT_S, is_torque_on

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


@contextmanager
def open_browser_page(*flags):
    """Yield a page that resolves only loopback and `other.test`, which stands for another site."""
    resolver_rules = "--host-resolver-rules=MAP other.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", resolver_rules, *flags])
        context = browser.new_context(viewport={"width": 1440, "height": 720})
        context.set_default_timeout(TIMEOUT_S * 1000)
        page = context.new_page()
        expect.set_options(timeout=TIMEOUT_S * 1000)
        yield page


def follow_links(page, up):
    """Open the links that `griplab up` printed, so that the browser stores both keys."""
    for name in ("prefect", "mlflow"):
        page.goto(up.startup_output[name])


def open_page(page, url):
    """Open `url`, and wait until auth.js has repeated the navigation with the stored key."""
    page.goto(url, wait_until="commit")
    page.locator("script[data-key]:not([data-key=''])").wait_for(state="attached")


@contextmanager
def serve_recording(body=""):
    """Serve `body` on loopback. Yield the port and the list of received requests, as text."""
    requests = []

    class RecordingHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(f"{self.requestline}\n{self.headers}")
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(body.encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), RecordingHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port, requests
        finally:
            server.shutdown()


def compare_two_runs(page, table_url, names, metric, take_screenshot=lambda name: None):
    """Compare the runs `names` in MLflow's UI, and return the plotted values of `metric`."""
    open_page(page, table_url)
    expect(page.get_by_role("columnheader").filter(has_text="test/success_rate").first).to_be_visible()
    expect(page.get_by_text("Assistant").locator("visible=true")).to_have_count(0)
    for name in names:
        page.get_by_role("row").filter(has_text=name).locator(".ag-checkbox-input").check()
    take_screenshot("mlflow-runs")
    page.get_by_role("button", name="Compare", exact=True).click()
    page.get_by_role("link", name=metric, exact=True).click()
    expect(page.locator(".scatterlayer .js-line").nth(1)).to_be_attached()
    take_screenshot("mlflow-curves")
    return page.locator(".js-plotly-plot").first.evaluate("plot => plot.data.map(curve => curve.y)")


def play_video(page, run_url, take_screenshot=lambda name: None):
    """Open the evaluation video of the run at `run_url`, and wait until its frame changes."""
    open_page(page, run_url)
    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_text("test_episodes.gif").click()
    video = page.locator("img[src^='blob:'], img[src^='data:image/gif']").first
    wait_until(lambda: video.evaluate("image => image.naturalWidth"))
    first_frame = video.screenshot()
    wait_until(lambda: video.screenshot() != first_frame, "the video frame to change")
    take_screenshot("mlflow-video")


def start_and_cancel(page, up, emulator, dataset, take_screenshot=lambda name: None):
    """Start `collect` from Prefect's form, cancel it once the rig moves, and return the flow run ID."""
    deployment_id = up.get_deployment("collect")["id"]
    open_page(page, f"{up.urls['prefect']}/deployments/deployment/{deployment_id}/run")
    form_values = {"episodes": "100000", "into": dataset, "rig": "rig.yaml\n"}
    for label, value in form_values.items():
        page.get_by_label(re.compile(f"^{label}")).fill(value)
    settings = page.get_by_text("KEY=VALUE").locator("xpath=following::textarea[1]")  # Prefect gives it no label.
    settings.fill("task.steps_per_episode=2\n")
    take_screenshot("prefect-form")
    page.get_by_role("button", name="Submit").click()
    (run,) = wait_until(lambda: up.list_flow_runs(deployment_id))
    up.wait_until(lambda: is_torque_on(emulator) and list((up.workspace / "datasets" / dataset).glob("episodes-*")))
    open_page(page, f"{up.urls['prefect']}/runs/flow-run/{run['id']}")
    page.get_by_role("button", name="Open menu").first.click()
    page.get_by_role("menuitem", name="Cancel").click()
    take_screenshot("prefect-cancel")
    page.get_by_role("button", name="Cancel Flow Run").click()
    return run["id"]
