"""Formatting for the messages about a model file."""

from collections.abc import Iterable

MAX_LISTED_NAMES = 8


def format_names(names: Iterable[str]) -> str:
    """Return the distinct `names`, quoted and separated by commas. A long list is truncated."""
    distinct = list(dict.fromkeys(names))
    listed = ", ".join(f"{name!r:.100}" for name in distinct[:MAX_LISTED_NAMES])
    return listed + (f" and {len(distinct) - MAX_LISTED_NAMES} more" if len(distinct) > MAX_LISTED_NAMES else "")


class RepairLog:
    """Collects the repairs of a model, as one sentence for each kind of repair."""

    def __init__(self) -> None:
        self._names: dict[str, list[str]] = {}

    def add(self, template: str, name: str = "") -> None:
        """Record a repair of `name`. In the sentence `template`, `{names}` stands for all repaired names."""
        self._names.setdefault(template, []).append(name)

    def get_sentences(self) -> tuple[str, ...]:
        return tuple(template.replace("{names}", format_names(names)) for template, names in self._names.items())
