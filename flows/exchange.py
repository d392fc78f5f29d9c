"""Exports policies and runs from a workspace and imports runs, without starting a server."""

import hashlib
import json
import os
import re
import shlex
import shutil
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock
from mlflow.entities import Run as RunRecord
from mlflow.exceptions import MlflowException

from ..components.errors import UserError
from ..components.files import write_atomically
from ..components.learning.saving import read
from ..components.policy.onnx_export import export_onnx
from ..components.store.dataset import Dataset, DatasetStore
from ..components.store.disk import create_staging_directory
from ..components.store.integrity import verify_dataset
from ..components.store.manifest import MANIFEST_FILE, PartFile, retry_on_merge
from ..components.trust import add_trusted_names
from .tracking.archive import (
    ARTIFACTS_DIRECTORY,
    DATASETS_DIRECTORY,
    STATE_DIRECTORY,
    RunDescription,
    describe_run,
    get_dataset_inputs,
    pack_archive,
    restore_run,
    unpack_archive,
    validate_archive_classes,
)
from .tracking.artifacts import MODEL_NAME, POLICY_FILE, write_mlflow_model
from .tracking.backup import IMPORTED_TAG
from .tracking.client import TrackingClient
from .tracking.dataset_names import DATASET_NAME_TAG, get_dataset_name
from .tracking.outbox import upload_model
from .tracking.references import find_policy
from .tracking.repository import IMPORTING_TAG
from .tracking.storage import delete_run, get_owned_datasets
from .workspace import Workspace

LOCAL_TAGS = re.compile(r"mlflow\.(?!source\.)|prefect\.|griplab\.|(model_uri|policy_run_id|cell|not_logged)$")
"""Tags that are valid only in the workspace that created the run."""


def export_policy(workspace: Workspace, run: str, path: Path) -> dict[str, Any]:
    """Write the policy of `run` to `path`: as ONNX if the suffix is .onnx, otherwise as safetensors.

    Returns:
        The keys `run`, `path` and `bytes`, and for ONNX those of `export_onnx`.
    """
    policy, onnx_report = find_policy(TrackingClient(workspace), run), {}
    if path.suffix.lower() == ".onnx":
        onnx_report = export_onnx(policy.load(), path)
    else:
        with policy.open_file() as file, write_atomically(path) as temporary_path:
            read(file, "policy")
            shutil.copyfile(file, temporary_path)
    return {"run": policy.name, "path": path, "bytes": path.stat().st_size, **onnx_report}


def export_run(workspace: Workspace, run: str, path: Path) -> dict[str, Any]:
    """Write `run` with its metrics, artifacts, checkpoint and datasets to the zip archive `path`.

    Returns:
        The keys `run`, `path`, `bytes`, `datasets` and `left_out`, which lists what the archive omits.

    Raises:
        UserError: The run is unknown, still running or a study, or one of its files is corrupt.
    """
    tracker = TrackingClient(workspace)
    record, stored_names = tracker.repository.find_run(run), workspace.store.list_names()
    name, dataset_name = record.info.run_name, get_dataset_name(workspace, record)
    if record.info.status == "RUNNING" or tracker.get_outbox(record.info.run_id).list_messages():
        raise UserError(f"Run {name!r} is still running or has undelivered MLflow messages. Export it later.")
    if record.data.tags.get("stage") == "study":
        raise UserError(f"Run {name!r} is a study. Export its child runs individually.")
    required_names = get_owned_datasets(dataset_name, stored_names) | {
        entry.name for entry in get_dataset_inputs(record)
    }
    datasets = sorted(required_names.intersection(stored_names))
    with (
        tracker.lifecycle.lock_run(record),
        tracker.translate_errors(f"Cannot read run {name!r} from"),
        create_staging_directory(workspace.make_state_directory("exchange")) as directory,
    ):
        _stage_run_files(tracker, record, datasets, directory)
        _validate_export(workspace, name, directory)
        description = describe_run(tracker.client, record)
        description.tags[DATASET_NAME_TAG] = dataset_name
        omitted = pack_archive(directory, _make_portable(description), path)
    omitted += [
        f"the dataset {missing}, which no longer exists" for missing in sorted(required_names.difference(stored_names))
    ]
    return {"run": name, "path": path, "bytes": path.stat().st_size, "datasets": datasets, "left_out": omitted}


def import_run(workspace: Workspace, path: Path, allowed_modules: Collection[str] = ()) -> dict[str, Any]:
    """Add the run in the archive `path` to `workspace`, with the same name and a new id.

    The whole archive is validated first. Its import strings must be trusted or in `allowed_modules`.

    Returns:
        The keys `run`, `run_id`, `status` and `datasets`.

    Raises:
        UserError: The archive is invalid or untrusted, or conflicts with an existing run or dataset.
    """
    with create_staging_directory(workspace.make_state_directory("exchange")) as directory:
        description = _make_portable(unpack_archive(path, directory))
        name, archive_store = description.name, DatasetStore(directory / DATASETS_DIRECTORY)
        import_names = validate_archive_classes(directory, workspace, allowed_modules)
        new_names = [
            dataset
            for dataset in archive_store.list_names()
            if _is_new_dataset(archive_store, dataset, workspace.store)
        ]
        if (policy_file := directory / ARTIFACTS_DIRECTORY / POLICY_FILE).exists():
            # Rebuild the MLflow model, because it contains code and an archive's code must never run.
            write_mlflow_model(directory / "model" / MODEL_NAME, policy_file, read(policy_file, "policy").problem)
        tracker = TrackingClient(workspace)
        with (
            FileLock(workspace.state_directory / "import.lock"),
            tracker.translate_errors(f"Cannot add run {name!r} to"),
        ):
            _clear_previous_import(tracker, name)
            sources = {dataset: dataset for dataset in new_names} | _assign_dataset_name(
                tracker, description, archive_store
            )
            marker = {IMPORTING_TAG: workspace.workspace_id}
            record = tracker.client.create_run(tracker.experiment_id, description.start_ms, marker, name)
            run_id = record.info.run_id
            try:
                with tracker.lifecycle.lock_run(record):
                    _install_run(tracker, run_id, description, directory)
                    for target_name, source_name in sources.items():
                        _install_dataset(archive_store.open(source_name), workspace.store, target_name)
                    add_trusted_names(workspace.root, import_names)
                    tracker.client.delete_tag(run_id, IMPORTING_TAG)
            except BaseException:
                delete_run(tracker, run_id)
                raise
            finally:
                tracker.lifecycle.back_up_database()
        return {"run": name, "run_id": run_id, "status": description.status, "datasets": archive_store.list_names()}


def _clear_previous_import(tracker: TrackingClient, name: str) -> None:
    """Delete what an interrupted import left. Raise UserError if a complete run has that name."""
    records = tracker.repository.search_by_name(name)
    if not all(map(tracker.repository.is_incomplete_import, records)):
        raise UserError(f"Run {name!r} already exists. To replace it, first run: griplab remove {shlex.quote(name)}")
    for record in records:
        delete_run(tracker, record.info.run_id)


def _assign_dataset_name(
    tracker: TrackingClient, description: RunDescription, archive_store: DatasetStore
) -> dict[str, str]:
    """Update DATASET_NAME_TAG if a run here has the same value, so that two runs never resume into one dataset.

    This happens when either copy of a run was renamed. Return the datasets to copy: source names by new name.
    """
    original_name = dataset_name = description.tags.get(DATASET_NAME_TAG, "")
    if not original_name:
        return {}
    while tracker.repository.search_by_tag(DATASET_NAME_TAG, dataset_name):
        # Deterministic, so that a repeated import reuses the copy that an interrupted one made.
        dataset_name = f"{original_name}-{hashlib.sha256(dataset_name.encode()).hexdigest()[:6]}"
    description.tags[DATASET_NAME_TAG] = dataset_name
    source_names = get_owned_datasets(original_name, archive_store.list_names())
    copies = {dataset_name + source.removeprefix(original_name): source for source in source_names}
    return {name: source for name, source in copies.items() if name not in tracker.workspace.store.list_names()}


def _make_portable(description: RunDescription) -> RunDescription:
    """Return `description` marked as imported, with a printable name, a final status and no LOCAL_TAGS."""
    name = "".join(character if character.isprintable() else " " for character in description.name)
    tags = {key: value for key, value in description.tags.items() if not LOCAL_TAGS.match(key)}
    status = description.status if description.status in ("FINISHED", "FAILED") else "KILLED"
    changes = {"name": name if name.strip() else "unnamed", "tags": tags | {IMPORTED_TAG: "true"}, "status": status}
    return description.model_copy(update=changes)


class _AllModules(frozenset[str]):
    """An allowlist that contains every module."""

    def __contains__(self, module: object) -> bool:
        return True


def _validate_export(workspace: Workspace, run_name: str, directory: Path) -> None:
    """Apply the checks of `import_run` that do not depend on the receiving workspace."""
    store = DatasetStore(directory / DATASETS_DIRECTORY)
    for name in store.list_names():
        if corruptions := verify_dataset(store.get_directory(name)).damage:
            raise UserError(
                f"Run {run_name!r} cannot be exported: dataset {name!r} is corrupt ({corruptions[0].cause}). "
                f"Restore it from a copy, or keep its intact episodes: griplab dataset repair {shlex.quote(name)}"
            )
    try:
        validate_archive_classes(directory, workspace, _AllModules())
        if (policy_file := directory / ARTIFACTS_DIRECTORY / POLICY_FILE).exists():
            read(policy_file, "policy")
    except UserError as error:
        cause = str(error).replace(f"{directory}{os.sep}", "")
        raise UserError(f"Run {run_name!r} cannot be exported, because `import` would reject it. {cause}") from None


def _stage_run_files(tracker: TrackingClient, record: RunRecord, datasets: list[str], directory: Path) -> None:
    run_id = record.info.run_id
    (directory / ARTIFACTS_DIRECTORY).mkdir()
    for entry in tracker.client.list_artifacts(run_id):
        tracker.client.download_artifacts(run_id, entry.path, str(directory / ARTIFACTS_DIRECTORY))
    shutil.copytree(
        tracker.workspace.get_run_directory(run_id),
        directory / STATE_DIRECTORY,
        ignore=shutil.ignore_patterns("*.lock", ".*"),
    )
    _remove_local_paths(directory / STATE_DIRECTORY)
    for name in datasets:
        source = tracker.workspace.store.open(name).path
        with tracker.workspace.store.lock(name):
            retry_on_merge(source, partial(_copy_dataset, source, directory / DATASETS_DIRECTORY / name))


def _copy_dataset(source: Path, target: Path, parts: list[PartFile]) -> None:
    shutil.rmtree(target, ignore_errors=True)  # A concurrent merge may have interrupted an earlier attempt.
    target.mkdir(parents=True)
    for file in (source / MANIFEST_FILE, *(part.path for part in parts)):
        shutil.copyfile(file, target / file.name)


def _is_new_dataset(archive_store: DatasetStore, name: str, store: DatasetStore) -> bool:
    """Return False if `store` already has these episodes under `name`. Raise UserError if it has different ones."""
    if corruptions := verify_dataset(archive_store.get_directory(name)).damage:
        raise UserError(f"The archive's dataset {name!r} is corrupt: {corruptions[0].cause}.")
    if name not in store.list_names():
        store.check_name_available(name)
        return True
    archived, existing = archive_store.open(name), store.open(name)
    if len(archived) > len(existing) or (
        archived.read_origins() and (snapshot := archived.read()).digest != existing.read(snapshot.numbers).digest
    ):
        raise UserError(
            f"The archive's dataset {name!r} differs from this workspace's dataset of that name. "
            "Rename the existing dataset's directory, or import into another workspace."
        )
    return False


def _install_run(tracker: TrackingClient, run_id: str, description: RunDescription, directory: Path) -> None:
    try:
        restore_run(tracker.client, run_id, description)
    except MlflowException as error:
        if error.error_code == "INVALID_PARAMETER_VALUE":
            raise UserError(f"MLflow rejected the archive's run: {tracker.config.redact_error(error)}.") from None
        raise
    if (directory / ARTIFACTS_DIRECTORY).exists():
        tracker.client.log_artifacts(run_id, str(directory / ARTIFACTS_DIRECTORY))
    if (directory / "model").exists():
        upload_model(tracker.client, run_id, directory / "model", MODEL_NAME)
    state_directory = tracker.workspace.make_state_directory("runs", run_id)
    if (directory / STATE_DIRECTORY).exists():
        _remove_local_paths(directory / STATE_DIRECTORY)
        shutil.copytree(directory / STATE_DIRECTORY, state_directory, dirs_exist_ok=True)


def _install_dataset(dataset: Dataset, store: DatasetStore, name: str) -> None:
    with store.create_atomically(name, dataset.layout, dataset.synthetic) as staged_dataset:
        retry_on_merge(dataset.path, partial(_copy_dataset, dataset.path, staged_dataset.path))


def _remove_local_paths(state_directory: Path) -> None:
    """Remove machine paths from the plan. `driver_folder` would also authorize `resume` to import a rig driver."""
    with suppress(FileNotFoundError, ValueError):  # `resume` rejects a plan that is not JSON.
        if isinstance(plan := json.loads((state_directory / "plan.json").read_bytes()), dict):
            plan.pop("driver_folder", None)
            plan.pop("rig_file", None)
            (state_directory / "plan.json").write_text(json.dumps(plan, indent=2))
