"""Run lookup by name, id, tag or registry alias, and artifact downloads."""

import re
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from mlflow.entities import Run as RunRecord

from ...components.errors import UserError
from .backup import IMPORTED_TAG
from .database import FLOW_RUN_NAME_TAG, make_unknown_run_error, resolve_policy_path
from .pagination import iterate_results
from .registry import find_versions_by_alias

if TYPE_CHECKING:
    from .client import TrackingClient

WORKSPACE_TAG = "griplab.place"
"""The `workspace_id` of the workspace that last opened the run."""
IMPORTING_TAG = "griplab.importing"
"""The `workspace_id` of the importing workspace. It is deleted when the import completes."""
MIN_ID_PREFIX_LENGTH = 4
PAGE_SIZE = 1000


class RunRepository:
    """Read access to the runs of `tracker`'s experiment. A store error raises RunStopped."""

    def __init__(self, tracker: TrackingClient) -> None:
        self._tracker = tracker
        self._client = tracker.client

    def search_runs(self, filter_string: str = "", limit: int | None = None) -> list[RunRecord]:
        """Return up to `limit` runs that match `filter_string`, in MLflow's filter syntax, newest first."""
        options = {"max_results": limit or PAGE_SIZE, "order_by": ["attributes.start_time DESC"]}
        records = iterate_results(self._client.search_runs, [self._tracker.experiment_id], filter_string, **options)
        with self._tracker.translate_errors("Cannot read runs from"):
            return list(islice(records, limit))

    def search_by_name(self, name: str) -> list[RunRecord]:
        """Return the runs whose name equals `name`."""
        return [run for run in self._search_like("attributes.run_name", name) if run.info.run_name == name]

    def search_by_tag(self, key: str, value: str) -> list[RunRecord]:
        """Return the runs whose tag `key` equals `value`."""
        return [run for run in self._search_like(f"tags.`{key}`", value) if run.data.tags[key] == value]

    def find_run(self, reference: str, allow_incomplete: bool = False) -> RunRecord:
        """Return the single run that `reference` identifies.

        Args:
            reference: A run name or id, a unique prefix of either, a registry alias (`MODEL@ALIAS`, or a unique
                `ALIAS`), or the name entered in Prefect's form.
            allow_incomplete: Whether to accept a partially imported run.

        Raises:
            UserError: `reference` is a file, or matches no run, several runs or an incomplete import.
        """
        if resolve_policy_path(self._tracker.workspace, reference):
            raise UserError(f"Expected a run name or id, but {reference} is a file. `griplab runs` lists the runs.")
        matching_runs = list({run.info.run_id: run for run in self._match_reference(reference)}.values())
        if len(matching_runs) > 1:
            choices = ", ".join(f"{run.info.run_name} with id {run.info.run_id[:8]}" for run in matching_runs[:5])
            raise UserError(f"{reference!r} matches {len(matching_runs)} runs ({choices}). Use a full name or id.")
        if not matching_runs:
            raise make_unknown_run_error(reference, [run.info.run_name for run in self.search_runs(limit=100)])
        (record,) = matching_runs
        if IMPORTING_TAG in record.data.tags and not allow_incomplete:
            raise UserError(
                f"The import of run {record.info.run_name!r} is incomplete. If it was interrupted, repeat "
                "`griplab import`, or delete the run with `griplab remove`."
            )
        return record

    def is_incomplete_import(self, record: RunRecord) -> bool:
        """Return whether `griplab import` created the run `record` in this workspace and has not completed it."""
        tags, is_private = record.data.tags, self._tracker.has_private_database
        if IMPORTING_TAG in tags:
            return is_private or tags[IMPORTING_TAG] == self._tracker.workspace.workspace_id
        # Version 0.4.0 set no marker. It created the run without tags, and ended it after it had logged them.
        has_import_tags = WORKSPACE_TAG not in tags and (IMPORTED_TAG in tags or tags.keys() <= {"mlflow.runName"})
        return is_private and record.info.status == "RUNNING" and has_import_tags

    @contextmanager
    def fetch_artifact(self, record: RunRecord, artifact: str, description: str) -> Iterator[Path]:
        """Yield a local path of the top-level `artifact` of the run `record`, even if MLflow rejected its upload.

        The path is valid only within the context. If the artifact is missing, raise a UserError that calls it
        `description`.
        """
        run_id, name = record.info.run_id, record.info.run_name
        for message in reversed(self._tracker.get_outbox(run_id).list_messages()):
            if message.is_rejected and (message.files_directory / artifact).exists():
                yield message.files_directory / artifact
                return
        with tempfile.TemporaryDirectory() as directory:
            with self._tracker.translate_errors(f"Cannot download the {description} of run {name!r} from"):
                if artifact not in [entry.path for entry in self._client.list_artifacts(run_id)]:
                    is_resumable = record.info.status != "FINISHED" and record.data.tags.get("stage") == "train"
                    hint = f" It did not finish: try `griplab resume {shlex.quote(name)}`." if is_resumable else ""
                    raise UserError(f"The run {name} has no {description}.{hint}")
                path = self._client.download_artifacts(run_id, artifact, directory)
            yield Path(path)

    def _match_reference(self, reference: str) -> list[RunRecord]:
        if not reference:
            return []
        # A name that equals an alias is ambiguous, so that no run can shadow the champion.
        exact_matches = self.search_by_name(reference) + self._search_by_alias(reference)
        if exact_matches := exact_matches or self.search_by_tag(FLOW_RUN_NAME_TAG, reference):
            return exact_matches
        candidates = self._search_like("attributes.run_name", reference, "%")
        prefix_matches = [run for run in candidates if run.info.run_name.startswith(reference)]
        if len(reference) >= MIN_ID_PREFIX_LENGTH and re.fullmatch("[0-9a-f]+", reference):
            prefix_matches += self._search_like("attributes.run_id", reference, "%")
        return prefix_matches

    def _search_like(self, field: str, text: str, wildcard: str = "") -> list[RunRecord]:
        """Return a superset of the matches: MLflow's filters have no escapes, so `_` replaces special characters."""
        pattern = re.sub(r"[^\w-]", "_", text)
        return self.search_runs(f"{field} LIKE '{pattern}{wildcard}'")

    def _search_by_alias(self, reference: str) -> list[RunRecord]:
        model_name, _, alias = reference.removeprefix("models:/").rpartition("@")
        with self._tracker.translate_errors("Cannot read the registry of"):
            versions = find_versions_by_alias(self._client, self._tracker.config.registry_name, model_name, alias)
            if len(versions) > 1:
                choices = ", ".join(f"{version.name}@{alias}" for version in versions)
                raise UserError(f"{len(versions)} registered models have the alias {alias!r}. Choose from: {choices}.")
            return [self._client.get_run(version.run_id) for version in versions if version.run_id]
