"""The parameter forms in Prefect's UI: their schemas, their submitted values, and their field names in errors."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from ...components.errors import RunStopped, UserError
from ..engine.flow import GriplabFlow
from ..parameters import get_json_schema, parse_assignments

SETTINGS_VARIANTS = [{"type": "string", "title": "Text"}, {"type": "object", "title": "A mapping, in the JSON view"}]
"""Prefect renders no input for a mapping with unknown keys, so the form also accepts text."""
FIELDS_BY_FLAG = {"--set": "settings", "--episode": "episodes", "--device": "compute.device"}
"""The flags that are not named after their field or setting."""
FLAG_PATTERN = re.compile(
    r"""
      `griplab\ [^`]*` | \bgriplab\ [a-z-]+\ (?:(?!\.\s).)*  # A whole command, quoted or up to the sentence's end.
    | (?<!\w)'[^'\n]*'(?!\w) | "[^"\n]*"                    # A quoted value.
    | (?P<quote>`?)(?<![\w/.-])(?P<flag>--[a-z]+(?:-[a-z]+)*)(?![\w-])
    """,
    re.VERBOSE,
)


def build_form_schema(target_flow: GriplabFlow) -> dict[str, Any]:
    """Return the JSON schema from which Prefect renders the form of `target_flow`."""
    schema, fields = get_json_schema(target_flow.parameters_class), {}
    for position, (name, field) in enumerate(schema["properties"].items()):
        fields[name] = _remove_null_variant(field) | {"title": name, "position": position}
        if "description" in field:
            fields[name]["description"] = rename_flags(field["description"], schema["properties"])
    del fields["workspace"]  # A run belongs to the workspace that serves it.
    if settings := fields.get("settings"):
        description = f"KEY=VALUE, one per line. {settings.get('description', '')}"
        del settings["type"]
        settings |= {"anyOf": SETTINGS_VARIANTS, "default": "", "description": description}
    return {"type": "object", "properties": fields, "required": schema.get("required", [])}


def _remove_null_variant(field: dict[str, Any]) -> dict[str, Any]:
    """Remove null from an optional `field`. Prefect would hide its input behind a None tab, and empty means None."""
    if field.get("default", "") is not None:
        return field
    variants = [variant for variant in field["anyOf"] if variant != {"type": "null"}]
    other_keywords = {key: value for key, value in field.items() if key not in ("anyOf", "default")}
    return (variants[0] if len(variants) == 1 else {"anyOf": variants}) | other_keywords


def parse_form_values(form: dict[str, Any]) -> dict[str, Any]:
    """Convert a submitted `form` to flow arguments.

    Prefect's text boxes include a trailing newline if Enter was pressed, and send an empty string once cleared.
    """
    values = {name: _strip_whitespace(value) for name, value in form.items() if name != "workspace"}
    values = {name: value for name, value in values.items() if value not in ("", None, [])}
    if isinstance(values.get("settings"), str):
        values["settings"] = parse_assignments(filter(str.strip, values["settings"].splitlines()), "settings")
    return values


@contextmanager
def rename_flags_in_errors(field_names: Collection[str]) -> Iterator[None]:
    """Replace the CLI flags in a raised error's message with `field_names`, for a form or a schedule."""
    try:
        yield
    except (UserError, RunStopped) as error:
        error.args = (rename_flags(str(error), field_names),)
        raise


def rename_flags(message: str, field_names: Collection[str]) -> str:
    """Replace each flag in `message` with its field in `field_names`, except in commands and quoted values."""

    def replace_flag(match: re.Match[str]) -> str:
        if not (flag := match["flag"]):
            return match[0]
        name = FIELDS_BY_FLAG.get(flag, flag.removeprefix("--").replace("-", "_"))
        if flag not in FIELDS_BY_FLAG and name not in field_names:
            return match[0]
        return f"`{name}" if match["quote"] else f"`{name}`"

    return FLAG_PATTERN.sub(replace_flag, message)


def _strip_whitespace(value: Any) -> Any:
    if isinstance(value, list):
        return [item for item in map(_strip_whitespace, value) if item != ""]
    return value.strip() if isinstance(value, str) else value
