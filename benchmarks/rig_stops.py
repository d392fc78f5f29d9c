"""Measure the torque-off latency of four ways to stop real-time training: `python benchmarks/rig_stops.py`."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import httpx
from rig_runs import GRIPLAB_COMMAND, start_emulator

from griplab.flows.servers.server import start_private_server

SERVE_SCRIPT = "from griplab.flows.train import train; train.serve('stops')"
DEPLOYMENT_ROUTE = "/deployments/name/train/stops"
TIMEOUT_S = 180


def wait_until(condition: Callable[[], object], poll_interval_s: float = 0.01) -> float:
    """Return the seconds until `condition` is true. Raise TimeoutError after `TIMEOUT_S`."""
    start_s = time.monotonic()
    while not condition():
        if time.monotonic() - start_s >= TIMEOUT_S:
            raise TimeoutError(f"The condition is still false after {TIMEOUT_S} s.")
        time.sleep(poll_interval_s)
    return time.monotonic() - start_s


def report_stop_latency(label: str, emulator: httpx.Client, stop_run: Callable[[], object]) -> None:
    """Call `stop_run` once the rig has moved for 3 s, and print the time until all servos have torque off."""

    def is_torque_on() -> bool:
        return bool(emulator.get("/truth").json()["torque_on"])

    wait_until(is_torque_on)
    time.sleep(3)
    stop_run()
    print(f"{label}: torque off after {wait_until(lambda: not is_torque_on()):.2f} s", flush=True)


def measure_signal_stop(workspace: Path, emulator: httpx.Client, stop_signal: signal.Signals) -> None:
    """Start training, and send `stop_signal` to its process group."""
    command = [*GRIPLAB_COMMAND, "train", "valve", "--rig", "rig.yaml"]
    with subprocess.Popen(command, cwd=workspace, process_group=0, stderr=subprocess.DEVNULL) as process:
        try:
            report_stop_latency(stop_signal.name, emulator, lambda: os.killpg(process.pid, stop_signal))
            process.wait(60)
        finally:
            process.kill()


def measure_prefect_cancellation(workspace: Path, emulator: httpx.Client) -> None:
    """Start training from a deployment on a private Prefect server, and cancel it through the API."""
    (workspace / "prefect").mkdir()
    with start_private_server(workspace / "prefect") as address:
        address.server.wait_until_ready()
        environment = os.environ | {"PREFECT_API_URL": address.api_url, "PREFECT_API_AUTH_STRING": address.auth_string}
        api = httpx.Client(base_url=address.api_url, auth=tuple(address.auth_string.split(":", 1)), trust_env=False)
        command = [sys.executable, "-c", SERVE_SCRIPT]
        with subprocess.Popen(command, cwd=workspace, env=environment, stdout=subprocess.DEVNULL) as runner:
            try:
                wait_until(lambda: api.get(DEPLOYMENT_ROUTE).is_success, poll_interval_s=0.5)
                deployment_id = api.get(DEPLOYMENT_ROUTE).json()["id"]
                parameters = {"task": "valve", "rig": str(workspace / "rig.yaml"), "workspace": str(workspace)}
                response = api.post(f"/deployments/{deployment_id}/create_flow_run", json={"parameters": parameters})
                route, body = f"/flow_runs/{response.json()['id']}", {"state": {"type": "CANCELLING"}}
                report_stop_latency("Prefect cancel", emulator, lambda: api.post(f"{route}/set_state", json=body))
                wait_until(lambda: api.get(route).json()["state_type"] == "CANCELLED", poll_interval_s=0.5)
            finally:
                runner.terminate()


def main(workspace: Path) -> None:
    # A background job ignores SIGINT, and its children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with start_emulator(workspace, "valve") as startup_output:
        emulator = httpx.Client(base_url=startup_output["url"], trust_env=False)
        for stop_signal in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
            measure_signal_stop(workspace, emulator, stop_signal)
        measure_prefect_cancellation(workspace, emulator)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory))
