"""Geometric queries on a MuJoCo model: which bodies form the robot, and the shapes of its fingertips and object."""

import math
from collections.abc import Iterable
from itertools import product

import mujoco
import numpy as np

from .structure import get_subtree_mask

MAX_SYMMETRY_ORDER = 12
SYMMETRY_TOLERANCE = 0.04
"""As a fraction of the object's radius."""
EXTREMITY_FRACTION = 0.9
"""Points at more than this fraction of the largest distance belong to a shape's extremity."""


def list_ancestors(model: mujoco.MjModel, body: int) -> list[int]:
    """Return `body` and its ancestors, from the top level down. The world is excluded."""
    return [*list_ancestors(model, int(model.body_parentid[body])), body] if body else []


def list_subtree_geoms(model: mujoco.MjModel, roots: Iterable[int]) -> list[int]:
    """Return the geoms of the bodies `roots` and of their descendants."""
    return np.flatnonzero(get_subtree_mask(model, roots)[model.geom_bodyid]).tolist()


def find_robot_roots(model: mujoco.MjModel, joint_bodies: Iterable[int], object_body: int) -> list[int]:
    """Return the highest ancestors of `joint_bodies` that do not also hold `object_body`."""
    object_ancestors = list_ancestors(model, object_body)
    return sorted(
        {
            next((ancestor for ancestor in list_ancestors(model, body) if ancestor not in object_ancestors), body)
            for body in joint_bodies
        }
    )


def compute_shape_points(model: mujoco.MjModel, data: mujoco.MjData, geoms: Iterable[int]) -> np.ndarray:
    """Return world positions [points, 3] that span `geoms`: vertices, ends of axes and centers of spheres."""
    points = []
    for geom in geoms:
        size, local_points = model.geom_size[geom], np.zeros((1, 3))
        match model.geom_type[geom]:
            case mujoco.mjtGeom.mjGEOM_MESH:
                mesh = model.geom_dataid[geom]
                local_points = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
            case mujoco.mjtGeom.mjGEOM_BOX:
                local_points = np.array(list(product((-1, 1), repeat=3))) * size
            case mujoco.mjtGeom.mjGEOM_CAPSULE | mujoco.mjtGeom.mjGEOM_CYLINDER:
                local_points = np.outer((-1, 1), (0, 0, size[1]))
        points.append(data.geom_xpos[geom] + local_points @ data.geom_xmat[geom].reshape(3, 3).T)
    return np.concatenate(points)


def select_extremity(points: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Return the `points` [points, 3] whose `distances` [points] are near the largest."""
    return points[distances >= EXTREMITY_FRACTION * distances.max()]


def find_symmetry_order(points: np.ndarray) -> int:
    """Return the largest n for which `points` [points, 3] are invariant under a rotation by 360 / n degrees about z."""
    planar = points[:, 0] + 1j * points[:, 1]
    height_differences = points[:, None, 2] - points[:, 2]

    def is_invariant(order: int) -> bool:
        distances = np.hypot(np.abs(planar[:, None] * np.exp(1j * math.tau / order) - planar), height_differences)
        return bool(distances.min(axis=1).max() < SYMMETRY_TOLERANCE * np.abs(planar).max())

    return max(filter(is_invariant, range(2, MAX_SYMMETRY_ORDER + 1)), default=1)
