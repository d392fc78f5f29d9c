"""Parameter validation, task states, logs and stop requests of a flow run."""

import threading
import time
from dataclasses import dataclass

import pytest
from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter, LogFilter
from prefect.runtime import flow_run
from prefect.settings import PREFECT_API_URL, temporary_settings
from prefect.states import Cancelling, Paused
from support import TIMEOUT_S, wait_until

from griplab.components.errors import RunStopped, UserError
from griplab.flows.engine.client import flush_prefect
from griplab.flows.engine.flow import flow, validate_parameters
from griplab.flows.engine.tasks import as_task, log_to_prefect
from griplab.flows.parameters import CollectParameters, Count, FlowParameters, WorkspaceDirectory
from griplab.flows.workspace import Workspace


@dataclass(frozen=True)
class ExampleParameters(FlowParameters):
    """Run the test's action."""

    times: Count = 1
    """A parameter with a lower bound."""
    workspace: WorkspaceDirectory = None


def create_flow(action, flow_run_ids):
    @flow(ExampleParameters)
    def run_example(parameters):
        def run_action():
            flow_run_ids.append(flow_run.id)
            return action()

        return run_action

    return run_example


@pytest.fixture
def client(prefect_server):
    with get_client(sync_client=True) as client:
        yield client


def read_log(client, flow_run_id):
    flush_prefect()
    return "\n".join(line.message for line in client.read_logs(LogFilter(flow_run_id={"any_": [flow_run_id]})))


def test_flow_run_records_task_names_dependencies_and_summary(client, tmp_path):
    class ScoredResult:
        summary = "19/20 solved"

    def run_stages():
        as_task(log_to_prefect, name="Fit {model}")("loss 0.5")
        as_task(log_to_prefect, name="Imagine")("1000 rollouts")
        as_task(log_to_prefect, name="Report", after=["Fit {model}"])("done")
        return ScoredResult()

    flow_run_ids = []
    assert isinstance(create_flow(run_stages, flow_run_ids)(workspace=tmp_path), ScoredResult)
    log = read_log(client, flow_run_ids[0])
    assert "loss 0.5" in log and log.endswith("19/20 solved") and "Finished in state" not in log
    assert client.read_flow_run(flow_run_ids[0]).state.message == "19/20 solved"

    def read_dependencies():
        tasks = client.read_task_runs(flow_run_filter=FlowRunFilter(id={"any_": flow_run_ids}))
        names = {task.id: task.name for task in tasks if task.state and task.state.is_completed()}
        return {
            names.get(task.id): [names.get(upstream.id) for upstream in task.task_inputs.get("wait_for", [])]
            for task in tasks
        }

    wait_until(lambda: len(read_dependencies().keys() - {None}) == 3)
    assert read_dependencies() == {"Fit {model}": [], "Imagine": ["Fit {model}"], "Report": ["Fit {model}"]}


STOP_REQUESTS = {
    "cancelled": lambda client, run_id: client.set_flow_run_state(run_id, Cancelling()),
    "paused": lambda client, run_id: client.set_flow_run_state(run_id, Paused()),
    "deleted": lambda client, run_id: client.delete_flow_run(run_id),
}


@pytest.mark.parametrize("stop_kind", STOP_REQUESTS)
def test_stop_request_interrupts_work_and_reports_resume_hint(client, tmp_path, stop_kind):
    cleanup_done, flow_run_ids = threading.Event(), []

    @as_task
    def move_until_stopped():
        try:
            STOP_REQUESTS[stop_kind](client, flow_run_ids[0])
            time.sleep(TIMEOUT_S)
        except BaseException as error:
            error.add_note("Continue with: griplab resume it")
            raise
        finally:
            cleanup_done.set()

    with pytest.raises(RunStopped, match=f"was {stop_kind} in Prefect.\nContinue with"):
        create_flow(move_until_stopped, flow_run_ids)(workspace=tmp_path)
    assert cleanup_done.is_set()
    if stop_kind != "deleted":
        log = read_log(client, flow_run_ids[0])
        assert client.read_flow_run(flow_run_ids[0]).state_name == "Cancelled"
        assert "griplab resume it" in log and "Crash" not in log and "Traceback" not in log


def test_invalid_form_value_becomes_state_message_without_traceback(client, tmp_path):
    example_flow = create_flow(None, [])
    deployed_run = client.create_flow_run(example_flow, parameters={"times": 0, "tims": 1})
    example_flow.run_scheduled(lambda: example_flow(times=0), deployed_run, Workspace(tmp_path))
    state = client.read_flow_run(deployed_run.id).state
    assert state.is_failed() and state.message.startswith("times: must be at least 1")
    log = read_log(client, deployed_run.id)
    assert log.endswith(state.message) and "Traceback" not in log


def test_validate_parameters_reports_all_errors():
    with pytest.raises(UserError) as error_info:
        validate_parameters(CollectParameters, episodes=0, seed=-1, rgi="demo")
    lines = str(error_info.value).splitlines()
    assert lines[0] == "Unknown parameter 'rgi'. Did you mean 'rig'?"
    assert "task is missing. Add this required key." in lines
    assert "episodes: must be at least 1 (got 0). Increase it." in lines
    assert "seed: must be at least 0 (got -1). Increase it." in lines


def test_corrupt_database_error_names_file_to_delete(tmp_path):
    (Workspace(tmp_path).make_state_directory("prefect") / "prefect.db").write_bytes(
        b"SQLite format 3\0" + bytes(range(256)) * 20
    )
    with (
        temporary_settings(restore_defaults=[PREFECT_API_URL]),
        pytest.raises(UserError, match=r"corrupt.*delete .*prefect\.db"),
    ):
        create_flow(None, [])(workspace=tmp_path)
