"""`RetryMiddleware`, alone and in a Prefect server whose database is locked by another writer."""

import sqlite3
import threading
from contextlib import closing, contextmanager

import httpx
import pytest
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient

from griplab.flows.servers import middleware


@contextmanager
def hold_write_lock(database_path, duration_s=0.5):
    with closing(sqlite3.connect(database_path, timeout=60, check_same_thread=False)) as writer:
        writer.execute("BEGIN IMMEDIATE")
        (commit_timer := threading.Timer(duration_s, writer.commit)).start()
        yield
        commit_timer.join()


def test_request_during_write_lock_takes_effect_once(prefect_server):
    database_path = prefect_server.server.directory / "prefect.db"
    with httpx.Client(
        base_url=prefect_server.api_url, auth=tuple(prefect_server.auth_string.split(":")), timeout=120
    ) as client:
        flow_id = client.post("flows/", json={"name": "retry"}).json()["id"]
        deployment_id = client.post("deployments/", json={"name": "form", "flow_id": flow_id}).json()["id"]

        def list_runs():
            return client.post("flow_runs/filter", json={"flows": {"id": {"any_": [flow_id]}}}).json()

        with hold_write_lock(database_path):
            assert (
                client.post(f"deployments/{deployment_id}/create_flow_run", json={"name": "from-form"}).status_code
                == 201
            )
        (run,) = list_runs()
        assert run["name"] == "from-form"
        with hold_write_lock(database_path):
            assert client.delete(f"flow_runs/{run['id']}").status_code == 204
        assert list_runs() == []


def test_503_is_returned_after_last_retry(monkeypatch):
    monkeypatch.setattr(middleware, "RETRY_DELAYS_S", (0, 0))
    response = TestClient(middleware.RetryMiddleware(PlainTextResponse("Busy.", 503))).post("/", content="a body")
    assert (response.status_code, response.text) == (503, "Busy.")


def test_other_errors_are_not_retried():
    requested_paths = []

    async def raise_error(scope, receive, send):
        requested_paths.append(scope["path"])
        raise KeyError("broken")

    with pytest.raises(KeyError):
        TestClient(middleware.RetryMiddleware(raise_error)).get("/runs")
    assert requested_paths == ["/runs"]
