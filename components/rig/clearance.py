"""Keeps the robot of a rig with `model:` away from the table and from itself, according to its model."""

import mujoco
import numpy as np

from .goal_limits import limit_streamed_goals
from .model_kinematics import get_model_parts
from .model_simulator import build_model_spec
from .model_spec import ModelRigSpec

TABLE_CLEARANCE_MM = 5.0
"""No goal brings the robot closer to the table, whichever policy acts."""
MAX_PROJECTION_STEPS = 4
PROJECTION_OVERSHOOT_MM = 0.2
FINITE_DIFFERENCE_DEG = 0.1


class ClearanceChecker:
    """Measures whether the robot of `rig` comes within `clearance_mm` of anything but the object.

    With `planes_only`, it ignores the robot's distance to itself and to other fixed geoms.
    """

    def __init__(self, rig: ModelRigSpec, clearance_mm: float, planes_only: bool = False) -> None:
        spec, parts = build_model_spec(rig), get_model_parts(rig)
        for index, geom in enumerate(spec.geoms):
            geom.margin = clearance_mm / 1000
            if index in parts.object_geoms:
                geom.contype = geom.conaffinity = 0
            elif planes_only:
                geom.contype, geom.conaffinity = geom.type == mujoco.mjtGeom.mjGEOM_PLANE, index in parts.robot_geoms
        self._model = spec.compile()
        self._data, self._parts = mujoco.MjData(self._model), parts
        # Links that are close by design, such as those of one wrist, must keep half of their distance at home.
        self._required_mm = np.full((self._model.nbody,) * 2, clearance_mm)
        bodies, distances_mm = self._find_close_bodies(np.array([joint.home_deg for joint in rig.joints]))
        is_close = distances_mm < clearance_mm
        np.minimum.at(self._required_mm, tuple(bodies[is_close].T), (distances_mm - np.abs(distances_mm) / 2)[is_close])

    def compute_violation_mm(self, joints_deg: np.ndarray) -> float:
        """Return the largest shortfall from the required clearance at `joints_deg`, or 0 if there is none."""
        bodies, distances_mm = self._find_close_bodies(joints_deg)
        return float(np.max(self._required_mm[*bodies.T] - distances_mm, initial=0))

    def _find_close_bodies(self, joints_deg: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the ordered body ids [contacts, 2] and distances [contacts] of the geoms within their margin."""
        self._parts.write_joints(self._data.qpos, joints_deg)
        mujoco.mj_kinematics(self._model, self._data)
        mujoco.mj_collision(self._model, self._data)
        contacts = self._data.contact
        return np.sort(self._model.geom_bodyid[contacts.geom], axis=1), 1000 * contacts.dist


class TableGuard:
    """Moves goals that would press the robot of `rig` into a plane of its model to the nearest ones that do not."""

    def __init__(self, rig: ModelRigSpec) -> None:
        self._rig, self._checker = rig, ClearanceChecker(rig, TABLE_CLEARANCE_MM, planes_only=True)

    def limit_goals(self, goals_deg: np.ndarray, joints_deg: np.ndarray) -> np.ndarray:
        """Project `goals_deg` [joints] above the table, within their ranges and within one step of `joints_deg`."""
        compute_violation_mm = self._checker.compute_violation_mm
        steps_deg = FINITE_DIFFERENCE_DEG * np.eye(len(goals_deg))
        for _ in range(MAX_PROJECTION_STEPS):
            if not (violation_mm := compute_violation_mm(goals_deg)):
                return goals_deg
            differences_mm = np.array([compute_violation_mm(goals_deg + step) for step in steps_deg]) - violation_mm
            jacobian = differences_mm[None] / FINITE_DIFFERENCE_DEG
            goals_deg = goals_deg - np.linalg.pinv(jacobian)[:, 0] * (violation_mm + PROJECTION_OVERSHOOT_MM)
            goals_deg = np.array(limit_streamed_goals(self._rig, goals_deg.tolist(), joints_deg.tolist()))
        hold_deg = np.array(limit_streamed_goals(self._rig, joints_deg.tolist(), joints_deg.tolist()))
        return min(goals_deg, hold_deg, key=compute_violation_mm)
