"""Surrogates of a rig with `model:`, for `driver: stand_ins.model_rig:ModelSurrogateRig`.

A surrogate shares only its nominal MJCF with griplab's twin. It integrates at a quarter of the twin's timestep, has
hidden errors that its build number determines, and has backlash and load-dependent friction, which the twin lacks.
"""

import math
from dataclasses import dataclass

import mujoco
import numpy as np
from mujoco.batch import Batch

from griplab.components.rig.protocol import JointReading, do_nothing

TIMESTEP_S = 0.0025
TICK_DEG = 360 / 4096
CAMERA_NOISE_MM, CAMERA_NOISE_DEG = 1.0, 1.0
VALVE_START_DEG, CUBE_START_MM, CUBE_LIMIT_MM = 60, 80, 120
VALVE_RESET_DEG_S, CUBE_RESET_S = 120, 5.0
"""A servo rewinds the valve. A cube that has left the workspace is put back, as by a person."""
STS3215 = {"gain": 240.0, "damping": 0.6, "armature": 0.028, "torque": 3.0}
"""The SO-101's servo, in SI units. Its URDF has no servo model, so the surrogate does not use griplab's estimate."""
DCLAW_GAIN, DCLAW_STEP_RAD = 2.0, math.radians(12)
DCLAW_PERIOD_RATIO = 2.0
"""The control period over a joint's time constant."""
DCLAW_LEVER_RATIO = 0.37
"""The radius at which a D'Claw finger pushes the valve, over the finger's length."""


@dataclass(frozen=True)
class Build:
    """Hidden errors. The first five fields have one value per joint."""

    gain_factors: np.ndarray
    damping_factors: np.ndarray
    friction_nm: np.ndarray
    zeros_deg: np.ndarray
    backlash_deg: np.ndarray
    load_friction: float
    """Additional dry friction, as a fraction of the servo's torque."""
    delay_s: float
    mount_shift_mm: np.ndarray
    mount_yaw_deg: float
    contact_friction_factor: float
    object_factor: float
    """Scales the valve's damping, or the cube's mass."""
    table_friction: float

    @property
    def strength(self) -> float:
        """The speed of a D'Claw finger relative to the model's: when pushing the valve or in free motion, if lower."""
        gain = DCLAW_GAIN * self.gain_factors.mean() * (1 - self.load_friction)
        torque_ratio = (gain - self.friction_nm.mean() / DCLAW_STEP_RAD) / DCLAW_GAIN
        damping_factor, ratio_squared = self.damping_factors.mean(), DCLAW_LEVER_RATIO**2
        pushing_speed = torque_ratio * (1 + ratio_squared) / (self.object_factor + ratio_squared * damping_factor)
        # A free joint covers 1 - exp(-period / time constant) of its step.
        free_speed = math.expm1(-DCLAW_PERIOD_RATIO * torque_ratio / damping_factor) / math.expm1(-DCLAW_PERIOD_RATIO)
        return float(min(pushing_speed, free_speed))


def sample_build(number: int, joint_count: int) -> Build:
    """Return the build `number` of a robot with `joint_count` joints."""
    rng = np.random.default_rng([22, number])

    def sample_factors(limit: float, size: int | None = None):
        return limit ** rng.uniform(-1, 1, size)

    return Build(
        gain_factors=sample_factors(1.5) * sample_factors(1.15, joint_count),
        damping_factors=sample_factors(1.8) * sample_factors(1.15, joint_count),
        friction_nm=rng.uniform(0.005, 0.04, joint_count),
        zeros_deg=rng.uniform(-4, 4, joint_count),
        backlash_deg=rng.uniform(0.3, 1.0, joint_count),
        load_friction=rng.uniform(0.05, 0.15),
        delay_s=rng.uniform(0.01, 0.05),
        mount_shift_mm=rng.uniform(-10, 10, 3),
        mount_yaw_deg=rng.uniform(-2, 2),
        contact_friction_factor=sample_factors(2),
        object_factor=sample_factors(2),
        table_friction=rng.uniform(0.25, 0.6),
    )


def compile_surrogate(spec, build: Build, timestep_s: float) -> mujoco.MjModel:
    """Return the model of the rig `spec` with the errors of `build`, except for its zeros, delay and load friction."""
    model_spec = mujoco.MjSpec.from_string(spec.mjcf)
    model_spec.option.timestep = timestep_s
    for index, name in enumerate(spec.joint_names):
        joint, actuator = model_spec.joint(name), model_spec.actuator(name)
        if not spec.object.is_hinged:
            actuator.gainprm[0], actuator.forcerange = STS3215["gain"], np.array([-1, 1]) * STS3215["torque"]
            joint.damping[0], joint.armature = STS3215["damping"], STS3215["armature"]
        actuator.gainprm[0] *= build.gain_factors[index]
        actuator.biasprm[1] = -actuator.gainprm[0]
        actuator.forcerange *= build.gain_factors[index]
        joint.damping[0] *= build.damping_factors[index]
        joint.frictionloss = build.friction_nm[index]
        backlash = joint.parent.add_joint(pos=joint.pos, axis=joint.axis, armature=joint.armature / 4, limited=True)
        backlash.range = np.radians([-0.5, 0.5]) * build.backlash_deg[index]
        backlash.damping[0], backlash.solref_limit = 0.01, (2 * timestep_s, 1)
        backlash.solimp_limit[:3] = 0.99, 0.999, 0.001

    mount = model_spec.joint(spec.joint_names[0]).parent
    while mount.parent.name != "world":
        mount = mount.parent
    mount.pos += build.mount_shift_mm / 1000
    yaw = np.radians(build.mount_yaw_deg) / 2
    mujoco.mju_mulQuat(mount.quat, [np.cos(yaw), 0, 0, np.sin(yaw)], mount.quat.copy())

    if spec.object.is_hinged:
        model_spec.joint(spec.object.joint).damping[0] *= build.object_factor
        for geom in model_spec.geoms:
            geom.friction[0] *= build.contact_friction_factor
    else:
        cube = model_spec.body(spec.object.body)
        cube.mass, cube.inertia = cube.mass * build.object_factor, cube.inertia * build.object_factor
        for geom in model_spec.geoms:
            is_robot = geom.parent.name not in ("world", cube.name)
            geom.friction[0] = 0.5 * build.contact_friction_factor if is_robot else build.table_friction
            geom.priority = int(is_robot)
    return model_spec.compile()


class BatchedSurrogate:
    """`count` copies of one build, with the interface of griplab's batched twin."""

    def __init__(self, spec, build: Build, count: int, rng: np.random.Generator, timestep_s: float = TIMESTEP_S):
        self.spec, self.build, self.rng = spec, build, rng
        self.model = model = compile_surrogate(spec, build, timestep_s)
        self.batch = Batch(model, count, 1)
        self.qpos, self.ctrl, self.torques_nm = map(self.batch.bind, ("qpos", "ctrl", "actuator_force"))
        self.friction_nm = self.batch.expand("dof_frictionloss")
        joints = [model.joint(name) for name in spec.joint_names]
        self.columns, self.dofs = [joint.qposadr[0] for joint in joints], [joint.dofadr[0] for joint in joints]
        object_joint = model.joint(spec.object.joint or int(model.body(spec.object.body).jntadr[0]))
        self.pose = self.qpos[:, object_joint.qposadr[0] :][:, : spec.object.pose_size]
        self.rest_pose = model.qpos0[object_joint.qposadr[0] :][: spec.object.pose_size]
        self.home_deg = np.array([joint.home_deg for joint in spec.joints])
        self.goals_deg = np.tile(self.home_deg, (count, 1))

    def reset(self) -> np.ndarray:
        self.batch.reset()
        self.goals_deg[:] = self.home_deg
        self.qpos[:, self.columns] = np.radians(self.home_deg + self.build.zeros_deg)
        self.sample_object_pose()
        self.move(self.home_deg)
        return self.move(self.home_deg)

    def sample_object_pose(self) -> None:
        count = len(self.pose)
        if self.spec.object.is_hinged:
            self.pose[:, 0] = np.radians(self.rng.uniform(-VALVE_START_DEG, VALVE_START_DEG, count))
            return
        bearings, half_yaws = self.rng.uniform(-np.pi, np.pi, (2, count))
        shifts_m = CUBE_START_MM / 1000 * np.sqrt(self.rng.random(count)) * [np.cos(bearings), np.sin(bearings)]
        self.pose[:] = self.rest_pose
        self.pose[:, :2] += shifts_m.T
        self.pose[:, 3], self.pose[:, 6] = np.cos(half_yaws), np.sin(half_yaws)

    def move(self, goals_deg: np.ndarray, active: np.ndarray | None = None) -> np.ndarray:
        """Simulate one control period in every copy, and return the observations."""
        build, timestep_s = self.build, self.model.opt.timestep
        for step in range(round(self.spec.control_period_s / timestep_s)):
            weight = np.clip(step + 1 - build.delay_s / timestep_s, 0, 1)
            self.ctrl[:] = np.radians(weight * goals_deg + (1 - weight) * self.goals_deg + build.zeros_deg)
            self.friction_nm[:, self.dofs] = build.friction_nm + build.load_friction * np.abs(self.torques_nm)
            self.batch.step()
        self.goals_deg[:] = goals_deg
        joints_deg = np.degrees(self.qpos[:, self.columns]) - build.zeros_deg
        return np.hstack([_quantize(joints_deg), self.goals_deg, self._measure_object()])

    def get_sensors(self) -> dict[str, np.ndarray]:
        return {"servo_load": self.torques_nm / self.model.actuator_forcerange[:, 1]}

    def _measure_object(self) -> np.ndarray:
        if self.spec.object.is_hinged:
            return _quantize(np.degrees(self.pose))
        positions_mm = self.rng.normal(1000 * self.pose[:, :3], CAMERA_NOISE_MM)
        quaternions = self.rng.normal(self.pose[:, 3:], np.radians(CAMERA_NOISE_DEG) / 2)
        return np.hstack([positions_mm, quaternions / np.linalg.norm(quaternions, axis=1, keepdims=True)])


class ModelSurrogateRig:
    """The driver of the build whose number ends the rig's name."""

    def __init__(self, spec):
        number = int(spec.name.rpartition("-")[2])
        self.spec, build = spec, sample_build(number, len(spec.joints))
        self.simulation = BatchedSurrogate(spec, build, 1, np.random.default_rng(number))
        self.observation = self.simulation.reset()[0]

    def reset(self, seed=None):
        """Drive the joints home, then rewind the valve. The cube stays where it lies, if that is within reach."""
        simulation, spec = self.simulation, self.spec
        if seed is not None:
            simulation.rng = np.random.default_rng(seed)
        start_deg = self.observation[: len(spec.joints)]
        period_count = math.ceil(np.abs(simulation.home_deg - start_deg).max() / spec.max_step_deg)
        for goals_deg in np.linspace(start_deg, simulation.home_deg, period_count + 1)[1:]:
            simulation.move(goals_deg)
        pose, duration_s = simulation.pose[0].copy(), (period_count + 2) * spec.control_period_s
        self.observation = simulation.reset()[0]
        if spec.object.is_hinged:
            duration_s += np.degrees(abs(simulation.pose[0, 0] - pose[0])) / VALVE_RESET_DEG_S
        elif 1000 * np.linalg.norm((pose - simulation.rest_pose)[:3]) > CUBE_LIMIT_MM:
            duration_s += CUBE_RESET_S
        else:
            simulation.pose[0] = pose
            self.observation = simulation.move(simulation.home_deg)[0]
        return self._make_reading(duration_s)

    def move(self, goals_deg, meanwhile=do_nothing):
        meanwhile()
        self.observation = self.simulation.move(np.asarray(goals_deg))[0]
        return self._make_reading(self.spec.control_period_s)

    def health(self):
        return {}

    def close(self):
        pass

    def _make_reading(self, duration_s):
        count, sensors = len(self.spec.joints), self.simulation.get_sensors()
        sensors = {name: values[0] for name, values in sensors.items()}
        return JointReading(self.observation[:count], self.observation[2 * count :], float(duration_s), sensors)


def _quantize(angles_deg: np.ndarray) -> np.ndarray:
    return np.round(angles_deg / TICK_DEG) * TICK_DEG
