"""Printable marker sheets and calibration board, at true scale."""

import math
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ....errors import UserError
from ...gripper_spec import GripperSpec
from ..settings import MarkerSettings
from ..vision.calibration import BOARD_SIZE_MM, SQUARE_MM, render_board
from ..vision.detector import get_aruco_dictionary

PIXELS_PER_MM = 20
PAGE_MM = (210, 279)
"""The width of A4 and the height of US Letter, so that a page fits both unscaled."""
BORDER_MM = 15
RULER_MM = 100
RIM_MM = 2
"""Width of the strip for the label and tick, outside a marker's white margin."""


def render_pages(spec: GripperSpec) -> list[Image.Image]:
    """Return the marker sheets for `spec`, then the board. Raise `UserError` for an id outside the dictionary."""
    markers = spec.hardware.markers if spec.hardware else MarkerSettings()
    dictionary = get_aruco_dictionary(markers.dictionary)
    if (max_id := max(spec.marker_ids)) >= len(dictionary.bytesList):
        raise UserError(f"{markers.dictionary} has no marker {max_id}. Use ids below {len(dictionary.bytesList)}.")
    cell_mm = max(get_tile_size_mm(markers) + 10, 44)
    column_count, row_count = (
        int((PAGE_MM[0] - 2 * BORDER_MM) // cell_mm),
        int((PAGE_MM[1] - 2 * BORDER_MM - 20) // cell_mm),
    )
    title = f"{markers.dictionary}, {markers.size_mm:g} mm. Cut between the crosses. The tick marks 0 degrees."
    sheets = [_create_page(title) for _ in range(math.ceil(len(spec.marker_ids) / (column_count * row_count)))]
    for index, (marker_id, name) in enumerate(zip(spec.marker_ids, spec.marker_names, strict=True)):
        sheet, (row, column) = (
            sheets[index // (column_count * row_count)],
            divmod(index % (column_count * row_count), column_count),
        )
        left, top = BORDER_MM + column * cell_mm, BORDER_MM + 22 + row * cell_mm
        sheet.paste(render_marker_tile(markers, marker_id, name), _to_pixels(left, top))
        draw = ImageDraw.Draw(sheet)
        for x, y in product((left, left + get_tile_size_mm(markers)), (top, top + get_tile_size_mm(markers))):
            draw.line(_to_pixels(x - 1, y, x + 1, y), fill=0, width=2)
            draw.line(_to_pixels(x, y - 1, x, y + 1), fill=0, width=2)
    board = _create_page(f"Calibration board, {SQUARE_MM} mm squares. Glue it to something flat and stiff.")
    _paste_image(board, render_board(PIXELS_PER_MM), (PAGE_MM[0] - BOARD_SIZE_MM[0]) / 2, BORDER_MM + 20)
    return [*sheets, board]


def get_tile_size_mm(markers: MarkerSettings) -> float:
    """Return the side length of a cut-out marker with its margin and rim."""
    return markers.size_mm * 11 / 9 + 2 * RIM_MM


def render_marker_tile(markers: MarkerSettings, marker_id: int, name: str) -> Image.Image:
    """Render `marker_id` as it is after cutting, with its 0 degree tick and the label `name`."""
    side_mm, size_px = get_tile_size_mm(markers), _to_pixels(markers.size_mm)[0]
    tile, margin_mm = Image.new("1", _to_pixels(side_mm, side_mm), 1), (side_mm - markers.size_mm) / 2
    _paste_image(
        tile, get_aruco_dictionary(markers.dictionary).generateImageMarker(marker_id, size_px), margin_mm, margin_mm
    )
    draw, font = ImageDraw.Draw(tile), ImageFont.load_default(0.9 * RIM_MM * PIXELS_PER_MM)
    draw.line(_to_pixels(side_mm - RIM_MM, side_mm / 2, side_mm, side_mm / 2), fill=0, width=8)
    draw.text(_to_pixels(side_mm / 2, side_mm - 0.55 * RIM_MM), f"{marker_id}: {name}", fill=0, font=font, anchor="mm")
    return tile


def save_pdf(sheets: list[Image.Image], path: Path) -> None:
    """Write `sheets` to `path` at true scale."""
    sheets[0].save(
        path, "PDF", save_all=True, append_images=sheets[1:], resolution=PIXELS_PER_MM * 25.4, title="griplab"
    )


def _create_page(title: str) -> Image.Image:
    page = Image.new("1", _to_pixels(*PAGE_MM), 1)
    _draw_text(page, title, BORDER_MM, BORDER_MM)
    _draw_text(
        page, f'Print at 100 %, not "fit to page". This bar must then be {RULER_MM} mm long.', BORDER_MM, BORDER_MM + 5
    )
    left, top, right, bottom = _to_pixels(BORDER_MM, BORDER_MM + 11, BORDER_MM + RULER_MM, BORDER_MM + 12)
    ImageDraw.Draw(page).rectangle((left, top, right - 1, bottom), fill=0)
    return page


def _paste_image(page: Image.Image, image: np.ndarray, left_mm: float, top_mm: float) -> None:
    page.paste(Image.fromarray(image > 127), _to_pixels(left_mm, top_mm))


def _draw_text(page: Image.Image, text: str, left_mm: float, top_mm: float) -> None:
    ImageDraw.Draw(page).text(
        _to_pixels(left_mm, top_mm), text, fill=0, font=ImageFont.load_default(3.2 * PIXELS_PER_MM)
    )


def _to_pixels(*lengths_mm: float) -> Any:
    return tuple(round(length * PIXELS_PER_MM) for length in lengths_mm)
