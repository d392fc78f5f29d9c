"""The rig queue: ordering and log messages."""

import logging
import threading
from contextlib import closing

import pytest
from support import wait_until
from support.processes import TIMEOUT_S, start_emulated_rig

from griplab.components.rig.hardware.client import acquire_device
from griplab.components.rig.hardware.servos.bus import DeviceLock
from griplab.components.rig.queue import queue_as


@pytest.fixture
def log_messages():
    messages, handler, logger = [], logging.Handler(), logging.getLogger("griplab")
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.addHandler(handler)
    yield messages
    logger.removeHandler(handler)


def test_rig_is_acquired_in_request_order_and_holder_is_logged(tmp_path, log_messages):
    acquisition_order = []

    def acquire_and_release(name):
        with queue_as(name), acquire_device(port):
            acquisition_order.append(name)

    with start_emulated_rig(tmp_path / "first.yaml") as rig, start_emulated_rig(tmp_path / "other.yaml") as other_rig:
        port = rig.spec.required_hardware.port
        waiters = [threading.Thread(target=acquire_and_release, args=[name], daemon=True) for name in "abc"]
        with queue_as("run \x1b[2Jfirst"), acquire_device(port):
            for count, waiter in enumerate(waiters, 1):
                waiter.start()
                wait_until(lambda count=count: len(log_messages) == count)
            with acquire_device(other_rig.spec.required_hardware.port):
                assert not acquisition_order
        for waiter in waiters:
            waiter.join(TIMEOUT_S)
        assert acquisition_order == list("abc")
        assert "run [2Jfirst (user" in log_messages[0] and "2 more in front" in log_messages[2]

        with closing(DeviceLock(port)):  # `griplab rig check` holds the lock without a ticket.
            (waiter := threading.Thread(target=acquire_and_release, args="d", daemon=True)).start()
            wait_until(lambda: "another program holds it" in log_messages[-1])
        waiter.join(TIMEOUT_S)
        assert acquisition_order[-1] == "d"
