"""A software renderer of MuJoCo models. MuJoCo's own renderers need OpenGL or Vulkan, which servers often lack."""

import cv2
import mujoco
import numpy as np

from .camera import fit_camera
from .rasterizer import make_depth_buffer, rasterize_triangles
from .scene import BACKGROUND_COLOR, GOAL_COLOR, Color, PartBatch, Scene
from .structure import compute_kinematics

WIDTH_PX, HEIGHT_PX = 480, 360
SUPERSAMPLING = 2
SUBPIXEL_BITS = 4
SHADE_COUNT = 64
AMBIENT_LIGHT = 0.45
LIGHT_DIRECTIONS = np.array([[-0.45, -0.8, -0.4], [0, 0, -1]])
"""The directions toward the key light and the headlight, in the camera's axes."""
LIGHT_INTENSITIES = np.array([0.5, 0.3])
GRID_COLOR: Color = (222, 223, 222)
GRID_SPACINGS = np.outer([0.001, 0.01, 0.1, 1], [1, 2, 5]).ravel()
GRID_CELL_COUNT = 7
"""The approximate number of cells per image height."""
SHADOW_OPACITY = 0.16
SHADOW_BLUR_PX = 5
GOAL_POINTER_OPACITY, GOAL_GHOST_OPACITY = 0.9, 0.45


class ModelRenderer:
    """Draws a model from a fixed camera. `render_frame` is thread-safe.

    Args:
        model: A model with at least one geom that is not a plane. Meshes must be convex.
        object_body_id: The body of the manipulated object, which is highlighted.
        qpos_samples: [samples, nq], configurations that must fit in the image. The default is `qpos0`.
        width_px: Width of the image.
        height_px: Height of the image.
    """

    def __init__(
        self,
        model: mujoco.MjModel,
        object_body_id: int | None = None,
        qpos_samples: np.ndarray | None = None,
        width_px: int = WIDTH_PX,
        height_px: int = HEIGHT_PX,
    ) -> None:
        self.scene = Scene(model, object_body_id)
        qpos_samples = np.atleast_2d(model.qpos0 if qpos_samples is None else qpos_samples)
        self.camera = fit_camera(self.scene, qpos_samples, width_px / height_px)
        self.grid_spacing = float(
            GRID_SPACINGS[np.abs(GRID_SPACINGS * GRID_CELL_COUNT - self.camera.view_height).argmin()]
        )
        self._size_px = width_px, height_px
        self._parts = PartBatch(self.scene.parts)
        self._goal_parts = PartBatch(self.scene.goal_parts) if self.scene.goal_parts else None
        self._grid = self._draw_grid()

    def render_frame(self, qpos: np.ndarray, goal_qpos: np.ndarray | None = None, goal_radius: float = 0) -> np.ndarray:
        """Return the RGB image [height_px, width_px, 3] of the model at `qpos` [nq].

        Args:
            qpos: The configuration to draw.
            goal_qpos: [nq], a configuration with the object at its goal, which is drawn translucent.
            goal_radius: Radius in meters of a circle on the ground below the goal, or 0 for none.
        """
        width_px, height_px = self._size_px
        depth_buffer = make_depth_buffer(width_px * SUPERSAMPLING, height_px * SUPERSAMPLING)
        data = compute_kinematics(self.scene.model, qpos)
        goal_data = None if goal_qpos is None else compute_kinematics(self.scene.model, goal_qpos)
        image = self._draw_shadows(data)
        if goal_data and goal_radius and self._goal_parts:
            self._draw_ring(image, goal_data.xpos[self.scene.object_body_ids[0]], goal_radius)
        self._draw_parts(image, depth_buffer, self._parts, data, 1)
        if goal_data and self._goal_parts:
            opacity = GOAL_POINTER_OPACITY if self.scene.has_hinged_object else GOAL_GHOST_OPACITY
            self._draw_parts(image, depth_buffer, self._goal_parts, goal_data, opacity)
        return image

    def _draw_parts(
        self, image: np.ndarray, depth_buffer: np.ndarray, batch: PartBatch, data: mujoco.MjData, opacity: float
    ) -> None:
        """Blend the surfaces of `batch` that pass the depth test into `image`, and update `depth_buffer`."""
        height_px, width_px = depth_buffer.shape
        vertices_px = self.camera.project_points(batch.compute_vertices(data), width_px, height_px)
        incidences = batch.project_normals(data, LIGHT_DIRECTIONS @ self.camera.axes).clip(min=0)
        shades = incidences.reshape(-1, len(LIGHT_INTENSITIES)) @ LIGHT_INTENSITIES * SHADE_COUNT
        corners = np.concatenate([vertices_px.take(batch.faces, axis=0), shades.reshape(-1, 3, 1)], axis=-1)
        fragments = rasterize_triangles(corners, depth_buffer)

        palette = _make_palette([part.color for part in batch.parts], opacity)
        levels = fragments.shades.astype(np.intp).clip(0, SHADE_COUNT - 1)
        layer = np.zeros(depth_buffer.shape, np.uint32)
        layer.reshape(-1)[fragments.pixels] = palette[(batch.face_parts * SHADE_COUNT)[fragments.triangles] + levels]
        _blend_layer(image, layer, vertices_px[:, :2])

    def _draw_grid(self) -> np.ndarray:
        image = np.full((*self._size_px[::-1], 3), BACKGROUND_COLOR, np.uint8)
        offsets = np.arange(-4 * GRID_CELL_COUNT, 4 * GRID_CELL_COUNT + 1) * self.grid_spacing
        center = np.round(self.camera.target[:2] / self.grid_spacing) * self.grid_spacing
        lines = np.stack(np.broadcast_arrays(offsets[:, None], offsets[[0, -1]]), axis=-1)
        lines_px = self._project_on_ground(center + np.vstack([lines, lines[..., ::-1]]))
        return cv2.polylines(image, list(lines_px), False, GRID_COLOR, 1, cv2.LINE_AA, SUBPIXEL_BITS)

    def _draw_shadows(self, data: mujoco.MjData) -> np.ndarray:
        """Return the grid with the shadows of a vertical light, which show where the parts are above the ground."""
        illumination = np.full(self._size_px[::-1], 255, np.uint8)
        for points_px in self._parts.split_vertices(self._project_on_ground(self._parts.compute_vertices(data))):
            outline_px = cv2.convexHull(points_px)
            cv2.fillConvexPoly(illumination, outline_px, (255 * (1 - SHADOW_OPACITY),), cv2.LINE_8, SUBPIXEL_BITS)
        blurred = cv2.blur(illumination, (SHADOW_BLUR_PX, SHADOW_BLUR_PX))
        return cv2.multiply(self._grid, cv2.cvtColor(blurred, cv2.COLOR_GRAY2RGB), scale=1 / 255)

    def _draw_ring(self, image: np.ndarray, center: np.ndarray, radius: float) -> None:
        angles = np.linspace(0, 2 * np.pi, 48, endpoint=False)
        points_px = self._project_on_ground(center[:2] + radius * np.column_stack([np.cos(angles), np.sin(angles)]))
        cv2.polylines(image, [points_px], True, GOAL_COLOR, 1, cv2.LINE_AA, SUBPIXEL_BITS)

    def _project_on_ground(self, points: np.ndarray) -> np.ndarray:
        """Return the fixed-point pixels [..., 2] of the ground below `points` [..., 2 or 3]."""
        ground_points = np.insert(points[..., :2], 2, self.scene.ground_height, axis=-1)
        points_px = self.camera.project_points(ground_points, *self._size_px)[..., :2]
        return np.round(points_px.clip(-30_000, 30_000) * 2**SUBPIXEL_BITS).astype(np.int32)


def _blend_layer(image: np.ndarray, layer: np.ndarray, points_px: np.ndarray) -> None:
    """Blend the supersampled, premultiplied `layer` into `image`, within the bounding box of its `points_px` [n, 2]."""
    bounds_px = np.array([points_px.min(axis=0), points_px.max(axis=0) + SUPERSAMPLING]) // SUPERSAMPLING
    (left, top), (right, bottom) = bounds_px.clip(0, image.shape[1::-1]).astype(int)
    region = image[top:bottom, left:right]
    if not region.size:
        return
    channels = layer[..., None].view(np.uint8)
    samples = channels[top * SUPERSAMPLING : bottom * SUPERSAMPLING, left * SUPERSAMPLING : right * SUPERSAMPLING]
    colors = cv2.resize(samples, region.shape[1::-1], interpolation=cv2.INTER_AREA)
    transparency = cv2.cvtColor(255 - cv2.extractChannel(colors, 3), cv2.COLOR_GRAY2RGB)
    region[:] = cv2.add(cv2.multiply(region, transparency, scale=1 / 255), cv2.cvtColor(colors, cv2.COLOR_RGBA2RGB))


def _make_palette(colors: list[Color], opacity: float) -> np.ndarray:
    """Return the packed, premultiplied RGBA [colors * SHADE_COUNT] of each of `colors` at each shade."""
    intensities = AMBIENT_LIGHT + np.arange(SHADE_COUNT) / SHADE_COUNT
    palette = np.full((len(colors), SHADE_COUNT, 4), 255.0)
    palette[..., :3] = (np.array(colors)[:, None] * intensities[:, None]).clip(max=255)
    return (palette * opacity).astype(np.uint8).view(np.uint32).ravel()
