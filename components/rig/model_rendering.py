"""Images of a rig with `model:`, at measured joint angles and object poses."""

import functools

import numpy as np
from scipy.spatial.transform import Rotation

from ..simulation.rendering import HEIGHT_PX, WIDTH_PX, ModelRenderer
from ..simulation.structure import apply_couplings
from .model_kinematics import get_model_parts
from .model_simulator import build_model_spec
from .model_spec import WORKSPACE_RADIUS_MM, ModelRigSpec

FRAMING_SAMPLE_COUNT = 12
FRAMING_TRAVEL_DEG = 20
"""The image contains the robot within this distance of its home angles."""
MM_PER_M = 1000


class RigRenderer:
    """Draws the twin of `rig`. An object's pose has the format of `JointReading.object_pose`.

    Attributes:
        model_renderer: The renderer of the twin's MuJoCo model.
        joint_ids: The MuJoCo ids of the rig's joints.
        object_joint_id: The MuJoCo id of the object's hinge or free joint.
    """

    def __init__(self, rig: ModelRigSpec, width_px: int = WIDTH_PX, height_px: int = HEIGHT_PX) -> None:
        parts, self._is_hinged = get_model_parts(rig), rig.object.is_hinged
        self._model = model = build_model_spec(rig).compile()
        self.joint_ids, self.object_joint_id = parts.joints, parts.object_joint
        object_columns = model.jnt_qposadr[parts.object_joint] + np.arange(rig.object.pose_size)
        self._measured_columns = np.append(model.jnt_qposadr[parts.joints], object_columns)
        self._pose_per_qpos = np.array([np.degrees(1)] if self._is_hinged else [MM_PER_M] * 3 + [1] * 4)
        self.rest_pose = model.qpos0[object_columns] * self._pose_per_qpos
        object_body_id = int(model.jnt_bodyid[parts.object_joint])
        self.model_renderer = ModelRenderer(model, object_body_id, self._sample_qpos(rig), width_px, height_px)

    def render_frame(
        self,
        joints_deg: np.ndarray,
        object_pose: np.ndarray,
        goal_pose: np.ndarray | None = None,
        goal_radius_mm: float = 0,
    ) -> np.ndarray:
        """Return the RGB image [height_px, width_px, 3] of the rig at `joints_deg` [joints] and `object_pose`.

        Args:
            joints_deg: The angles that the servos report.
            object_pose: [1] or [7].
            goal_pose: [3], the goal's x_mm, y_mm and angle_deg.
            goal_radius_mm: Radius of a circle around the goal, or 0 for none.
        """
        goal_qpos = None if goal_pose is None else self.to_qpos(joints_deg, self.to_object_pose(goal_pose))
        qpos = self.to_qpos(joints_deg, object_pose)
        return self.model_renderer.render_frame(qpos, goal_qpos, goal_radius_mm / MM_PER_M)

    def to_qpos(self, joints_deg: np.ndarray, object_pose: np.ndarray) -> np.ndarray:
        """Return the model's configuration [nq]. Mimic joints follow their leaders, and passive joints are at rest."""
        qpos = self._model.qpos0.copy()
        measured_qpos = np.append(np.radians(joints_deg), object_pose / self._pose_per_qpos)
        qpos[self._measured_columns] = measured_qpos
        apply_couplings(self._model, qpos)
        qpos[self._measured_columns] = measured_qpos  # A measured joint may itself be a follower.
        return qpos

    def to_object_pose(self, planar_pose: np.ndarray) -> np.ndarray:
        """Return the pose of the object resting at `planar_pose`: x_mm, y_mm and angle_deg."""
        x_mm, y_mm, angle_deg = planar_pose
        if self._is_hinged:
            return np.array([angle_deg])
        rest_rotation = Rotation.from_quat(self.rest_pose[3:], scalar_first=True)
        rest_x_axis = rest_rotation.apply([1, 0, 0])
        yaw_rad = np.radians(angle_deg) - np.arctan2(rest_x_axis[1], rest_x_axis[0])
        rotation = Rotation.from_rotvec([0, 0, yaw_rad]) * rest_rotation
        return np.array([x_mm, y_mm, self.rest_pose[2], *rotation.as_quat(scalar_first=True)])

    def _sample_qpos(self, rig: ModelRigSpec) -> np.ndarray:
        """Return the home configuration, followed by nearby ones with the object at the limits of its workspace."""
        home_deg = np.array([joint.home_deg for joint in rig.joints])
        low_deg, high_deg = np.array([joint.range_deg for joint in rig.joints]).T
        rng, samples = np.random.default_rng(0), [self.to_qpos(home_deg, self.rest_pose)]
        for angle_rad in np.linspace(0, 2 * np.pi, FRAMING_SAMPLE_COUNT, endpoint=False):
            joints_deg = rng.uniform(home_deg - FRAMING_TRAVEL_DEG, home_deg + FRAMING_TRAVEL_DEG)
            offset_mm = WORKSPACE_RADIUS_MM * np.array([np.cos(angle_rad), np.sin(angle_rad)])
            position_mm = offset_mm if self._is_hinged else self.rest_pose[:2] + offset_mm
            object_pose = self.to_object_pose(np.append(position_mm, np.degrees(angle_rad)))
            samples.append(self.to_qpos(joints_deg.clip(low_deg, high_deg), object_pose))
        return np.array(samples)


def get_rig_renderer(rig: ModelRigSpec) -> RigRenderer:
    """Return a cached renderer of `rig`. Creating one compiles the model and places the camera."""
    return _create_renderer(rig.as_twin().model_dump_json())


@functools.lru_cache(4)
def _create_renderer(rig_json: str) -> RigRenderer:
    return RigRenderer(ModelRigSpec.model_validate_json(rig_json))


def render_rig(rig: ModelRigSpec, observation: np.ndarray | None = None) -> np.ndarray:
    """Return the RGB image [HEIGHT_PX, WIDTH_PX, 3] of the twin of `rig` at `observation`, or else at its home pose."""
    renderer = get_rig_renderer(rig)
    if observation is None:
        return renderer.render_frame(np.array([joint.home_deg for joint in rig.joints]), renderer.rest_pose)
    return renderer.render_frame(observation[: len(rig.joints)], observation[-rig.object.pose_size :])
