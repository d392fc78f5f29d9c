"""System identification of any rig: fit its parameters to one-step prediction errors, and sample the posterior."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Protocol, Self

import numpy as np

from ..rig.protocol import Picture
from ..rig.spec import RigSpec
from ..store.episodes import Episodes
from .accuracy import TwinAccuracy
from .priors import ParameterPrior, apply_offsets
from .solver import estimate_posterior_stds, get_bounds, solve_least_squares

MIN_TRANSITIONS = 20
MAX_TRANSITIONS = 400
"""Only the latest transitions are used. Older ones add run time and describe the rig before any drift."""
OBJECT_RESIDUAL_STD, OBJECT_RESIDUAL_RELATIVE_STD = 0.7, 0.05
"""The expected object residual of a good fit: a constant in mm or degrees, plus a fraction of the displacement."""
POORLY_IDENTIFIED_STD_RATIO = 0.7
"""A parameter is poorly identified if its posterior standard deviation exceeds this fraction of its prior one."""
CHAOTIC_STEP_SIZE = 0.4
"""The finite-difference step for chaotic contacts, in prior standard deviations."""
HOLDOUT_INTERVAL = 5
"""One transition in this many is held out to measure the accuracy of a fit."""

ExcitationPolicy = Callable[[np.ndarray], np.ndarray]
"""Maps the observations of one episode, in order, to actions."""


class TransitionBatch(Protocol):
    """Task-independent transitions of one rig, in chronological order."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: np.ndarray | slice) -> Self: ...


class Identifier[S: RigSpec, T: TransitionBatch](ABC):
    """Identifies rigs of the class `S`. A subclass defines their parameters, residuals and excitation."""

    joint_residual_std_deg: float
    """The expected joint residual of a good fit."""
    holdout_length = 1
    """The number of consecutive transitions that are held out together."""

    @abstractmethod
    def make_excitation_policy(self, twin: S, rng: np.random.Generator, no_object: bool = False) -> ExcitationPolicy:
        """Return a policy for one episode whose actions are informative, as predicted by `twin`."""

    @abstractmethod
    def to_transitions(self, episodes: Episodes, rig: S) -> T:
        """Convert `episodes`, whose actions are normalized for `rig`."""

    @abstractmethod
    def expand_parameters(self, rig: S) -> S:
        """Return the twin of `rig` with every identifiable parameter explicit."""

    @abstractmethod
    def list_priors(self, rig: S) -> list[ParameterPrior]:
        """Return the priors of the parameters that one-step errors identify. Checkpoints depend on their order."""

    @abstractmethod
    def list_contact_priors(self, rig: S) -> list[ParameterPrior]:
        """Return the priors of the parameters that only contacts with the object identify."""

    @abstractmethod
    def compute_residuals(self, twins: Sequence[S], transitions: T) -> np.ndarray:
        """Return the one-step errors [twins, transitions, joints + object], in degrees and millimeters."""

    @abstractmethod
    def compute_displacements(self, twin: S, transitions: T) -> np.ndarray:
        """Return the object's displacement [transitions, object], in the columns of its residuals."""

    @abstractmethod
    def has_object_moved(self, twin: S, transitions: T) -> bool:
        """Return whether the object's displacement in `transitions` exceeds measurement noise."""

    @abstractmethod
    def measure_accuracy(self, twin: S, transitions: T, selected: np.ndarray | None = None) -> TwinAccuracy:
        """Evaluate `twin` on the mask `selected` of `transitions`, or on all without measurement outliers."""

    @abstractmethod
    def build_fitted_rig(self, rig: S, twin: S, transitions: T | None) -> S:
        """Return `rig` with the parameters of `twin`, and the same identity, connection and limits.

        `transitions` is None if the object was removed.
        """

    @abstractmethod
    def list_dimensions(self, rig: S) -> dict[str, float]:
        """Return the lengths in millimeters and the zeros in degrees that a fit may change, by description."""

    @abstractmethod
    def write_picture(self, path: Path, twin: S, observation: np.ndarray, picture: Picture | None) -> None:
        """Draw `twin` at `observation`, over the camera's `picture` if possible, and write the image to `path`."""

    @abstractmethod
    def find_valid_transitions(self, twin: S, transitions: T) -> np.ndarray:
        """Return a mask of the `transitions` without measurement outliers."""

    def fit_geometry(self, rig: S, transitions: T) -> tuple[S, T, dict[str, float]]:
        """Fit what static poses identify. Return the rig, the transitions without outliers, and `geometry_stds`."""
        return rig, transitions[self.find_valid_transitions(rig, transitions)], {}

    def estimate_initial_offsets(self, rig: S, transitions: T) -> np.ndarray:
        """Return the normalized offsets that the solver starts from without a warm start."""
        return np.zeros(len(self.list_priors(rig)))

    def has_chaotic_contacts(self, rig: S) -> bool:
        """Return whether the robot strikes its object, so that a tiny change of a parameter can change a whole step."""
        return False

    def list_confounded_pairs(self, rig: S) -> list[tuple[str, str]]:
        """Return pairs of parameter names in which the second is poorly identified whenever the first is."""
        return []

    def propose_restart(self, rig: S, offsets: np.ndarray) -> np.ndarray | None:
        """Return a second starting point if the solution `offsets` may be a local minimum."""
        return None

    def identify(
        self, rig: S, transitions: T, max_evaluations: int, initial_offsets: np.ndarray | None = None
    ) -> ParameterPosterior[S, T]:
        """Identify the geometry and the dynamics of `rig` from `transitions`.

        Args:
            rig: The prior mean.
            transitions: Measured transitions in chronological order. The last MAX_TRANSITIONS are used.
            max_evaluations: The limit on residual evaluations of each solve, excluding those for Jacobians.
            initial_offsets: A warm start: the `normalized_offsets` of an earlier posterior for the same `rig`.
        """
        base, transitions, geometry_stds = self.fit_geometry(
            self.expand_parameters(rig), transitions[-MAX_TRANSITIONS:]
        )
        residual_function = partial(self.compute_scaled_residuals, transitions=transitions)
        solve = partial(solve_least_squares, base, self.list_priors(base), residual_function, max_evaluations)
        if self.has_chaotic_contacts(base):
            solve = partial(solve, step_size=CHAOTIC_STEP_SIZE, is_chaotic=True)
        has_warm_start = initial_offsets is not None and initial_offsets.any()
        solution = solve(initial_offsets if has_warm_start else self.estimate_initial_offsets(base, transitions))
        if (restart := self.propose_restart(base, solution.normalized_offsets)) is not None:
            solution = min(solution, solve(restart), key=lambda candidate: candidate.cost)
        return ParameterPosterior(
            self, base, solution.normalized_offsets, solution.covariance, transitions, geometry_stds
        )

    def compute_scaled_residuals(self, twins: Sequence[S], transitions: T) -> np.ndarray:
        """Return the one-step residuals [twins, residuals], in units of their expected standard deviation."""
        residuals, joint_count = self.compute_residuals(twins, transitions), len(twins[0].joints)
        displacement = np.abs(self.compute_displacements(twins[0], transitions)).max(axis=1, keepdims=True)
        residuals[..., :joint_count] /= self.joint_residual_std_deg
        residuals[..., joint_count:] /= OBJECT_RESIDUAL_STD + OBJECT_RESIDUAL_RELATIVE_STD * displacement
        return residuals.reshape(len(twins), -1)

    def select_held_out(self, transition_count: int) -> np.ndarray:
        """Return the mask of the transitions to hold out."""
        length = min(self.holdout_length, transition_count // HOLDOUT_INTERVAL)
        return np.arange(transition_count) // length % HOLDOUT_INTERVAL == HOLDOUT_INTERVAL - 1

    def find_largest_changes(self, rig: S, twin: S, count: int = 8) -> dict[str, tuple[float, float]]:
        """Return (value in `rig`, value in `twin`) for the `count` of `list_dimensions` that differ most."""
        nominal, identified = self.list_dimensions(rig), self.list_dimensions(twin)
        names = sorted(nominal, key=lambda name: -abs(identified[name] - nominal[name]))[:count]
        return {name: (nominal[name], identified[name]) for name in names}


@dataclass(frozen=True)
class ParameterPosterior[S: RigSpec, T: TransitionBatch]:
    """A Gaussian posterior over the twin's parameters, in the order of `identifier.list_priors`."""

    identifier: Identifier[S, T]
    base: S
    """The rig with the identified geometry and the prior dynamics."""
    normalized_offsets: np.ndarray
    """[parameters]: the posterior mean, relative to `base` in prior standard deviations."""
    covariance: np.ndarray
    """[parameters, parameters], of `normalized_offsets`."""
    transitions: T
    """The transitions that `normalized_offsets` was fitted to."""
    geometry_stds: dict[str, float]
    """The posterior standard deviation of each geometry parameter, as a fraction of its prior one."""

    @property
    def twin(self) -> S:
        """The maximum a posteriori twin."""
        return apply_offsets(self.base, self.identifier.list_priors(self.base), self.normalized_offsets)

    @cached_property
    def poorly_identified(self) -> list[str]:
        """The names of the poorly identified parameters. Computing them costs two Jacobians."""
        identifier, base = self.identifier, self.base
        residual_function = partial(identifier.compute_scaled_residuals, transitions=self.transitions)
        priors = identifier.list_priors(base)
        stds = self.geometry_stds | estimate_posterior_stds(base, priors, residual_function, self.normalized_offsets)
        names = {name for name, std in stds.items() if std > POORLY_IDENTIFIED_STD_RATIO}
        if not identifier.has_object_moved(base, self.transitions):
            names |= {prior.name for prior in identifier.list_contact_priors(base)}
        names |= {second for first, second in identifier.list_confounded_pairs(base) if first in names}
        return [name for name in stds if name in names]

    def sample_twins(self, count: int, posterior_std_scale: float, rng: np.random.Generator) -> list[S]:
        """Sample `count` twins from the posterior, with its covariance multiplied by `posterior_std_scale**2`."""
        samples = rng.multivariate_normal(
            self.normalized_offsets, self.covariance * posterior_std_scale**2, count, method="cholesky"
        )
        priors = self.identifier.list_priors(self.base)
        return [apply_offsets(self.base, priors, sample.clip(*get_bounds(priors))) for sample in samples]
