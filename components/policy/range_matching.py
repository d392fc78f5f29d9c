"""Preserves a loaded policy's joint angles in a Gymnasium environment whose rig has different joint ranges.

A normalized action does not identify its joint ranges, so the environment is identified by the observation.
"""

import numpy as np

from ..errors import UserError
from ..tasks.action_codec import Ranges, get_action_ranges
from ..tasks.compatibility import check_model_compatible
from ..tasks.env import OPEN_ENVIRONMENTS
from ..tasks.problem import ProblemSpec
from .policy import Policy


def match_environment_ranges(policy: Policy, rig: ProblemSpec | None = None) -> Policy:
    """Adapt `policy` to the ranges of `rig` or, if None, of the environment that produced each observation."""
    if policy.problem.spec.rig is None:
        return policy
    matcher = _RangeMatcher(policy, rig)
    matcher.default_policy.select_for_observation = matcher.select_policy
    return matcher.default_policy


class _RangeMatcher:
    """Caches one adapted policy per set of joint ranges."""

    def __init__(self, trained_policy: Policy, rig: ProblemSpec | None) -> None:
        self._trained_policy, self._is_fixed = trained_policy, rig is not None
        self.default_policy = trained_policy.adapt_to(rig) if rig else trained_policy
        self._default_ranges = get_action_ranges(self.default_policy.problem.layout)
        self._policies = {self._default_ranges: self.default_policy}

    def select_policy(self, observation: np.ndarray) -> Policy:
        """Return the policy for the source of `observation`.

        Raise UserError if its ranges are ambiguous or conflict.
        """
        layout = self._trained_policy.problem.layout
        observation_size = layout.observation_size
        environments = [env for env in OPEN_ENVIRONMENTS if env.problem.layout.observation_size == observation_size]
        source_environments = [env for env in environments if env.has_observed(observation)]
        specs = {self._get_ranges(env.problem.spec): env.problem.spec for env in source_environments or environments}
        if self._is_fixed and (not source_environments or self._default_ranges in specs):
            return self.default_policy
        if set(specs) <= {self._default_ranges}:
            return self.default_policy
        if self._is_fixed or not source_environments or len(specs) > 1:
            conflicting_spec = next(spec for ranges, spec in specs.items() if ranges != self._default_ranges)
            raise UserError(self._describe_mismatch(conflicting_spec))
        [(ranges, spec)] = specs.items()
        if ranges not in self._policies:
            check_model_compatible("The policy", self._trained_policy.problem.spec, spec)
            self._policies[ranges] = self._trained_policy.adapt_to(spec)
        return self._policies[ranges]

    def _get_ranges(self, spec: ProblemSpec) -> Ranges:
        """Return the ranges of `spec` in the trained rig's joint angles, which accounts for a remeasured offset."""
        trained_policy = self._trained_policy.problem
        if spec.layout.action_size != trained_policy.layout.action_size:
            return get_action_ranges(spec.layout)
        return get_action_ranges(trained_policy.adapt_action_ranges(spec).layout)

    def _describe_mismatch(self, spec: ProblemSpec) -> str:
        cause = (
            "load_policy was called with a different rig"
            if self._is_fixed
            else 'the observation is not the latest info["measurement"] of exactly one open environment'
        )
        return (
            f"The policy's actions map to the ranges {self._default_ranges}, but an open environment has the "
            f"ranges {get_action_ranges(spec.layout)} or different offsets, and {cause}. "
            "Pass the environment's rig to load_policy as rig=."
        )
