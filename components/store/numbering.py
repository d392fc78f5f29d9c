"""Parsing and formatting of episode numbers and ranges, such as `3, 10-19`."""

import re
from collections.abc import Iterable

import numpy as np

from ..errors import UserError


def find_consecutive_ranges(numbers: Iterable[int] | np.ndarray) -> list[range]:
    """Group `numbers` into ascending ranges of consecutive integers."""
    sorted_numbers = np.unique(np.fromiter(numbers, dtype=np.int64))
    groups = np.split(sorted_numbers, np.flatnonzero(np.diff(sorted_numbers) > 1) + 1)
    return [range(group[0], group[-1] + 1) for group in groups if group.size]


def format_numbers(numbers: Iterable[int] | np.ndarray, max_ranges: int = 20) -> str:
    """Format `numbers` as `3, 10-19`, up to a maximum number of ranges, followed by a count of the rest."""
    ranges = find_consecutive_ranges(numbers)
    labels = [str(span[0]) if len(span) == 1 else f"{span[0]}-{span[-1]}" for span in ranges[:max_ranges]]
    return ", ".join(labels) + (f" and {sum(map(len, ranges[max_ranges:])):,} more" if ranges[max_ranges:] else "")


def parse_numbers(tokens: Iterable[str], episode_count: int) -> list[int]:
    """Parse numbers and inclusive ranges from `tokens`. Raise UserError unless all are below `episode_count`."""
    numbers: set[int] = set()
    for token in " ".join(tokens).replace(",", " ").split():
        match = re.fullmatch(r"([0-9]{1,12})(?:-([0-9]{1,12}))?", token)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise UserError(f"{token!r:.40} is not an episode number or an ascending range, such as 3 or 10-19.")
        first, last = int(match[1]), int(match[2] or match[1])
        check_number(last, episode_count)
        numbers.update(range(first, last + 1))
    return sorted(numbers)


def check_number(number: int, episode_count: int) -> None:
    """Raise UserError unless `0 <= number < episode_count`."""
    if not 0 <= number < episode_count:
        valid_range = f"its episodes are numbered 0 to {episode_count - 1}" if episode_count else "it has no episodes"
        raise UserError(f"The dataset has no episode {number}: {valid_range}.")
