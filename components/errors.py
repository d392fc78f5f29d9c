"""User-facing exceptions, which the CLI prints without a traceback, and helpers for their messages."""

import unicodedata
from collections.abc import Iterable
from difflib import get_close_matches


def to_printable(text: str) -> str:
    """Replace non-printable characters with "?", so that untrusted `text` cannot inject terminal escape sequences."""
    return "".join(character if character.isprintable() else "?" for character in text)


class _UserFacingError(Exception):
    def __str__(self) -> str:
        return "\n".join(map(to_printable, super().__str__().split("\n")))


class UserError(_UserFacingError, ValueError):
    """Invalid user input. The message names the cause and the fix."""


class RunStopped(_UserFacingError, RuntimeError):
    """A run with valid input stopped before completion. Its completed work is on disk."""


def suggest_choice(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest match to `word`, or else lists all `choices`."""
    sorted_choices = sorted(choices)
    matches = get_close_matches(word, sorted_choices, n=1)
    if not matches:
        return f"Choose from: {', '.join(sorted_choices)}."
    return f"Did you mean {matches[0]!r}?{describe_non_ascii(word, ignored=matches[0])}"


def describe_character(character: str) -> str:
    """Return the code point and Unicode name of `character`."""
    return f"U+{ord(character):04X} ({unicodedata.name(character, 'unnamed').lower()})"


def describe_non_ascii(text: str, ignored: str = "") -> str:
    """Return a sentence to append that names the first non-ASCII character of `text` not in `ignored`, or ""."""
    unexpected = [character for character in text if not character.isascii() and character not in ignored]
    return f" {text!r:.60} has {describe_character(unexpected[0])}." if unexpected else ""
