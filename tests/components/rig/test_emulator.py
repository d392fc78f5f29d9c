"""The emulator, compared with the ROBOTIS manual and with the twin."""

import json
import struct

import dynamixel_sdk as sdk
import httpx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from griplab.components.angles import wrap_deg
from griplab.components.rig.emulator.servo import (
    EmulatedServo,
    Packet,
    compute_crc,
    execute_instruction,
    extract_packets,
    split_instructions,
)
from griplab.components.rig.hardware.servos.tables import CONTROL_TABLES, XL320, XL430, Register
from griplab.components.rig.twin import Twin

HEADER_LIKE_BYTES = st.lists(st.sampled_from([0xFF, 0xFF, 0xFD, 0x00, 0x07]), max_size=30).map(bytes)
PACKETS = st.builds(Packet, st.integers(0, 252), st.sampled_from([1, 2, 3, 0x55]), HEADER_LIKE_BYTES)


@pytest.fixture
def examples(external_data):
    document = json.loads((external_data / "dynamixel" / "protocol2-packets.json").read_text())
    return {example["name"]: example for example in document["manual"] + document["constructed"]}


@pytest.fixture
def encode_examples(examples):
    return lambda *names: b"".join(bytes.fromhex(examples[name]["hex"]) for name in names)


def send_request(servos, request):
    """Execute the encoded `request` on `servos`, and return the encoded replies."""
    [packet] = extract_packets(bytearray(request))
    instructions = split_instructions(packet, list(servos))
    replies = [(instruction, execute_instruction(servos[instruction.id], instruction)) for instruction in instructions]
    return b"".join(reply.encode() for instruction, reply in replies if instruction.expects_reply)


def test_crc_has_the_standard_check_value():
    assert compute_crc(b"123456789") == struct.pack("<H", 0xFEE8)


def test_every_example_packet_decodes_and_encodes(examples):
    for example in examples.values():
        error = b"" if example["error"] is None else bytes([example["error"]])
        packet = Packet(example["id"], example["instruction"], error + bytes.fromhex(example["params"]))
        assert packet.encode() == bytes.fromhex(example["hex"])
        assert extract_packets(bytearray.fromhex(example["hex"])) == [packet]


def test_replies_match_manual_examples(encode_examples):
    first, second = EmulatedServo("XL430", 1, 57600), EmulatedServo("XL430", 2, 57600)
    for servo, position in ((first, 166), (second, 2079)):
        servo.model_number, servo.firmware, servo[XL430.position] = 1030, 38, position
    first[XL430.voltage], second[XL430.temperature] = 119, 36
    servos = {1: first, 2: second}
    for request, *replies in [
        ("ping", "ping_reply_1"),
        ("ping_broadcast", "ping_reply_1", "ping_reply_2"),
        ("read", "read_reply_1"),
        ("sync_read", "read_reply_1", "sync_read_reply_2"),
        ("bulk_read", "bulk_read_reply_1", "bulk_read_reply_2"),
        *((name, "ack") for name in ("factory_reset", "reboot", "clear", "reg_write", "action", "write")),
        ("bulk_write",),
    ]:
        assert send_request(servos, encode_examples(request)) == encode_examples(*replies), request
    assert [first[XL430.goal], first[Register(104, 4)], first[Register(32, 2)], second[Register(31, 1)]] == [
        512,
        200,
        160,
        80,
    ]
    assert send_request(servos, encode_examples("sync_write")) == b""
    assert [first[XL430.goal], second[XL430.goal]] == [150, 170]


def test_xl320_replies_match_its_control_table(encode_examples):
    servos = {servo_id: EmulatedServo("XL-320", servo_id, 1000000) for servo_id in (1, 2, 3, 4)}
    assert send_request(servos, encode_examples("ping")) == encode_examples("xl320_ping_reply")
    assert send_request(servos, encode_examples("xl320_goal_512")) == encode_examples("ack")
    assert send_request(servos, Packet(1, sdk.INST_WRITE, b"\x06\x00\x2c\x01").encode()) == encode_examples(
        "access_error_reply"
    )
    servos[1].set_hardware_error("voltage")
    assert send_request(servos, Packet(1, sdk.INST_READ, b"\x1e\x00\x02\x00").encode()) == encode_examples(
        "alert_reply"
    )
    send_request(servos, encode_examples("xl320_torque_off_all"))
    assert servos[1][XL320.torque_enable] == 0


def test_driver_sends_reference_home_packet(emulated_rig, encode_examples):
    received_packets = emulated_rig.emulator.bus.received_packets = []
    emulated_rig.open_and_reset()
    assert encode_examples("xl320_home_valve") in [packet.encode() for packet in received_packets]


@given(st.lists(PACKETS, max_size=4), HEADER_LIKE_BYTES, st.integers(1, 20))
def test_extract_packets_handles_noise_stuffing_and_fragmentation(packets, noise, chunk_size):
    stream, received, extracted = b"".join(noise + packet.encode() for packet in packets), bytearray(), []
    for start in range(0, len(stream), chunk_size):
        received += stream[start : start + chunk_size]
        extracted += extract_packets(received)
    assert extracted == packets


@given(st.sampled_from(sorted(CONTROL_TABLES)), st.floats(-1, 1, allow_subnormal=False))
def test_signed_load_round_trips(model, fraction):
    servo = EmulatedServo(model, 1, 57600)
    servo.report_load(fraction)
    assert servo.table.decode_load(servo[servo.table.load]) == pytest.approx(fraction, abs=2e-3)


def test_load_decoding_matches_manual():
    assert XL320.decode_load(0x400 | 512) == pytest.approx(-0.5, abs=1e-3)
    assert XL430.decode_load(0x10000 - 500) == -0.5


def test_emulator_motion_matches_twin(emulated_rig):
    twin, rig = Twin(emulated_rig.spec), emulated_rig.open_and_reset()
    differences_deg = []
    for _ in range(12):
        truth, goals_deg = emulated_rig.emulator.get_ground_truth(), emulated_rig.sample_goals()
        twin.simulator.set_state(np.array(truth["servo_deg"]), np.array(truth["markers"][-1]))
        simulated, real = twin.move(goals_deg), rig.move(goals_deg)
        differences_deg.append(np.abs(wrap_deg(simulated.markers - real.markers)[:, 2]).max())
        assert real.duration_s == pytest.approx(simulated.duration_s, abs=0.1)
    assert np.median(differences_deg) < 2


def test_consecutive_frames_of_static_scene_differ(emulated_rig):
    patch = np.full((8, 8), 128, np.uint8)
    frames = np.array([emulated_rig.emulator.renderer.add_noise(patch) for _ in range(20_000)])
    assert (frames[1:] != frames[:-1]).any(axis=(1, 2)).all()


def test_faults_and_truth_are_served_on_loopback(emulated_rig):
    assert emulated_rig.emulator.url.startswith("http://127.0.0.1:")
    with httpx.Client(base_url=emulated_rig.emulator.url, trust_env=False, timeout=60) as client:
        assert client.put("/faults", json={"hidden": [6]}).json()["hidden"] == [6]
        assert "Did you mean 'hidden'" in client.put("/faults", json={"hiden": [6]}).json()["error"]
        assert client.get("/truth").json()["markers"][0] == [31.5, 0, 0]
    assert emulated_rig.emulator.gripper.faults.hidden == (6,)
