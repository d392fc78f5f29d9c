"""The base class of typed, immutable settings, and the parser for all user-written YAML files.

The parser limits a file's size and depth, and handles the invisible and look-alike characters that web pages and word
processors insert.
"""

import codecs
import re
import unicodedata
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent, ScalarEvent
from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.representer import SafeRepresenter

from .errors import UserError, describe_character
from .violations import describe_violations

JOINERS = "\N{ZERO WIDTH JOINER}\N{ZERO WIDTH NON-JOINER}"
"""Invisible, but part of the spelling in some scripts."""
QUOTES = "\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb"
DASHES = "\u2010\u2011\u2012\u2013\u2014\u2212\u2022\uff0d"
FULL_WIDTH_PUNCTUATION = "\uff03\uff0c\uff1a\uff3b\uff3d\uff5b\uff5d"
LOOKALIKE = re.compile(f"[{QUOTES}{DASHES}{FULL_WIDTH_PUNCTUATION}]")
LOOKALIKE_SYNTAX = re.compile(
    rf"[{QUOTES}].*[{QUOTES}]|[{QUOTES}][^{QUOTES}]*|[{DASHES}].*"
    rf"|[ -~]*[{FULL_WIDTH_PUNCTUATION}][ -~{FULL_WIDTH_PUNCTUATION}]*"
)
"""Matches an unquoted scalar that was intended as a quoted string, a list item, a negative number or a collection."""
MAX_YAML_BYTES = 100_000
MAX_INLINE_MODEL_BYTES = 600_000
"""In addition, for the literal block of a stored rig's `mjcf`, including its indentation."""
INLINE_MODEL = re.compile(r"^( *)mjcf: \|[-+]?\r?\n(?:\1 +<.*\n?)++", re.MULTILINE)
MAX_YAML_DEPTH = 20
MAX_YAML_VALUES = 50_000
"""Counted after alias expansion, since a few nested aliases can expand to billions of values."""
ALLOWED_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")}


class Config(BaseModel):
    """Base class of all settings. An unknown key is an error, and a field's docstring is its help text."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


def validate_config[C: BaseModel](config_class: type[C], values: Any, source: str) -> C:
    """Build `config_class` from `values`.

    Raises:
        UserError: With one line for each invalid key. Each line starts with `source`, such as the file's path.
    """
    try:
        return config_class.model_validate(values)
    except ValidationError as error:
        raise UserError("\n".join(f"{source}: {line}" for line in describe_violations(config_class, error))) from None


def read_config[C: BaseModel](config_class: type[C], path: Path) -> C:
    """Read the YAML file `path` and validate it as `config_class`. An empty file selects all defaults."""
    values = read_yaml(path)
    return validate_config(config_class, {} if values is None else values, str(path))


def read_yaml(path: Path) -> Any:
    """Read and parse the YAML file `path`. Raise UserError if it is unreadable or invalid."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_YAML_BYTES + MAX_INLINE_MODEL_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    return parse_yaml(content, str(path))


def parse_yaml(content: bytes | str, source: str) -> Any:
    """Parse `content` as YAML 1.2, in which `1e-3` is a number and `no` is a string.

    Raises:
        UserError: `content` is invalid, repeats a key or exceeds a `MAX_YAML_*` limit. The message names `source`.
    """
    if _is_too_large(content):
        raise UserError(f"{source} is over {MAX_YAML_BYTES:,} bytes, the limit for a settings file. Shorten it.")
    try:
        text = normalize_text(content)
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{source}, line {line_number} is not valid YAML (saved as UTF-8): {error.reason}.") from None
    try:
        _check_structure(text, source)
        return YAML(typ="safe", pure=True).load(text)
    except UserError:
        raise
    except ReaderError as error:
        line_number, character = text.count("\n", 0, error.position) + 1, describe_character(text[error.position])
        raise UserError(
            f"{source}, line {line_number} is not valid YAML (saved as UTF-8): it has {character}."
        ) from None
    except LookupError as error:
        raise UserError(f"{source} has a value that does not match its !! tag ({error}). Remove the tag.") from None
    # ruamel.yaml raises the last three for an invalid date, a collection as a key, and an unknown %YAML version.
    except (YAMLError, ValueError, TypeError, AssertionError) as error:
        mark = getattr(error, "problem_mark", None)
        location = f", line {mark.line + 1}" if mark else ""
        reason = getattr(error, "problem", None) or str(error).partition("\n")[0]
        # The parser detects a missing colon only on a later line.
        hint = describe_lookalike(text, max(1, mark.line - 1), mark.line + 1) if mark else ""
        raise UserError(f"{source}{location} is not valid YAML (saved as UTF-8): {reason}. {hint}".rstrip()) from None


def to_yaml(config: BaseModel) -> str:
    """Serialize `config` as YAML, with the keys in field order. A multiline string becomes a literal block."""
    yaml, text = YAML(typ="safe", pure=True), StringIO()
    yaml.Representer = _Representer
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(config.model_dump(mode="json"), text)
    return _escape_invisible(text.getvalue())


def _escape_invisible(text: str) -> str:
    """Escape the characters that `normalize_text` would change. They must be inside double-quoted YAML scalars."""
    if text.isascii():
        return text
    return "".join(
        character if normalize_text(character) == character else f"\\U{ord(character):08x}" for character in text
    )


class _Representer(SafeRepresenter):
    def represent_str(self, data: str) -> ScalarNode:
        style = None
        if "\n" in data and data.isascii() and data.replace("\n", "").isprintable():
            style = "|"
        elif LOOKALIKE_SYNTAX.fullmatch(data) or normalize_text(data) != data:
            style = '"'
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=style)


_Representer.add_representer(str, _Representer.represent_str)


def _is_too_large(content: bytes | str) -> bool:
    """Return whether `content` exceeds `MAX_YAML_BYTES`, apart from the inline model of a stored rig."""
    if not MAX_YAML_BYTES < len(content) <= MAX_YAML_BYTES + MAX_INLINE_MODEL_BYTES:
        return len(content) > MAX_YAML_BYTES
    text = content if isinstance(content, str) else content.decode("latin-1")  # One character for each byte.
    return len(INLINE_MODEL.sub("", text, count=1)) > MAX_YAML_BYTES


@dataclass
class _NodeSize:
    """The size of a YAML node after alias expansion."""

    value_count: int = 1
    depth: int = 0
    is_open: bool = False


def _check_structure(text: str, source: str) -> None:
    """Check tags and size limits on the parser's event stream, before any object is constructed."""
    parents, anchors = [_NodeSize()], {}
    for event in YAML(typ="safe", pure=True).parse(text):
        location = f"{source}, line {event.start_mark.line + 1}"
        if isinstance(event, ScalarEvent) and not event.style and LOOKALIKE_SYNTAX.fullmatch(event.value):
            hint = describe_lookalike(text, event.start_mark.line + 1, event.end_mark.line + 1)
            raise UserError(f"{source}: {hint}")
        if isinstance(event, ScalarEvent | CollectionStartEvent):
            if event.tag is not None and event.tag not in ALLOWED_TAGS:
                raise UserError(f"{location} has the tag {event.tag!r:.80}. Remove it: settings are plain values.")
            size = anchors[event.anchor] = _NodeSize(is_open=isinstance(event, CollectionStartEvent))
        elif isinstance(event, CollectionEndEvent):
            size = parents.pop()
            size.is_open = False
        elif isinstance(event, AliasEvent):
            size = anchors.get(event.anchor, _NodeSize())  # The loader reports an undefined alias.
            if size.is_open:
                raise UserError(f"{location}: the alias *{event.anchor} is inside its own anchor. Remove the cycle.")
        else:
            continue
        if len(parents) + size.depth > MAX_YAML_DEPTH + 1:
            raise UserError(f"{location} nests over {MAX_YAML_DEPTH} levels. Reduce the nesting.")
        if size.is_open:
            size.depth = 1
            parents.append(size)
            continue
        parent = parents[-1]
        parent.value_count += size.value_count
        parent.depth = max(parent.depth, size.depth + 1)
        if parent.value_count > MAX_YAML_VALUES:
            raise UserError(f"{location}: the file expands to over {MAX_YAML_VALUES:,} values. Use fewer aliases.")


def normalize_text(content: bytes | str) -> str:
    """Decode `content`, replace every Unicode space with U+0020, and remove invisible formatting characters."""
    if isinstance(content, bytes):
        content = content.decode("utf-16" if content[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8")
    if content.isascii():
        return content
    replacements = {"Zs": " ", "Cf": ""}
    return "".join(
        character if character in JOINERS else replacements.get(unicodedata.category(character), character)
        for character in content
    )


def describe_lookalike(text: str, first_line: int, last_line: int) -> str:
    """Describe the first look-alike character outside comments in the inclusive line range, or return ""."""
    for line_number, line in enumerate(text.splitlines()[first_line - 1 : last_line], first_line):
        if match := LOOKALIKE.search(re.sub(r"(^|\s)#.*", "", line)):
            return (
                f"Line {line_number} has {describe_character(match[0])}, which is not YAML punctuation. "
                'Type the ASCII character, or put the value in "straight quotes" to keep it.'
            )
    return ""
