"""Stored limits, EEPROM backups, stale replies and hardware errors. Addresses are copied from the manuals."""

import json
from contextlib import closing, contextmanager

import dynamixel_sdk as sdk
import pytest

from griplab.components.errors import UserError
from griplab.components.rig.gripper_spec import GripperSpec
from griplab.components.rig.hardware.servos.bus import DeviceLock, ServoBus
from griplab.components.rig.hardware.servos.chain import ServoChain
from griplab.components.rig.hardware.servos.tables import Register
from griplab.components.rig.protocol import SpoiledStep

MIN_POSITION, MAX_POSITION, HOMING_OFFSET = Register(52, 4), Register(48, 4), Register(20, 4)


@pytest.fixture
def emulated_rig(make_emulated_rig, other_gripper):
    """An XL430 (id 21, ticks 1422 to 2674), an XL-320 (id 12) and two XL330."""
    values = other_gripper.model_dump()
    base, tip = values["fingers"][0]["joints"]
    base["servo"], tip["servo"] = "XL430", "XL-320"
    return make_emulated_rig(GripperSpec.model_validate(values))


@contextmanager
def open_chain(emulated_rig, timeout_s=1):
    with (
        closing(DeviceLock(emulated_rig.spec.required_hardware.port)) as lock,
        closing(ServoBus(lock, 1000000, timeout_s)) as bus,
    ):
        yield ServoChain(emulated_rig.spec, bus)


def configure_servos(emulated_rig):
    messages = []
    with open_chain(emulated_rig) as chain:
        chain.configure(messages.append)
    return " ".join(messages)


def get_eeproms(emulated_rig):
    return [bytes(servo.memory[: servo.table.torque_enable.address]) for servo in emulated_rig.servos]


@pytest.mark.parametrize(
    ("servo_index", "register", "value", "message"),
    [
        (0, Register(36, 2), 100, r"PWM Limit of 100, but motion.torque_fraction requires 133. Lower that to 0.112"),
        (0, Register(44, 4), 20, r"Velocity Limit of 20, but motion.speed_deg_s requires 58"),
        (0, MIN_POSITION, 1900, r"limits of 1900 to 4095 ticks, but range_deg spans 1422 to 2674"),
        (1, Register(8, 2), 600, r"Servo 12 stores position limits of 0 to 600"),
        (1, Register(15, 2), 50, r"Servo 12 stores a Max Torque of 50"),
        (2, Register(38, 2), 100, r"Servo 7 stores a Current Limit of 100"),
    ],
)
def test_tighter_stored_limit_raises_without_writing(emulated_rig, servo_index, register, value, message):
    emulated_rig.servos[servo_index][register] = value
    expected = get_eeproms(emulated_rig)
    with pytest.raises(UserError, match=message):
        configure_servos(emulated_rig)
    assert get_eeproms(emulated_rig) == expected


def test_position_limits_can_widen_up_to_owner_limits(emulated_rig):
    servo = emulated_rig.servos[0]
    servo[MIN_POSITION], servo[MAX_POSITION], servo[HOMING_OFFSET] = 1200, 2900, -100
    assert "Min Position Limit 1200 -> 1422" in configure_servos(emulated_rig)
    assert configure_servos(emulated_rig) == ""
    configure_servos(emulated_rig.update_spec(fingers__0__joints__0__range_deg=[30, 150]))
    assert (servo[MIN_POSITION], servo[MAX_POSITION]) == (1365, 2731)
    with pytest.raises(UserError, match="limits of 1300 to 2900 ticks"):
        configure_servos(emulated_rig.update_spec(fingers__0__joints__0__range_deg=[30, 160]))
    servo[MIN_POSITION] = 1422  # The owner's, although griplab once wrote the same value.
    with pytest.raises(UserError, match="limits of 1422 to 2900 ticks"):
        configure_servos(emulated_rig.update_spec(fingers__0__joints__0__range_deg=[30, 150]))


def test_only_replace_limits_overwrites_a_stored_limit(emulated_rig, cli, tmp_path):
    servo = emulated_rig.servos[0]
    servo[MIN_POSITION], servo[MAX_POSITION] = 1900, 2200
    with pytest.raises(UserError, match=r"within \[76.64, 103.01\]"):
        emulated_rig.open()
    command = "rig", "check", emulated_rig.write_rig_file(), "--no-move", "--picture", tmp_path / "check.png"
    assert cli(*command).status == 2 and servo[MIN_POSITION] == 1900
    assert "1900 -> 1422" in cli(*command, "--replace-limits").out
    configure_servos(emulated_rig.update_spec(fingers__0__joints__0__range_deg=[30, 150]))
    assert (servo[MIN_POSITION], servo[MAX_POSITION]) == (1365, 2731)


def test_old_values_are_saved_and_reported_before_a_bus_error(emulated_rig, backup_directory):
    emulated_rig.servos[0][HOMING_OFFSET] = -300
    emulated_rig.servos[3].write = lambda address, data: sdk.ERRNUM_ACCESS
    messages = []
    with (
        open_chain(emulated_rig, timeout_s=0.1) as chain,
        pytest.raises(SpoiledStep, match=r"Servo 30 .*\(Access Error\)"),
    ):
        chain.configure(messages.append)
    [path] = backup_directory.iterdir()
    assert "Homing Offset -300 -> 0" in messages[0] and str(path) in messages[0]
    changes = json.loads(path.read_text())["changes"]
    assert [(change["servo_id"], change["old_value"]) for change in changes if change["address"] == 20] == [(21, -300)]


def test_failed_write_preserves_owner_limits(emulated_rig):
    configure_servos(emulated_rig)
    servo = emulated_rig.update_spec(fingers__0__joints__0__range_deg=[30, 150]).servos[0]
    servo.write = lambda address, data: sdk.ERRNUM_ACCESS
    with open_chain(emulated_rig, timeout_s=0.1) as chain, pytest.raises(SpoiledStep):
        chain.configure(print)
    del servo.write
    configure_servos(emulated_rig)
    assert (servo[MIN_POSITION], servo[MAX_POSITION]) == (1365, 2731)


def test_nothing_is_written_without_a_backup(emulated_rig, backup_directory):
    backup_directory.parent.write_text("A file in place of the directory.")
    expected = get_eeproms(emulated_rig)
    with pytest.raises(UserError, match="Cannot save the servos' EEPROM values"):
        configure_servos(emulated_rig)
    assert get_eeproms(emulated_rig) == expected


def test_late_barrier_reply_does_not_desynchronize_reads(emulated_rig, monkeypatch):
    queued_replies, delivery_counts = [], iter([0, 0, 2, 0, 1, 1, 2])

    def delay_replies(replies):
        queued_replies.append(replies)
        return b"".join(queued_replies.pop(0) for _ in range(next(delivery_counts, len(queued_replies))))

    firmware, control_mode = Register(2, 1), Register(11, 1)
    with open_chain(emulated_rig, timeout_s=60) as chain:
        chain.bus.read(12, firmware)
        monkeypatch.setattr(emulated_rig.emulator.bus, "_delay_replies", delay_replies)
        assert [chain.bus.read(12, firmware), chain.bus.read(12, control_mode)] == [30, 2]


def test_stale_replies_give_no_wrong_value_and_cause_no_write(emulated_rig):
    configure_servos(emulated_rig)
    emulated_rig.inject_faults(stale_replies=0.4)
    expected = {Register(2, 1): 30, Register(11, 1): 2, Register(3, 1): 12}  # firmware, Control Mode and ID
    with open_chain(emulated_rig, timeout_s=60) as chain:
        for _ in range(4):
            assert {register: chain.bus.read(12, register) for register in expected} == expected
        emulated_rig.inject_faults(stale_replies=0.2)
        packets = emulated_rig.emulator.bus.received_packets = []
        chain.configure(pytest.fail)
    assert sdk.INST_WRITE not in {packet.instruction for packet in packets}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"encoder_error": [21]}, r"Servo 21 .*\(encoder\). Its position cannot be trusted"),
        ({"alert": [21]}, r"Servo 21 .*\(voltage\). Check the power supply"),
        ({"alert": [12]}, r"Servo 12 .*\(voltage\). Check the power supply"),
        ({"electrical_shock": [21]}, r"Servo 21 .*\(electrical shock\). The motor has too little power"),
    ],
)
def test_every_hardware_error_stops_the_move_and_blocks_torque(emulated_rig, fault, message):
    with open_chain(emulated_rig) as chain:
        chain.enable_torque()
        emulated_rig.inject_faults(**fault)
        with pytest.raises(SpoiledStep, match=message):
            chain.poll()
        assert chain.counts["servo_alerts"] == 1
        chain.release()
        with pytest.raises(SpoiledStep, match=message):
            chain.enable_torque()
    assert emulated_rig.torque_enabled_ids == []


def test_error_message_names_protocol_error(emulated_rig):
    emulated_rig.inject_faults(rejecting=[7], silent=[30])
    message = r"Servo 7 rejects the request with Result Fail\..* No valid reply from servo 30 "
    with open_chain(emulated_rig, timeout_s=0.1) as chain, pytest.raises(SpoiledStep, match=message):
        chain.read()
