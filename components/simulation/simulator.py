"""The batched simulator of position-controlled joints, which every robot model runs in."""

import math
from collections.abc import Sequence

import mujoco
import numpy as np
from mujoco.batch import Batch

SIMULATIONS_PER_THREAD = 16
"""A smaller batch finishes before a second thread has started."""
MAX_THREADS = 2
JAM_TORQUE_FACTOR = 10


class ServoSimulator:
    """Noise-free dynamics of servos with a speed limit and a delay. Set `goals_deg`, then call `advance`.

    Args:
        models: Variants of one model, with one position actuator per joint of `joint_names`, in that order.
        copies: Number of simulations per model. None simulates one model, and arrays then have no batch dimension.
        period_s: Interval between set point updates: a multiple of the models' timestep.
        delays_s: [models, joints], from a set point update until the servo acts on it.
        stall_torques_nm: [models, joints].
        speed_factors: [models, joints], the actual speed of a set point as a fraction of `speeds_deg_s`.
        max_threads: Limit on the threads that step the batch. Results do not depend on it.

    Attributes:
        goals_deg: [..., joints].
        speeds_deg_s: [joints], the speed at which each set point approaches its goal.
    """

    def __init__(
        self,
        models: Sequence[mujoco.MjModel],
        copies: int | None,
        joint_names: Sequence[str],
        *,
        period_s: float,
        delays_s: np.ndarray,
        stall_torques_nm: np.ndarray,
        speed_factors: np.ndarray,
        max_threads: int = MAX_THREADS,
    ) -> None:
        self._rows: int | slice = 0 if copies is None else slice(None)
        self._copies = copies or 1
        self.model, self._distinct_models, self.period_s = models[0], models, period_s
        self._models = [model for model in models for _ in range(self._copies)]
        count = len(self._models)
        self._batch = Batch(self.model, count, min(max_threads, math.ceil(count / SIMULATIONS_PER_THREAD)))
        self._batch.set_models(self._models)
        self._qpos, self._ctrl, self._forces_nm = map(self._bind, ("qpos", "ctrl", "actuator_force"))
        self._servo_index = np.array([self.model.joint(name).qposadr[0] for name in joint_names])
        self._servo_dofs = np.array([self.model.joint(name).dofadr[0] for name in joint_names])
        self._stall_nm, self._friction_nm = stall_torques_nm, self.model.dof_frictionloss[self._servo_dofs]
        self._speed_factors = self._repeat_per_copy(speed_factors)
        # A fractional delay interpolates linearly between two past set points.
        delays = self._repeat_per_copy(delays_s / period_s)
        self._lag_weights = np.array([(1 - abs(delays - lag)).clip(0) for lag in range(math.ceil(delays.max()) + 1)])
        self._set_points_rad = np.zeros_like(self._lag_weights)
        self.goals_deg = self.get_servos_deg()
        self.speeds_deg_s = np.full(len(joint_names), np.inf)

    def set_torque_limits(self, fractions: np.ndarray) -> None:
        """Set the duty limits to `fractions` of each servo's stall torque. Zero disables torque."""
        for model, limits_nm in zip(self._distinct_models, fractions * self._stall_nm, strict=True):
            model.actuator_forcerange[:] = np.stack([-limits_nm, limits_nm], axis=1)
        self._batch.set_models(self._models)

    def set_jammed(self, jammed: list[bool]) -> None:
        """Lock each servo of the first model whose entry in `jammed` is true, and unlock the others."""
        jam_torques_nm = JAM_TORQUE_FACTOR * self._stall_nm[0]
        self.model.dof_frictionloss[self._servo_dofs] = np.where(jammed, jam_torques_nm, self._friction_nm)
        self._batch.set_models(self._models)

    def reset_servos(self, servos_deg: np.ndarray) -> None:
        """Reset the models to their rest state, with the joints holding the angles `servos_deg` [..., joints]."""
        self._batch.reset(stage=mujoco.mjtStage.mjSTAGE_NONE.value)
        self._qpos[..., self._servo_index] = self._set_points_rad[:] = np.radians(servos_deg)
        self.goals_deg = self.get_servos_deg()

    def set_goal(self, joint: int, goal_deg: float) -> None:
        """Set the goal of the joint at index `joint`. As on a real servo, the set point restarts at its position."""
        self.goals_deg[..., joint] = goal_deg
        self._set_points_rad[0, ..., joint] = self._qpos[..., self._servo_index[joint]]

    def advance(self, periods: int = 1, indices: np.ndarray | None = None) -> None:
        """Simulate `periods` times `period_s`, in the simulations at `indices` or in all."""
        goals_rad, set_points_rad = np.radians(self.goals_deg), self._set_points_rad
        max_step_rad = np.radians(self.speeds_deg_s) * self.period_s * self._speed_factors
        substeps = round(self.period_s / self.model.opt.timestep)
        for _ in range(periods):
            set_points_rad[1:] = set_points_rad[:-1]
            set_points_rad[0] += np.minimum(np.maximum(goals_rad - set_points_rad[0], -max_step_rad), max_step_rad)
            np.add.reduce(self._lag_weights * set_points_rad, out=self._ctrl)
            self._batch.step(indices, substeps)

    def get_servos_deg(self) -> np.ndarray:
        """Return the joint angles [..., joints] at the servo shafts, without backlash or zero errors."""
        return np.degrees(self._qpos[..., self._servo_index])

    def _bind(self, name: str) -> np.ndarray:
        return self._batch.bind(name)[self._rows]

    def _repeat_per_copy(self, values: np.ndarray | Sequence) -> np.ndarray:
        return np.repeat(values, self._copies, axis=0)[self._rows]
