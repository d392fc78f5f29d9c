"""Translates pydantic's validation errors into messages that name the key, the value, the limit and the fix."""

from collections import defaultdict
from dataclasses import dataclass, fields, is_dataclass
from types import NoneType
from typing import Annotated, Any, Literal, TypeAliasType, Union, get_args, get_origin

from pydantic import BaseModel, Tag, ValidationError
from pydantic_core import ErrorDetails

from .errors import describe_non_ascii, suggest_choice, to_printable

MAX_REPORTED_VIOLATIONS = 50

_MAPPING = ("be a mapping", "Write `key: value` lines, indented under their parent key.")
_LIST = ("be a list", "Write it in brackets, such as [a, b].")
_INTEGER = ("be an integer", "Write a whole number without a unit.")
_NUMBER = ("be a number", "Write it with a decimal point, not a comma, and without a unit.")
_BOOLEAN = ("be true or false", "Write one of these two words.")
_DURATION = ("be a duration", "Write a number and a unit, such as 6h.")
_CHOICE = ("be {expected}", "Use one of these values.")
RULES: dict[str, tuple[str, str]] = {
    "greater_than": ("be greater than {gt}", "Increase it."),
    "greater_than_equal": ("be at least {ge}", "Increase it."),
    "less_than": ("be less than {lt}", "Decrease it."),
    "less_than_equal": ("be at most {le}", "Decrease it."),
    "multiple_of": ("be a multiple of {multiple_of}", "Round it to one."),
    "finite_number": ("be a finite number", "Replace the NaN or infinity."),
    "too_short": ("have {min_length} or more items", "Add items."),
    "too_long": ("have {max_length} or fewer items", "Remove items."),
    "tuple_length": ("have {length} items", "Add items."),
    "string_too_short": ("have {min_length} or more characters", "Lengthen it."),
    "string_too_long": ("have {max_length} or fewer characters", "Shorten it."),
    "string_pattern_mismatch": ("match the regular expression {pattern}", "Correct its spelling."),
    "string_type": ("be a string", "Write one value, in quotes."),
    "string_unicode": ("be valid Unicode text", "Retype it."),
    "path_type": ("be a path", "Write one path, in quotes."),
    "invalid_key": ("have a string as its key", "Put the key in quotes."),
    "int_parsing_size": ("be an integer with fewer digits", "Decrease it."),
    "none_required": ("be null", "Remove the value."),
    "json_invalid": ("be valid JSON", "Correct its syntax."),
    **dict.fromkeys(["literal_error", "enum"], _CHOICE),
    **dict.fromkeys(["int_type", "int_parsing", "int_from_float"], _INTEGER),
    **dict.fromkeys(["float_type", "float_parsing"], _NUMBER),
    **dict.fromkeys(["bool_type", "bool_parsing"], _BOOLEAN),
    **dict.fromkeys(["time_delta_type", "time_delta_parsing"], _DURATION),
    **dict.fromkeys(["list_type", "tuple_type", "set_type", "frozen_set_type", "iterable_type"], _LIST),
    **dict.fromkeys(["dict_type", "mapping_type", "model_type", "model_attributes_type", "dataclass_type"], _MAPPING),
}
"""The requirement and the fix for each error type. A requirement is formatted with the error's context."""
PATTERN_REQUIREMENTS = {
    r"^\w+(\.\w+)*:\w+$": "have the form module:Class",
    r"^[^/:@]+$": "be a name without '/', ':' or '@'",
}


@dataclass(frozen=True)
class _Violation:
    key: str
    """The dotted key as the user writes it, without pydantic's labels for union members."""
    error_type: str
    value: Any
    context: dict[str, Any]
    is_member_mismatch: bool
    """Whether it only says that the value does not have the type of one member of a union."""


def describe_violations(root_type: Any, error: ValidationError) -> list[str]:
    """Return one line for each key that `error` rejects, up to `MAX_REPORTED_VIOLATIONS`, then a count of the rest.

    `root_type` is the pydantic model or dataclass that was validated.
    """
    violations = [_parse_violation(root_type, details) for details in error.errors() if not _is_side_effect(details)]
    # If one member of a union has the value's type, only that member's errors are relevant.
    matched_keys = {
        ".".join(parts[:length])
        for violation in violations
        for parts in [violation.key.split(".")]
        for length in range(len(parts) + (not violation.is_member_mismatch))
    }
    violations_by_key = defaultdict(list)
    for violation in violations:
        if not (violation.is_member_mismatch and violation.key in matched_keys):
            violations_by_key[violation.key].append(violation)
    groups = list(violations_by_key.values())
    lines = [to_printable(_describe_key(group)) for group in groups[:MAX_REPORTED_VIOLATIONS]]
    if omitted_count := len(groups) - len(lines):
        lines.append(f"{omitted_count:,} more not shown. Correct the errors above first.")
    return lines


def _is_side_effect(details: ErrorDetails) -> bool:
    """Pydantic counts only the valid items of a list, so an invalid item also makes the list appear too short."""
    value = details["input"]
    return (
        details["type"] == "too_short"
        and isinstance(value, list | tuple | dict)
        and len(value) >= details["ctx"]["min_length"]
    )


def _parse_violation(root_type: Any, details: ErrorDetails) -> _Violation:
    keys, parent_type, ends_in_union = _resolve_location(root_type, details["loc"])
    error_type, value, context = details["type"], details["input"], dict(details.get("ctx", {}))
    if error_type == "missing" and get_origin(parent_type) is tuple:
        error_type, context, keys = "tuple_length", {"length": len(get_args(parent_type))}, keys[:-1]
    elif error_type in ("extra_forbidden", "unexpected_keyword_argument"):
        error_type, context = "unknown_key", {"name": keys[-1], "choices": _get_field_types(parent_type)}
    elif error_type == "union_tag_not_found":
        error_type, keys = "missing", [*keys, context["discriminator"].strip("'")]
    elif error_type == "union_tag_invalid":
        error_type, value, keys = "literal_error", context["tag"], [*keys, context["discriminator"].strip("'")]
        context = {"expected": " or ".join(context["expected_tags"].rsplit(", ", 1))}
    is_mismatch = ends_in_union and error_type.endswith(("_type", "_parsing", "literal_error"))
    return _Violation(".".join(keys), error_type, value, context, is_mismatch)


def _resolve_location(annotation: Any, location: tuple[str | int, ...]) -> tuple[list[str], Any, bool]:
    """Return the keys of `location`, the type that holds the last key, and whether it ends in a union member."""
    keys: list[str] = []
    parent_type: Any = None
    ends_in_union = False
    for part in location:
        if part == "[key]":  # The error is in a dictionary's key, not in its value.
            annotation = next(iter(get_args(parent_type)), Any)
            continue
        members = _list_members(annotation)
        if ends_in_union := len(members) > 1:
            annotation = next((member for member in members if _has_label(member, str(part))), Any)
            continue
        keys.append(str(part))
        parent_type = _unwrap_type(members[0])
        item_types = [item_type for item_type in get_args(parent_type) if item_type is not ...]
        if not item_types:
            annotation = _get_field_types(parent_type).get(str(part), Any)
        elif get_origin(parent_type) is tuple and isinstance(part, int):
            annotation = item_types[min(part, len(item_types) - 1)]
        else:
            annotation = item_types[-1]
    return keys, parent_type, ends_in_union


def _unwrap_type(annotation: Any) -> Any:
    if isinstance(annotation, TypeAliasType):
        return _unwrap_type(annotation.__value__)
    return _unwrap_type(get_args(annotation)[0]) if get_origin(annotation) is Annotated else annotation


def _list_members(annotation: Any) -> list[Any]:
    """Return the members of a union other than None, or else `[annotation]`."""
    if get_origin(union := _unwrap_type(annotation)) is not Union:
        return [annotation]
    members = [member for member in get_args(union) if member is not NoneType]
    return _list_members(members[0]) if len(members) == 1 else members


def _has_label(member: Any, label: str) -> bool:
    """Pydantic labels a union member with its tag, its discriminator value, or a text that contains its type name."""
    member_type = _unwrap_type(member)
    literals = [field for field in _get_field_types(member_type).values() if get_origin(field) is Literal]
    return (
        Tag(label) in get_args(member)
        or any(label in get_args(literal) for literal in literals)
        or getattr(member_type, "__name__", None) in label.replace("[", " ").replace("]", " ").split()
    )


def _get_field_types(annotation: Any) -> dict[str, Any]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return {name: field.annotation for name, field in annotation.model_fields.items()}
    return {field.name: field.type for field in fields(annotation)} if is_dataclass(annotation) else {}


def _describe_key(violations: list[_Violation]) -> str:
    """Describe the violations of one key. There are several if no member of a union accepts the value."""
    first = violations[0]
    key, value, context = first.key, first.value, first.context
    prefix = f"{key}: " if key else ""
    if first.error_type == "unknown_key":
        return f"unknown key {key!r}. {suggest_choice(context['name'], context['choices'])}"
    if first.error_type == "missing":
        return f"{key} is missing. Add this required key."
    if first.error_type in ("value_error", "assertion_error"):  # Our validators state the limit and the fix.
        actual = f" (got {_describe_value(value)})" if isinstance(value, str | int | float) else ""
        return f"{prefix}{str(context['error']).rstrip('.')}{actual}."
    fixes = dict(map(_get_rule, violations))
    fix = next(iter(fixes.values())) if len(fixes) == 1 else "Use one of these forms."
    hint = describe_non_ascii(value) if isinstance(value, str) else ""
    return f"{prefix}must {' or '.join(fixes)} (got {_describe_value(value)}). {fix}{hint}"


def _get_rule(violation: _Violation) -> tuple[str, str]:
    requirement, fix = RULES.get(violation.error_type, ("be a valid value", "Check its type and format."))
    context = {
        name: int(limit) if isinstance(limit, float) and limit.is_integer() else limit
        for name, limit in violation.context.items()
    }
    return PATTERN_REQUIREMENTS.get(str(context.get("pattern"))) or requirement.format(**context), fix


def _describe_value(value: Any) -> str:
    """Strings inside collections are not shown, since one may be a URL with a password."""
    if isinstance(value, dict):
        return "a mapping" if value else "an empty mapping"
    if isinstance(value, list | tuple):
        if len(value) > 8 or not all(isinstance(item, int | float) for item in value):
            return f"a list of length {len(value):,}"
        value = list(value)
    return "no value" if value is None else f"{value!r:.60}"
