"""Finds a robot's tip, and where on a table it can push an object."""

import math
from collections.abc import Sequence

import mujoco
import numpy as np

from .collisions import find_overlaps
from .structure import (
    apply_couplings,
    compute_kinematics,
    find_leaf_joints,
    get_moved_geoms,
    get_subtree_mask,
    get_surface_points,
)

PUSH_DISTANCE_M = 0.1
"""How far an object should be pushable from its rest position, in every direction."""
PUSH_HEIGHT_TOLERANCE = 0.4
"""Distance of the tip from the cube's mid-height, as a fraction of its size. A planar arm cannot choose it."""
TIP_FRACTION = 0.97
JAW_OVERLAP = 0.7
"""A last link is a gripper's jaw if its parent extends alongside it for this fraction of its length."""
IK_ITERATIONS = 60
IK_TOLERANCE_M = 0.002
IK_DAMPING_M = 0.02
IK_MAX_STEP_RAD = 0.3
DOWNWARD_WEIGHT_M = 0.1
"""Converts the tool's deviation from pointing down to a length, for the secondary objective."""
SCAN_STEP_M = 0.01


class Reach:
    """Inverse kinematics of the point at which a robot touches an object.

    Args:
        model: The robot and its table.
        joints: The actuated hinges.
        ranges_rad: Their ranges [joints, 2].
        qpos: The initial pose, in which a gripper should be closed.
    """

    def __init__(self, model: mujoco.MjModel, joints: Sequence[int], ranges_rad: np.ndarray, qpos: np.ndarray) -> None:
        self.model, self.joints, self.ranges_rad, self.qpos = model, list(joints), ranges_rad, qpos
        self.data = data = compute_kinematics(model, qpos)
        self.addresses = model.jnt_qposadr[self.joints]
        self.arm_joints, self.tips_m = self._find_arm()
        """The joints that move all tips, which a hand on a fixed palm lacks, and the tips [count, 3] at `qpos`."""
        if self.arm_joints:
            last = self.arm_joints[-1]
            self._body, tip_m = model.jnt_bodyid[last], self.tips_m.mean(axis=0)
            to_body = data.xmat[self._body].reshape(3, 3).T
            self._tip_m = to_body @ (tip_m - data.xpos[self._body])
            self._direction = to_body @ (tip_m - data.xanchor[last]) / np.linalg.norm(tip_m - data.xanchor[last])
            anchors_m = np.array([*data.xanchor[self.arm_joints], tip_m])
            self.base_m, self.length_m = anchors_m[0], np.linalg.norm(np.diff(anchors_m, axis=0), axis=1).sum()

    def _find_arm(self) -> tuple[list[int], np.ndarray]:
        model = self.model
        leaves = find_leaf_joints(model, self.joints)
        tips_m = np.array([find_tip(model, self.data, leaf, get_moved_geoms(model, [leaf])) for leaf in leaves])
        arm = [
            joint
            for joint in sorted(self.joints)
            if get_subtree_mask(model, [model.jnt_bodyid[joint]])[model.jnt_bodyid[leaves]].all()
        ]
        if len(leaves) == 1 and len(arm) > 1:
            anchor_m = self.data.xanchor[arm[-1]]
            fixed_geoms = np.setdiff1d(get_moved_geoms(model, arm[-2:]), get_moved_geoms(model, arm[-1:]))
            jaw_m, fixed_m = tips_m[0] - anchor_m, get_surface_points(model, self.data, fixed_geoms) - anchor_m
            is_folded = np.dot(jaw_m, anchor_m - self.data.xanchor[arm[-2]]) < 0
            if not is_folded and (fixed_m @ jaw_m).max(initial=0) > JAW_OVERLAP * (jaw_m @ jaw_m):
                return arm[:-1], find_tip(model, self.data, arm[-2], fixed_geoms)[None]
        return arm, tips_m

    def get_tip(self, qpos: np.ndarray) -> np.ndarray:
        """Return the position [3] of the arm's tip at `qpos`."""
        self.data.qpos[:] = qpos
        mujoco.mj_kinematics(self.model, self.data)
        return self.data.xpos[self._body] + self.data.xmat[self._body].reshape(3, 3) @ self._tip_m

    def solve(
        self,
        target_m: np.ndarray,
        start_qpos: np.ndarray,
        restarts: int = 0,
        height_tolerance_m: float = IK_TOLERANCE_M,
    ) -> np.ndarray | None:
        """Return a collision-free pose with the tip at `target_m` and the tool pointing down if possible, or None.

        The search starts at `start_qpos`, and then at `restarts` random poses. The tip's height may differ from the
        target's by `height_tolerance_m`.
        """
        rng, columns = np.random.default_rng(0), [self.joints.index(joint) for joint in self.arm_joints]
        addresses, ranges_rad, qpos = self.addresses[columns], self.ranges_rad[columns], start_qpos.copy()
        for _ in range(1 + restarts):
            self._descend(target_m, qpos, addresses, ranges_rad)
            errors_m = np.abs(target_m - self.get_tip(qpos))
            is_reached = (errors_m < [IK_TOLERANCE_M, IK_TOLERANCE_M, height_tolerance_m]).all()
            if is_reached and not find_overlaps(self.model, self.data, qpos):
                return qpos
            qpos[addresses] = (start_qpos[addresses] + rng.uniform(*ranges_rad.T)) / 2
        return None

    def _descend(self, target_m: np.ndarray, qpos: np.ndarray, addresses: np.ndarray, ranges_rad: np.ndarray) -> None:
        """Move the tip towards `target_m` by damped least squares, updating `qpos` at `addresses`."""
        data, regularizer = self.data, IK_DAMPING_M**2 * np.eye(len(addresses))
        for iteration in range(IK_ITERATIONS):
            tip_m = self.get_tip(qpos)
            # The secondary objective decays, so that it selects a solution without displacing the tip.
            weight_m = DOWNWARD_WEIGHT_M * 0.7**iteration
            if iteration > 8 and np.linalg.norm(target_m - tip_m) < IK_TOLERANCE_M:
                break
            direction, axes = data.xmat[self._body].reshape(3, 3) @ self._direction, data.xaxis[self.arm_joints]
            arms_m = np.stack(np.broadcast_arrays(tip_m - data.xanchor[self.arm_joints], weight_m * direction), axis=1)
            jacobian = np.cross(axes[:, None], arms_m).reshape(-1, 6)
            residual = np.concatenate([target_m - tip_m, weight_m * ([0, 0, -1] - direction)])
            gradient = jacobian @ residual
            is_free = np.where(gradient > 0, qpos[addresses] < ranges_rad[:, 1], qpos[addresses] > ranges_rad[:, 0])
            jacobian *= is_free[:, None]
            step_rad = np.linalg.solve(jacobian @ jacobian.T + regularizer, gradient * is_free)
            if np.abs(step_rad).max() < 1e-4:
                break
            step_rad *= min(1, IK_MAX_STEP_RAD / np.abs(step_rad).max())
            qpos[addresses] = np.clip(qpos[addresses] + step_rad, *ranges_rad.T)
            apply_couplings(self.model, qpos)

    def find_centre(self, table_m: float, size_m: float) -> np.ndarray | None:
        """Return the position [2] of a cube of `size_m` with the most room to push it, or None if none is reachable."""
        if not self.arm_joints:
            return self.tips_m[:, :2].mean(axis=0)
        offset_m = self.get_tip(self.qpos)[:2] - self.base_m[:2]
        heading = math.atan2(offset_m[1], offset_m[0]) if np.linalg.norm(offset_m) > 0.05 * self.length_m else 0
        for angle in heading + np.array([0, 0.5, -0.5, 1]) * np.pi:
            direction, step_m = np.array([np.cos(angle), np.sin(angle)]), max(SCAN_STEP_M, self.length_m / 50)
            intervals: list[list[float]] = [[]]
            qpos = None
            for radius_m in np.arange(self.length_m, 0, -step_m):
                target_m = np.array([*(self.base_m[:2] + radius_m * direction), table_m + size_m / 2])
                if np.linalg.norm(target_m - self.base_m) > self.length_m:
                    continue
                start_qpos, restarts = (self.qpos, 1) if qpos is None else (qpos, 0)
                qpos = self.solve(target_m, start_qpos, restarts, PUSH_HEIGHT_TOLERANCE * size_m)
                if qpos is None:
                    intervals.append([])
                else:
                    intervals[-1].append(radius_m)
            if radii_m := max(intervals, key=len):
                # An outstretched arm cannot get behind the cube, so stay as near to the base as the room allows.
                radius_m = min((radii_m[0] + radii_m[-1]) / 2, radii_m[-1] + PUSH_DISTANCE_M + size_m)
                return self.base_m[:2] + radius_m * direction
        return None


def find_tip(model: mujoco.MjModel, data: mujoco.MjData, joint: int, geoms: np.ndarray) -> np.ndarray:
    """Return the center [3] of the end of `geoms` that is furthest from `joint`."""
    points_m = get_surface_points(model, data, geoms)
    distances_m = np.linalg.norm(points_m - data.xanchor[joint], axis=1)
    return points_m[distances_m >= TIP_FRACTION * distances_m.max()].mean(axis=0)
