"""Triangle meshes of MuJoCo geoms, for rendering. Lengths are in meters."""

from dataclasses import dataclass, replace

import mujoco
import numpy as np

CAPSULE_SEGMENT_COUNT, CYLINDER_SEGMENT_COUNT = 16, 32
HEMISPHERE_RING_COUNT = 5


@dataclass(frozen=True)
class Mesh:
    """A convex triangle mesh.

    Attributes:
        vertices: [vertices, 3].
        faces: [faces, 3], vertex indices in counterclockwise order, seen from outside.
        is_smooth: Whether normals are interpolated between the faces that share a vertex.
    """

    vertices: np.ndarray
    faces: np.ndarray
    is_smooth: bool

    def transform(self, position: np.ndarray, rotation: np.ndarray) -> Mesh:
        """Return the mesh rotated by `rotation` [3, 3], and then translated by `position` [3]."""
        return replace(self, vertices=self.vertices @ rotation.T + position)

    def compute_corner_normals(self) -> np.ndarray:
        """Return the unit normals [faces, 3, 3] at the corners of each face."""
        first, second, third = self.vertices[self.faces.T]
        normals = np.repeat(np.cross(second - first, third - first)[:, None], 3, axis=1)
        if self.is_smooth:
            vertex_normals = np.zeros_like(self.vertices)
            np.add.at(vertex_normals, self.faces, _normalize(normals))
            normals = vertex_normals[self.faces]
        return _normalize(normals)


def tessellate_geom(model: mujoco.MjModel, geom_id: int) -> Mesh | None:
    """Return the mesh of a geom in its body's frame, or None for a plane, a height field or a signed distance field."""
    size = model.geom_size[geom_id]
    match mujoco.mjtGeom(model.geom_type[geom_id]):
        case mujoco.mjtGeom.mjGEOM_SPHERE:
            mesh = make_capsule(size[0], 0)
        case mujoco.mjtGeom.mjGEOM_CAPSULE:
            mesh = make_capsule(size[0], size[1])
        case mujoco.mjtGeom.mjGEOM_ELLIPSOID:
            mesh = make_capsule(1, 0).transform(np.zeros(3), np.diag(size))
        case mujoco.mjtGeom.mjGEOM_CYLINDER:
            mesh = _make_cylinder(size[0], size[1])
        case mujoco.mjtGeom.mjGEOM_BOX:
            mesh = _make_box(size)
        case mujoco.mjtGeom.mjGEOM_MESH:
            mesh = _read_mesh(model, model.geom_dataid[geom_id])
        case _:
            return None
    rotation = np.empty(9)
    mujoco.mju_quat2Mat(rotation, model.geom_quat[geom_id])
    return mesh.transform(model.geom_pos[geom_id], rotation.reshape(3, 3))


def make_capsule(radius: float, half_length: float) -> Mesh:
    """Return a capsule along the z axis, centered at the origin."""
    latitudes = np.linspace(0, np.pi / 2, HEMISPHERE_RING_COUNT)
    upper = np.column_stack([radius * np.cos(latitudes), radius * np.sin(latitudes) + half_length])
    upper[-1, 0] = 0
    lower = upper[::-1] * [1, -1]
    return _revolve_profile(np.vstack([lower, upper if half_length else upper[1:]]), CAPSULE_SEGMENT_COUNT)


def _make_cylinder(radius: float, half_length: float) -> Mesh:
    # Each rim is listed twice, so that the caps share no vertex with the side.
    radii = np.array([0, 1, 1, 1, 1, 0]) * radius
    return _revolve_profile(np.column_stack([radii, np.repeat([-half_length, half_length], 3)]), CYLINDER_SEGMENT_COUNT)


def _make_box(half_sizes: np.ndarray) -> Mesh:
    corners = np.array([(x, y, z) for x in (-1, 1) for y in (-1, 1) for z in (-1, 1)])
    quads = np.array([(0, 1, 3, 2), (4, 6, 7, 5), (0, 4, 5, 1), (2, 3, 7, 6), (0, 2, 6, 4), (1, 5, 7, 3)])
    return Mesh(corners * half_sizes, _split_quads(quads), is_smooth=False)


def _read_mesh(model: mujoco.MjModel, mesh_id: int) -> Mesh:
    vertices = model.mesh_vert[model.mesh_vertadr[mesh_id] :][: model.mesh_vertnum[mesh_id]]
    faces = model.mesh_face[model.mesh_faceadr[mesh_id] :][: model.mesh_facenum[mesh_id]]
    return Mesh(vertices.astype(float), faces.astype(int), is_smooth=False)


def _revolve_profile(profile: np.ndarray, segment_count: int) -> Mesh:
    """Revolve `profile` [rings, 2], radii and heights from the bottom up, about the z axis."""
    longitudes = np.linspace(0, 2 * np.pi, segment_count, endpoint=False)
    radii, heights = profile.T[..., None]
    coordinates = np.broadcast_arrays(radii * np.cos(longitudes), radii * np.sin(longitudes), heights)
    vertices = np.stack(coordinates, axis=-1).reshape(-1, 3)
    indices = np.arange(len(vertices)).reshape(-1, segment_count)
    indices[profile[:, 0] == 0] = indices[profile[:, 0] == 0, :1]  # A pole is one vertex.
    next_indices = np.roll(indices, -1, axis=1)
    quads = np.stack([indices[:-1], next_indices[:-1], next_indices[1:], indices[1:]], axis=-1)
    faces = _split_quads(quads.reshape(-1, 4))
    edges = vertices[faces] - vertices[np.roll(faces, 1, axis=1)]
    has_area = edges.any(axis=-1).all(axis=-1)
    return Mesh(vertices, faces[has_area], is_smooth=True)


def _split_quads(quads: np.ndarray) -> np.ndarray:
    return np.vstack([quads[:, [0, 1, 2]], quads[:, [0, 2, 3]]])


def _normalize(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-20)
