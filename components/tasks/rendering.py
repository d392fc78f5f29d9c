"""Images of a rig's task: a drawing of the rig, and the camera frame with overlays. Neither needs a display."""

import cv2
import numpy as np
import torch

from ..angles import wrap_deg
from ..rig.kinematics import Kinematics
from ..rig.model_rendering import get_rig_renderer
from ..simulation.rendering import HEIGHT_PX, SUBPIXEL_BITS, WIDTH_PX
from ..simulation.scene import BACKGROUND_COLOR, GOAL_COLOR, OBJECT_COLOR, TEXT_COLOR, Color
from .model_problem import ModelProblem
from .rig_problem import GripperProblem, RigProblem
from .task import Task
from .task_environment import StepResult

MARGIN_MM = 24
MARKER_RING_MM = 4
GOAL_POINTER_OVERHANG_MM = 14
FINGER_COLOR: Color = (96, 108, 128)
MARKER_COLOR: Color = (0, 200, 255)


def render_schematic(problem: RigProblem, observation: np.ndarray, goal: np.ndarray, caption: str = "") -> np.ndarray:
    """Draw the robot and object in `observation`, `goal` and `caption` as an RGB image [HEIGHT_PX, WIDTH_PX, 3].

    A planar gripper is drawn from above, and a rig with `model:` in three dimensions.
    """
    goal_pose = compute_goal_pose(problem, observation, goal)
    if isinstance(problem, ModelProblem):
        joints_deg, _, object_pose = problem.kinematics.split_observation(observation)
        image = get_rig_renderer(problem.rig).render_frame(
            joints_deg, object_pose, goal_pose, compute_goal_radius_mm(problem)
        )
    else:
        assert isinstance(problem, GripperProblem)
        image = _render_top_view(problem, observation, goal_pose)
    return cv2.putText(image, caption, (12, 24), cv2.FONT_HERSHEY_SIMPLEX, 0.5, TEXT_COLOR, 1, cv2.LINE_AA)


def compute_goal_pose(problem: RigProblem, observation: np.ndarray, goal: np.ndarray) -> np.ndarray | None:
    """Return the x_mm, y_mm and angle_deg at which to draw `goal`, or None if the task draws no goal."""
    goal_pose = problem.task.goal_pose(problem.get_object_pose(observation), torch.tensor(goal))
    return None if goal_pose is None else goal_pose.numpy()


def compute_goal_radius_mm(problem: RigProblem) -> float:
    """Return the distance from a position goal that counts as success, or 0 for any other goal."""
    if problem.rig.object.is_hinged:
        return 0
    error_per_mm, _ = compute_error_rates(problem.task)
    return problem.task.tolerance / error_per_mm if error_per_mm else 0


def compute_error_rates(task: Task) -> tuple[float, float]:
    """Return the goal error per millimeter and per degree of object motion, which identify the goal's type."""
    achieved = task.achieved(torch.cat([torch.zeros(1, 3), torch.eye(3)]))
    per_x_mm, per_y_mm, per_rotation_deg = task.offset(achieved[1:], achieved[:1].expand(3, -1)).norm(dim=-1).tolist()
    return round(max(per_x_mm, per_y_mm), 3), round(per_rotation_deg, 3)


def interpolate_observations(problem: RigProblem, start: np.ndarray, end: np.ndarray, fraction: float) -> np.ndarray:
    """Return the observation at `fraction` of the way from `start` to `end`. The object takes the shortest rotation."""
    if isinstance(problem, GripperProblem):
        kinematics, markers = problem.kinematics, torch.tensor(np.array([start, end])).unflatten(-1, (-1, 3))
        start_pose, end_pose = torch.cat([kinematics.compute_joints_deg(markers), markers[:, -1]], dim=-1)
        pose_delta = end_pose - start_pose
        pose_delta[-1] = wrap_deg(pose_delta[-1])
        pose = start_pose + pose_delta * fraction
        return kinematics.compute_markers(pose[:-3], pose[-3:]).flatten().numpy()
    delta = end - start
    if problem.rig.object.is_hinged:
        delta[-1] = wrap_deg(delta[-1])
    elif start[-4:] @ end[-4:] < 0:  # The quaternion -q is the same rotation as q.
        delta[-4:] = -end[-4:] - start[-4:]
    return start + delta * fraction


def _render_top_view(problem: GripperProblem, observation: np.ndarray, goal_pose: np.ndarray | None) -> np.ndarray:
    rig, markers = problem.rig, torch.tensor(observation).reshape(-1, 3)
    canvas, object_pose = _Canvas(problem.kinematics), markers[-1].numpy()
    for piece in rig.object.pieces_mm:
        corners_mm = np.array([(corner.real, corner.imag) for corner in piece])
        canvas.fill_polygon(_to_rig_frame(corners_mm, object_pose), OBJECT_COLOR)
    ends_mm = problem.kinematics.compute_link_ends_mm(problem.kinematics.compute_joints_deg(markers))
    for finger, ends in zip(rig.fingers, ends_mm.split([len(finger.joints) for finger in rig.fingers]), strict=True):
        points_mm = np.vstack([finger.base_mm, ends.numpy()])
        for link, width_mm in enumerate(finger.widths_mm):
            canvas.draw_line(points_mm[link : link + 2], FINGER_COLOR, width_mm)
        for joint_mm in points_mm[:-1]:
            canvas.draw_circle(joint_mm, 3, BACKGROUND_COLOR, cv2.FILLED)

    if goal_pose is not None and rig.object.is_hinged:
        pointer_mm = _make_pointer(goal_pose, rig.object.radius_mm + GOAL_POINTER_OVERHANG_MM)
        canvas.draw_line(pointer_mm, GOAL_COLOR, 1.5)
        canvas.draw_circle(pointer_mm[1], 3.5, GOAL_COLOR, cv2.FILLED)
    elif goal_pose is not None:
        canvas.draw_circle(goal_pose[:2], problem.task.tolerance, GOAL_COLOR, 2)
    # The marker's x axis shows the orientation, which a symmetric outline does not.
    extent_mm = max(corner.real for piece in rig.object.pieces_mm for corner in piece)
    canvas.draw_line(_make_pointer(object_pose, extent_mm - 2), TEXT_COLOR, 2)
    canvas.draw_circle(object_pose[:2], 2.5, TEXT_COLOR, cv2.FILLED)
    return canvas.image


def render_camera_view(problem: RigProblem, result: StepResult) -> np.ndarray | None:
    """Return the camera frame of `result` as RGB [height, width, 3], or None if there is none.

    The measured markers, the object's pose and the goal are drawn on it if the frame has a homography.
    """
    picture = result.picture
    if not (picture and picture.jpeg):
        return None
    image = cv2.imdecode(np.frombuffer(picture.jpeg, np.uint8), cv2.IMREAD_COLOR_RGB)
    if image is None or picture.mm_to_px is None:
        return image
    mm_to_px, width_px = picture.mm_to_px, max(2, image.shape[1] // 320)

    def draw_line(points_mm: np.ndarray, color: Color) -> None:
        points_px = cv2.perspectiveTransform(points_mm[None].astype(float), mm_to_px)
        cv2.polylines(image, [points_px.round().astype(np.int32)], False, color, width_px, cv2.LINE_AA)

    if isinstance(problem, ModelProblem):
        radius_mm = problem.kinematics.object_radius_mm
    else:
        assert isinstance(problem, GripperProblem)
        radius_mm = problem.rig.object.radius_mm
        for pose in result.observation.reshape(-1, 3):
            draw_line(_make_ring(pose, MARKER_RING_MM), MARKER_COLOR)
    draw_line(_make_pointer(problem.get_object_pose(result.observation).numpy(), radius_mm), OBJECT_COLOR)
    goal_pose = compute_goal_pose(problem, result.observation, result.goal)
    if goal_pose is not None and problem.rig.object.is_hinged:
        draw_line(_make_pointer(goal_pose, radius_mm + GOAL_POINTER_OVERHANG_MM), GOAL_COLOR)
    elif goal_pose is not None:
        draw_line(_make_ring(goal_pose, problem.task.tolerance), GOAL_COLOR)
    return image


class _Canvas:
    """An image addressed in millimeters in the rig's frame, scaled to contain the reach of the fingers."""

    def __init__(self, kinematics: Kinematics) -> None:
        rig_object = kinematics.spec.object
        object_bounds_mm = np.add(rig_object.centre_mm, [[-rig_object.radius_mm], [rig_object.radius_mm]])
        ends_mm = kinematics.sample_link_ends_mm(256)
        points_mm = np.vstack([ends_mm.numpy(), kinematics.bases_mm.numpy(), object_bounds_mm])
        low_mm, high_mm = points_mm.min(axis=0) - MARGIN_MM, points_mm.max(axis=0) + MARGIN_MM
        self.center_mm = (low_mm + high_mm) / 2
        self.px_per_mm = float(min([WIDTH_PX, HEIGHT_PX] / (high_mm - low_mm)))
        self.image = np.full((HEIGHT_PX, WIDTH_PX, 3), BACKGROUND_COLOR, dtype=np.uint8)

    def fill_polygon(self, points_mm: np.ndarray, color: Color) -> None:
        cv2.fillConvexPoly(self.image, self._to_px(points_mm), color, cv2.LINE_AA, SUBPIXEL_BITS)

    def draw_line(self, points_mm: np.ndarray, color: Color, width_mm: float) -> None:
        width_px = max(1, round(width_mm * self.px_per_mm))
        cv2.polylines(self.image, [self._to_px(points_mm)], False, color, width_px, cv2.LINE_AA, SUBPIXEL_BITS)

    def draw_circle(self, center_mm: np.ndarray, radius_mm: float, color: Color, width_px: int) -> None:
        radius = round(radius_mm * self.px_per_mm * 2**SUBPIXEL_BITS)
        cv2.circle(self.image, self._to_px(center_mm).tolist(), radius, color, width_px, cv2.LINE_AA, SUBPIXEL_BITS)

    def _to_px(self, points_mm: np.ndarray) -> np.ndarray:
        points_px = (points_mm - self.center_mm) * [self.px_per_mm, -self.px_per_mm] + [WIDTH_PX / 2, HEIGHT_PX / 2]
        return np.round(points_px * 2**SUBPIXEL_BITS).astype(np.int32)


def _to_rig_frame(points_mm: np.ndarray, pose: np.ndarray) -> np.ndarray:
    cos, sin = np.cos(np.radians(pose[2])), np.sin(np.radians(pose[2]))
    return points_mm @ np.array([[cos, sin], [-sin, cos]]) + pose[:2]


def _make_ring(pose: np.ndarray, radius_mm: float) -> np.ndarray:
    angles = np.linspace(0, 2 * np.pi, 33)
    return pose[:2] + radius_mm * np.column_stack([np.cos(angles), np.sin(angles)])


def _make_pointer(pose: np.ndarray, length_mm: float) -> np.ndarray:
    return _to_rig_frame(np.array([[0, 0], [length_mm, 0]]), pose)
