"""Safe reading of untrusted HDF5 files. By default, h5py follows external links and allocates any declared size."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import h5py
import numpy as np

from ..errors import UserError
from .manifest import CorruptDataError

# Any other filter ID makes HDF5 search for a plugin and load it.
BUILT_IN_FILTERS = {h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_FLETCHER32, h5py.h5z.FILTER_LZF}


@contextmanager
def open_hdf5(source: Path | BinaryIO) -> Iterator[h5py.File]:
    """Open `source` read-only, and convert any HDF5 error raised while it is open into CorruptDataError."""
    try:
        with h5py.File(source, "r") as file:
            yield file
    except UserError:
        raise
    except (OSError, KeyError, RuntimeError, OverflowError, TypeError, ValueError) as error:
        cause = "the file is truncated" if "truncated file" in str(error) else "the file is corrupt or is not HDF5"
        raise CorruptDataError(f"{cause} ({str(error)!r:.200})") from None


class BoundedArrayReader:
    """Reads numeric arrays stored in the file itself, up to `limit_bytes` in total."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = self._remaining_bytes = limit_bytes

    def read_array(self, group: h5py.Group, name: str) -> np.ndarray:
        """Read the array `name` of `group`.

        Raises:
            CorruptDataError: It is missing, not numeric, stored externally, compressed with a plugin, unallocated, or
                larger than the remaining size limit.
        """
        member = get_member(group, name)
        if not isinstance(member, h5py.Dataset) or member.dtype.kind not in "biuf" or not member.shape:
            raise CorruptDataError(f"{name!r} is not a numeric array")
        properties = member.id.get_create_plist()
        if properties.get_external_count() or properties.get_layout() == h5py.h5d.VIRTUAL:
            raise CorruptDataError(f"{name!r} uses external or virtual storage, which refers to other files")
        if any(properties.get_filter(index)[0] not in BUILT_IN_FILTERS for index in range(properties.get_nfilters())):
            raise CorruptDataError(f"{name!r} uses an unsupported compression filter (supported: gzip, lzf)")
        declared_bytes = member.dtype.itemsize * float(np.prod(member.shape, dtype=float))
        self._remaining_bytes -= int(declared_bytes)
        if self._remaining_bytes < 0:
            raise CorruptDataError(
                f"{name!r} declares {declared_bytes:,.0f} bytes, which exceeds the file's total size limit of "
                f"{self._limit_bytes:,} bytes"
            )
        if declared_bytes and member.id.get_space_status() != h5py.h5d.SPACE_STATUS_ALLOCATED:
            raise CorruptDataError(f"{name!r} declares {declared_bytes:,.0f} bytes that are not allocated")
        return member[()]


def get_member(group: h5py.Group, name: str) -> h5py.Group | h5py.Dataset:
    """Return the hard-linked child `name` of `group`. Paths are rejected, since HDF5 follows links along them."""
    if "/" in name or not group.id.links.exists(name.encode()):
        raise CorruptDataError(f"{name!r} is missing from {group.name!r}")
    if group.id.links.get_info(name.encode()).type != h5py.h5l.TYPE_HARD:
        raise CorruptDataError(f"{name!r} is an external or soft link, which may refer to other files")
    return group[name]


def get_subgroup(group: h5py.Group, name: str) -> h5py.Group:
    """Return the child group `name` of `group`, or raise CorruptDataError."""
    member = get_member(group, name)
    if not isinstance(member, h5py.Group):
        raise CorruptDataError(f"{name!r} is not a group")
    return member


def reject_links(file: h5py.File) -> None:
    """Raise CorruptDataError if `file` has an external or soft link anywhere, even in groups that are never read."""

    def get_name_if_not_hard_link(name: bytes, link: Any) -> bytes | None:
        return None if link.type == h5py.h5l.TYPE_HARD else name

    if name := file.id.links.visit(get_name_if_not_hard_link, info=True):
        raise CorruptDataError(
            f"{name.decode(errors='replace')!r} is an external or soft link, which may refer to other files"
        )
