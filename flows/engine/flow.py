"""Prefect flows that validate their parameters first, need no server setup, and survive a server outage."""

import functools
import inspect
import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

import httpx
from prefect import Flow, get_client, get_run_logger
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext
from prefect.exceptions import Abort, ObjectNotFound, Pause, TerminationSignal
from prefect.settings import get_current_settings
from prefect.states import Cancelled, Completed, Failed, State, Suspended
from pydantic import TypeAdapter, ValidationError

from ...components.errors import RunStopped, UserError, suggest_choice
from ...components.hints import collect_notes, list_exception_chain
from ...components.signals import check_stop, get_signal_number, guard_stop, resend_swallowed_signals
from ...components.user_code import describe_error
from ...components.violations import describe_violations
from ..servers.server import diagnose_prefect_failure
from ..workspace import Workspace
from .client import FlowStateRecord, connect_to_prefect, flush_logs, get_connection_error, reconcile_flow_runs
from .internals import run_flow_engine
from .supervisor import FinalStatus, FlowSupervisor, StopReason, current_supervisor
from .tasks import forward_logs_to_prefect, link_tasks, log_to_prefect

type Work[R] = Callable[[], R]
"""The deferred body that a flow function returns after validation. A flow has no side effects until it is called."""

logger = logging.getLogger("griplab")
_pending_call: ContextVar[FlowCall | None] = ContextVar("pending_call", default=None)


class GriplabFlow[**P, R](Flow[P, R]):
    """A flow that reports invalid input before it connects to a server or records a run.

    Args:
        parameters_class: The dataclass that defines the flow's signature and description.
        function: Validates an instance of `parameters_class` and returns the work. Its name is the flow's name.
    """

    def __init__(self, parameters_class: Any, function: Callable[[Any], Work[R]]) -> None:
        @functools.wraps(function)
        def run_body(*args: Any, **kwargs: Any) -> Any:
            return _run_flow_body(parameters_class, function, args, kwargs)

        run_body.__doc__ = parameters_class.__doc__
        run_body.__signature__ = inspect.signature(parameters_class)  # type: ignore[attr-defined]
        name = function.__name__.strip("_").replace("_", "-")
        super().__init__(run_body, name=name, persist_result=False, validate_parameters=False)
        self.parameters_class, self.function = parameters_class, function

    def __call__(  # type: ignore[override]  # Prefect's overloads cannot be written for a subclass.
        self, *args: Any, return_state: bool = False, wait_for: Any = None, **kwargs: Any
    ) -> Any:
        parameters = validate_parameters(self.parameters_class, *args, **kwargs)
        with guard_stop():  # Validation imports custom code, which may replace the signal handlers.
            work = self.function(parameters)
        return self.run(work, vars(parameters), return_state, wait_for)

    def run(self, work: Work[Any], arguments: dict[str, Any], return_state: bool = False, wait_for: Any = None) -> Any:
        """Execute `work` in a new flow run that records `arguments`. Return its result, or its state on request."""
        is_nested = current_supervisor.get() is not None
        call = FlowCall(work, Workspace(arguments.get("workspace")))
        if is_nested and get_connection_error():
            logger.warning("The Prefect server is unreachable. Running %s without a flow run.", self.name)
            return work()
        with ExitStack() as stack:
            if not is_nested:
                is_shared_server = bool(get_current_settings().api.url)
                stack.enter_context(connect_to_prefect(call.workspace))
                reconcile_flow_runs(call.workspace, is_shared_server)
            state = self._run_in_engine(call, parameters=arguments, wait_for=wait_for)
        if return_state:
            return state
        if call.error:
            raise call.error
        return call.result if call.state else state.result()

    def run_scheduled(
        self, work: Work[Any], flow_run: FlowRun, workspace: Workspace, failure_delay_s: float = 0
    ) -> None:
        """Execute `work` in `flow_run`, which a deployment created. See `FlowCall` for `failure_delay_s`."""
        # Prefect binds these to the signature, and would report a missing or unknown name with a traceback.
        names = inspect.signature(self.parameters_class).parameters
        arguments = {name: flow_run.parameters.get(name) for name in names}
        call = FlowCall(work, workspace, is_deployed=True, failure_delay_s=failure_delay_s)
        self._run_in_engine(call, parameters=arguments, flow_run=flow_run)

    def _run_in_engine(self, call: FlowCall, **engine_options: Any) -> State:
        token, is_delivered = _pending_call.set(call), False
        try:
            state = run_flow_engine(self, **engine_options)
            is_delivered = True
            return state
        except (httpx.HTTPError, Abort, Pause, ObjectNotFound) as error:
            if call.state is None:
                if interruption := next(filter(get_signal_number, list_exception_chain(error)), None):
                    raise interruption from None  # Prefect failed to report it to the server.
                diagnose_prefect_failure(call.workspace)
                raise RunStopped(f"The Prefect server did not start the flow {self.name}: {error}") from None
            if isinstance(error, httpx.HTTPError):
                logger.warning(
                    "The Prefect server is unreachable. The next command will send the final state of %s.", self.name
                )
            return call.state
        finally:
            _pending_call.reset(token)
            if call.state_record:
                call.state_record.release(is_delivered)


def flow[**P, Parameters, R](
    parameters_class: Callable[P, Parameters],
) -> Callable[[Callable[[Parameters], Work[R]]], GriplabFlow[P, R]]:
    """Decorate a function that takes a `parameters_class` instance. The flow takes that dataclass's arguments."""
    return lambda function: GriplabFlow(parameters_class, function)


def prepare_flow[R](target_flow: GriplabFlow[..., R], /, *args: Any, **kwargs: Any) -> Work[R]:
    """Validate the arguments of `target_flow` and return its work, which creates no flow run."""
    return target_flow.function(validate_parameters(target_flow.parameters_class, *args, **kwargs))


def validate_parameters(parameters_class: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Build the dataclass `parameters_class` from `args` and `kwargs`.

    Raises:
        UserError: With one line for each unknown, missing or invalid parameter.
    """
    signature = inspect.signature(parameters_class)
    messages = [
        f"Unknown parameter {name!r}. {suggest_choice(name, signature.parameters)}"
        for name in sorted(kwargs.keys() - signature.parameters.keys())
    ]
    known_kwargs = {name: value for name, value in kwargs.items() if name in signature.parameters}
    arguments = signature.bind_partial(*args, **known_kwargs).arguments
    try:
        parameters = TypeAdapter(parameters_class).validate_python(arguments)
    except ValidationError as error:
        messages += describe_violations(parameters_class, error)
    if messages:
        raise UserError("\n".join(messages))
    return parameters


def _run_flow_body(
    parameters_class: Any, function: Callable[[Any], Work[Any]], args: tuple, kwargs: dict[str, Any]
) -> Any:
    context, call = FlowRunContext.get(), _pending_call.get()
    if not (context and context.flow_run and call and call.state_record is None):
        # The call bypassed `GriplabFlow._run_in_engine`, as with a user's deployment or `Flow.fn`.
        return function(validate_parameters(parameters_class, *args, **kwargs))()
    return call.execute(context.flow_run.id)


@dataclass
class FlowCall:
    """One execution of a flow's work. It holds the outcome, so that the caller does not depend on the server."""

    work: Work[Any]
    workspace: Workspace
    is_deployed: bool = False
    """Whether a deployment started the run, so that Prefect's Retry and Resume can restart it."""
    failure_delay_s: float = 0
    """How long a failed run stays in the state Running after its error is logged."""
    state: State | None = None
    """None until the work has ended."""
    result: Any = None
    error: BaseException | None = None
    state_record: FlowStateRecord | None = None
    _root_supervisor: FlowSupervisor | None = field(default=None, init=False)
    """Set in the outermost flow run only."""

    def execute(self, flow_run_id: UUID) -> State:
        """Run the work in the flow run `flow_run_id`, and return its final state.

        An error becomes a Failed state, because Prefect would log an exception's traceback and pickle it to disk.
        """
        resend_swallowed_signals()
        self.state_record = FlowStateRecord(self.workspace, flow_run_id)
        if supervisor := current_supervisor.get():
            return self._execute_supervised(flow_run_id, supervisor, is_outermost=False)
        supervisor = self._root_supervisor = FlowSupervisor()
        with supervisor.exit_stack:
            try:
                return self._execute_supervised(flow_run_id, supervisor, is_outermost=True)
            except BaseException as error:
                message = _append_notes("The run was interrupted.", error)
                supervisor.final_status = supervisor.final_status or FinalStatus("Stopped", message)
                raise

    def _execute_supervised(self, flow_run_id: UUID, supervisor: FlowSupervisor, is_outermost: bool) -> State:
        try:
            with ExitStack() as stack:
                if is_outermost:
                    stack.enter_context(forward_logs_to_prefect())
                    stack.enter_context(supervisor.supervise())
                stack.enter_context(link_tasks())
                supervisor.flow_run_ids.append(flow_run_id)
                stack.callback(supervisor.flow_run_ids.pop)
                self.result = _call_work(self.work)
        except (TerminationSignal, Pause) as signal:
            if isinstance(signal, Pause):  # Prefect detected the pause between two tasks, before the supervisor did.
                supervisor.stop_reason = supervisor.stop_reason or StopReason.PAUSED
            elif not (supervisor.stop_reason or self.is_deployed or not is_outermost):
                raise
            self._handle_stop(flow_run_id, supervisor.stop_reason or StopReason.TERMINATED, signal, is_outermost)
            raise Abort from None  # On Abort, Prefect does not overwrite the state that is already set.
        except Exception as error:
            self.error = error
            state = self._record_state(_create_failed_state(error))
            with suppress(TerminationSignal):
                time.sleep(self.failure_delay_s)
            return state
        if isinstance(self.result, State):
            return self._record_state(self.result)
        summary = getattr(self.result, "summary", None)
        return self._record_state(Completed(message=summary if isinstance(summary, str) else None, data=self.result))

    def _handle_stop(self, flow_run_id: UUID, reason: StopReason, signal: BaseException, is_outermost: bool) -> None:
        message = _append_notes(reason.value, signal)
        self.error = RunStopped(message) if is_outermost else signal
        state: State[Any] = Cancelled(message=message)
        if self.is_deployed and reason is StopReason.PAUSED:
            state = Suspended(message=f"{message}\nResume restarts the run and keeps its stored data.")
        elif self.is_deployed:
            state = Cancelled(message=f"{message}\nRetry restarts the run and keeps its stored data.")
        self._record_state(state)
        with suppress(ObjectNotFound, httpx.HTTPError), get_client(sync_client=True) as client:
            client.set_flow_run_state(flow_run_id, state, force=True)

    def _record_state(self, state: State) -> State:
        assert self.state_record
        self.state = state
        if self._root_supervisor:
            self._root_supervisor.final_status = _to_final_status(state)
        self.state_record.save_state(state)
        if state.message:
            log_to_prefect(state.message, logging.ERROR if state.is_failed() else logging.INFO)
        if self.is_deployed:
            flush_logs()
        return state


def _call_work(work: Work[Any]) -> Any:
    """Call `work`. `sys.exit` in a custom task or learner fails the run, whatever its exit status."""
    try:
        return work()
    except SystemExit as error:
        check_stop()
        raise RunStopped(f"Custom code called sys.exit: {describe_error(error)}") from error


def _to_final_status(state: State) -> FinalStatus:
    if state.is_completed():
        return FinalStatus("Finished", state.message or "")
    return FinalStatus("Failed" if state.is_failed() else "Stopped", state.message or "")


def _create_failed_state(error: Exception) -> State:
    """Return the Failed state for `error`, and log the traceback if the error is unexpected."""
    if isinstance(error, UserError | RunStopped | OSError):
        return Failed(message=_append_notes(str(error), error))
    get_run_logger().error("Unexpected error:", exc_info=error)
    return Failed(message=_append_notes(repr(error), error))


def _append_notes(message: str, error: BaseException) -> str:
    return "\n".join([message, *collect_notes(error)])
