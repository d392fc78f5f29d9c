"""The path and timing of parking: the slow move to a resting pose that precedes a deliberate torque release."""

from collections.abc import Sequence

from ..model_spec import ModelRigSpec

type ParkingPath = Sequence[Sequence[float]]
"""Joint angles [poses, joints], from the home pose to the resting pose. Empty if the robot needs no parking."""

SLOW_SPEED_DEG_S = 30
PARKING_TIMEOUT_S = 1.0
"""Time for the joints to come to rest at each pose of the path."""


def get_slow_speed_deg_s(spec: ModelRigSpec) -> float:
    """Return the speed of parking, and of the first move after torque is enabled."""
    return min(SLOW_SPEED_DEG_S, spec.motion.speed_deg_s)


def compute_max_parking_s(spec: ModelRigSpec, path: ParkingPath) -> float:
    """Return an upper bound on the duration of parking along `path`."""
    max_travel_deg = max(joint.range_deg[1] - joint.range_deg[0] for joint in spec.joints)
    return len(path) * (max_travel_deg / get_slow_speed_deg_s(spec) + PARKING_TIMEOUT_S)
