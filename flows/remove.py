"""Deletes runs and datasets that nothing depends on, without starting a server."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

from mlflow.entities import Run as RunRecord

from ..components.errors import UserError
from ..components.files import write_atomically
from .tracking.client import TrackingClient
from .tracking.dataset_names import get_dataset_names
from .tracking.lifecycle import INPUT_RUNS_TAG, RUN_PARAMS
from .tracking.pagination import iterate_results
from .tracking.registry import CHALLENGER
from .tracking.storage import (
    delete_run,
    get_owned_datasets,
    get_required_datasets,
    measure_directory_bytes,
    measure_run_bytes,
)
from .workspace import Workspace

RUN_REFERENCE_TAGS = ("policy_run_id", "mlflow.parentRunId")
EXPERIMENTS_PER_SEARCH = 100


@dataclass(frozen=True)
class RemovalPlan:
    """The runs and datasets to delete, each with its size in bytes by name."""

    runs: dict[str, int]
    datasets: dict[str, int]
    kept_datasets: list[str]
    """The datasets that the removed runs recorded. They are deleted only if they are named explicitly."""


def remove_runs_and_datasets(
    workspace: Workspace,
    runs: Sequence[str],
    datasets: Sequence[str],
    include_dependents: bool,
    confirm: Callable[[RemovalPlan], None],
) -> RemovalPlan:
    """Delete runs and datasets, and return what was deleted. Repeating an interrupted call deletes the remainder.

    Args:
        workspace: The workspace to delete from.
        runs: Run references.
        datasets: Dataset names.
        include_dependents: Whether to also delete the runs that depend on these.
        confirm: Receives the plan before anything is deleted, and raises to cancel.

    Raises:
        UserError: A run or dataset is unknown, in use, a dependency of a remaining run, or protected by an alias.
    """
    store, journal_path = workspace.store, _get_journal_path(workspace, runs, datasets)
    is_repeated = journal_path.exists()
    directories = {
        name: store.get_directory(name) for name in datasets if not is_repeated or name in store.list_names()
    }
    with store.lock_for_removal(directories):  # Fail before the prompt. The lock is not held while the user decides.
        pass
    tracker = TrackingClient(workspace)
    with tracker.translate_errors("Cannot remove from"):
        if is_repeated:
            run_ids = json.loads(journal_path.read_bytes())
            records = [record for pair in zip(runs, run_ids, strict=True) for record in _find_remaining(tracker, *pair)]
        else:
            records = [tracker.repository.find_run(run, allow_incomplete=True) for run in runs]
            run_ids = [record.info.run_id for record in records]
        records = _resolve_removal(tracker, records, set(directories), include_dependents)
        other_datasets = set(store.list_names()) - set(directories)
        dataset_names = get_dataset_names(workspace, records).values()
        removal = RemovalPlan(
            runs={_get_label(record, records): measure_run_bytes(tracker, record) for record in records},
            datasets={name: measure_directory_bytes(directory) for name, directory in directories.items()},
            kept_datasets=sorted(
                {name for dataset_name in dataset_names for name in get_owned_datasets(dataset_name, other_datasets)}
            ),
        )
        confirm(removal)
        with store.lock_for_removal(directories):
            _resolve_removal(tracker, records, set(directories), False)  # A run may have started during the prompt.
            with suppress(OSError), write_atomically(journal_path) as temporary_path:  # The disk may be full.
                temporary_path.write_text(json.dumps(run_ids))
            try:
                # Dependents first, because a repeated call finds them through their dependencies.
                for record in reversed(records):
                    delete_run(tracker, record.info.run_id)
            finally:
                tracker.lifecycle.back_up_database()  # A restored backup must not contain the deleted runs.
            if datasets:
                store.remove(directories)
    journal_path.unlink(missing_ok=True)
    return removal


def _get_journal_path(workspace: Workspace, runs: Sequence[str], datasets: Sequence[str]) -> Path:
    """The file exists while a removal with these arguments is unfinished, and holds the id of each of `runs`."""
    digest = hashlib.sha256(json.dumps([runs, datasets]).encode()).hexdigest()
    return workspace.state_directory / "removals" / f"{digest[:32]}.json"


def _find_remaining(tracker: TrackingClient, reference: str, run_id: str) -> list[RunRecord]:
    """Once the run `run_id` is deleted, `reference` must not select another run by prefix."""
    if records := tracker.repository.search_runs(f"attributes.run_id = '{run_id}'"):
        return records
    with suppress(UserError):
        if (record := tracker.repository.find_run(reference, allow_incomplete=True)).info.run_name == reference:
            return [record]  # It was imported again after the interruption.
    return []


def _get_label(record: RunRecord, records: Sequence[RunRecord]) -> str:
    """MLflow lets renamed runs share a name."""
    name = record.info.run_name
    is_unique = sum(other.info.run_name == name for other in records) == 1
    return name if is_unique else f"{name} (id {record.info.run_id[:8]})"


def _resolve_removal(
    tracker: TrackingClient, records: list[RunRecord], datasets: set[str], include_dependents: bool
) -> list[RunRecord]:
    """Return `records`, and their dependents if `include_dependents`. Raise UserError if any cannot be deleted."""
    removed_runs, all_runs = {record.info.run_id: record for record in records}, list(_iterate_all_runs(tracker))
    dataset_names = get_dataset_names(tracker.workspace, [*all_runs, *records])
    while True:
        remaining_runs = [record for record in all_runs if record.info.run_id not in removed_runs]
        dependencies = [
            (record, dependency)
            for record in remaining_runs
            for dependency in _iterate_dependencies(tracker, record, removed_runs, datasets, dataset_names)
        ]
        if not dependencies:
            break
        if not include_dependents:
            summary = "; ".join(
                f"{record.info.run_name} depends on {dependency}" for record, dependency in dependencies[:5]
            )
            overflow = f"; and {len(dependencies) - 5} more" if len(dependencies) > 5 else ""
            raise UserError(
                f"Nothing was removed: {summary}{overflow}. `griplab remove --with-dependants` also removes them."
            )
        removed_runs |= {record.info.run_id: record for record, _ in dependencies}
    for record in (record for record in all_runs if record.info.run_id in removed_runs):
        name, tags = record.info.run_name, record.data.tags
        if record.info.status == "RUNNING" and not tracker.repository.is_incomplete_import(record):
            raise UserError(f"Nothing was removed: the run {name} is still running. Stop it first.")
        if alias := _find_protecting_alias(tracker, record.info.run_id):
            raise UserError(
                f"Nothing was removed: {name} is {alias}. Promote another run, or delete the alias in MLflow."
            )
        if tags.get("promoted") == "true" and (alias := _find_protecting_alias(tracker, tags.get("policy_run_id", ""))):
            raise UserError(f"Nothing was removed: {name} is the promotion run of {alias}.")
    return list(removed_runs.values())


def _iterate_all_runs(tracker: TrackingClient) -> Iterator[RunRecord]:
    """Yield the runs of every experiment, because all experiments use the workspace's datasets."""
    experiment_ids = [experiment.experiment_id for experiment in iterate_results(tracker.client.search_experiments)]
    for batch in batched(experiment_ids, EXPERIMENTS_PER_SEARCH, strict=False):
        yield from iterate_results(tracker.client.search_runs, list(batch))


def _iterate_dependencies(
    tracker: TrackingClient,
    record: RunRecord,
    runs: dict[str, RunRecord],
    datasets: set[str],
    dataset_names: dict[str, str],
) -> Iterator[str]:
    """Yield a label for each of `runs` and `datasets` that the run `record` depends on.

    `dataset_names` holds each run's dataset name, which is also its original name, by run id.
    """
    references = [record.data.tags.get(key) for key in RUN_REFERENCE_TAGS] + [
        record.data.params.get(key) for key in RUN_PARAMS
    ]
    references += record.data.tags.get(INPUT_RUNS_TAG, "").split()
    for run_id, run in runs.items():
        # Version 0.3.0 logged `init` as it was typed, which may be a prefix of a name or an id.
        init_prefix = record.data.params.get("init") if record.info.start_time >= run.info.start_time else None
        identifiers = (run_id, run.info.run_name, dataset_names[run_id])
        if any(
            identifier in references or (init_prefix and identifier.startswith(init_prefix))
            for identifier in identifiers
        ):
            yield f"the run {run.info.run_name}"
    # On a shared server, the runs of another workspace refer to that workspace's datasets.
    if tracker.workspace.get_run_directory(record.info.run_id).exists():
        required_names = get_required_datasets(record, dataset_names[record.info.run_id], datasets)
        yield from (f"the dataset {name}" for name in sorted(required_names))


def _find_protecting_alias(tracker: TrackingClient, run_id: str) -> str | None:
    """Return a registry alias of the run's policy, such as MODEL@champion, other than `challenger`."""
    for version in iterate_results(tracker.client.search_model_versions, f"run_id = '{run_id}'"):
        for alias in tracker.client.get_model_version(version.name, version.version).aliases:
            if alias != CHALLENGER:
                return f"{version.name}@{alias}"
    return None
