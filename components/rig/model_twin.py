"""The digital twin of a rig with `model:`: the simulator behind the driver interface, with measurement noise."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.spatial.transform import Rotation

from ..simulation.simulator import MAX_THREADS
from .hardware.wiring import HINGE_START_RANGE_DEG
from .model_simulator import ModelSimulator
from .model_spec import WORKSPACE_RADIUS_MM, ModelRigSpec
from .protocol import JointReading, do_nothing

SETTLING_PERIODS = 2
MAX_OBJECT_DISTANCE_MM = 1.5 * WORKSPACE_RADIUS_MM
"""A reset returns a free object that lies farther than this from its rest position."""


class ModelTwin:
    """The `Rig` that simulates `spec`."""

    def __init__(self, spec: ModelRigSpec) -> None:
        self.spec = spec
        self.simulator = ModelSimulator(spec)
        self._rng = np.random.default_rng(0)

    def reset(self, seed: int | None = None) -> JointReading:
        """Return to the home pose. A hinge gets a random angle; a free object stays where it lies, without `seed`."""
        simulator, spec = self.simulator, self.spec
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        old_pose, new_pose = simulator.get_object_pose(), _sample_object_poses(simulator, self._rng)
        travel_deg = np.abs(simulator.get_servos_deg() - simulator.home_deg).max()
        if spec.object.is_hinged:
            travel_deg += abs(new_pose[0] - old_pose[0])
        elif seed is None and np.linalg.norm((old_pose - simulator.rest_pose)[:3]) < MAX_OBJECT_DISTANCE_MM:
            new_pose = old_pose
        _start_episode(simulator, new_pose)
        return self._take_reading(travel_deg / spec.motion.speed_deg_s + SETTLING_PERIODS * spec.control_period_s)

    def move(self, goals_deg: np.ndarray, meanwhile: Callable[[], None] = do_nothing) -> JointReading:
        meanwhile()
        self.simulator.stream(goals_deg)
        return self._take_reading(self.spec.control_period_s)

    def health(self) -> dict[str, float]:
        return {}

    def close(self) -> None:
        pass

    def _take_reading(self, duration_s: float) -> JointReading:
        sensors = {"servo_load": self.simulator.get_loads()}
        return JointReading(*_measure(self.simulator, self._rng), float(duration_s), sensors)


class BatchedModelTwin:
    """Vectorized twins for domain randomization: one for each of `specs`, which are variants of one rig."""

    def __init__(self, specs: Sequence[ModelRigSpec], rng: np.random.Generator, max_threads: int = MAX_THREADS) -> None:
        self.simulator, self._rng = ModelSimulator(specs, max_threads=max_threads), rng

    def reset(self) -> np.ndarray:
        """Start an episode in every twin, and return the observations [twins, observation]."""
        _start_episode(self.simulator, _sample_object_poses(self.simulator, self._rng))
        return self._observe()

    def move(self, goals_deg: np.ndarray, active: np.ndarray) -> np.ndarray:
        """Stream `goals_deg` [twins, joints] to the twins in the mask `active`, and return all observations."""
        self.simulator.stream(goals_deg, np.flatnonzero(active))
        return self._observe()

    def get_sensors(self) -> dict[str, np.ndarray]:
        """Return the sensors of `JointReading`, each [twins, joints]."""
        return {"servo_load": self.simulator.get_loads()}

    def _observe(self) -> np.ndarray:
        joints_deg, object_pose = _measure(self.simulator, self._rng)
        return np.hstack([joints_deg, self.simulator.goals_deg, object_pose])


def _sample_object_poses(simulator: ModelSimulator, rng: np.random.Generator) -> np.ndarray:
    """Sample a hinge's initial angle, or a free object's position in the workspace and its heading."""
    shape, rest_pose = simulator.goals_deg.shape[:-1], simulator.rest_pose
    if simulator.spec.object.is_hinged:
        return rng.uniform(-HINGE_START_RANGE_DEG, HINGE_START_RANGE_DEG, (*shape, 1))
    distances_mm = WORKSPACE_RADIUS_MM * np.sqrt(rng.random((*shape, 1)))
    bearings, headings = rng.uniform(-np.pi, np.pi, (2, *shape, 1))
    shifts_mm = distances_mm * np.concatenate([np.cos(bearings), np.sin(bearings), 0 * bearings], axis=-1)
    orientations = Rotation.from_rotvec(headings * [0, 0, 1]) * Rotation.from_quat(rest_pose[3:], scalar_first=True)
    return np.concatenate([rest_pose[:3] + shifts_mm, orientations.as_quat(scalar_first=True)], axis=-1)


def _start_episode(simulator: ModelSimulator, object_pose: np.ndarray) -> None:
    simulator.set_state(simulator.home_deg, object_pose)
    for _ in range(SETTLING_PERIODS):
        simulator.stream(simulator.home_deg)


def _measure(simulator: ModelSimulator, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the joint angles and the object's pose, with noise."""
    joints_deg, object_pose, twin = simulator.get_servos_deg(), simulator.get_object_pose(), simulator.spec.twin
    pose_stds = [twin.joint_noise_deg] if simulator.spec.object.is_hinged else [twin.object_noise_mm] * 3 + [0] * 4
    return rng.normal(joints_deg, twin.joint_noise_deg), rng.normal(object_pose, pose_stds)
