import json
import os
from dataclasses import dataclass

import hypothesis
import pytest
import torch
from support import TINY_SETTINGS

import griplab.flows  # noqa: F401 - disables telemetry before Prefect or MLflow is imported

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=30, database=None)
hypothesis.settings.load_profile("quick")
torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def state_directory(tmp_path_factory):
    """Redirect the emulator's EEPROM backups away from the home directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def prefect_server(tmp_path_factory):
    """One real Prefect server for every flow in this process and in the commands that it starts."""
    from prefect.settings import temporary_settings

    from griplab.flows.engine.client import flush_prefect
    from griplab.flows.servers.server import start_private_server

    with start_private_server(tmp_path_factory.mktemp("prefect")) as address, pytest.MonkeyPatch.context() as patch:
        address.server.wait_until_ready()
        patch.setenv("PREFECT_API_URL", address.api_url)
        patch.setenv("PREFECT_API_AUTH_STRING", address.auth_string)
        with temporary_settings({"api.url": address.api_url, "api.auth_string": address.auth_string}):
            yield address
            flush_prefect()


@pytest.fixture(scope="session")
def lab(prefect_server, tmp_path_factory):
    """A workspace shared by all tests, since creating an MLflow database takes seconds."""
    return tmp_path_factory.mktemp("the lab é")


@pytest.fixture(scope="session")
def trained(lab):
    """A short valve run in `lab`, with a world model and a dataset of the run's name."""
    from griplab.flows.train import train

    return train("valve", steps=90, settings=TINY_SETTINGS, workspace=lab)


@dataclass
class CommandOutput:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run a griplab command in this process: cli("runs", "--json", workspace=lab)."""
    from griplab.cli.main import run_command

    def run_cli(*arguments, workspace=None):
        if workspace:
            monkeypatch.setenv("GRIPLAB_WORKSPACE", os.fspath(workspace))
        capsys.readouterr()
        return CommandOutput(run_command([str(argument) for argument in arguments]), *capsys.readouterr())

    return run_cli
