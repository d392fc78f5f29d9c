"""The live page: its state, its HTTP server, and the environment wrapper that updates it.

The server is a thread of the run's process. The run only stores references, and the server renders on request, so
the page costs nothing without a viewer.
"""

import asyncio
import logging
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any, Literal

import cv2
import numpy as np
import uvicorn
from rich.console import Console
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from ...components.rig.model_rendering import get_rig_renderer
from ...components.rig.model_spec import ModelRigSpec
from ...components.rig.protocol import Rig, do_nothing
from ...components.rig.queue import report_waiting
from ...components.signals import check_stop
from ...components.tasks.catalog import describe_backend, open_environment
from ...components.tasks.model_problem import ModelProblem
from ...components.tasks.problem import Problem
from ...components.tasks.rendering import render_camera_view, render_schematic
from ...components.tasks.rig_problem import RigProblem
from ...components.tasks.task_environment import RigEnvironment, StepResult, TaskEnvironment
from ..engine.supervisor import FlowSupervisor, StopReason, current_supervisor
from ..engine.tasks import log_to_prefect
from ..servers.keys import format_authorized_url, generate_key
from ..servers.middleware import AuthMiddleware
from ..servers.server import HOST

RECENT_EPISODE_COUNT = 20
RECENT_MESSAGE_COUNT = 5
STATIC_FILES = {
    "/": ("page.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
    "/page.css": ("page.css", "text/css"),
}
RESPONSE_HEADERS = {"Cache-Control": "no-store", "Content-Security-Policy": "default-src 'self'; img-src 'self' data:"}
CLOSE_TIMEOUT_S = 2
UPDATE_INTERVAL_S = 0.3
VIEWER_TIMEOUT_S = 2
"""A page that has not polled for this long counts as closed, and the run does not wait for it."""

logger = logging.getLogger("griplab")
_pages: dict[FlowSupervisor | None, LivePage] = {}
"""One page for each outermost flow run, so that a schedule's steps share a URL."""


@dataclass
class LiveState:
    """The state of one environment, as the live page shows it."""

    run_name: str
    problem: Problem
    connection: Literal["opening", "open", "closing", "closed", "failed"] = "opening"
    """`failed` means that the environment could not be opened."""
    rig: Rig | None = None
    """Set while the rig is open. None for a twin or a Gymnasium environment."""
    rig_holder: str | None = None
    """The holder of the rig's lock while this run waits for it."""
    step_result: StepResult | None = None
    move_count: int = 0
    """The number of resets and steps. The page requests a new image when it changes."""
    progress: tuple[str, float, float, str] | None = None
    """The arguments of the last `report_progress` call."""
    successes: deque[bool] = field(default_factory=lambda: deque(maxlen=RECENT_EPISODE_COUNT))
    move_started: threading.Event = field(default_factory=threading.Event)
    """With `model:`, set once the goals of a step are sent."""

    def to_json(self) -> dict[str, Any]:
        """Return the fields that page.js reads."""
        layout, step_result = self.problem.layout, self.step_result
        return {
            "run": self.run_name,
            "task": layout.task,
            "backend": describe_backend(self.problem.spec),
            "connection": self.connection,
            "rig_holder": self.rig_holder,
            "cooling": getattr(self.rig, "is_cooling", False),  # A custom driver does not report it.
            "picture": self.move_count if step_result and isinstance(self.problem, RigProblem) else None,
            "goal": _to_json_numbers(step_result.goal) if step_result else [],
            "progress": self.progress and dict(zip(("what", "done", "total", "note"), self.progress, strict=True)),
            "successes": list(self.successes) if layout.has_success else None,
            "temperatures": self._list_temperatures(step_result) if step_result else [],
        }

    def render_jpeg(self) -> bytes | None:
        """Render the camera frame with markers and goal, or else a schematic. Return None if there is no rig state."""
        if self.rig and isinstance(self.rig.spec, ModelRigSpec):
            # Rendering competes for the GIL, so it starts when the run has sent its goals and waits for the rig.
            self.move_started.clear()
            self.move_started.wait(2 * self.rig.spec.control_period_s)
        problem, step_result = self.problem, self.step_result
        if not (step_result and isinstance(problem, RigProblem)):
            return None
        image = render_camera_view(problem, step_result)
        if image is None:
            image = render_schematic(problem, step_result.observation, step_result.goal)
        return cv2.imencode(".jpg", cv2.cvtColor(image, cv2.COLOR_RGB2BGR))[1].tobytes()

    def _list_temperatures(self, step_result: StepResult) -> list[dict[str, str | float | None]]:
        if not isinstance(self.problem, RigProblem):
            return []
        temperatures_c = _to_json_numbers(step_result.sensors.get("servo_temperature_c", []))
        rig = self.problem.rig
        labels = rig.joint_names if isinstance(rig, ModelRigSpec) else [f"id {joint.id}" for joint in rig.joints]
        return [{"servo": label, "celsius": celsius} for label, celsius in zip(labels, temperatures_c, strict=False)]


def _to_json_numbers(values: Any) -> list[float | None]:
    """Flatten `values` and round them to one decimal. JSON has no NaN or infinity, so those become None."""
    return [round(float(value), 1) if np.isfinite(value) else None for value in np.ravel(values)]


class RunStatus(logging.Handler):
    """The state that lasts for the whole flow run. As a log handler, it keeps recent warnings, such as rig faults."""

    def __init__(self, supervisor: FlowSupervisor) -> None:
        super().__init__(logging.WARNING)
        self.release_errors: dict[str, str | None] = {}
        """For each rig that the run has closed, by name: why torque may still be on, or None if it is off."""
        self._supervisor = supervisor
        self._messages: deque[dict[str, str]] = deque(maxlen=RECENT_MESSAGE_COUNT)

    def emit(self, record: logging.LogRecord) -> None:
        # A background thread, such as the hardware monitor, has no current supervisor.
        if current_supervisor.get() in (self._supervisor, None):
            local_time = time.strftime("%H:%M:%S", time.localtime(record.created))
            self._messages.appendleft({"time": local_time, "text": record.getMessage()})

    def to_json(self) -> dict[str, Any]:
        """Return the fields that page.js reads."""
        final_status = self._supervisor.final_status  # Read first: once it is set, the other values are final.
        return {
            "result": final_status and final_status._asdict(),
            "stopping": self._supervisor.is_stopping,
            "release_errors": [error for error in list(self.release_errors.values()) if error],
            "messages": list(self._messages),
        }


class LivePage:
    """Serves `state` and `status` on a free loopback port until closed. The Stop button calls `on_stop`."""

    def __init__(self, state: LiveState, status: RunStatus, on_stop: Callable[[], None]) -> None:
        self.state, self.status, self._on_stop = state, status, on_stop
        self._viewer_deadline_s, self._result_sent = 0.0, threading.Event()
        # One key per page: the link may end up in a log file, and an open tab polls the port after the run has ended.
        page_key = generate_key()
        listener = socket.create_server((HOST, 0))
        self.authorized_url = format_authorized_url(f"http://{HOST}:{listener.getsockname()[1]}", page_key)
        routes = [Route(path, _get_static_file) for path in STATIC_FILES]
        routes += [Route("/state", self._get_state), Route("/picture", self._get_picture)]
        routes += [Route("/stop", self._handle_stop, methods=["POST"])]
        app = AuthMiddleware(Starlette(routes=routes), [page_key], static_paths=["/page.js", "/page.css"])
        # With these options, uvicorn changes neither the logging configuration nor the event loop policy.
        config = uvicorn.Config(app, loop="asyncio", ws="none", lifespan="off", log_config=None, access_log=False)
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=[[listener]], daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stop the server, after an open page has received the run's result."""
        self._result_sent.wait(max(0, self._viewer_deadline_s - time.monotonic()))
        self._server.should_exit = True
        self._thread.join(CLOSE_TIMEOUT_S)

    async def _get_state(self, request: Request) -> Response:
        # With `?wait`, the server sets the polling rate, because browsers throttle the timers of a hidden tab.
        if "wait" in request.query_params:
            self._viewer_deadline_s = time.monotonic() + VIEWER_TIMEOUT_S
            await asyncio.sleep(UPDATE_INTERVAL_S)
        snapshot = self.status.to_json() | self.state.to_json()
        if snapshot["result"]:
            self._result_sent.set()
        return JSONResponse(snapshot, headers=RESPONSE_HEADERS)

    def _get_picture(self, request: Request) -> Response:
        jpeg = self.state.render_jpeg()
        return Response(jpeg, 200 if jpeg else 204, RESPONSE_HEADERS, "image/jpeg")

    def _handle_stop(self, request: Request) -> Response:
        self._on_stop()
        return Response(status_code=204)


def _get_static_file(request: Request) -> Response:
    name, media_type = STATIC_FILES[request.url.path]
    return Response(files(__package__).joinpath(name).read_bytes(), headers=RESPONSE_HEADERS, media_type=media_type)


class MonitoredEnvironment:
    """Wraps `environment` to check for a stop request before each move, and to publish each result to `state`."""

    def __init__(self, environment: TaskEnvironment, state: LiveState) -> None:
        self._environment, self._live_state = environment, state
        self.problem, self.is_simulation = environment.problem, environment.is_simulation

    def reset(self, *args: Any, **kwargs: Any) -> StepResult:
        check_stop()
        return self._publish_result(self._environment.reset(*args, **kwargs))

    def step(self, action: np.ndarray, during_move: Callable[[], None] = do_nothing) -> StepResult:
        def notify_and_run_callback() -> None:
            self._live_state.move_started.set()
            during_move()

        check_stop()
        callback = notify_and_run_callback if self.problem.is_streaming else during_move
        step_result = self._environment.step(action, callback)
        if step_result.terminated or step_result.truncated:
            self._live_state.successes.append(bool(step_result.success))
        return self._publish_result(step_result)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._environment, name)

    def _publish_result(self, step_result: StepResult) -> StepResult:
        self._live_state.step_result = step_result
        self._live_state.move_count += 1
        return step_result


@contextmanager
def open_monitored_environment(problem: Problem, run_name: str) -> Iterator[TaskEnvironment]:
    """Open the environment of `problem`, show it on the live page as `run_name`, and close it on exit.

    Without a flow supervisor, as in a study's cell, there is no page.
    """
    supervisor = current_supervisor.get()
    if supervisor is None:
        with closing(open_environment(problem)) as environment:
            yield environment
        return
    state = LiveState(run_name, problem)
    page = _show_on_page(supervisor, state)  # First, so that Stop also works while the run waits for the rig.
    try:
        if isinstance(problem, ModelProblem) and not problem.rig.is_twin:
            get_rig_renderer(problem.rig)  # Fills the cache now, since that takes longer than a control period.
        with report_waiting(lambda holder: setattr(state, "rig_holder", holder)):
            environment = open_environment(problem)
    except BaseException:
        state.connection = "failed"
        raise
    try:
        state.connection = "open"
        if isinstance(environment, RigEnvironment) and not environment.rig.spec.is_twin:
            state.rig = environment.rig
        yield MonitoredEnvironment(environment, state)
    finally:
        _close_environment(environment, state, page.status)


def _show_on_page(supervisor: FlowSupervisor, state: LiveState) -> LivePage:
    """Show `state` on the page of `supervisor`. The first call starts the page and prints its link."""
    if supervisor not in _pages:
        status = RunStatus(supervisor)
        logger.addHandler(status)
        supervisor.exit_stack.callback(logger.removeHandler, status)
        page = _pages[supervisor] = LivePage(state, status, lambda: supervisor.request_stop(StopReason.BUTTON))
        supervisor.exit_stack.callback(lambda: _pages.pop(supervisor).close())
        message = f"Watch or stop it: {page.authorized_url}"
        Console(stderr=True, highlight=False).print(message, soft_wrap=True)
        log_to_prefect(message)  # The key permits no more than Cancel in Prefect does.
    _pages[supervisor].state = state
    return _pages[supervisor]


def _close_environment(environment: TaskEnvironment, state: LiveState, status: RunStatus) -> None:
    state.connection = "closing"
    release_error: str | None = "Torque may still be on: closing the rig was interrupted. Cut the power."
    try:
        environment.close()
        release_error = getattr(state.rig, "release_error", None)
    finally:
        if state.rig:
            status.release_errors[state.rig.spec.name] = release_error
        state.connection, state.rig = "closed", None


def report_progress(description: str, completed: float, total: float, note: str) -> None:
    """Show `completed` of `total` for the activity `description`, with `note`, if the run has a live page."""
    if page := _pages.get(current_supervisor.get()):
        page.state.progress = (description, completed, total, note)
