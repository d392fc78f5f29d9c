"""Outages of the MLflow tracking server and the Prefect server during a run."""

import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit

import pytest
from prefect import get_client
from prefect.client.schemas.sorting import LogSort
from prefect.settings import temporary_settings
from support import wait_until
from support.processes import SHORT_RUN_SETTINGS, start_tracking_server, write_yaml

from griplab.components.store.dataset import Dataset
from griplab.flows.collect import collect
from griplab.flows.lab.routine import routine
from griplab.flows.promote import promote
from griplab.flows.tracking.artifacts import fetch_policy
from griplab.flows.tracking.client import TrackingClient
from griplab.flows.train import train
from griplab.flows.workspace import Workspace

SHORT_EPISODES = {"task.steps_per_episode": 2}


@pytest.fixture
def call_after_second_episode(monkeypatch):
    def register_callback(callback):
        append = Dataset.append

        def append_and_count(dataset, *args):
            result = append(dataset, *args)
            if len(dataset) == 2:
                callback()
            return result

        monkeypatch.setattr(Dataset, "append", append_and_count)

    return register_callback


def test_run_finishes_during_tracking_server_outage_and_is_logged_later(
    prefect_server, tmp_path, call_after_second_episode, cli
):
    (workspace := tmp_path / "bench").mkdir()
    with start_tracking_server(tmp_path / "server") as server:
        write_yaml(workspace / "mlflow.yaml", {"tracking_uri": server.url})
        call_after_second_episode(server.process.kill)
        result = train("valve", steps=21, settings=SHORT_RUN_SETTINGS, workspace=workspace)
        assert server.has_exited
        assert Workspace(workspace).store.open(result.dataset).read().episodes.steps == 21
        with get_client(sync_client=True) as client:
            wait_until(
                lambda: any(
                    "MLflow is unavailable" in line.message for line in client.read_logs(sort=LogSort.TIMESTAMP_DESC)
                )
            )
        output = cli("runs", workspace=workspace)
        assert output.status == 2 and "Cannot reach the tracking server" in output.err

        server.start()
        server.wait_until_ready()
        (row,) = cli("runs", "--json", workspace=workspace).json["runs"]
        assert (row["status"], row["mean_return"]) == ("FINISHED", result.mean_return)
        tracker = TrackingClient(Workspace(workspace))
        history = tracker.client.get_metric_history(result.run_id, "collect/return")
        assert sorted(point.step for point in history) == list(range(3, 22, 3))
        assert fetch_policy(tracker, tracker.repository.find_run(result.run)).problem.layout.task == "valve"
        assert not list((workspace / ".griplab" / "mlflow" / "outbox").iterdir())

        # A tracking server stores the artifacts, so these commands take different code paths than with SQLite.
        assert cli("export", result.run, tmp_path / "run.zip").status == 0
        assert cli("remove", result.run, "--yes", "--json").json["bytes"] > 100_000
        assert not list((tmp_path / "server").rglob("*.safetensors"))
        run_id = cli("import", tmp_path / "run.zip", "--json").json["run_id"]
        promote(result.run, episodes=1, settings=SHORT_EPISODES, workspace=workspace)
        assert tracker.repository.find_run("champion").info.run_id == run_id


class TcpProxy:
    """Forwards connections to `port` until it is closed, which simulates an outage of a shared server."""

    def __init__(self, port):
        self._sockets = [socket.create_server(("127.0.0.1", 0))]
        self.port = self._sockets[0].getsockname()[1]
        threading.Thread(target=self._accept, args=[port], daemon=True).start()

    def close(self):
        for connection in self._sockets:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            connection.close()

    def _accept(self, port):
        with suppress(OSError):
            while True:
                connections = self._sockets[0].accept()[0], socket.create_connection(("127.0.0.1", port))
                self._sockets += connections
                for pair in (connections, connections[::-1]):
                    threading.Thread(target=self._forward, args=pair, daemon=True).start()

    def _forward(self, source, target):
        with suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)


def test_schedule_finishes_during_prefect_outage_and_state_is_set_later(
    prefect_server, lab, call_after_second_episode, monkeypatch
):
    steps = [{"collect": {"task": "valve", "episodes": 4, "into": "offline", "settings": SHORT_EPISODES}}] * 2
    write_yaml(lab / "schedules.yaml", {"schedules": {"outage": {"every": "1d", "steps": steps}}})
    proxy = TcpProxy(urlsplit(prefect_server.api_url).port)
    call_after_second_episode(proxy.close)

    with temporary_settings({"api.url": f"http://127.0.0.1:{proxy.port}/api", "client.max_retries": 0}):
        results = routine("outage", workspace=lab)
    (lab / "schedules.yaml").unlink()
    assert [result.episodes for result in results] == [4, 4]
    assert len(Workspace(lab).store.open("offline")) == 8

    records = [TrackingClient(Workspace(lab)).repository.find_run(result.run_id) for result in results]
    assert [record.info.status for record in records] == ["FINISHED", "FINISHED"]
    with get_client(sync_client=True) as client:
        flow_run_id = records[0].data.tags["prefect.flow_run_id"]
        assert client.read_flow_run(flow_run_id).state_name == "Running"
        collect("valve", 1, "offline", settings=SHORT_EPISODES, workspace=lab)
        assert client.read_flow_run(flow_run_id).state_name == "Completed"
