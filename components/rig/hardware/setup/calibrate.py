"""Camera calibration from views of the printed ChArUco board."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from ....errors import UserError
from ...protocol import SpoiledStep
from ..settings import HardwareSettings, Intrinsics
from ..vision.calibration import make_charuco_board
from ..vision.camera import Camera
from ..vision.images import read_image

MIN_VIEWS, MAX_PHOTOS = 8, 200
MIN_CORNERS = 16
MAX_ERROR_PX = 1.5
MIN_TILT_RANGE_DEG = 10
"""Views with one board orientation do not constrain the focal length."""
MIN_VIEW_SHIFT_FRACTION = 0.04
"""Minimum displacement between live views, as a fraction of the frame width."""
PHOTO_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")
CAPTURE_ADVICE = "Show the board from `griplab rig markers` flat and in focus, across the frame and at different tilts."


class BoardView(NamedTuple):
    """Corner `ids` [corners] and `points_px` [corners, 2] in an image whose `size` is (width, height)."""

    ids: np.ndarray
    points_px: np.ndarray
    size: tuple[int, int]


class Calibration(NamedTuple):
    """Intrinsics, with their RMS reprojection error and the number of views used."""

    intrinsics: Intrinsics
    error_px: float
    view_count: int


def find_board(image: np.ndarray) -> BoardView | None:
    """Detect the board in `image`. Return None if the corners are too few or collinear."""
    board = make_charuco_board()
    points_px, ids, _, _ = cv2.aruco.CharucoDetector(board).detectBoard(image)
    if ids is None or len(ids) < MIN_CORNERS or board.checkCharucoCornersCollinear(ids):
        return None
    return BoardView(ids.ravel(), points_px.reshape(-1, 2), (image.shape[1], image.shape[0]))


def load_board_views(directory: Path) -> list[BoardView]:
    """Return the views in the photos in `directory`, skipping those without a board."""
    if not directory.is_dir():
        raise UserError(f"{directory} is not a directory. Pass a directory with photos of the calibration board.")
    photos = sorted(path for path in directory.glob("[!.]*") if path.suffix.lower() in PHOTO_SUFFIXES)
    if len(photos) > MAX_PHOTOS:
        raise UserError(
            f"{directory} has {len(photos)} photos; the limit is {MAX_PHOTOS}. Keep 20 to 40 distinct views."
        )
    return [view for photo in photos if (view := find_board(read_image(photo)))]


def capture_board_views(
    hardware: HardwareSettings, view_count: int, timeout_s: float, report: Callable[[str], None]
) -> list[BoardView]:
    """Capture up to `view_count` distinct views within `timeout_s`, passing progress messages to `report`."""
    views: list[BoardView] = []
    for view in _iterate_stationary_views(hardware, time.monotonic() + timeout_s):
        if all(_compute_shift_px(view, previous) > MIN_VIEW_SHIFT_FRACTION * view.size[0] for previous in views):
            views.append(view)
            report(f"View {len(views)} of {view_count}.")
            if len(views) >= view_count:
                break
    return views


def calibrate_camera(views: list[BoardView]) -> Calibration:
    """Estimate the intrinsics from `views`.

    Raises:
        UserError: The views are too few, differ in size, share one tilt or exceed `MAX_ERROR_PX`.
    """
    if len(views) < MIN_VIEWS:
        raise UserError(
            f"The board was detected in {len(views)} views; calibration requires {MIN_VIEWS}. {CAPTURE_ADVICE}"
        )
    if len(sizes := {view.size for view in views}) > 1:
        size_list = " and ".join(f"{width}x{height}" for width, height in sorted(sizes))
        raise UserError(f"The photos differ in size: {size_list}. Keep only those of the rig's frame size.")
    corners_mm = np.asarray(make_charuco_board().getChessboardCorners()).reshape(-1, 3)
    error_px, matrix, distortion, rotations, _ = cv2.calibrateCamera(
        [corners_mm[view.ids] for view in views], [view.points_px for view in views], views[0].size, None, None
    )
    normals = np.array([cv2.Rodrigues(rotation)[0][:, 2] for rotation in rotations])
    if (normals @ normals.T).min() > np.cos(np.radians(MIN_TILT_RANGE_DEG)):
        raise UserError(
            f"The board's tilt varies by less than {MIN_TILT_RANGE_DEG} degrees, which leaves the focal length "
            f"unconstrained. {CAPTURE_ADVICE}"
        )
    if not error_px <= MAX_ERROR_PX:
        raise UserError(
            f"The reprojection error is {error_px:.1f} pixels; the limit is {MAX_ERROR_PX}. {CAPTURE_ADVICE}"
        )
    (fx, _, cx), (_, fy, cy), _ = matrix.tolist()
    intrinsics = Intrinsics(
        fx=fx, fy=fy, cx=cx, cy=cy, distortion=distortion.ravel().tolist(), image_size=views[0].size
    )
    return Calibration(intrinsics, error_px, len(views))


def _iterate_stationary_views(hardware: HardwareSettings, deadline_s: float) -> Iterator[BoardView]:
    """Yield views that are stationary over two frames, because motion blurs and skews the board."""
    with closing(Camera(hardware.camera, hardware.expected_frame_size, hardware.focus)) as camera:
        while time.monotonic() < deadline_s:
            try:
                first, second = map(find_board, camera.read_frames(2))
            except SpoiledStep as error:
                raise UserError(str(error)) from None
            if first and second and _compute_shift_px(first, second) < 1.5:
                yield second


def _compute_shift_px(first: BoardView, second: BoardView) -> float:
    _, first_indices, second_indices = np.intersect1d(first.ids, second.ids, return_indices=True)
    if not len(first_indices):
        return np.inf
    return float(np.linalg.norm(first.points_px[first_indices] - second.points_px[second_indices], axis=1).mean())
