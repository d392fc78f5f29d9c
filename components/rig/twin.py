"""The digital twin: the simulator behind the driver interface, with camera noise and servo quantization."""

from collections.abc import Callable, Sequence

import numpy as np

from ..angles import wrap_deg
from .gripper_spec import GripperSpec
from .protocol import Reading, do_nothing
from .servo_models import PERIOD_S
from .simulator import PlanarSimulator


class Twin:
    """The `Rig` that simulates `spec`."""

    def __init__(self, spec: GripperSpec) -> None:
        self.spec = spec
        self.simulator = PlanarSimulator(spec)
        self._rng = np.random.default_rng(0)

    def reset(self, seed: int | None = None) -> Reading:
        motion, simulator = self.spec.motion, self.simulator
        travel_s = simulator.move_to(simulator.home_deg, motion.home_timeout_s, 0)
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        _start_episode(simulator, None if seed is None else self._rng)
        return self._take_reading(travel_s + motion.home_rest_s)

    def move(self, goals_deg: np.ndarray, meanwhile: Callable[[], None] = do_nothing) -> Reading:
        meanwhile()
        return self._take_reading(
            self.simulator.move_to(goals_deg, self.spec.motion.timeout_s, self.spec.motion.settle_s)
        )

    def health(self) -> dict[str, float]:
        return {}

    def close(self) -> None:
        pass

    def _take_reading(self, duration_s: np.ndarray) -> Reading:
        return Reading(_measure_markers(self.simulator, self._rng), float(duration_s), _read_sensors(self.simulator))


class BatchedTwin:
    """Vectorized twins for domain randomization: `copies` of each of `specs`, which are variants of one rig."""

    def __init__(self, specs: Sequence[GripperSpec], copies: int, rng: np.random.Generator) -> None:
        self.simulator, self._rng = PlanarSimulator(specs, copies), rng

    def reset(self) -> np.ndarray:
        """Start an episode in every twin, and return the marker poses [twins, markers, 3]."""
        _start_episode(self.simulator, self._rng)
        return _measure_markers(self.simulator, self._rng)

    def get_sensors(self) -> dict[str, np.ndarray]:
        """Return the sensors of `Reading`, each [twins, joints]."""
        return _read_sensors(self.simulator)

    def move(self, goals_deg: np.ndarray, active: np.ndarray) -> np.ndarray:
        """Move the twins in the mask `active` to `goals_deg` [twins, joints], and return all marker poses."""
        motion = self.simulator.spec.motion
        self.simulator.move_to(goals_deg, motion.timeout_s, motion.settle_s, active)
        return _measure_markers(self.simulator, self._rng)


def _start_episode(simulator: PlanarSimulator, rng: np.random.Generator | None) -> None:
    """Reset a tethered object or, with `rng`, sample a new angle for a hinged one. Then let the rig settle."""
    if not simulator.spec.object.is_hinged:
        simulator.reset_tethered_object()
    elif rng:
        angles_deg = rng.uniform(-180, 180, simulator.goals_deg.shape[:-1])
        simulator.set_state(simulator.home_deg, np.multiply.outer(angles_deg, [0, 0, 1]))
    simulator.advance(round(simulator.spec.motion.home_rest_s / PERIOD_S))


def _read_sensors(simulator: PlanarSimulator) -> dict[str, np.ndarray]:
    return {"servo_deg": simulator.quantize_to_ticks(simulator.get_servos_deg()), "servo_load": simulator.get_loads()}


def _measure_markers(simulator: PlanarSimulator, rng: np.random.Generator) -> np.ndarray:
    markers, twin = simulator.get_markers(), simulator.spec.twin
    markers += rng.normal(size=markers.shape) * [twin.marker_noise_mm, twin.marker_noise_mm, twin.marker_noise_deg]
    markers[..., 2] = wrap_deg(markers[..., 2])
    return markers
