import subprocess
import sys

import pytest

# The signal arrives during a command, inside a finalizer, where Python swallows exceptions.
SCRIPT = """
import signal, sys, time
import griplab.cli.runs
from griplab.cli.main import main

class SignalOnDelete:
    def __del__(self):
        signal.raise_signal({signal_number})
        time.sleep(0.001)

def show_runs():
    SignalOnDelete()
    time.sleep(20)

signal.signal(signal.SIGINT, signal.default_int_handler)
griplab.cli.runs.show_runs, sys.argv = show_runs, ["griplab", "runs"]
main()
"""


@pytest.mark.parametrize(("signal_number", "message"), [(2, "Interrupted."), (15, "Terminated.")])
def test_signal_during_finalizer_stops_command(signal_number, message):
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT.format(signal_number=signal_number)], capture_output=True, text=True
    )
    assert (process.returncode, process.stderr.strip()) == (128 + signal_number, message)


# Each scenario replaces or discards the exception of the first signal, inside a block that has a hint.
HINT_SCRIPT = """
import signal, sys, time
from contextlib import suppress
import griplab.cli.main, griplab.cli.runs
from griplab.components import signals
from griplab.components.hints import hint_on_failure

class SignalOnDelete:
    def __del__(self):
        signal.raise_signal({signal_number})

def repeat_signal_in_cleanup():
    try:
        try:
            with hint_on_failure("HINT"):
                signal.raise_signal({signal_number})
        finally:
            signal.raise_signal(signal.SIGINT)
    finally:
        signal.raise_signal(signal.SIGTERM)

def fail_in_cleanup():
    try:
        with hint_on_failure("HINT"):
            signal.raise_signal({signal_number})
    finally:
        raise RuntimeError("cleanup failed")

def discard_and_resend():
    with suppress(BaseException), hint_on_failure("HINT"):
        signal.raise_signal({signal_number})
    signal.raise_signal({signal_number})

def repeat_signal_in_report():
    sanitize_lines = griplab.cli.main._sanitize_lines
    griplab.cli.main._sanitize_lines = lambda text: signal.raise_signal(signal.SIGINT) or sanitize_lines(text)
    with hint_on_failure("HINT"):
        signal.raise_signal({signal_number})

def clean_up_after_latch_raised():
    is_cleanup_started = False
    def wait_for_cleanup(duration_s):
        while not is_cleanup_started:
            sleep(0.001)
    sleep, time.sleep = time.sleep, wait_for_cleanup  # Delays the resending thread.
    try:
        with hint_on_failure("HINT"), signals.guard_stop():
            SignalOnDelete()
    finally:
        is_cleanup_started = True
        sleep(0.2)
        print("cleanup finished")

def succeed_before_signal():
    with hint_on_failure("STALE"):
        pass
    with hint_on_failure("HINT"):
        signal.raise_signal({signal_number})

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
griplab.cli.runs.show_runs, sys.argv = {scenario}, ["griplab", "runs"]
griplab.cli.main.main()
"""


@pytest.mark.parametrize(
    ("scenario", "signal_number"),
    [
        ("repeat_signal_in_cleanup", 15),
        ("repeat_signal_in_cleanup", 1),
        ("fail_in_cleanup", 2),
        ("discard_and_resend", 15),
        ("repeat_signal_in_report", 15),
        ("clean_up_after_latch_raised", 1),
        ("succeed_before_signal", 2),
    ],
)
def test_hint_and_status_of_first_signal_are_reported(scenario, signal_number):
    script = HINT_SCRIPT.format(scenario=scenario, signal_number=signal_number)
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    output = process.stdout + process.stderr
    expected_lines = ["Interrupted." if signal_number == 2 else "Terminated.", "HINT"]
    if scenario == "clean_up_after_latch_raised":
        expected_lines.insert(0, "cleanup finished")
    assert (process.returncode, output.splitlines()) == (128 + signal_number, expected_lines)
