"""A durable queue between a run and MLflow, so that an outage neither stops a run nor loses its data.

Each message is written to disk first and delivered in order. While MLflow is unavailable, all messages wait. A
message that MLflow rejects stays queued without blocking later ones. Every handler is idempotent.
"""

import json
import logging
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, LoggedModelOutput, Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from ...components.files import sync_to_disk
from .internals import delete_artifacts
from .metrics import KeyMapper, sanitize_params, sanitize_tags
from .registry import set_champion_alias, set_version_score

CONTEXT_TAG = "mlflow.data.context"
REJECTION_TAG = "not_logged"
STATUS_SUBJECT = "status"
SEND_INTERVAL_S = 5
RETRY_REJECTED_S = 300
CLOSE_TIMEOUT_S = 120

logger = logging.getLogger("griplab")


@dataclass(frozen=True)
class OutboxMessage:
    """A queued MLflow call: a `directory` with one JSON file and any files to upload."""

    directory: Path

    @property
    def files_directory(self) -> Path:
        """The directory of the files to upload."""
        return self.directory / "files"

    @property
    def rejection_path(self) -> Path:
        """The file that holds the error with which MLflow rejected the message."""
        return self.directory / "refusal.txt"

    @property
    def is_rejected(self) -> bool:
        """Whether MLflow was available and rejected the message."""
        return self.rejection_path.exists()

    @property
    def subject(self) -> str | None:
        """The status or artifact that the message sets. A later message with the same subject supersedes it."""
        fields = self._read_fields()
        if fields["kind"] in ("begin", "end"):
            return STATUS_SUBJECT
        return fields.get("name") if fields["kind"] in ("artifacts", "remove", "model") else None

    def write(self, kind: str, fields: dict[str, Any]) -> None:
        """Store `kind`, a key of HANDLERS, and `fields`, the keyword arguments of its handler."""
        (self.directory / "message.json").write_text(json.dumps({"kind": kind, **fields}))

    def send(self, client: MlflowClient, run_id: str) -> None:
        """Call the message's handler for the run `run_id`."""
        fields = self._read_fields()
        if (kind := fields.pop("kind")) is None:
            raise ValueError("the message file is corrupt")
        HANDLERS[kind](client, run_id, self.files_directory, **fields)

    def _read_fields(self) -> dict[str, Any]:
        try:
            (path,) = self.directory.glob("*.json")  # Version 0.3.0 used another file name.
            return json.loads(path.read_bytes())
        except ValueError:
            return {"kind": None}


class Outbox:
    """The message queue of one run.

    Args:
        client: The client to deliver messages with.
        directory: The queue's directory, whose name is the run id.
        format_error: Converts an exception to one line without credentials.
    """

    def __init__(self, client: MlflowClient, directory: Path, format_error: Callable[[BaseException], str]) -> None:
        self.client = client
        self.directory = directory
        self.run_id = directory.name
        self._format_error = format_error

    def list_messages(self) -> list[OutboxMessage]:
        """Return the queued messages, oldest first."""
        return [OutboxMessage(directory) for directory in sorted(self.directory.glob("[0-9]*"))]

    def deliver(self, retry_rejected_s: float = RETRY_REJECTED_S) -> str | None:
        """Send the queued messages, except those rejected in the last `retry_rejected_s` seconds.

        Returns:
            The error that shows MLflow to be unavailable, or None if every message was processed.
        """
        with FileLock(self.directory.with_suffix(".lock")):
            rejected: list[OutboxMessage] = []
            for message in self.list_messages():
                was_rejected = message.is_rejected
                if was_rejected and 0 <= time.time() - message.rejection_path.stat().st_mtime < retry_rejected_s:
                    rejected.append(message)
                    continue
                try:
                    message.send(self.client, self.run_id)
                except Exception as error:  # Each store and artifact backend has its own exception types.
                    if outage_error := self._detect_outage(error):
                        return self._format_error(outage_error)
                    self._record_rejection(message, self._format_error(error), rejected)
                    rejected.append(message)
                    continue
                superseded = [earlier for earlier in rejected if earlier.subject and earlier.subject == message.subject]
                rejected = [earlier for earlier in rejected if earlier not in superseded]
                for directory in (completed.directory for completed in (*superseded, message)):
                    # Rename first, so that a crash cannot leave a partial message in the queue.
                    shutil.rmtree(directory.rename(directory.with_name(f".sent-{directory.name}")))
                if (was_rejected or superseded) and not any(queued.is_rejected for queued in self.list_messages()):
                    with suppress(MlflowException):
                        self.client.delete_tag(self.run_id, REJECTION_TAG)
        return None

    def remove_if_empty(self) -> None:
        """Delete the directory if it holds no message. No sender may be writing to it."""
        if not any(self.directory.glob("[!.]*")):
            shutil.rmtree(self.directory, ignore_errors=True)
            self.directory.with_suffix(".lock").unlink(missing_ok=True)

    def _detect_outage(self, error: Exception) -> Exception | None:
        """Return the error of an outage, or None if MLflow responds and `error` is specific to the message."""
        if isinstance(error, MlflowException) and error.error_code == "TEMPORARILY_UNAVAILABLE":
            return error  # The database is locked, or its disk is full.
        try:
            self.client.get_run(self.run_id)
        except Exception as outage_error:
            return outage_error
        return None

    def _record_rejection(self, message: OutboxMessage, cause: str, rejected: list[OutboxMessage]) -> None:
        reported_causes = (earlier.rejection_path.read_text("utf-8") for earlier in rejected)
        if not message.is_rejected and cause not in reported_causes:
            logger.warning(
                "MLflow rejected %s of run %s: %s. Other data is still logged. The message stays in %s, and later "
                "commands retry it.",
                *(message.subject or "a message", self.run_id, cause, message.directory),
            )
            with suppress(MlflowException):
                self.client.set_tag(self.run_id, REJECTION_TAG, cause)
        message.rejection_path.write_text(cause, "utf-8")


class OutboxSender:
    """Writes an active run's messages to `outbox` and delivers them in a thread, so that control never blocks.

    Metrics are buffered for up to SEND_INTERVAL_S, because one MLflow call costs as much as a hundred points.
    """

    def __init__(self, outbox: Outbox) -> None:
        self.outbox = outbox
        outbox.remove_if_empty()
        outbox.directory.mkdir(parents=True, exist_ok=True)
        self._sequence_number = max((int(message.directory.name) for message in outbox.list_messages()), default=0)
        self._points: list[tuple[str, float, int, int]] = []
        self._outage_cause: str | None = None
        self._sequence_lock, self._flush_lock = threading.Lock(), threading.Lock()
        self._wake_event, self._close_event = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run_delivery_loop, daemon=True)
        self._thread.start()

    def add_metric(self, key: str, value: float, time_ms: int, step: int) -> None:
        """Buffer one metric point."""
        self._points.append((key, value, time_ms, step))

    def flush(self) -> None:
        """Queue the buffered metric points as one message."""
        with self._flush_lock:
            if points := self._points[:]:
                self.post("metrics", points=points)
                del self._points[: len(points)]  # Another thread may have appended more.

    def post(self, kind: str, **fields: Any) -> None:
        """Queue a message of `kind`, a key of HANDLERS, with JSON-serializable `fields`."""
        with self.post_with_files(kind, **fields):
            pass

    @contextmanager
    def post_with_files(self, kind: str, **fields: Any) -> Iterator[Path]:
        """Yield a directory for files to upload, and queue the message when the context exits without an error."""
        message = OutboxMessage(Path(tempfile.mkdtemp(prefix=".draft-", dir=self.outbox.directory)))
        try:
            message.files_directory.mkdir()
            yield message.files_directory
            message.write(kind, fields)
            for path in message.directory.rglob("*"):
                sync_to_disk(path)
            with self._sequence_lock:
                self._sequence_number += 1
                message.directory.rename(self.outbox.directory / f"{self._sequence_number:09}")
        finally:
            shutil.rmtree(message.directory, ignore_errors=True)
        self._wake_event.set()

    def close(self) -> None:
        """Attempt a final delivery for up to CLOSE_TIMEOUT_S. Undelivered messages stay on disk."""
        self._close_event.set()
        self._wake_event.set()
        self._thread.join(CLOSE_TIMEOUT_S)
        if self._outage_cause or self._thread.is_alive():
            logger.warning(
                "The last messages of this run did not reach MLflow (%s). They are queued in the workspace, "
                "and `griplab up` or the next `griplab runs` delivers them.",
                self._outage_cause or f"timeout after {CLOSE_TIMEOUT_S} s",
            )
        else:
            self.outbox.remove_if_empty()

    def _run_delivery_loop(self) -> None:
        is_final = False
        while not is_final:
            if not self._close_event.is_set():
                (self._close_event if self._outage_cause else self._wake_event).wait(SEND_INTERVAL_S)
            is_final, previous_cause = self._close_event.is_set(), self._outage_cause
            try:
                self.flush()
                self._wake_event.clear()
                self._outage_cause = self.outbox.deliver(0 if is_final else RETRY_REJECTED_S)
            except OSError as error:
                self._outage_cause = f"cannot write to the workspace: {error.strerror}"
            if self._outage_cause and not (previous_cause or is_final):
                logger.warning("MLflow is unavailable (%s). The run continues and is logged later.", self._outage_cause)
            elif previous_cause and not self._outage_cause:
                logger.warning("MLflow is available again.")


def upload_model(client: MlflowClient, run_id: str, directory: Path, name: str) -> None:
    """Log the MLflow model in `directory / name` as an output of the run `run_id`, and set its `model_uri` tag."""
    experiment_id = client.get_run(run_id).info.experiment_id
    # The id is stored beside the files, so that a retry completes this model instead of creating another.
    id_path = directory.with_name("model-id")
    if not id_path.exists() or not id_path.read_text():
        id_path.write_text(client.create_logged_model(experiment_id, name, source_run_id=run_id).model_id)
    model_id = id_path.read_text()
    client.log_model_artifacts(model_id, str(directory / name))
    client.finalize_logged_model(model_id, "READY")
    outputs = client.get_run(run_id).outputs
    if not (outputs and any(output.model_id == model_id for output in outputs.model_outputs)):
        # `runs:/ID/NAME` resolves to the model with the highest step, and a resumed run logs another model.
        client.log_outputs(run_id, [LoggedModelOutput(model_id, len(outputs.model_outputs) if outputs else 0)])
    client.set_tag(run_id, "model_uri", f"models:/{model_id}")


def _begin_run(client: MlflowClient, run_id: str, directory: Path) -> None:
    client.update_run(run_id, status="RUNNING")
    if "error" in client.get_run(run_id).data.tags:  # The error of the previous attempt.
        client.delete_tag(run_id, "error")


def _end_run(client: MlflowClient, run_id: str, directory: Path, status: str, time_ms: int) -> None:
    client.set_terminated(run_id, status, time_ms)


def _log_metrics(client: MlflowClient, run_id: str, directory: Path, points: list[tuple[str, float, int, int]]) -> None:
    keys = KeyMapper().map_names(name for name, *_ in points)  # Version 0.4.0 wrote messages with invalid names.
    metrics = [Metric(keys[name], value, time_ms, step) for name, value, time_ms, step in points]
    _log_entities(client, run_id, "metrics", metrics)


def _log_params(client: MlflowClient, run_id: str, directory: Path, values: dict[str, str]) -> None:
    _log_entities(client, run_id, "params", [Param(*item) for item in sanitize_params(values).items()])


def _set_tags(client: MlflowClient, run_id: str, directory: Path, values: dict[str, str]) -> None:
    _log_entities(client, run_id, "tags", [RunTag(*item) for item in sanitize_tags(values).items()])


def _log_entities(client: MlflowClient, run_id: str, kind: str, entities: list[Any]) -> None:
    """MLflow rejects a whole batch for one invalid entity. Log every other key, then raise the first error."""

    def log_batch(batch: list[Any]) -> None:
        arguments: dict[str, Any] = {kind: batch}
        client.log_batch(run_id, **arguments)

    try:
        log_batch(entities)
    except MlflowException as batch_error:
        if batch_error.error_code != "INVALID_PARAMETER_VALUE":
            raise
        errors = []
        for key in dict.fromkeys(entity.key for entity in entities):
            try:
                log_batch([entity for entity in entities if entity.key == key])
            except MlflowException as error:
                errors.append(error)
        if errors:
            raise errors[0] from None


def _log_artifacts(client: MlflowClient, run_id: str, directory: Path, name: str = "") -> None:
    client.log_artifacts(run_id, str(directory))


def _remove_artifact(client: MlflowClient, run_id: str, directory: Path, name: str) -> None:
    if name in [entry.path for entry in client.list_artifacts(run_id, name.rpartition("/")[0] or None)]:
        delete_artifacts(client, client.get_run(run_id).info.artifact_uri, name)


def _log_dataset(client: MlflowClient, run_id: str, directory: Path, context: str, **dataset: str) -> None:
    client.log_inputs(run_id, [DatasetInput(Dataset(**dataset), [InputTag(CONTEXT_TAG, context)])])


def _set_score(client: MlflowClient, run_id: str, directory: Path, **fields: Any) -> None:
    set_version_score(client, *(fields[key] for key in ("name", "version", "metrics", "episodes", "on")))


def _set_champion(client: MlflowClient, run_id: str, directory: Path, **fields: Any) -> None:
    set_champion_alias(client, **fields)


HANDLERS: dict[str, Callable[..., None]] = {
    "begin": _begin_run,
    "metrics": _log_metrics,
    "params": _log_params,
    "tags": _set_tags,
    "artifacts": _log_artifacts,
    "remove": _remove_artifact,
    "dataset": _log_dataset,
    "model": upload_model,
    "score": _set_score,
    "champion": _set_champion,
    "end": _end_run,
}
"""The handler of each message kind. The kinds and their fields are stored on disk, so their names are fixed."""
