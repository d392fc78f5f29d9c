"""Dataset verification, and repair that recovers every intact episode of a corrupt file."""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from ..errors import UserError
from ..files import write_atomically
from .blocks import Block, decode_block, find_intact_episodes, load_part, serialize_part
from .dataset import LATEST_PART_FILE, get_included_mask
from .disk import lock_for_writing, lock_shared
from .episodes import check_episodes
from .manifest import (
    MANIFEST_FILE,
    CorruptDataError,
    Manifest,
    PartFile,
    count_episodes,
    list_parts,
    read_manifest,
    retry_on_merge,
    write_manifest,
)
from .numbering import find_consecutive_ranges

QUARANTINE_DIRECTORY = "damaged"


@dataclass(frozen=True)
class CorruptFile:
    """A corrupt or missing file, with the numbers of its unrecoverable episodes in `lost`."""

    file: str | None
    """The file name, or None if the file is missing."""
    cause: str
    lost: list[int]


@dataclass(frozen=True)
class IntegrityReport:
    """The result of verifying `files` part files. `damage` lists the corrupt and missing ones."""

    files: int
    good: list[int]
    """The numbers of the episodes that are intact."""
    damage: list[CorruptFile]


def verify_dataset(directory: Path) -> IntegrityReport:
    """Validate every file of the dataset in `directory` without modifying it."""
    with lock_shared(directory):
        manifest, manifest_errors = _read_or_rebuild_manifest(directory)
        return retry_on_merge(directory, partial(_verify_parts, manifest, manifest_errors))


def repair_dataset(directory: Path) -> IntegrityReport:
    """Quarantine the corrupt files in `directory`, rewrite their intact episodes and exclude the lost ones.

    Episode numbers do not change. An interrupted repair can be run again.

    Returns:
        The integrity report from before the repair.
    """
    with lock_for_writing(directory):
        manifest, manifest_errors = _read_or_rebuild_manifest(directory)
        parts, _ = list_parts(directory)
        initial_report = report = _verify_parts(manifest, manifest_errors, parts)
        if not initial_report.damage:
            return initial_report
        if manifest_errors and (directory / MANIFEST_FILE).exists():
            _copy_to_quarantine(directory / MANIFEST_FILE)
        # Store the episode count first, so that the numbers of lost episodes are never reused.
        manifest = manifest.model_copy(update={"merged_episodes": count_episodes(parts, manifest)})
        write_manifest(directory, manifest)
        (directory / LATEST_PART_FILE).unlink(missing_ok=True)
        # Removing a merged file can expose the files that it superseded, which must be verified too.
        while corrupt_names := {corrupt_file.file for corrupt_file in report.damage} & {
            part.path.name for part in parts
        }:
            # Reverse order: fragments from an interrupted repair must be removed before their source is split again.
            for index, part in reversed(list(enumerate(parts))):
                if part.path.name in corrupt_names:
                    _replace_corrupt_part(part, manifest, min_number=parts[index - 1].stop if index else 0)
            parts, _ = list_parts(directory)
            report = _verify_parts(manifest, [], parts)
        lost = {number: "lost to file corruption" for corrupt_file in report.damage for number in corrupt_file.lost}
        write_manifest(directory, manifest.model_copy(update={"excluded": manifest.excluded | lost}))
    return initial_report


def _verify_parts(manifest: Manifest, manifest_errors: list[CorruptFile], parts: list[PartFile]) -> IntegrityReport:
    episode_count = count_episodes(parts, manifest)
    is_intact, is_missing = np.zeros(episode_count, dtype=bool), get_included_mask(manifest, episode_count)
    corrupt_files, previous_stop = list(manifest_errors), 0
    for part in parts:
        numbers = np.arange(part.first, part.stop)
        try:
            part.check_follows(previous_stop)
            load_part(part, manifest, frames=True)
            is_intact[numbers] = True
        except CorruptDataError as error:
            if recovered := _recover_episodes(part, manifest, min_number=previous_stop):
                is_intact[recovered.numbers] = True
            corrupt_files.append(CorruptFile(part.path.name, str(error), numbers[~is_intact[numbers]].tolist()))
        is_missing[numbers], previous_stop = False, max(previous_stop, part.stop)
    if is_missing.any():
        corrupt_files.append(CorruptFile(None, "a file is missing", np.flatnonzero(is_missing).tolist()))
    return IntegrityReport(len(parts), np.flatnonzero(is_intact).tolist(), corrupt_files)


def _recover_episodes(part: PartFile, manifest: Manifest, min_number: int) -> Block | None:
    """Return the episodes of a corrupt `part`, from `min_number` on, that match their per-episode checksums."""
    with suppress(CorruptDataError):
        content = part.read_bytes()
        block = decode_block(content, part.path, frames=True)
        if block.header.matches(manifest) and len(block.numbers) == part.stop - part.first:
            mask = find_intact_episodes(block, content) & block.has_origin & (block.numbers >= min_number)
            recovered = block.select(mask & (block.numbers == np.arange(part.first, part.stop)))
            check_episodes(recovered.episodes, manifest.layout)
            return recovered
    return None


def _replace_corrupt_part(part: PartFile, manifest: Manifest, min_number: int) -> None:
    _copy_to_quarantine(part.path)
    written_paths = []
    if recovered := _recover_episodes(part, manifest, min_number):
        for span in find_consecutive_ranges(recovered.numbers):
            mask = (recovered.numbers >= span.start) & (recovered.numbers < span.stop)
            fragment, content = serialize_part(part.path.parent, recovered.select(mask), merged=True)
            fragment.write(content)
            written_paths.append(fragment.path)
    # If only padding was corrupt, the rewritten file has the original content and therefore the same name.
    if part.path not in written_paths:
        part.path.unlink()


def _copy_to_quarantine(path: Path) -> None:
    quarantine_directory = path.parent / QUARANTINE_DIRECTORY
    copy_count = len(list(quarantine_directory.glob(f"*{path.name}")))
    with write_atomically(quarantine_directory / f"{copy_count + 1}-{path.name}") as temporary_path:
        shutil.copyfile(path, temporary_path)


def _read_or_rebuild_manifest(directory: Path) -> tuple[Manifest, list[CorruptFile]]:
    """Read the manifest, or rebuild it from a part file's header, which has everything but the exclusions."""
    try:
        return read_manifest(directory), []
    except CorruptDataError as error:
        corrupt_file = CorruptFile(MANIFEST_FILE, f"{error}; the list of excluded episodes is lost", [])
    for part in list_parts(directory)[0]:
        with suppress(CorruptDataError):
            header = decode_block(part.read_bytes(), part.path, frames=False).header
            manifest = Manifest(layout=header.layout, synthetic=header.synthetic)
            if _recover_episodes(part, manifest, min_number=0):
                return manifest, [corrupt_file]
    raise UserError(
        f"Cannot read {directory / MANIFEST_FILE} ({corrupt_file.cause}), and no part file is readable to rebuild it."
    )
