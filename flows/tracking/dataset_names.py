"""Maps runs to the names of their datasets. A run can be renamed in MLflow; its datasets keep its original name."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from mlflow.entities import Run as RunRecord

from ...components.errors import UserError
from ...components.store.blocks import decode_block
from ...components.store.manifest import Origin, list_parts
from ..workspace import Workspace
from .archive import get_dataset_inputs

DATASET_NAME_TAG = "dataset_name"
TEST_DATASET_SUFFIX = "-tests"
GENERATED_RUN_NAME = re.compile(r".*-[0-9a-f]{6}")


def get_dataset_name(workspace: Workspace, record: RunRecord) -> str:
    """Return the name of the dataset that the run `record` records, which need not exist.

    The dataset of its final evaluation adds TEST_DATASET_SUFFIX.
    """
    return get_dataset_names(workspace, [record])[record.info.run_id]


def get_dataset_names(workspace: Workspace, records: Sequence[RunRecord]) -> dict[str, str]:
    """Return dataset names by run id. Runs of version 0.4.0 and earlier lack DATASET_NAME_TAG and need inference."""
    names = {record.info.run_id: record.data.tags.get(DATASET_NAME_TAG, "") for record in records}
    untagged_records = [record for record in records if not names[record.info.run_id]]
    generated_names = set(filter(_is_generated, workspace.store.list_names())) if untagged_records else set()
    names_by_writer: dict[str, str] | None = None
    for record in untagged_records:
        run_id, name = record.info.run_id, record.info.run_name
        if name not in generated_names:
            if names_by_writer is None:
                names_by_writer = _index_by_writer(workspace.datasets_directory, sorted(generated_names))
            candidates = [names_by_writer.get(run_id), *_iterate_unplanned_inputs(workspace, record)]
            name = next((entry for entry in candidates if entry and entry != record.data.params.get("into")), name)
        names[run_id] = name
    return names


def _is_generated(dataset_name: str) -> bool:
    return bool(GENERATED_RUN_NAME.fullmatch(dataset_name.removesuffix(TEST_DATASET_SUFFIX)))


def _index_by_writer(datasets_directory: Path, dataset_names: Sequence[str]) -> dict[str, str]:
    """Return dataset names, without TEST_DATASET_SUFFIX, by the id of the run that created the dataset."""
    training_runs: dict[str, str] = {}
    first_writers: dict[str, str] = {}
    for name in dataset_names:
        origins = list(_iterate_origins(datasets_directory / name))
        # A training run stores its name as `policy`. Its dataset may start with a copy of its parent run's episodes.
        if training_origin := next((origin for origin in origins if origin.policy == name), None):
            training_runs[training_origin.run] = name
        elif origins:
            first_writers.setdefault(origins[0].run, name.removesuffix(TEST_DATASET_SUFFIX))
    return first_writers | training_runs


def _iterate_origins(dataset_directory: Path) -> Iterator[Origin]:
    """Skip corrupt files, so that the dataset of a renamed run is still found and reported as corrupt."""
    with suppress(FileNotFoundError):
        for part in list_parts(dataset_directory)[0]:
            with suppress(UserError, FileNotFoundError):
                yield from decode_block(part.read_bytes(), part.path, frames=False).header.origins


def _iterate_unplanned_inputs(workspace: Workspace, record: RunRecord) -> Iterator[str]:
    """Yield training inputs that are not in the plan's `data`. An imported run's id is in no dataset origin."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        plan = json.loads((workspace.get_run_directory(record.info.run_id) / "plan.json").read_bytes())
        planned_names = {dataset["name"] for dataset in plan["data"]}
        yield from (
            dataset.name
            for dataset in get_dataset_inputs(record)
            if dataset.context == "training" and dataset.name not in planned_names
        )
