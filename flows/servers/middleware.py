"""ASGI middleware for authentication, for injecting auth.js into HTML pages, and for retries."""

import asyncio
import base64
import html
import json
import re
import secrets
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from http import HTTPStatus
from importlib.resources import files
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .keys import KEY_HEADER
from .server import LOOPBACK_NAMES

SCRIPT_PATH = "/griplab-auth.js"
"""Served as a file, because the live page's Content-Security-Policy forbids inline scripts."""
ENCODING_AND_CACHE_HEADERS = (b"accept-encoding", b"if-none-match", b"if-modified-since", b"range")
LEGACY_COOKIE = re.compile(r"griplab-[0-9a-f]{8}")
"""Versions up to 0.4.0 stored the key in a cookie, which browsers send to every port of a host."""
UNAUTHORIZED_MESSAGE = "This server requires a key. Open the link that griplab printed, including its ?key=... part."
RETRY_DELAYS_S = (0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 4)


class AuthMiddleware:
    """Accepts requests that carry one of `keys` in a header or in the query, and never in a cookie.

    Cross-origin requests and non-loopback hosts are always rejected. Prefect has no such check.

    Args:
        app: The application to protect.
        keys: The accepted keys, of which browsers store the first. If empty, no key is required.
        static_paths: Path prefixes whose GET requests need no key.
        get_peer_keys: Returns the key of each other server that the pages link to, by origin.
    """

    def __init__(
        self,
        app: ASGIApp,
        keys: Sequence[str],
        static_paths: Sequence[str] = (),
        get_peer_keys: Callable[[], Mapping[str, str]] = dict,
    ) -> None:
        self.app, self.keys, self.static_paths, self.get_peer_keys = app, keys, tuple(static_paths), get_peer_keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        request = HTTPConnection(scope)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                _add_security_headers(request, MutableHeaders(scope=message))
            await send(message)

        handler = self._select_handler(request)
        if scope["type"] == "websocket" and isinstance(handler, Response):
            return await send({"type": "websocket.close"})
        return await handler(scope, receive, send_with_headers)

    def _select_handler(self, request: HTTPConnection) -> ASGIApp:
        if not _is_same_origin(request):
            return PlainTextResponse("This server accepts only same-origin requests to a loopback host.", 403)
        if not self.keys:
            return self.app
        is_get, path = request.scope.get("method") == "GET", request.scope["path"]
        is_navigation = is_get and "text/html" in request.headers.get("accept", "")
        if is_get and path == SCRIPT_PATH:
            return _create_script_response()
        if self._has_key(request):
            return HeadInjector(self.app, self._format_authorized_script_tag(request)) if is_navigation else self.app
        if is_get and path.startswith(self.static_paths):
            return self.app
        if is_navigation:
            page = f"<!doctype html><title>griplab</title>{_format_script_tag()}<p>{UNAUTHORIZED_MESSAGE}"
            return HTMLResponse(page, 401)
        return PlainTextResponse(UNAUTHORIZED_MESSAGE, 401)

    def _has_key(self, request: HTTPConnection) -> bool:
        candidates = (request.headers.get(KEY_HEADER), request.query_params.get("key"), _parse_authorization(request))
        return any(_is_matching_key(candidate, key) for candidate in candidates for key in self.keys)

    def _format_authorized_script_tag(self, request: HTTPConnection) -> str:
        # Behind a tunnel that changes port numbers, a peer's origin may belong to another program.
        is_port_unchanged = request.url.port == request.scope["server"][1]
        return _format_script_tag(self.keys[0], self.get_peer_keys() if is_port_unchanged else {})


def _add_security_headers(request: HTTPConnection, headers: MutableHeaders) -> None:
    headers["X-Frame-Options"] = "SAMEORIGIN"  # Prevents clickjacking.
    headers["Referrer-Policy"] = "same-origin"
    for name in filter(LEGACY_COOKIE.fullmatch, request.cookies):
        headers.append("Set-Cookie", f"{name}=; Max-Age=0; Path=/")


def _is_same_origin(request: HTTPConnection) -> bool:
    """Check Origin against cross-site requests, and Host against DNS rebinding."""
    server_origin = f"http://{request.headers.get('host', '')}"
    is_loopback = urlsplit(server_origin).hostname in LOOPBACK_NAMES
    return is_loopback and request.headers.get("origin", server_origin) == server_origin


def _parse_authorization(request: HTTPConnection) -> str | None:
    """Return the bearer token (MLFLOW_TRACKING_TOKEN) or the Basic password (PREFECT_API_AUTH_STRING)."""
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return credentials
    try:
        return base64.b64decode(credentials).decode().rpartition(":")[2]
    except ValueError:
        return None


def _is_matching_key(candidate: str | None, key: str) -> bool:
    return secrets.compare_digest((candidate or "").encode(), key.encode())


def _create_script_response() -> Response:
    script = files(__package__).joinpath("auth.js").read_bytes()
    return Response(script, headers={"Cache-Control": "no-cache"}, media_type="text/javascript")


def _format_script_tag(key: str = "", peer_keys: Mapping[str, str] = {}) -> str:
    """Return the tag that loads auth.js with this server's `key` and the other servers' `peer_keys`, by origin."""
    peer_json = html.escape(json.dumps(dict(peer_keys)))
    return f'<script src="{SCRIPT_PATH}" data-key="{html.escape(key)}" data-peer-keys="{peer_json}"></script>'


class HeadInjector:
    """Inserts `markup` at the start of `<head>`. Downloads and other media types pass through unchanged."""

    def __init__(self, app: ASGIApp, markup: str) -> None:
        self.app, self.markup = app, markup.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        page_start: Message | None = None
        body = bytearray()

        async def send_injected(message: Message) -> None:
            nonlocal page_start
            if message["type"] == "http.response.start" and _is_page(MutableHeaders(scope=message)):
                page_start = message
            elif page_start is None:
                await send(message)
            else:
                body.extend(message.get("body", b""))
                if not message.get("more_body"):
                    await self._send_page(page_start, bytes(body), send)

        # Injection needs the complete, uncompressed page.
        headers = [(name, value) for name, value in scope["headers"] if name not in ENCODING_AND_CACHE_HEADERS]
        await self.app({**scope, "headers": headers}, receive, send_injected)

    async def _send_page(self, start: Message, body: bytes, send: Send) -> None:
        body = re.sub(rb"<head>", lambda match: match[0] + self.markup, body, count=1)
        MutableHeaders(scope=start).update({"Content-Length": str(len(body)), "Cache-Control": "no-store"})
        await send(start)
        await send({"type": "http.response.body", "body": body})


def _is_page(headers: MutableHeaders) -> bool:
    is_download = headers.get("content-disposition", "").startswith("attachment")
    return headers.get("content-type", "").startswith("text/html") and not is_download


class RetryMiddleware:
    """Retries a request that `app` answers with status 503, after each of `RETRY_DELAYS_S`.

    SQLite immediately fails a read transaction that upgrades to a write during another write, and Prefect responds
    with 503. Its Python client retries but its UI does not, so a Delete, which stops the robot, would be lost.
    """

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        request = _BufferedRequest(receive)
        for delay_s in RETRY_DELAYS_S:
            if await self._try_request(scope, request.create_receiver(), send):
                return None
            await asyncio.sleep(delay_s)
        return await self.app(scope, request.create_receiver(), send)

    async def _try_request(self, scope: Scope, receive: Receive, send: Send) -> bool:
        """Call the app, and return whether its response was sent. A 503 response is discarded."""
        is_busy = False

        async def send_unless_busy(message: Message) -> None:
            nonlocal is_busy
            is_busy = is_busy or message.get("status") == HTTPStatus.SERVICE_UNAVAILABLE
            if not is_busy:
                await send(message)

        try:
            await self.app(dict(scope), receive, send_unless_busy)  # Routing mutates the scope.
        except Exception:
            if not is_busy:  # Starlette re-raises an exception after it has sent the error response.
                raise
        return not is_busy


class _BufferedRequest:
    """Buffers the messages of a request, so that each attempt can receive them from the start."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._messages: list[Message] = []

    def create_receiver(self) -> Receive:
        buffered_messages = deque(self._messages)

        async def receive() -> Message:
            if buffered_messages:
                return buffered_messages.popleft()
            self._messages.append(message := await self._receive())
            return message

        return receive
