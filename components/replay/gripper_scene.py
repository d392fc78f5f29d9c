"""The replay page's top view of a planar gripper. Lengths are in millimeters."""

import numpy as np
import torch

from ..tasks.rendering import compute_error_rates, compute_goal_pose, compute_goal_radius_mm
from ..tasks.rig_problem import GripperProblem
from .comparison import PredictionSamples, ReplayedEpisode
from .selection import StoredEpisode
from .serialization import Json, to_rounded_list


def describe_gripper_scene(
    recorded: StoredEpisode, predictions: PredictionSamples | None, replay: ReplayedEpisode | None
) -> Json:
    """Return the shapes of the gripper of `recorded`, and its poses in `recorded`, `predictions` and `replay`."""
    problem, episode = recorded.problem, recorded.episode
    assert isinstance(problem, GripperProblem)
    rig, goal_pose = problem.rig, compute_goal_pose(problem, episode.observations[0], episode.goals[0])
    _, error_per_deg = compute_error_rates(problem.task)
    corners = [corner for piece in rig.object.pieces_mm for corner in piece]
    return {
        "kind": rig.object.kind,
        "outlines": [
            [[round(point.real, 1), round(point.imag, 1)] for point in piece] for piece in rig.object.pieces_mm
        ],
        "radius_mm": rig.object.radius_mm,
        "pointer_mm": max(corner.real for corner in corners) - 2,
        "has_angle_goal": rig.object.is_hinged or error_per_deg > 0,
        "goal_radius_mm": compute_goal_radius_mm(problem),
        "fingers": [
            {"base": finger.base_mm, "links": len(finger.joints), "width": finger.width_mm} for finger in rig.fingers
        ],
        "goal": None if goal_pose is None else to_rounded_list(goal_pose, 1),
        "poses": _compute_poses(problem, episode.observations),
        "predicted": _compute_poses(problem, predictions.samples.swapaxes(0, 1)) if predictions else None,
        "replayed": _compute_poses(problem, replay.observations) if replay else None,
    }


def _compute_poses(problem: GripperProblem, observations: np.ndarray) -> list:
    """Return poses [..., 2 * joints + 3]: x and y of each link's end, then the object's x, y and angle."""
    markers = torch.tensor(observations).unflatten(-1, (-1, 3))
    ends_mm = problem.kinematics.compute_link_ends_mm(problem.kinematics.compute_joints_deg(markers))
    return to_rounded_list(torch.cat([ends_mm.flatten(-2), markers[..., -1, :]], dim=-1).numpy(), 1)
