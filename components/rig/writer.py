"""Serializes a rig as editable YAML, with each key's help text as a comment."""

import json
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ..files import write_atomically
from .hardware.wiring import ServoWiring
from .model_spec import ModelJoint, ModelObject, ModelRigSpec
from .spec import RigSpec

COMMENT_WIDTH = 116
PLAIN_KEY = re.compile(r"[A-Za-z][\w-]*")


def format_rig_file(spec: RigSpec, heading: str) -> str:
    """Return `spec` as YAML under the comment `heading`. A default `twin` section and an empty `mjcf` are omitted."""
    skipped_keys = {"mjcf", "twin"} if spec.twin == type(spec.twin)() else {"mjcf"}
    lines = [*_format_comment(heading, ""), *_format_section(spec, "", skipped_keys)]
    if isinstance(spec, ModelRigSpec) and spec.mjcf:
        lines += _format_comment(ModelRigSpec.model_fields["mjcf"].description or "", "")
        lines += [
            "mjcf: |2" if spec.mjcf.endswith("\n") else "mjcf: |2-",
            *(f"  {line}" for line in spec.mjcf.splitlines()),
        ]
    return "\n".join(lines) + "\n"


def write_rig_file(spec: RigSpec, path: Path, heading: str) -> None:
    """Write `spec` to `path` atomically, adding `driver_folder` if the driver is in another directory."""
    text = format_rig_file(spec, heading)
    if spec.driver and spec.driver_folder and spec.driver_folder.resolve() != path.parent.resolve():
        text += f"driver_folder: {_format_inline(str(spec.driver_folder.resolve()))}\n"
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def _format_section(section: BaseModel, indent: str, skip: frozenset[str] | set[str] = frozenset()) -> Iterator[str]:
    dumped = section.model_dump(mode="json")
    for name, value in section:
        if name in skip or name not in dumped:
            continue
        comment = list(_format_comment(type(section).model_fields[name].description or "", indent))
        if isinstance(value, BaseModel):
            yield from [*comment, f"{indent}{name}:", *_format_section(value, indent + "  ", _list_unused_keys(value))]
        elif isinstance(value, tuple) and isinstance(value[0], ModelJoint):
            yield from [*comment, f"{indent}{name}:"]
            for joint in value:
                yield f"{indent}  - {_format_inline(joint.model_dump(exclude=_list_unused_keys(joint)))}"
        elif isinstance(value, tuple) and isinstance(value[0], BaseModel):
            yield f"{indent}{name}:"
            for index, item in enumerate(value):
                # Only the first item has comments.
                first, *rest = (
                    line for line in _format_section(item, indent + "    ") if not (index and _is_comment(line))
                )
                yield from [f"{indent}  - {first.lstrip()}", *rest]
        elif isinstance(value, dict) and value and all(isinstance(item, BaseModel) for item in value.values()):
            yield from [*comment, f"{indent}{name}:"]
            for key, item in value.items():
                yield f"{indent}  {_format_key(key)}: {_format_inline(item.model_dump(mode='json'))}"
        else:  # The dump redacts the camera password that the user's file needs, and converts keys to strings.
            plain_value = value if isinstance(value, str | dict) else dumped[name]
            yield from [*comment, f"{indent}{name}: {_format_inline(plain_value)}"]


def _list_unused_keys(section: BaseModel) -> set[str]:
    """Return the keys of a joint or an object of a rig with `model:` that have no effect."""
    keys: set[str] = set()
    if isinstance(section, ServoWiring) and section.servo is None and section.id is None:
        keys |= ServoWiring.model_fields.keys()
    if isinstance(section, ModelObject):
        keys |= {"body", "size_mm", "mass_kg", "centre_mm"} if section.is_hinged else {"joint"}
    return keys


def _format_key(key: str | int) -> str:
    """Quote `key` unless YAML reads it back unchanged: a joint may have any name."""
    is_plain = isinstance(key, str) and PLAIN_KEY.fullmatch(key) and key.lower() not in ("null", "true", "false")
    return str(key) if is_plain else _format_inline(key)


def _format_inline(value: Any) -> str:
    if isinstance(value, dict):
        entries = (f"{_format_key(key)}: {_format_inline(item)}" for key, item in value.items() if item is not None)
        return "{" + ", ".join(entries) + "}"
    return json.dumps(value, ensure_ascii=False)  # JSON is valid YAML, and quotes any string safely.


def _format_comment(text: str, indent: str) -> Iterator[str]:
    return (f"{indent}# {line}" for line in textwrap.wrap(text, COMMENT_WIDTH - len(indent)))


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith("#")
