"""The tasks `turn` and `push`, the state of a rig with a model, and tasks that read sensors."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from griplab.components.collect import make_random_actor, run_episode
from griplab.components.errors import UserError
from griplab.components.learning.dry_run import check_training
from griplab.components.learning.learner import Learner
from griplab.components.learning.saving import load_policy, save_policy
from griplab.components.policy.policy import Policy
from griplab.components.rig.model_spec import WORKSPACE_RADIUS_MM, ModelPhysics
from griplab.components.rig.spec import get_builtin_rig_path
from griplab.components.settings import Settings
from griplab.components.store.episodes import concatenate_episodes
from griplab.components.tasks.catalog import describe_problem, make_problem, open_environment
from griplab.flows.presets import resolve_settings

TURN, PUSH = (make_problem(describe_problem(task)) for task in ("turn", "push"))
SENSOR_TASK = """
from griplab.components.tasks.task import Task

class Relax(Task):
    object = "valve"
    steps_per_episode = 4
    twin = {twin!r}
    sensors = {sensors!r}

    def judge_step(self, step):
        return -next(iter(step.after.sensors.values())).abs().sum(dim=-1), None
"""


def collect_episodes(problem, count):
    environment, rng, episodes = open_environment(problem), np.random.default_rng(0), []
    for _ in range(count):
        actor = make_random_actor(problem.layout.action_size, rng)
        run_episode(environment, environment.reset(rng, reseed=True), actor, episodes.append)
    return concatenate_episodes(episodes)


@pytest.fixture
def make_sensor_problem(tmp_path, monkeypatch):
    def make(twin, sensors):
        module = f"relax_{twin}_{next(iter(sensors))}"
        (tmp_path / f"{module}.py").write_text(SENSOR_TASK.format(twin=twin, sensors=sensors))
        monkeypatch.syspath_prepend(tmp_path)
        return make_problem(describe_problem(f"{module}:Relax"))

    return make


def test_turn_has_the_rules_of_dclaw_turn_random():
    rng = np.random.default_rng(0)
    goals_deg = np.array([TURN.sample_goal(TURN.rest_observation.numpy(), rng)[0] for _ in range(300)]) % 360
    assert 120 <= goals_deg.min() < 125 and 235 < goals_deg.max() <= 240
    _, success = TURN.task.judge(torch.tensor([[179.0 + 5.7], [179.0 + 5.8], [179.0 - 360]]), torch.tensor([179.0]))
    assert success.tolist() == [True, False, True]
    assert (TURN.steps_per_episode, TURN.task.ends_on_success) == (40, False)


@given(x_mm=st.integers(-120, 120), y_mm=st.integers(-60, 60), seed=st.integers(0, 1000))
def test_push_goal_is_50_to_100_mm_from_the_cube_and_in_the_workspace(x_mm, y_mm, seed):
    center_mm = np.array(PUSH.rig.object.centre_mm)
    position_mm = center_mm + np.array([x_mm, y_mm])
    goal_mm = np.array(PUSH.task.draw_goal(torch.tensor([*position_mm, 0]), np.random.default_rng(seed)))
    assert 50 <= np.linalg.norm(goal_mm - position_mm) <= 100
    assert np.linalg.norm(goal_mm - center_mm) <= WORKSPACE_RADIUS_MM


@pytest.mark.parametrize("problem", [TURN, PUSH], ids=["turn", "push"])
def test_random_actions_rarely_succeed_and_observations_record_their_goals(problem):
    episodes = collect_episodes(problem, 20)
    assert episodes.success.sum() <= 1
    joints_deg, goals_deg, _ = problem.kinematics.split_observation(torch.tensor(episodes.observations))
    rows = episodes.observation_rows
    assert (goals_deg[rows + 1] - joints_deg[rows]).abs().max() == pytest.approx(problem.rig.max_step_deg, abs=0.1)
    np.testing.assert_allclose(problem.to_transitions(episodes).reward, episodes.rewards, atol=1e-2)


@given(seed=st.integers(0, 1000))
def test_state_of_a_free_body_converts_back_to_the_same_cube(seed):
    observation = PUSH.rest_observation.clone()
    quaternion = torch.randn(4, generator=torch.Generator().manual_seed(seed))
    observation[-4:] = quaternion / quaternion.norm()
    restored = PUSH.encoder.to_observation(PUSH.encoder.to_state(observation))
    torch.testing.assert_close(restored[:-4], observation[:-4])
    rotations = (Rotation.from_quat(values[-4:].numpy(), scalar_first=True) for values in (restored, observation))
    difference = (next(rotations).inv() * next(rotations)).as_matrix()
    np.testing.assert_allclose(difference, difference.round(), atol=1e-3)


def test_yaw_of_a_tipped_cube_is_insensitive_to_noise():
    tipped = Rotation.from_euler("yz", [90, 30], degrees=True)
    noisy = Rotation.from_rotvec(np.random.default_rng(0).normal(0, 0.5, (20, 3)), degrees=True) * tipped
    observations = PUSH.rest_observation.repeat(20, 1)
    observations[:, -4:] = torch.tensor(noisy.as_quat(scalar_first=True))
    np.testing.assert_allclose(PUSH.get_object_pose(observations)[:, 2] % 90, 30, atol=2)


@pytest.mark.parametrize(
    ("task", "rig", "message"),
    [("push", "cube", "on a table, but .* on a tether"), ("cube", "push", "on a tether"), ("turn", "push", "hinge")],
)
def test_task_refuses_a_rig_with_another_mounting(task, rig, message):
    with pytest.raises(UserError, match=message):
        describe_problem(task, get_builtin_rig_path(rig))


def test_calibration_moves_the_fingertips_refreshes_buffers_and_is_saved_with_the_policy(tmp_path):
    problem = make_problem(PUSH.spec)
    learner = Learner(Policy(problem, resolve_settings("dyna", "push"), seed=0))
    episodes = collect_episodes(problem, 1)
    learner.add_episodes(episodes, 0)
    assert problem.calibrate(PUSH.rig.model_copy(update={"twin": ModelPhysics(base_shift_mm=(10, 0, -5))}))
    learner.refresh_buffers()
    save_policy(tmp_path / "policy.safetensors", learner.policy)

    transitions, stored = problem.to_transitions(episodes), learner.real_buffer.unpack(learner.real_buffer.rows[:50])
    torch.testing.assert_close(stored.steps.reward, transitions.reward)
    torch.testing.assert_close(stored.derived.chunk(2, 1)[0], problem.encoder.compute_body_features(transitions.state))
    encoders = (load_policy(tmp_path / "policy.safetensors").problem.encoder, PUSH.encoder)
    shifts_mm = torch.sub(*(encoder.get_fingertips_mm(transitions.state) for encoder in encoders))
    np.testing.assert_allclose(shifts_mm[:, 0], [[10, 0, -5]] * 50, atol=1e-3)


def test_push_goal_beyond_reach_is_refused():
    assert PUSH.validate_goal([250, 40]).tolist() == [250, 40]
    with pytest.raises(UserError, match="beyond the reach"):
        PUSH.validate_goal([-600, 0])


@pytest.mark.parametrize("twin", ["valve", "turn"])
def test_reward_reads_live_and_stored_sensors_which_the_policy_does_not_see(make_sensor_problem, twin):
    problem = make_sensor_problem(twin, {"servo_load": None})
    episodes = collect_episodes(problem, 2)
    expected_rewards = -np.abs(episodes.sensors["servo_load"][episodes.observation_rows + 1]).sum(axis=1)
    transitions = problem.to_transitions(episodes)
    assert expected_rewards.min() < -0.01
    np.testing.assert_allclose(episodes.rewards, expected_rewards, atol=1e-6)
    np.testing.assert_allclose(transitions.reward, expected_rewards, atol=1e-6)
    bare_states = problem.encoder.to_state(torch.tensor(episodes.observations[episodes.observation_rows]))
    for compute_inputs in (problem.features, lambda *inputs: problem.model_inputs(*inputs, transitions.action)):
        torch.testing.assert_close(
            *(compute_inputs(state, transitions.goal) for state in (bare_states, transitions.state))
        )


def test_sensor_that_the_twin_lacks_passes_the_dry_run_but_not_simulation_training(make_sensor_problem):
    spec = make_sensor_problem("turn", {"tip_force": 3}).spec
    check_training(spec, Settings(exploration={"warmup_steps": 4}))
    with pytest.raises(UserError, match=r"'tip_force', which the twin does not simulate.*--preset dyna"):
        check_training(spec, Settings(practice={"rounds": 1}))


def test_missing_sensor_is_named_with_the_available_ones(make_sensor_problem):
    with pytest.raises(UserError, match=r"sensor 'tip_force' of size 3.* 'servo_load'"):
        collect_episodes(make_sensor_problem("turn", {"tip_force": 3}), 1)
