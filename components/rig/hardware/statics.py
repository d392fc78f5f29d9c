"""What the model of a rig predicts at rest: holding torques, whether the robot falls, and the object's clearance."""

import math
from collections.abc import Sequence

import mujoco
import numpy as np

from ...errors import UserError
from ..model_kinematics import get_model_parts
from ..model_simulator import build_model_spec
from ..model_spec import ModelRigSpec
from ..servo_models import SERVO_MODELS
from .parking import ParkingPath
from .servos.layout import get_bus_settings, list_servos
from .servos.speed import TORQUE_MARGIN
from .wiring import BusSettings

POSE_SAMPLE_COUNT = 256
MAX_PENETRATION_MM = 2
MAX_FALL_ENERGY_J = 0.25
"""The potential energy that one limb may lose without parking: that of 250 g falling by 10 cm."""
SINK_SPEED_RAD_S = 2.0
"""Damping limits a simulated fall to about this speed, so that the path is quasi-static."""
SINK_DURATION_S = 10
WAYPOINT_SPACING_DEG = 20
MAX_WAYPOINTS = 12
OBJECT_SWEEP_STEP_DEG = 5


class RobotStatics:
    """Gravity and contacts in the model of `spec`, a rig with `hardware:`. Poses are joint angles in degrees."""

    def __init__(self, spec: ModelRigSpec) -> None:
        self._spec, self._model, self._parts = spec, build_model_spec(spec).compile(), get_model_parts(spec)
        self._data = mujoco.MjData(self._model)
        self._joint_ids = [self._model.joint(name).id for name in spec.joint_names]
        self._addresses, self._dofs = self._model.jnt_qposadr[self._joint_ids], self._model.jnt_dofadr[self._joint_ids]
        self._home_deg = np.array([joint.home_deg for joint in spec.joints])
        self._ranges_deg = np.array([joint.range_deg for joint in spec.joints])
        servos = list_servos(spec)[:-1]
        self.stall_torques_nm = np.array([SERVO_MODELS[servo.servo].stall_torque_nm for servo in servos])
        self.torque_limits_nm = self.stall_torques_nm * [servo.torque_fraction for servo in servos]
        low_deg, high_deg = self._ranges_deg.T
        samples = np.random.default_rng(0).uniform(low_deg, high_deg, (POSE_SAMPLE_COUNT, len(spec.joints)))
        self._poses_deg = [self._home_deg, *(pose for pose in samples if not self.find_collision(pose))]
        self.max_torques_nm = np.abs([self.compute_holding_torques_nm(pose) for pose in self._poses_deg]).max(axis=0)
        """[joints], the largest torque of gravity over collision-free poses within `range_deg`."""

    def compute_holding_torques_nm(self, pose_deg: Sequence[float] | np.ndarray) -> np.ndarray:
        """Return the torques [joints] that hold `pose_deg` against gravity."""
        self._set_pose(pose_deg)
        return np.array(self._data.qfrc_bias[self._dofs])

    def find_collision(
        self, pose_deg: Sequence[float] | np.ndarray, object_deg: float | None = None
    ) -> tuple[str, str, float] | None:
        """Return the two bodies that overlap most and their depth in mm, if it exceeds `MAX_PENETRATION_MM`.

        With `object_deg`, only the robot's contacts with the object count. Otherwise only its other contacts do.
        """
        self._set_pose(pose_deg, object_deg or 0)
        contacts = self._data.contact
        is_object = np.isin(contacts.geom, self._parts.object_geoms).any(axis=1)
        is_robot = np.isin(contacts.geom, self._parts.robot_geoms).any(axis=1)
        depths_mm = np.where(is_robot & (is_object == (object_deg is not None)), -1000 * contacts.dist, 0)
        if depths_mm.max(initial=0) <= MAX_PENETRATION_MM:
            return None
        first, second = self._model.geom_bodyid[contacts.geom[depths_mm.argmax()]]
        return self._model.body(first).name, self._model.body(second).name, float(depths_mm.max())

    def check_torque_limits(self) -> None:
        """Raise UserError if a servo's torque limit cannot hold its joint against gravity in some pose."""
        required_nm = TORQUE_MARGIN * self.max_torques_nm
        index = int((required_nm / self.torque_limits_nm).argmax())
        if required_nm[index] <= self.torque_limits_nm[index]:
            return
        required = required_nm / self.stall_torques_nm
        advice = "Narrow range_deg, or correct the model's masses"
        if required.max() <= 1:
            advice += f". Holding every joint takes a motion.torque_fraction of {math.ceil(100 * required.max()) / 100}"
        raise UserError(
            f"The robot cannot hold itself: by its model, gravity applies up to {self.max_torques_nm[index]:.2f} Nm to "
            f"the joint {self._spec.joint_names[index]!r}, whose {self._spec.joints[index].servo} is limited to "
            f"{self.torque_limits_nm[index]:.2f} Nm. {advice}."
        )

    def check_object_clearance(self) -> None:
        """Raise UserError if the object cannot complete a revolution with the joints at home."""
        for angle_deg in range(-180, 180, OBJECT_SWEEP_STEP_DEG):
            if collision := self.find_collision(self._home_deg, angle_deg):
                raise UserError(
                    "A reset rotates the object with the joints at home_deg, but by the model {!r} and {!r} then "
                    "overlap by {:.0f} mm. Choose a home_deg that clears the object.".format(*collision)
                )

    def plan_parking(self) -> ParkingPath:
        """Return the path to the resting pose. Raise UserError if one is needed and none lies within `range_deg`."""
        hardware = get_bus_settings(self._spec)
        assert isinstance(hardware, BusSettings)
        if hardware.park_deg is not None:
            pose_deg = [hardware.park_deg.get(joint.name, joint.home_deg) for joint in self._spec.joints]
            return [self._home_deg.tolist(), pose_deg]
        if not hardware.park:
            return []
        released_energies_j = self._compute_energies_j(self._simulate_release(self._home_deg, False)[-1])
        max_energies_j = np.max([self._compute_energies_j(pose) for pose in self._poses_deg], axis=0)
        if (max_energies_j - released_energies_j).max() <= MAX_FALL_ENERGY_J:
            return []
        path_deg = self._simulate_release(self._home_deg, True)
        final_deg = self._simulate_release(path_deg[-1], False)[-1]
        if (self._compute_energies_j(path_deg[-1]) - self._compute_energies_j(final_deg)).max() > MAX_FALL_ENERGY_J:
            name = self._spec.joint_names[int(np.abs(final_deg - path_deg[-1]).argmax())]
            raise UserError(
                f"By its model, the robot falls when torque is disabled, and the joint {name!r} comes to rest outside "
                "its range_deg. Widen that range, or set hardware.park_deg to a pose in which the robot is supported."
            )
        return [pose.tolist() for pose in path_deg]

    def _simulate_release(self, start_deg: np.ndarray, is_within_range: bool) -> list[np.ndarray]:
        """Return waypoints of the robot sinking from `start_deg` without torque, optionally stopped by `range_deg`."""
        model = build_model_spec(self._spec).compile()
        model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_ACTUATION.value
        model.dof_damping[self._dofs] = np.maximum(self.max_torques_nm / SINK_SPEED_RAD_S, 1e-3)
        if is_within_range:
            model.jnt_limited[self._joint_ids], model.jnt_range[self._joint_ids] = True, np.radians(self._ranges_deg)
        data = mujoco.MjData(model)
        data.qpos[self._addresses], path_deg = np.radians(start_deg), [start_deg]
        while data.time < SINK_DURATION_S and not data.warning.number.any():
            mujoco.mj_step(model, data, max(1, round(0.05 / model.opt.timestep)))
            pose_deg = np.degrees(data.qpos[self._addresses])
            if np.abs(pose_deg - path_deg[-1]).max() > WAYPOINT_SPACING_DEG and len(path_deg) < MAX_WAYPOINTS:
                path_deg.append(pose_deg)
        path_deg.append(np.degrees(data.qpos[self._addresses]))
        return [np.clip(pose, *self._ranges_deg.T) for pose in path_deg] if is_within_range else path_deg

    def _compute_energies_j(self, pose_deg: np.ndarray) -> np.ndarray:
        """Return the potential energy [joints] of the links that each joint moves."""
        self._set_pose(pose_deg)
        bodies = self._model.jnt_bodyid[self._joint_ids]
        potentials_j_kg = -self._data.subtree_com[bodies] @ self._model.opt.gravity
        return np.array(self._model.body_subtreemass[bodies] * potentials_j_kg)

    def _set_pose(self, pose_deg: Sequence[float] | np.ndarray, object_deg: float = 0) -> None:
        self._data.qpos[self._addresses] = np.radians(pose_deg)
        self._data.joint(self._spec.object.joint).qpos = math.radians(object_deg)
        mujoco.mj_forward(self._model, self._data)


def prepare_robot(spec: ModelRigSpec) -> ParkingPath:
    """Return the parking path of `spec`. Raise UserError if its model shows that it is unsafe to operate."""
    statics = RobotStatics(spec)
    statics.check_torque_limits()
    statics.check_object_clearance()
    return statics.plan_parking()
