"""Validate the parameters of a training run and resolve them into a plan, which is saved for `resume`."""

import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ...components.config import Config, validate_config
from ...components.errors import UserError
from ...components.files import write_atomically
from ...components.learning.saving import SavedWeights
from ...components.learning.training import Budget
from ...components.rig.spec import RigSpec, StoredRig
from ...components.settings import Settings, migrate_settings
from ...components.store.dataset import Snapshot
from ...components.store.disk import translate_disk_errors
from ...components.store.manifest import GYM_PREFIX
from ...components.store.numbering import find_consecutive_ranges, format_numbers
from ...components.tasks.catalog import DEMO, TWIN, describe_problem, make_problem
from ...components.tasks.problem import ProblemSpec
from ..parameters import TrainParameters
from ..presets import OFFLINE_REGULARIZATION, get_default_budget, resolve_settings, select_default_preset
from ..tracking.client import TrackingClient
from ..tracking.references import find_policy
from ..tracking.run import TrackedRun
from ..workspace import Workspace
from .fits import FitSource, select_prior
from .inputs import (
    describe_common_problem,
    read_datasets,
    resolve_initial_weights,
    validate_stored_settings,
    validate_user_settings,
)
from .rigs import select_single_rig
from .run_context import start_run

FORMAT_VERSION = 4
PLAN_FILE = "plan.json"
MIN_OFFLINE_ITERATIONS = 500
MAX_INITIAL_ITERATIONS = 3000

logger = logging.getLogger("griplab")


class InputDataset(Config):
    """A reference to the episodes of a dataset that a run started from."""

    name: str
    spans: list[tuple[int, int]]
    """Half-open ranges of episode numbers."""
    digest: str

    @staticmethod
    def from_snapshot(snapshot: Snapshot) -> InputDataset:
        """Return a reference to the episodes of `snapshot`."""
        spans = [(int(span.start), int(span.stop)) for span in find_consecutive_ranges(snapshot.numbers)]
        return InputDataset(name=snapshot.name, spans=spans, digest=snapshot.digest)

    def read(self, workspace: Workspace) -> Snapshot:
        """Read the episodes from `workspace`, skipping lost ones. Raise UserError if they have changed."""
        dataset = workspace.store.open(self.name)
        numbers = {number for start, stop in self.spans for number in range(start, stop)}
        lost_numbers = numbers & dataset.get_lost_episodes()
        snapshot = dataset.read(sorted(numbers - lost_numbers))
        if lost_numbers:
            logger.warning(
                "The run continues without the lost episodes %s of dataset %r.", format_numbers(lost_numbers), self.name
            )
        elif snapshot.digest != self.digest:
            raise UserError(
                f"Dataset {self.name!r} no longer contains the episodes that the run started from. "
                "Restore it from a backup, or start a new run."
            )
        return snapshot


class TrainingPlan(Config):
    """Everything that determines the result of a training run: the content of `plan.json`."""

    format_version: int = FORMAT_VERSION
    stage: Literal["train", "train-offline", "train-policy"]
    preset: str
    problem: ProblemSpec
    settings: Settings
    budget: Budget
    seed: int
    data: tuple[InputDataset, ...] = ()
    twin: StoredRig | None = None
    """The prior of system identification, in a twin-first run."""
    initial_fit: FitSource | None = None
    """The source of `twin`, if that is a stored fit."""
    without_twin: Settings | None = None
    """The fallback settings of a twin-first run, used if no fit explains its rig."""
    rig_file: str | None = None
    """`twin`, `demo` or the absolute path of the rig file. It is only printed, in suggested commands."""

    @property
    def method(self) -> str:
        """The class name of the custom learner, or else the preset."""
        return self.settings.learner.rpartition(":")[2] if self.settings.learner else self.preset

    def save(self, path: Path) -> None:
        """Write the plan to `path` as JSON, atomically."""
        values, rig = self.model_dump(mode="json"), self.problem.rig
        # A serialized rig omits its driver's directory, so that no dataset or policy can make griplab import from it.
        if rig and rig.driver and rig.driver_folder:
            values["driver_folder"] = str(rig.driver_folder.absolute())
        with translate_disk_errors(path.parent), write_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(values, indent=2), encoding="utf-8")

    @staticmethod
    def load(path: Path) -> TrainingPlan:
        """Read and migrate the plan at `path`. Raise UserError if it is corrupt or its format is too new."""
        try:
            values = json.loads(path.read_bytes())
            format_version = values["format_version"]
            is_newer = format_version > FORMAT_VERSION
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is corrupt: {error}") from None
        if is_newer:
            raise UserError(
                f"{path} was written by a newer griplab (format_version {format_version}; this one reads up to "
                f"{FORMAT_VERSION}). Upgrade to resume this run."
            )
        settings = migrate_settings(values.get("settings"), format_version)
        driver_directory = values.pop("driver_folder", None)
        plan = validate_config(
            TrainingPlan, values | {"format_version": FORMAT_VERSION, "settings": settings}, str(path)
        )
        if driver_directory and plan.problem.rig:
            rig = plan.problem.rig.model_copy(update={"driver_folder": Path(driver_directory)})
            return plan.model_copy(update={"problem": plan.problem.model_copy(update={"rig": rig})})
        return plan


@dataclass(frozen=True)
class TrainingJob:
    """The validated inputs of a new training run. `run_params` are additional MLflow parameters."""

    tracker: TrackingClient
    plan: TrainingPlan
    input_datasets: Sequence[Snapshot]
    initial_weights: SavedWeights | None
    run_params: Mapping[str, object]


def plan_training(parameters: TrainParameters) -> TrainingJob:
    """Resolve the `parameters` of the flow `train`. Raise UserError if they are invalid."""
    workspace, task = Workspace(parameters.workspace), parameters.task
    # Describing a Gymnasium environment steps it, so that is done only once, below.
    rig = None if task.startswith(GYM_PREFIX) else describe_problem(task, parameters.rig).rig
    preset = parameters.preset or select_default_preset(rig, parameters.settings)
    overrides = (OFFLINE_REGULARIZATION if parameters.steps == 0 else None, parameters.settings)
    settings = resolve_settings(preset, task, *overrides, rig=rig)
    problem = describe_problem(task, rig or parameters.rig, settings.task, settings.view)
    if settings.practice.rounds and not rig:
        raise UserError(f"{task} has no twin for system identification and simulation training. Use the preset dyna.")

    datasets = [
        select_single_rig(workspace, snapshot, rig) for snapshot in read_datasets(workspace, parameters.data or [])
    ]
    describe_common_problem(datasets, settings, problem)
    validate_user_settings(settings, problem, offline_steps=count_steps(datasets))
    budget = _resolve_budget(parameters, preset, rig, datasets)
    validate_budget(budget, settings, problem, datasets)

    tracker = TrackingClient(workspace)
    settings, weights = resolve_initial_weights(tracker, problem, settings, parameters.settings, parameters.init)
    if weights and settings.classes:  # The policy of --init may use a custom learner or world model.
        validate_stored_settings(settings, weights.problem, offline_steps=count_steps(datasets))
    init_name = parameters.init and find_policy(tracker, parameters.init).name
    plan = TrainingPlan(
        stage="train",
        preset=preset,
        problem=problem,
        settings=settings,
        budget=budget,
        seed=parameters.seed,
        rig_file=resolve_rig_reference(parameters.rig),
    )
    if rig and settings.practice.rounds:
        fallback = resolve_settings(
            preset.replace("twin-first", "dyna"), task, *overrides, {"practice.rounds": 0}, rig=rig
        )
        fallback, _ = resolve_initial_weights(tracker, problem, fallback, parameters.settings, parameters.init)
        plan = add_prior_twin(workspace, plan.model_copy(update={"without_twin": fallback}))
    return TrainingJob(tracker, plan, datasets, weights, {"init": init_name})


def start_training_run(
    tracker: TrackingClient, plan: TrainingPlan, **run_params: object
) -> AbstractContextManager[TrackedRun]:
    """Start an MLflow run that records the settings and budget of `plan`, and `run_params`."""
    params = {"preset": plan.method, **plan.budget.model_dump(), **run_params}
    return start_run(tracker, plan.stage, plan.problem, plan.settings, plan.seed, **params)


def validate_budget(budget: Budget, settings: Settings, problem: ProblemSpec, datasets: Sequence[Snapshot]) -> None:
    """Raise UserError if `budget` can end within the warm-up. The episodes of `datasets` shorten the warm-up."""
    exploration = settings.exploration
    missing_episodes = exploration.warmup_episodes - sum(len(snapshot.episodes) for snapshot in datasets)
    warmup_steps = max(
        exploration.warmup_steps - count_steps(datasets), missing_episodes * make_problem(problem).steps_per_episode
    )
    if budget.steps and budget.steps <= warmup_steps:
        raise UserError(
            f"{budget.steps} steps would end before learning starts: the warm-up takes up to {warmup_steps}. "
            "Increase --steps, use --episodes (counted after the warm-up), or lower exploration.warmup_steps and "
            "exploration.warmup_episodes."
        )


def count_steps(datasets: Sequence[Snapshot]) -> int:
    """Return the total number of transitions in `datasets`."""
    return sum(snapshot.episodes.steps for snapshot in datasets)


def count_offline_iterations(datasets: Sequence[Snapshot]) -> int:
    """Return the default iteration count of an offline run: one per transition of `datasets`, within bounds."""
    return min(max(count_steps(datasets), MIN_OFFLINE_ITERATIONS), MAX_INITIAL_ITERATIONS)


def add_prior_twin(workspace: Workspace, plan: TrainingPlan) -> TrainingPlan:
    """Return `plan` with the twin that its system identification starts from."""
    rig = plan.problem.rig
    assert rig
    twin, source = select_prior(workspace, rig) if plan.settings.practice.reuse_fit else (rig.as_twin(), None)
    return plan.model_copy(update={"twin": twin, "initial_fit": source})


def resolve_rig_reference(rig: str) -> str:
    """Return the `--rig` value `rig` in a form that is valid in any working directory."""
    return rig if rig in (TWIN, DEMO) else str(Path(rig).absolute())


def _resolve_budget(
    parameters: TrainParameters, preset: str, rig: RigSpec | None, datasets: Sequence[Snapshot]
) -> Budget:
    if parameters.steps is not None and parameters.episodes:
        raise UserError("Give --steps or --episodes, not both.")
    if parameters.steps == 0:
        if not datasets:
            raise UserError("With --steps 0 there is nothing to learn from. Pass a dataset with --data.")
        return Budget(steps=0, first_turns=count_offline_iterations(datasets))
    initial_iterations = 1 + min(count_steps(datasets), MAX_INITIAL_ITERATIONS)
    if parameters.steps or parameters.episodes:
        return Budget(steps=parameters.steps, episodes=parameters.episodes, first_turns=initial_iterations)
    return Budget(**get_default_budget(preset, parameters.task, rig), first_turns=initial_iterations)
