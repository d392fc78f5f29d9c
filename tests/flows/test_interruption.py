"""Interrupt training processes with signals, and resume them."""

import os
import signal
import subprocess

import psutil
import pytest
import torch
from mlflow import MlflowClient
from support import GRIPLAB_COMMAND, TINY_SETTINGS, get_artifact_directory, to_set_options, wait_until

from griplab.components.learning.saving import read
from griplab.flows.train import resume, train
from griplab.flows.workspace import Workspace

STEPS = 400
SETTINGS = TINY_SETTINGS | {"evaluation.rounds": 4}


@pytest.fixture(scope="module")
def uninterrupted_run(lab):
    return train("valve", steps=STEPS, seed=11, settings=SETTINGS, workspace=lab)


def restore_sigint_handler():
    """A shell makes its background jobs ignore SIGINT, and their children inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_signaled_run_leaves_no_process_and_resumes_to_identical_weights(lab, uninterrupted_run, cli, signal_number):
    store = Workspace(lab).store
    existing_names = set(store.list_names())
    # Without a configured server, so that the command has to start and terminate its own.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_API")}
    command = [*GRIPLAB_COMMAND, "train", "valve", "--steps", str(STEPS), "--seed", "11", *to_set_options(SETTINGS)]
    with subprocess.Popen(
        command,
        cwd=lab,
        env=environment,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
        preexec_fn=restore_sigint_handler,
    ) as process:
        try:
            (name,) = wait_until(lambda: set(store.list_names()) - existing_names)
            wait_until(lambda: len(store.open(name)) >= 7)
            children = psutil.Process(process.pid).children(recursive=True)
            os.killpg(process.pid, signal_number)  # As a terminal does.
            error_output = process.communicate(timeout=120)[1]
        finally:
            process.kill()

    assert children
    if signal_number == signal.SIGKILL:
        wait_until(lambda: not any(map(is_alive, children)))
    else:
        assert not any(map(is_alive, children))
        assert process.returncode == 128 + signal_number
        assert f"griplab resume {name}" in error_output and "Traceback" not in error_output
    listed_run = cli("runs", "--json", workspace=lab).json["runs"][0]
    assert (listed_run["run"], listed_run["status"]) == (name, "KILLED")

    finished_episodes = store.open(name).read()
    resumed = resume(name, workspace=lab)
    assert (resumed.run_id, resumed.real_steps) == (listed_run["run_id"], STEPS)
    assert store.open(name).read(finished_episodes.numbers).digest == finished_episodes.digest
    assert resumed.robot_time_s == uninterrupted_run.robot_time_s
    policies = [
        read(get_artifact_directory(run) / "policy.safetensors", "policy").tensors
        for run in (resumed, uninterrupted_run)
    ]
    torch.testing.assert_close(*policies, atol=0, rtol=0)
    client = MlflowClient(resumed.tracking_uri)
    curves = [client.get_metric_history(run.run_id, "collect/return") for run in (resumed, uninterrupted_run)]
    assert [(point.step, point.value) for point in curves[0]] == [(point.step, point.value) for point in curves[1]]
