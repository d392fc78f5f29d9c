"""Test helpers for background commands, `griplab up`, an emulated rig and a tracking server."""

import functools
import json
import os
import signal
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
import psutil
from mlflow import MlflowClient
from ruamel.yaml import YAML

from griplab.components.config import to_yaml
from griplab.components.rig.emulator.server import Emulator
from griplab.components.rig.spec import get_builtin_rig_path, load_rig
from griplab.flows.presets import NO_MODEL
from griplab.flows.tracking.config import TrackingConfig
from griplab.flows.tracking.server import create_mlflow_server
from griplab.flows.workspace import Workspace
from support import GRIPLAB_COMMAND, TIMEOUT_S, TINY_SETTINGS, wait_until

SHORT_RUN_SETTINGS = TINY_SETTINGS | {
    "exploration.warmup_steps": 8,
    "task.steps_per_episode": 3,
    "evaluation.rounds": 1,
    "evaluation.progress_episodes": 0,
}


def drop_model_settings(settings):
    """Return `settings` without the keys that would enable a world model in the td3 preset."""
    return {key: value for key, value in settings.items() if key not in NO_MODEL}


def write_yaml(path, content):
    YAML(typ="safe", pure=True).dump(content, path)
    return path


@contextmanager
def start_emulated_rig(path):
    """Run an emulated valve rig, and write its rig file to `path`."""
    with Emulator(load_rig(get_builtin_rig_path("valve")), fast=True, frame_width=640) as emulator:
        path.write_text(to_yaml(emulator.spec))
        yield emulator


def is_torque_on(emulator):
    return any(np.ravel(emulator.get_ground_truth()["torque_on"]))


class BackgroundCommand:
    """Runs `griplab` with `arguments` in a subprocess that has no Prefect server configured."""

    def __init__(self, workspace, *arguments, environment=None):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_API_")}
        self._stdout_file, self._stderr_file = (tempfile.NamedTemporaryFile("w+") for _ in range(2))  # noqa: SIM115
        self.process = psutil.Popen(
            [*GRIPLAB_COMMAND, *map(str, arguments)],
            cwd=workspace,
            env=inherited | {"GRIPLAB_WORKSPACE": str(workspace)} | (environment or {}),
            stdout=self._stdout_file,
            stderr=self._stderr_file,
            # A test runner in the background ignores SIGINT, and the child would inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            descendants = self.process.children(recursive=True)
            self.process.terminate()
            with suppress(psutil.TimeoutExpired):
                self.process.wait(60)
            for process in (self.process, *descendants):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        print(self.err)
        self._stdout_file.close()
        self._stderr_file.close()

    @property
    def out(self):
        return Path(self._stdout_file.name).read_text()

    @property
    def err(self):
        return Path(self._stderr_file.name).read_text()

    def wait(self):
        return self.process.wait(TIMEOUT_S)

    def result(self):
        """Wait for a successful exit, and return the JSON output."""
        assert self.wait() == 0, self.err
        return json.loads(self.out)

    def wait_until(self, condition):
        """Return the first true value of `condition`. Fail immediately if the command exits before that."""
        wait_until(lambda: condition() or self.process.poll() is not None)
        value = condition()
        assert value, self.err
        return value


class LabProcess(BackgroundCommand):
    """Runs `griplab up` on free ports, with clients for its two servers."""

    def __init__(self, workspace, **options):
        super().__init__(workspace, "up", "--prefect-port", 0, "--mlflow-port", 0, "--json", **options)
        self.workspace = workspace

    @functools.cached_property
    def startup_output(self):
        return json.loads(self.wait_until(lambda: self.out))

    @property
    def urls(self):
        """The printed URLs of the two UIs, without the key."""
        urls = {
            name: self.startup_output[name].replace(f"?key={self.startup_output['key']}", "")
            for name in ("prefect", "mlflow")
        }
        return {name: url.rstrip("/") for name, url in urls.items()}

    @property
    def mlflow(self):
        server_url = self.urls["mlflow"].partition("/#")[0].replace("//", f"//me:{self.startup_output['key']}@")
        return MlflowClient(server_url, server_url)

    def call_api(self, path, body=None, method=None):
        url, auth = f"{self.urls['prefect']}/api/{path}", ("me", self.startup_output["key"])
        response = httpx.request(method or ("GET" if body is None else "POST"), url, json=body, auth=auth, timeout=120)
        return response.raise_for_status().content and response.json()

    def start_flow_run(self, flow_name, name=None, **parameters):
        """Create a flow run as the deployment's form does, and return its ID."""
        body = {"parameters": parameters} | ({"name": name} if name else {})
        return self.call_api(f"deployments/{self.get_deployment(flow_name)['id']}/create_flow_run", body)["id"]

    def read_log(self, flow_run_id):
        lines = self.call_api("logs/filter", {"logs": {"flow_run_id": {"any_": [flow_run_id]}}})
        return "\n".join(line["message"] for line in lines)

    def get_deployment(self, name):
        return next(deployment for deployment in self.call_api("deployments/filter", {}) if deployment["name"] == name)

    def list_flow_runs(self, deployment_id):
        return self.call_api("flow_runs/filter", {"deployments": {"id": {"any_": [deployment_id]}}})

    def get_state(self, flow_run_id):
        return self.call_api(f"flow_runs/{flow_run_id}")["state_name"]


@contextmanager
def start_tracking_server(directory):
    """Run an external MLflow server that stores its database and uploaded artifacts in `directory`."""
    with create_mlflow_server(Workspace(directory), TrackingConfig(), 0) as server:
        server.start()
        server.wait_until_ready()
        yield server


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
