"""ArUco marker detection with subpixel corners, computed as the intersections of lines fitted to the edges.

OpenCV's corner refinement uses only a few pixels around each corner, and converges to the paper's corner when the white
margin is narrow. An edge has many pixels, and only the marker's edge goes from dark to light outwards.
"""

from typing import NamedTuple

import cv2
import numpy as np

from ....errors import UserError, suggest_choice

EDGE_FRACTIONS = np.linspace(0.12, 0.88, 24)
"""Sample positions as fractions of the edge length, excluding the blurred corners."""
NORMAL_OFFSETS = np.linspace(-1, 1, 17)
SEARCH_RADII_CELLS = (0.5, 0.3)
"""Search radius around the edge for each pass, in cells of the marker's pattern."""
OUTLIER_SCALE_PX = 0.3


def fit_corners(gray: np.ndarray, corners_px: np.ndarray, cell_count: int) -> np.ndarray:
    """Refine the clockwise `corners_px` [markers, 4, 2] in `gray`. `cell_count` is the marker width in cells."""
    starts = corners_px[..., 0] + 1j * corners_px[..., 1].astype(float)
    for radius_cells in SEARCH_RADII_CELLS:
        edges = np.roll(starts, -1, axis=1) - starts
        radius_px = np.maximum(radius_cells * np.abs(edges) / cell_count, 2)
        normals = -1j * edges / np.abs(edges)
        edge_points = starts[..., None] + edges[..., None] * EDGE_FRACTIONS
        points = (edge_points[..., None] + (normals * radius_px)[..., None, None] * NORMAL_OFFSETS).reshape(
            -1, len(NORMAL_OFFSETS)
        )
        intensities = cv2.remap(gray, points.real.astype(np.float32), points.imag.astype(np.float32), cv2.INTER_LINEAR)
        shifts_px = _locate_edges(intensities).reshape(edge_points.shape) * radius_px[..., None]
        shift_px, slope_px = _fit_lines(shifts_px)
        starts = _intersect_lines(starts + normals * shift_px, edges + normals * slope_px)
    return np.stack([starts.real, starts.imag], axis=-1).astype(np.float32)


def _locate_edges(intensities: np.ndarray) -> np.ndarray:
    """Locate the dark-to-light edge in each profile: [samples, across] -> [samples], in `NORMAL_OFFSETS` units."""
    gradients = np.diff(intensities.astype(float), axis=-1)
    weights = np.maximum(gradients - 0.2 * gradients.max(axis=-1, keepdims=True), 0) + 1e-9
    return weights @ (NORMAL_OFFSETS[1:] + NORMAL_OFFSETS[:-1]) / 2 / weights.sum(axis=-1)


def _fit_lines(shifts_px: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit a line to each [..., along] row with Cauchy weights. Return its intercept and slope over the edge."""
    weights = np.ones_like(shifts_px)
    for _ in range(3):
        weights /= weights.sum(axis=-1, keepdims=True)
        mean_fraction = weights @ EDGE_FRACTIONS
        offsets = EDGE_FRACTIONS - mean_fraction[..., None]
        slope = (weights * offsets * shifts_px).sum(axis=-1) / (weights * offsets**2).sum(axis=-1)
        start = (weights * shifts_px).sum(axis=-1) - slope * mean_fraction
        weights = 1 / (1 + ((shifts_px - start[..., None] - slope[..., None] * EDGE_FRACTIONS) / OUTLIER_SCALE_PX) ** 2)
    return start, slope


def _intersect_lines(points: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Return the intersection of each line with the previous one."""
    previous_points, previous_normals = np.roll(points, 1, axis=1), np.roll(directions, 1, axis=1).conj()
    return (
        points
        + directions * ((previous_points - points) * previous_normals).imag / (directions * previous_normals).imag
    )


class MarkerDetection(NamedTuple):
    """One marker's id and image corners."""

    id: int
    corners_px: np.ndarray
    """[4, 2]: clockwise from the marker's top left."""

    @property
    def center_px(self) -> np.ndarray:
        """The mean [2] of the corners."""
        return self.corners_px.mean(axis=0)

    @property
    def side_px(self) -> float:
        """The mean side length."""
        return cv2.arcLength(self.corners_px, True) / 4


def get_aruco_dictionary(name: str) -> cv2.aruco.Dictionary:
    """Return OpenCV's predefined dictionary `name`. Raise `UserError` if it is unknown."""
    known_names = [attribute for attribute in dir(cv2.aruco) if attribute.startswith("DICT_")]
    if name not in known_names:
        raise UserError(f"There is no marker dictionary {name!r}. {suggest_choice(name, known_names)}")
    return cv2.aruco.getPredefinedDictionary(getattr(cv2.aruco, name))


def to_gray(image: np.ndarray) -> np.ndarray:
    """Convert a BGR `image` to grayscale; return a grayscale one unchanged."""
    return image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)


class MarkerDetector:
    """Detector for the markers of the OpenCV dictionary `dictionary_name`."""

    def __init__(self, dictionary_name: str) -> None:
        dictionary, fast_parameters = get_aruco_dictionary(dictionary_name), cv2.aruco.DetectorParameters()
        fast_parameters.adaptiveThreshWinSizeMin = fast_parameters.adaptiveThreshWinSizeMax = 13
        self._fast_detector, self._full_detector = (
            cv2.aruco.ArucoDetector(dictionary, fast_parameters),
            cv2.aruco.ArucoDetector(dictionary),
        )
        self._cell_count = dictionary.markerSize + 2

    def detect(self, image: np.ndarray) -> list[MarkerDetection]:
        """Return all detections in `image`, sorted by id. They may include duplicates and false positives."""
        gray = to_gray(image)
        corners, ids, _ = self._full_detector.detectMarkers(gray)
        return self._refine_detections(gray, list(corners), ids)

    def detect_downscaled(self, image: np.ndarray) -> list[MarkerDetection]:
        """Like `detect`, at half resolution with one threshold: faster, but it can miss small or dim markers."""
        gray = to_gray(image)
        corners, ids, _ = self._fast_detector.detectMarkers(
            cv2.resize(gray, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        )
        return self._refine_detections(gray, [2 * half_corners + 0.5 for half_corners in corners], ids)

    def _refine_detections(self, gray: np.ndarray, corners: list[np.ndarray], ids: np.ndarray) -> list[MarkerDetection]:
        if not corners:
            return []
        refined_corners = fit_corners(gray, np.concatenate(corners), self._cell_count)
        return sorted(
            map(MarkerDetection, ids.tolist(), refined_corners, strict=True), key=lambda detection: detection.id
        )
