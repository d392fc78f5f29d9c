"""Access keys and `AuthMiddleware`."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.responses import HTMLResponse, PlainTextResponse
from starlette.testclient import TestClient, WebSocketDisconnect

from griplab.flows.servers.keys import KEY_HEADER, derive_key, format_authorized_url, generate_key, get_workspace_key
from griplab.flows.servers.middleware import AuthMiddleware
from griplab.flows.workspace import Workspace

KEY = generate_key()


def create_client(address="http://127.0.0.1:4200"):
    return TestClient(AuthMiddleware(PlainTextResponse("protected"), [KEY]), address)


@pytest.mark.parametrize("address", ["http://127.0.0.1:4200", "http://localhost:9999"], ids=["direct", "tunnel"])
def test_key_is_accepted_in_query_or_header_without_setting_cookie(address):
    client = create_client(address)
    assert client.get(format_authorized_url(address, KEY)).text == "protected"
    assert not client.cookies and client.get("/runs").status_code == 401
    assert client.post("/runs", headers={"Origin": address, KEY_HEADER: KEY}).text == "protected"
    assert client.post("/runs", headers={"Origin": "http://127.0.0.1:8888", KEY_HEADER: KEY}).status_code == 403


def test_legacy_cookie_is_rejected_and_expired():
    name = f"griplab-{derive_key(KEY, 'cookie')[:8]}"
    response = create_client().get("/", headers={"Cookie": f"{name}={KEY}; other=1"})
    assert (response.status_code, response.headers.get_list("set-cookie")) == (401, [f"{name}=; Max-Age=0; Path=/"])


def test_only_get_requests_for_static_files_need_no_key():
    client = TestClient(AuthMiddleware(PlainTextResponse("protected"), [KEY], ["/assets/"]), "http://127.0.0.1:4200")
    responses = (client.get("/assets/a.js"), client.post("/assets/a.js"), client.get("/api/assets/a.js"))
    assert [response.status_code for response in responses] == [200, 401, 401]


def test_keys_are_injected_only_into_authorized_pages():
    def get_page(response_headers=None, **request_headers):
        page = HTMLResponse("<html><head></head></html>", headers=response_headers)
        app = AuthMiddleware(page, [KEY], ["/"], lambda: {"http://127.0.0.1:5000": "peer-secret"})
        client = TestClient(app, "http://127.0.0.1:4200")
        return client.get("/", headers={"Accept": "text/html", KEY_HEADER: KEY} | request_headers).text

    assert KEY in get_page() and "peer-secret" in get_page()
    assert "peer-secret" not in get_page(Host="127.0.0.1:9999")
    assert (
        get_page({"Content-Disposition": "attachment"}) == get_page(**{KEY_HEADER: ""}) == "<html><head></head></html>"
    )


def test_key_is_accepted_as_basic_password_or_bearer_token():
    assert create_client().get("/", auth=("anyone", KEY)).text == "protected"
    assert create_client().get("/", headers={"Authorization": f"Bearer {KEY}"}).text == "protected"


@given(st.text(), st.text(st.characters(min_codepoint=33, max_codepoint=126)))
def test_invalid_credentials_are_rejected(query_key, credentials):
    response = create_client().get("/", params={"key": query_key}, headers={"Authorization": f"Basic {credentials}"})
    assert response.status_code == 401


def test_websocket_requires_key():
    with pytest.raises(WebSocketDisconnect), create_client().websocket_connect("ws://127.0.0.1:4200/api/events/in"):
        pass


def test_workspace_key_persists_and_file_mode_is_restored(tmp_path):
    key, path = get_workspace_key(Workspace(tmp_path)), tmp_path / ".griplab" / "key"
    path.chmod(0o644)
    assert get_workspace_key(Workspace(tmp_path)) == key and len(key) == 32
    assert path.stat().st_mode & 0o777 == 0o600
