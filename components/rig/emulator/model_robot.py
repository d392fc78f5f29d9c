"""The emulated servos and physics of a rig with `model:`, whose object is mounted on a servo."""

from itertools import count
from typing import Any

import mujoco
import numpy as np

from ...simulation.simulator import ServoSimulator
from ..hardware.wiring import ServoWiring, list_model_servos
from ..model_simulator import build_model_spec
from ..model_spec import ModelRigSpec
from ..servo_models import SERVO_MODELS, Motor, ServoName
from .robot import EmulatedRobot

DEFAULT_SERVO: ServoName = "XM430-W210"
JAM_DAMPING_NMS_PER_RAD = 1000


class _ActuatedObjectSimulator(ServoSimulator):
    """The twin of `rig`, with an additional servo on its object. No servo exceeds the model's own torque limit."""

    def __init__(self, rig: ModelRigSpec) -> None:
        assert rig.object.joint
        motors, spec = [SERVO_MODELS[servo.servo].motor for servo in list_model_servos(rig)], build_model_spec(rig)
        _add_object_actuator(spec, rig.object.joint, motors[-1])
        model, stall_torques_nm = spec.compile(), np.array([[motor.stall_torque_nm for motor in motors]])
        self._max_fractions = model.actuator_forcerange[:, 1] / stall_torques_nm[0]
        super().__init__(
            [model],
            None,
            [*rig.joint_names, rig.object.joint],
            period_s=model.opt.timestep,
            delays_s=np.array([[rig.twin.delay_s] * len(rig.joints) + [0]]),
            stall_torques_nm=stall_torques_nm,
            speed_factors=np.ones((1, len(motors))),
        )
        self._dampings = model.dof_damping[self._servo_dofs]

    def set_jammed(self, jammed: list[bool]) -> None:
        """MuJoCo's dry friction is soft, so a light link would creep without this damping."""
        self.model.dof_damping[self._servo_dofs] = np.where(jammed, JAM_DAMPING_NMS_PER_RAD, self._dampings)
        super().set_jammed(jammed)

    def set_torque_limits(self, fractions: np.ndarray) -> None:
        super().set_torque_limits(np.minimum(fractions, self._max_fractions))

    def get_loads(self) -> np.ndarray:
        """Return the torques [servos] as fractions of each servo's stall torque."""
        return np.asarray(self._forces_nm / self._stall_nm[0])


def _add_object_actuator(spec: mujoco.MjSpec, joint_name: str, motor: Motor) -> None:
    """Add a position servo whose gains are stable at the model's timestep, however light the object is."""
    model = spec.compile()
    joint, timestep_s = model.joint(joint_name), model.opt.timestep
    inertia, damping = joint.M0[0], joint.damping[0]
    actuator = spec.add_actuator(
        target=joint_name,
        trntype=mujoco.mjtTrn.mjTRN_JOINT,
        forcelimited=True,
        forcerange=[-motor.stall_torque_nm, motor.stall_torque_nm],
        ctrllimited=False,
    )
    stiffness = min(motor.stiffness_nm_per_rad, 0.3 * (inertia + damping * timestep_s) / timestep_s**2)
    actuator.set_to_position(stiffness, kv=0.7 * inertia / timestep_s)
    spec.joint(joint_name).limited = False  # A servo's shaft has no end stops.


class EmulatedModelRobot(EmulatedRobot[_ActuatedObjectSimulator]):
    """The rig `spec`, in which every joint and the object have a servo. `rng` sets the object's initial angle."""

    def __init__(self, spec: ModelRigSpec, baud: int, rng: np.random.Generator) -> None:
        simulator = _ActuatedObjectSimulator(spec)
        simulator.reset_servos(np.array([*(joint.home_deg for joint in spec.joints), rng.uniform(-180, 180)]))
        super().__init__(spec, baud, simulator)

    def get_ground_truth(self) -> dict[str, Any]:
        """Return the joints' true `servo_deg`, and `object_deg`, which counts every revolution since the start."""
        *servo_deg, object_deg = self.simulator.get_servos_deg().tolist()
        return {"servo_deg": servo_deg, "object_deg": object_deg}

    def _get_loads(self) -> np.ndarray:
        return self.simulator.get_loads()


def add_default_servos(spec: ModelRigSpec) -> ModelRigSpec:
    """Return `spec` with `DEFAULT_SERVO` and the lowest unused id wherever a joint or the object names none."""
    used_ids = {wiring.id for wiring in (*spec.joints, spec.object)}
    unused_ids = (servo_id for servo_id in count(1) if servo_id not in used_ids)

    def complete_wiring[W: ServoWiring](wiring: W) -> W:
        servo_id = next(unused_ids) if wiring.id is None else wiring.id
        return wiring.model_copy(update={"servo": wiring.servo or DEFAULT_SERVO, "id": servo_id})

    joints = tuple(map(complete_wiring, spec.joints))
    return spec.model_copy(update={"joints": joints, "object": complete_wiring(spec.object)})
