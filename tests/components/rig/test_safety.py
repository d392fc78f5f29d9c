"""Torque is disabled however a run ends, and the rig lock is exclusive."""

import gc
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from support import wait_until

from griplab.components.errors import UserError
from griplab.components.rig.driver import open_rig
from griplab.components.rig.hardware.servos.bus import DeviceLock, ServoBus
from griplab.components.rig.hardware.servos.release import disable_torque
from griplab.components.rig.hardware.servos.tables import XL320
from griplab.components.rig.protocol import RigFault, SpoiledStep

# The script has no `finally`, because the torque release must not depend on the caller's cleanup.
CLIENT_SCRIPT = """
import os, signal, sys
from pathlib import Path
import numpy as np
from griplab.components.rig.hardware.client import HardwareRig
from griplab.components.rig.spec import load_rig

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
rig = HardwareRig(load_rig(Path(sys.argv[1])))
rig.reset()
if sys.argv[2] == "fork" and os.fork() == 0:
    sys.stdin.read()
    os._exit(0)
print(rig.driver_pid, flush=True)
for _ in range(1000):
    rig.move(np.random.uniform(30, 60, 4))
    if sys.argv[2] == "error":
        raise RuntimeError
"""


def is_port_unlocked(port):
    try:
        DeviceLock(port).close()
    except UserError:
        return False
    return True


@pytest.fixture(autouse=True)
def zero_lock_timeout(monkeypatch):
    monkeypatch.setattr("griplab.components.rig.hardware.servos.bus.LOCK_TIMEOUT_S", 0)


@pytest.mark.parametrize(
    ("scenario", "signal_number"),
    [
        ("error", None),
        ("group", signal.SIGINT),
        ("group", signal.SIGTERM),
        ("group", signal.SIGKILL),
        ("both", signal.SIGTERM),
    ],
)
def test_torque_is_disabled_before_lock_is_released(emulated_rig, scenario, signal_number):
    command = [sys.executable, "-c", CLIENT_SCRIPT, emulated_rig.write_rig_file(), scenario]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True
    ) as process:
        driver_pid = int(process.stdout.readline())
        if signal_number:
            assert emulated_rig.torque_enabled_ids == [1, 2, 3, 4]
            os.killpg(process.pid, signal_number)
        if scenario == "both":
            os.kill(driver_pid, signal_number)
        wait_until(lambda: is_port_unlocked(emulated_rig.spec.required_hardware.port))
        assert emulated_rig.torque_enabled_ids == []


def test_driver_exits_when_killed_client_has_forked_child(emulated_rig):
    with subprocess.Popen(
        [sys.executable, "-c", CLIENT_SCRIPT, emulated_rig.write_rig_file(), "fork"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        process.stdout.readline()
        process.kill()
        wait_until(lambda: is_port_unlocked(emulated_rig.spec.required_hardware.port))
        assert emulated_rig.torque_enabled_ids == []


def test_client_disables_torque_when_driver_is_killed(emulated_rig):
    rig = emulated_rig.open_and_reset()
    os.kill(rig.driver_pid, signal.SIGKILL)
    wait_until(
        lambda: is_port_unlocked(emulated_rig.spec.required_hardware.port)
    )  # No request is needed to trigger it.
    assert emulated_rig.torque_enabled_ids == []
    with pytest.raises(RigFault, match="servo driver process exited"):
        rig.move(emulated_rig.sample_goals())


def test_client_disables_torque_when_driver_hangs(emulated_rig, monkeypatch):
    rig = emulated_rig.open_and_reset()
    monkeypatch.setattr("griplab.components.rig.hardware.client.HEARTBEAT_TIMEOUT_S", 0.2)
    os.kill(rig.driver_pid, signal.SIGSTOP)
    with pytest.raises(RigFault, match="hung"):
        rig.move(emulated_rig.sample_goals())
    assert emulated_rig.torque_enabled_ids == []


def test_interrupt_in_callback_disables_torque(emulated_rig):
    def raise_interrupt():
        raise KeyboardInterrupt

    rig = emulated_rig.open_and_reset()
    with pytest.raises(KeyboardInterrupt):
        rig.move(emulated_rig.sample_goals(), raise_interrupt)
    assert emulated_rig.torque_enabled_ids == []


def test_garbage_collection_disables_torque(emulated_rig):
    open_rig(emulated_rig.spec).reset()
    gc.collect()
    assert emulated_rig.torque_enabled_ids == []


def test_release_works_after_an_interrupt_in_mid_packet(emulated_rig, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    lock = DeviceLock(emulated_rig.spec.required_hardware.port)
    bus = ServoBus(lock, 1000000)
    bus.write(2, XL320.torque_enable, 1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("griplab.components.rig.hardware.servos.bus.SerialPort.readPort", raise_interrupt)
        bus.read(2, XL320.position)
    disable_torque(bus, {2: "XL430"})  # The model is deliberately wrong.
    bus.close()
    lock.close()
    assert emulated_rig.torque_enabled_ids == []


def test_lock_is_exclusive_across_port_aliases(emulated_rig):
    first_rig = emulated_rig.open_and_reset()
    emulated_rig.update_spec(hardware__port=str(emulated_rig.spec.required_hardware.port.resolve()))
    with pytest.raises(UserError, match="in use by another run"):
        emulated_rig.open()
    emulated_rig.assert_matches_ground_truth(first_rig.move(emulated_rig.sample_goals()))
    first_rig.close()
    emulated_rig.assert_matches_ground_truth(emulated_rig.open().reset())


def test_limits_are_set_before_torque_and_goals_stay_in_range(emulated_rig):
    rig = emulated_rig.open_and_reset()
    rig.move(np.array([-500.0, 500, 500, -500]))
    for servo in emulated_rig.servos:
        assert [servo[XL320.min_position], servo[XL320.max_position]] == [300, 700]
        assert [servo[XL320.speed_limit], servo[XL320.torque_limit]] == [100, 100]
        assert servo.unlimited_torque_count == 0
    assert emulated_rig.emulator.get_ground_truth()["servo_deg"] == pytest.approx(
        [27.98, 62.02, 145.28, -55.28], abs=1.5
    )
    with pytest.raises(UserError, match="finite"):
        rig.move(np.array([np.nan, 0, 0, 0]))


def test_slow_callback_does_not_prolong_move(make_emulated_rig):
    emulated_rig = make_emulated_rig(fast=False).update_spec(motion__home_rest_s=0, motion__timeout_s=0.5)
    rig, tip = emulated_rig.open_and_reset(), emulated_rig.servos[1]

    def block_until_servo_holds():
        goal_ticks = tip[XL320.max_position]
        wait_until(lambda: tip[XL320.position] > 330 and tip[XL320.goal] != goal_ticks)
        time.sleep(1)

    for _ in range(5):  # A stalled host correctly invalidates a real-time step.
        try:
            reading = rig.move(np.array([31.0, -56, 142, -52]), block_until_servo_holds)
            break
        except SpoiledStep:
            rig.reset()
    assert reading.sensors["travel_s"] <= 0.75
    assert 59 - reading.sensors["servo_deg"][1] < 0.9 * 66.6
    assert emulated_rig.emulator.get_ground_truth()["servo_deg"] == pytest.approx(reading.sensors["servo_deg"], abs=2)


def test_health_reports_learner_wait_time(emulated_rig):
    rig = emulated_rig.open_and_reset()
    started_s = time.monotonic()
    rig.move(emulated_rig.sample_goals(), lambda: wait_until(lambda: rig._driver.connection.poll()) or time.sleep(1.2))
    rig.move(emulated_rig.sample_goals())
    health = rig.health()
    assert 0 < health["learner_wait_s"] <= health["wait_s"] < time.monotonic() - started_s + 1
    assert 0 < health["wait_share"] < 1


def test_idle_timeout_disables_torque_until_reset(emulated_rig):
    rig = emulated_rig.update_spec(hardware__safety__idle_release_s=0.1).open_and_reset()
    wait_until(lambda: not emulated_rig.torque_enabled_ids)
    with pytest.raises(SpoiledStep, match=r"disabled after 0\.1 s idle"):
        rig.move(emulated_rig.sample_goals())
    emulated_rig.assert_matches_ground_truth(rig.reset())


def test_limits_are_applied_to_mixed_servo_models(make_emulated_rig, other_gripper):
    values = other_gripper.model_dump()
    for finger in values["fingers"]:
        finger["joints"][0]["servo"], finger["joints"][1]["servo"] = "XL430", "XL-320"
    emulated_rig = make_emulated_rig(type(other_gripper).model_validate(values))
    xl430, xl320 = emulated_rig.servos[:2]
    xl430.memory[10], xl430.memory[98] = 0b101, 0xFF  # A time-based profile and a tripped watchdog.
    reading = emulated_rig.open_and_reset().move(np.array([50.0, 10, 130, -10]))
    emulated_rig.assert_matches_ground_truth(reading)
    assert reading.sensors["servo_deg"] == pytest.approx([50, 10, 130, -10], abs=2.5)
    assert [xl430.memory[address] for address in (10, 98, 100, 112)] == [
        0b001,
        0,
        round(0.15 * 885),
        round(80 / 6 / 0.229),
    ]
    assert [xl320.memory[address] for address in (35, 32)] == [round(0.15 * 1023), round(80 / 6 / 0.111)]
