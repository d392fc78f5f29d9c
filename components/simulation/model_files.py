"""Reads a model's XML files within size limits, and locates the files that they reference."""

import codecs
import os
import re
from pathlib import Path, PurePosixPath
from urllib.parse import unquote
from xml.etree.ElementTree import Element

from ..errors import UserError
from .documents import MAX_XML_DEPTH, MAX_XML_ELEMENTS, parse_xml
from .messages import RepairLog

MAX_XML_BYTES = 5_000_000
"""For all XML files of a model together."""
MAX_INCLUDE_DEPTH = 10
MAX_XML_FILES = 200
MAX_PACKAGE_DEPTH = 4
"""How many directories above the model file are searched for the root of a `package://` path."""
MESH_SUFFIXES = (".stl", ".obj", ".msh")

FileSignature = tuple[Path, int, int]


def get_signature(path: Path) -> FileSignature:
    """Return `path` with its modification time and size, which are -1 if it is inaccessible."""
    try:
        status = path.stat()
    except OSError:
        return path, -1, -1
    return path, status.st_mtime_ns, status.st_size


class ModelFiles:
    """The files of the model at `path`. `signatures` lists those that were read or located."""

    def __init__(self, path: Path, repairs: RepairLog) -> None:
        self.path, self.repairs = path, repairs
        self.signatures: list[FileSignature] = []
        self._byte_count = self._element_count = self._file_count = 0

    def read_document(self) -> Element:
        """Return the root element of the model, with the includes of an MJCF expanded."""
        root = self._read_xml(self.path)
        if _is_xacro(root):
            raise UserError(
                f"It is a xacro template. Expand it with `xacro {self.path.name} > robot.urdf`, and use that file."
            )
        if root.tag not in ("mujoco", "robot"):
            fix = " Use the file that includes it." if root.tag == "mujocoinclude" else ""
            raise UserError(f"Its root element is <{root.tag:.40}>, but MJCF has <mujoco> and URDF has <robot>.{fix}")
        if root.tag == "mujoco":
            self._expand_includes(root, [self.path], depth=1)
        return root

    def find_mesh(self, reference: str, mesh_directory: str = "", source_directory: Path | None = None) -> Path | None:
        """Return the mesh file that `reference` names, or None. An STL or OBJ copy replaces another format."""
        directories = [self.path.parent / mesh_directory.replace("\\", "/"), source_directory or self.path.parent]
        stem, suffix = os.path.splitext(reference)  # noqa: PTH122 - a URL, whose slashes must stay.
        if suffix.lower() not in MESH_SUFFIXES:
            for replacement in MESH_SUFFIXES:
                if path := self._find_file(stem + replacement, directories):
                    self.repairs.add("Used the STL or OBJ copy of {names}, whose format is unsupported.", reference)
                    return path
        return self._find_file(reference, directories)

    def _read_xml(self, path: Path) -> Element:
        subject = "It" if path == self.path else f"The included file {path}"
        self.signatures.append(get_signature(path))
        if not os.path.isfile(path):  # noqa: PTH113 - also false for an invalid path.
            problem = "is not a regular file" if os.path.exists(path) else "does not exist"  # noqa: PTH110
            raise UserError(f"{subject} {problem}. Specify an MJCF or URDF file.")
        try:
            with path.open("rb") as file:
                content = file.read(MAX_XML_BYTES + 1)
        except OSError as error:
            raise UserError(f"{subject} is unreadable: {error.strerror}.") from None
        self._byte_count, self._file_count = self._byte_count + len(content), self._file_count + 1
        if self._byte_count > MAX_XML_BYTES or self._file_count > MAX_XML_FILES:
            raise UserError(f"Its XML is over the limit of {MAX_XML_BYTES:,} bytes in {MAX_XML_FILES} files.")
        try:
            root = parse_xml(_remove_comments(content))
        except ValueError as error:
            raise UserError(f"{subject} is not valid MJCF or URDF: {error}.") from None
        self._element_count += sum(1 for _ in root.iter())
        if self._element_count > MAX_XML_ELEMENTS:
            raise UserError(f"Its XML is over the limit of {MAX_XML_ELEMENTS:,} elements.")
        return root

    def _expand_includes(self, parent: Element, sources: list[Path], depth: int) -> None:
        """Replace each <include> below `parent`, which is in the last of the nested files `sources`."""
        if depth > MAX_XML_DEPTH:
            raise UserError(f"It nests over {MAX_XML_DEPTH} levels, with its includes.")
        children = []
        for child in parent:
            if child.tag != "include":
                if child.tag == "mesh" and child.get("file"):
                    child.set("source_directory", str(sources[-1].parent))
                self._expand_includes(child, sources, depth + 1)
                children.append(child)
                continue
            reference = child.get("file", "")
            path = self._find_file(reference, [self.path.parent, sources[-1].parent])
            if path is None:
                raise UserError(f"The included file {reference!r:.200} is missing. Copy the maker's whole directory.")
            if any(path.samefile(source) for source in sources):
                raise UserError(f"{reference!r:.200} includes itself. Remove the cycle.")
            if len(sources) > MAX_INCLUDE_DEPTH:
                raise UserError(f"Its includes nest over the limit of {MAX_INCLUDE_DEPTH} files.")
            included = self._read_xml(path)
            self._expand_includes(included, [*sources, path], depth)
            children.extend(included)
        parent[:] = children

    def _find_file(self, reference: str, directories: list[Path]) -> Path | None:
        url = re.fullmatch(r"(?:package://|model://|file://|\$\(find )+(.*)", reference.strip().replace("\\", "/"))
        text = unquote(url[1]).replace(")/", "/", 1) if url else reference.strip().replace("\\", "/")
        if not text or len(text) > 1000:
            return None
        relative = PurePosixPath(text)
        candidates = [(directory, relative.parts) for directory in directories]
        if url or relative.is_absolute() or re.match("[A-Za-z]:", text):
            # The package, or the directory on the maker's computer, may have another name here. Longer matches win.
            roots = [*directories, *self.path.resolve().parents[1 : MAX_PACKAGE_DEPTH + 1]]
            suffixes = (relative.parts[start:] for start in range(len(relative.parts)))
            candidates += [(root, parts) for parts in suffixes for root in (roots if len(parts) > 1 else directories)]
        else:  # Some exporters write paths relative to the package instead of the file.
            candidates.append((self.path.resolve().parent.parent, relative.parts))
        for directory, parts in candidates:
            if path := _join_ignoring_case(directory, parts):
                if url:
                    self.repairs.add("Resolved `package://` and `file://` paths to files near the model.")
                elif path != directories[0] / reference and path != directories[-1] / reference:
                    self.repairs.add("Corrected the letter case, separators or directory of {names}.", reference)
                self.signatures.append(get_signature(path))
                return path
        return None


def _is_xacro(root: Element) -> bool:
    values = (value for element in root.findall("link//*") + root.findall("joint//*") for value in element.items())
    has_expression = any("${" in value and name not in ("name", "link", "joint") for name, value in values)
    return has_expression or any(element.tag.startswith("xacro:") for element in root.iter())


def _remove_comments(content: bytes) -> str:
    """Decode `content`, without the comments and declaration, which MuJoCo and ROS accept in forms that XML forbids."""
    is_utf16 = content[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    text = content.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    return re.sub(r"<!--.*?(?:-->|\Z)|<\?.*?(?:\?>|\Z)", lambda match: "\n" * match[0].count("\n"), text, flags=re.S)


def _join_ignoring_case(directory: Path, parts: tuple[str, ...]) -> Path | None:
    """Return the regular file at `parts` below `directory`, if each part matches exactly or in one other case."""
    path = directory
    try:
        for part in parts:
            if (path / part).exists():
                path /= part
                continue
            matches = [entry for entry in path.iterdir() if entry.name.casefold() == part.casefold()]
            if len(matches) != 1:
                return None
            path = matches[0]
        return path if path.is_file() else None
    except OSError, ValueError:
        return None
