"""Forward kinematics and geometry of a rig with `model:`, as its model states them or after calibration."""

import functools
from typing import NamedTuple

import mujoco
import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from ..simulation.geometry import (
    compute_shape_points,
    find_robot_roots,
    find_symmetry_order,
    list_ancestors,
    list_subtree_geoms,
    select_extremity,
)
from ..simulation.structure import apply_couplings, compute_kinematics
from .model_spec import ModelRigSpec

MIN_OBJECT_RADIUS_MM = 10.0


class ModelParts(NamedTuple):
    """A rig's compiled model and its kinematics at the rest pose, with the MuJoCo ids of its robot and object."""

    model: mujoco.MjModel
    data: mujoco.MjData
    joints: list[int]
    robot_roots: list[int]
    robot_geoms: list[int]
    object_joint: int
    object_geoms: list[int]

    def write_joints(self, qpos: np.ndarray, joints_deg: np.ndarray) -> None:
        """Write `joints_deg` [..., joints] to `qpos` [..., nq], with the mimic joints that follow them."""
        qpos[..., self.model.jnt_qposadr[self.joints]] = np.radians(joints_deg)
        apply_couplings(self.model, qpos.T)

    @property
    def pose_per_qpos(self) -> np.ndarray:
        """The factors [pose] from the object's `qpos` to the units of `JointReading.object_pose`."""
        is_hinged = self.model.jnt_type[self.object_joint] == mujoco.mjtJoint.mjJNT_HINGE
        return np.degrees([1]) if is_hinged else np.array([1000] * 3 + [1] * 4)

    @property
    def object_columns(self) -> slice:
        """The object's part of `qpos`."""
        start = self.model.jnt_qposadr[self.object_joint]
        return slice(start, start + len(self.pose_per_qpos))


def get_model_parts(rig: ModelRigSpec) -> ModelParts:
    """Return the parts of the nominal model of `rig`. The result is shared, so it must not be modified."""
    return _compile_parts(rig.mjcf, tuple(rig.joint_names), rig.object.joint, rig.object.body)


@functools.lru_cache(8)
def _compile_parts(
    mjcf: str, joint_names: tuple[str, ...], object_joint_name: str | None, object_body_name: str | None
) -> ModelParts:
    model = mujoco.MjModel.from_xml_string(mjcf)
    data = compute_kinematics(model, model.qpos0)
    joints = [model.joint(name).id for name in joint_names]
    object_joint = model.joint(object_joint_name).id if object_joint_name else model.body(object_body_name).jntadr[0]
    object_body = int(model.jnt_bodyid[object_joint])
    roots = find_robot_roots(model, model.jnt_bodyid[joints].tolist(), object_body)
    robot_geoms, object_geoms = list_subtree_geoms(model, roots), list_subtree_geoms(model, [object_body])
    return ModelParts(model, data, joints, roots, robot_geoms, int(object_joint), object_geoms)


class ModelKinematics:
    """Converts between actions, goals and fingertip positions on the rig `spec`, for any leading batch dimensions.

    A fingertip is the extremity of a link that has no actuated joint beyond it.

    Attributes:
        object_center_mm: [3], a free object's rest position, or the point of a hinge's axis at the height of its arms.
        object_axes: [3, 3], whose columns are the object frame's axes at rest. The last is the axis of rotation.
        object_radius_mm: The object's largest distance from that axis.
        symmetry_order: The order of the object's rotational symmetry about that axis.
    """

    def __init__(self, spec: ModelRigSpec) -> None:
        self.spec, parts = spec, get_model_parts(spec)
        self.low_deg, self.high_deg = torch.tensor([joint.range_deg for joint in spec.joints], dtype=torch.float32).T
        self.home_deg = torch.tensor([joint.home_deg for joint in spec.joints], dtype=torch.float32)
        self._measure_object(parts)
        self._build_chains(parts)

    def state_dict(self, prefix: str) -> dict[str, Tensor]:
        """Return the live tensors that `calibrate` changes."""
        tensors = {
            "axes": self._axes,
            "anchors_mm": self._anchors_mm,
            "rest_tips_mm": self._rest_tips_mm,
            "rest_angles_rad": self._rest_angles_rad,
        }
        return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}

    def calibrate(self, model: mujoco.MjModel) -> None:
        """Take the fingertips' kinematics from `model`, a variant of the rig's own with other zeros and base pose."""
        data = compute_kinematics(model, model.qpos0)
        self._build_chains(get_model_parts(self.spec)._replace(model=model, data=data))

    def split_observation[T: (Tensor, np.ndarray)](self, observation: T) -> tuple[T, T, T]:
        """Split `observation` into joints_deg [..., joints], the last goals_deg [..., joints] and the object's pose."""
        count = len(self.spec.joints)
        return observation[..., :count], observation[..., count : 2 * count], observation[..., 2 * count :]

    def to_goals_deg(self, actions: Tensor, joints_deg: Tensor) -> Tensor:
        """Return the goals that `actions` [..., joints] in [-1, 1] command from the angles `joints_deg`."""
        return (joints_deg + actions * self.spec.max_step_deg).clamp(self.low_deg, self.high_deg)

    def compute_fingertips_mm(self, joints_deg: Tensor) -> Tensor:
        """Return the world positions [..., fingertips, 3] of the fingertips at `joints_deg` [..., joints]."""
        angles = (joints_deg.deg2rad() - self._rest_angles_rad)[..., self._chains, None]
        cosines, sines, tips_mm = angles.cos(), angles.sin(), self._rest_tips_mm
        # Product of exponentials: rotate about each joint's rest axis, from the fingertip to the base.
        for depth, (axes, anchors_mm) in enumerate(zip(self._axes, self._anchors_mm, strict=True)):
            tangents_mm = torch.linalg.cross(*torch.broadcast_tensors(axes, tips_mm - anchors_mm))
            normals_mm = torch.linalg.cross(*torch.broadcast_tensors(axes, tangents_mm))
            tips_mm = tips_mm + sines[..., depth, :, :] * tangents_mm + (1 - cosines[..., depth, :, :]) * normals_mm
        return tips_mm

    def _measure_object(self, parts: ModelParts) -> None:
        model, data, joint = parts.model, parts.data, parts.object_joint
        axis = data.xaxis[joint] if self.spec.object.is_hinged else np.array([0.0, 0.0, 1.0])
        axes = Rotation.align_vectors(axis, [0, 0, 1])[0].as_matrix()
        center_mm = 1000 * data.xanchor[joint]
        points_mm = (1000 * compute_shape_points(model, data, parts.object_geoms) - center_mm) @ axes
        radii_mm = np.hypot(points_mm[:, 0], points_mm[:, 1])
        if self.spec.object.is_hinged:
            center_mm += axis * select_extremity(points_mm, radii_mm)[:, 2].mean()
        self.object_center_mm = torch.tensor(center_mm, dtype=torch.float32)
        self.object_axes = torch.tensor(axes, dtype=torch.float32)
        self.object_radius_mm = max(float(radii_mm.max()), MIN_OBJECT_RADIUS_MM)
        self.symmetry_order = find_symmetry_order(points_mm)

    def _build_chains(self, parts: ModelParts) -> None:
        """Store each fingertip's joints as [depth, fingertips], from the tip. A zero axis pads a shorter chain."""
        model, data, joints = parts.model, parts.data, np.array(parts.joints)
        bodies = model.jnt_bodyid[joints].tolist()
        ancestors = {body: list_ancestors(model, body) for body in bodies}
        leaves = [body for body in ancestors if sum(body in others for others in ancestors.values()) == 1]
        distal_first = np.argsort(-joints).tolist()
        chains = [[index for index in distal_first if bodies[index] in ancestors[leaf]] for leaf in leaves]
        indices = np.full((max(map(len, chains)), len(leaves)), -1)
        tips_m = []
        for column, (leaf, chain) in enumerate(zip(leaves, chains, strict=True)):
            indices[: len(chain), column] = chain
            anchor_m, geoms = data.xanchor[joints[chain[0]]], list_subtree_geoms(model, [leaf])
            points_m = compute_shape_points(model, data, geoms) if geoms else anchor_m[None]
            tips_m.append(select_extremity(points_m, np.linalg.norm(points_m - anchor_m, axis=1)).mean(axis=0))
        axes = data.xaxis[joints[indices]] * (indices >= 0)[..., None]
        self.fingertip_count = len(leaves)
        self._chains = torch.tensor(indices.clip(0))
        self._axes = torch.tensor(axes, dtype=torch.float32)
        self._anchors_mm = torch.tensor(1000 * data.xanchor[joints[indices]], dtype=torch.float32)
        self._rest_tips_mm = torch.tensor(1000 * np.array(tips_m), dtype=torch.float32)
        self._rest_angles_rad = torch.tensor(model.qpos0[model.jnt_qposadr[joints]], dtype=torch.float32)
