"""An orthographic camera, and its automatic placement. Lengths are in meters."""

from dataclasses import dataclass
from functools import cached_property

import mujoco
import numpy as np

from .rasterizer import make_depth_buffer, rasterize_triangles
from .scene import PartBatch, Scene
from .structure import compute_kinematics

ELEVATION_DEG = 28
AZIMUTHS_DEG = range(-70, 290, 30)
"""The candidates avoid the axes, along which parts often hide each other."""
MARGIN_FRACTION = 0.08
VISIBILITY_SIZE_PX = 96
OBJECT_VISIBILITY_WEIGHT = 2


@dataclass(frozen=True)
class Camera:
    """An orthographic camera with +z up.

    Attributes:
        azimuth_deg: The direction from the target to the camera, from +x toward +y.
        elevation_deg: The angle of that direction above the horizon.
        target: [3], the point at the center of the image.
        view_height: The length that the image's height spans.
    """

    azimuth_deg: float
    elevation_deg: float
    target: np.ndarray
    view_height: float

    @cached_property
    def axes(self) -> np.ndarray:
        """[3, 3], the directions right, down and forward in the world frame."""
        azimuth, elevation = np.radians([self.azimuth_deg, self.elevation_deg])
        right = np.array([-np.sin(azimuth), np.cos(azimuth), 0])
        forward = -np.array(
            [np.cos(azimuth) * np.cos(elevation), np.sin(azimuth) * np.cos(elevation), np.sin(elevation)]
        )
        return np.array([right, np.cross(forward, right), forward])

    def project_points(self, points: np.ndarray, width_px: int, height_px: int) -> np.ndarray:
        """Return x, y and depth in pixels [..., 3] of `points` [..., 3]. Pixel centers have integer coordinates."""
        center_px = np.array([(width_px - 1) / 2, (height_px - 1) / 2, 0])
        return (points - self.target) @ (self.axes.T * height_px / self.view_height) + center_px


def fit_camera(scene: Scene, qpos_samples: np.ndarray, aspect_ratio: float) -> Camera:
    """Return the camera that shows the object and the ends of the kinematic chains best.

    Args:
        scene: The scene to show.
        qpos_samples: [samples, nq], configurations that must fit in the image. The first selects the azimuth.
        aspect_ratio: The image's width divided by its height.
    """
    batch = PartBatch(scene.parts)
    poses = [compute_kinematics(scene.model, qpos) for qpos in qpos_samples]
    points = np.vstack([_select_framed_points(scene, batch, data) for data in poses])
    cameras = [_frame_points(points, azimuth_deg, aspect_ratio) for azimuth_deg in AZIMUTHS_DEG]
    corners = batch.compute_vertices(poses[0])[batch.faces]
    face_bodies = np.array([part.body_id for part in scene.parts])[batch.face_parts]
    weights = _compute_visibility_weights(scene)

    def compute_visibility(camera: Camera) -> float:
        size_px = round(VISIBILITY_SIZE_PX * aspect_ratio), VISIBILITY_SIZE_PX
        unshaded_corners = np.pad(camera.project_points(corners, *size_px), [(0, 0), (0, 0), (0, 1)])
        fragments = rasterize_triangles(unshaded_corners, make_depth_buffer(*size_px))
        pixel_counts = np.bincount(face_bodies[fragments.triangles], minlength=scene.model.nbody)
        return float(weights @ np.log1p(pixel_counts))

    return max(cameras, key=compute_visibility)


def _select_framed_points(scene: Scene, batch: PartBatch, data: mujoco.MjData) -> np.ndarray:
    """Return the vertices [points, 3] of all parts, except static ones larger than all moving ones together."""
    part_points = batch.split_vertices(batch.compute_vertices(data))
    moving_points = [
        points for part, points in zip(scene.parts, part_points, strict=True) if scene.model.body_weldid[part.body_id]
    ]
    max_extent = np.ptp(np.vstack(moving_points or part_points), axis=0).max()
    framed_points = [points for points in part_points if np.ptp(points, axis=0).max() <= max_extent]
    if scene.goal_parts:
        framed_points.append(PartBatch(scene.goal_parts).compute_vertices(data))
    return np.vstack(framed_points)


def _frame_points(points: np.ndarray, azimuth_deg: float, aspect_ratio: float) -> Camera:
    axes = Camera(azimuth_deg, ELEVATION_DEG, np.zeros(3), 1).axes
    coordinates = axes @ points.T
    low, high = coordinates.min(axis=1), coordinates.max(axis=1)
    width, height, _ = (high - low) * (1 + 2 * MARGIN_FRACTION)
    return Camera(azimuth_deg, ELEVATION_DEG, (low + high) / 2 @ axes, float(max(height, width / aspect_ratio)))


def _compute_visibility_weights(scene: Scene) -> np.ndarray:
    """Return the weight [nbody] of the object's bodies, and of the moving bodies that no moving body is attached to."""
    model = scene.model
    weld_ids = model.body_weldid
    inner_ids = weld_ids[model.body_parentid[model.body_jntnum > 0]]
    weights = ((weld_ids > 0) & ~np.isin(weld_ids, inner_ids)).astype(float)
    weights[scene.object_body_ids] = OBJECT_VISIBILITY_WEIGHT
    return weights
