"""The flows `train-offline` and `train-policy`, which run the training pipeline on stored datasets only."""

import math
from collections.abc import Sequence
from typing import Literal

from ..components.errors import UserError
from ..components.learning.saving import SavedWeights
from ..components.learning.training import Budget
from ..components.settings import Settings
from ..components.store.dataset import Snapshot
from ..components.trust import allow_imports
from .engine.flow import Work, flow
from .parameters import TrainOfflineParameters, TrainPolicyParameters
from .presets import NO_MODEL, OFFLINE_REGULARIZATION, apply_overrides
from .steps.inputs import (
    describe_common_problem,
    read_datasets,
    resolve_dataset_settings,
    resolve_initial_weights,
    validate_stored_settings,
)
from .steps.plan import TrainingJob, TrainingPlan, count_offline_iterations, count_steps
from .steps.results import PolicyResult
from .steps.rigs import select_single_rig
from .tracking.artifacts import fetch_weights
from .tracking.client import TrackingClient
from .tracking.references import find_policy
from .train import start_training
from .workspace import Workspace


@flow(TrainOfflineParameters)
def train_offline(parameters: TrainOfflineParameters) -> Work[PolicyResult]:
    workspace = Workspace(parameters.workspace)
    datasets = [select_single_rig(workspace, snapshot) for snapshot in read_datasets(workspace, parameters.datasets)]
    tracker = TrackingClient(workspace)
    settings = _resolve_offline_settings(parameters, datasets)
    job = _plan_offline_training("train-offline", parameters, tracker, datasets, settings)
    return lambda: start_training(job)


@flow(TrainPolicyParameters)
def train_policy(parameters: TrainPolicyParameters) -> Work[PolicyResult]:
    workspace = Workspace(parameters.workspace)
    snapshots = read_datasets(workspace, parameters.datasets, allow_synthetic=True)
    datasets = [select_single_rig(workspace, snapshot) for snapshot in snapshots]
    tracker = TrackingClient(workspace)
    model_run = tracker.repository.find_run(parameters.model) if parameters.model else None
    weights = fetch_weights(tracker, model_run, "world model") if model_run else None
    model_overrides = (
        {"model": weights.settings.model.resolve_for(weights.problem).model_dump()} if weights else NO_MODEL
    )
    # Applied last: the world model is frozen or absent, so the user's model settings have no effect.
    settings = apply_overrides(_resolve_offline_settings(parameters, datasets), model_overrides)
    job = _plan_offline_training(
        "train-policy", parameters, tracker, datasets, settings, weights, model=model_run and model_run.info.run_name
    )
    return lambda: start_training(job)


def _resolve_offline_settings(
    parameters: TrainOfflineParameters | TrainPolicyParameters, datasets: Sequence[Snapshot]
) -> Settings:
    settings = resolve_dataset_settings(
        parameters.preset, datasets[0], parameters.task, OFFLINE_REGULARIZATION, parameters.settings
    )
    allow_imports(settings.classes)
    return settings


def _plan_offline_training(
    stage: Literal["train-offline", "train-policy"],
    parameters: TrainOfflineParameters | TrainPolicyParameters,
    tracker: TrackingClient,
    datasets: Sequence[Snapshot],
    settings: Settings,
    model_weights: SavedWeights | None = None,
    **run_params: object,
) -> TrainingJob:
    problem = describe_common_problem(datasets, settings, task=parameters.task)
    validate_stored_settings(settings, problem, offline_steps=count_steps(datasets))
    if settings.practice.rounds:
        raise UserError(
            f"practice.rounds is {settings.practice.rounds}, but simulation training needs a rig to identify. "
            "Use `griplab train TASK --rig RIG --data NAME --steps 0`."
        )
    settings, weights = resolve_initial_weights(
        tracker, problem, settings, parameters.settings, parameters.init, model_weights
    )
    init_name = parameters.init and find_policy(tracker, parameters.init).name
    if parameters.updates:
        iterations = math.ceil(parameters.updates / settings.td3.updates_per_step)
    else:
        iterations = count_offline_iterations(datasets)
    plan = TrainingPlan(
        stage=stage,
        preset=parameters.preset,
        problem=problem,
        settings=settings,
        budget=Budget(first_turns=iterations),
        seed=parameters.seed,
    )
    return TrainingJob(tracker, plan, datasets, weights, {"init": init_name, **run_params})
