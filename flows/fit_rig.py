"""The flow `fit-rig`: system identification from excitation or stored data, written to a new rig file."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..components.collect import EpisodeRecording, run_episode
from ..components.errors import UserError
from ..components.fitting.accuracy import TwinAccuracy
from ..components.fitting.gripper_identifier import MAX_MARKER_ERROR_MM
from ..components.fitting.identification import make_identifier
from ..components.fitting.identifier import MAX_TRANSITIONS, MIN_TRANSITIONS, ParameterPosterior
from ..components.fitting.results import has_object_moved, mask_object_poses, remove_object
from ..components.nn.compute import configure_torch
from ..components.rig.driver import check_driver
from ..components.rig.gripper_spec import GripperSpec
from ..components.rig.model_loading import get_model_path
from ..components.rig.model_simulator import export_mjcf
from ..components.rig.model_spec import ModelRigSpec
from ..components.rig.protocol import Picture
from ..components.rig.spec import RigSpec, load_rig, read_rig_file
from ..components.rig.writer import write_rig_file
from ..components.seeds import RandomStream, make_numpy_rng
from ..components.settings import Settings
from ..components.store.dataset import Snapshot
from ..components.store.episodes import Origin, concatenate_episodes
from ..components.tasks.catalog import DEMO, describe_backend, describe_problem, make_problem
from ..components.tasks.compatibility import check_data_compatible, convert_snapshot, parse_stored_rig
from ..components.tasks.problem import Problem, ProblemSpec
from ..components.tasks.task_environment import StepResult
from .engine.flow import Work, flow
from .engine.tasks import as_task
from .live.server import open_monitored_environment
from .parameters import FitRigParameters
from .steps.fits import log_fitted_rig
from .steps.inputs import read_datasets
from .steps.plan import count_steps
from .steps.progress import show_progress_bar, show_spinner
from .steps.recording import CountingRecorder
from .steps.results import FlowResult
from .steps.rigs import select_single_rig
from .steps.run_context import get_result_fields, start_run
from .tracking.client import TrackingClient
from .tracking.run import TrackedRun
from .workspace import Workspace

DEFAULT_RIG_FILE = "rig.yaml"
DEFAULT_GRIPPER_STEPS = 80
INITIAL_FIT_EVALUATIONS = 16
"""The maximum number of residual evaluations for the fit on the training transitions."""
FINAL_FIT_EVALUATIONS = 4
"""The maximum number of residual evaluations for the refinement on all transitions."""
UNLIMITED_DISTANCE_MM = 1000

logger = logging.getLogger("griplab")


@dataclass(frozen=True, kw_only=True)
class RigFitResult(FlowResult):
    """The result of `fit_rig`."""

    rig: str
    """The rig file that was written."""
    source_rig: str | None
    """The rig file that was fitted, or `demo`. None for the rig stored with the data."""
    backend: str
    """The source of the transitions: `hardware`, `simulated rig` or `twin`."""
    task: str
    """The built-in task for this rig's object."""
    picture: str
    """The path of the overlay image."""
    model: str | None
    """The fitted MJCF file that was written, for a rig with `model:`."""
    dataset: str | None
    """The dataset of excitation episodes. None if stored data was used."""
    real_steps: int
    robot_time_s: float
    held_out_steps: int
    before: TwinAccuracy
    after: TwinAccuracy
    changes: dict[str, tuple[float, float]]
    """The old and new values of the parameters that changed most."""
    symmetry: dict[str, int]
    unsettled: list[str]
    """The poorly identified parameters."""

    @property
    def summary(self) -> str:
        return f"Wrote {self.rig} from transitions on the {self.backend}: {self.after.summary}."


@flow(FitRigParameters)
def fit_rig(parameters: FitRigParameters) -> Work[RigFitResult]:
    workspace, no_object = Workspace(parameters.workspace), parameters.no_object
    rig_path, overlay_path = parameters.out, parameters.out.with_suffix(".png")
    input_datasets = read_datasets(workspace, parameters.data or [])
    rig, unresolved_rig = _load_source_rig(parameters, input_datasets)
    identifier = make_identifier(rig)
    model_path = rig_path.with_suffix(".xml") if isinstance(rig, ModelRigSpec) else None
    _validate_output_paths(rig_path, overlay_path, model_path)
    if no_object and model_path:
        raise UserError(
            "--no-object is for planar grippers. A rig with `model:` is identified with its object in place."
        )
    spec = describe_problem(_get_task(rig), _relax_marker_tolerances(rig, no_object))
    input_datasets = [select_single_rig(workspace, snapshot, rig) for snapshot in input_datasets]
    _validate_datasets(input_datasets, rig, spec)
    tracker = TrackingClient(workspace)
    backend = _get_origins(input_datasets[0])[-1].backend_label if input_datasets else describe_backend(spec)

    def run_identification() -> RigFitResult:
        configure_torch(Settings().compute)
        problem = make_problem(spec)
        with start_run(tracker, "fit-rig", spec, Settings(), parameters.seed, no_object=no_object) as run:
            for snapshot in input_datasets:
                run.log_dataset(snapshot, "training")
            datasets, picture = input_datasets, None
            if not input_datasets:
                collect_task = as_task(collect_excitation_data, name="Collect excitation data")
                picture = collect_task(parameters, workspace, run, problem, rig.as_twin())
                datasets = [workspace.store.open(run.name).read()]
            episodes = concatenate_episodes([convert_snapshot(snapshot, problem).episodes for snapshot in datasets])
            transitions = identifier.to_transitions(episodes, rig)
            step_count = len(transitions)

            identify_task = as_task(identify_and_validate, name="Identify twin")
            posterior, poorly_identified, before, after = identify_task(rig, transitions, no_object)
            twin = posterior.twin.model_copy(update={"object": rig.object}) if no_object else posterior.twin
            fitted_rig = identifier.build_fitted_rig(unresolved_rig, twin, None if no_object else transitions)

            write_rig_file(
                fitted_rig, rig_path, f"Fitted to {step_count} transitions on the {backend} by run {run.name}."
            )
            identifier.write_picture(overlay_path, twin, episodes.observations[-1], picture)
            if model_path and isinstance(rig, ModelRigSpec):
                fitted_rig = rig.model_copy(update={"twin": fitted_rig.twin})  # With its model inlined.
                model_path.write_text(export_mjcf(fitted_rig), encoding="utf-8")
            _log_fit(run, fitted_rig, overlay_path, before, after, step_count)
            return RigFitResult(
                **get_result_fields(tracker, run),
                rig=str(rig_path),
                source_rig=parameters.rig or (None if input_datasets else DEFAULT_RIG_FILE),
                backend=backend,
                task=spec.layout.task,
                picture=str(overlay_path),
                model=str(model_path) if model_path else None,
                dataset=None if input_datasets else run.name,
                real_steps=step_count,
                robot_time_s=episodes.robot_time_s,
                held_out_steps=int(identifier.select_held_out(step_count).sum()),
                before=before,
                after=after,
                changes=identifier.find_largest_changes(rig, twin),
                symmetry={} if model_path else fitted_rig.symmetry.model_dump(),
                unsettled=poorly_identified,
            )

    return run_identification


def collect_excitation_data(
    parameters: FitRigParameters, workspace: Workspace, run: TrackedRun, problem: Problem, twin: RigSpec
) -> Picture | None:
    """Record excitation steps, planned on `twin`, and return the last camera image."""
    rng = make_numpy_rng(parameters.seed, RandomStream.EXPLORATION)
    step_count = parameters.steps or (MAX_TRANSITIONS if isinstance(twin, ModelRigSpec) else DEFAULT_GRIPPER_STEPS)

    def act(result: StepResult) -> np.ndarray:
        update_progress(counters.real_steps + len(recording.actions), "")
        return select_action(result.observation)

    with (
        open_monitored_environment(problem, run.name) as environment,
        show_progress_bar("Collecting excitation data", step_count, "steps") as update_progress,
    ):
        recorder = CountingRecorder(workspace, run.name, problem, run, "probing")
        counters = recorder.counters
        while (remaining_steps := step_count - counters.real_steps) > 0:
            select_action = make_identifier(twin).make_excitation_policy(twin, rng, parameters.no_object)
            reset_result = environment.reset(rng, reseed=not counters.episodes)
            recording = EpisodeRecording([])
            run_episode(
                environment,
                reset_result,
                act,
                recorder.record_episode,
                counters=counters,
                max_steps=remaining_steps,
                recording=recording,
            )
    recorder.log_dataset("output")
    return recording.step_results[-1].picture


def identify_and_validate(
    rig: RigSpec, transitions: Any, no_object: bool
) -> tuple[ParameterPosterior, list[str], TwinAccuracy, TwinAccuracy]:
    """Identify the twin of `rig` from `transitions`, ignoring the object if `no_object`.

    Returns:
        The posterior given all transitions, its poorly identified parameters, and the held-out accuracy before and
        after the fit.
    """
    prior_twin, identifier = rig.as_twin(), make_identifier(rig)
    if no_object:
        assert isinstance(prior_twin, GripperSpec)
        if has_object_moved(prior_twin, transitions):
            logger.warning("The object moved, but --no-object ignores it. Its contacts will bias the servo parameters.")
        prior_twin, transitions = remove_object(prior_twin), mask_object_poses(transitions)
    is_held_out = identifier.select_held_out(len(transitions))
    with show_spinner("Identifying the twin"):
        posterior = identifier.identify(prior_twin, transitions[~is_held_out], INITIAL_FIT_EVALUATIONS)
        if (is_valid := is_held_out & identifier.find_valid_transitions(posterior.twin, transitions)).any():
            is_held_out = is_valid
        before = identifier.measure_accuracy(prior_twin, transitions, is_held_out)
        after = identifier.measure_accuracy(posterior.twin, transitions, is_held_out)
        if no_object:
            before, after = (replace(accuracy, object_deg=None, object_mm=None) for accuracy in (before, after))
        posterior = identifier.identify(prior_twin, transitions, FINAL_FIT_EVALUATIONS, posterior.normalized_offsets)
        return posterior, posterior.poorly_identified, before, after


def _validate_output_paths(rig_path: Path, *other_paths: Path | None) -> None:
    if rig_path.suffix not in (".yaml", ".yml") or not rig_path.parent.is_dir():
        raise UserError(f"--out must name a .yaml file in an existing directory, not {rig_path}.")
    for path in filter(None, (rig_path, *other_paths)):
        if path.exists():
            raise UserError(f"{path} exists and is never overwritten. Choose another --out.")


def _validate_datasets(datasets: list[Snapshot], rig: RigSpec, spec: ProblemSpec) -> None:
    for snapshot in datasets:
        check_data_compatible(snapshot, spec)
        if not rig.is_twin and any(origin.simulated for origin in _get_origins(snapshot)):
            raise UserError(
                f"Dataset {snapshot.name!r} was collected on a twin, so it is no measurement of the rig {rig.name!r}. "
                "Pass --data from that rig, or omit --data."
            )
    if datasets and (step_count := count_steps(datasets)) < MIN_TRANSITIONS:
        raise UserError(
            f"--data has {step_count} steps, but system identification needs at least {MIN_TRANSITIONS}. "
            "Collect more, or omit --data."
        )


def _get_task(rig: RigSpec) -> str:
    if isinstance(rig, ModelRigSpec):
        return "turn" if rig.object.is_hinged else "push"
    return "valve" if rig.object.is_hinged else "cube"


def _get_origins(snapshot: Snapshot) -> list[Origin]:
    """Return the origins of the episodes in `snapshot`, oldest first."""
    return [snapshot.origins[index] for index in np.unique(snapshot.origin_index)]


def _load_source_rig(parameters: FitRigParameters, datasets: list[Snapshot]) -> tuple[RigSpec, RigSpec]:
    """Return the rig to fit, and its unresolved form, with paths in place of the calibration and the model."""
    stored_rig = parse_stored_rig(datasets[0].origins[-1], datasets[0].name) if datasets else None
    if parameters.rig == DEMO:
        rig = describe_problem(_get_task(stored_rig) if stored_rig else "valve", DEMO).rig
    elif datasets and not parameters.rig:
        rig = stored_rig and stored_rig.as_twin()
    else:
        path = Path(parameters.rig or DEFAULT_RIG_FILE)
        check_driver(rig := load_rig(path))
        unresolved_rig = read_rig_file(path)
        if isinstance(unresolved_rig, ModelRigSpec):
            model_path = get_model_path(unresolved_rig.model, path).resolve()
            model = model_path.relative_to(parameters.out.parent.resolve(), walk_up=True).as_posix()
            unresolved_rig = unresolved_rig.model_copy(update={"model": model})
        return rig, unresolved_rig
    if not rig:
        raise UserError(f"Dataset {datasets[0].name!r} was not collected on a rig, so there is no rig to fit.")
    return rig, rig


def _relax_marker_tolerances(rig: RigSpec, no_object: bool) -> RigSpec:
    """Return `rig` with tolerances for uncalibrated geometry. Joint ranges, speed and torque limits are unchanged."""
    if not (isinstance(rig, GripperSpec) and (hardware := rig.hardware)):
        return rig
    tolerance_mm = max(hardware.markers.tolerance_mm, MAX_MARKER_ERROR_MM)
    cube_return_mm = UNLIMITED_DISTANCE_MM if no_object else MAX_MARKER_ERROR_MM
    markers = hardware.markers.model_copy(update={"tolerance_mm": tolerance_mm})
    safety = hardware.safety.model_copy(update={"cube_return_mm": cube_return_mm})
    return rig.model_copy(update={"hardware": hardware.model_copy(update={"markers": markers, "safety": safety})})


def _log_fit(
    run: TrackedRun, fitted_rig: RigSpec, overlay_path: Path, before: TwinAccuracy, after: TwinAccuracy, step: int
) -> None:
    run.log_metrics(before.to_metrics(), step, "file/")
    run.log_metrics(after.to_metrics(), step, "twin/")
    run.set_tags({"fit_summary": after.summary})
    log_fitted_rig(run, fitted_rig)
    with run.write_artifact("fitted_rig.png") as path:
        path.write_bytes(overlay_path.read_bytes())
