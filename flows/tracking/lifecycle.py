"""State transitions of runs: starting, reopening, locking, and reconciling after a crash or an outage."""

import re
import secrets
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout
from mlflow.entities import Run as RunRecord

from ...components.errors import RunStopped, UserError
from ...components.rig.queue import queue_as
from .database import FLOW_RUN_NAME_TAG
from .dataset_names import DATASET_NAME_TAG, get_dataset_name
from .internals import STORE_ERRORS
from .metrics import sanitize_params, sanitize_tags
from .outbox import RETRY_REJECTED_S, STATUS_SUBJECT, Outbox
from .repository import WORKSPACE_TAG
from .run import TrackedRun, get_provenance_tags

if TYPE_CHECKING:
    from .client import TrackingClient

RUN_PARAMS = ("init", "policy", "model")
"""The params whose values name other runs."""
INPUT_RUNS_TAG = "griplab.input_run_ids"
"""The space-separated ids of the runs that RUN_PARAMS name. Unlike a name, an id never changes."""
DESCRIPTION_TAG = "mlflow.note.content"
GENERATED_DESCRIPTION_PREFIX = "[This run in"
RUN_LOCK_FILE = "alive.lock"
RUN_LOCK_TIMEOUT_S = 3
MAX_LABEL_BYTES = 80


class RunLifecycle:
    """Starts, locks and ends the runs of `tracker`'s experiment."""

    def __init__(self, tracker: TrackingClient) -> None:
        self._tracker = tracker
        self._client = tracker.client
        self._workspace = tracker.workspace

    @contextmanager
    def start_run(self, label: str, tags: Mapping[str, str], params: Mapping[str, Any]) -> Iterator[TrackedRun]:
        """Create a run and yield it. It ends as FINISHED, as FAILED on an exception, or as KILLED on an interrupt.

        Args:
            label: The start of the run name, to which a random suffix is added.
            tags: Tags in addition to the provenance tags and those of `apply_run_tags`.
            params: Hyperparameters, which are converted to strings.

        Raises:
            RunStopped: MLflow cannot create the run.
        """
        tracker = self._tracker
        name = _generate_run_name(tracker.context_tags.get(FLOW_RUN_NAME_TAG, label))
        all_tags = get_provenance_tags(self._workspace) | dict(tags) | dict(tracker.context_tags)
        all_tags |= {WORKSPACE_TAG: self._workspace.workspace_id, DATASET_NAME_TAG: name}
        params = sanitize_params(params)
        input_names = [params[key] for key in RUN_PARAMS if key in params]
        if input_runs := [run for input_name in input_names for run in tracker.repository.search_by_name(input_name)]:
            all_tags[INPUT_RUNS_TAG] = " ".join(run.info.run_id for run in input_runs)
        with tracker.translate_errors("Cannot start a run in"):
            record = self._client.create_run(tracker.experiment_id, run_name=name, tags=sanitize_tags(all_tags))
        with self.reopen_run(record, params) as run:
            yield run

    @contextmanager
    def reopen_run(self, record: RunRecord, params: Mapping[str, Any] | None = None) -> Iterator[TrackedRun]:
        """Lock the run `record`, mark it RUNNING, log `params` and yield it. It ends as in `start_run`."""
        name, outbox = record.info.run_name, self._tracker.get_outbox(record.info.run_id)
        with self.lock_run(record), queue_as(f"run {name}"):
            with self._tracker.translate_errors(f"Cannot read run {name!r} from"):
                run = TrackedRun(outbox, record, self._workspace.store, get_dataset_name(self._workspace, record))
            status, error_message = "KILLED", None
            try:
                run.begin()
                identity_tags = {WORKSPACE_TAG: self._workspace.workspace_id, DATASET_NAME_TAG: run.dataset_name}
                run.set_tags(self._link_to_prefect(record) | identity_tags)
                if params:
                    run.log_params(params)
                if self._tracker.backup:
                    with suppress(OSError):
                        outbox.deliver()  # The backup must include the params, in case the process is killed.
                    self.back_up_database()
                yield run
                status = "FINISHED"
            except Exception as error:
                status, error_message = "FAILED", str(error)
                raise
            finally:
                run.end(status, error_message)
                self.back_up_database()

    @contextmanager
    def lock_run(self, record: RunRecord) -> Iterator[None]:
        """Hold the inter-process lock of the run `record`. Raise UserError if another process holds it."""
        self._workspace.make_state_directory("runs", record.info.run_id)
        lock = self._create_run_lock(record.info.run_id)
        try:
            acquired_lock = lock.acquire(timeout=RUN_LOCK_TIMEOUT_S)
        except Timeout:
            raise UserError(
                f"Run {record.info.run_name!r} is locked by another process ({lock.lock_file}). "
                "Stop that process or wait until it exits."
            ) from None
        with acquired_lock:
            yield

    def back_up_database(self) -> None:
        """Update the backup, if the backend store is SQLite. A failure only logs a warning."""
        if self._tracker.backup:
            self._tracker.backup.save()

    def reconcile_runs(self, retry_rejected_s: float = RETRY_REJECTED_S) -> None:
        """Deliver the messages that ended runs left, and mark runs whose process died as KILLED.

        A rejected message is retried only after `retry_rejected_s`. Anything that fails is left for the next call.
        """
        recoverable_errors = (Timeout, OSError, RunStopped, *STORE_ERRORS)
        has_changes = False
        for outbox in self._tracker.list_outboxes():
            with suppress(*recoverable_errors), self._create_run_lock(outbox.run_id).acquire(timeout=0):
                has_changes |= self._drain_outbox(outbox, retry_rejected_s)
        with suppress(*recoverable_errors):
            for record in filter(self._is_local, self._tracker.repository.search_runs("attributes.status = 'RUNNING'")):
                with suppress(Timeout), self._create_run_lock(record.info.run_id).acquire(timeout=0):
                    if self._is_orphaned(record.info.run_id):
                        self._set_killed(record.info.run_id)
                        has_changes = True
        if has_changes:
            self.back_up_database()

    @property
    def has_undelivered_messages(self) -> bool:
        """Whether any message waits for MLflow to become available. Rejected messages do not count."""
        outboxes = self._tracker.list_outboxes()
        return any(not message.is_rejected for outbox in outboxes for message in outbox.list_messages())

    def mark_killed(self, run_id: str) -> None:
        """End the run `run_id`, whose process died, as KILLED."""
        self._set_killed(run_id)
        self.back_up_database()

    def _set_killed(self, run_id: str) -> None:
        self._client.set_tag(run_id, "error", "Its process died.")
        self._client.set_terminated(run_id, "KILLED")

    def _drain_outbox(self, outbox: Outbox, retry_rejected_s: float) -> bool:
        """Return whether any message was delivered."""
        # The lookup raises for a run on a server that mlflow.yaml no longer names, so its messages are retained.
        if self._client.get_run(outbox.run_id).info.lifecycle_stage != "active":
            return False
        message_count = len(outbox.list_messages())
        outbox.deliver(retry_rejected_s)
        outbox.remove_if_empty()
        return len(outbox.list_messages()) < message_count

    def _is_orphaned(self, run_id: str) -> bool:
        """Return whether the run is RUNNING with no status change queued. The caller holds the run's lock."""
        messages = self._tracker.get_outbox(run_id).list_messages()
        has_queued_status = any(message.subject == STATUS_SUBJECT for message in messages)
        return not has_queued_status and self._client.get_run(run_id).info.status == "RUNNING"

    def _is_local(self, record: RunRecord) -> bool:
        """In a shared store, a run may be alive in another workspace, including the one that this is a copy of."""
        has_local_tag = record.data.tags.get(WORKSPACE_TAG) == self._workspace.workspace_id
        was_started_here = self._tracker.has_private_database or has_local_tag
        return was_started_here and self._workspace.get_run_directory(record.info.run_id).exists()

    def _create_run_lock(self, run_id: str) -> FileLock:
        """The operating system releases this lock when its process exits, even after SIGKILL."""
        return FileLock(self._workspace.get_run_directory(run_id) / RUN_LOCK_FILE)

    def _link_to_prefect(self, record: RunRecord) -> dict[str, str]:
        """Link the current Prefect flow run to `record`, and return the tags that link back."""
        if "prefect" not in sys.modules:  # There is then no flow run, and the import takes seconds.
            return {}
        from ..engine.client import link_flow_run

        tags = link_flow_run(self._workspace, record.info.run_name, self._tracker.get_run_url(record.info.run_id))
        description = record.data.tags.get(DESCRIPTION_TAG, GENERATED_DESCRIPTION_PREFIX)
        if not description.startswith(GENERATED_DESCRIPTION_PREFIX):
            tags.pop(DESCRIPTION_TAG, None)  # Preserve a description that the user wrote.
        return tags


def _generate_run_name(label: str) -> str:
    slug = re.sub(r"[\W_]+", "-", label).strip("-").lower().encode()[:MAX_LABEL_BYTES].decode(errors="ignore")
    return f"{slug or 'run'}-{secrets.token_hex(3)}"
