"""Reads mesh files, and simplifies meshes to small convex hulls."""

import hashlib
import re
from pathlib import Path

import mujoco
import numpy as np
from scipy.spatial import ConvexHull

from ..errors import UserError
from .documents import MAX_HULL_VERTICES

HULL_TOLERANCE = 0.003
"""Distance that a vertex may lie outside the simplified hull, as a fraction of the mesh's size."""
GRID_CELL_COUNT = 400
STL_HEADER_BYTES = 84
STL_TRIANGLE = np.dtype([("normal", "<f4", 3), ("vertices", "<f4", (3, 3)), ("attribute", "<u2")])


def read_mesh(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the vertices [count, 3] and the triangles' vertex indices [count, 3] of an STL, OBJ or MSH file."""
    content = path.read_bytes()
    if content.startswith(b"version https://git-lfs"):
        raise UserError(f"The mesh {path} is a Git LFS pointer. Run `git lfs pull` in its repository.")
    try:
        suffix = path.suffix.lower()
        vertices, faces = _parse_stl(content) if suffix == ".stl" else _parse_with_mujoco(content, suffix)
        if len(vertices) and np.isfinite(vertices).all() and (vertices != vertices[0]).any():
            return vertices, faces
    except ValueError:
        pass
    raise UserError(f"The mesh {path} is truncated, empty or in another format. Download or export it again.")


def _parse_stl(content: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Parse binary or ASCII STL. MuJoCo rejects ASCII, and takes ten times as long for a detailed mesh."""
    triangle_count = int.from_bytes(content[STL_HEADER_BYTES - 4 : STL_HEADER_BYTES], "little")
    if triangle_count and len(content) >= STL_HEADER_BYTES + triangle_count * STL_TRIANGLE.itemsize:
        triangles = np.frombuffer(content, STL_TRIANGLE, triangle_count, STL_HEADER_BYTES)["vertices"]
    else:
        triangles = np.array(re.findall(rb"vertex\s+(\S+)\s+(\S+)\s+(\S+)", content, re.IGNORECASE), dtype=float)
    vertices = triangles.reshape(-1, 3).astype(float)
    return vertices, np.arange(len(vertices)).reshape(-1, 3)


def _parse_with_mujoco(content: bytes, suffix: str) -> tuple[np.ndarray, np.ndarray]:
    name = hashlib.sha256(content).hexdigest() + suffix  # MuJoCo caches meshes by name.
    document = f'<mujoco><asset><mesh file="{name}" inertia="shell"/></asset></mujoco>'
    model, rotation = mujoco.MjModel.from_xml_string(document, {name: content}), np.empty(9)
    mujoco.mju_quat2Mat(rotation, model.mesh_quat[0])
    return model.mesh_vert @ rotation.reshape(3, 3).T + model.mesh_pos[0], model.mesh_face.copy()


def simplify_hull(vertices: np.ndarray) -> np.ndarray:
    """Return at most `MAX_HULL_VERTICES` points [count, 3] whose convex hull approximates that of `vertices`.

    It repeatedly adds the vertex that lies furthest outside the hull. A flat mesh gets a small thickness.
    """
    vertices = _merge_vertices(vertices)
    centered = vertices - vertices.mean(axis=0)
    axes = np.linalg.eigh(centered.T @ centered).eigenvectors.T
    extents = np.ptp(centered @ axes.T, axis=0)
    tolerance = HULL_TOLERANCE * extents.max()
    for axis in axes[extents < tolerance / 2]:
        vertices = np.concatenate([vertices - axis * tolerance / 2, vertices + axis * tolerance / 2])
    vertices = vertices[np.sort(ConvexHull(vertices).vertices)]
    if len(vertices) <= MAX_HULL_VERTICES:
        return vertices
    selected = _select_tetrahedron(vertices)
    while len(selected) < MAX_HULL_VERTICES:
        planes = ConvexHull(vertices[selected]).equations
        distances = (vertices @ planes[:, :3].T + planes[:, 3]).max(axis=1)
        if distances.max() < tolerance and len(selected) >= 8:
            break
        selected.append(int(distances.argmax()))
    return vertices[sorted(set(selected))]


def _merge_vertices(vertices: np.ndarray) -> np.ndarray:
    """Keep one vertex in each cell of a grid that is finer than the hull's tolerance."""
    columns = np.ascontiguousarray(vertices.T)
    offsets = columns - columns.min(axis=1, keepdims=True)
    cells = (offsets * (GRID_CELL_COUNT / offsets.max())).astype(np.intp)
    keys = np.ravel_multi_index(tuple(cells), [GRID_CELL_COUNT + 1] * 3)
    return vertices[np.sort(np.unique(keys, return_index=True)[1])]


def _select_tetrahedron(vertices: np.ndarray) -> list[int]:
    """Return the indices of four vertices, each of which is furthest from the affine span of the previous ones."""
    selected = [int(np.linalg.norm(vertices - vertices.mean(axis=0), axis=1).argmax())]
    offsets = vertices - vertices[selected[0]]
    for _ in range(3):
        distances = np.linalg.norm(offsets, axis=1)
        selected.append(int(distances.argmax()))
        direction = offsets[selected[-1]] / distances.max()
        offsets = offsets - np.outer(offsets @ direction, direction)
    return selected
