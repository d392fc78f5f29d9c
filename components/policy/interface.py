"""The metadata that lets a program outside griplab build a policy's inputs and apply its actions."""

from typing import Any

from ..rig.gripper_spec import GripperSpec
from ..tasks.problem import ProblemSpec


def describe_interface(spec: ProblemSpec) -> dict[str, Any]:
    """Return the task, input sizes and action bounds of `spec`, and the order of its rig's markers and joints."""
    keys = {"task", "observation_size", "goal_size", "action_low", "action_high"}
    metadata, rig = spec.layout.model_dump(mode="json", include=keys), spec.rig
    if rig is None:
        return metadata
    metadata["servo_ids"] = [joint.id for joint in rig.joints]
    if isinstance(rig, GripperSpec):
        return metadata | {"marker_ids": list(rig.marker_ids)}
    return metadata | {
        "relative_actions": True,
        "joint_names": rig.joint_names,
        "joint_low_deg": [joint.range_deg[0] for joint in rig.joints],
        "joint_high_deg": [joint.range_deg[1] for joint in rig.joints],
        "home_deg": [joint.home_deg for joint in rig.joints],
        "control_period_s": rig.control_period_s,
    }
