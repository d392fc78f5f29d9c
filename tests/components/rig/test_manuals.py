"""The driver, compared with the servo manuals. Addresses are literals, so that errors in the control tables show."""

from contextlib import closing

import numpy as np
import pytest
import serial

from griplab.components.rig.emulator.servo import EmulatedServo
from griplab.components.rig.hardware.servos.bus import DeviceLock, SerialPort, ServoBus
from griplab.components.rig.hardware.servos.chain import ServoChain
from griplab.components.rig.hardware.servos.tables import Register
from griplab.components.rig.hardware.setup.template import choose_motion
from griplab.components.rig.protocol import RigFault, SpoiledStep
from griplab.components.rig.spec import get_builtin_rig_path, load_rig

GOALS_DEG = np.array([50.0, 10, 130, -10])
MODE, OFFSET, POSITION, GOAL_PWM = Register(11, 1), Register(20, 4), Register(132, 4), Register(100, 2)


def test_emulated_x_series_matches_manual():
    servo = EmulatedServo("XL330-M288", 1, 57600)
    servo.set_shaft_position(1000)
    for offset, mode, position in [(500, 3, 1500), (2000, 3, 1000), (2000, 4, 3000)]:
        servo.write(20, OFFSET.encode(offset))
        servo.write(11, MODE.encode(mode))
        assert servo[POSITION] == position
    servo.write(100, GOAL_PWM.encode(100))
    servo.write(11, b"\3")
    assert servo[GOAL_PWM] == 885
    servo.report_load(-0.2)
    assert [servo[Register(124, 2)] - 2**16, servo[Register(126, 2)] - 2**16] == [-177, -59]

    for model, is_torque_expected in [("XL330-M288", False), ("XL430", True), ("XL-320", True)]:
        servo = EmulatedServo(model, 1, 57600)
        servo.set_supply_voltage(3)
        servo.set_supply_voltage(6.5)
        servo.write(servo.table.torque_enable.address, b"\1")
        assert bool(servo.torque_fraction) == is_torque_expected


@pytest.mark.parametrize(
    ("model", "model_number", "supply_v", "load_address", "half_stall_load"),
    [
        ("XC330-M181", 1230, 5, 124, 442),
        ("XC330-M288", 1240, 5, 124, 442),
        ("XC330-T181", 1210, 11.1, 124, 442),
        ("XC330-T288", 1220, 11.1, 124, 442),
        ("XM430-W210", 1030, 12, 126, 428),
        ("XM430-W350", 1020, 12, 126, 428),
        ("XH430-W210", 1010, 12, 126, 242),
        ("XH430-W350", 1000, 12, 126, 242),
        ("XH430-V210", 1050, 24, 126, 261),
        ("XH430-V350", 1040, 24, 126, 261),
    ],
)
def test_control_table_matches_manual(model, model_number, supply_v, load_address, half_stall_load):
    servo = EmulatedServo(model, 1, 57600)
    servo.set_supply_voltage(supply_v)
    servo.report_load(0.5)
    table = servo.table
    assert [servo[Register(0, 2)], servo[Register(63, 1)], servo[Register(70, 1)]] == [model_number, 52, 0]
    assert table.supply_v[0] <= servo[Register(144, 2)] / 10 <= table.supply_v[1]
    assert (table.load.address, servo[table.load]) == (load_address, half_stall_load)
    assert table.decode_load(half_stall_load) == pytest.approx(0.5, abs=0.002)


def test_present_position_counts_revolutions_until_torque_is_enabled():
    servo = EmulatedServo("XM430-W210", 1, 57600)
    servo.set_shaft_position(-5000)
    assert servo[POSITION] == 2**32 - 5000
    servo.write(64, b"\1")
    assert servo[POSITION] == 2 * 4096 - 5000


def test_xl330_voltage_drop_invalidates_one_step(make_emulated_rig, other_gripper):
    emulated_rig = make_emulated_rig(other_gripper).shorten_timeouts().update_spec(hardware__safety__max_reboots=0)
    emulated_rig.inject_faults(voltage_dip=[21])  # Latched by a previous run.
    rig = emulated_rig.open_and_reset()
    emulated_rig.inject_faults(voltage_dip=[7, 30])
    with pytest.raises(SpoiledStep, match=r"Servo 7 shut down \(voltage\). Check the power supply"):
        rig.move(GOALS_DEG)
    rig.reset()
    emulated_rig.assert_matches_ground_truth(rig.move(GOALS_DEG))
    assert rig.health()["servo_reboots"] == 3


def test_nondefault_eeprom_causes_no_motion_or_unlimited_torque(make_emulated_rig, other_gripper, caplog):
    emulated_rig = make_emulated_rig(other_gripper)
    first, second, third, fourth = emulated_rig.servos
    first[MODE], first[OFFSET] = 4, 1200  # Position control mode ignores this offset.
    second[OFFSET] = -300
    third[Register(10, 1)], third[Register(60, 1)] = 0b1000, 1  # Torque on at a goal update and at startup.
    fourth[Register(12, 1)] = first.id
    emulated_rig.inject_faults()
    home_deg, displacements_deg, advance = (
        emulated_rig.emulator.get_ground_truth()["servo_deg"],
        [],
        emulated_rig.emulator.gripper.advance,
    )

    def advance_and_record():
        advance()
        displacements_deg.append(np.abs(emulated_rig.emulator.gripper.simulator.get_servos_deg() - home_deg).max())

    emulated_rig.emulator.gripper.advance = advance_and_record
    rig = emulated_rig.open_and_reset()
    assert max(displacements_deg) < 0.5
    assert "Homing Offset -300 -> 0. Servo 7:" in caplog.text
    reading = rig.move(GOALS_DEG)
    emulated_rig.assert_matches_ground_truth(reading)
    assert reading.sensors["servo_deg"] == pytest.approx(GOALS_DEG, abs=2)
    emulated_rig.inject_faults(power_cycle=[third.id])
    assert [servo.unlimited_torque_count for servo in emulated_rig.servos] == [0] * 4


def test_limits_are_verified_after_torque_enable(make_emulated_rig, other_gripper):
    emulated_rig = make_emulated_rig(other_gripper).shorten_timeouts()
    servo, write = emulated_rig.servos[0], emulated_rig.servos[0].write

    def reset_limit_on_torque_enable(address, data):
        if (address, data) == (64, b"\1"):
            servo[GOAL_PWM] = 885
        return write(address, data)

    servo.write = reset_limit_on_torque_enable
    assert emulated_rig.open_and_reset().health()["reset_retries"] == 0
    assert servo[GOAL_PWM] == round(0.15 * 885)


def test_camera_servo_mismatch_prevents_torque_enable(emulated_rig):
    received_packets = emulated_rig.emulator.bus.received_packets = []
    rig = emulated_rig.shorten_timeouts().update_spec(fingers__0__joints__0__offset_deg=-35).open()
    with pytest.raises(RigFault, match=r"marker 4 \(finger 1 tip\) \d+ mm from where the servos"):
        rig.reset()
    assert emulated_rig.emulator.get_ground_truth()["servo_deg"][0] == pytest.approx(30.91, abs=0.2)
    assert not [packet for packet in received_packets if packet.params == b"\x18\0\1"]


@pytest.mark.parametrize(("fault", "message"), [({"hidden": [4]}, "cannot see marker 4"), ({"frozen": True}, "frozen")])
def test_first_torque_enable_requires_live_finger_markers(emulated_rig, fault, message):
    rig = emulated_rig.shorten_timeouts().update_spec(hardware__stale_frames=2).open()
    emulated_rig.inject_faults(**fault)
    received_packets = emulated_rig.emulator.bus.received_packets = []
    with pytest.raises(RigFault, match=message):
        rig.reset()
    assert not [packet for packet in received_packets if packet.params == b"\x18\0\1"]


def test_occluded_object_marker_does_not_skip_camera_check(emulated_rig):
    emulated_rig.inject_faults(hidden=[6])
    rig = emulated_rig.shorten_timeouts().update_spec(fingers__0__joints__0__offset_deg=-35).open()
    with pytest.raises(RigFault, match=r"marker 4 \(finger 1 tip\) \d+ mm from where the servos"):
        rig.reset()
    assert emulated_rig.emulator.get_ground_truth()["servo_deg"][0] == pytest.approx(30.91, abs=0.2)


def test_xl330_load_is_fraction_of_stall_torque(make_emulated_rig, other_gripper):
    emulated_rig = make_emulated_rig(other_gripper)
    emulated_rig.inject_faults(blocked=[21])
    with closing(DeviceLock(emulated_rig.spec.required_hardware.port)) as lock, closing(ServoBus(lock, 1000000)) as bus:
        chain = ServoChain(emulated_rig.spec, bus)
        chain.enable_torque()
        chain.set_goals([90, 50, 140, -50])
        loads = [chain.poll()[0].load for _ in range(20)]
    assert loads[-1] == pytest.approx(emulated_rig.spec.motion.torque_fraction, abs=0.005)


@pytest.mark.parametrize(
    ("kind", "model", "torque_nm", "speed_deg_s", "note_count"),
    [
        ("valve", "XL-320", 0.038, 66.6, 0),
        ("valve", "XL330-M288", 0.075, 66.6, 1),
        ("valve", "XL430", 0.333, 66.6, 1),
        ("cube", "XL430", 0.39, 79, 2),
    ],
)
def test_choose_motion_sets_torque_for_speed_and_reports_limits(kind, model, torque_nm, speed_deg_s, note_count):
    motion, notes = choose_motion(load_rig(get_builtin_rig_path(kind)), {model})
    stall_nm = {"XL-320": 0.39, "XL330-M288": 0.52, "XL430": 1.4}[model]
    assert motion.torque_fraction * stall_nm == pytest.approx(torque_nm, abs=0.002)
    assert (motion.speed_deg_s, len(notes)) == (speed_deg_s, note_count)


def test_serial_port_enables_low_latency_mode(emulated_rig, monkeypatch):
    calls = []
    monkeypatch.setattr(serial.Serial, "set_low_latency_mode", lambda _, is_enabled: calls.append(is_enabled))
    SerialPort(emulated_rig.spec.required_hardware.port, 1000000).closePort()
    assert calls == [True]
