"""The MuJoCo model of a rig with `model:` and its identified errors, and the simulation of streamed goals."""

import math
from collections.abc import Sequence

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from ..simulation.simulator import MAX_THREADS, ServoSimulator
from .model_kinematics import ModelParts, get_model_parts
from .model_spec import JointPhysics, ModelPhysics, ModelRigSpec

MIN_HINGE_FRICTION_NM = 0.001
"""The nominal dry friction of a hinge whose model has none, so that a factor can scale it."""


def build_model_spec(rig: ModelRigSpec) -> mujoco.MjSpec:
    """Return the model of `rig` with `rig.twin` applied, except for its delay and noise.

    The position of an actuated joint is the angle that its servo reports.
    """
    spec, parts = mujoco.MjSpec.from_string(rig.mjcf), get_model_parts(rig)
    for name in rig.joint_names:
        _apply_joint_physics(spec.joint(name), spec.actuator(name), rig.twin.joints.get(name, JointPhysics()))
    _move_robot(spec, parts, rig.twin)
    _apply_contact_physics(spec, parts, rig)
    _apply_object_physics(spec, parts, rig)
    return spec


def export_mjcf(rig: ModelRigSpec) -> str:
    """Return a self-contained MJCF document of the twin of `rig`, with its delay on the actuators."""
    spec = build_model_spec(rig)
    for actuator in spec.actuators if rig.twin.delay_s else ():
        actuator.delay, actuator.nsample = rig.twin.delay_s, math.ceil(rig.twin.delay_s / spec.option.timestep) + 2
    spec.compile()
    return spec.to_xml()


def _apply_joint_physics(joint: mujoco.MjsJoint, actuator: mujoco.MjsActuator, physics: JointPhysics) -> None:
    actuator.gainprm[0] *= physics.gain_factor
    actuator.biasprm[1] *= physics.gain_factor
    actuator.forcerange[:] *= physics.gain_factor * physics.torque_factor
    joint.damping[0] *= physics.gain_factor * physics.damping_factor
    joint.armature *= physics.inertia_factor
    joint.frictionloss += actuator.gainprm[0] * math.radians(physics.friction_deg)
    joint.ref -= math.radians(physics.zero_deg)
    if joint.range.any():
        joint.range[:] -= math.radians(physics.zero_deg)


def _move_robot(spec: mujoco.MjSpec, parts: ModelParts, physics: ModelPhysics) -> None:
    data, rotation = parts.data, Rotation.from_rotvec(physics.base_rotation_deg, degrees=True)
    pivot_m = data.xanchor[parts.object_joint]
    for root in parts.robot_roots:
        body, parent = spec.bodies[root], parts.model.body_parentid[root]
        position_m = pivot_m + rotation.apply(data.xpos[root] - pivot_m) + np.divide(physics.base_shift_mm, 1000)
        to_parent = Rotation.from_quat(data.xquat[parent], scalar_first=True).inv()
        body.pos = to_parent.apply(position_m - data.xpos[parent])
        orientation = to_parent * rotation * Rotation.from_quat(data.xquat[root], scalar_first=True)
        body.quat = orientation.as_quat(scalar_first=True)


def _apply_contact_physics(spec: mujoco.MjSpec, parts: ModelParts, rig: ModelRigSpec) -> None:
    """A contact takes the larger friction of its geoms. A higher priority lets the robot's change independently."""
    object_friction = parts.model.geom_friction[parts.object_geoms, 0].max()
    for index, geom in enumerate(spec.geoms):
        if index in parts.robot_geoms:
            geom.priority += 1
            geom.friction[0] = max(geom.friction[0], object_friction) * rig.twin.contact_friction_factor
            geom.margin += rig.twin.contact_offset_mm / 1000
        elif not rig.object.is_hinged:
            geom.friction[0] *= rig.twin.object_friction_factor


def _apply_object_physics(spec: mujoco.MjSpec, parts: ModelParts, rig: ModelRigSpec) -> None:
    joint, physics = spec.joints[parts.object_joint], rig.twin
    body = spec.bodies[parts.model.jnt_bodyid[parts.object_joint]]
    body.mass *= physics.object_mass_factor
    body.inertia[:] *= physics.object_mass_factor
    if rig.object.is_hinged:
        joint.damping[0] *= physics.object_damping_factor
        joint.frictionloss = max(joint.frictionloss, MIN_HINGE_FRICTION_NM) * physics.object_friction_factor


class ModelSimulator(ServoSimulator):
    """Noise-free dynamics of a rig with `model:`. An object's pose has the format of `JointReading.object_pose`.

    Args:
        specs: One rig, or a sequence of rigs that differ only in `twin`, which adds a leading batch dimension.
        copies: Number of simulations per rig in a sequence.
        max_threads: Limit on the threads that step the batch.
    """

    def __init__(
        self, specs: ModelRigSpec | Sequence[ModelRigSpec], copies: int = 1, max_threads: int = MAX_THREADS
    ) -> None:
        rigs = [specs] if isinstance(specs, ModelRigSpec) else specs
        self.spec = spec = rigs[0]
        models, joint_count = [build_model_spec(rig).compile() for rig in rigs], len(spec.joints)
        super().__init__(
            models,
            None if isinstance(specs, ModelRigSpec) else copies,
            spec.joint_names,
            period_s=models[0].opt.timestep,
            delays_s=np.array([[rig.twin.delay_s] * joint_count for rig in rigs]),
            stall_torques_nm=np.array([model.actuator_forcerange[:, 1] for model in models]),
            speed_factors=np.ones((len(rigs), joint_count)),
            max_threads=max_threads,
        )
        self._parts = parts = get_model_parts(spec)
        self._object_columns, self._pose_per_qpos = parts.object_columns, parts.pose_per_qpos
        self._object_dofs = np.flatnonzero(self.model.dof_jntid == parts.object_joint)
        self._nominal_torques_nm = parts.model.actuator_forcerange[:, 1]
        self.rest_pose = self.model.qpos0[self._object_columns] * self._pose_per_qpos
        self.home_deg = np.array([joint.home_deg for joint in spec.joints])
        self.set_state(self.home_deg)

    def set_state(
        self, servos_deg: np.ndarray, object_pose: np.ndarray | None = None, goals_deg: np.ndarray | None = None
    ) -> None:
        """Set `servos_deg` [..., joints] and `object_pose` [..., pose], with zero velocity.

        By default the object has its rest pose, and `goals_deg` holds the joints where they are.
        """
        self.reset_servos(servos_deg if goals_deg is None else goals_deg)
        self.set_positions(servos_deg, self.rest_pose if object_pose is None else object_pose)

    def set_positions(self, servos_deg: np.ndarray, object_pose: np.ndarray) -> None:
        """Overwrite the joint angles and the object's pose. Velocities and delayed goals are unchanged."""
        self._parts.write_joints(self._qpos, servos_deg)
        self._qpos[..., self._object_columns] = object_pose / self._pose_per_qpos

    def stop_object(self, indices: np.ndarray) -> None:
        """Set the object's velocity to zero in the simulations at `indices`."""
        self._batch.bind("qvel")[np.ix_(indices, self._object_dofs)] = 0

    def stream(self, goals_deg: np.ndarray, indices: np.ndarray | None = None) -> None:
        """Send `goals_deg` [..., joints] and simulate one control period, in the simulations at `indices` or in all."""
        self.goals_deg[:] = goals_deg
        self.advance(round(self.spec.control_period_s / self.period_s), indices)

    def get_object_pose(self) -> np.ndarray:
        """Return the object's pose [..., pose]."""
        return self._qpos[..., self._object_columns] * self._pose_per_qpos

    def get_loads(self) -> np.ndarray:
        """Return the servo torques [..., joints] as fractions of the model's torque limits."""
        return self._forces_nm / self._nominal_torques_nm
