"""Named presets of `Settings`, and the resolution of overrides by dotted key."""

from collections.abc import Mapping
from typing import Any

from ..components.config import validate_config
from ..components.errors import UserError, suggest_choice
from ..components.rig.model_spec import ModelRigSpec
from ..components.rig.spec import RigSpec
from ..components.settings import Settings
from ..components.store.manifest import GYM_PREFIX
from .parameters import Overrides

NO_MODEL: Overrides = {"model.updates_per_step": 0, "imagination.share": 0, "look_ahead.candidates": 0}

WIDE_MPC_SEARCH: Overrides = {"look_ahead.candidates": 64, "look_ahead.outcomes": "members"}

PAPER_TD3: Overrides = {
    "view": "markers",
    "exploration.warmup_steps": 2,
    "exploration.warmup_episodes": 500,
    "exploration.noise": 0.15,
    "replay.capacity": 20_000,
    "replay.new_goal_share": 0,
    "replay.mirror": False,
    "td3.hidden": (128, 64, 32),
    "td3.actor_norm": "batch",
    "td3.critic_norm": "none",
    "td3.batch_size": 32,
    "td3.actor_learning_rate": 1e-4,
    "td3.critic_learning_rate": 1e-3,
    "td3.discount": 0.99,
    "td3.reward_scale": 1,
    "td3.tau": 0.005,
    "td3.policy_delay": 2,
    "td3.target_noise": 0.2,
    "td3.shaping": False,
    "td3.averaging": 0,
    "td3.saturation_penalty": 0,
}

PAPER_MODEL: Overrides = {
    "td3.updates_per_step": 5,
    "model.updates_per_step": 1,
    "model.members": 5,
    "model.components": 3,
    "model.mixture": "per_dimension",
    "model.predicts": "absolute",
    "model.by_finger": False,
    "model.tells_mirror": False,
    "model.hidden": (32, 32, 32),
    "model.batch_size": 32,
    "model.learning_rate": 1e-3,
    "model.weight_decay": 0,
    "model.mean_error_weight": 0,
    "model.averaging": 0,
    "imagination.share": 1,
    "imagination.after_steps": 0,
    "imagination.real_first": 0.1,
    "imagination.rollouts_per_step": 20 * 32,
    "imagination.steps_at_once": 1,
    "imagination.length": 1,
    "imagination.noise": 0,
    "imagination.capacity": 40_000,
    "imagination.average_members": True,
    "look_ahead.candidates": 0,
}

PRESETS: dict[str, Overrides] = {
    "dyna": {},
    "twin-first": {
        "practice.rounds": 4,
        "replay.mirror": False,  # No real rig is exactly symmetric, and simulated transitions are cheap.
        "model.tells_mirror": False,
        **WIDE_MPC_SEARCH,
        "look_ahead.curiosity": 0,
        "look_ahead.trust": 1,
        "td3.hidden": (128, 128, 128),
        "td3.averaging": 0.95,
        "td3.target_noise": 0.2,
        "model.updates_per_step": 8,
        "model.averaging": 0.97,
    },
    "td3": {**NO_MODEL, "exploration.noise": 0.3},
    "paper-mbrl": {**PAPER_TD3, **PAPER_MODEL},
    "paper-mfrl": {**PAPER_TD3, **NO_MODEL, "td3.updates_per_step": 15},
}
TASK_OVERRIDES: dict[tuple[str, str], Overrides] = {
    ("paper-mbrl", "valve"): {"exploration.warmup_episodes": 100},
    ("twin-first", "cube"): {
        "exploration.warmup_steps": 20,
        "practice.rounds": 3,
        "practice.turns": 600,
        "practice.doubt": 5,  # Grasping is more sensitive than pushing, so it needs wider domain randomization.
        "practice.capacity": 10_000,
        "look_ahead.trust": 0,  # After this much simulation training, MPC only exploits model errors.
    },
    # The cube moves from the first step, so rollouts help immediately, but those from 50 steps earlier are stale.
    ("dyna", "cube"): {"imagination.after_steps": 0, "imagination.capacity": 1500},
    # Without engineered features, the world model needs more capacity, and TD3 needs more rollout transitions.
    ("dyna", GYM_PREFIX): {
        "model.hidden": (128, 128, 128),
        "model.updates_per_step": 6,
        "model.weight_decay": 0.05,
        "model.mean_error_weight": 10,
        "imagination.share": 0.9,
        "imagination.rollouts_per_step": 300,
        "imagination.noise": 0.25,
        "look_ahead.depth": 3,
        "look_ahead.trust": None,
        **WIDE_MPC_SEARCH,
        "exploration.noise": 0.25,
    },
}
MODEL_RIG_LEARNER: Overrides = {
    "td3.hidden": (128, 128),
    "td3.updates_per_step": 16,
    "td3.discount": 0.93,
    "td3.return_steps": 3,
    "exploration.warmup_steps": 320,
}
MODEL_RIG_OVERRIDES: dict[str, Overrides] = {
    "twin-first": {
        **MODEL_RIG_LEARNER,
        **NO_MODEL,  # Simulated steps are so cheap that a learned model only slows training.
        "td3.averaging": 0.8,
        "replay.new_goal_share": 0.15,
        "practice.rounds": 2,
        "practice.turns": 1000,
        "practice.steps_per_turn": 100,
        "practice.capacity": 100_000,
        "practice.share": 0.97,
        "practice.prefetch": True,
    },
    "dyna": {**MODEL_RIG_LEARNER, "model.hidden": (128, 128)},
    "td3": MODEL_RIG_LEARNER,
}
"""They replace TASK_OVERRIDES on a rig with `model:`, whose steps are ten times shorter than the gripper's."""
MODEL_RIG_TASKS = ("turn", "push")
MODEL_RIG_STEPS = {"twin-first": 640, "dyna": 5000, "td3": 20_000}
DEFAULT_STEPS = {("twin-first", "cube"): 60, ("dyna", "valve"): 1200, ("dyna", "cube"): 300, ("td3", "cube"): 500}

OFFLINE_REGULARIZATION: Overrides = {
    "td3.imitation": 0.1,
    "imagination.disagreement_penalty": 0.3,
    "imagination.after_steps": 0,
}
"""Offline regularization. Without new data to correct it, the policy would exploit out-of-distribution actions."""


def resolve_settings(preset: str, task: str, *overrides: Overrides | None, rig: RigSpec | None = None) -> Settings:
    """Return the settings of `preset` for `task` on `rig`, or on its default rig. Later `overrides` take precedence."""
    if preset not in PRESETS:
        raise UserError(f"Unknown preset {preset!r}. {suggest_choice(preset, PRESETS)}")
    task_overrides = TASK_OVERRIDES.get((preset, GYM_PREFIX if task.startswith(GYM_PREFIX) else task))
    if _has_model(task, rig):
        task_overrides = MODEL_RIG_OVERRIDES.get(preset)
    return apply_overrides(Settings(), PRESETS[preset], task_overrides, *overrides)


def select_default_preset(rig: RigSpec | None, overrides: Overrides | None = None) -> str:
    """Return dyna for a gripper's twin or a custom learner, which use only real steps, and otherwise twin-first."""
    has_rig_to_identify = rig and (isinstance(rig, ModelRigSpec) or not rig.is_twin)
    return "twin-first" if has_rig_to_identify and not (overrides or {}).get("learner") else "dyna"


def _has_model(task: str, rig: RigSpec | None) -> bool:
    return isinstance(rig, ModelRigSpec) if rig else task in MODEL_RIG_TASKS


def get_default_budget(preset: str, task: str, rig: RigSpec | None = None) -> dict[str, Any]:
    """Return the default length of a run, as `{"steps": count}` or `{"episodes": count}`."""
    if preset.startswith("paper-"):  # The lengths of the paper's learning curves.
        return {"episodes": 4000 if task == "cube" else 1000}
    if _has_model(task, rig):
        return {"steps": MODEL_RIG_STEPS[preset]}
    fallback_steps = 10_000 if task.startswith(GYM_PREFIX) else 240 if preset == "twin-first" else 2500
    return {"steps": DEFAULT_STEPS.get((preset, task), fallback_steps)}


def apply_overrides(settings: Settings, *overrides: Overrides | None) -> Settings:
    """Return `settings` with `overrides` applied in order. Raise UserError for an unknown key or an invalid value."""
    values = flatten_settings(settings.model_dump())
    for layer in overrides:
        for key, value in flatten_settings(layer or {}).items():
            if key not in values:
                candidates = [known_key for known_key in values if key in known_key.split(".")] or values
                raise UserError(f"Unknown setting {key!r}. {suggest_choice(key, candidates)}")
            values[key] = value
    tree: dict[str, Any] = {}
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        (tree.setdefault(section, {}) if section else tree)[name] = value
    return validate_config(Settings, tree, "Settings")


def apply_allowed_overrides(settings: Settings, overrides: Overrides | None, *prefixes: str) -> Settings:
    """Apply `overrides`, and raise UserError for a key outside `prefixes`, which the calling flow would ignore."""
    updated_settings = apply_overrides(settings, overrides)
    for key in flatten_settings(overrides or {}):
        if not key.startswith(prefixes):
            allowed = ", ".join(prefix + "*" * prefix.endswith(".") for prefix in prefixes)
            raise UserError(f"The setting {key} has no effect here. This command accepts only {allowed}.")
    return updated_settings


def flatten_settings(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten the nested mapping `tree` to dotted keys."""
    flat_values: dict[str, Any] = {}
    for key, value in tree.items():
        flat_values |= (
            flatten_settings(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
        )
    return flat_values
