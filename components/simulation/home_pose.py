"""Chooses a robot's home pose, near the object but clear of it, and the joint ranges that pushing needs."""

import math
from collections.abc import Sequence

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from ..errors import UserError
from .collisions import find_overlaps
from .geometry import list_ancestors, select_extremity
from .reach import PUSH_DISTANCE_M, Reach, find_tip
from .structure import (
    HINGE,
    apply_couplings,
    compute_kinematics,
    find_leaf_joints,
    get_moved_geoms,
    get_subtree_mask,
    get_surface_points,
)

CLEARANCE_M = 0.006
CALIBRATION_ERROR_RAD = math.radians(4)
"""A home pose stays clear with this error on every joint."""
CALIBRATION_SAMPLES = 12
SWEEP_ANGLE_COUNT = 24
SEARCH_SCALES = (1, 0.4, 0.15, 0.06)
"""Width of each round of the random search, as a fraction of the joints' ranges."""
SEARCH_SAMPLES = 300
POSTURE_WEIGHT_M = 0.03
"""Cost of a radian of deviation from the model's default pose, as a distance between a fingertip and the object."""
LIMIT_MARGIN_FRACTION = 0.05
HOVER_HEIGHTS_M = (0.025, 0.04, 0.06, 0.1)
"""Above the top of a free object."""
PUSH_DIRECTION_COUNT = 12
PUSH_RANGE_MARGIN_RAD = math.radians(6)
JAW_RANGE_RAD = math.radians(3)


class HomeSearch:
    """Searches the poses of the prepared `mjcf`, with its object replaced by the volume that it sweeps as it rotates.

    Args:
        mjcf: A prepared MJCF.
        joints: The actuated hinges.
        object_joint: The object's hinge or free joint.
        ranges_rad: The ranges [joints, 2] of `joints`.
    """

    def __init__(self, mjcf: str, joints: Sequence[int], object_joint: int, ranges_rad: np.ndarray) -> None:
        spec = mujoco.MjSpec.from_string(mjcf)
        model = spec.compile()
        data, geoms = compute_kinematics(model, model.qpos0), get_moved_geoms(model, [object_joint])
        self.joints, self.ranges_rad, self.addresses = list(joints), ranges_rad, model.jnt_qposadr[list(joints)]
        self.is_hinged = model.jnt_type[object_joint] == HINGE
        self._anchor_m = data.xanchor[object_joint].copy()
        self._axis = data.xaxis[object_joint].copy() if self.is_hinged else np.array([0.0, 0.0, 1.0])
        self._object_points_m = get_surface_points(model, data, geoms)
        radii_m, heights_m = self._to_cylindrical(self._object_points_m)
        self._rim_m = radii_m.max(), select_extremity(heights_m, radii_m).mean()
        angles = np.linspace(-np.pi, np.pi, SWEEP_ANGLE_COUNT + 1)
        if model.jnt_limited[object_joint] and np.ptp(model.jnt_range[object_joint]) < 2 * np.pi:
            low, high = model.jnt_range[object_joint] - data.joint(object_joint).qpos
            angles = np.linspace(low, high, len(angles))
        swept_points = [self._sweep_points(get_surface_points(model, data, [geom]), angles) for geom in geoms]
        for geom in geoms:
            spec.geoms[geom].contype = spec.geoms[geom].conaffinity = 0
        for geom, points_m in zip(geoms, swept_points, strict=True):
            mesh = spec.add_mesh(name=f"swept volume {geom}", uservert=points_m.ravel())
            swept = spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_MESH, meshname=mesh.name)
            swept.contype, swept.conaffinity = model.geom_contype[geom], model.geom_conaffinity[geom]
        self.model = spec.compile()
        self._data = mujoco.MjData(self.model)
        signs = np.random.default_rng(0).choice([-1, 1], (CALIBRATION_SAMPLES // 2, len(self.joints)))
        self._errors_rad = CALIBRATION_ERROR_RAD * np.concatenate([0 * signs[:1], signs, -signs])

    def _to_cylindrical(self, points_m: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the distances of `points_m` [count, 3] from the object's axis, and their positions along it."""
        offsets_m = points_m - self._anchor_m
        heights_m = offsets_m @ self._axis
        return np.linalg.norm(offsets_m - np.outer(heights_m, self._axis), axis=1), heights_m

    def _sweep_points(self, points_m: np.ndarray, angles: np.ndarray) -> np.ndarray:
        """Return `points_m` [count, 3], moved outwards by `CLEARANCE_M`, at each of the object's `angles`."""
        outward = points_m - points_m.mean(axis=0)
        offsets_m = points_m + CLEARANCE_M * np.sign(outward.round(6)) - self._anchor_m
        rotations = Rotation.from_rotvec(np.outer(angles, self._axis)).as_matrix()
        return (offsets_m @ rotations.transpose(0, 2, 1)).reshape(-1, 3) + self._anchor_m

    def is_clear(self, qpos: np.ndarray, moving: np.ndarray | None = None, ignored: np.ndarray | None = None) -> bool:
        """Return whether the `moving` bodies touch none but the `ignored` ones (masks), with calibration errors."""
        for index, error_rad in enumerate(self._errors_rad):
            sample = qpos.copy()
            sample[self.addresses] += error_rad
            apply_couplings(self.model, sample)
            for pair in map(list, find_overlaps(self.model, self._data, sample)):
                is_external = not self.model.body_weldid[pair].all()
                is_selected = (moving is None or moving[pair].any()) and (ignored is None or not ignored[pair].any())
                if is_selected and (is_external or index == 0):  # A gripper's closed jaws may touch each other.
                    return False
        return True

    def find_nearby_pose(self, default_qpos: np.ndarray) -> np.ndarray:
        """Return a clear pose near `default_qpos` in which each fingertip is close to the object's rim."""
        chains: dict[int, list[int]] = {}
        actuated_bodies = set(self.model.jnt_bodyid[self.joints])
        for column, joint in enumerate(self.joints):
            ancestors = list_ancestors(self.model, self.model.jnt_bodyid[joint])
            chains.setdefault(next(body for body in ancestors if body in actuated_bodies), []).append(column)
        qpos, roots = default_qpos.copy(), list(chains)
        for index, root in enumerate(roots):
            moving, unplaced = get_subtree_mask(self.model, [root]), get_subtree_mask(self.model, roots[index + 1 :])
            qpos = self._search_chain(qpos, chains[root], moving, unplaced)
        return qpos

    def _search_chain(
        self, qpos: np.ndarray, columns: list[int], moving: np.ndarray, ignored: np.ndarray
    ) -> np.ndarray:
        """Return `qpos` with the best whole-degree angles for the joints at `columns`."""
        model, addresses, rng = self.model, self.addresses[columns], np.random.default_rng(0)
        data, leaves = compute_kinematics(model, qpos), find_leaf_joints(model, [self.joints[i] for i in columns])
        bodies = model.jnt_bodyid[leaves]
        tips_m = np.reshape([find_tip(model, data, leaf, get_moved_geoms(model, [leaf])) for leaf in leaves], (-1, 3))
        local_tips_m = np.einsum("bij,bi->bj", data.xmat[bodies].reshape(-1, 3, 3), tips_m - data.xpos[bodies])

        def compute_cost(candidate: np.ndarray) -> float:
            data.qpos[:] = candidate
            mujoco.mj_kinematics(model, data)
            points_m = data.xpos[bodies] + np.einsum("bij,bj->bi", data.xmat[bodies].reshape(-1, 3, 3), local_tips_m)
            distances_m = np.linalg.norm(np.column_stack(self._to_cylindrical(points_m)) - self._rim_m, axis=1)
            return distances_m.sum() + POSTURE_WEIGHT_M * float(np.linalg.norm((candidate - qpos)[addresses]))

        widths_rad = np.ptp(self.ranges_rad[columns], axis=1)
        low, high = self.ranges_rad[columns].T + np.outer([1, -1], LIMIT_MARGIN_FRACTION * widths_rad)
        best = None
        for scale in SEARCH_SCALES:
            candidates = np.tile(qpos if best is None else best, (SEARCH_SAMPLES, 1))
            steps_rad = rng.uniform(-1, 1, (SEARCH_SAMPLES - 1, len(columns))) * widths_rad
            candidates[1:, addresses] += steps_rad * (1 if best is None else scale) * rng.random((len(steps_rad), 1))
            candidates[:, addresses] = round_to_degrees(candidates[:, addresses].clip(low, high))
            ranked = sorted(candidates, key=compute_cost)
            best = next((candidate for candidate in ranked if self.is_clear(candidate, moving, ignored)), best)
        if best is None:
            raise UserError(
                f"No pose of joint {model.joint(self.joints[columns[0]]).name!r} and those beyond it is clear of the "
                "object and the surroundings. Check the object's position and the collision shapes."
            )
        return best

    def find_pushing_pose(self, mjcf: str, default_qpos: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """Return a pose above the free object and the ranges [joints, 2] to push it, or None if no arm reaches it."""
        model = mujoco.MjModel.from_xml_string(mjcf)
        free_bodies = get_subtree_mask(model, model.jnt_bodyid[model.jnt_type == mujoco.mjtJoint.mjJNT_FREE.value])
        model.geom_contype[free_bodies[model.geom_bodyid]] = model.geom_conaffinity[free_bodies[model.geom_bodyid]] = 0
        reach = Reach(model, self.joints, self.ranges_rad, default_qpos)
        bottom_m, top_m = self._object_points_m[:, 2].min(), self._object_points_m[:, 2].max()
        for height_m in HOVER_HEIGHTS_M if reach.arm_joints else ():
            qpos = reach.solve(np.array([*self._anchor_m[:2], top_m + height_m]), default_qpos, restarts=6)
            if qpos is None:
                continue
            qpos[self.addresses] = round_to_degrees(qpos[self.addresses])
            if self.is_clear(qpos):
                return qpos, self._find_pushing_ranges(reach, qpos, [(bottom_m + top_m) / 2, top_m + height_m])
        return None

    def _find_pushing_ranges(self, reach: Reach, home_qpos: np.ndarray, heights_m: list[float]) -> np.ndarray:
        """Return the ranges that let the tip get behind the object, wherever within `PUSH_DISTANCE_M` that lies."""
        poses, radius_m = [home_qpos], PUSH_DISTANCE_M + 1.5 * self._rim_m[0]
        for angle in np.linspace(0, 2 * np.pi, PUSH_DIRECTION_COUNT, endpoint=False):
            for height_m in heights_m:
                for fraction in (1, 0.8, 0.6, 0.3):
                    target_m = self._anchor_m[:2] + fraction * radius_m * np.array([np.cos(angle), np.sin(angle)])
                    if (qpos := reach.solve(np.array([*target_m, height_m]), home_qpos)) is not None:
                        poses.append(qpos)
                        break
        angles_rad = np.array(poses)[:, self.addresses]
        margins_rad = np.where(np.isin(self.joints, reach.arm_joints), PUSH_RANGE_MARGIN_RAD, JAW_RANGE_RAD)
        ranges_rad = np.column_stack([angles_rad.min(axis=0) - margins_rad, angles_rad.max(axis=0) + margins_rad])
        return round_to_degrees(ranges_rad).clip(self.ranges_rad[:, :1], self.ranges_rad[:, 1:])


def round_to_degrees(angles_rad: np.ndarray) -> np.ndarray:
    return np.radians(np.degrees(angles_rad).round())
