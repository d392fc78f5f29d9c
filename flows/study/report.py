"""The `report` flow: group the selected runs into learners, and publish a report that compares them."""

import csv
import shutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mlflow.entities import Run as RunRecord

from ...components.errors import UserError
from ...components.report.page import PAGE_FILE, write_report
from ...components.report.results import EvaluationConditions, ExcludedRun, RunResult
from ...components.report.statistics import TaskRanking
from ..engine.flow import Work, flow
from ..parameters import ReportParameters
from ..steps.results import FlowResult
from ..steps.run_context import get_result_fields
from ..tracking.archive import get_dataset_inputs
from ..tracking.client import TrackingClient
from ..tracking.dataset_names import get_dataset_name
from ..tracking.run import TrackedRun
from ..workspace import Workspace
from .results import TABLE_FILE, describe_fallback, get_exclusion_reason, read_conditions, read_run_result

REPORT_DIRECTORY = "report"
TRAINING_STAGES = ("train", "train-offline", "train-policy")
NON_LEARNER_PARAMETERS = ("seed", "preset", "task", "task.", "first_turns", "evaluation.", "compute.")
TRAINING_CONTEXTS = ("training", "simulated", "synthetic")
MAX_NAMED_DIFFERENCES = 4


@dataclass(frozen=True)
class SelectedRun:
    """A run that the user selected for a report."""

    record: RunRecord
    training: RunRecord
    """The run that trained the policy. It is `record`, unless that run only evaluated it."""
    conditions: EvaluationConditions | None
    """The evaluation conditions of `record`, or None if it has no score."""
    attributes: dict[str, str]
    """The settings, data and training conditions that can distinguish it from another learner."""

    @property
    def name(self) -> str:
        """The learner's base label, in the format of `Cell.learner`."""
        tags = self.training.data.tags
        parameters = {key: value for key, value in self.training.data.params.items() if value != "None"}
        parts = [parameters.get("learner") or tags.get("preset", "policy"), tags.get("variant", "")]
        if "model.custom" in parameters:
            parts.append(f"model.custom={parameters['model.custom']}")
        return ", ".join(filter(None, parts)) + describe_fallback(self.training)


@dataclass(frozen=True, kw_only=True)
class ReportResult(FlowResult):
    """The result of `report`. The field `report` is the path of the HTML page."""

    report: str
    verdicts: list[TaskRanking]
    """The ranking of the learners on each task."""

    @property
    def summary(self) -> str:
        return " ".join(f"{ranking.task}: {ranking.headline}." for ranking in self.verdicts)


@flow(ReportParameters)
def report(parameters: ReportParameters) -> Work[ReportResult]:
    if parameters.out and (parameters.out.exists() or not parameters.out.parent.is_dir()):
        raise UserError(f"--out must be a new directory inside an existing one, got {parameters.out}.")
    tracking = TrackingClient(Workspace(parameters.workspace))
    results, excluded_runs = read_run_results(tracking, find_selected_runs(tracking, parameters.runs))
    if not results:
        raise UserError(" ".join(["None of these runs has a score.", *(run.reason for run in excluded_runs[:3])]))

    def run_report() -> ReportResult:
        run_parameters = {"runs": " ".join(parameters.runs)[:5000]}
        with tracking.lifecycle.start_run("report", {"stage": "report"}, run_parameters) as run:
            page, rankings = publish_report(tracking, run, "Runs compared", results, excluded_runs)
            if parameters.out:
                page = shutil.copytree(page.parent, parameters.out.resolve()) / page.name
            return ReportResult(**get_result_fields(tracking, run), report=str(page), verdicts=rankings)

    return run_report


def publish_report(
    tracking: TrackingClient,
    run: TrackedRun,
    title: str,
    results: Sequence[RunResult],
    excluded_runs: Sequence[ExcludedRun],
) -> tuple[Path, list[TaskRanking]]:
    """Write a report into the directory of `run` and log it as an artifact. Return the page's path and the rankings."""
    directory = tracking.workspace.get_run_directory(run.id) / REPORT_DIRECTORY
    shutil.rmtree(directory, ignore_errors=True)  # Removes stale tables of an earlier report.
    rankings = write_report(directory, title, results, excluded_runs)
    run.remove_artifact(REPORT_DIRECTORY)
    with run.write_artifact(REPORT_DIRECTORY) as artifact_path:
        shutil.copytree(directory, artifact_path)
    return directory / PAGE_FILE, rankings


def find_selected_runs(tracking: TrackingClient, references: Sequence[str]) -> list[SelectedRun]:
    """Resolve `references`, expanding a study to its cells. Sort by most evaluation episodes, then newest first."""
    records: dict[str, RunRecord] = {}
    for run in map(tracking.repository.find_run, references):
        members = _read_cell_runs(tracking, run) if run.data.tags.get("stage") == "study" else [run]
        records |= {record.info.run_id: record for record in members}
    selected_runs = []
    for record in sorted(records.values(), key=_get_precedence, reverse=True):
        training = _find_training_run(tracking, record)
        if get_exclusion_reason(record):
            selected_runs.append(SelectedRun(record, training, None, {}))
        else:
            conditions = read_conditions(tracking, record, training)
            selected_runs.append(
                SelectedRun(record, training, conditions, _read_learner_attributes(tracking, training))
            )
    return selected_runs


def read_run_results(
    tracking: TrackingClient, selected_runs: Sequence[SelectedRun]
) -> tuple[list[RunResult], list[ExcludedRun]]:
    """Return the labeled results of `selected_runs`, and the runs excluded as unscored or duplicate."""
    peers_by_name: dict[tuple[str, EvaluationConditions | None, str], list[SelectedRun]] = defaultdict(list)
    for selected in selected_runs:
        peers_by_name[selected.record.data.tags["task"], selected.conditions, selected.name].append(selected)
    results, excluded_runs = [], []
    run_names: dict[tuple, str] = {}
    for (task, conditions, _), peers in sorted(peers_by_name.items(), key=lambda entry: repr(entry[0])):
        for selected in peers:
            label, seed = _build_label(selected, peers), int(selected.training.data.tags["seed"])
            run_name = selected.record.info.run_name
            # Training in a twin is deterministic per seed. On a rig, every training run is an independent sample.
            is_independent = selected.training.data.tags["venue"] == "hardware"
            identity = (task, conditions, label, selected.training.info.run_id if is_independent else seed)
            if reason := get_exclusion_reason(selected.record):
                excluded_runs.append(ExcludedRun(task, label, seed, f"{run_name}: {reason}"))
            elif identity in run_names:
                excluded_runs.append(ExcludedRun(task, label, seed, f"{run_name} duplicates {run_names[identity]}."))
            else:
                run_names[identity] = run_name
                results.append(read_run_result(tracking, selected.record, label, selected.training))
    return sorted(results, key=lambda result: result.seed), excluded_runs


def _get_precedence(record: RunRecord) -> tuple[float, int]:
    return record.data.metrics.get("test/episodes", 0), record.info.start_time


def _read_cell_runs(tracking: TrackingClient, study: RunRecord) -> list[RunRecord]:
    with (
        tracking.repository.fetch_artifact(study, TABLE_FILE, "results yet") as path,
        path.open(encoding="utf-8-sig", newline="") as file,
    ):
        return [tracking.client.get_run(row["run_id"]) for row in csv.DictReader(file) if row["run_id"]]


def _find_training_run(tracking: TrackingClient, record: RunRecord) -> RunRecord:
    name, tags = record.info.run_name, record.data.tags
    if tags.get("stage") in TRAINING_STAGES:
        return record
    if tags.get("stage") != "evaluate":
        raise UserError(f"{name} evaluated no policy. Select runs of {', '.join(TRAINING_STAGES)}, evaluate or study.")
    if "policy_run_id" in tags and (
        matching_runs := tracking.repository.search_runs(f"attributes.run_id = '{tags['policy_run_id']}'")
    ):
        return matching_runs[0]
    raise UserError(
        f"The run that trained the policy of {name} is not in this experiment, so its robot time is unknown. "
        f"Omit {name}."
    )


def _read_learner_attributes(tracking: TrackingClient, training: RunRecord) -> dict[str, str]:
    attributes = {
        key: value
        for key, value in training.data.params.items()
        if not {key, key.partition(".")[0] + "."} & set(NON_LEARNER_PARAMETERS)
    }
    input_names = {dataset.name for dataset in get_dataset_inputs(training) if dataset.context in TRAINING_CONTEXTS}
    attributes["data"] = "+".join(sorted(input_names - {get_dataset_name(tracking.workspace, training)})) or "none"
    if "steps" in attributes:  # `resume --steps` extends a run beyond its initial budget.
        attributes["steps"] = f"{training.data.metrics['real_steps']:.0f}"
    conditions = read_conditions(tracking, training, training)
    attributes["trained on"] = conditions.backend
    return attributes | {f"training {key}": value for key, value in conditions.summary.items()}


def _build_label(selected: SelectedRun, peers: Sequence[SelectedRun]) -> str:
    """Return the name of `selected`, followed by the attributes in which `peers` differ."""
    keys = sorted({key for other in peers for key in other.attributes})
    differing_keys = [
        key for key in keys if any(other.attributes.get(key) != selected.attributes.get(key) for other in peers)
    ]
    if len(differing_keys) > MAX_NAMED_DIFFERENCES:
        first = next(other for other in peers if other.attributes == selected.attributes)
        return f"{selected.name}, as {first.training.info.run_name}"
    return ", ".join(
        [selected.name, *(f"{key}={selected.attributes[key]}" for key in differing_keys if key in selected.attributes)]
    )
