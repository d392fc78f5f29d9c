"""Loads and validates a flow's inputs: datasets, policies, initial weights and settings."""

import json
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from ...components.errors import UserError
from ...components.learning.dry_run import check_training
from ...components.learning.learner import check_memory_requirements
from ...components.learning.saving import SavedWeights, load_initial_weights
from ...components.nn.compute import check_device
from ...components.policy.policy import Policy, make_policy
from ...components.policy.td3 import resolve_discount
from ...components.settings import Settings
from ...components.store.dataset import Snapshot
from ...components.tasks.catalog import describe_offline_problem, inherit_encoding, make_problem
from ...components.tasks.compatibility import (
    check_data_compatible,
    check_model_compatible,
    check_policy_compatible,
    parse_stored_rig,
)
from ...components.tasks.problem import ProblemSpec
from ...components.trust import allow_imports
from ..parameters import Overrides
from ..presets import apply_overrides, flatten_settings, resolve_settings
from ..tracking.client import TrackingClient
from ..tracking.references import find_policy
from ..workspace import Workspace
from .rigs import check_single_rig

FIXED_SETTINGS_BY_TENSOR = {
    "actor.weights": ("td3.hidden", "td3.actor_norm", "td3.critic_norm", "td3.shaping", "td3.reward_scale"),
    "model.targets.scale": tuple(
        f"model.{name}"
        for name in ("members", "components", "mixture", "predicts", "by_finger", "tells_mirror", "hidden", "custom")
    ),
}
"""The settings that stored weights depend on, keyed by a tensor whose presence indicates those weights."""


def read_datasets(workspace: Workspace, names: Sequence[str], allow_synthetic: bool = False) -> list[Snapshot]:
    """Read each distinct dataset in `names`. Raise UserError for a synthetic one, unless `allow_synthetic`."""
    snapshots = [workspace.store.open(name).read() for name in dict.fromkeys(names)]
    for snapshot in snapshots:
        if snapshot.synthetic and not allow_synthetic:
            raise UserError(
                f"Dataset {snapshot.name!r} is synthetic, but this command requires real episodes. "
                "Only `griplab train-policy` learns from synthetic datasets."
            )
    return snapshots


def resolve_dataset_settings(
    preset: str, snapshot: Snapshot, task: str | None, *overrides: Overrides | None
) -> Settings:
    """Return the settings of `preset` for `task`, or else for the task of `snapshot`, on that dataset's latest rig."""
    rig = parse_stored_rig(snapshot.origins[snapshot.origin_index[-1]], snapshot.name)
    return resolve_settings(preset, task or snapshot.layout.task, *overrides, rig=rig)


def describe_common_problem(
    snapshots: Sequence[Snapshot], settings: Settings, problem: ProblemSpec | None = None, task: str | None = None
) -> ProblemSpec:
    """Return the problem of `snapshots`, and raise UserError if one of them is incompatible with it.

    If `problem` is None, it is `task` (by default the first dataset's task) on the first dataset's twin.
    """
    problem = problem or describe_offline_problem(snapshots[0], settings.task, settings.view, task)
    check_single_rig(snapshots)
    for snapshot in snapshots:
        check_data_compatible(snapshot, problem)
    return problem


def load_compatible_policy(tracker: TrackingClient, reference: str, problem: ProblemSpec) -> tuple[Policy, str]:
    """Return the policy of the run or file `reference`, adapted to the joint ranges of `problem`, and its name."""
    stored_policy = find_policy(tracker, reference)
    policy = stored_policy.load()
    check_policy_compatible(f"The policy of {stored_policy.name}", policy.problem.spec, problem)
    return policy.adapt_to(problem), stored_policy.name


def resolve_initial_weights(
    tracker: TrackingClient,
    problem: ProblemSpec,
    settings: Settings,
    overrides: Overrides | None,
    init: str | None,
    model: SavedWeights | None = None,
) -> tuple[Settings, SavedWeights | None]:
    """Load the weights of the policy `init`, with `model` replacing its world model.

    Returns:
        `settings` with the values that the weights depend on, and the weights (None without `init` and `model`).
        The run must use the weights' `problem`, which carries their encoding.

    Raises:
        UserError: The weights are incompatible with `problem`, or the user's `overrides` contradict them.
    """
    weights_by_source = {}
    if init:
        source, policy = f"The policy of {init}", find_policy(tracker, init).read_weights()
        check_policy_compatible(source, policy.problem, problem)
        if model:
            policy_tensors = {name: tensor for name, tensor in policy.tensors.items() if not name.startswith("model.")}
            policy = replace(policy, tensors=policy_tensors)
        weights_by_source[source] = policy
        settings = _inherit_settings(policy, source, settings, overrides)
        problem = inherit_encoding(policy.problem, problem)
    if model:
        check_model_compatible("The world model", model.problem, problem)
        weights_by_source["The world model"] = model
        problem = problem.model_copy(update={"model_encoding": inherit_encoding(model.problem, problem).encoding})
    tensors: dict[str, Tensor] = {}
    for source, saved in weights_by_source.items():
        # Load into a temporary policy, so that a shape mismatch is reported before the run starts.
        load_initial_weights(make_policy(make_problem(problem), settings, seed=0), saved, source)
        tensors |= saved.tensors
    return settings, SavedWeights(problem, settings, tensors) if weights_by_source else None


def _inherit_settings(saved: SavedWeights, source: str, settings: Settings, overrides: Overrides | None) -> Settings:
    saved_values = flatten_settings(
        saved.settings.model_dump() | {"model": saved.settings.model.resolve_for(saved.problem).model_dump()}
    )
    inherited = {
        key: saved_values[key]
        for tensor, keys in FIXED_SETTINGS_BY_TENSOR.items()
        if tensor in saved.tensors
        for key in keys
    }
    inherited["learner"] = saved_values["learner"]
    requested = flatten_settings(settings.model_dump())
    for key in flatten_settings(overrides or {}):
        if key in inherited and requested[key] != inherited[key]:
            raise UserError(
                f"{source} was trained with {key}={json.dumps(inherited[key])}, which cannot change. Omit this setting."
            )
    # The critics' values depend on the discount, so only an explicit override changes it, not a new episode length.
    if "td3.discount" not in flatten_settings(overrides or {}):
        inherited["td3.discount"] = resolve_discount(make_problem(saved.problem), saved.settings.td3)
    return apply_overrides(settings, inherited)


def validate_user_settings(
    settings: Settings, problem: ProblemSpec, model_updates: int | None = None, offline_steps: int = 0
) -> None:
    """Validate settings that the user specified, and trust the classes that they name."""
    allow_imports(settings.classes)
    validate_stored_settings(settings, problem, model_updates, offline_steps)


def validate_stored_settings(
    settings: Settings, problem: ProblemSpec, model_updates: int | None = None, offline_steps: int = 0
) -> None:
    """Check the device, the memory requirements and a training dry run that starts from `offline_steps` transitions."""
    check_device(settings.compute)
    check_memory_requirements(settings, model_updates)
    check_training(problem, settings, offline_steps)
