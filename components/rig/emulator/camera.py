"""The emulated overhead camera: rendering with perspective, distortion, blur, vignetting and noise, as Motion JPEG."""

import random
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache
from itertools import count, cycle

import cv2
import numpy as np

from ..gripper_spec import GripperSpec
from ..hardware.settings import Intrinsics, MarkerSettings
from ..hardware.vision.calibration import BOARD_SIZE_MM, render_board
from ..hardware.vision.detector import get_aruco_dictionary
from ..hardware.vision.tracker import UNIT_SQUARE, compute_outlines_mm, undistort_points
from .faults import Faults

CAMERA_HEIGHT_MM = 300
TABLE_GRAY, LINK_GRAY, OBJECT_GRAY, INK_GRAY, PAPER_GRAY = 150, 70, 105, 30, 225
NOISE_STD = 2.0
BLUR_STD_PX = 0.7
MARGIN_MM = 2.0
TEXELS_PER_MM = 10
EXTRA_MARKER_POSITION_MM = (-75, -40)
FRAME_PERIOD_S = 1 / 30
BOARD_FRAMES = 5
FAST_BURST_FRAMES, FAST_FRAME_PERIOD_S = 9, 0.006
"""In fast mode, a scene change is followed by a burst of frames at a period just above the decoding time."""


def make_intrinsics(width: int) -> Intrinsics:
    """Return the intrinsics of a 4:3 webcam, `width` pixels wide, with a 63-degree horizontal field of view."""
    height, focal_length_px = width * 3 // 4, 0.816 * width
    distortion = (-0.12, 0.05, 0.001, -0.0005, 0.0)
    principal_point = {"cx": 0.508 * width, "cy": 0.49 * height}
    return Intrinsics(
        fx=focal_length_px,
        fy=1.002 * focal_length_px,
        **principal_point,
        distortion=distortion,
        image_size=(width, height),
    )


@cache
def _compute_pixel_rays(intrinsics: Intrinsics) -> np.ndarray:
    """Return the undistorted normalized image coordinates of every pixel, [height, width, 2]."""
    assert intrinsics.image_size
    width, height = intrinsics.image_size
    return undistort_points(np.stack(np.meshgrid(np.arange(width), np.arange(height)), axis=-1), intrinsics).astype(
        np.float32
    )


class CameraRenderer:
    """Renders grayscale uint8 [height, width] images of the rig `spec`, as seen through `intrinsics`."""

    def __init__(
        self, spec: GripperSpec, markers: MarkerSettings, intrinsics: Intrinsics, rng: np.random.Generator
    ) -> None:
        self._spec, self._markers, self._intrinsics, self._rng = spec, markers, intrinsics, rng
        self._rays = _compute_pixel_rays(intrinsics)
        bases_mm = np.mean([finger.base_mm for finger in spec.fingers], axis=0)
        self._look_at_mm = (bases_mm + 2 * np.array(spec.object.centre_mm)) / 3
        self._vignette = (1 - 0.25 * (self._rays**2).sum(axis=-1)).astype(np.float32)
        self._background = (TABLE_GRAY * self._vignette).astype(np.uint8)
        height, width = self._background.shape
        self._noise = rng.normal(0, NOISE_STD, (height + 64, width + 64)).round().astype(np.int8)
        self._noise_row = 0
        self._blur_mm = BLUR_STD_PX * CAMERA_HEIGHT_MM / intrinsics.fx
        self._textures: dict[int | None, np.ndarray] = {}
        self._rotation: np.ndarray = np.eye(3)
        self._shift_mm = np.zeros(3)

    def render(self, poses: np.ndarray, faults: Faults) -> np.ndarray:
        """Render the rig without noise. `poses` is [markers, 3]: x_mm, y_mm and angle_deg."""
        self._set_camera_pose(faults.camera_tilt_deg, faults.camera_shift_mm)
        image, size_mm = self._background.copy(), self._markers.size_mm
        for index, outline_mm in enumerate(compute_outlines_mm(self._spec, poses)):
            self._fill_polygon(image, outline_mm, 0, LINK_GRAY if index < len(self._spec.joints) else OBJECT_GRAY)
        visible_markers = [
            (
                self._markers.heights_mm.get(marker_id, 0.0),
                marker_id,
                complex(x_mm, y_mm),
                np.exp(1j * np.radians(angle_deg)),
            )
            for marker_id, (x_mm, y_mm, angle_deg) in zip(self._spec.marker_ids, poses, strict=True)
            if marker_id not in faults.hidden
        ]
        for index, marker_id in enumerate(faults.extra_markers):
            visible_markers.append((0.0, marker_id, complex(*EXTRA_MARKER_POSITION_MM) + 50 * index, 1j))
        for height_mm, marker_id, center_mm, heading in sorted(visible_markers, key=lambda item: item[:2]):
            self._render_texture(
                image, self._get_texture(marker_id), center_mm, heading, height_mm, size_mm + 2 * MARGIN_MM
            )
        return image

    def render_calibration_board(self) -> np.ndarray:
        """Render the calibration board from a random viewpoint."""
        self._set_camera_pose(tuple(self._rng.uniform(-30, 30, 3)), tuple(self._rng.uniform(-45, 45, 2)))
        image = self._background.copy()
        self._render_texture(image, self._get_texture(None), complex(*self._look_at_mm), 1j, -30, BOARD_SIZE_MM[0])
        return image

    def add_noise(self, image: np.ndarray) -> np.ndarray:
        """Return `image` with Gaussian sensor noise."""
        # Consecutive frames use different noise windows, since the driver treats identical frames as a frozen camera.
        top = self._noise_row = (self._noise_row + int(self._rng.integers(1, 64))) % 64
        left = self._rng.integers(64)
        return cv2.add(image, self._noise[top : top + image.shape[0], left : left + image.shape[1]], dtype=cv2.CV_8U)

    def _set_camera_pose(self, tilt_deg: tuple[float, ...], shift_mm: tuple[float, ...]) -> None:
        self._rotation = cv2.Rodrigues(np.radians(tilt_deg))[0] @ np.diag([1.0, -1, -1])
        self._shift_mm = [0, 0, CAMERA_HEIGHT_MM] - self._rotation @ [*np.add(self._look_at_mm, shift_mm), 0]

    def _project_points(self, points_mm: np.ndarray, height_mm: float) -> np.ndarray:
        """Project `points_mm` (complex x + iy) at `height_mm` to pixel coordinates, [points, 2]."""
        points = np.column_stack([points_mm.real, points_mm.imag, np.full(len(points_mm), height_mm)])
        matrix, distortion = np.array(self._intrinsics.matrix), np.array(self._intrinsics.distortion)
        return cv2.projectPoints(points, self._rotation, self._shift_mm, matrix, distortion)[0].reshape(-1, 2)

    def _fill_polygon(self, image: np.ndarray, outline_mm: np.ndarray, height_mm: float, gray_level: int) -> None:
        cv2.fillConvexPoly(
            image, (16 * self._project_points(outline_mm, height_mm)).astype(np.int32), gray_level, cv2.LINE_AA, 4
        )

    def _get_texture(self, marker_id: int | None) -> np.ndarray:
        """Return the cached, blurred texture of `marker_id` with its margin, or of the calibration board for None."""
        if marker_id not in self._textures:
            if marker_id is None:
                bitmap = render_board(TEXELS_PER_MM)
            else:
                dictionary = get_aruco_dictionary(self._markers.dictionary)
                pattern = dictionary.generateImageMarker(marker_id, round(self._markers.size_mm * TEXELS_PER_MM))
                bitmap = np.pad(pattern, round(MARGIN_MM * TEXELS_PER_MM), constant_values=255)
            gray_levels = INK_GRAY + bitmap.astype(np.float32) * (PAPER_GRAY - INK_GRAY) / 255
            self._textures[marker_id] = cv2.GaussianBlur(gray_levels, (0, 0), self._blur_mm * TEXELS_PER_MM)
        return self._textures[marker_id]

    def _render_texture(
        self,
        image: np.ndarray,
        texture: np.ndarray,
        center: complex,
        heading: complex,
        height_mm: float,
        width_mm: float,
    ) -> None:
        """Render `texture` into `image` as a horizontal plane, by intersecting each pixel's ray with it."""
        rows, columns = texture.shape
        texel_step = heading * width_mm / columns
        outline_mm = center + texel_step * (UNIT_SQUARE.real * columns + 1j * UNIT_SQUARE.imag * rows)
        pixels = self._project_points(outline_mm, height_mm)
        pad_px = 2 + 0.03 * np.ptp(pixels)  # Distortion curves the edges.
        limit = image.shape[::-1]
        (left, top), (right, bottom) = np.clip([pixels.min(0) - pad_px, pixels.max(0) + pad_px], 0, limit).astype(int)
        if left == right or top == bottom:
            return
        origin_mm = outline_mm[0] + texel_step * (0.5 - 0.5j)  # The center of the top-left texel.
        to_rig = [
            [texel_step.real, texel_step.imag, origin_mm.real],
            [texel_step.imag, -texel_step.real, origin_mm.imag],
            [0, 0, height_mm],
        ]
        to_camera = self._rotation @ to_rig + np.outer(self._shift_mm, [0, 0, 1])
        window = np.s_[top:bottom, left:right]
        texels = cv2.perspectiveTransform(self._rays[window], np.linalg.inv(to_camera))
        gray_levels = cv2.remap(
            texture, texels[..., 0], texels[..., 1], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
        )
        is_inside = ((texels >= -0.5) & (texels <= (columns - 0.5, rows - 0.5))).all(axis=-1)
        np.copyto(image[window], (gray_levels * self._vignette[window]).round(), casting="unsafe", where=is_inside)


class MjpegStream:
    """An iterator of one client's JPEG frames. `get_state` returns the marker poses and faults of the next frame."""

    def __init__(
        self, renderer: CameraRenderer, get_state: Callable[[], tuple[np.ndarray, Faults]], fast: bool
    ) -> None:
        self._renderer, self._get_state, self._fast = renderer, get_state, fast
        self._random = random.Random(0)

    def __iter__(self) -> Iterator[bytes]:
        queue: deque[bytes] = deque()
        frames: Iterator[bytes] = iter(())
        previous_key, repeat_count = None, 0
        for index in count():
            started_s = time.monotonic()
            poses, faults = self._get_state()
            if faults.stream_lost:
                return
            scene_key = (index // BOARD_FRAMES if faults.show_board else poses.tobytes(), faults)
            if scene_key != previous_key:
                previous_key, frames, repeat_count = scene_key, self._render_frames(poses, faults), 0
            queue.append(queue[-1] if faults.frozen and queue else next(frames))
            while len(queue) > faults.queued_frames + 1:
                queue.popleft()
            if len(queue) <= faults.queued_frames:
                continue
            yield b"" if self._random.random() < faults.empty_frames else queue[0]
            repeat_count += 1
            period_s = FAST_FRAME_PERIOD_S if self._fast and repeat_count < FAST_BURST_FRAMES else FRAME_PERIOD_S
            time.sleep(max(0, started_s + period_s - time.monotonic()))

    def _render_frames(self, poses: np.ndarray, faults: Faults) -> Iterator[bytes]:
        """Yield frames of a static scene. Two noise samples alternate, because JPEG encoding dominates the cost."""
        image = self._renderer.render_calibration_board() if faults.show_board else self._renderer.render(poses, faults)
        return cycle(encode_jpeg(self._renderer.add_noise(image), faults.frame_scale) for _ in range(2))


def encode_jpeg(image: np.ndarray, scale: float = 1) -> bytes:
    """Encode `image` as JPEG after resizing it by `scale`."""
    resized = image if scale == 1 else cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    return cv2.imencode(".jpg", resized, [cv2.IMWRITE_JPEG_QUALITY, 75])[1].tobytes()
