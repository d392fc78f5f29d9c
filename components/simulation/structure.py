"""Queries on the kinematic tree of a compiled model."""

from collections.abc import Iterable

import mujoco
import numpy as np

HINGE, SLIDE = mujoco.mjtJoint.mjJNT_HINGE.value, mujoco.mjtJoint.mjJNT_SLIDE.value
FREE = mujoco.mjtJoint.mjJNT_FREE.value


def get_joint_names(model: mujoco.MjModel, joints: Iterable[int]) -> list[str]:
    return [model.joint(joint).name for joint in joints]


def get_subtree_mask(model: mujoco.MjModel, bodies: Iterable[int]) -> np.ndarray:
    """Return a mask [bodies] of `bodies` and their descendants."""
    mask = np.zeros(model.nbody, dtype=bool)
    mask[list(bodies)] = True
    for body in range(1, model.nbody):
        mask[body] |= mask[model.body_parentid[body]]
    return mask


def get_colliding_mask(model: mujoco.MjModel) -> np.ndarray:
    """Return a mask [geoms] of the geoms that can have contacts."""
    mask = (model.geom_contype | model.geom_conaffinity) != 0
    mask[model.pair_geom1] = mask[model.pair_geom2] = True
    return mask


def get_moved_geoms(model: mujoco.MjModel, joints: Iterable[int]) -> np.ndarray:
    """Return the indices of the collision geoms that `joints` move."""
    bodies = get_subtree_mask(model, model.jnt_bodyid[list(joints)])
    return np.flatnonzero(bodies[model.geom_bodyid] & get_colliding_mask(model))


def find_leaf_joints(model: mujoco.MjModel, joints: Iterable[int]) -> list[int]:
    """Return those of `joints` that move a collision geom, but no other such joint."""
    shaped = [joint for joint in sorted(joints) if len(get_moved_geoms(model, [joint]))]
    return [
        joint
        for index, joint in enumerate(shaped)
        if not get_subtree_mask(model, [model.jnt_bodyid[joint]])[model.jnt_bodyid[shaped[index + 1 :]]].any()
    ]


def get_couplings(model: mujoco.MjModel) -> list[tuple[int, int, np.ndarray]]:
    """Return the follower, the leader and the polynomial's coefficients of each equality between two joints."""
    is_coupling = (model.eq_type == mujoco.mjtEq.mjEQ_JOINT.value) & (model.eq_obj2id >= 0) & (model.eq_active0 != 0)
    indices = np.flatnonzero(is_coupling)
    return [(int(model.eq_obj1id[index]), int(model.eq_obj2id[index]), model.eq_data[index, :5]) for index in indices]


def apply_couplings(model: mujoco.MjModel, qpos: np.ndarray) -> None:
    """Set each mimic joint in `qpos` from the joint that it follows."""
    for follower, leader, coefficients in get_couplings(model) if model.neq else ():
        target, source = model.jnt_qposadr[follower], model.jnt_qposadr[leader]
        qpos[target] = model.qpos0[target] + np.polyval(coefficients[::-1], qpos[source] - model.qpos0[source])


def clip_to_limits(model: mujoco.MjModel, qpos: np.ndarray) -> np.ndarray:
    """Return a copy of `qpos` with each hinge and slide within its limits, and with mimic joints set."""
    joints, clipped = np.flatnonzero(np.isin(model.jnt_type, (HINGE, SLIDE)) & (model.jnt_limited != 0)), qpos.copy()
    clipped[model.jnt_qposadr[joints]] = np.clip(qpos[model.jnt_qposadr[joints]], *model.jnt_range[joints].T)
    apply_couplings(model, clipped)
    return clipped


def get_default_qpos(model: mujoco.MjModel) -> np.ndarray:
    """Return the keyframe `home`, or else the first keyframe, or else `qpos0`, within the joint limits."""
    key = max(0, mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_KEY, "home"))
    return clip_to_limits(model, model.key_qpos[key] if model.nkey else model.qpos0)


def compute_kinematics(model: mujoco.MjModel, qpos: np.ndarray) -> mujoco.MjData:
    """Return new data with the poses of all bodies and geoms at `qpos`."""
    data = mujoco.MjData(model)
    data.qpos[:] = qpos
    mujoco.mj_kinematics(model, data)
    return data


def get_surface_points(model: mujoco.MjModel, data: mujoco.MjData, geoms: Iterable[int]) -> np.ndarray:
    """Return world points [count, 3] whose convex hull approximates each of `geoms`. Planes are skipped."""
    directions = np.array([point for point in np.ndindex(3, 3, 3) if point != (1, 1, 1)]) - 1.0
    unit = directions / np.linalg.norm(directions, axis=1, keepdims=True)
    points = [np.empty((0, 3))]
    for geom in geoms:
        size, mesh = model.geom_size[geom], model.geom_dataid[geom]
        axial = directions * [0, 0, size[1]]
        match mujoco.mjtGeom(model.geom_type[geom]):
            case mujoco.mjtGeom.mjGEOM_PLANE:
                continue
            case mujoco.mjtGeom.mjGEOM_MESH:
                local = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
            case mujoco.mjtGeom.mjGEOM_SPHERE:
                local = unit * size[0]
            case mujoco.mjtGeom.mjGEOM_CAPSULE:
                local = unit * size[0] + axial
            case mujoco.mjtGeom.mjGEOM_CYLINDER:
                radial = directions * [1, 1, 0]
                local = radial * size[0] / np.linalg.norm(radial, axis=1, keepdims=True).clip(1) + axial
            case mujoco.mjtGeom.mjGEOM_ELLIPSOID:
                local = unit * size
            case _:
                local = directions * size
        points.append(local @ data.geom_xmat[geom].reshape(3, 3).T + data.geom_xpos[geom])
    return np.concatenate(points)
