"""HDF5 serialization of a part file: consecutive episodes, one array per field (format: datasets/README.md)."""

import hashlib
import io
import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import h5py
import numpy as np
from pydantic import ValidationError

from ..config import Config
from ..errors import UserError
from .episodes import (
    DTYPES,
    PER_EPISODE,
    PER_OBSERVATION,
    PER_STEP,
    Episodes,
    Layout,
    Origin,
    check_episodes,
    check_shapes,
    concatenate_episodes,
)
from .hdf5 import BoundedArrayReader, get_subgroup, open_hdf5, reject_links
from .manifest import (
    FORMAT,
    FORMAT_VERSION,
    MAX_EPISODES,
    MAX_FILE_BYTES,
    CorruptDataError,
    Manifest,
    PartFile,
    check_version,
)


class Header(Config):
    """The JSON metadata that every part file stores in its `header` attribute."""

    layout: Layout
    synthetic: bool
    origins: tuple[Origin, ...]

    def matches(self, manifest: Manifest) -> bool:
        """Return whether `layout` and `synthetic` equal those of `manifest`."""
        return (self.layout, self.synthetic) == (manifest.layout, manifest.synthetic)


@dataclass(frozen=True)
class Block:
    """The decoded content of one or more part files: E episodes with their numbers and origins."""

    header: Header
    episodes: Episodes
    numbers: np.ndarray  # [E] int64, ascending
    origin_index: np.ndarray  # [E] int64, into header.origins

    @property
    def has_origin(self) -> np.ndarray:
        """[E] bool mask of the episodes whose `origin_index` is within `header.origins`."""
        return (self.origin_index >= 0) & (self.origin_index < len(self.header.origins))

    def select(self, mask: np.ndarray) -> Block:
        """Return the episodes where `mask` ([E] bool) is true."""
        if mask.all():
            return self
        return Block(self.header, self.episodes.select(mask), self.numbers[mask], self.origin_index[mask])


def join_blocks(blocks: Sequence[Block]) -> Block:
    """Concatenate `blocks`, deduplicating the referenced origins in order of first use."""
    origins: list[Origin] = []
    index_by_origin: dict[str, int] = {}
    indices = []
    for block in blocks:
        new_indices = np.zeros(len(block.header.origins), dtype=np.int64)
        for index in dict.fromkeys(block.origin_index.tolist()):
            origin = block.header.origins[index]
            new_indices[index] = index_by_origin.setdefault(origin.model_dump_json(), len(index_by_origin))
            if len(origins) < len(index_by_origin):
                origins.append(origin)
        indices.append(new_indices[block.origin_index])
    return Block(
        blocks[0].header.model_copy(update={"origins": tuple(origins)}),
        concatenate_episodes([block.episodes for block in blocks]),
        np.concatenate([block.numbers for block in blocks]),
        np.concatenate(indices),
    )


def compute_content_digest(block: Block) -> str:
    """Hash the training inputs of `block`: layout, synthetic flag and all arrays except sensors and frames."""
    layout = block.header.layout
    metadata = (layout.task, layout.action_low, layout.action_high, layout.has_success, block.header.synthetic)
    digest = hashlib.sha256(json.dumps([*metadata, layout.observation_size, layout.goal_size]).encode())
    for name in DTYPES:
        digest.update(np.ascontiguousarray(getattr(block.episodes, name)).data)
    return digest.hexdigest()[:32]


def encode_block(block: Block) -> bytes:
    """Serialize `block` to HDF5 in memory, so that a full disk fails in a plain write and not inside HDF5."""
    episodes, header = block.episodes, block.header.model_dump_json().encode()
    buffer = io.BytesIO()
    # HDF5 checksums its metadata from format 1.8 on. Fixed-length strings avoid the global heap, which has no
    # checksum.
    with h5py.File(buffer, "w", libver=("v108", "v108")) as file:
        file.attrs["format"] = np.bytes_(FORMAT)
        file.attrs["format_version"] = FORMAT_VERSION
        file.attrs["synthetic"] = block.header.synthetic
        file.attrs["header"] = np.bytes_(header)
        file["numbers"], file["origin_index"] = block.numbers, block.origin_index
        file["checksums"] = compute_episode_checksums(block, header)
        for name in DTYPES:
            file[name] = getattr(episodes, name)
        sensors = file.create_group("sensors")
        for name, values in sorted(episodes.sensors.items()):
            sensors[name] = values
        if episodes.frames_jpeg:
            file["frame_sizes"] = np.array([len(frame) for frame in episodes.frames_jpeg], dtype=np.int64)
            file["frames_jpeg"] = np.frombuffer(b"".join(episodes.frames_jpeg), dtype=np.uint8)
    return buffer.getvalue()


def decode_block(content: bytes, path: Path, frames: bool) -> Block:
    """Parse a part file. Values are not validated, so that intact episodes can be recovered from a corrupt file.

    Args:
        content: The bytes of the file.
        path: The file's location, for error messages.
        frames: Whether to load the JPEG camera frames.

    Raises:
        CorruptDataError: The HDF5 structure, header, dtypes or shapes are invalid.
        UserError: The format version is newer than `FORMAT_VERSION`.
    """
    with open_hdf5(io.BytesIO(content)) as file:
        version = file.attrs.get("format_version")
        check_version(int(version) if isinstance(version, np.integer) else None, path)
        reject_links(file)
        header = _read_header(file)
        reader = BoundedArrayReader(limit_bytes=len(content))  # Part files are uncompressed.
        columns = {name: reader.read_array(file, name) for name in (*DTYPES, "numbers", "origin_index")}
        for name, values in columns.items():
            if values.dtype != (dtype := DTYPES.get(name, np.dtype("<i8"))):
                raise CorruptDataError(f"{name} has dtype {values.dtype}, expected {dtype}")
        sensors = get_subgroup(file, "sensors")
        episodes = Episodes(
            **{name: columns[name] for name in DTYPES},
            sensors={name: reader.read_array(sensors, name) for name in sensors},
            frames_jpeg=_read_frames(file, reader) if frames and "frames_jpeg" in file else [],
        )
    check_shapes(episodes, header.layout)
    if not columns["numbers"].shape == columns["origin_index"].shape == episodes.lengths.shape:
        raise CorruptDataError("numbers and origin_index must have one row per episode")
    return Block(header, episodes, columns["numbers"], columns["origin_index"])


def find_intact_episodes(block: Block, content: bytes) -> np.ndarray:
    """Return an [E] bool mask of the episodes of `block` that match the checksums stored in `content`."""
    with open_hdf5(io.BytesIO(content)) as file:
        stored_checksums, header = (
            BoundedArrayReader(len(content)).read_array(file, "checksums"),
            bytes(file.attrs["header"]),
        )
    if stored_checksums.shape != block.numbers.shape:
        raise CorruptDataError(f"checksums has shape {stored_checksums.shape}, expected {block.numbers.shape}")
    return stored_checksums == compute_episode_checksums(block, header)


def compute_episode_checksums(block: Block, header: bytes) -> np.ndarray:
    """Return [E] uint32: the CRC-32 of `header` followed by the episode's rows of each array."""
    episodes = block.episodes
    episode_offsets = np.arange(len(episodes) + 1)
    step_offsets = np.concatenate([[0], np.cumsum(episodes.lengths)])
    observation_offsets = step_offsets + episode_offsets
    columns = [
        (block.numbers, episode_offsets),
        (block.origin_index, episode_offsets),
        *((getattr(episodes, name), episode_offsets) for name in PER_EPISODE),
        *((getattr(episodes, name), observation_offsets) for name in PER_OBSERVATION),
        *((getattr(episodes, name), step_offsets) for name in PER_STEP),
        *((values, observation_offsets) for _, values in sorted(episodes.sensors.items())),
    ]
    buffers = [(values.tobytes(), offsets * values[:1].nbytes) for values, offsets in columns]
    if episodes.frames_jpeg:
        buffers.append(
            (b"".join(episodes.frames_jpeg), np.cumsum([0, *map(len, episodes.frames_jpeg)])[observation_offsets])
        )
    checksums = [zlib.crc32(header)] * len(episodes)
    for content, offsets in buffers:
        segments = zip(pairwise(offsets.tolist()), checksums, strict=True)
        checksums = [zlib.crc32(content[start:stop], checksum) for (start, stop), checksum in segments]
    return np.array(checksums, dtype=np.uint32)


def _read_header(file: h5py.File) -> Header:
    text = file.attrs.get("header")
    try:
        return Header.model_validate_json(bytes(text) if isinstance(text, bytes) else b"")
    except ValidationError:
        raise CorruptDataError("the header attribute is missing or invalid") from None


def _read_frames(file: h5py.File, reader: BoundedArrayReader) -> list[bytes]:
    sizes, content = reader.read_array(file, "frame_sizes"), reader.read_array(file, "frames_jpeg").tobytes()
    if sizes.dtype != np.int64 or sizes.ndim != 1 or (sizes < 0).any() or sizes.sum() != len(content):
        raise CorruptDataError(f"frame_sizes does not sum to the size of frames_jpeg ({len(content):,} bytes)")
    return [content[start:stop] for start, stop in pairwise([0, *np.cumsum(sizes).tolist()])]


def serialize_part(directory: Path, block: Block, merged: bool) -> tuple[PartFile, bytes]:
    """Return the `PartFile` in `directory` for `block`, and its content. Raise UserError if it exceeds a limit."""
    first, last, content = int(block.numbers[0]), int(block.numbers[-1]), encode_block(block)
    if len(content) > MAX_FILE_BYTES or last >= MAX_EPISODES:
        raise UserError(
            f"Cannot store {len(content):,} bytes ending at episode {last:,}: the limits are {MAX_FILE_BYTES:,} bytes "
            f"per append and {MAX_EPISODES:,} episodes per dataset. Append fewer episodes, or create another dataset."
        )
    checksum = _compute_checksum(content)
    name = f"episodes-{first:08d}-{last:08d}-{'merged' if merged else 'new'}-{checksum}.h5"
    return PartFile(directory / name, first, last + 1, merged, checksum), content


def load_part(part: PartFile, manifest: Manifest, frames: bool) -> Block:
    """Read and fully validate `part` against `manifest`. Raise CorruptDataError if any check fails."""
    content = part.read_bytes()
    # Verify the checksum last, because the other checks give more specific errors.
    block = decode_block(content, part.path, frames)
    check_episodes(block.episodes, block.header.layout)
    if _compute_checksum(content) != part.checksum:
        raise CorruptDataError("checksum mismatch (the file was modified after it was written)")
    _check_part_matches_dataset(part, block, manifest)
    return block


def _check_part_matches_dataset(part: PartFile, block: Block, manifest: Manifest) -> None:
    if not block.header.matches(manifest):
        raise CorruptDataError("the file's task, layout or synthetic flag differs from the dataset's")
    if len(block.numbers) != part.stop - part.first or (block.numbers != np.arange(part.first, part.stop)).any():
        raise CorruptDataError(f"the episode numbers differ from the file name's {part.first}-{part.stop - 1}")
    if not block.has_origin.all():
        raise CorruptDataError("origin_index is out of range for the header's origins")


def _compute_checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
