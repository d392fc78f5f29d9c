"""The storage that a run uses (artifacts, logged models, state files, datasets): its size and its deletion."""

import shutil
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

from mlflow.entities import FileInfo, LoggedModel
from mlflow.entities import Run as RunRecord

from .archive import get_dataset_inputs
from .client import TrackingClient
from .dataset_names import TEST_DATASET_SUFFIX
from .internals import delete_artifacts
from .lifecycle import RUN_LOCK_FILE
from .pagination import iterate_results


def get_owned_datasets(dataset_name: str, names: Collection[str]) -> set[str]:
    """Return those of `names` that hold the training and evaluation episodes of the run with `dataset_name`."""
    return {dataset_name, dataset_name + TEST_DATASET_SUFFIX}.intersection(names)


def get_required_datasets(record: RunRecord, dataset_name: str, names: Collection[str]) -> set[str]:
    """Return those of `names` that the run `record` owns, has read or is writing. Finished outputs do not count."""
    input_names = {dataset.name for dataset in get_dataset_inputs(record) if not dataset.context.endswith("output")}
    if record.info.status == "RUNNING":
        input_names.add(record.data.params.get("into", ""))
    return get_owned_datasets(dataset_name, names) | input_names.intersection(names)


def measure_directory_bytes(directory: Path) -> int:
    """Return the total size of the files under `directory`."""
    return sum(path.lstat().st_size for path in directory.rglob("*") if path.is_file())


def measure_run_bytes(tracker: TrackingClient, record: RunRecord) -> int:
    """Return the size of the artifacts, models, state files and outbox of the run `record`, without datasets."""
    client, run_id = tracker.client, record.info.run_id
    model_listings = [
        partial(client.list_logged_model_artifacts, model.model_id) for model in _list_models(tracker, record)
    ]
    artifact_bytes = sum(map(_sum_listed_bytes, [partial(client.list_artifacts, run_id), *model_listings]))
    return (
        artifact_bytes
        + measure_directory_bytes(tracker.workspace.get_run_directory(run_id))
        + measure_directory_bytes(tracker.get_outbox(run_id).directory)
    )


def delete_run(tracker: TrackingClient, run_id: str) -> None:
    """Delete the run `run_id` with its files and model versions. The caller then backs up the database.

    The MLflow run is deleted last, so that an interrupted deletion can be repeated.
    """
    client, record = tracker.client, tracker.client.get_run(run_id)
    run_directory = tracker.workspace.get_run_directory(run_id)
    with tracker.lifecycle.lock_run(record):
        for version in list(iterate_results(client.search_model_versions, f"run_id = '{run_id}'")):
            client.delete_model_version(version.name, version.version)
        for model in _list_models(tracker, record):
            delete_artifacts(client, model.artifact_location)
            client.delete_logged_model(model.model_id)
        if client.list_artifacts(run_id):
            delete_artifacts(client, record.info.artifact_uri)
        shutil.rmtree(tracker.get_outbox(run_id).directory, ignore_errors=True)
        for path in run_directory.iterdir():
            if path.is_file() and path.name != RUN_LOCK_FILE:
                path.unlink()
        client.delete_run(run_id)
    shutil.rmtree(run_directory, ignore_errors=True)


def _list_models(tracker: TrackingClient, record: RunRecord) -> list[LoggedModel]:
    """Unlike the run's outputs, a search omits the models that an interrupted removal has deleted."""
    filter_string = f"source_run_id = '{record.info.run_id}'"
    return list(iterate_results(tracker.client.search_logged_models, [record.info.experiment_id], filter_string))


def _sum_listed_bytes(list_files: Callable[[str | None], list[FileInfo]], path: str | None = None) -> int:
    return sum(
        _sum_listed_bytes(list_files, entry.path) if entry.is_dir else entry.file_size or 0
        for entry in list_files(path)
    )
