from dataclasses import replace

import mujoco
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from griplab.components.collect import run_episode
from griplab.components.fitting.model_excitation import CLEARANCE_MM
from griplab.components.fitting.model_identifier import ModelIdentifier
from griplab.components.fitting.model_transitions import compute_residuals
from griplab.components.fitting.priors import apply_offsets
from griplab.components.fitting.solver import MAX_NORMALIZED_OFFSET
from griplab.components.rig.demo import DemoModelRig
from griplab.components.rig.model_kinematics import ModelKinematics, get_model_parts
from griplab.components.rig.model_simulator import build_model_spec
from griplab.components.rig.model_spec import JointPhysics, ModelPhysics
from griplab.components.rig.model_twin import ModelTwin
from griplab.components.store.episodes import concatenate_episodes
from griplab.components.tasks.catalog import describe_problem, make_problem
from griplab.components.tasks.task_environment import RigEnvironment

TURN, PUSH = (make_problem(describe_problem(task)) for task in ("turn", "push"))
IDENTIFIER = ModelIdentifier()


def collect_transitions(problem, rig, episode_count):
    environment, rng, episodes = RigEnvironment(problem, rig), np.random.default_rng(0), []
    for _ in range(episode_count):
        policy = IDENTIFIER.make_excitation_policy(problem.rig, rng)
        start = environment.reset(rng, reseed=False)
        run_episode(environment, start, lambda result, policy=policy: policy(result.observation), episodes.append)
    return IDENTIFIER.to_transitions(concatenate_episodes(episodes), problem.rig)


def compute_fingertips_mm(twin, joints_deg):
    kinematics = ModelKinematics(twin)
    kinematics.calibrate(build_model_spec(twin).compile())
    return kinematics.compute_fingertips_mm(torch.tensor(joints_deg, dtype=torch.float32))


def make_twin(problem, **physics):
    twin = ModelPhysics(joint_noise_deg=0, object_noise_mm=0, **physics)
    return ModelTwin(problem.rig.model_copy(update={"twin": twin}))


def test_identification_recovers_hidden_errors_and_predicts_held_out_steps():
    rig = DemoModelRig(TURN.rig)
    transitions = collect_transitions(TURN, rig, 5)
    is_held_out = IDENTIFIER.select_held_out(len(transitions))
    twin = IDENTIFIER.identify(TURN.rig, transitions[~is_held_out], max_evaluations=7).twin
    before, after = (IDENTIFIER.measure_accuracy(spec, transitions, is_held_out) for spec in (TURN.rig, twin))
    assert after.joints_deg < before.joints_deg / 8 and after.object_deg < before.object_deg / 8
    assert after.explained > 0.8
    # Zeros and the base pose compensate for each other, so the fingertips' positions are compared.
    specs = (rig.spec, TURN.rig, twin)
    true_mm, *estimates_mm = (compute_fingertips_mm(spec, transitions.joints_deg[:, 0]) for spec in specs)
    nominal_error_mm, fitted_error_mm = ((tips_mm - true_mm).norm(dim=-1).mean() for tips_mm in estimates_mm)
    assert fitted_error_mm < nominal_error_mm / 4


def test_gain_that_is_wrong_by_a_factor_of_four_is_identified_and_contacts_are_reported_untested():
    joints = dict.fromkeys(TURN.rig.joint_names, JointPhysics(gain_factor=0.25, damping_factor=4))
    rig = make_twin(TURN, joints=joints, base_shift_mm=(0, 0, 200))
    transitions = collect_transitions(TURN, rig, 1)
    prior = TURN.rig.model_copy(update={"twin": ModelPhysics(base_shift_mm=(0, 0, 200))})
    posterior = IDENTIFIER.identify(prior, transitions, max_evaluations=12)
    assert IDENTIFIER.measure_accuracy(posterior.twin, transitions).joints_deg < 0.05
    assert posterior.twin.twin.joints["swing1"].damping_factor == pytest.approx(4, rel=0.25)
    assert {"base_shift_mm x", "contact_friction_factor"} <= set(posterior.poorly_identified)
    assert "joints' damping_factor" not in posterior.poorly_identified


@pytest.mark.parametrize("problem", [TURN, PUSH], ids=["turn", "push"])
def test_true_twin_has_no_residuals_and_excitation_moves_the_object(problem):
    rig = make_twin(problem, delay_s=0.025)
    transitions = collect_transitions(problem, rig, 3)
    residuals = np.abs(compute_residuals([rig.spec], transitions)[0])
    assert residuals[:, : len(rig.spec.joints)].max() < 0.3
    assert np.quantile(residuals, 0.75, axis=0).max() < 0.5  # A pushed cube tilts slightly, and is taken to lie flat.
    assert (np.abs(IDENTIFIER.compute_displacements(rig.spec, transitions)).max(axis=1) > 1).mean() > 0.15


def test_excitation_keeps_goals_in_range_and_clear_of_the_table():
    goals_deg = collect_transitions(PUSH, make_twin(PUSH), 4).goals_deg[:, 1]
    assert (goals_deg >= PUSH.kinematics.low_deg.numpy()).all() and (
        goals_deg <= PUSH.kinematics.high_deg.numpy()
    ).all()
    parts, distances_mm = get_model_parts(PUSH.rig), []
    model, data = parts.model, mujoco.MjData(parts.model)
    for row in goals_deg:
        data.qpos[model.jnt_qposadr[parts.joints]] = np.radians(row)
        mujoco.mj_kinematics(model, data)
        tip = parts.robot_geoms[-1]
        distances_mm.append(1000 * mujoco.mj_geomDistance(model, data, model.geom("table").id, tip, 1, None))
    assert CLEARANCE_MM - 0.5 < min(distances_mm) < CLEARANCE_MM + 5


def test_camera_noise_in_height_and_tilt_does_not_move_a_resting_cube():
    rig = make_twin(PUSH, base_shift_mm=(0, 0, 200))
    transitions = collect_transitions(PUSH, rig, 1)
    poses = transitions.object_poses.copy()
    poses[..., 2] -= 3
    tilted = Rotation.from_euler("x", 3, degrees=True) * Rotation.from_quat(poses[..., 3:], scalar_first=True)
    poses[..., 3:] = tilted.as_quat(scalar_first=True)
    assert np.abs(compute_residuals([rig.spec], replace(transitions, object_poses=poses))[0, :, -3:]).max() < 0.1


@pytest.mark.parametrize("rig", [TURN.rig, PUSH.rig], ids=["turn", "push"])
@pytest.mark.parametrize("sign", [-1, 1])
def test_extreme_offsets_give_a_valid_rig_even_when_a_fit_is_the_next_prior(rig, sign):
    twin = IDENTIFIER.expand_parameters(rig)
    priors = IDENTIFIER.list_priors(twin)
    for _ in range(5):
        twin = apply_offsets(twin, priors, np.full(len(priors), sign * MAX_NORMALIZED_OFFSET))
    assert (twin.twin.object_friction_factor, twin.twin.contact_offset_mm) == (1000.0**sign, 20 * sign)
    assert build_model_spec(twin).compile().nu == len(rig.joints)


def test_control_period_after_a_late_goal_is_not_fitted():
    transitions = collect_transitions(TURN, make_twin(TURN), 1)
    transitions.durations_s[7] = 0.4
    assert np.flatnonzero(~IDENTIFIER.find_valid_transitions(TURN.rig, transitions)).tolist() == [7]
