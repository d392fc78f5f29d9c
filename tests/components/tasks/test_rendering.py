"""Images of a task on a rig with `model:`."""

import cv2
import numpy as np
import pytest
from support import build_problem

from griplab.components.rig.model_rendering import get_rig_renderer, render_rig
from griplab.components.rig.protocol import Picture
from griplab.components.simulation.scene import GOAL_COLOR
from griplab.components.tasks.rendering import interpolate_observations, render_camera_view, render_schematic
from griplab.components.tasks.task_environment import StepResult


def test_goal_is_drawn_at_its_position():
    problem = build_problem("push")
    observation, camera = problem.rest_observation.numpy(), get_rig_renderer(problem.rig).model_renderer.camera
    goal_mm = observation[-7:-4] + np.float32([0, 70, 0])
    is_changed = (render_schematic(problem, observation, goal_mm[:2]) != render_rig(problem.rig)).any(axis=-1)
    expected_px = camera.project_points(goal_mm / 1000, 480, 360)[:2]
    assert np.argwhere(is_changed).mean(axis=0)[::-1] == pytest.approx(expected_px, abs=3)


def test_interpolation_takes_shortest_rotation():
    problem = build_problem("turn")
    start, end = np.zeros((2, problem.layout.observation_size))
    start[-1], end[-1], end[0] = 170, -170, 8
    assert interpolate_observations(problem, start, end, 0.25)[[0, -1]] == pytest.approx([2, 175])
    problem = build_problem("push")
    start = problem.rest_observation.numpy()
    assert interpolate_observations(problem, start, np.append(start[:-4], -start[-4:]), 0.5) == pytest.approx(start)


def test_camera_view_has_goal_only_with_homography():
    problem = build_problem("push")
    jpeg = cv2.imencode(".jpg", np.zeros((200, 600, 3), np.uint8))[1].tobytes()

    def render_view(mm_to_px):
        result = StepResult(problem.rest_observation.numpy(), np.float32([300, 100]), picture=Picture(jpeg, mm_to_px))
        return render_camera_view(problem, result)

    assert not render_view(None).any()
    assert tuple(render_view(np.eye(3))[100, 300 + round(problem.task.tolerance)]) == GOAL_COLOR
