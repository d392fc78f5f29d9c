"""Compact JSON for the replay page."""

import json
from typing import Any

import numpy as np

Json = dict[str, Any]


def to_rounded_list(values: np.ndarray, decimals: int | np.ndarray = 3) -> list:
    """Return `values` as nested lists. `decimals` may differ by column."""
    scale = 10.0**decimals
    return (np.round(values.astype(float) * scale) / scale).tolist()


def to_script_json(data: Json | list[Json]) -> str:
    """Serialize `data` with "<" escaped, so that user text cannot close the script element."""
    return json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
