"""Collision queries on a model's poses."""

from collections import Counter
from collections.abc import Sequence

import mujoco
import numpy as np

from ..errors import UserError
from .structure import apply_couplings, clip_to_limits

OVERLAP_TOLERANCE_M = 0.0002
OVERLAP_SAMPLES = 40
MAX_CONTACTS = 2000

BodyPair = tuple[int, int]


def silence_warnings(data: mujoco.MjData) -> None:
    """Set each warning's count to 1. MuJoCo prints a first warning, and logs it in the working directory."""
    data.warning.number[:] = 1


def find_overlaps(model: mujoco.MjModel, data: mujoco.MjData, qpos: np.ndarray) -> dict[BodyPair, float]:
    """Return the penetration depth in meters of each pair of bodies that overlap at `qpos`. It overwrites `data`."""
    data.qpos[:] = qpos
    mujoco.mj_kinematics(model, data)
    silence_warnings(data)
    mujoco.mj_collision(model, data)
    if data.ncon > MAX_CONTACTS or data.warning.number.max() > 1:
        raise UserError(f"Its shapes have over {MAX_CONTACTS:,} contacts at once. Check their sizes and margins.")
    overlaps: dict[BodyPair, float] = {}
    pairs = np.sort(model.geom_bodyid[data.contact.geom]).tolist()
    for (first, second), distance_m in zip(pairs, data.contact.dist.tolist(), strict=True):
        if distance_m < -OVERLAP_TOLERANCE_M:
            overlaps[first, second] = max(overlaps.get((first, second), 0), -distance_m)
    return overlaps


def get_joint_limits(model: mujoco.MjModel, joints: Sequence[int]) -> np.ndarray:
    """Return the limits [joints, 2] of the hinges `joints` in radians. An unlimited hinge gets one revolution."""
    return np.where(model.jnt_limited[list(joints), None], model.jnt_range[list(joints)], [-np.pi, np.pi])


def is_adjacent(model: mujoco.MjModel, pair: BodyPair) -> bool:
    """Return whether the bodies are connected through the joints of a single body."""
    first, second = model.body_weldid[list(pair)]
    return bool(
        (second and model.body_weldid[model.body_parentid[second]] == first)
        or (first and model.body_weldid[model.body_parentid[first]] == second)
    )


def find_permanent_overlaps(
    model: mujoco.MjModel, joints: Sequence[int], home_qpos: np.ndarray | None
) -> list[BodyPair]:
    """Return the pairs of bodies whose overlap at rest is a defect of their shapes, and not a collision.

    These are adjacent, or also overlap in most random poses of the hinges `joints`, or at `home_qpos`.
    """
    data, rng, qpos = mujoco.MjData(model), np.random.default_rng(0), clip_to_limits(model, model.qpos0)
    at_rest, counts = find_overlaps(model, data, qpos), Counter[BodyPair]()
    for _ in range(OVERLAP_SAMPLES if at_rest else 0):
        qpos[model.jnt_qposadr[list(joints)]] = rng.uniform(*get_joint_limits(model, joints).T)
        apply_couplings(model, qpos)
        counts.update(find_overlaps(model, data, qpos).keys())
    at_home = {} if home_qpos is None else find_overlaps(model, data, home_qpos)
    return sorted(
        pair
        for pair in at_rest
        if counts[pair] > OVERLAP_SAMPLES / 2 or (pair[0] and (pair in at_home or is_adjacent(model, pair)))
    )
