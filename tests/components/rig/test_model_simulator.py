"""The kinematics, simulator, twin and table guard of rigs with a model."""

import mujoco
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from griplab.components.rig.clearance import TABLE_CLEARANCE_MM, TableGuard
from griplab.components.rig.demo import DemoModelRig
from griplab.components.rig.model_kinematics import ModelKinematics, get_model_parts
from griplab.components.rig.model_simulator import ModelSimulator, build_model_spec, export_mjcf
from griplab.components.rig.model_spec import WORKSPACE_RADIUS_MM, JointPhysics, ModelPhysics
from griplab.components.rig.model_twin import ModelTwin
from griplab.components.rig.spec import get_builtin_rig_path, load_rig

CLAW, ARM = (load_rig(get_builtin_rig_path(name)) for name in ("turn", "push"))
SEEDS = st.integers(0, 2**32 - 1)


def replace_physics(rig, **values):
    return rig.model_copy(update={"twin": ModelPhysics(**values)})


def sample_joints_deg(rig, rng):
    return np.array([rng.uniform(*joint.range_deg) for joint in rig.joints])


def compute_data(rig, joints_deg):
    model = build_model_spec(rig).compile()
    data = mujoco.MjData(model)
    data.qpos[model.jnt_qposadr[get_model_parts(rig).joints]] = np.radians(joints_deg)
    mujoco.mj_kinematics(model, data)
    return model, data


def measure_table_distance_mm(joints_deg):
    model, data = compute_data(ARM, joints_deg)
    moving_geoms = [geom for geom in get_model_parts(ARM).robot_geoms if model.body_weldid[model.geom_bodyid[geom]] > 2]
    return 1000 * min(
        mujoco.mj_geomDistance(model, data, model.geom("table").id, geom, 1, None) for geom in moving_geoms
    )


@pytest.mark.parametrize("rig", [CLAW, ARM], ids=["claw", "arm"])
@given(seed=SEEDS)
def test_fingertips_are_fixed_in_the_last_links_of_the_mujoco_model(rig, seed):
    kinematics, local_positions_mm = ModelKinematics(rig), []
    for joints_deg in (np.zeros(len(rig.joints)), sample_joints_deg(rig, np.random.default_rng(seed))):
        model, data = compute_data(rig, joints_deg)
        links = [body for body in model.jnt_bodyid[get_model_parts(rig).joints] if body not in model.body_parentid]
        tips_mm = kinematics.compute_fingertips_mm(torch.tensor(joints_deg, dtype=torch.float32)).numpy()
        offsets_mm = tips_mm - 1000 * data.xpos[links]
        local_positions_mm.append(np.einsum("tij,ti->tj", data.xmat[links].reshape(-1, 3, 3), offsets_mm))
    np.testing.assert_allclose(*local_positions_mm, atol=0.01)
    assert (np.linalg.norm(local_positions_mm[0], axis=1) > 30).all()


def test_symmetry_order_of_three_armed_valve_and_cube():
    assert [ModelKinematics(rig).symmetry_order for rig in (CLAW, ARM)] == [3, 4]


def test_zero_error_is_the_true_angle_minus_the_reported_one():
    shifted = replace_physics(ARM, joints={"elbow": JointPhysics(zero_deg=4)})
    _, shifted_data = compute_data(shifted, [10, -30, 100])
    np.testing.assert_allclose(shifted_data.geom_xpos, compute_data(ARM, [10, -30, 104])[1].geom_xpos, atol=1e-9)


def test_base_moves_about_the_object_and_leaves_the_object_in_place():
    parts, joints_deg = get_model_parts(CLAW), [0, 20] * 3
    moved = replace_physics(CLAW, base_shift_mm=(1, 2, 3), base_rotation_deg=(0, 0, 90))
    before_m, after_m = (compute_data(rig, joints_deg)[1].geom_xpos for rig in (CLAW, moved))
    x_m, y_m, z_m = before_m[parts.robot_geoms].T
    np.testing.assert_allclose(after_m[parts.robot_geoms].T, [0.001 - y_m, 0.002 + x_m, 0.003 + z_m], atol=1e-6)
    np.testing.assert_allclose(after_m[parts.object_geoms], before_m[parts.object_geoms])


def test_delay_of_one_control_period_shifts_the_response_by_one_step():
    simulator = ModelSimulator([CLAW, replace_physics(CLAW, delay_s=CLAW.control_period_s)])
    responses_deg = []
    for _ in range(2):
        simulator.stream(simulator.home_deg + [10, 0] * 3)
        responses_deg.append(simulator.get_servos_deg()[:, 0])
    assert responses_deg[0][0] > 5 and responses_deg[0][1] == pytest.approx(0, abs=0.01)
    assert responses_deg[1][1] == pytest.approx(responses_deg[0][0], abs=0.05)


def test_exported_mjcf_reproduces_the_twin_in_plain_mujoco():
    rig = DemoModelRig(CLAW).spec
    simulator, model = ModelSimulator(rig), mujoco.MjModel.from_xml_string(export_mjcf(rig))
    data, columns = mujoco.MjData(model), model.jnt_qposadr[get_model_parts(rig).joints]
    for goals_deg in [simulator.home_deg] * 10 + [simulator.home_deg + [10, -5] * 3]:
        simulator.stream(goals_deg)
        data.ctrl[:] = np.radians(goals_deg)
        mujoco.mj_step(model, data, round(rig.control_period_s / model.opt.timestep))
    np.testing.assert_allclose(np.degrees(data.qpos[columns]), simulator.get_servos_deg(), atol=0.5)


def test_reset_samples_the_valve_angle_and_counts_its_travel():
    twin = ModelTwin(CLAW)
    readings = [twin.reset() for _ in range(40)]
    angles_deg = np.array([reading.object_pose[0] for reading in readings])
    assert -60.2 < angles_deg.min() < -40 and 40 < angles_deg.max() < 60.2
    assert readings[1].duration_s == pytest.approx(abs(angles_deg[1] - angles_deg[0]) / 120 + 0.2, abs=0.03)


def test_reset_leaves_the_cube_where_it_lies_unless_it_left_the_workspace():
    twin = ModelTwin(ARM)
    pose = twin.reset(seed=1).object_pose
    np.testing.assert_allclose(twin.reset().object_pose, pose, atol=3)
    twin.simulator.set_state(twin.simulator.home_deg, pose + np.array([400, 0, 0, 0, 0, 0, 0]))
    assert np.linalg.norm(twin.reset().object_pose[:2] - ARM.object.centre_mm) < WORKSPACE_RADIUS_MM + 2


@given(seed=SEEDS)
def test_table_guard_keeps_a_descending_arm_above_the_table_without_stopping_it(seed):
    guard, rng = TableGuard(ARM), np.random.default_rng(seed)
    joints_deg = np.array([joint.home_deg for joint in ARM.joints])
    low_deg, high_deg = np.transpose([joint.range_deg for joint in ARM.joints])
    for _ in range(8):
        goals_deg = (joints_deg + np.array([4, rng.uniform(3, 6), rng.uniform(-1, 1)])).clip(low_deg, high_deg)
        limited_deg = guard.limit_goals(goals_deg, joints_deg)
        assert np.abs(limited_deg - joints_deg).max() <= ARM.max_step_deg + 1e-9
        joints_deg = limited_deg
    assert measure_table_distance_mm(joints_deg) == pytest.approx(TABLE_CLEARANCE_MM + 0.5, abs=0.5)
    assert joints_deg[0] == pytest.approx(32)
