"""What a renderer draws of a MuJoCo model: colored meshes attached to bodies, and the ground. Lengths are in meters."""

from collections.abc import Sequence
from dataclasses import dataclass

import mujoco
import numpy as np

from .structure import compute_kinematics, get_subtree_mask, get_surface_points
from .table import TABLE
from .tessellation import Mesh, make_capsule, tessellate_geom

Color = tuple[int, int, int]

BACKGROUND_COLOR: Color = (250, 250, 247)
TEXT_COLOR: Color = (40, 44, 52)
OBJECT_COLOR: Color = (240, 160, 50)
GOAL_COLOR: Color = (30, 150, 90)
ROBOT_INTENSITY_RANGE = (105, 230)
"""Keeps the shading of black and white parts visible."""
MIN_FLOOR_NORMAL_Z = 0.999
POINTER_RADIUS_FRACTION = 0.05
GOAL_POINTER_LENGTH_FRACTION = 1.4


@dataclass(frozen=True)
class Part:
    """A mesh in the frame of the body `body_id`."""

    mesh: Mesh
    body_id: int
    color: Color


class PartBatch:
    """The concatenated meshes of `parts`, which are posed together."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts
        vertex_counts = [len(part.mesh.vertices) for part in parts]
        face_counts = [len(part.mesh.faces) for part in parts]
        self._vertex_slices = _make_slices(vertex_counts)
        self._normals = [part.mesh.compute_corner_normals().reshape(-1, 3) for part in parts]
        starts = [vertex_slice.start for vertex_slice in self._vertex_slices]
        self.faces = np.vstack([part.mesh.faces + start for part, start in zip(parts, starts, strict=True)])
        """[faces, 3], indices into the result of `compute_vertices`."""
        self.face_parts = np.repeat(np.arange(len(parts)), face_counts)
        """[faces], the index of each face's part."""

    def compute_vertices(self, data: mujoco.MjData) -> np.ndarray:
        """Return the vertices [vertices, 3] in the world frame, at the body poses in `data`."""
        positions, rotations = data.xpos, data.xmat.reshape(-1, 3, 3)
        return np.vstack(
            [part.mesh.vertices @ rotations[part.body_id].T + positions[part.body_id] for part in self.parts]
        )

    def project_normals(self, data: mujoco.MjData, directions: np.ndarray) -> np.ndarray:
        """Return the dot products [faces, 3, n] of the corner normals with the world-frame `directions` [n, 3]."""
        body_directions = directions @ data.xmat.reshape(-1, 3, 3)
        products = [
            normals @ body_directions[part.body_id].T for part, normals in zip(self.parts, self._normals, strict=True)
        ]
        return np.vstack(products).reshape(-1, 3, len(directions))

    def split_vertices(self, vertices: np.ndarray) -> list[np.ndarray]:
        """Split `vertices` [vertices, ...] by part."""
        return [vertices[vertex_slice] for vertex_slice in self._vertex_slices]


class Scene:
    """The parts of a model.

    Args:
        model: A model whose geoms are convex.
        object_body_id: The body of the manipulated object, which is highlighted together with its descendants.

    Attributes:
        parts: The geoms, and a pointer that shows the angle of an object on a hinge.
        goal_parts: What is drawn at the goal: a longer pointer for an object on a hinge, or else the object.
        ground_height: The height of the table, which is drawn as the ground, or else of the floor or the lowest point.
    """

    def __init__(self, model: mujoco.MjModel, object_body_id: int | None = None) -> None:
        self.model = model
        object_roots = [] if object_body_id is None else [object_body_id]
        self.object_body_ids: list[int] = np.flatnonzero(get_subtree_mask(model, object_roots)).tolist()
        table_id = mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_GEOM, TABLE)
        self.parts = [
            Part(mesh, int(model.geom_bodyid[geom_id]), self._select_color(geom_id))
            for geom_id in range(model.ngeom)
            if geom_id != table_id and (mesh := tessellate_geom(model, geom_id))
        ]
        data = compute_kinematics(model, model.qpos0)
        self.ground_height = self._find_ground_height(data, table_id)

        object_parts = [part for part in self.parts if part.body_id in self.object_body_ids]
        self.goal_parts = [Part(part.mesh, part.body_id, GOAL_COLOR) for part in object_parts]
        hinge_ids = np.flatnonzero(
            (model.jnt_bodyid == object_body_id) & (model.jnt_type == mujoco.mjtJoint.mjJNT_HINGE)
        )
        self.has_hinged_object = bool(object_parts) and len(hinge_ids) > 0
        if self.has_hinged_object:
            pointer, goal_pointer = self._make_pointers(object_parts, int(hinge_ids[0]), data)
            self.parts.append(pointer)
            self.goal_parts = [goal_pointer]

    def _find_ground_height(self, data: mujoco.MjData, table_id: int) -> float:
        model = self.model
        if table_id >= 0:
            points = get_surface_points(model, data, [table_id])
            return float(points[:, 2].max() if len(points) else data.geom_xpos[table_id, 2])
        is_floor = (model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE) & (data.geom_xmat[:, 8] > MIN_FLOOR_NORMAL_Z)
        if is_floor.any():
            return float(data.geom_xpos[is_floor, 2].max())
        return float(PartBatch(self.parts).compute_vertices(data)[:, 2].min())

    def _select_color(self, geom_id: int) -> Color:
        model = self.model
        if model.geom_bodyid[geom_id] in self.object_body_ids:
            return OBJECT_COLOR
        material_id = model.geom_matid[geom_id]
        rgba = model.geom_rgba[geom_id] if material_id < 0 else model.mat_rgba[material_id]
        red, green, blue = np.interp(rgba[:3], (0, 1), ROBOT_INTENSITY_RANGE).astype(int).tolist()
        return red, green, blue

    def _make_pointers(self, object_parts: list[Part], hinge_id: int, data: mujoco.MjData) -> tuple[Part, Part]:
        """Return the object's and the goal's pointer, from the hinge's axis toward the object's farthest point."""
        body_id = int(self.model.jnt_bodyid[hinge_id])
        anchor, axis = data.xanchor[hinge_id], data.xaxis[hinge_id]
        offsets = PartBatch(object_parts).compute_vertices(data) - anchor
        heights = offsets @ axis
        radial_offsets = offsets - np.outer(heights, axis)
        farthest_offset = radial_offsets[np.linalg.norm(radial_offsets, axis=1).argmax()]
        length = float(np.linalg.norm(farthest_offset))
        direction = farthest_offset / length
        center = anchor + axis * (heights.max() if axis[2] >= 0 else heights.min())
        rotation = np.column_stack([axis, np.cross(direction, axis), direction])
        body_rotation = data.xmat[body_id].reshape(3, 3)

        def make_pointer(pointer_length: float, color: Color) -> Part:
            mesh = make_capsule(length * POINTER_RADIUS_FRACTION, pointer_length / 2)
            mesh = mesh.transform(center + direction * pointer_length / 2 - data.xpos[body_id], rotation)
            return Part(mesh.transform(np.zeros(3), body_rotation.T), body_id, color)

        return make_pointer(length * 0.85, TEXT_COLOR), make_pointer(length * GOAL_POINTER_LENGTH_FRACTION, GOAL_COLOR)


def _make_slices(lengths: list[int]) -> list[slice]:
    return [slice(end - length, end) for length, end in zip(lengths, np.cumsum(lengths).tolist(), strict=True)]
