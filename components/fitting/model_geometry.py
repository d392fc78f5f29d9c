"""A kinematic estimate of where the robot is relative to its object, from which system identification starts.

With a geometric error of a centimeter, a simulated finger starts inside the object, and one-step errors are too chaotic
to differentiate. Distances are smooth: the robot never penetrates the object, and touches it to set it in motion.
"""

from collections.abc import Sequence

import mujoco
import numpy as np

from ..rig.model_kinematics import get_model_parts
from ..rig.model_simulator import build_model_spec
from ..rig.model_spec import ModelRigSpec
from .model_transitions import JointTransitions

MAX_DISTANCE_MM = 40.0
PENETRATION_STD_MM, GAP_STD_MM = 1.0, 2.0


def compute_distance_residuals(twins: Sequence[ModelRigSpec], transitions: JointTransitions) -> np.ndarray:
    """Return scaled residuals [twins, residuals]: penetrations, and gaps where the object starts to move."""
    joints_deg, poses = transitions.joints_deg[:, 1], transitions.object_poses
    is_onset = transitions.is_displaced & ~np.roll(transitions.is_displaced, 1)
    # The object may slide away from the finger, so a gap is measured to its pose before the step.
    joints_deg, poses = np.vstack([joints_deg, joints_deg[is_onset]]), np.vstack([poses[:, 1], poses[is_onset, 0]])
    distances_mm = np.array([_measure_distances_mm(twin, joints_deg, poses) for twin in twins])
    penetrations_mm, gaps_mm = np.split(distances_mm, [len(transitions)], axis=1)
    return np.hstack([penetrations_mm.clip(max=0) / PENETRATION_STD_MM, gaps_mm.clip(min=0) / GAP_STD_MM])


def _measure_distances_mm(twin: ModelRigSpec, joints_deg: np.ndarray, object_poses: np.ndarray) -> np.ndarray:
    """Return the signed distance [poses] from the robot at `joints_deg` to the object at `object_poses`."""
    spec, parts = build_model_spec(twin), get_model_parts(twin)
    for index, geom in enumerate(spec.geoms):
        geom.contype, geom.conaffinity = index in parts.object_geoms, index in parts.robot_geoms
        geom.margin = MAX_DISTANCE_MM / 1000 * (index in parts.object_geoms)
    spec.option.disableflags |= mujoco.mjtDisableBit.mjDSBL_MULTICCD.value  # One contact per pair of geoms suffices.
    model = spec.compile()
    data, qpos = mujoco.MjData(model), np.tile(model.qpos0, (len(joints_deg), 1))
    parts.write_joints(qpos, joints_deg)
    qpos[:, parts.object_columns] = object_poses / parts.pose_per_qpos
    distances_m = np.empty(len(qpos))
    for index, row in enumerate(qpos):
        data.qpos[:] = row
        mujoco.mj_kinematics(model, data)
        mujoco.mj_collision(model, data)
        distances_m[index] = data.contact.dist.min(initial=MAX_DISTANCE_MM / 1000)
    return 1000 * distances_m
