"""The replay and report pages inside MLflow's sandboxed artifact viewer."""

from playwright.sync_api import expect
from support.browser import open_browser_page

from griplab.flows.replay import replay
from griplab.flows.study.report import report
from griplab.flows.tracking.client import TrackingClient
from griplab.flows.tracking.config import TrackingConfig
from griplab.flows.tracking.server import create_mlflow_server
from griplab.flows.workspace import Workspace


def test_replay_and_report_work_in_mlflow_artifact_viewer(lab, trained):
    replay_result, report_result = replay(trained.dataset, "0-1", workspace=lab), report([trained.run], workspace=lab)
    tracker = TrackingClient(Workspace(lab))
    with create_mlflow_server(tracker.workspace, TrackingConfig(), 0) as server, open_browser_page() as page:
        server.start()
        server.wait_until_ready()

        def open_artifact(run, artifact):
            run_id = tracker.repository.find_run(run).info.run_id
            path = f"experiments/{tracker.experiment_id}/runs/{run_id}/artifacts/{artifact}"
            page.goto(f"{server.url}/#/{path}")
            return page.frame_locator("iframe.mlflow-html-iframe")

        frame = open_artifact(replay_result.run, "replay.html")
        frame.locator("#episodes button").nth(1).click()
        page.keyboard.press("ArrowRight")
        expect(frame.locator("#heading")).to_contain_text("Episode 1")
        expect(frame.locator("#position")).to_contain_text("Step 1 of")
        expect(frame.locator(".finger").first).to_be_visible()

        frame = open_artifact(report_result.run, "report/report.html")
        frame.get_by_text("scores.csv").click()
        expect(frame.locator("a[href]")).to_have_count(0)
        expect(frame.locator("#verdicts")).to_contain_text("Only dyna was scored")
        expect(frame.locator("img").first).to_have_js_property("naturalWidth", 1000)
