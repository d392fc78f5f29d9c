"""Limits the goals that are streamed to a rig with `model:`. The servo process imports it, so it avoids NumPy."""

from collections.abc import Sequence

from .model_spec import ModelRigSpec


def limit_streamed_goals(spec: ModelRigSpec, goals_deg: Sequence[float], joints_deg: Sequence[float]) -> list[float]:
    """Clip `goals_deg` to within `max_step_deg` of the measured `joints_deg`, then to each joint's `range_deg`."""
    limited_deg = []
    for joint, goal_deg, angle_deg in zip(spec.joints, goals_deg, joints_deg, strict=True):
        reachable_deg = min(max(goal_deg, angle_deg - spec.max_step_deg), angle_deg + spec.max_step_deg)
        limited_deg.append(min(max(reachable_deg, joint.range_deg[0]), joint.range_deg[1]))
    return limited_deg
