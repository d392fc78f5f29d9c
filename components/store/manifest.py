"""Dataset metadata: the manifest (`dataset.json`), the names of part files, and dataset listing.

This module must not import NumPy or h5py, so that `griplab dataset list` starts quickly.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import Field, NonNegativeInt, ValidationError, model_validator

from ..backends import DEMO_DRIVER, get_backend_label
from ..config import Config
from ..errors import UserError
from ..files import write_atomically

GYM_PREFIX = "gym:"
"""Prefix of task names that are Gymnasium environment IDs."""
FORMAT = "griplab-dataset"
FORMAT_VERSION = 2
MANIFEST_FILE = "dataset.json"
PART_NAME_PATTERN = re.compile(r"episodes-([0-9]{8})-([0-9]{8})-(new|merged)-([0-9a-f]{16})\.h5")
MAX_MANIFEST_BYTES = 64 * 2**20
MAX_FILE_BYTES = 4 * 2**30
MAX_EPISODES = 100_000_000


class Layout(Config):
    """The task and array dimensions that episodes must share to be in one dataset or train one policy."""

    task: str
    observation_size: int = Field(ge=1)
    goal_size: int = Field(ge=0)
    action_low: tuple[float, ...]
    action_high: tuple[float, ...]
    """The values of normalized actions -1 and +1: joint angles or steps in degrees, or an environment's bounds."""
    has_success: bool

    @model_validator(mode="after")
    def _validate_action_bounds(self) -> Self:
        if not 0 < len(self.action_low) == len(self.action_high):
            raise ValueError("action_low and action_high must be non-empty and of equal length")
        return self

    @property
    def action_size(self) -> int:
        return len(self.action_low)


class Origin(Config):
    """The provenance of a group of episodes."""

    run: str = ""
    """The ID of the MLflow run that collected the episodes."""
    policy: str = "random"
    rig: dict[str, Any] | None = None
    """The complete rig specification, or None for a Gymnasium environment."""
    rules: dict[str, Any] = Field(default_factory=dict)
    """The task settings under which `rewards`, `terminated` and `success` were computed."""
    simulated: bool = True
    twin_version: int | None = None
    test: bool = False
    """Whether these are evaluation episodes, run without exploration noise."""

    @property
    def backend_label(self) -> str:
        """`twin`, `gym`, `simulated rig` or `hardware`."""
        if not self.rig:
            return "gym" if self.simulated else "hardware"
        is_simulated_rig = bool(self.rig.get("simulated")) or self.rig.get("driver") == DEMO_DRIVER
        return get_backend_label("twin" if self.simulated else "hardware", is_simulated_rig)


class CorruptDataError(UserError):
    """Invalid data. The message is a clause ("rewards contains NaN"); the caller adds the source and the fix."""


class Manifest(Config):
    """The content of `dataset.json`."""

    layout: Layout
    synthetic: bool
    merged_episodes: int = Field(0, ge=0, le=MAX_EPISODES)
    """The episode count at the last merge, which makes a missing last file detectable."""
    excluded: dict[NonNegativeInt, str] = Field(default_factory=dict)
    """The exclusion reason by episode number."""


def write_manifest(directory: Path, manifest: Manifest) -> None:
    """Atomically write `manifest` into `directory`, with the format version and a checksum."""
    content = {"format": FORMAT, "format_version": FORMAT_VERSION, **manifest.model_dump(mode="json")}
    with write_atomically(directory / MANIFEST_FILE) as temporary_path:
        temporary_path.write_text(json.dumps({**content, "checksum": _compute_checksum(content)}, indent=2) + "\n")


def read_manifest(directory: Path) -> Manifest:
    """Read the manifest in `directory`. Raise CorruptDataError if it is missing, modified or invalid."""
    path = directory / MANIFEST_FILE
    try:
        content = json.loads(read_limited(path, MAX_MANIFEST_BYTES))
        version, checksum = content["format_version"], content.pop("checksum", None)
    except FileNotFoundError:
        raise CorruptDataError("the file is missing") from None
    except CorruptDataError:
        raise
    except ValueError, TypeError, KeyError, RecursionError:
        raise CorruptDataError("the file is not a griplab JSON manifest") from None
    check_version(version, path)
    if checksum != _compute_checksum(content):
        raise CorruptDataError("checksum mismatch (the file was modified after it was written)")
    try:
        return Manifest.model_validate({name: content.get(name) for name in Manifest.model_fields})
    except ValidationError:
        raise CorruptDataError("the manifest has missing or invalid fields") from None


def check_version(version: object, path: Path) -> None:
    """Validate the format `version` of `path`. A newer one raises a plain UserError, so it is never repaired."""
    if not isinstance(version, int) or version < 1:
        raise CorruptDataError("format_version is missing or is not a positive integer")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, newer than the supported version {FORMAT_VERSION}. Upgrade griplab."
        )


def read_limited(path: Path, limit_bytes: int) -> bytes:
    """Read a regular file of up to `limit_bytes`. FileNotFoundError propagates, for `retry_on_merge`."""
    try:
        if path.stat().st_size > limit_bytes or (path.exists() and not path.is_file()):
            raise CorruptDataError(f"the path is not a regular file within the size limit of {limit_bytes:,} bytes")
        return path.read_bytes()
    except FileNotFoundError:
        raise
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def _compute_checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class PartFile:
    """An immutable HDF5 file of the episodes numbered `range(first, stop)`. Its name encodes the fields."""

    path: Path
    first: int
    stop: int
    merged: bool
    checksum: str

    def read_bytes(self) -> bytes:
        return read_limited(self.path, MAX_FILE_BYTES)

    def check_follows(self, previous_stop: int) -> None:
        """Raise CorruptDataError if this file overlaps the previous one, which ends before `previous_stop`."""
        if self.first < previous_stop:
            raise CorruptDataError("the episode numbers overlap those of another file")

    def write(self, content: bytes) -> None:
        """Write `content` atomically."""
        with write_atomically(self.path) as temporary_path:
            temporary_path.write_bytes(content)


def parse_part_name(directory: Path, name: str) -> PartFile | None:
    """Return the `PartFile` called `name` in `directory`, or None if `name` is not a part file's name."""
    if not (match := PART_NAME_PATTERN.fullmatch(name)) or match[1] > match[2]:
        return None
    return PartFile(directory / name, int(match[1]), int(match[2]) + 1, match[3] == "merged", match[4])


def list_parts(directory: Path) -> tuple[list[PartFile], list[PartFile]]:
    """Return the current part files in episode order, and the superseded ones that an interrupted merge left."""
    parts = [part for name in os.listdir(directory) if (part := parse_part_name(directory, name))]  # noqa: PTH208
    current: list[PartFile] = []
    superseded = []
    for part in sorted(parts, key=lambda part: (part.first, -part.stop, not part.merged, part.checksum)):
        if current and current[-1].merged and part.stop <= current[-1].stop:
            superseded.append(part)
        else:
            current.append(part)
    return current, superseded


def count_episodes(parts: list[PartFile], manifest: Manifest) -> int:
    """Return the number of episodes ever appended, including excluded and lost ones."""
    return max([manifest.merged_episodes, *(part.stop for part in parts)])


def retry_on_merge[T](directory: Path, read: Callable[[list[PartFile]], T]) -> T:
    """Call `read` with the part files of `directory`, and retry if a concurrent merge deletes one of them."""
    parts, _ = list_parts(directory)
    while True:
        try:
            return read(parts)
        except FileNotFoundError:
            previous_parts, (parts, _) = parts, list_parts(directory)
            if parts == previous_parts:
                raise


def list_dataset_names(directory: Path) -> list[str]:
    """Return the sorted names of the readable datasets in `directory`, including corrupt ones."""
    candidates = (path for path in directory.glob("[!.]*") if os.access(path, os.R_OK) and path.is_dir())
    return sorted(path.name for path in candidates if (path / MANIFEST_FILE).exists() or list_parts(path)[0])


def list_datasets(directory: Path) -> list[dict[str, Any]]:
    """Return an overview of each dataset in `directory`. An unreadable one has only `name` and `problem`."""
    entries: list[dict[str, Any]] = []
    for name in list_dataset_names(directory):
        try:
            entries.append({**read_dataset_overview(directory / name), "problem": None})
        except UserError as error:
            entries.append({"name": name, "problem": f"{MANIFEST_FILE}: {error}"})
    return entries


def read_dataset_overview(path: Path) -> dict[str, Any]:
    """Return the `name`, `task`, `synthetic`, `episodes` (not excluded) and `bytes` of the dataset at `path`."""
    manifest = read_manifest(path)

    def measure_size(parts: list[PartFile]) -> dict[str, int]:
        episode_count = count_episodes(parts, manifest) - len(manifest.excluded)
        return {"episodes": episode_count, "bytes": sum(part.path.stat().st_size for part in parts)}

    overview = {"name": path.name, "task": manifest.layout.task, "synthetic": manifest.synthetic}
    return overview | retry_on_merge(path, measure_size)
