"""Training and Gymnasium environments on emulated hardware."""

import cv2
import gymnasium
import numpy as np
import pytest
from mlflow import MlflowClient
from support import TINY_SETTINGS, build_problem, get_artifact_directory

import griplab.components.tasks.env  # noqa: F401 - registers the environments
from griplab.components.collect import make_random_actor, run_episode
from griplab.components.rig.spec import load_rig
from griplab.components.tasks.catalog import open_environment
from griplab.flows.train import train
from griplab.flows.workspace import Workspace


def test_custom_gripper_trains_from_rig_file(make_emulated_rig, other_gripper, lab, cli, tmp_path):
    emulated_rig = make_emulated_rig(other_gripper).update_spec(hardware__record_frames=True)
    check_output = cli("rig", "check", emulated_rig.write_rig_file(), "--picture", tmp_path / "check.png")
    assert check_output.status == 0, check_output.out

    settings = TINY_SETTINGS | {"evaluation.test_episodes": 1}
    result = train("valve", "dyna", str(emulated_rig.write_rig_file()), steps=60, settings=settings, workspace=lab)
    assert emulated_rig.torque_enabled_ids == []
    assert [servo.unlimited_torque_count for servo in emulated_rig.servos] == [0] * 4

    episodes = Workspace(lab).store.open(result.dataset).read(frames=True).episodes
    row_count, sensors = len(episodes.observations), episodes.sensors
    assert episodes.steps == 60
    assert {name: values.shape for name, values in sensors.items()} == {
        **dict.fromkeys(["servo_deg", "servo_load", "servo_temperature_c", "servo_voltage_v"], (row_count, 4)),
        **dict.fromkeys(["time_s", "travel_s"], (row_count, 1)),
    }
    assert (np.diff(sensors["time_s"][:, 0]) > 0).all()
    first_link_deg = episodes.observations.reshape(row_count, -1, 3)[:, 2, 2]
    np.testing.assert_allclose(first_link_deg, sensors["servo_deg"][:, 0], atol=0.6)
    assert np.ptp(first_link_deg) > 45
    assert len(episodes.frames_jpeg) == row_count
    assert cv2.imdecode(np.frombuffer(episodes.frames_jpeg[-1], np.uint8), cv2.IMREAD_COLOR).shape == (480, 640, 3)

    metrics = MlflowClient(result.tracking_uri).get_run(result.run_id).data.metrics
    assert metrics["rig/temperature_c_servo_21"] == pytest.approx(26, abs=3)
    assert (
        load_rig(get_artifact_directory(result) / "rig.yaml").required_hardware.calibration
        == emulated_rig.spec.required_hardware.calibration
    )


def test_invalid_step_is_not_stored(emulated_rig):
    environment, stored_episodes, rng = (
        open_environment(build_problem("valve", rig=emulated_rig.spec)),
        [],
        np.random.default_rng(0),
    )
    act, steps = make_random_actor(4, rng), []

    def inject_power_cycle(step):
        steps.append(step)
        if len(steps) == 3:
            emulated_rig.inject_faults(power_cycle=[2])

    assert not run_episode(
        environment, environment.reset(rng, reseed=True), act, stored_episodes.append, on_step=inject_power_cycle
    )
    environment.close()
    assert stored_episodes[0].lengths.tolist() == [3] and not stored_episodes[0].terminated[0]


def test_hardware_rig_works_as_gymnasium_environment(make_emulated_rig):
    emulated_rig = make_emulated_rig("cube")
    with gymnasium.make("griplab/Cube-v0", rig=emulated_rig.write_rig_file()) as env:
        env.reset(seed=0)
        observation, reward, *_ = env.step(np.float32([0.6, 0.3, 0.6, 0.3]))
        assert observation["achieved_goal"] == pytest.approx(
            emulated_rig.emulator.get_ground_truth()["markers"][-1][:2], abs=0.6
        )
        assert reward == pytest.approx(-np.linalg.norm(observation["achieved_goal"] - observation["desired_goal"]))
        assert emulated_rig.torque_enabled_ids == [1, 2, 3, 4]
    assert emulated_rig.torque_enabled_ids == []


def test_resume_accepts_new_port_and_rejects_another_rig(make_emulated_rig, lab, cli):
    first, settings = (
        make_emulated_rig(),
        TINY_SETTINGS | {"exploration.warmup_steps": 2, "evaluation.test_episodes": 0},
    )
    run = train("valve", "dyna", str(first.write_rig_file()), steps=3, settings=settings, workspace=lab).run
    before = Workspace(lab).store.open(run).read()
    other, reconnected = make_emulated_rig().update_spec(name="second"), make_emulated_rig()
    for emulated_rig in (first, other, reconnected):
        emulated_rig.emulator.bus.received_packets = []

    rejected_output = cli("resume", run, "--steps", 2, "--rig", other.write_rig_file(), workspace=lab)
    assert rejected_output.status == 2 and "not 'second' (" in rejected_output.err
    assert cli("resume", run, "--steps", 2, "--rig", reconnected.write_rig_file(), "--json").json["real_steps"] == 5
    assert [bool(emulated_rig.emulator.bus.received_packets) for emulated_rig in (first, other, reconnected)] == [
        False,
        False,
        True,
    ]
    assert Workspace(lab).store.open(run).read(before.numbers).digest == before.digest
