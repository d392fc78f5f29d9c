"""Excitation of a rig with `model:`: its fingertips sweep through the object, clear of the table and of each other.

Actions are selected kinematically, in a few milliseconds, so that they never delay a control period.
"""

from collections.abc import Iterator
from itertools import count

import numpy as np
import torch

from ..rig.clearance import ClearanceChecker
from ..rig.model_kinematics import ModelKinematics
from ..rig.model_spec import ModelRigSpec

CANDIDATE_NOISE_STDS = np.geomspace(0.25, 3, 24)
"""Of the candidate actions, in the order of trial. Avoiding a collision may lead away from the targets."""
DAMPING_RATIO = 0.2
"""Of the damped least-squares inverse kinematics, relative to the Jacobian's largest singular value."""
CLEARANCE_MM = 15.0
"""From the robot to the table and to itself. A model that was calibrated by hand is easily off by 10 mm."""
ORBIT_STEPS = (8, 18)
"""The range of the period of a fingertip's orbit beside a hinged object."""
TARGET_STEPS = (6, 14)
"""The range of the number of steps for which a fingertip pursues one target around a free object."""
MIN_AMPLITUDE, MAX_AMPLITUDE = 0.3, 3
"""Clipped to 1. Smaller actions separate dry friction from damping, and larger ones reveal the torque limit."""
APPROACH_AMPLITUDES = ((2, 4), (0.25, 1))
"""Distances in object radii, and the amplitudes there. A fast fingertip would knock a free object out of reach."""
PATH_FRACTIONS = (1.0, 0.5)
"""The points along a step that are checked for clearance."""


class ModelExcitation:
    """Steers each fingertip of `twin` along a random path around the object, for one episode."""

    def __init__(self, twin: ModelRigSpec, rng: np.random.Generator) -> None:
        self._kinematics, self._rng = ModelKinematics(twin), rng
        self._checker = ClearanceChecker(twin, CLEARANCE_MM)
        generate_offsets = _generate_orbits if twin.object.is_hinged else _generate_strokes
        self._offsets = generate_offsets(self._kinematics, rng)

    def select_action(self, observation: np.ndarray) -> np.ndarray:
        """Return a noisy action [joints] toward the targets that keeps the clearance, or else the safest one."""
        kinematics = self._kinematics
        joints_deg, _, object_pose = kinematics.split_observation(torch.tensor(observation, dtype=torch.float32))
        center_mm = kinematics.object_center_mm if kinematics.spec.object.is_hinged else object_pose[:3]
        offsets = torch.tensor(next(self._offsets), dtype=torch.float32)
        targets_mm = center_mm + kinematics.object_radius_mm * offsets @ kinematics.object_axes.T
        amplitude = min(self._rng.uniform(MIN_AMPLITUDE, MAX_AMPLITUDE), 1)
        if not kinematics.spec.object.is_hinged:
            distance_mm = (kinematics.compute_fingertips_mm(joints_deg) - center_mm).norm(dim=-1).min()
            amplitude *= float(np.interp(distance_mm / kinematics.object_radius_mm, *APPROACH_AMPLITUDES))
        noise = self._rng.normal(size=(len(CANDIDATE_NOISE_STDS), len(joints_deg))) * CANDIDATE_NOISE_STDS[:, None]
        actions = amplitude * (self._solve_inverse_kinematics(joints_deg, targets_mm) + noise).clip(-1, 1)
        goals_deg = kinematics.to_goals_deg(torch.tensor(actions, dtype=torch.float32), joints_deg)
        safest_action, least_violation_mm = np.zeros(len(joints_deg)), np.inf
        if not self._checker.compute_violation_mm(joints_deg.numpy()):
            least_violation_mm = np.finfo(float).tiny  # Holding still is safe.
        for action, goal_deg in zip(actions, goals_deg, strict=True):
            path_deg = (joints_deg.lerp(goal_deg, fraction).numpy() for fraction in PATH_FRACTIONS)
            if not (violation_mm := sum(map(self._checker.compute_violation_mm, path_deg))):
                return action
            if violation_mm < least_violation_mm:
                safest_action, least_violation_mm = action, violation_mm
        return safest_action

    def _solve_inverse_kinematics(self, joints_deg: torch.Tensor, targets_mm: torch.Tensor) -> np.ndarray:
        """Return the action [joints] that moves the fingertips toward `targets_mm`, clipped to [-1, 1]."""
        steps_deg = self._kinematics.spec.max_step_deg * torch.eye(len(joints_deg))
        tips_mm = self._kinematics.compute_fingertips_mm(torch.vstack([joints_deg, joints_deg + steps_deg]))
        jacobian = (tips_mm[1:] - tips_mm[0]).flatten(1).double().numpy()
        errors_mm, gram = (targets_mm - tips_mm[0]).flatten().double().numpy(), jacobian @ jacobian.T
        damping = DAMPING_RATIO**2 * np.linalg.norm(gram, 2) + 1e-9
        return np.linalg.solve(gram + damping * np.eye(len(gram)), jacobian @ errors_mm).clip(-1, 1)


def _generate_orbits(kinematics: ModelKinematics, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield targets [fingertips, 3] on ellipses that sweep a hinged object in one direction and return outside it.

    Targets are in the object's frame, in multiples of its radius. Each ellipse is on its fingertip's side.
    """
    tip_count, home_tips_mm = kinematics.fingertip_count, kinematics.compute_fingertips_mm(kinematics.home_deg)
    x_mm, y_mm, _ = ((home_tips_mm - kinematics.object_center_mm) @ kinematics.object_axes).numpy().T
    sweep = rng.choice([-1, 1]) * np.pi / max(tip_count, 3)
    start_phases, periods = rng.uniform(0, 2 * np.pi, tip_count), rng.uniform(*ORBIT_STEPS, tip_count)
    inner_radii, heights = rng.uniform(0.5, 0.9, tip_count), rng.uniform(-0.4, 0.1, tip_count)
    for step in count():
        phases = start_phases + 2 * np.pi * step / periods
        radii = inner_radii + np.maximum(-np.cos(phases), 0)
        yield _to_cartesian(radii, np.arctan2(y_mm, x_mm) + sweep * np.sin(phases), heights)


def _generate_strokes(kinematics: ModelKinematics, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield random targets around a free object, as `_generate_orbits` does. Moving between them pushes it."""
    tip_count = kinematics.fingertip_count
    while True:
        radii, heights = rng.uniform(1.5, 2.5, tip_count), rng.uniform(-0.2, 0.3, tip_count)
        yield from [_to_cartesian(radii, rng.uniform(-np.pi, np.pi, tip_count), heights)] * rng.integers(*TARGET_STEPS)


def _to_cartesian(radii: np.ndarray, bearings: np.ndarray, heights: np.ndarray) -> np.ndarray:
    return np.column_stack([radii * np.cos(bearings), radii * np.sin(bearings), heights])
