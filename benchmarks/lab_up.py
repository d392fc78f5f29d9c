"""Measure `griplab up` with an emulated rig, and regenerate its screenshots: `python benchmarks/lab_up.py`.

Requires the dev extra and Chromium.
"""

import io
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median

from PIL import Image

from griplab.components.rig.emulator.server import Emulator

PROJECT_ROOT = Path(__file__).parents[1]
sys.path.append(str(PROJECT_ROOT / "tests"))

from support import GRIPLAB_COMMAND, TINY_SETTINGS, browser, to_set_options, wait_until  # noqa: E402
from support.processes import (  # noqa: E402
    BackgroundCommand,
    LabProcess,
    drop_model_settings,
    is_torque_on,
    start_emulated_rig,
    write_yaml,
)

IMAGE_DIRECTORY = PROJECT_ROOT / "docs" / "images"
COLLECT_ON_RIG = ("collect", "valve", "--rig", "rig.yaml")
HIDE_PATHS_SCRIPT = """() => document.querySelectorAll('body *').forEach(element => {
    if (!element.children.length && element.textContent.includes('file://')) element.style.visibility = 'hidden'
})"""


def report_idle_memory(up: LabProcess, label: str) -> None:
    """Print the total RSS of the process tree of `up`."""
    process_tree = [up.process, *up.process.children(recursive=True)]
    rss_mb = sum(process.memory_info().rss for process in process_tree) / 1e6
    print(f"Idle {label}: {rss_mb:.0f} MB resident in {len(process_tree)} processes", flush=True)


def train_example_runs(workspace: Path) -> list[dict]:
    """Train two short runs for the MLflow screenshots, and return their JSON results."""
    settings = to_set_options(drop_model_settings(TINY_SETTINGS) | {"evaluation.test_episodes": 10})
    results = []
    for seed, preset in enumerate(("dyna", "td3")):
        options = ("--preset", preset, "--seed", seed, "--steps", 120)
        with BackgroundCommand(workspace, "train", "valve", *options, *settings, "--json") as command:
            results.append(command.result())
    return results


def capture_screenshots(up: LabProcess, emulator: Emulator) -> None:
    """Capture MLflow, Prefect and the live page, and print the latency of their Cancel and Stop buttons."""
    runs, screenshot_times_s = train_example_runs(up.workspace), []
    with browser.open_browser_page() as page:
        browser.follow_links(page, up)

        def take_screenshot(name: str) -> None:
            page.wait_for_timeout(2000)
            page.evaluate(HIDE_PATHS_SCRIPT)
            image = Image.open(io.BytesIO(page.screenshot())).convert("RGB")
            image = image.quantize(256, Image.Quantize.FASTOCTREE, dither=Image.Dither.NONE)
            image.save(IMAGE_DIRECTORY / f"{name}.png", optimize=True)
            screenshot_times_s.append(time.monotonic())

        def report_stop_latency(button: str) -> None:
            wait_until(lambda: not is_torque_on(emulator))
            latency_s = time.monotonic() - screenshot_times_s[-1]  # The click directly follows the last screenshot.
            print(f"From just before the click on {button} to torque off: {latency_s:.1f} s", flush=True)

        mlflow_url = up.urls["mlflow"]
        browser.compare_two_runs(page, mlflow_url, [run["run"] for run in runs], "collect/return", take_screenshot)
        browser.play_video(page, f"{mlflow_url.partition('?')[0]}/{runs[0]['run_id']}", take_screenshot)
        flow_run_id = browser.start_and_cancel(page, up, emulator, "evening", take_screenshot)
        report_stop_latency("Cancel")
        up.wait_until(lambda: "Cancelled collect" in up.err and up.get_state(flow_run_id) == "Cancelled")

        with BackgroundCommand(up.workspace, *COLLECT_ON_RIG, "--episodes", 500, "--into", "live") as command:
            live_url = command.wait_until(lambda: re.search(r"Watch or stop it: (\S+)", command.err))[1]
            page.goto(live_url)
            page.locator("#episodes li").nth(4).wait_for()
            take_screenshot("live")
            page.get_by_role("button", name="Stop").click()
            report_stop_latency("Stop")


def report_lock_recovery_time(workspace: Path, emulator: Emulator) -> None:
    """Kill the run that holds the rig lock, and print the time until a queued run acquires it."""
    arguments = (*COLLECT_ON_RIG, "--episodes", 100000, "--into", "queued")
    with BackgroundCommand(workspace, *arguments) as lock_owner:
        lock_owner.wait_until(lambda: is_torque_on(emulator))
        with BackgroundCommand(workspace, *arguments) as queued_run:
            queued_run.wait_until(lambda: "Waiting for the rig" in queued_run.err)
            lock_owner.process.kill()
            kill_time_s = time.monotonic()
            queued_run.wait_until(lambda: "The rig is free" in queued_run.err)
            recovery_s = time.monotonic() - kill_time_s
            print(f"From SIGKILL of the lock owner until the next run acquires the rig: {recovery_s:.1f} s")


def report_startup_latency(up: LabProcess) -> None:
    """Print the time from requesting a flow run until it has validated its parameters and created its MLflow run."""
    client, deployment_id = up.mlflow, up.get_deployment("collect")["id"]

    def print_latency(origin: str, request_time_s: float) -> None:
        experiment_id = client.get_experiment_by_name("griplab").experiment_id
        latest_run = client.search_runs([experiment_id], max_results=1)[0]
        latency_s = latest_run.info.start_time / 1000 - request_time_s
        print(f"Startup latency from {origin}: {latency_s:.1f} s", flush=True)

    for _ in range(3):
        request_time_s, parameters = time.time(), {"task": "cube", "episodes": 1, "into": "timed"}
        flow_run = up.call_api(f"deployments/{deployment_id}/create_flow_run", {"parameters": parameters})
        up.wait_until(lambda flow_run=flow_run: up.get_state(flow_run["id"]) == "Completed")
        print_latency("Prefect", request_time_s)
    request_time_s = time.time()
    with BackgroundCommand(up.workspace, "collect", "cube", "--episodes", 1, "--into", "timed", "--json") as command:
        command.result()
    print_latency("the command line", request_time_s)


def report_release_time(workspace: Path) -> None:
    """Print the median wall time of `griplab rig release`."""
    durations_s = []
    for _ in range(5):
        start_s = time.monotonic()
        subprocess.run([*GRIPLAB_COMMAND, "rig", "release"], cwd=workspace, check=True, capture_output=True)
        durations_s.append(time.monotonic() - start_s)
    print(f"`rig release` takes {median(durations_s):.2f} s", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as directory, start_emulated_rig(Path(directory, "rig.yaml")) as emulator:
        workspace = Path(directory)
        with LabProcess(workspace) as up:
            print(up.urls)
            report_idle_memory(up, "after startup")
            capture_screenshots(up, emulator)  # Must be first: it requires that `collect` has no other flow run.
            report_startup_latency(up)
            report_release_time(workspace)
            report_lock_recovery_time(workspace, emulator)
            report_idle_memory(up, "after use")
            steps = [{"collect": {"task": "cube", "episodes": 1, "into": "often"}}]
            write_yaml(workspace / "schedules.yaml", {"schedules": {"often": {"every": "30s", "steps": steps}}})
            up.wait_until(lambda: "Started often" in up.err)
        time.sleep(60)
        with LabProcess(workspace) as up:
            up.wait_until(lambda: "Completed often" in up.err)
            state_counts = Counter(run["state_name"] for run in up.list_flow_runs(up.get_deployment("often")["id"]))
            print(f"A 30 s schedule, stopped during its first run and restarted after 60 s: {dict(state_counts)}")


if __name__ == "__main__":
    main()
