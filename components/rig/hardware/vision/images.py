"""Image file I/O, and annotation of frames with detections and outlines."""

import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from ....errors import UserError
from .detector import MarkerDetection

MAX_PIXELS = 60_000_000
MAX_FULL_SIZE_LEGEND_LINES = 8
EXPECTED_COLOR, UNEXPECTED_COLOR, OUTLINE_COLOR = (60, 220, 60), (0, 150, 255), (255, 220, 0)


def read_image(path: Path) -> np.ndarray:
    """Read `path` as BGR, ignoring EXIF orientation as a calibration does. Raise `UserError` if it is unreadable."""
    size_error = UserError(f"{path} has over {MAX_PIXELS:,} pixels. Scale it down.")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as header:
            if header.width * header.height > MAX_PIXELS:
                raise size_error
    except Image.DecompressionBombError:
        raise size_error from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or 'it is not an image'}. Use a JPEG or PNG.") from None
    image = cv2.imread(str(path), cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)
    if image is None:
        raise UserError(f"Cannot read {path}: it is corrupt or in an unsupported format. Use a JPEG or PNG.")
    return image


def write_image(image: np.ndarray, path: Path) -> None:
    """Write `image` in the format that the suffix of `path` names, creating parent directories."""
    if not cv2.haveImageWriter(str(path)):
        raise UserError(f"Cannot infer an image format from the name {path.name}. Use the suffix .png or .jpg.")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(path.suffix, image)[1].tobytes())


def draw_detections(
    image: np.ndarray, detections: Iterable[MarkerDetection], legend: Mapping[int, str] | None = None
) -> np.ndarray:
    """Return a copy of `image` with each detection's outline and x axis. Ids missing from `legend` are orange."""
    canvas, scale, detected_ids = image.copy(), _get_text_scale(image), set()
    for detection in detections:
        detected_ids.add(detection.id)
        color = EXPECTED_COLOR if legend is None or detection.id in legend else UNEXPECTED_COLOR
        corners = detection.corners_px.round().astype(np.int32)
        cv2.polylines(canvas, [corners], True, color, 2, cv2.LINE_AA)
        center, right = (
            point.round().astype(int).tolist() for point in (detection.center_px, corners[1:3].mean(axis=0))
        )
        cv2.line(canvas, center, right, color, 2, cv2.LINE_AA)
        _draw_text(canvas, str(detection.id), int(corners[:, 0].max()) + 8, int(corners[:, 1].min()), scale, color)
    top = 8
    if legend and len(legend) > MAX_FULL_SIZE_LEGEND_LINES:
        scale *= 0.65  # At full size, the legend would cover a finger.
    for marker_id, text in (legend or {}).items():
        line, color = (
            (f"{marker_id} {text}", EXPECTED_COLOR)
            if marker_id in detected_ids
            else (f"{marker_id} {text}: not seen", UNEXPECTED_COLOR)
        )
        top = _draw_text(canvas, line, 8, top, scale, color)
    return canvas


def draw_outlines(image: np.ndarray, outlines_mm: Iterable[np.ndarray], mm_to_px: np.ndarray) -> np.ndarray:
    """Return a copy of `image` with `outlines_mm` (points as x + iy), projected by the homography `mm_to_px`."""
    canvas = image.copy()
    for outline in outlines_mm:
        points_px = cv2.perspectiveTransform(np.column_stack([outline.real, outline.imag])[None], mm_to_px)
        cv2.polylines(canvas, [points_px.round().astype(np.int32)], True, OUTLINE_COLOR, 1, cv2.LINE_AA)
    scale = _get_text_scale(image)
    _draw_text(
        canvas,
        "Blue: the links and the object, by the rig file",
        8,
        len(canvas) - round(60 * scale),
        scale,
        OUTLINE_COLOR,
    )
    return canvas


def _get_text_scale(image: np.ndarray) -> float:
    return max(0.4, image.shape[1] / 1900)


def _draw_text(canvas: np.ndarray, text: str, left: int, top: int, scale: float, color: tuple[int, int, int]) -> int:
    """Draw `text` on a black background and return the pixel row below it."""
    (width, height), _ = cv2.getTextSize(text, cv2.FONT_HERSHEY_SIMPLEX, scale, 1)
    cv2.rectangle(canvas, (left - 3, top), (left + width + 3, top + height + 8), (0, 0, 0), cv2.FILLED)
    cv2.putText(canvas, text, (left, top + height), cv2.FONT_HERSHEY_SIMPLEX, scale, color, 1, cv2.LINE_AA)
    return top + height + 8
