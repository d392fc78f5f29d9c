"""Conversion of normalized actions between joint ranges, so that data and weights survive rig file changes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..rig.gripper_spec import GripperSpec
from ..rig.model_spec import ModelRigSpec
from ..rig.spec import RigSpec
from ..store.episodes import Layout

Ranges = tuple[tuple[float, float], ...]
"""Per joint, the angles in degrees that the actions -1 and +1 command.

The actions of a rig with `model:` are relative, so its angles are offsets from the measured joint angle.
"""
MAX_RECALIBRATION_DEG = 8
"""A larger change of `offset_deg` means that the servo was remounted, unless `range_deg` shifted with it."""
RANGE_SHIFT_TOLERANCE_DEG = 0.5


class ActionCodec:
    """Converts actions [..., action_size] between the environment and the networks. The base class is the identity."""

    def encode(self, action: Tensor) -> Tensor:
        """Convert an environment `action` to a network input."""
        return action

    def decode(self, output: Tensor) -> Tensor:
        """Convert an actor's `output` to an environment action."""
        return output


class JointActionCodec(ActionCodec):
    """Rescales between the rig's current `ranges` and the `network_ranges` that the weights were trained with."""

    def __init__(self, ranges: Ranges, network_ranges: Ranges) -> None:
        self.ranges, self.network_ranges = ranges, network_ranges

    def encode(self, action: Tensor) -> Tensor:
        return rescale_actions(action, self.ranges, self.network_ranges)

    def decode(self, output: Tensor) -> Tensor:
        return rescale_actions(output, self.network_ranges, self.ranges).clamp(-1, 1)


def get_action_ranges(layout: Layout) -> Ranges:
    """Return the (low, high) bounds of each action dimension of `layout`."""
    return tuple(zip(layout.action_low, layout.action_high, strict=True))


def get_joint_ranges(rig: RigSpec) -> Ranges:
    """Return the `range_deg` of each joint of `rig`."""
    return tuple(joint.range_deg for joint in rig.joints)


def get_rig_action_ranges(rig: RigSpec) -> Ranges:
    """Return what the actions of `rig` span: a gripper's joint ranges, or -/+ `max_step_deg` with `model:`."""
    if isinstance(rig, ModelRigSpec):
        return ((-rig.max_step_deg, rig.max_step_deg),) * len(rig.joints)
    return get_joint_ranges(rig)


def replace_action_ranges(layout: Layout, ranges: Ranges) -> Layout:
    """Return a copy of `layout` with `ranges` as its action bounds."""
    low, high = zip(*ranges, strict=True)
    return layout.model_copy(update={"action_low": low, "action_high": high})


def rescale_actions(actions: Tensor, source: Ranges, target: Ranges) -> Tensor:
    """Rescale `actions` [..., joints] from `source` to `target` ranges, preserving the commanded angles.

    The result is not clipped: it exceeds [-1, 1] where `target` is narrower.
    """
    if source == target:
        return actions
    (low, high), (new_low, new_high) = torch.tensor(source).T, torch.tensor(target).T
    return (low + (actions + 1) / 2 * (high - low) - new_low) / (new_high - new_low) * 2 - 1


def compute_offset_changes_deg(source: RigSpec, target: RigSpec) -> list[float]:
    """Return, per joint, what to add to an angle under `source` to command the same servo position under `target`.

    The change is zero if `source` is a twin, whose joint angles are exact, and for a replaced or remounted servo.
    It is also zero with `model:`, because relative actions do not depend on offsets.
    """
    if isinstance(source, ModelRigSpec) or isinstance(target, ModelRigSpec):
        return [0.0] * len(source.joints)
    is_same_servo_set = not source.is_twin and target.identity in (source.identity, None)
    changes_deg = []
    for old, new in zip(source.joints, target.joints, strict=True):
        change_deg = new.offset_deg - old.offset_deg
        range_changes_deg = np.subtract(new.range_deg, old.range_deg)
        has_same_travel = np.abs(range_changes_deg - change_deg).max() <= RANGE_SHIFT_TOLERANCE_DEG
        is_same_servo = is_same_servo_set and (old.id, old.sign) == (new.id, new.sign)
        is_recalibrated = has_same_travel or abs(change_deg) <= MAX_RECALIBRATION_DEG
        changes_deg.append(change_deg if is_same_servo and is_recalibrated else 0.0)
    return changes_deg


def shift_ranges(ranges: Ranges, changes_deg: list[float]) -> Ranges:
    """Add each joint's entry of `changes_deg` to both ends of its entry of `ranges`."""
    return tuple((low + change, high + change) for (low, high), change in zip(ranges, changes_deg, strict=True))


def shift_offsets(rig: GripperSpec, changes_deg: list[float]) -> GripperSpec:
    """Add `changes_deg` to each joint's offset, range and home, so that every action commands the same servo tick."""
    updates = [
        {
            "offset_deg": joint.offset_deg + change_deg,
            "home_deg": joint.home_deg + change_deg,
            "range_deg": tuple(end_deg + change_deg for end_deg in joint.range_deg),
        }
        for joint, change_deg in zip(rig.joints, changes_deg, strict=True)
    ]
    return _update_joints(rig, updates)


def replace_joint_ranges(rig: RigSpec, ranges: Ranges) -> RigSpec:
    """Return `rig` with the action `ranges`, to interpret stored actions. With `model:`, they determine the speed.

    The result is not validated, so it must never drive servos.
    """
    if isinstance(rig, ModelRigSpec):
        if ranges == get_rig_action_ranges(rig):
            return rig
        motion = rig.motion.model_copy(update={"speed_deg_s": ranges[0][1] / rig.control_period_s})
        return rig.model_copy(update={"motion": motion})
    return _update_joints(rig, [{"range_deg": range_deg} for range_deg in ranges])


def _update_joints(rig: GripperSpec, updates: list[dict[str, Any]]) -> GripperSpec:
    update_iterator = iter(updates)
    fingers = []
    for finger in rig.fingers:
        joints = tuple(joint.model_copy(update=next(update_iterator)) for joint in finger.joints)
        fingers.append(finger.model_copy(update={"joints": joints}))
    return rig.model_copy(update={"fingers": tuple(fingers)})
