"""System identification of a planar gripper: its geometry from static marker poses, then its dynamics."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from ..rig.gripper_spec import GripperSpec, Symmetry
from ..rig.protocol import Picture
from . import gripper_priors, results
from .excitation import select_collision_free_action, select_excitation_action
from .gripper_priors import list_confounded_pairs, list_contact_priors, list_dynamics_priors, list_geometry_priors
from .identifier import ExcitationPolicy, Identifier
from .priors import apply_offsets
from .robust import compute_inlier_rms, subtract_mean_angle
from .solver import extract_stds, get_bounds, solve_least_squares
from .transitions import MarkerTransitions, compute_pose_residuals, compute_residuals, find_valid_link_poses

POSE_RESIDUAL_STD = np.array([0.3, 0.3, 0.7])
LARGE_ZERO_OFFSET = 1.5
"""In prior standard deviations. A larger zero offset of a fingertip's servo may indicate a displaced marker."""
MAX_MARKER_ERROR_MM = 25
"""The largest accepted distance between a measured marker and its nominal position during identification."""


class GripperIdentifier(Identifier[GripperSpec, MarkerTransitions]):
    """The parameters, residuals and excitation of a planar gripper."""

    joint_residual_std_deg = 1.0
    to_transitions = staticmethod(MarkerTransitions.from_episodes)
    expand_parameters = staticmethod(gripper_priors.expand_twin_parameters)
    list_priors = staticmethod(list_dynamics_priors)
    list_contact_priors = staticmethod(list_contact_priors)
    list_confounded_pairs = staticmethod(list_confounded_pairs)
    compute_residuals = staticmethod(compute_residuals)
    has_object_moved = staticmethod(results.has_object_moved)
    measure_accuracy = staticmethod(results.measure_twin_accuracy)
    find_valid_transitions = staticmethod(results.find_valid_transitions)

    def make_excitation_policy(
        self, twin: GripperSpec, rng: np.random.Generator, no_object: bool = False
    ) -> ExcitationPolicy:
        return partial(select_collision_free_action if no_object else select_excitation_action, twin, rng=rng)

    def compute_displacements(self, twin: GripperSpec, transitions: MarkerTransitions) -> np.ndarray:
        return transitions.compute_object_displacement(twin)

    def fit_geometry(
        self, rig: GripperSpec, transitions: MarkerTransitions
    ) -> tuple[GripperSpec, MarkerTransitions, dict[str, float]]:
        base, geometry_stds = fit_geometry(rig, transitions)
        return base, transitions[find_valid_link_poses(base, transitions)], geometry_stds

    def propose_restart(self, rig: GripperSpec, offsets: np.ndarray) -> np.ndarray | None:
        """Attribute large fingertip zeros to the markers, or return None if none is large.

        Both explain free motion equally well, and contacts make the cost too rough to move between them.
        """
        priors = list_dynamics_priors(rig)
        indices = {prior.name: index for index, prior in enumerate(priors)}
        pairs = [(indices[direction], indices[zero]) for direction, zero in list_confounded_pairs(rig)]
        if not (
            large_pairs := [(direction, zero) for direction, zero in pairs if abs(offsets[zero]) > LARGE_ZERO_OFFSET]
        ):
            return None
        restart = offsets.copy()
        restart[[indices[prior.name] for prior in list_contact_priors(rig)]] = 0  # These compensated for the zeros.
        for direction, _ in pairs:  # Marker directions are contact parameters too, but retain their estimates.
            restart[direction] = offsets[direction]
        for direction, zero in large_pairs:
            restart[direction] += offsets[zero] * priors[zero].std / priors[direction].std
            restart[zero] = 0
        return restart.clip(*get_bounds(priors))

    def build_fitted_rig(
        self, rig: GripperSpec, twin: GripperSpec, transitions: MarkerTransitions | None
    ) -> GripperSpec:
        symmetry = Symmetry() if transitions is None else results.detect_symmetry(twin, transitions)
        return results.build_fitted_rig(rig, twin, symmetry)

    def list_dimensions(self, rig: GripperSpec) -> dict[str, float]:
        values = {
            f"object centre {axis}, mm": position_mm
            for axis, position_mm in zip("xy", rig.object.centre_mm, strict=True)
        }
        for joint in rig.joints:
            values[f"link of servo {joint.id}, mm"] = joint.link_mm
            values[f"marker {joint.marker.id} along its link, mm"] = joint.marker.along_mm
            values[f"marker {joint.marker.id} across its link, mm"] = joint.marker.across_mm
            values[f"zero of servo {joint.id}, degrees"] = rig.get_motor(joint).zero_deg
        return values

    def write_picture(self, path: Path, twin: GripperSpec, observation: np.ndarray, picture: Picture | None) -> None:
        results.write_overlay(path, twin, observation.reshape(-1, 3), picture)


def fit_geometry(rig: GripperSpec, transitions: MarkerTransitions) -> tuple[GripperSpec, dict[str, float]]:
    """Fit the geometry and marker noise of `rig` to the poses in `transitions`. Return it and `geometry_stds`."""
    poses = np.concatenate([transitions.before[transitions.follows_reset], transitions.after])
    priors = list_geometry_priors(rig)

    def compute_scaled_pose_residuals(twins: Sequence[GripperSpec]) -> np.ndarray:
        return np.array([(compute_pose_residuals(twin, poses) / POSE_RESIDUAL_STD).ravel() for twin in twins])

    offsets, covariance, _ = solve_least_squares(
        rig, priors, compute_scaled_pose_residuals, max_evaluations=30, step_size=0.01
    )
    rig = apply_offsets(rig, priors, offsets)
    rig_values = rig.model_dump()
    rig_values["object"]["centre_mm"] = _estimate_center_mm(
        rig, poses if rig.object.is_hinged else transitions.before[transitions.follows_reset]
    )
    # Only the radial component of marker noise remains in the pose residuals.
    rig_values["twin"]["marker_noise_mm"] = compute_inlier_rms(
        np.linalg.norm(compute_pose_residuals(rig, poses)[..., :2], axis=-1)
    )
    rig_values["twin"]["marker_noise_deg"] = compute_inlier_rms(subtract_mean_angle(poses[:, : len(rig.fingers), 2]))
    return GripperSpec.model_validate(rig_values), extract_stds(priors, covariance)


def _estimate_center_mm(rig: GripperSpec, centered_poses: np.ndarray) -> list[float]:
    """Return the median object position in `centered_poses`, or the most plausible one if there are under three."""
    positions_mm = centered_poses[:, -1, :2]
    if len(positions_mm) >= 3:
        return np.median(positions_mm, axis=0).tolist()
    distances_mm = np.linalg.norm(positions_mm - rig.object.centre_mm, axis=1)
    if (distances_mm <= MAX_MARKER_ERROR_MM).any():
        return positions_mm[distances_mm.argmin()].tolist()
    return list(rig.object.centre_mm)
