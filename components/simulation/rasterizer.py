"""A vectorized scanline rasterizer of triangles, with a depth buffer."""

from dataclasses import dataclass

import numpy as np

MIN_AREA_PX = 1e-3


@dataclass(frozen=True)
class Fragments:
    """The visible pixels of a set of triangles. Each array has the shape [fragments].

    Attributes:
        pixels: Indices into the flattened image.
        triangles: Indices of the triangles.
        shades: The interpolated shade.
    """

    pixels: np.ndarray
    triangles: np.ndarray
    shades: np.ndarray


def make_depth_buffer(width_px: int, height_px: int) -> np.ndarray:
    """Return an empty depth buffer [height_px, width_px]."""
    return np.full((height_px, width_px), np.inf, np.float32)


def rasterize_triangles(corners: np.ndarray, depth_buffer: np.ndarray) -> Fragments:
    """Return the fragments of the front-facing triangles that pass the depth test.

    Args:
        corners: [triangles, 3, 4], x and y in pixels, depth and shade. Front faces are counterclockwise on the screen.
            Pixel centers have integer coordinates.
        depth_buffer: [height, width], the smallest depth of each pixel, which is updated in place.
    """
    height_px, width_px = depth_buffer.shape
    first_edges, second_edges = corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0]
    determinants = first_edges[:, 0] * second_edges[:, 1] - first_edges[:, 1] * second_edges[:, 0]
    front = np.flatnonzero(determinants < -MIN_AREA_PX)
    corners, first_edges, second_edges = corners[front], first_edges[front], second_edges[front]

    # Depth and shade are affine in x and y. Each coefficient has the shape [2, triangles].
    first_edges, second_edges = first_edges.T / determinants[front], second_edges.T
    x_slopes = first_edges[2:] * second_edges[1] - second_edges[2:] * first_edges[1]
    y_slopes = second_edges[2:] * first_edges[0] - first_edges[2:] * second_edges[0]
    intercepts = corners[:, 0, 2:].T - x_slopes * corners[:, 0, 0] - y_slopes * corners[:, 0, 1]

    triangles, rows, left_px, right_px = _compute_spans(corners[..., :2], height_px)
    start_columns = np.ceil(left_px).clip(0, width_px).astype(np.intp)
    lengths = np.ceil(right_px).clip(0, width_px).astype(np.intp) - start_columns
    slopes = x_slopes.take(triangles, axis=1)
    starts = intercepts.take(triangles, axis=1) + y_slopes.take(triangles, axis=1) * rows + slopes * start_columns

    spans, offsets = _expand_ranges(lengths)
    pixels = (rows * width_px + start_columns)[spans] + offsets
    starts, slopes, offsets = starts.astype(np.float32), slopes.astype(np.float32), offsets.astype(np.float32)
    depths = starts[0][spans] + slopes[0][spans] * offsets
    flat_buffer = depth_buffer.reshape(-1)
    np.minimum.at(flat_buffer, pixels, depths)
    is_visible = depths == flat_buffer[pixels]
    spans = spans[is_visible]
    shades = starts[1][spans] + slopes[1][spans] * offsets[is_visible]
    return Fragments(pixels[is_visible], front[triangles][spans], shades)


def _compute_spans(corners_px: np.ndarray, height_px: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the triangle, row, left x and right x [spans] of each image row of `corners_px` [triangles, 3, 2]."""
    order = np.argsort(corners_px[..., 1], axis=1)
    top, middle, bottom = np.take_along_axis(corners_px, order[..., None], axis=1).transpose(1, 2, 0)
    start_rows = np.ceil(top[1]).clip(0, height_px).astype(np.intp)
    triangles, offsets = _expand_ranges(np.ceil(bottom[1]).clip(0, height_px).astype(np.intp) - start_rows)
    rows = start_rows[triangles] + offsets

    def intersect_edge(start: np.ndarray, end: np.ndarray) -> np.ndarray:
        slopes = (end[0] - start[0]) / np.maximum(end[1] - start[1], 1e-6)
        return (start[0] - slopes * start[1])[triangles] + slopes[triangles] * rows

    long_x = intersect_edge(top, bottom)
    short_x = np.where(rows < middle[1][triangles], intersect_edge(top, middle), intersect_edge(middle, bottom))
    return triangles, rows, np.minimum(long_x, short_x), np.maximum(long_x, short_x)


def _expand_ranges(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each element of ranges with `lengths`, the index of its range and its offset within that range."""
    indices = np.repeat(np.arange(len(lengths)), lengths)
    return indices, np.arange(len(indices)) - (np.cumsum(lengths) - lengths)[indices]
