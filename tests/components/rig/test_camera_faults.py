"""Camera and object fault handling, tested through the stream reader and marker detector."""

import itertools
import time
from contextlib import closing

import cv2
import numpy as np
import pytest
from support import wait_until

from griplab.components.errors import UserError
from griplab.components.rig.hardware.vision.camera import Camera, _count_context_switches
from griplab.components.rig.hardware.vision.detector import MarkerDetector
from griplab.components.rig.protocol import RigFault, SpoiledStep


@pytest.mark.parametrize(
    ("fault", "counter"),
    [
        ({"hidden": [6], "brief_frames": 3}, "refused_frames"),
        ({"extra_markers": [4], "brief_frames": 3}, "refused_frames"),
        ({"extra_markers": [17]}, "foreign_markers"),
        ({"frozen": True, "brief_frames": 3}, "camera_frozen_frames"),
    ],
    ids=["hidden", "repeated", "foreign", "frozen"],
)
def test_transient_camera_fault_is_counted_and_readings_stay_accurate(emulated_rig, fault, counter):
    emulated_rig.inject_faults(queued_frames=0)
    rig = emulated_rig.update_spec(hardware__stale_frames=2).open_and_reset()
    for _ in range(30):  # The three faulty frames may all be dropped as stale.
        rig.move(emulated_rig.sample_goals(), lambda: emulated_rig.inject_faults(**fault))
        emulated_rig.assert_matches_ground_truth(
            rig.move(np.array(emulated_rig.emulator.get_ground_truth()["servo_deg"]))
        )
        if rig.health()[counter]:
            break
    assert rig.health()[counter] > 0
    assert rig.health()["spoiled_steps"] == 0


def test_four_frame_buffer_yields_no_stale_reading(emulated_rig):
    emulated_rig.inject_faults(queued_frames=4)
    rig = emulated_rig.open_and_reset()
    for rotation_deg in [4, 8, 12, 16]:  # Too small for the servo consistency check to detect a stale frame.
        emulated_rig.assert_matches_ground_truth(rig.move(np.array([31.0, 59 - rotation_deg, 142, -52])))


def test_frames_buffered_in_socket_are_dropped(emulated_rig, monkeypatch):
    rendered_frames, get_camera_state, process_frame = [], emulated_rig.emulator.get_camera_state, Camera._process_frame
    monkeypatch.setattr(
        emulated_rig.emulator, "get_camera_state", lambda: rendered_frames.append(1) or get_camera_state()
    )

    def process_frame_and_stall(camera, capture, request):
        process_frame(camera, capture, request)
        if request.done.is_set() and not stall_frame_counts:
            stall_frame_counts.append(len(rendered_frames))
            wait_until(lambda: len(rendered_frames) > stall_frame_counts[0] + 10)
            emulated_rig.inject_faults(hidden=[6])
            stall_frame_counts.append(len(rendered_frames))
            wait_until(lambda: camera._request and camera._request is not request)

    def count_switches_without_gil_waits():
        """In this process, a grab of a buffered frame may also wait for the emulator to release the GIL."""
        grab_index = next(call_indices) // 2  # The reader calls this before and after each grab.
        is_buffered = len(stall_frame_counts) == 2 and grab_index < stall_frame_counts[1]
        return 0 if is_buffered else _count_context_switches()

    stall_frame_counts, call_indices = [], itertools.count()
    monkeypatch.setattr(f"{Camera.__module__}._count_context_switches", count_switches_without_gil_waits)
    monkeypatch.setattr(Camera, "_process_frame", process_frame_and_stall)
    with closing(Camera(emulated_rig.spec.required_hardware.camera, (640, 480))) as camera:
        camera.read_frame()
        frame = camera.read_frame(after=5, timeout_s=60)
    assert [detection.id for detection in MarkerDetector("DICT_4X4_50").detect(frame)] == [0, 1, 2, 3, 4, 5]


def test_context_switch_count_tells_blocking_from_computing():
    def count_switches_during(function):
        initial_count = _count_context_switches()
        function()
        return _count_context_switches() - initial_count

    assert count_switches_during(lambda: time.sleep(0.05)) > 0
    assert min(count_switches_during(lambda: sum(range(10_000))) for _ in range(100)) == 0


def test_servo_consistency_check_rejects_stale_frame(emulated_rig):
    emulated_rig.inject_faults(queued_frames=4)
    rig = emulated_rig.update_spec(hardware__stale_frames=1).open_and_reset()
    for tip_deg in [0, 50, 0, 50]:
        emulated_rig.assert_matches_ground_truth(rig.move(np.array([31.0, tip_deg, 142, -52])))
    assert rig.health()["refused_frames"] > 0


def test_empty_stream_frames_do_not_affect_readings(emulated_rig):
    rig = emulated_rig.open_and_reset()
    emulated_rig.inject_faults(empty_frames=0.1)
    for _ in range(3):
        emulated_rig.assert_matches_ground_truth(rig.move(emulated_rig.sample_goals()))


def test_camera_displacement_does_not_affect_readings(emulated_rig):
    rig = emulated_rig.open_and_reset()
    emulated_rig.inject_faults(camera_tilt_deg=(-9, 10, 25), camera_shift_mm=(15, -10))
    emulated_rig.assert_matches_ground_truth(rig.reset())


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"hidden": [4]}, r"cannot see marker 4 \(finger 1 tip\)"),
        ({"extra_markers": [6]}, r"marker 6 \(valve\) more than once"),
        ({"hidden": [6], "extra_markers": [6]}, r"marker 6 \(valve\) \d+ mm from where"),
        ({"frozen": True}, "is frozen"),
        ({"stream_lost": True}, "sends no frames"),
    ],
    ids=["hidden", "repeated", "false-detection", "frozen", "lost"],
)
def test_persistent_fault_invalidates_step_and_fails_reset(emulated_rig, fault, message):
    rig = emulated_rig.shorten_timeouts().update_spec(hardware__stale_frames=4).open_and_reset()
    emulated_rig.inject_faults(**fault)
    with pytest.raises(SpoiledStep):
        rig.move(emulated_rig.sample_goals())
    with pytest.raises(RigFault, match="camera") as error_info:
        rig.reset()
    assert error_info.match(message)
    assert emulated_rig.torque_enabled_ids == []


def test_invalid_step_and_failed_reset_report_duration(emulated_rig):
    rig = emulated_rig.shorten_timeouts().open_and_reset()
    emulated_rig.inject_faults(hidden=[6])
    with pytest.raises(SpoiledStep) as invalid_step:
        rig.move(np.array([31.0, -55, 142, -52]))  # Too far to reach before the timeout.
    assert invalid_step.value.duration_s == pytest.approx(
        emulated_rig.spec.motion.timeout_s + emulated_rig.spec.motion.settle_s
    )
    with pytest.raises(RigFault) as fault:
        rig.reset()
    assert fault.value.duration_s > 3 * emulated_rig.spec.motion.home_rest_s


def test_reading_homography_projects_poses_onto_markers(emulated_rig):
    reading = emulated_rig.open().reset()
    assert reading.frame_jpeg is None
    image = cv2.imdecode(np.frombuffer(reading.picture.jpeg, np.uint8), cv2.IMREAD_COLOR)
    projected_px = cv2.perspectiveTransform(reading.markers[None, :, :2], reading.picture.mm_to_px)[0]
    detected_px = {detection.id: detection.center_px for detection in MarkerDetector("DICT_4X4_50").detect(image)}
    np.testing.assert_allclose(
        projected_px, [detected_px[marker_id] for marker_id in emulated_rig.spec.marker_ids], atol=2.5
    )


def test_lost_stream_reconnects(emulated_rig):
    rig = emulated_rig.open_and_reset()
    emulated_rig.inject_faults(stream_lost=True)
    with pytest.raises(SpoiledStep):
        rig.move(emulated_rig.sample_goals())
    emulated_rig.inject_faults(stream_lost=False)
    emulated_rig.assert_matches_ground_truth(rig.reset())
    assert rig.health()["camera_reconnects"] >= 1


def test_reconnect_with_different_frame_size_fails_reset(emulated_rig):
    rig = emulated_rig.shorten_timeouts().open_and_reset()
    emulated_rig.inject_faults(stream_lost=True)
    with pytest.raises(SpoiledStep):
        rig.move(emulated_rig.sample_goals())
    emulated_rig.inject_faults(stream_lost=False, frame_scale=2)
    with pytest.raises(RigFault, match="frames are 1280x960, but its calibration is for 640x480"):
        rig.reset()


@pytest.mark.parametrize("is_size_known", [True, False])
def test_open_rejects_wrong_frame_size(emulated_rig, is_size_known):
    emulated_rig.inject_faults(frame_scale=2)
    if not is_size_known:
        emulated_rig.update_spec(hardware__calibration__image_size=None)
    with pytest.raises(UserError, match=r"frames are 1280x960, but its calibration is for (about )?6\d\dx4\d\d"):
        emulated_rig.open()


def test_consecutive_invalid_steps_raise_rig_fault(emulated_rig):
    rig = emulated_rig.shorten_timeouts().update_spec(hardware__safety__max_spoiled_steps=1).open_and_reset()
    for error_type in (SpoiledStep, RigFault):
        emulated_rig.inject_faults(hidden=[5])
        with pytest.raises(error_type, match="marker 5"):
            rig.move(emulated_rig.sample_goals())
        emulated_rig.inject_faults(hidden=[])
        if error_type is SpoiledStep:
            rig.reset()


def test_displaced_cube_fails_reset(make_emulated_rig):
    emulated_rig = make_emulated_rig("cube").update_spec(hardware__safety__give_up_s=0)
    rig = emulated_rig.open_and_reset()
    rig.move(np.array([130.0, 40, 130, 40]))
    assert rig.reset().markers[-1, :2] == pytest.approx([0, 85], abs=8)
    rig.move(np.array([130.0, 40, 130, 40]))
    emulated_rig.inject_faults(cube_stuck=True)
    with pytest.raises(RigFault, match=r"The cube is \d+ mm from its start position; .*cube_return_mm is 15"):
        rig.reset()
    assert rig.health()["reset_retries"] == 2
    assert emulated_rig.torque_enabled_ids == []
