"""The twin: benchmark regression, motor model, measurement noise and batching."""

import json
from pathlib import Path

import numpy as np
import pytest
from support import build_problem, collect_random_episodes

from griplab.components.rig.gripper_spec import GripperSpec, TwinPhysics
from griplab.components.rig.spec import get_builtin_rig_path, load_rig, migrate_stored_rig
from griplab.components.rig.twin import BatchedTwin, Twin

HOME_DEG = np.array([30.91, 59.09, 142.35, -52.35])


def make_twin(kind="valve", **physics):
    return Twin(load_rig(get_builtin_rig_path(kind)).model_copy(update={"twin": TwinPhysics(**physics)}))


@pytest.mark.parametrize("kind", ["valve", "cube"])
@pytest.mark.parametrize("version", [1, 2])
def test_physics_matches_recorded_benchmark(kind, version):
    """A physics change requires a new twin version, a new recording, and remeasuring every published figure."""
    rig = make_twin(kind, version=version)
    recorded = json.loads((Path(__file__).parent / f"twin-v{version}.json").read_text())[kind]
    readings = [rig.reset(seed=3), *(rig.move(np.array(goals)) for goals in recorded["goals_deg"])]
    np.testing.assert_allclose([reading.markers for reading in readings], recorded["markers"], atol=0.05)
    np.testing.assert_allclose([reading.duration_s for reading in readings], recorded["durations_s"])


@pytest.mark.parametrize(("task", "episode_count", "max_success_rate"), [("valve", 70, 0.03), ("cube", 200, 0.08)])
def test_random_policy_has_low_success_rate(task, episode_count, max_success_rate):
    episodes = collect_random_episodes(build_problem(task), episode_count)
    assert episodes.success.mean() < max_success_rate
    assert 1.1 < episodes.robot_time_s / episodes.steps < 1.5


def test_long_move_stops_at_timeout_and_holds_position():
    rig = make_twin(version=1, object_shift_mm=(0, 500))
    rig.reset(seed=0)
    reading = rig.move(HOME_DEG + np.array([0, -110, 0, 0]))
    assert reading.duration_s == pytest.approx(1.1)
    assert reading.sensors["servo_deg"][1] == pytest.approx(HOME_DEG[1] - 66.6, abs=1.5)
    rig.simulator.advance(100)
    np.testing.assert_allclose(rig.simulator.get_servos_deg(), reading.sensors["servo_deg"], atol=0.3)


def test_jammed_valve_stalls_finger_at_torque_limit():
    rig = make_twin(valve_friction_nm=1)
    start = rig.reset(seed=0)
    rig.simulator.goals_deg = np.array([140, 0, *HOME_DEG[2:]])
    rig.simulator.advance(100)
    assert rig.simulator.get_servos_deg()[0] < 95
    assert np.abs(rig.simulator.get_loads()).max() == pytest.approx(0.098)
    assert rig.simulator.get_markers()[-1, 2] == pytest.approx(start.markers[-1, 2], abs=1.5)


def test_readings_have_configured_noise_and_tick_quantization():
    rig = make_twin()
    rig.reset(seed=0)
    readings = [rig.reset() for _ in range(100)]
    assert np.std([reading.markers for reading in readings], axis=0).mean(axis=0) == pytest.approx([0.3] * 3, rel=0.1)
    ticks = (readings[0].sensors["servo_deg"][0] + 60) / (300 / 1023)
    assert ticks == pytest.approx(round(ticks))


def measure_free_move(change_deg, **motor):
    """Return the second servo's displacement in degrees after one move, with the valve out of reach."""
    rig = make_twin(object_shift_mm=(0, 500), servos={2: motor})
    start = rig.reset(seed=0).sensors["servo_deg"][1]
    return rig.move(HOME_DEG + np.array([0, change_deg, 0, 0])).sensors["servo_deg"][1] - start


def test_friction_causes_steady_state_error():
    assert measure_free_move(-20, friction_nm=0.02, stiffness_nm_per_rad=0.3, inertia_kgm2=1e-4) == pytest.approx(
        -20 + 3.8, abs=0.6
    )


def test_duty_limit_and_back_emf_bound_motor_speed():
    speed_deg_s = np.degrees((0.098 * 0.39 - 0.006) / 0.1)
    assert measure_free_move(-110, back_emf_nms_per_rad=0.1) == pytest.approx(-speed_deg_s, abs=1.5)


def test_delay_shortens_move_that_times_out():
    assert measure_free_move(-110, delay_s=0.1) - measure_free_move(-110, delay_s=0.0) > 1


def test_servo_id_override_takes_precedence_after_json_round_trip():
    spec = make_twin(servos={"XL-320": {"friction_nm": 0.02, "delay_s": 0}, 3: {"friction_nm": 0.01}}).spec
    spec = GripperSpec.model_validate(json.loads(spec.model_dump_json()))
    assert [(spec.get_motor(joint).friction_nm, spec.get_motor(joint).delay_s) for joint in spec.joints[1:3]] == [
        (0.02, 0),
        (0.01, 0),
    ]


def test_stored_rig_without_twin_version_migrates_to_version_1():
    stored = make_twin().spec.model_dump(mode="json")
    assert GripperSpec.model_validate(migrate_stored_rig(stored)).twin.version == 2
    del stored["twin"]["version"]
    assert GripperSpec.model_validate(migrate_stored_rig(stored)).twin.version == 1


def test_batched_twins_match_individual_twins():
    noise_free = {"marker_noise_mm": 0, "marker_noise_deg": 0}
    rigs = [make_twin("cube", **noise_free, servos={"XL-320": {"friction_nm": friction}}) for friction in (0.002, 0.02)]
    batch = BatchedTwin([rig.spec for rig in rigs], 1, np.random.default_rng(0))
    np.testing.assert_allclose(batch.reset(), [rig.reset().markers for rig in rigs], atol=1e-6)
    for goals_deg in ([[95, 10, 90, 0], [60, 30, 60, -20]], [[120, 20, 120, 0], [62, 30, 60, -20]]):
        expected_markers = [rig.move(np.array(goals)).markers for rig, goals in zip(rigs, goals_deg, strict=True)]
        np.testing.assert_allclose(batch.move(np.array(goals_deg), np.ones(2, bool)), expected_markers, atol=1e-6)


@pytest.mark.parametrize(
    "outline",
    [
        {"kind": "bar", "length_mm": 80, "width_mm": 17},
        {"kind": "disc", "diameter_mm": 60},
        {"kind": "polygon", "corners_mm": [[40, 0], [-20, 35], [-8, 0], [-20, -35]]},
    ],
    ids=lambda outline: outline["kind"],
)
@pytest.mark.parametrize("mounting", ["hinge", "tether"])
def test_object_motion_respects_mounting_for_any_outline(outline, mounting):
    rig_object = outline | {"mounting": mounting, "marker": 6, "centre_mm": [0, 85]}
    rig = Twin(GripperSpec.model_validate(make_twin().spec.model_dump() | {"object": rig_object, "symmetry": {}}))
    rig.reset(seed=0)
    low, high = np.array([joint.range_deg for joint in rig.spec.joints]).T
    poses = np.array([rig.move(goals).markers[-1] for goals in np.random.default_rng(0).uniform(low, high, (25, 4))])
    travel_mm, _, rotation_deg = np.ptp(poses, axis=0)
    assert travel_mm < 3 and rotation_deg > 5 if mounting == "hinge" else travel_mm > 10
