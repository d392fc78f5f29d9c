"""System identification of a rig with `model:`, from its joint angles and its object's pose."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from pathlib import Path

import numpy as np
from PIL import Image

from ..rig.model_rendering import render_rig
from ..rig.model_spec import MAX_CONTACT_OFFSET_MM, MAX_FACTOR, JointPhysics, ModelPhysics, ModelRigSpec
from ..rig.protocol import Picture
from .accuracy import TwinAccuracy, is_motion_significant
from .identifier import ExcitationPolicy, Identifier
from .model_excitation import ModelExcitation
from .model_geometry import compute_distance_residuals
from .model_transitions import JointTransitions, compute_residuals, exceeds_noise
from .priors import KeyPath, ParameterPrior, apply_offsets, round_floats
from .solver import solve_least_squares

SHARED_JOINT_LOG_STDS = {
    "gain_factor": 0.7,
    "damping_factor": 0.7,
    "torque_factor": 0.5,
    "inertia_factor": 0.7,
    "friction_deg": 1.0,
}
"""Each of these four tables holds the standard deviations of log-normal factors. At 0.7, a factor of 4 is two stds."""
PER_JOINT_LOG_STDS = {"gain_factor": 0.3, "damping_factor": 0.3, "friction_deg": 0.5}
HINGE_LOG_STDS = {"object_damping_factor": 0.7, "object_friction_factor": 1.5}
FREE_BODY_LOG_STDS = {"object_friction_factor": 0.5, "object_mass_factor": 0.5}
ZERO_STD_DEG, BASE_SHIFT_STD_MM, BASE_ROTATION_STD_DEG, CONTACT_OFFSET_STD_MM = 3.0, 8.0, 2.0, 1.0
TYPICAL_DELAY_S, TYPICAL_FRICTION_DEG = 0.02, 0.4
"""The prior means of two parameters that every servo has, and that a model omits."""
GEOMETRY_KEYS = {"zero_deg", "base_shift_mm", "base_rotation_deg"}
STAGE_MAX_EVALUATIONS = 10
MAX_DURATION_RATIO = 1.5
"""A longer control period followed a late goal, and the twin would predict it wrongly."""


class ModelIdentifier(Identifier[ModelRigSpec, JointTransitions]):
    """The parameters, residuals and excitation of a rig with `model:`."""

    joint_residual_std_deg = 0.3
    holdout_length = 20
    to_transitions = staticmethod(JointTransitions.from_episodes)
    compute_residuals = staticmethod(compute_residuals)

    def make_excitation_policy(
        self, twin: ModelRigSpec, rng: np.random.Generator, no_object: bool = False
    ) -> ExcitationPolicy:
        return ModelExcitation(twin, rng).select_action

    def expand_parameters(self, rig: ModelRigSpec) -> ModelRigSpec:
        joints = {name: rig.twin.joints.get(name, JointPhysics()) for name in rig.joint_names}
        joints = {
            name: joint.model_copy(update={"friction_deg": joint.friction_deg or TYPICAL_FRICTION_DEG})
            for name, joint in joints.items()
        }
        twin = rig.twin.model_copy(update={"joints": joints, "delay_s": rig.twin.delay_s or TYPICAL_DELAY_S})
        return rig.as_twin().model_copy(update={"twin": twin})

    def list_priors(self, rig: ModelRigSpec) -> list[ParameterPrior]:
        def get_keys(key: str, *joint_names: str) -> tuple[KeyPath, ...]:
            return tuple(("twin", "joints", name, key) for name in joint_names)

        priors = [
            _make_factor_prior(f"joints' {key}", get_keys(key, *rig.joint_names), std)
            for key, std in SHARED_JOINT_LOG_STDS.items()
        ]
        priors.append(ParameterPrior("delay_s", (("twin", "delay_s"),), TYPICAL_DELAY_S, "delay"))
        for name in rig.joint_names:
            priors.append(ParameterPrior(f"{name} zero_deg", get_keys("zero_deg", name), ZERO_STD_DEG, "zero"))
            priors += [
                _make_factor_prior(f"{name} {key}", get_keys(key, name), std) for key, std in PER_JOINT_LOG_STDS.items()
            ]
        return priors + self.list_contact_priors(rig)

    def list_contact_priors(self, rig: ModelRigSpec) -> list[ParameterPrior]:
        priors = [
            ParameterPrior(f"{key} {axis}", (("twin", key, column),), std)
            for key, std in (("base_shift_mm", BASE_SHIFT_STD_MM), ("base_rotation_deg", BASE_ROTATION_STD_DEG))
            for column, axis in enumerate("xyz")
        ]
        key, limits_mm = "contact_offset_mm", (-MAX_CONTACT_OFFSET_MM, MAX_CONTACT_OFFSET_MM)
        priors.append(ParameterPrior(key, (("twin", key),), CONTACT_OFFSET_STD_MM, limits=limits_mm))
        log_stds = {"contact_friction_factor": 0.7} | (HINGE_LOG_STDS if rig.object.is_hinged else FREE_BODY_LOG_STDS)
        return priors + [_make_factor_prior(key, (("twin", key),), std) for key, std in log_stds.items()]

    def estimate_initial_offsets(self, rig: ModelRigSpec, transitions: JointTransitions) -> np.ndarray:
        """Fit the geometry to distances from the object, then the servos to the joints' motion."""
        priors = self.list_priors(rig)
        is_geometric = np.array([bool(GEOMETRY_KEYS & set(prior.keys[0])) for prior in priors])
        is_shared = np.array([len(prior.keys) > 1 or prior.transform == "delay" for prior in priors]) & ~is_geometric
        offsets = np.zeros(len(priors))

        def compute_joint_residuals(twins: Sequence[ModelRigSpec]) -> np.ndarray:
            residuals = compute_residuals(twins, transitions)[..., : len(rig.joints)]
            return residuals.reshape(len(twins), -1) / self.joint_residual_std_deg

        compute_gaps = partial(compute_distance_residuals, transitions=transitions)
        for mask, residual_function in ((is_geometric, compute_gaps), (is_shared, compute_joint_residuals)):
            twin, stage_priors = apply_offsets(rig, priors, offsets), list(compress(priors, mask))
            offsets[mask] = solve_least_squares(twin, stage_priors, residual_function, STAGE_MAX_EVALUATIONS)[0]
        return offsets

    def has_chaotic_contacts(self, rig: ModelRigSpec) -> bool:
        return not rig.object.is_hinged

    def find_valid_transitions(self, twin: ModelRigSpec, transitions: JointTransitions) -> np.ndarray:
        usual_duration_s = max(twin.control_period_s, float(np.median(transitions.durations_s)))
        return transitions.durations_s <= MAX_DURATION_RATIO * usual_duration_s

    def compute_displacements(self, twin: ModelRigSpec, transitions: JointTransitions) -> np.ndarray:
        return transitions.displacements

    def has_object_moved(self, twin: ModelRigSpec, transitions: JointTransitions) -> bool:
        return is_motion_significant(transitions.is_displaced)

    def measure_accuracy(
        self, twin: ModelRigSpec, transitions: JointTransitions, selected: np.ndarray | None = None
    ) -> TwinAccuracy:
        residuals, displacements = compute_residuals([twin], transitions)[0], transitions.displacements
        selected = self.find_valid_transitions(twin, transitions) if selected is None else selected
        object_moved = self.has_object_moved(twin, transitions)
        accuracy = TwinAccuracy.from_residuals(residuals[selected], displacements[selected], object_moved)
        # The object rests in most steps, where the measurement noise is motion that no twin explains.
        predictions = displacements + residuals[:, len(twin.joints) :]
        if (moving := selected & (transitions.is_displaced | exceeds_noise(predictions))).any():
            explained = TwinAccuracy.from_residuals(residuals[moving], displacements[moving], object_moved).explained
            return replace(accuracy, explained=explained)
        return accuracy

    def build_fitted_rig(
        self, rig: ModelRigSpec, twin: ModelRigSpec, transitions: JointTransitions | None
    ) -> ModelRigSpec:
        return rig.model_copy(update={"twin": ModelPhysics.model_validate(round_floats(twin.twin.model_dump()))})

    def list_dimensions(self, rig: ModelRigSpec) -> dict[str, float]:
        values = {f"base shift {axis}, mm": shift for axis, shift in zip("xyz", rig.twin.base_shift_mm, strict=True)}
        for name in rig.joint_names:
            values[f"zero of {name}, degrees"] = rig.twin.joints.get(name, JointPhysics()).zero_deg
        return values

    def write_picture(self, path: Path, twin: ModelRigSpec, observation: np.ndarray, picture: Picture | None) -> None:
        Image.fromarray(render_rig(twin, observation)).save(path)


def _make_factor_prior(name: str, keys: tuple[KeyPath, ...], log_std: float) -> ParameterPrior:
    return ParameterPrior(name, keys, log_std, "factor", limits=(1 / MAX_FACTOR, MAX_FACTOR))
