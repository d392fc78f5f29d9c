"""The ASGI applications that a `ServerProcess` serves.

They are built with private interfaces of Prefect and MLflow, whose public entry points accept no middleware.
"""

import os
import socket
import sys
import threading
import time
from importlib.resources import files

import uvicorn
from filelock import FileLock
from starlette.responses import HTMLResponse, PlainTextResponse
from starlette.routing import Mount, Route
from starlette.types import ASGIApp

from ..workspace import Workspace
from .keys import KEY_VARIABLE, derive_key
from .middleware import AuthMiddleware, RetryMiddleware
from .server import is_serving, read_addresses

SHUTDOWN_TIMEOUT_S = 2
STATIC_PATHS = {"mlflow": ["/static-files/"], "prefect": ["/v2/assets/", "/v2/fonts/", "/v2/ico/"]}
"""The scripts, styles and fonts of the two UIs, which a browser requests without the key."""
# MLflow has no setting for this: on loopback its UI always offers the assistant, and opens it on the first visit.
HIDE_ASSISTANT_HTML = """
<style>[data-assistant-ui] { display: none !important }</style>
<script>
localStorage.setItem("mlflow.assistant.fab.autoOpenedOnFirstLoad_v1", "true");
localStorage.setItem("mlflow.assistant.panelOpen_v1", "false");
</script>
"""


def serve_app(kind: str, listener: socket.socket) -> None:
    """Serve the application for the `ServerKind` `kind` on `listener` until the parent closes stdin."""
    app = _create_mlflow_app() if kind == "mlflow" else _create_prefect_app(is_private=kind == "private-prefect")
    key = os.environ.pop(KEY_VARIABLE, "")
    keys = [derive_key(key, kind), key] if key else []  # A browser stores only this server's derived key.
    app_with_auth = AuthMiddleware(app, keys, STATIC_PATHS.get(kind, ()), lambda: _get_peer_keys(kind, key))
    config = uvicorn.Config(app_with_auth, log_level="warning", timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_S)
    server = uvicorn.Server(config)
    # Two servers that create the same database concurrently both fail.
    lock = FileLock("start.lock", thread_local=False)
    lock.acquire()

    def monitor_lifecycle() -> None:
        while not server.started:
            time.sleep(0.05)
        lock.release()
        os.read(sys.stdin.fileno(), 1)
        server.should_exit = True

    threading.Thread(target=monitor_lifecycle, daemon=True).start()
    server.run(sockets=[listener])


def _get_peer_keys(kind: str, key: str) -> dict[str, str]:
    workspace = Workspace()
    origins = read_addresses(workspace).model_dump(exclude={kind}, exclude_none=True) if is_serving(workspace) else {}
    return {origin: derive_key(key, peer_kind) for peer_kind, origin in origins.items()}


def _create_prefect_app(is_private: bool) -> ASGIApp:
    from prefect.server.api.server import create_app

    return RetryMiddleware(create_app(ephemeral=is_private, final=True))


def _create_mlflow_app() -> ASGIApp:
    from mlflow.server.fastapi_app import create_fastapi_app

    app = create_fastapi_app()
    # MLflow's chat assistant discovers language models automatically, and would send run data to them.
    app.router.routes.insert(
        0, Mount("/ajax-api/3.0/mlflow/assistant", PlainTextResponse("The assistant is disabled.", 404))
    )
    index_html = files("mlflow.server").joinpath("js/build/index.html").read_text(encoding="utf-8")
    index_html = index_html.replace("</head>", f"{HIDE_ASSISTANT_HTML}</head>")
    app.router.routes.insert(0, Route("/", lambda request: HTMLResponse(index_html)))
    return app
