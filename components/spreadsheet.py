"""CSV output that is safe to open in a spreadsheet."""

import csv
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def write_csv(path: Path, rows: Iterable[Mapping[str, Any]], columns: Sequence[str]) -> None:
    """Write a header and the `columns` of `rows` to `path`. A missing value becomes an empty cell."""
    # The byte-order mark makes spreadsheets detect UTF-8.
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        lines = [columns, *([row.get(name) for name in columns] for row in rows)]
        csv.writer(file).writerows([escape_cell(value) for value in line] for line in lines)


def escape_cell(value: Any) -> Any:
    """Escape a string that a spreadsheet would evaluate as a formula, and encode a list as JSON."""
    if isinstance(value, str):
        return f"'{value}" if value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
    return json.dumps(value) if isinstance(value, list) else value
