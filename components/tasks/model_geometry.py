"""Measures the geometry of a rig's model, so that two versions of a model file can be compared within tolerances."""

import mujoco
import numpy as np

from ..errors import UserError
from ..rig.model_kinematics import get_model_parts
from ..rig.model_spec import ModelRigSpec
from ..simulation.geometry import compute_shape_points

Measurements = list[tuple[str, list[float]]]
"""(key, values) pairs. A key that ends in `_mm` has lengths, and one that ends in `axis` a unit vector."""


def measure_geometry(rig: ModelRigSpec) -> Measurements:
    """Return the position, axis and link bounds of each joint and of the object, in the world frame at zero angles.

    Raises:
        UserError: The model is invalid, or lacks a joint or the object.
    """
    try:
        parts = get_model_parts(rig)
    except (KeyError, ValueError) as error:
        raise UserError(f"The model of the rig {rig.name!r} is invalid: {str(error)!r:.200}") from None
    model, data = parts.model, mujoco.MjData(parts.model)
    hinges = {f"joint {name!r}": joint for name, joint in zip(rig.joint_names, parts.joints, strict=True)}
    if rig.object.is_hinged:
        hinges["object"] = parts.object_joint
    data.qpos[model.jnt_qposadr[list(hinges.values())]] = 0
    mujoco.mj_kinematics(model, data)

    measurements = {}
    for key, joint in hinges.items():
        measurements[f"{key} position_mm"] = data.xanchor[joint] * 1000
        measurements[f"{key} axis"] = data.xaxis[joint]
    for key, joint in (hinges | {"object": parts.object_joint}).items():
        measurements[f"{key} bounds_mm"] = _compute_bounds_mm(model, data, model.jnt_bodyid[joint])
    # Adding zero removes the sign of a negative zero, for error messages.
    return [(f"model's {key}", (values.round(3) + 0.0).tolist()) for key, values in measurements.items()]


def _compute_bounds_mm(model: mujoco.MjModel, data: mujoco.MjData, body: int) -> np.ndarray:
    """Return the minimum and maximum corner [6] of the geoms that are rigid with `body`, or [0] if there is none."""
    geoms = np.flatnonzero(model.body_weldid[model.geom_bodyid] == model.body_weldid[body])
    if not len(geoms):
        return np.zeros(0)
    points_mm = 1000 * compute_shape_points(model, data, geoms)
    return np.concatenate([points_mm.min(axis=0), points_mm.max(axis=0)])
