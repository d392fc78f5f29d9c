"""The valve and cube tasks: rewards, goals, features, kinematics and mirror augmentation."""

from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st
from support import build_problem, collect_random_episodes

import griplab.components.tasks.env  # noqa: F401 - registers the environments
from griplab.components.errors import UserError
from griplab.components.learning.learner import relabel_goals
from griplab.components.rig.gripper_spec import Symmetry
from griplab.components.rig.simulator import PlanarSimulator
from griplab.components.rig.spec import get_builtin_rig_path, load_rig
from griplab.components.tasks.catalog import describe_problem
from griplab.components.tasks.compatibility import check_policy_compatible
from griplab.components.tasks.task import CubeTask, Rules, ValveTask

VALVE = build_problem("valve")
ACTIONS = st.lists(st.floats(-1, 1, width=32, allow_subnormal=False), min_size=4, max_size=4).map(torch.tensor)
ANGLES = st.floats(-180, 180, width=32, allow_subnormal=False)  # Training flushes subnormals to zero.


@pytest.mark.parametrize(
    ("task", "achieved", "goal", "reward", "success"),
    [
        (ValveTask(), [179], [-179], 498, True),
        (ValveTask(), [-178], [178], -4, False),
        (ValveTask(), [10], [-170], -180, False),
        (ValveTask(), [0], [3], 497, True),
        (ValveTask(Rules(tolerance=5, success_bonus=10)), [-178], [178], 6, True),
        (CubeTask(), [44, 82], [50, 90], 490, True),
        (CubeTask(), [41, 78], [50, 90], -15, False),
    ],
)
def test_reward_and_success_match_rules(task, achieved, goal, reward, success):
    result = task.judge(torch.tensor(achieved, dtype=torch.float32), torch.tensor(goal, dtype=torch.float32))
    assert (result[0].item(), result[1].item()) == (reward, success)


def test_sampled_goals_cover_documented_ranges():
    rng, pose = np.random.default_rng(0), torch.tensor([0, 75, 170.0])
    offsets = (np.array([ValveTask().draw_goal(pose, rng) for _ in range(3000)]) - 170) % 360
    assert (offsets.min(), offsets.max()) == pytest.approx((20, 340), abs=0.5)
    x, y = np.array([CubeTask().draw_goal(pose, rng) for _ in range(3000)]).T
    assert (np.abs(x).min(), np.abs(x).max(), y.min(), y.max()) == pytest.approx((46, 61, 80, 100), abs=0.1)
    assert (x > 0).mean() == pytest.approx(0.5, abs=0.03)


@given(ACTIONS, ANGLES, ANGLES)
def test_features_and_differences_are_periodic_in_angle(action, angle, goal):
    state = torch.cat([VALVE.kinematics.to_goals_deg(action), torch.tensor([angle])])
    rotated = state + torch.tensor([0, 0, 0, 0, 360])
    goal = torch.tensor([angle + goal * 0.99])
    torch.testing.assert_close(VALVE.features(rotated, goal), VALVE.features(state, goal - 360), atol=1e-3, rtol=0)
    assert VALVE.difference(rotated + 2, state).tolist() == pytest.approx([2] * 5, abs=1e-3)


@given(ACTIONS, ANGLES)
def test_forward_and_inverse_kinematics_match_simulator(action, angle):
    joints_deg, simulator = VALVE.kinematics.to_goals_deg(action), PlanarSimulator(VALVE.rig)
    simulator.set_state(joints_deg.numpy(), np.array([0, 75, angle]))
    markers = torch.tensor(simulator.get_markers(), dtype=torch.float32)
    computed_markers = VALVE.kinematics.compute_markers(joints_deg, torch.tensor([0, 75, angle]))
    torch.testing.assert_close(computed_markers[:, :2], markers[:, :2], atol=1e-3, rtol=0)
    torch.testing.assert_close(VALVE.kinematics.compute_joints_deg(markers), joints_deg, atol=1e-3, rtol=0)


@pytest.mark.parametrize("task", ["valve", "cube"])
def test_mirrored_transitions_match_simulator(task):
    problem = build_problem(task)
    steps = problem.to_transitions(collect_random_episodes(problem, 8 if task == "cube" else 2))
    mirrored, simulator = problem.mirror_transitions(steps), PlanarSimulator(problem.rig)

    def simulate(batch):
        next_states = []
        for state, action in zip(batch.state, batch.action, strict=True):
            simulator.set_state(state[:4].numpy(), problem.encoder.get_object_pose(state).numpy())
            simulator.goals_deg = problem.kinematics.to_goals_deg(action).numpy()
            simulator.advance(25)
            next_states.append(
                problem.encoder.to_state(torch.tensor(simulator.get_markers(), dtype=torch.float32).flatten())
            )
        return torch.stack(next_states)

    expected = problem.mirror_transitions(replace(steps, next_state=simulate(steps))).next_state
    assert problem.difference(simulate(mirrored), expected).abs().amax(dim=1).quantile(0.8) < 0.5
    torch.testing.assert_close(problem.rejudged(mirrored).reward, steps.reward, atol=1e-3, rtol=0)


def test_only_declared_symmetries_are_used():
    asymmetric = build_problem("valve", rig=VALVE.rig.model_copy(update={"symmetry": Symmetry()}))
    state, quarter_rotation = torch.tensor([60, 10, 120, -10, 20.0]), torch.tensor([0, 0, 0, 0, 90])
    assert VALVE.has_mirror_augmentation and not asymmetric.has_mirror_augmentation
    assert torch.allclose(
        VALVE.encoder.compute_body_features(state),
        VALVE.encoder.compute_body_features(state + quarter_rotation),
        atol=1e-4,
    )
    assert not torch.allclose(
        asymmetric.encoder.compute_body_features(state),
        asymmetric.encoder.compute_body_features(state + quarter_rotation),
        atol=0.1,
    )


def test_changed_tolerance_recomputes_stored_rewards():
    episodes = collect_random_episodes(VALVE, 3)
    assert np.array_equal(VALVE.to_transitions(episodes).reward, episodes.rewards)
    lenient = build_problem("valve", rules=Rules(tolerance=130)).to_transitions(episodes)
    assert np.array_equal(lenient.terminated, episodes.rewards >= -130) and lenient.terminated.any()


def test_relabeled_goals_are_rescored_and_independent_of_next_state():
    steps = VALVE.to_transitions(collect_random_episodes(VALVE, 10))
    relabeled = relabel_goals(VALVE, steps, 0.8, torch.Generator().manual_seed(0))
    assert (relabeled.goal != steps.goal).float().mean() == pytest.approx(0.8, abs=0.08)
    error = ((relabeled.goal[:, 0] - relabeled.next_state[:, -1] + 180) % 360 - 180).abs()
    torch.testing.assert_close(relabeled.reward, 500 * (error <= 3) - error)
    with_other_next_state = relabel_goals(
        VALVE, replace(steps, next_state=steps.state), 0.8, torch.Generator().manual_seed(0)
    )
    assert torch.equal(with_other_next_state.goal, relabeled.goal)


@pytest.mark.parametrize("task", ["valve", "cube"])
def test_marker_representation_has_16_features(task):
    problem = build_problem(task, view="markers")
    blank = problem.blank_steps()
    assert problem.features(blank.state, blank.goal).shape == (1, 16)


@pytest.mark.parametrize("name", ["griplab/Valve-v0", "griplab/Cube-v0"])
def test_registered_environments_pass_gymnasium_checker(name):
    with gymnasium.make(name, render_mode="rgb_array") as env:
        check_env(env.unwrapped)
        env.reset(seed=0)
        observation, reward, terminated, _, info = env.step(np.zeros(4))
        goals = observation["achieved_goal"], observation["desired_goal"]
        assert env.unwrapped.compute_reward(*goals, info) == reward
        assert env.unwrapped.compute_terminated(*goals, info) == terminated


def test_geometry_check_accepts_small_and_rejects_large_link_change(tmp_path):
    def describe_with_link(length_mm):
        path = tmp_path / "rig.yaml"
        path.write_text(get_builtin_rig_path("valve").read_text().replace("link_mm: 45", f"link_mm: {length_mm}"))
        return describe_problem("valve", load_rig(path))

    check_policy_compatible("The data", describe_with_link(46), VALVE.spec)
    with pytest.raises(UserError, match=r"The data is incompatible: its fingers.0.joints.1.link_mm is 60, not 45\."):
        check_policy_compatible("The data", describe_with_link(60), VALVE.spec)
