"""Servo fault handling, tested through the ROBOTIS SDK and the driver process."""

import dynamixel_sdk as sdk
import numpy as np
import pytest
from support import wait_until

from griplab.components.errors import UserError
from griplab.components.rig.hardware.servos.bus import DeviceLock, ServoBus
from griplab.components.rig.hardware.servos.tables import XL320
from griplab.components.rig.protocol import RigFault, SpoiledStep

FREE_GOALS_DEG = np.array([40.0, 20, 135, -20])


@pytest.mark.parametrize(
    ("fault", "counter"),
    [
        ({"lost_replies": 0.02}, "bus_retries"),
        ({"bad_crc": 0.02}, "bus_retries"),
        ({"late_replies": 0.05}, "bus_retries"),
        ({"empty_replies": 0.02}, "bus_retries"),
        ({"lost_goals": 0.3}, "goal_resends"),
        ({"corrupt_sync_reads": True}, "bus_sync_fallbacks"),
        ({"stale_replies": 0.05}, "bus_retries"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_transient_bus_fault_is_counted_and_readings_stay_accurate(emulated_rig, fault, counter):
    rig = emulated_rig.open_and_reset()
    emulated_rig.inject_faults(**fault)
    for _ in range(4):
        reading = rig.move(emulated_rig.sample_goals())
        emulated_rig.assert_matches_ground_truth(reading)
        assert reading.sensors["servo_voltage_v"].tolist() == [7.2] * 4
    assert rig.health()[counter] > 0


def test_late_reply_is_not_matched_to_next_request(emulated_rig):
    lock = DeviceLock(emulated_rig.spec.required_hardware.port)
    bus = ServoBus(lock, 1000000)
    emulated_rig.inject_faults(late_replies=0.3)
    values = {(bus.read(1, XL320.voltage), bus.read(1, XL320.temperature)) for _ in range(15)}
    bus.close()
    lock.close()
    assert values == {(72, 25)}
    assert bus.counts["bus_retries"] > 0


def test_move_uses_one_sync_read_per_cycle_and_two_sync_writes(emulated_rig):
    rig = emulated_rig.open_and_reset()
    packets = emulated_rig.emulator.bus.received_packets = []
    reading = rig.move(FREE_GOALS_DEG)
    instructions = [packet.instruction for packet in packets]
    assert instructions.count(sdk.INST_SYNC_WRITE) == 2  # One for the goals and one for the hold.
    if not rig.health()["bus_retries"]:  # A stalled host can cause retries.
        assert set(instructions) == {sdk.INST_SYNC_READ, sdk.INST_SYNC_WRITE}
        assert instructions.count(sdk.INST_SYNC_READ) >= round(reading.duration_s / 0.02)


def test_unresponsive_servo_invalidates_step_and_fails_reset(emulated_rig):
    rig = emulated_rig.shorten_timeouts().open_and_reset()
    emulated_rig.inject_faults(silent=[3])
    with pytest.raises(SpoiledStep, match="servo 3 "):
        rig.move(emulated_rig.sample_goals())
    assert emulated_rig.torque_enabled_ids == [3]
    with pytest.raises(RigFault, match="servo 3 "):
        rig.reset()


def test_steady_state_error_ends_move_by_timeout(emulated_rig):
    rig = emulated_rig.update_spec(
        motion__speed_deg_s=20
    ).open_and_reset()  # Full speed would overshoot into the tolerance.
    assert rig.move(np.array([40.0, 59, 142, -52])).sensors["travel_s"] < 0.7
    emulated_rig.inject_faults(short=[1])
    goals_deg = np.array([30.0, 59, 142, -52])
    reading = rig.move(goals_deg)
    emulated_rig.assert_matches_ground_truth(reading)
    assert reading.sensors["travel_s"] == pytest.approx(1.0)
    assert 1.5 < reading.sensors["servo_deg"][0] - goals_deg[0] < 4  # Six ticks, plus the friction error.
    assert rig.health()["move_timeouts"] == 1


def test_blocked_servo_reads_accurately_until_jam_is_detected(emulated_rig):
    rig = emulated_rig.open_and_reset()
    blocked_deg = rig.move(FREE_GOALS_DEG).sensors["servo_deg"][1]
    emulated_rig.inject_faults(blocked=[2])
    reading = rig.move(np.add(FREE_GOALS_DEG, [0, 30, 0, 0]))
    emulated_rig.assert_matches_ground_truth(reading)
    assert reading.sensors["servo_deg"][1] == pytest.approx(blocked_deg, abs=0.6)
    assert abs(reading.sensors["servo_load"][1]) < 0.05  # The hold command removes the load.
    with pytest.raises(RigFault, match="Servo 2 is jammed: 5 moves failed"):
        for push_deg in [-30, 30] * 5:
            rig.move(np.add(FREE_GOALS_DEG, [0, push_deg, 0, 0]))
    assert emulated_rig.torque_enabled_ids == []


@pytest.mark.parametrize("mid_move", [False, True])
def test_power_cycle_invalidates_step_and_limits_are_restored_before_torque(make_emulated_rig, mid_move):
    emulated_rig = make_emulated_rig(fast=not mid_move).update_spec(
        motion__timeout_s=10, motion__speed_deg_s=20, motion__home_rest_s=0
    )
    rig = emulated_rig.update_spec(motion__home_timeout_s=0.1).open_and_reset()

    def cut_power():
        if mid_move:
            wait_until(lambda: emulated_rig.emulator.get_ground_truth()["servo_deg"][1] < 58)
        emulated_rig.inject_faults(power_cycle=[1, 2, 3, 4])

    if not mid_move:
        cut_power()
    with pytest.raises(SpoiledStep, match="restarted"):
        rig.move(np.array([31.0, -55, 142, -52]), cut_power if mid_move else lambda: None)
    rig.reset()
    assert emulated_rig.torque_enabled_ids == [1, 2, 3, 4]
    assert [(servo[XL320.speed_limit], servo[XL320.torque_limit]) for servo in emulated_rig.servos] == [(30, 100)] * 4
    assert [servo.unlimited_torque_count for servo in emulated_rig.servos] == [0] * 4
    assert rig.health()["servo_restarts"] == 1


def test_disconnect_fails_reset_and_reports_unconfirmed_release(emulated_rig, caplog):
    rig = emulated_rig.shorten_timeouts().open_and_reset()
    emulated_rig.inject_faults(unplugged=True)
    wait_until(lambda: not emulated_rig.spec.required_hardware.port.exists())
    with pytest.raises(SpoiledStep, match=r"port .* is disconnected"):
        rig.move(emulated_rig.sample_goals())
    with pytest.raises(RigFault, match="USB cable"):
        rig.reset()
    assert "Torque may still be on" in caplog.text
    assert rig.release_error.startswith("Torque may still be on")


def test_reconnect_reopens_and_locks_port(emulated_rig, monkeypatch):
    monkeypatch.setattr("griplab.components.rig.hardware.servos.bus.LOCK_TIMEOUT_S", 0)
    rig, port = emulated_rig.open_and_reset(), emulated_rig.spec.required_hardware.port
    emulated_rig.inject_faults(unplugged=True)
    wait_until(lambda: not port.exists())
    emulated_rig.inject_faults(unplugged=False)
    rig.reset()
    emulated_rig.assert_matches_ground_truth(rig.move(emulated_rig.sample_goals()))
    assert rig.health()["bus_reconnects"] == 1
    with pytest.raises(UserError, match="in use"):
        DeviceLock(port)


def test_overload_reboots_are_limited_by_max_reboots(emulated_rig):
    rig = emulated_rig.update_spec(hardware__safety__max_reboots=2).open_and_reset()
    with pytest.raises(RigFault, match=r"Servo 4 shut down \(overload\) after 2 reboots"):
        for reboot_count in range(1, 4):
            emulated_rig.inject_faults(overload=[4])
            with pytest.raises(SpoiledStep, match="Servo 4 shut down"):
                rig.move(emulated_rig.sample_goals())
            rig.reset()
            assert rig.health()["servo_reboots"] == reboot_count
            emulated_rig.assert_matches_ground_truth(rig.move(emulated_rig.sample_goals()))
    assert emulated_rig.torque_enabled_ids == []
    assert emulated_rig.servos[3].unlimited_torque_count == 0


def test_reset_waits_for_overheated_servo(emulated_rig, caplog):
    rig = emulated_rig.open_and_reset()
    emulated_rig.inject_faults(heat=[2])
    with pytest.raises(SpoiledStep, match=r"Servo 2 is at \d+ C"):
        rig.move(emulated_rig.sample_goals())
        rig.move(emulated_rig.sample_goals())
    assert emulated_rig.torque_enabled_ids == []
    cooling_states, advance = set(), emulated_rig.emulator.gripper.advance
    emulated_rig.emulator.gripper.advance = lambda: cooling_states.add(rig.is_cooling) or advance()
    reading = rig.reset()
    assert True in cooling_states and not rig.is_cooling
    assert reading.sensors["servo_temperature_c"][1] <= 45
    assert 10 < rig.health()["cooling_s"] < reading.duration_s < rig.health()["cooling_s"] + 3.1
    assert rig.health()["cooling_pauses"] == 1
    assert "Torque is off until it cools to 45 C" in caplog.text
    rig.close()
    assert rig.release_error is None


def test_cooling_timeout_raises_rig_fault(emulated_rig):
    rig = emulated_rig.update_spec(hardware__safety__cooling_timeout_s=2).open()
    emulated_rig.inject_faults(heat=[1], room_c=58)
    with pytest.raises(RigFault, match="Servo 1 is still at 60 C"):
        rig.reset()
    assert emulated_rig.torque_enabled_ids == []


def test_open_rejects_wrong_voltage_and_model_before_any_write(emulated_rig):
    packets = emulated_rig.emulator.bus.received_packets = []
    emulated_rig.inject_faults(supply_v=12)
    with pytest.raises(UserError, match=r"12\.0 V. An XL-320 needs"):
        emulated_rig.open()
    with pytest.raises(UserError, match="Servo 1 is an XL-320, but the rig file says XL430"):
        emulated_rig.update_spec(fingers__0__joints__0__servo="XL430").open()
    assert not {packet.instruction for packet in packets} & {sdk.INST_WRITE, sdk.INST_SYNC_WRITE}
