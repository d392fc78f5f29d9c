"""Excitation: selects actions that are informative for system identification."""

from dataclasses import replace

import numpy as np
import torch

from ..rig.gripper_spec import GripperSpec
from ..rig.kinematics import Kinematics
from .results import mask_object_poses, remove_object
from .transitions import MarkerTransitions, compute_joints_deg, predict_markers

CANDIDATE_COUNT = 48
RANDOM_ACTION_PROBABILITY = 0.25
CLEARANCE_MM = 15
"""The minimum gap between the fingers. An uncalibrated rig file may be off by half of it for each finger."""
DEFLECTION_TOLERANCE_DEG = 1.0


def select_excitation_action(twin: GripperSpec, observation: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the random action [joints] that displaces the object most in `twin`, as contacts identify its shape.

    `observation` holds the current marker poses. With RANDOM_ACTION_PROBABILITY, the action is uniformly random.
    """
    actions, transitions = _sample_candidates(twin, observation, rng)
    if rng.random() < RANDOM_ACTION_PROBABILITY:
        return actions[0]
    predicted = replace(transitions, after=predict_markers([twin], transitions.before, transitions.goals_deg)[0])
    return actions[np.linalg.norm(predicted.compute_object_displacement(twin), axis=1).argmax()]


def select_collision_free_action(twin: GripperSpec, observation: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a random action [joints] that keeps the fingers CLEARANCE_MM apart, for a rig without its object."""
    actions, transitions = _sample_candidates(twin, observation, rng)
    twin, transitions = remove_object(twin), mask_object_poses(transitions)
    inflated_fingers = (
        finger.model_copy(
            update={"width_mm": finger.width_mm + CLEARANCE_MM, "tip_width_mm": finger.widths_mm[-1] + CLEARANCE_MM}
        )
        for finger in twin.fingers
    )
    final_markers = predict_markers(
        [twin, twin.model_copy(update={"fingers": tuple(inflated_fingers)})], transitions.before, transitions.goals_deg
    )
    deflection_deg = np.abs(np.subtract(*compute_joints_deg(twin, final_markers))).max(axis=1)
    return actions[deflection_deg.clip(DEFLECTION_TOLERANCE_DEG).argmin()]


def _sample_candidates(
    twin: GripperSpec, observation: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, MarkerTransitions]:
    """Return uniform actions [candidates, joints], and their transitions with `after` as a placeholder."""
    actions = rng.uniform(-1, 1, (CANDIDATE_COUNT, len(twin.joints)))
    before = np.tile(observation.reshape(-1, 3), (CANDIDATE_COUNT, 1, 1))
    goals_deg = Kinematics(twin).to_goals_deg(torch.as_tensor(actions)).numpy()
    return actions, MarkerTransitions(before, goals_deg, before, np.zeros(CANDIDATE_COUNT, dtype=bool))
