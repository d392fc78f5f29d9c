"""The zip format of an exported run.

An archive is untrusted input. It holds only data files, and its member names, sizes and import strings are validated.
"""

import json
import re
import shutil
import zipfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Annotated, Any, Literal

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunTag
from mlflow.entities import Run as RunRecord
from pydantic import BaseModel, ConfigDict, Field
from safetensors import SafetensorError, safe_open

from ...components.config import validate_config
from ...components.errors import UserError
from ...components.files import write_atomically
from ...components.trust import NAME_KEYS, check_archive_name, select_import_names
from ..workspace import Workspace
from .outbox import CONTEXT_TAG

FORMAT, FORMAT_VERSION = "griplab-run", 1
RUN_FILE, ARTIFACTS_DIRECTORY, STATE_DIRECTORY, DATASETS_DIRECTORY = "run.json", "artifacts", "state", "datasets"
DATA_SUFFIXES = frozenset(
    ".csv .gif .h5 .html .jpeg .jpg .json .log .md .mp4 .pdf .png .safetensors .svg .tex .txt .webm .yaml".split()  # noqa: SIM905
)
MAX_FILES = 100_000
MAX_BYTES = 20 * 2**30
MAX_JSON_BYTES = 200 * 2**20
MAX_COMPRESSION_RATIO = 100
"""The limit that rejects zip bombs. Real runs have a compression ratio of about 2."""
MAX_NAME_LENGTH = 250

TimestampMs = Annotated[int, Field(ge=0, lt=10**13)]
"""Unix time in milliseconds."""
MetricStep = Annotated[int, Field(gt=-(2**63), lt=2**63)]


class InputRecord(BaseModel):
    """An MLflow dataset input of a run, with its role as `context`."""

    context: str
    name: str
    digest: str
    source_type: str
    source: str
    profile: str | None = None


class RunDescription(BaseModel):
    """The MLflow metadata and metric history of a run, as stored in RUN_FILE."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    name: str = Field(max_length=MAX_NAME_LENGTH)
    status: Literal["RUNNING", "SCHEDULED", "FINISHED", "FAILED", "KILLED"]
    start_ms: TimestampMs
    end_ms: TimestampMs | None = None
    tags: dict[str, str] = {}
    params: dict[str, str] = {}
    metrics: dict[str, list[tuple[float, TimestampMs, MetricStep]]] = {}
    """Each point's value, time in milliseconds and step."""
    inputs: list[InputRecord] = []


def describe_run(client: MlflowClient, record: RunRecord) -> RunDescription:
    """Return the metadata and the full metric history of the run `record`."""
    info, data = record.info, record.data
    histories = {key: client.get_metric_history(info.run_id, key) for key in data.metrics}
    return RunDescription(
        name=info.run_name[:MAX_NAME_LENGTH],  # SQLite does not enforce MLflow's limit.
        status=info.status,
        start_ms=info.start_time,
        end_ms=info.end_time,
        tags=data.tags,
        params=data.params,
        metrics={
            key: [(point.value, point.timestamp, point.step) for point in points] for key, points in histories.items()
        },
        inputs=get_dataset_inputs(record),
    )


def get_dataset_inputs(record: RunRecord) -> list[InputRecord]:
    """Return the datasets that the run `record` logged."""
    return [
        InputRecord(
            context={tag.key: tag.value for tag in entry.tags}.get(CONTEXT_TAG, ""), **entry.dataset.to_dictionary()
        )
        for entry in (record.inputs.dataset_inputs if record.inputs else [])
    ]


def restore_run(client: MlflowClient, run_id: str, description: RunDescription) -> None:
    """Log `description` to the newly created run `run_id`. This is idempotent."""
    client.log_batch(
        run_id,
        metrics=[Metric(key, *point) for key, points in description.metrics.items() for point in points],
        params=[Param(*item) for item in description.params.items()],
        tags=[RunTag(*item) for item in description.tags.items()],
    )
    for entry in description.inputs:
        dataset = Dataset(**entry.model_dump(exclude={"context"}))
        client.log_inputs(run_id, [DatasetInput(dataset, [InputTag(CONTEXT_TAG, entry.context)])])
    if description.status != "RUNNING":
        client.set_terminated(run_id, description.status, description.end_ms)


def pack_archive(directory: Path, description: RunDescription, path: Path) -> list[str]:
    """Write `description` and the artifacts, state and datasets subdirectories of `directory` to the archive `path`.

    Returns:
        The relative paths of the files that the format does not allow, which are omitted.

    Raises:
        UserError: The archive would exceed a limit that `unpack_archive` enforces.
    """
    files = {file.relative_to(directory).as_posix(): file for file in sorted(directory.rglob("*")) if file.is_file()}
    excluded_names = [name for name in files if not _is_allowed_name(name)]
    content = {"format": FORMAT, "format_version": FORMAT_VERSION, **description.model_dump()}
    with write_atomically(path) as temporary_path:
        with zipfile.ZipFile(temporary_path, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
            archive.writestr(RUN_FILE, json.dumps(content))
            for name in sorted(files.keys() - excluded_names):
                archive.write(files[name], name)
        if violation := next(_iterate_violations(archive.infolist(), temporary_path.stat().st_size), None):
            raise UserError(f"The run cannot be exported: {violation}.")
    return excluded_names


def unpack_archive(path: Path, directory: Path) -> RunDescription:
    """Extract the archive `path` into the empty `directory`, and return its run description.

    Raises:
        UserError: The archive is missing, corrupt, of a newer format, over a limit, or too large for the disk.
    """
    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    try:
        with zipfile.ZipFile(path) as archive:
            files = [
                member for member in archive.infolist() if not (member.is_dir() or _is_macos_metadata(member.filename))
            ]
            if violation := next(_iterate_violations(files, path.stat().st_size), None):
                raise UserError(f"{path} cannot be imported: {violation}.")
            description = _read_description(archive, path)
            if (size := sum(member.file_size for member in files)) > shutil.disk_usage(directory).free / 2:
                raise UserError(
                    f"Importing {path} requires {2 * size:,} free bytes in the workspace. Free some disk space."
                )
            for member in files:
                (target := directory / member.filename).parent.mkdir(parents=True, exist_ok=True)
                # Copy only the bytes, which ignores a member's symlink and executable flags.
                with archive.open(member) as source, target.open("xb") as output:
                    shutil.copyfileobj(source, output)
    except (zipfile.BadZipFile, zlib.error, EOFError, UnicodeError, RuntimeError) as error:  # The last: encrypted.
        raise UserError(f"{path} is corrupt or is not a zip file: {error}.") from None
    except FileExistsError, NotADirectoryError:
        raise UserError(f"{path} cannot be imported: two of its members have conflicting paths.") from None
    return description


def _read_description(archive: zipfile.ZipFile, path: Path) -> RunDescription:
    try:
        content = json.loads(archive.read(RUN_FILE))
        is_run_archive, is_newer = content["format"] == FORMAT, content["format_version"] > FORMAT_VERSION
    except KeyError, TypeError, ValueError, RecursionError:
        is_run_archive = is_newer = False
    if not is_run_archive:
        raise UserError(f"{path} was not written by `griplab export`: its {RUN_FILE} is missing or corrupt.")
    if is_newer:
        raise UserError(f"{path} was written by a newer griplab. Upgrade to import it.")
    return validate_config(RunDescription, content, f"{path}: {RUN_FILE}")


def _iterate_violations(files: list[zipfile.ZipInfo], archive_bytes: int) -> Iterator[str]:
    """Yield the limits that `files` violate. Their declared sizes are reliable: zipfile never reads beyond them."""
    if len(files) > MAX_FILES:
        yield f"it has {len(files):,} files, over the limit of {MAX_FILES:,}"
    size = sum(member.file_size for member in files)
    if size > MAX_BYTES:
        yield f"it unpacks to {size:,} bytes, over the limit of {MAX_BYTES:,}"
    if size > MAX_COMPRESSION_RATIO * archive_bytes:
        yield f"it unpacks to {size:,} bytes, over the limit of {MAX_COMPRESSION_RATIO} times its size"
    for member in files:
        if not _is_allowed_name(member.filename):
            yield f"{member.filename!r:.100} is not an allowed data file path"
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            yield f"{member.filename!r:.100} uses compression method {member.compress_type}; only deflate is supported"
        if member.filename.endswith(".json") and member.file_size > MAX_JSON_BYTES:
            yield f"{member.filename} has {member.file_size:,} bytes, over the limit of {MAX_JSON_BYTES:,}"


def _is_allowed_name(name: str) -> bool:
    top_directory, *parts = name.split("/")
    has_safe_parts = all(
        re.fullmatch(r"[^.\\][^\\]*", part) and len(part.encode()) < 250 and not PureWindowsPath(part).drive
        for part in parts
    )
    is_data = (
        top_directory in (ARTIFACTS_DIRECTORY, STATE_DIRECTORY, DATASETS_DIRECTORY)
        and PurePosixPath(name).suffix in DATA_SUFFIXES
    )
    return name == RUN_FILE or (is_data and has_safe_parts and name.isprintable() and len(parts) <= 8)


def _is_macos_metadata(name: str) -> bool:
    """macOS adds these files when a user repacks an archive."""
    return name.startswith("__MACOSX/") or name.rpartition("/")[2] == ".DS_Store"


def validate_archive_classes(directory: Path, workspace: Workspace, allowed_modules: Collection[str]) -> list[str]:
    """Return the `module:Class` import strings in the unpacked archive `directory`.

    Raises:
        UserError: One is neither trusted in `workspace` nor in a module of `allowed_modules`, or a file is corrupt.
    """
    names = sorted({name for document in _iterate_documents(directory) for name in _iterate_import_names(document)})
    for name in names:
        check_archive_name(name, workspace.root, allowed_modules)
    return names


def _iterate_documents(directory: Path) -> Iterator[Any]:
    for path in (
        *directory.rglob("*.safetensors"),
        *directory.glob(f"{STATE_DIRECTORY}/*.json"),
        *directory.glob(f"{DATASETS_DIRECTORY}/*/*.json"),
    ):
        try:
            if path.suffix == ".json":
                yield json.loads(path.read_bytes())
            else:
                with safe_open(path, framework="numpy") as file:
                    yield json.loads((file.metadata() or {}).get("griplab", "{}"))
        except SafetensorError, OSError, ValueError, RecursionError:
            raise UserError(f"The archive's {path.relative_to(directory)} is corrupt.") from None


def _iterate_import_names(document: Any) -> Iterator[str]:
    """Search at any depth, because plans, weight files and manifests nest import strings differently."""
    values = [document]
    while values:
        if isinstance(value := values.pop(), dict):
            values += value.values()
            yield from select_import_names(value[key] for key in NAME_KEYS if isinstance(value.get(key), str))
        elif isinstance(value, list):
            values += value
