"""The `routine` flow, which validates and runs the steps of a schedule. A retry skips the finished steps."""

import inspect
import itertools
import logging
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

from filelock import FileLock, Timeout
from mlflow.entities import Run as RunRecord
from prefect.runtime import flow_run
from prefect.states import Cancelled, State
from pydantic import create_model

from ...components.config import Config, validate_config
from ...components.errors import UserError, suggest_choice
from ...components.rig.spec import load_rig
from ...components.store.manifest import GYM_PREFIX
from ...components.tasks.catalog import DEMO, TWIN, describe_problem
from ..collect import collect, prepare_collection
from ..engine.client import FLOW_RUN_TAG
from ..engine.flow import GriplabFlow, Work, flow, prepare_flow, validate_parameters
from ..evaluate import evaluate
from ..fit_rig import fit_rig
from ..offline import train_offline, train_policy
from ..parameters import CollectParameters, FlowParameters, WorkspaceDirectory
from ..play import play
from ..presets import apply_allowed_overrides, resolve_settings
from ..promote import promote
from ..replay import replay
from ..steps.plan import PLAN_FILE
from ..steps.rigs import resolve_model_name
from ..study.grid import BUILTIN_DIRECTORY
from ..study.report import report
from ..study.run import study
from ..tracking.client import ServerUnavailableError, TrackingClient, apply_run_tags
from ..tracking.registry import CHAMPION, get_champion
from ..train import resume, train
from ..workspace import Workspace
from ..world_model import fit_model, imagine
from .forms import rename_flags_in_errors
from .schedules import STILL_RUNNING_MESSAGE, ScheduleConfig, get_schedules_path, read_schedules

_DEPLOYED_FLOWS: list[GriplabFlow] = [
    *(train, resume, collect, fit_model, imagine, train_policy, train_offline),
    *(evaluate, play, promote, replay, study, report, fit_rig),
]
FLOWS = {deployed_flow.name: deployed_flow for deployed_flow in _DEPLOYED_FLOWS}
FIELD_NAMES = {
    name for deployed_flow in _DEPLOYED_FLOWS for name in inspect.signature(deployed_flow.parameters_class).parameters
}
TRAINING_FLOWS = ("train", "train-offline", "train-policy", "resume")
POLICY_INPUT_FLOWS = ("evaluate", "play", "promote")
SELF_CONTAINED_FLOWS = ("train", "collect", "study", "fit-rig")
"""The flows that require no dataset and no run."""
RUN_PARAMETERS = ("run", "runs", "policy", "init", "model")
OUTPUT_PARAMETERS = ("out", "video")
LATEST = "latest"
"""A placeholder for the run of the last earlier step that trained a policy or, as `model`, a world model."""
STARTED_BY_TAG = "griplab.started_by"
"""Unlike `FLOW_RUN_TAG`, this tag is not overwritten when another flow run resumes the MLflow run."""

logger = logging.getLogger("griplab")


@dataclass(frozen=True)
class ScheduleStep:
    """A validated step: a key of `FLOWS`, and that flow's arguments with absolute paths."""

    flow: str
    parameters: dict[str, Any]


@dataclass(frozen=True)
class RoutineParameters(FlowParameters):
    """Run the steps of one schedule in schedules.yaml, and stop at the first failure."""

    schedule: str
    """The name of the schedule."""
    workspace: WorkspaceDirectory = None


@flow(RoutineParameters)
def routine(parameters: RoutineParameters) -> Work[list[Any] | State]:
    workspace, name = Workspace(parameters.workspace), parameters.schedule
    schedule_set = read_schedules(workspace)
    if name in schedule_set.errors:
        raise UserError(schedule_set.errors[name])
    if name not in schedule_set.schedules:
        hint = suggest_choice(name, schedule_set.schedules)
        raise UserError(f"{get_schedules_path(workspace)} has no schedule {name!r}. {hint}")
    steps = validate_steps(workspace, name, schedule_set.schedules[name])

    def run_schedule() -> list[Any] | State:
        try:
            lock = FileLock(workspace.make_state_directory("schedules") / f"{name}.lock").acquire(timeout=0)
        except Timeout:
            return Cancelled(name="Skipped", message=STILL_RUNNING_MESSAGE)
        with lock, apply_run_tags({"schedule": name}):
            return _run_steps(workspace, steps)

    return run_schedule


def _run_steps(workspace: Workspace, steps: list[ScheduleStep]) -> list[Any]:
    """Run each of `steps` as a subflow. A retried flow run continues with the first unfinished step."""
    results: list[Any] = []
    latest_run_ids: dict[str, str] = {}
    for step_number, step in enumerate(steps, 1):
        tracking_client = TrackingClient.wait_for_server(workspace)
        started_by = f"{flow_run.id or uuid4()}/{step_number}/{step.flow}"
        attempts = PreviousAttempts.find(tracking_client, step.flow, started_by)
        if finished_run := attempts.finished_run:
            logger.info("Step %d (%s) already finished as %s.", step_number, step.flow, finished_run.info.run_name)
            run_id = finished_run.info.run_id
        else:
            step_flow = FLOWS[step.flow]
            arguments = _resolve_arguments(tracking_client, step, latest_run_ids) | {"workspace": workspace.root}
            with apply_run_tags({STARTED_BY_TAG: started_by}):
                work = rename_flags_in_errors(FIELD_NAMES)(attempts.prepare_remaining_work(step_flow, arguments))
                results.append(step_flow.run(work, arguments))
            run_id = results[-1].run_id
        latest_run_ids |= dict.fromkeys(_list_provided_parameters(step.flow), run_id)
    return results


def _resolve_arguments(
    tracking_client: TrackingClient, step: ScheduleStep, latest_run_ids: dict[str, str]
) -> dict[str, Any]:
    """Return the arguments of `step` with unused output paths, and with run IDs for `latest` and `champion`."""
    arguments = _assign_output_paths(step.parameters)
    for key in latest_run_ids.keys() & arguments.keys():
        arguments[key] = _substitute_latest(arguments[key], latest_run_ids[key])
    for key in ("policy", "init"):
        if arguments.get(key) == CHAMPION and "task" in arguments:
            problem_spec = describe_problem(arguments["task"], arguments.get("rig", TWIN))
            model_name = resolve_model_name(tracking_client, problem_spec)
            champion = get_champion(tracking_client.client, model_name)
            arguments[key] = champion and champion.run_id
            if not champion:
                logger.warning("%s has no champion yet, so %s starts without one.", model_name, step.flow)
    return arguments


def _substitute_latest(value: Any, run_id: str) -> Any:
    if isinstance(value, list):
        return [_substitute_latest(item, run_id) for item in value]
    return run_id if value == LATEST else value


def _list_provided_parameters(flow_name: str) -> tuple[str, ...]:
    """Return the parameters of later steps in which `latest` can refer to a run of `flow_name`."""
    if flow_name in TRAINING_FLOWS:
        return RUN_PARAMETERS
    return ("model",) if flow_name == "fit-model" else ()


def _assign_output_paths(arguments: dict[str, Any]) -> dict[str, Any]:
    """Copy `arguments`, replacing an existing output NAME with NAME-2, NAME-3 and so on: flows never overwrite."""
    output_keys = [key for key in OUTPUT_PARAMETERS if arguments.get(key)]
    return arguments | {key: str(_find_unused_path(Path(arguments[key]))) for key in output_keys}


def _find_unused_path(path: Path) -> Path:
    numbered_paths = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(
        candidate
        for candidate in itertools.chain([path], numbered_paths)
        if not (candidate.exists() or candidate.with_suffix(".png").exists())  # `fit-rig` also writes a plot.
    )


@dataclass(frozen=True)
class PreviousAttempts:
    """The earlier attempts of a flow run that Prefect's Retry or Resume has restarted."""

    workspace: Workspace
    runs: list[RunRecord]
    """Their MLflow runs, newest first."""

    @classmethod
    def find(cls, tracking_client: TrackingClient, flow_name: str, started_by: str) -> Self:
        """Find the runs of `flow_name` tagged `started_by`: the flow run ID, followed by the step in a schedule."""
        if flow_name == "study":  # A study skips its finished cells itself, and their runs carry its tags.
            return cls(tracking_client.workspace, [])
        repository = tracking_client.repository
        runs = repository.search_runs(f"tags.`{STARTED_BY_TAG}` = '{started_by}'")
        return cls(tracking_client.workspace, runs or repository.search_runs(f"tags.`{FLOW_RUN_TAG}` = '{started_by}'"))

    @property
    def finished_run(self) -> RunRecord | None:
        return next((run for run in self.runs if run.info.status == "FINISHED"), None)

    def prepare_remaining_work(self, target_flow: GriplabFlow, arguments: dict[str, Any]) -> Work[Any]:
        """Return work that resumes the last training or collection run, or else runs `target_flow` from the start."""
        if self.runs and target_flow.name in TRAINING_FLOWS:
            run_info = self.runs[0].info
            if (self.workspace.get_run_directory(run_info.run_id) / PLAN_FILE).exists():
                logger.info("Resuming %s.", run_info.run_name)
                rig_override = {"rig": arguments["rig"]} if target_flow is resume and "rig" in arguments else {}
                return prepare_flow(resume, run_info.run_id, workspace=self.workspace.root, **rig_override)
        if self.runs and target_flow.name == "collect":
            logger.info("Resuming %s.", self.runs[0].info.run_name)
            return prepare_collection(validate_parameters(CollectParameters, **arguments), self.runs[0])
        return prepare_flow(target_flow, **arguments)


def validate_steps(workspace: Workspace, name: str, schedule: ScheduleConfig) -> list[ScheduleStep]:
    """Validate everything in the steps of the schedule `name` that does not depend on the output of earlier steps.

    Raises:
        UserError: For the first invalid step, with its number.
    """
    steps: list[ScheduleStep] = []
    for step_number, step_config in enumerate(schedule.steps, 1):
        ((flow_name, configured_arguments),) = step_config.items()
        source = f"{get_schedules_path(workspace)}: schedules.{name}, step {step_number} ({flow_name})"
        if flow_name not in FLOWS:
            raise UserError(f"{source}: unknown flow. {suggest_choice(flow_name, FLOWS)}")
        arguments = ({"run": LATEST} if flow_name in POLICY_INPUT_FLOWS else {}) | (configured_arguments or {})
        config_class = _create_config_class(FLOWS[flow_name])
        arguments = validate_config(config_class, arguments, source).model_dump(exclude_unset=True)
        if flow_name == "fit-rig" and not (arguments.get("rig") or arguments.get("data")):
            arguments["rig"] = "rig.yaml"  # The flow's default, which it would resolve against the working directory.
        try:
            with rename_flags_in_errors(FIELD_NAMES):
                arguments = _resolve_paths(workspace, arguments)
                _check_references(arguments, {key for step in steps for key in _list_provided_parameters(step.flow)})
                _check_arguments(workspace, flow_name, arguments)
        except UserError as error:
            raise UserError(f"{source}: {error}") from None
        steps.append(ScheduleStep(flow_name, arguments))
    return steps


def _create_config_class(step_flow: GriplabFlow) -> type[Config]:
    fields: dict[str, Any] = {
        name: (parameter.annotation, ... if parameter.default is parameter.empty else parameter.default)
        for name, parameter in inspect.signature(step_flow.parameters_class).parameters.items()
        if name != "workspace"
    }
    return create_model(step_flow.name, __base__=Config, **fields)


def _resolve_paths(workspace: Workspace, arguments: dict[str, Any]) -> dict[str, Any]:
    """Resolve the paths in `arguments` against `workspace`. The names of built-in rigs and studies stay unchanged."""
    resolved = dict(arguments)
    for key in ("rig", "on", "file", *OUTPUT_PARAMETERS):
        if (value := arguments.get(key)) is None:
            continue
        path = workspace.root / os.path.expanduser(value)  # noqa: PTH111 - Path.expanduser raises for an unknown user
        is_builtin_rig = key in ("rig", "on") and value in (TWIN, DEMO)
        is_builtin_study = key == "file" and value in _list_builtin_studies() and not path.is_file()
        if key in OUTPUT_PARAMETERS and not path.parent.is_dir():
            raise UserError(f"`{key}` is in the directory {path.parent}, which does not exist. Create it first.")
        if not (is_builtin_rig or is_builtin_study):
            resolved[key] = str(path)
    return resolved


def _list_builtin_studies() -> list[str]:
    return [path.stem for path in BUILTIN_DIRECTORY.glob("*.yaml")]


def _check_references(arguments: dict[str, Any], provided_parameters: set[str]) -> None:
    for key in RUN_PARAMETERS:
        if key not in provided_parameters and _substitute_latest(arguments.get(key), "") != arguments.get(key):
            raise UserError(
                f"`{key}` refers to `{LATEST}`, but no earlier step produces such a run. "
                f"Add a training step before this one, or set `{key}` to a run."
            )


def _check_arguments(workspace: Workspace, flow_name: str, arguments: dict[str, Any]) -> None:
    """Run the flow's validation if it needs no dataset or run, and otherwise the parts of it that need none."""
    if flow_name in SELF_CONTAINED_FLOWS and not arguments.get("data"):
        static_arguments = {key: value for key, value in arguments.items() if key not in ("policy", "init", "ray")}
        with suppress(ServerUnavailableError):  # The step waits for MLflow when it runs.
            prepare_flow(FLOWS[flow_name], **_assign_output_paths(static_arguments), workspace=workspace.root)
        return
    overrides, task = arguments.get("settings"), arguments.get("task") or ""
    rig = describe_problem(task, arguments.get("rig", TWIN)).rig if task and not task.startswith(GYM_PREFIX) else None
    settings = resolve_settings(arguments.get("preset") or "dyna", task, overrides, rig=rig)
    if flow_name in POLICY_INPUT_FLOWS:
        apply_allowed_overrides(settings, overrides, "task.")
    if task:
        describe_problem(task, arguments.get("rig", TWIN), settings.task)
    for key, builtin_names in (("rig", (TWIN, DEMO)), ("on", (TWIN,))):
        if arguments.get(key) not in (*builtin_names, None):
            load_rig(Path(arguments[key]))
