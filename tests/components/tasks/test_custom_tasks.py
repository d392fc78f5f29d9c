"""Custom tasks: the documented examples, other objects and finger counts, and validation errors."""

import sys

import numpy as np
import pytest
import torch
from support import PROJECT_ROOT, TINY_SETTINGS, build_learner, build_problem, collect_random_episodes
from support.rigs import build_rig

from griplab.components.collect import run_episode
from griplab.components.errors import UserError
from griplab.components.learning.learner import Learner
from griplab.components.learning.saving import load_policy, save_policy
from griplab.components.learning.training import Budget, TrainingLoop
from griplab.components.policy.policy import Policy
from griplab.components.tasks.catalog import describe_problem, make_problem, open_environment
from griplab.components.tasks.rendering import FINGER_COLOR, OBJECT_COLOR, render_schematic
from griplab.components.tasks.task import Rules
from griplab.flows.presets import resolve_settings

EXAMPLES_DIRECTORY = PROJECT_ROOT / "docs" / "examples"
HOME_DEG = [30.91, 59.09, 142.35, -52.35]
TASK_IMPORTS = "from griplab.components.tasks.task import Task, ValveTask\n"


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    """Append a temporary directory to `sys.path`, where a workspace goes."""
    monkeypatch.setattr(sys, "path", [*sys.path, str(EXAMPLES_DIRECTORY), str(tmp_path)])
    yield tmp_path
    sys.modules.pop("custom_task", None)


def train_briefly(learner):
    loop, environment = TrainingLoop(learner, Budget(steps=55), seed=0), open_environment(learner.problem)
    while loop.counters.steps < 55:
        loop.run_episode(environment, lambda episode: None)
    assert len(learner.synthetic_buffer)
    return learner.policy


@pytest.mark.parametrize("view", ["joints", "markers"])
def test_spin_reward_is_rotation_across_180_degrees(view):
    problem = build_problem("valve_tasks:Spin", view=view)
    poses = torch.tensor([[0, 75, 170.0], [0, 75, -165.0]])
    states = problem.encoder.to_state(
        problem.kinematics.compute_markers(torch.tensor([HOME_DEG] * 2), poses).flatten(1)
    )
    reward, terminated = problem.reward_function.compute_reward_and_termination(
        states, torch.zeros(2, 4), states.flip(0), torch.zeros(2, 0)
    )
    assert reward.tolist() == [25, -25] and not terminated.any()
    assert (problem.layout.goal_size, problem.layout.has_success) == (0, False)


def test_mirrored_spin_negates_reward():
    problem = build_problem("valve_tasks:Spin")
    episodes = collect_random_episodes(problem, 2)
    rotations_deg = np.diff(np.unwrap(episodes.observations[:21, -1], period=360))
    np.testing.assert_allclose(episodes.rewards[:20], rotations_deg, atol=1e-3)
    np.testing.assert_allclose(
        problem.mirror_transitions(problem.to_transitions(episodes)).reward, -episodes.rewards, atol=1e-3
    )


def test_hold_continues_after_success_and_scores_last_step():
    problem, episodes = build_problem("valve_tasks:Hold"), []
    environment, hold_action = open_environment(problem), problem.kinematics.to_actions(torch.tensor(HOME_DEG)).numpy()
    angle_deg = environment.reset(np.random.default_rng(0), reseed=True).observation[-1]
    start = environment.reset(np.random.default_rng(0), reseed=True, goal=angle_deg)
    run_episode(environment, start, lambda result: hold_action, episodes.append)
    assert (episodes[0].steps, episodes[0].success[0], episodes[0].terminated[0]) == (20, True, False)
    assert episodes[0].rewards.min() > 47 and not problem.to_transitions(episodes[0]).terminated.any()


def test_fingertip_reward_penalizes_distance_beyond_60_mm():
    problem = build_problem("valve_tasks:KeepClose")
    # The first finger points along +x, and the second straight ahead.
    state, goal = torch.tensor([0, 0, 90, 0, 20.0]), torch.tensor([30.0])
    first_tip_mm = np.hypot(31.5 + 62 + 45, 75)
    assert problem.reward_function.compute_reward_and_termination(state, torch.zeros(4), state, goal)[
        0
    ] == pytest.approx(-10 - 0.5 * (first_tip_mm - 60))


@pytest.mark.parametrize(
    "task", ["cube_twist:CubeTwist", *(f"valve_tasks:{name}" for name in ("To90", "Hold", "Spin", "KeepClose"))]
)
def test_example_task_trains_and_recomputed_rewards_match_collected(task, workspace):
    policy = train_briefly(build_learner(task, TINY_SETTINGS))
    episodes = collect_random_episodes(policy.problem, 1)
    np.testing.assert_allclose(policy.problem.to_transitions(episodes).reward, episodes.rewards, atol=1e-3)
    save_policy(workspace / "policy", policy)
    inputs = episodes.observations[1], episodes.goals[1]
    assert np.array_equal(load_policy(workspace / "policy").act(*inputs), policy.act(*inputs))


def make_finger(index, base_mm, heading_deg):
    def make_joint(id_, center_deg):
        return {
            **{"servo": "XL-320", "id": id_, "sign": 1, "offset_deg": center_deg - 150, "home_deg": center_deg - 45},
            **{"range_deg": [center_deg - 50, center_deg + 50], "link_mm": 45, "marker": {"id": id_, "along_mm": 40}},
        }

    joints = [make_joint(10 + 2 * index, heading_deg), make_joint(11 + 2 * index, 0)]
    return {"base_mm": base_mm, "base_marker": 30 + index, "joints": joints}


@pytest.mark.parametrize(
    ("task", "finger_count", "rig_object"),
    [
        ("valve", 3, {"kind": "bar", "mounting": "hinge", "length_mm": 70, "width_mm": 15}),
        ("cube", 4, {"kind": "disc", "mounting": "tether", "diameter_mm": 50}),
        ("valve", 2, {"kind": "polygon", "mounting": "hinge", "corners_mm": [[35, 0], [-20, 25], [-20, -25]]}),
    ],
)
def test_any_outline_and_finger_count_trains_and_renders(task, finger_count, rig_object):
    angles = np.arange(finger_count) * 2 * np.pi / finger_count
    fingers = [
        make_finger(index, [100 * np.cos(angle), 100 * np.sin(angle)], np.degrees(angle) - 180)
        for index, angle in enumerate(angles)
    ]
    rig = build_rig({"fingers": fingers, "object": rig_object | {"marker": 6, "centre_mm": [0, 0]}, "symmetry": {}})
    problem = build_problem(task, rig=rig)
    train_briefly(Learner(Policy(problem, resolve_settings("dyna", task, TINY_SETTINGS), seed=0)))
    episodes = collect_random_episodes(problem, 1)
    assert problem.to_transitions(episodes).state.shape[1] == 2 * finger_count + (1 if task == "valve" else 3)
    image = render_schematic(problem, episodes.observations[1], episodes.goals[1])
    for color in (FINGER_COLOR, OBJECT_COLOR):
        rows, columns = (image == color).all(axis=-1).nonzero()
        assert len(rows) > 500 and 0 < rows.min() < rows.max() < 359 and 0 < columns.min() < columns.max() < 479


def test_task_rejects_object_with_another_mounting():
    with pytest.raises(UserError, match=r"on a hinge, but the rig 'paper-cube' has a cube on a tether"):
        describe_problem("valve", build_rig({}, "cube"))


def test_task_module_may_have_standard_library_name(workspace):
    for name in ("test", "random"):
        (workspace / f"{name}.py").write_text(f"{TASK_IMPORTS}class CustomTask(ValveTask):\n    tolerance = 7\n")
        assert build_problem(f"{name}:CustomTask").task.tolerance == 7


def test_environment_module_may_have_standard_library_name(workspace):
    (workspace / "code.py").write_text("import gymnasium, toy_envs\ngymnasium.register('Hidden-v0', toy_envs.Coin)")
    assert build_problem("gym:code:Hidden-v0").layout.observation_size == 2


def test_saved_policy_keeps_rules_after_class_is_edited(workspace):
    (workspace / "custom_task.py").write_text(f"{TASK_IMPORTS}class CustomTask(ValveTask):\n    pass\n")
    policy = build_learner("custom_task:CustomTask", TINY_SETTINGS).policy
    episodes = collect_random_episodes(policy.problem, 1)
    inputs = episodes.observations[0], episodes.observations[0, -1:] + 8
    expected_action = policy.act(*inputs)
    save_policy(workspace / "policy", policy)
    sys.modules["custom_task"].CustomTask.tolerance = 20
    assert np.array_equal(load_policy(workspace / "policy").act(*inputs), expected_action)
    assert make_problem(policy.problem.spec).task.tolerance == 3  # The spec that a plan stores.


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("class CustomTask: pass", "not a subclass"),
        ("class CustomTask(Task): object = 'valve'", "must define steps_per_episode, tolerance, achieved, draw_goal"),
        ("class CustomTask(ValveTask): object = 'door'", "has the object 'door'"),
        ("class CustomTask(ValveTask): tolerance = -1", "tolerance: must be greater than 0"),
        ("class CustomTask(ValveTask): draw_goal = lambda self, pose, rng: [1, 2]", r"returned the shape \[2\]"),
        ("class CustomTask(ValveTask): judge_step = lambda self, step: (step.turn_deg.sum(), None)", "one reward"),
        (
            "class CustomTask(ValveTask): reward = lambda self, error, success: -error if success else error",
            "custom_task.py, line 2",
        ),
    ],
)
def test_invalid_task_is_rejected_before_run(workspace, source, message):
    (workspace / "custom_task.py").write_text(f"{TASK_IMPORTS}{source}\n")
    with pytest.raises(UserError, match=message):
        describe_problem("custom_task:CustomTask", rules=Rules())
