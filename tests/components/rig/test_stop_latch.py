"""No move starts after a stop request, whatever a driver, task or environment does with signals and exceptions."""

import ctypes
import multiprocessing
import os
import signal
import sys
import time
from contextlib import closing, suppress

import gymnasium
import numpy as np
import pytest
from faulty_rig import FaultInjector, FaultyDriver
from gymnasium.envs.classic_control import PendulumEnv
from support import wait_until

import griplab.components.tasks.env  # noqa: F401 - registers the environments
from griplab.components.errors import RunStopped
from griplab.components.rig.driver import open_rig
from griplab.components.rig.protocol import RigFault, SpoiledStep
from griplab.flows.collect import collect
from griplab.flows.engine.supervisor import StopReason, current_supervisor
from griplab.flows.workspace import Workspace

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
GOALS_DEG = np.array([50.0, 10, 130, -10])
LIBC = ctypes.CDLL(None)
LIBC.signal.argtypes, LIBC.signal.restype = [ctypes.c_int, ctypes.c_void_p], ctypes.c_void_p


@pytest.fixture(autouse=True)
def default_handlers():
    """Install the default handlers, since a test runner in the background inherits ignored signals."""
    defaults = (signal.default_int_handler, signal.SIG_DFL, signal.SIG_DFL)
    previous = [
        signal.signal(signal_number, handler) for signal_number, handler in zip(STOP_SIGNALS, defaults, strict=True)
    ]
    yield
    assert tuple(map(signal.getsignal, STOP_SIGNALS)) == defaults
    assert signal.set_wakeup_fd(-1) == -1
    for signal_number, handler in zip(STOP_SIGNALS, previous, strict=True):
        signal.signal(signal_number, handler)


def replace_handlers():
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, lambda *_: None)


def ignore_signals_in_libc():
    for signal_number in STOP_SIGNALS:
        LIBC.signal(signal_number, signal.SIG_IGN.value)


def send_to_replaced_handler(signal_number):
    replace_handlers()
    signal.raise_signal(signal_number)


def send_and_suppress(signal_number):
    with suppress(BaseException):
        signal.raise_signal(signal_number)


def send_and_convert(signal_number):
    try:
        signal.raise_signal(signal_number)
    except BaseException:
        raise SpoiledStep("ROS shutdown request") from None


def send_during_native_handler(signal_number):
    ignore_signals_in_libc()
    get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    wait_until(lambda: get_handler(signal_number) != signal.SIG_IGN.value)
    send_and_suppress(signal_number)


def spy_on_driver(monkeypatch, on_call):
    """Return the list of the driver's calls. `on_call(calls)` runs at the start of each."""
    calls = []

    def wrap_method(name):
        method = getattr(FaultyDriver, name)

        def call(*args):
            calls.append(name)
            on_call(calls)
            return method(*args)

        return call

    for name in ("__init__", "reset", "move", "close"):
        monkeypatch.setattr(FaultyDriver, name, wrap_method(name))
    return calls


@pytest.mark.parametrize("signal_number", STOP_SIGNALS)
@pytest.mark.parametrize("method", ["reset", "move"])
@pytest.mark.parametrize(
    "send", [send_to_replaced_handler, send_and_suppress, send_and_convert, send_during_native_handler]
)
def test_signal_during_driver_call_closes_driver(tmp_path, monkeypatch, signal_number, method, send):
    calls = spy_on_driver(monkeypatch, lambda calls: calls[-1] == method and send(signal_number))
    with closing(open_rig(FaultInjector(tmp_path, {"name": str(tmp_path)[-90:]}).spec)) as rig:
        with pytest.raises((KeyboardInterrupt, SystemExit)) as error:
            rig.reset()
            rig.move(GOALS_DEG)
        assert (
            error.type is KeyboardInterrupt
            if signal_number == signal.SIGINT
            else error.value.code == 128 + signal_number
        )
        assert calls == ["__init__", "reset", *(["move"] if method == "move" else []), "close"]
        with pytest.raises(RigFault, match="was closed"):
            rig.reset()


@pytest.mark.parametrize("override_handlers", [replace_handlers, ignore_signals_in_libc])
def test_gymnasium_environment_stops_after_suppressed_sigint(tmp_path, monkeypatch, lab, override_handlers):
    calls = spy_on_driver(monkeypatch, lambda calls: override_handlers())
    with closing(gymnasium.make("griplab/Valve-v0", rig=FaultInjector(tmp_path).file, workspace=lab)) as env:
        env.reset()
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            env.step(np.zeros(4, np.float32))
        assert calls == ["__init__", "reset", "close"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_signal_to_forked_child_does_not_stop_parent(tmp_path):
    def signal_child():
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
        signal.raise_signal(signal.SIGTERM)
        time.sleep(60)

    with closing(open_rig(FaultInjector(tmp_path).spec)) as rig:
        (child := multiprocessing.get_context("fork").Process(target=signal_child)).start()
        child.join()
        assert child.exitcode == 0 and rig.reset().duration_s > 0


@pytest.mark.parametrize("reason", [StopReason.BUTTON, StopReason.CANCELLED])
def test_flow_stops_when_driver_suppresses_stop_request(tmp_path, monkeypatch, lab, reason):
    def suppress_request(calls):
        replace_handlers()
        if calls.count("move") == 3:
            with suppress(BaseException):
                current_supervisor.get().request_stop(reason)

    calls = spy_on_driver(monkeypatch, suppress_request)
    with pytest.raises(RunStopped, match=reason.value):
        collect("valve", 5, f"latched-{reason.name}", rig=FaultInjector(tmp_path).file, workspace=lab)
    assert calls == ["__init__", "reset", "move", "move", "move", "close"]
    assert Workspace(lab).store.open(f"latched-{reason.name}").read().episodes.steps == 2


@pytest.mark.parametrize(
    ("interrupt", "expected_error"),
    [(lambda: send_to_replaced_handler(signal.SIGINT), KeyboardInterrupt), (sys.exit, RunStopped)],
    ids=["ctrl-c", "exit"],
)
def test_gymnasium_task_cannot_suppress_stop(monkeypatch, lab, request, interrupt, expected_error):
    steps, step = [], PendulumEnv.step

    def interrupt_third_step(self, action):
        if current_supervisor.get():
            steps.append(action)
            if len(steps) == 3:
                interrupt()
        return step(self, action)

    monkeypatch.setattr(PendulumEnv, "step", interrupt_third_step)
    with pytest.raises(expected_error):
        collect("gym:Pendulum-v1", 2, f"latched-{request.node.callspec.id}", workspace=lab)
    assert len(steps) == 3
