"""Datasets: directories of HDF5 part files that any number of processes can append to and read concurrently.

Each append writes one file. Merging compacts small files into large ones, which load hundreds of times faster.
"""

import errno
import shlex
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np

from ..errors import UserError, suggest_choice
from ..files import sync_to_disk, write_atomically
from .blocks import Block, Header, compute_content_digest, join_blocks, load_part, serialize_part
from .disk import (
    create_staging_directory,
    delete_abandoned_staging_directories,
    lock_for_writing,
    lock_shared,
    translate_disk_errors,
    try_lock_exclusive,
)
from .episodes import Episodes, Layout, Origin, cast_to_storage_dtypes, check_episodes
from .manifest import (
    MANIFEST_FILE,
    CorruptDataError,
    Manifest,
    PartFile,
    count_episodes,
    list_dataset_names,
    list_parts,
    parse_part_name,
    read_manifest,
    retry_on_merge,
    write_manifest,
)
from .numbering import check_number, format_numbers

MERGE_TARGET_BYTES = 4 * 2**20
"""A merged file of this size is never rewritten, which keeps the total cost linear in the data."""
MAX_SMALL_FILES = 16
"""Smaller merged files are merged again only once this many are consecutive."""
MERGE_BATCH_BYTES = 32 * 2**20
MAX_NAME_BYTES = 200
MAX_EXCLUDED_EPISODES = 100_000
MAX_REASON_LENGTH = 100
LATEST_PART_FILE = ".latest"


def merge_parts(directory: Path, manifest: Manifest) -> None:
    """Compact the part files in `directory`. The caller must hold the dataset's write lock."""
    parts, superseded = list_parts(directory)
    for temporary_path in directory.glob(".draft-*"):
        temporary_path.unlink()
    for merged in parts if superseded else ():
        _delete_superseded_parts(
            merged, [part for part in superseded if merged.first <= part.first < merged.stop], manifest
        )
    _write_merged_parts([part for part in parts if not part.merged], manifest)
    for is_small, group in groupby(
        list_parts(directory)[0], key=lambda part: part.path.stat().st_size < MERGE_TARGET_BYTES
    ):
        if is_small and len(small_parts := list(group)) >= MAX_SMALL_FILES:
            _write_merged_parts(small_parts, manifest)


def _delete_superseded_parts(merged: PartFile, copies: list[PartFile], manifest: Manifest) -> None:
    """Finish an interrupted merge: delete each of `copies` whose episodes are identical in `merged`."""
    if not copies:
        return
    with suppress(CorruptDataError):
        block = load_part(merged, manifest, frames=False)
        for copy in copies:
            merged_episodes = block.select((block.numbers >= copy.first) & (block.numbers < copy.stop))
            if compute_content_digest(merged_episodes) == compute_content_digest(
                load_part(copy, manifest, frames=False)
            ):
                copy.path.unlink()


def _write_merged_parts(parts: list[PartFile], manifest: Manifest) -> None:
    for batch in _iter_merge_batches(parts, manifest):
        if len(batch) == 1 and next(iter(batch)).merged:
            continue
        merged, content = serialize_part(parts[0].path.parent, join_blocks(list(batch.values())), merged=True)
        merged.write(content)
        for part in batch:
            part.path.unlink()


def _iter_merge_batches(parts: list[PartFile], manifest: Manifest) -> Iterator[dict[PartFile, Block]]:
    """Yield groups of consecutive files with the same optional arrays, each up to about `MERGE_BATCH_BYTES`."""
    batch: dict[PartFile, Block] = {}
    size_bytes = 0
    for part in parts:
        try:
            block = load_part(part, manifest, frames=True)
        except CorruptDataError:
            continue  # Corruption must neither stop collection nor get a new checksum. `read` reports it.
        if batch:
            last_part, last_block = next(reversed(batch.items()))
            has_same_arrays = _get_optional_array_schema(last_block) == _get_optional_array_schema(block)
            if last_part.stop != part.first or not has_same_arrays or size_bytes >= MERGE_BATCH_BYTES:
                yield batch
                batch, size_bytes = {}, 0
        batch[part] = block
        size_bytes += part.path.stat().st_size
    if batch:
        yield batch


def _get_optional_array_schema(block: Block) -> object:
    sensors = {name: (values.dtype, values.shape[1:]) for name, values in block.episodes.sensors.items()}
    return sensors, bool(block.episodes.frames_jpeg)


@dataclass(frozen=True)
class Snapshot:
    """E episodes read from a dataset. `numbers` selects them again, and `digest` identifies their content."""

    name: str
    layout: Layout
    synthetic: bool
    episodes: Episodes
    numbers: np.ndarray  # [E] int64, ascending. Episode numbers never change.
    digest: str
    origins: list[Origin]
    origin_index: np.ndarray  # [E] int64, into origins


class Dataset:
    """The append-only dataset in the directory `path`. Raises UserError if its manifest is corrupt."""

    def __init__(self, path: Path) -> None:
        self.path, self.name = path, path.name
        manifest = self.read_manifest()
        self.layout, self.synthetic = manifest.layout, manifest.synthetic

    def __len__(self) -> int:
        """Return the number of episodes ever appended, including excluded ones."""
        latest_part = None
        with suppress(FileNotFoundError):
            latest_part = parse_part_name(self.path, (self.path / LATEST_PART_FILE).read_text(errors="replace"))
        if latest_part and latest_part.path.exists():
            return latest_part.stop
        return count_episodes(list_parts(self.path)[0], self.read_manifest())

    def read_manifest(self) -> Manifest:
        try:
            return read_manifest(self.path)
        except CorruptDataError as error:
            raise self._make_corruption_error(f"cannot read {MANIFEST_FILE}: {error}") from None

    def append(self, episodes: Episodes, origin: Origin) -> None:
        """Durably and atomically append `episodes`, with `origin` as their provenance.

        Raises:
            UserError: The episodes do not match the layout, or contain non-finite values or actions outside [-1, 1].
            RunStopped: The disk is full or not writable.
        """
        if not len(episodes):
            return
        episodes = cast_to_storage_dtypes(episodes)
        try:
            check_episodes(episodes, self.layout)
        except CorruptDataError as error:
            raise UserError(f"Cannot append the episodes to dataset {self.name!r}: {error}.") from None
        header = Header(layout=self.layout, synthetic=self.synthetic, origins=(origin,))
        with lock_for_writing(self.path):
            numbers = len(self) + np.arange(len(episodes), dtype=np.int64)
            part, content = serialize_part(
                self.path, Block(header, episodes, numbers, np.zeros_like(numbers)), merged=False
            )
            # Record the name first: if that file exists, it is the last one, so `len` needs no directory listing.
            with write_atomically(self.path / LATEST_PART_FILE) as temporary_path:
                temporary_path.write_text(part.path.name)
            part.write(content)

    def merge(self) -> None:
        """Compact small part files. Episode numbers and content do not change."""
        with lock_for_writing(self.path):
            manifest, episode_count = self.read_manifest(), len(self)
            if episode_count > manifest.merged_episodes:
                write_manifest(self.path, manifest.model_copy(update={"merged_episodes": episode_count}))
            (self.path / LATEST_PART_FILE).unlink(missing_ok=True)
            merge_parts(self.path, manifest)

    def read(self, numbers: Sequence[int] | np.ndarray | None = None, frames: bool = False) -> Snapshot:
        """Read episodes in append order.

        Args:
            numbers: The episode numbers to read, even if excluded. By default, all that are not excluded.
            frames: Whether to load the JPEG camera frames.

        Raises:
            UserError: The selection is empty or out of range, or a required file is missing or corrupt.
        """
        try:
            with lock_shared(self.path):
                block = retry_on_merge(self.path, partial(self._read_block, self.read_manifest(), numbers, frames))
        except FileNotFoundError as error:
            raise self._make_corruption_error(error.strerror or "a file is missing") from None
        return Snapshot(
            name=self.name,
            layout=self.layout,
            synthetic=self.synthetic,
            episodes=block.episodes,
            numbers=block.numbers,
            digest=compute_content_digest(block),
            origins=list(block.header.origins),
            origin_index=block.origin_index,
        )

    def read_all(self) -> Snapshot | None:
        """Read every stored episode, including excluded ones. Return None if there are none."""
        numbers = sorted(set(range(len(self))) - self.get_lost_episodes())
        return self.read(numbers) if numbers else None

    def read_origins(self) -> list[Origin]:
        """Return the origins of the episodes that are not excluded."""
        return self.read().origins if get_included_mask(self.read_manifest(), len(self)).any() else []

    def get_lost_episodes(self) -> set[int]:
        """Return the numbers of the episodes that `repair_dataset` could not recover."""
        parts, _ = list_parts(self.path)
        excluded = self.read_manifest().excluded
        return {number for number in excluded if not any(part.first <= number < part.stop for part in parts)}

    def exclude(self, numbers: Iterable[int], reason: str = "") -> None:
        """Omit the episodes `numbers` from default reads, and record `reason`. They remain on disk."""
        if len(reason) > MAX_REASON_LENGTH or not reason.isprintable():
            raise UserError(
                f"The exclusion reason {reason!r:.40} must be one line of at most {MAX_REASON_LENGTH} characters."
            )
        with self._edit_exclusions() as excluded:
            episode_count = len(self)
            for number in numbers:
                check_number(number, episode_count)
                excluded[int(number)] = reason
            if len(excluded) > MAX_EXCLUDED_EPISODES:
                raise UserError(f"Cannot exclude {len(excluded):,} episodes: the limit is {MAX_EXCLUDED_EPISODES:,}.")

    def include(self, numbers: Iterable[int]) -> None:
        """Undo the exclusion of the episodes `numbers`."""
        with self._edit_exclusions() as excluded:
            for number in numbers:
                excluded.pop(number, None)

    @contextmanager
    def _edit_exclusions(self) -> Iterator[dict[int, str]]:
        with lock_for_writing(self.path):
            manifest = self.read_manifest()
            excluded = dict(manifest.excluded)
            yield excluded
            write_manifest(self.path, manifest.model_copy(update={"excluded": dict(sorted(excluded.items()))}))

    def _read_block(
        self, manifest: Manifest, numbers: Sequence[int] | np.ndarray | None, frames: bool, parts: list[PartFile]
    ) -> Block:
        episode_count = count_episodes(parts, manifest)
        if numbers is None:
            pending = get_included_mask(manifest, episode_count)
        else:
            pending = np.zeros(episode_count, dtype=bool)
            for number in (min(numbers), max(numbers)) if len(numbers) else ():
                check_number(number, episode_count)
            pending[np.asarray(numbers, dtype=np.int64)] = True
        if not pending.any():
            hint = "All are excluded, or the selection is empty" if episode_count else "Collect episodes into it first"
            raise UserError(f"Dataset {self.name!r} has no episodes to read. {hint}.")
        blocks, previous_stop = [], 0
        for part in parts:
            try:
                part.check_follows(previous_stop)
                if (mask := pending[part.first : part.stop]).any():
                    blocks.append(load_part(part, manifest, frames).select(mask))
            except CorruptDataError as error:
                raise self._make_corruption_error(f"cannot read {part.path.name}: {error}") from None
            pending[part.first : part.stop], previous_stop = False, part.stop
        if pending.any():
            missing_numbers = format_numbers(np.flatnonzero(pending))
            raise FileNotFoundError(errno.ENOENT, f"the file of episodes {missing_numbers} is missing")
        return join_blocks(blocks)

    def _make_corruption_error(self, cause: str) -> UserError:
        return UserError(
            f"Dataset {self.name!r} is corrupt: {cause}. Run `griplab dataset verify {shlex.quote(self.name)}` to "
            "list the intact episodes and the repair command."
        )


def get_included_mask(manifest: Manifest, episode_count: int) -> np.ndarray:
    """Return an [episode_count] bool mask of the episodes that `manifest` does not exclude."""
    return ~np.isin(np.arange(episode_count), list(manifest.excluded))


class DatasetStore:
    """The named datasets in `directory`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def list_names(self) -> list[str]:
        return list_dataset_names(self.directory)

    def get_directory(self, name: str) -> Path:
        """Return the directory of dataset `name`, even if it is corrupt. Raise UserError if it does not exist."""
        path = self._get_validated_path(name)
        if name not in (names := self.list_names()):
            hint = suggest_choice(name, names) if names else "Create one with `griplab collect`."
            raise UserError(f"There is no dataset {name!r} in {self.directory}. {hint}")
        return path

    def open(self, name: str) -> Dataset:
        """Open dataset `name`. Raise UserError if it does not exist or its manifest is corrupt."""
        return Dataset(self.get_directory(name))

    @contextmanager
    def lock(self, name: str) -> Iterator[None]:
        """Prevent the removal of an existing dataset. Any number of processes can hold this lock."""
        with ExitStack() as stack:
            try:
                stack.enter_context(lock_shared(self._get_validated_path(name)))
            except FileNotFoundError:
                raise UserError(f"Dataset {name!r} was removed from {self.directory} while it was in use.") from None
            yield

    @contextmanager
    def lock_for_removal(self, names: Iterable[str]) -> Iterator[None]:
        """Raise UserError if any of the datasets is in use, and block new readers and writers otherwise."""
        paths = {self.get_directory(name).resolve(): name for name in names}
        with ExitStack() as stack:
            for path, name in paths.items():
                if not stack.enter_context(try_lock_exclusive(path)):
                    raise UserError(
                        f"Nothing was removed: a running process is writing or reading dataset {name!r}. "
                        "Stop that process or wait until it exits."
                    )
            yield

    def remove(self, names: Iterable[str]) -> None:
        """Call within `lock_for_removal`. Each dataset disappears atomically; a symbolic link's target is kept."""
        with translate_disk_errors(self.directory):
            delete_abandoned_staging_directories(self.directory)
            for path in map(self._get_validated_path, names):
                if path.is_symlink():
                    path.unlink()
                else:  # Another process may delete the renamed directory at the same time.
                    shutil.rmtree(path.rename(path.with_name(f".removed-{uuid.uuid4().hex}")), ignore_errors=True)

    def check_name_available(self, name: str) -> None:
        """Raise UserError if `name` is invalid or already exists."""
        if (path := self._get_validated_path(name)).exists() or path.is_symlink():
            raise UserError(
                f"{name!r} already exists in {self.directory} and is never overwritten. Choose another name."
            )

    def create(self, name: str, layout: Layout, synthetic: bool = False) -> Dataset:
        """Create and open an empty dataset. Raise UserError if `name` is invalid or already exists."""
        with self.create_atomically(name, layout, synthetic):
            pass
        return self.open(name)

    @contextmanager
    def create_atomically(self, name: str, layout: Layout, synthetic: bool = False) -> Iterator[Dataset]:
        """Yield a staging dataset, which is renamed to `name` only if the block exits without an error."""
        self.check_name_available(name)
        with translate_disk_errors(self.directory), create_staging_directory(self.directory) as staging_directory:
            write_manifest(staging_directory, Manifest(layout=layout, synthetic=synthetic))
            dataset = Dataset(staging_directory)
            dataset.name = name
            yield dataset
            with lock_for_writing(self.directory):
                self.check_name_available(name)
                staging_directory.rename(self.directory / name)
                sync_to_disk(self.directory)

    def check_appendable(self, name: str) -> Dataset | None:
        """Return dataset `name`, or None if it does not exist. Raise UserError if it cannot take real episodes.

        Layout compatibility is checked by `tasks.compatibility`.
        """
        if not self._get_validated_path(name).exists():
            return None
        if name not in self.list_names():
            self.check_name_available(name)
        dataset = self.open(name)
        if dataset.synthetic:
            raise UserError(f"Dataset {name!r} is synthetic, so it cannot store real episodes. Choose another name.")
        return dataset

    def open_or_create(self, name: str, layout: Layout) -> Dataset:
        """Open dataset `name`, or create it with `layout`. An existing dataset keeps its layout."""
        with suppress(UserError):  # The name is invalid or exists, possibly just created by another process.
            return self.create(name, layout)
        self.check_appendable(name)
        return self.open(name)

    def _get_validated_path(self, name: str) -> Path:
        is_valid = name.isprintable() and name == name.strip() and not set(name) & set("/\\")
        is_valid = is_valid and Path(name).name == name  # On Windows, "C:x" would refer to another drive.
        if not name or not is_valid or name[0] in ".-" or len(name.encode()) > MAX_NAME_BYTES:
            raise UserError(
                f"{name!r:.80} is not a valid dataset name. Use 1 to {MAX_NAME_BYTES} bytes of printable text with "
                "no slash, no leading or trailing whitespace, and no leading dot or dash."
            )
        return self.directory / name
