"""Validate the parameters of `resume`, and select the MLflow run in which training continues."""

import logging
import shlex
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from mlflow.entities import Run as RunRecord

from ...components.errors import UserError
from ...components.learning.saving import SavedWeights
from ...components.learning.training import Budget
from ...components.policy.policy import make_policy
from ...components.store.dataset import Snapshot
from ...components.tasks.catalog import describe_problem, get_backend, inherit_encoding, make_problem
from ...components.tasks.compatibility import (
    Difference,
    find_geometry_difference,
    find_identity_difference,
    find_motion_difference,
)
from ..parameters import ResumeParameters
from ..tracking.backup import IMPORTED_TAG
from ..tracking.client import TrackingClient
from ..tracking.dataset_names import get_dataset_name
from ..tracking.run import TrackedRun
from ..workspace import Workspace
from .checkpoints import CheckpointStore
from .fits import compute_rig_file_digest
from .inputs import validate_stored_settings
from .plan import (
    PLAN_FILE,
    TrainingJob,
    TrainingPlan,
    add_prior_twin,
    count_steps,
    resolve_rig_reference,
    start_training_run,
    validate_budget,
)
from .recording import validate_output_dataset

logger = logging.getLogger("griplab")


def plan_resume(
    workspace: Workspace, record: RunRecord, parameters: ResumeParameters
) -> tuple[TrainingPlan, list[Snapshot], Difference | None]:
    """Apply `parameters` to the saved plan of the run `record`.

    Returns:
        The plan, its input datasets, and the change in the rig's `motion` settings, if one invalidates the run's
        transitions. In that case there are no datasets, and `plan_restart` applies.

    Raises:
        UserError: The run cannot be resumed with these parameters.
    """
    run_name, is_finished = record.info.run_name, record.info.status == "FINISHED"
    plan, motion_change = _load_plan(workspace, record), None
    if parameters.rig:
        plan, motion_change = _replace_rig_file(plan, run_name, parameters.rig)
    elif IMPORTED_TAG in record.data.tags and get_backend(plan.problem) == "hardware":
        raise UserError(f"Run {run_name} was imported from another workspace. Pass --rig with a rig file or demo.")
    if plan.stage != "train" and (is_finished or parameters.steps):
        data_options = [argument for dataset in plan.data for argument in ("--data", dataset.name)]
        command = shlex.join(["griplab", "train", plan.problem.layout.task, "--init", run_name, *data_options])
        raise UserError(f"Run {run_name} is offline and cannot collect steps. To continue from its policy: {command}")
    if is_finished and not parameters.steps:
        raise UserError(f"Run {run_name} has finished. To continue: griplab resume {shlex.quote(run_name)} --steps N")

    if motion_change:
        budget = (
            Budget(steps=parameters.steps) if parameters.steps else plan.budget.model_copy(update={"first_turns": 1})
        )
        validate_budget(budget, plan.settings, plan.problem, [])
        validate_stored_settings(plan.settings, plan.problem)
        return plan.model_copy(update={"budget": budget}), [], motion_change

    collected_steps = _count_collected_steps(workspace, plan, record)
    datasets = [dataset.read(workspace) for dataset in plan.data]
    if parameters.steps:
        budget = Budget(steps=collected_steps + parameters.steps, first_turns=plan.budget.first_turns)
        validate_budget(budget, plan.settings, plan.problem, datasets)
        plan = plan.model_copy(update={"budget": budget})
    validate_stored_settings(plan.settings, plan.problem, offline_steps=count_steps(datasets))
    return plan, datasets, None


def plan_restart(
    tracker: TrackingClient, record: RunRecord, plan: TrainingPlan, motion_change: Difference
) -> TrainingJob:
    """Return a job that starts from the policy of the run `record` and the rig's latest fit, without transitions."""
    logger.warning(
        "A new run continues from the weights of %s. Its transitions no longer match the rig's dynamics, since %s.",
        record.info.run_name,
        motion_change,
    )
    if plan.twin:
        plan = add_prior_twin(tracker.workspace, plan)
    weights = None
    if checkpoint := CheckpointStore(tracker.workspace, record.info.run_id).read():
        tensor_names = make_policy(make_problem(plan.problem), plan.settings, plan.seed).state_dict()
        weights = SavedWeights(plan.problem, plan.settings, {name: checkpoint.tensors[name] for name in tensor_names})
    return TrainingJob(tracker, plan, [], weights, {"init": record.info.run_name})


def continue_run(
    tracker: TrackingClient, record: RunRecord, plan: TrainingPlan, has_more_steps: bool
) -> AbstractContextManager[TrackedRun]:
    """Reopen the run `record`, or start a copy of it if it must not change."""
    if _is_run_immutable(tracker, record, has_more_steps):
        return _branch_run(tracker, record, plan)
    return tracker.lifecycle.reopen_run(record)


def _load_plan(workspace: Workspace, record: RunRecord) -> TrainingPlan:
    run_name, stage = record.info.run_name, record.data.tags.get("stage")
    path = workspace.get_run_directory(record.info.run_id) / PLAN_FILE
    if stage in ("evaluate", "promote"):
        raise UserError(f"Run {run_name} is an evaluation. To continue it, repeat the same `griplab {stage}` command.")
    if not path.exists():
        raise UserError(
            f"Run {run_name} cannot be resumed: it has no {PLAN_FILE}. Only runs of train, train-offline or "
            "train-policy that were started in this workspace have one."
        )
    return TrainingPlan.load(path)


def _replace_rig_file(plan: TrainingPlan, run_name: str, rig_file: str) -> tuple[TrainingPlan, Difference | None]:
    """Return `plan` with a new file of the same rig, and the change in `motion`. The encoding is preserved."""
    old = plan.problem
    new = describe_problem(old.layout.task, rig_file, old.rules, old.view)
    if not (old.rig and new.rig and get_backend(old) == get_backend(new) == "hardware"):
        raise UserError("--rig applies only to a run on hardware, and must name a hardware rig file. Omit it.")
    if difference := find_identity_difference(old.rig, new.rig) or find_geometry_difference(old.rig, new.rig):
        raise UserError(
            f"Run {run_name} is incompatible with this rig: {difference}. "
            f"For another rig, start a new run with --init {shlex.quote(run_name)}."
        )
    updates: dict[str, Any] = {
        "problem": inherit_encoding(old, new),
        "settings": plan.settings.model_copy(update={"model": plan.settings.model.resolve_for(old)}),
        "rig_file": resolve_rig_reference(rig_file),
    }
    if plan.twin:
        is_edited = compute_rig_file_digest(old.rig) != compute_rig_file_digest(new.rig)
        updates["twin"] = new.rig.as_twin() if is_edited else plan.twin.model_copy(update={"motion": new.rig.motion})
    return plan.model_copy(update=updates), find_motion_difference(old.rig, new.rig)


def _count_collected_steps(workspace: Workspace, plan: TrainingPlan, record: RunRecord) -> int:
    """Read the whole dataset of the run, so that a corrupt or missing one is rejected before the run reopens."""
    if plan.budget.is_offline:
        return 0
    dataset_name = get_dataset_name(workspace, record)
    if dataset_name not in workspace.store.list_names():
        raise UserError(
            f"Run {record.info.run_name} cannot be resumed without its dataset {dataset_name!r}, which is missing from "
            f"{workspace.datasets_directory}. Restore it from a backup, or start a new run."
        )
    validate_output_dataset(workspace, dataset_name, plan.problem)
    snapshot = workspace.store.open(dataset_name).read_all()
    return snapshot.episodes.steps if snapshot else 0


def _is_run_immutable(tracker: TrackingClient, record: RunRecord, has_more_steps: bool) -> bool:
    """The registry refers to the score of a registered policy, and a report to the budget of a study's cell."""
    model_versions = tracker.client.search_model_versions(f"run_id = '{record.info.run_id}'")
    return bool(model_versions) or (has_more_steps and "mlflow.parentRunId" in record.data.tags)


@contextmanager
def _branch_run(tracker: TrackingClient, record: RunRecord, plan: TrainingPlan) -> Iterator[TrackedRun]:
    """Start a new run with copies of the checkpoint and dataset of the run `record`."""
    workspace, store = tracker.workspace, tracker.workspace.store
    with start_training_run(tracker, plan, init=record.info.run_name) as run:
        if fallback_preset := record.data.tags.get("went_on_as"):
            run.set_tags({"went_on_as": fallback_preset})
        CheckpointStore(workspace, record.info.run_id).copy_to(CheckpointStore(workspace, run.id))
        if (dataset_name := get_dataset_name(workspace, record)) in store.list_names():
            with store.create_atomically(run.dataset_name, plan.problem.layout) as dataset:
                source = store.get_directory(dataset_name)
                shutil.copytree(source, dataset.path, ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True)
        yield run
