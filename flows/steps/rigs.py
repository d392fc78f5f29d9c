"""Attributes stored episodes and registered models to rigs, so that no dataset or champion serves two rigs."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from mlflow.entities import Run as RunRecord

from ...components.config import read_yaml
from ...components.errors import UserError
from ...components.rig.spec import RigSpec, migrate_stored_rig, validate_rig
from ...components.store.dataset import Snapshot
from ...components.store.numbering import format_numbers
from ...components.tasks.compatibility import find_motion_difference, find_rig_difference, parse_stored_rig
from ...components.tasks.problem import ProblemSpec
from ..tracking.client import TrackingClient
from ..tracking.registry import format_model_name, get_champion
from ..workspace import Workspace

logger = logging.getLogger("griplab")


def select_single_rig(workspace: Workspace, snapshot: Snapshot, target_rig: RigSpec | None = None) -> Snapshot:
    """Return the episodes of the rig that best matches `target_rig`. Ties prefer hardware, then the latest rig.

    A dataset holds one rig, but one from an earlier release may mix several.
    """
    rigs = [rig for origin in snapshot.origins if (rig := parse_stored_rig(origin, snapshot.name))]
    if len(rigs) < len(snapshot.origins):
        return snapshot

    def rank_rig(rig: RigSpec) -> tuple[bool, ...]:
        if target_rig is None:
            return rig.is_physical, not rig.is_twin
        matches = (
            not find_rig_difference(rig, target_rig),
            not find_motion_difference(rig, target_rig),
            rig.identity == target_rig.identity,
        )
        return *matches, rig.is_physical, not rig.is_twin

    selected_rig = max(reversed(rigs), key=rank_rig)
    differences = [find_rig_difference(rig, selected_rig) for rig in rigs]
    episode_mask = np.array([difference is None for difference in differences])[snapshot.origin_index]
    if episode_mask.all():
        return snapshot
    logger.warning(
        "Episodes %s of dataset %r are left out, since another rig recorded them: %s.",
        format_numbers(snapshot.numbers[~episode_mask]),
        snapshot.name,
        next(filter(None, differences)),
    )
    return workspace.store.open(snapshot.name).read(snapshot.numbers[episode_mask])


def check_single_rig(snapshots: Sequence[Snapshot]) -> None:
    """Raise UserError if the real episodes of `snapshots` come from more than one rig."""
    dataset_by_identity = {
        rig.identity: snapshot.name
        for snapshot in snapshots
        for origin in snapshot.origins
        if (rig := parse_stored_rig(origin, snapshot.name)) and not rig.is_twin
    }
    if len(dataset_by_identity) > 1:
        sources = ", ".join(f"{name!r} is of the rig {identity}" for identity, name in dataset_by_identity.items())
        raise UserError(f"The datasets come from different rigs: {sources}. Pass the datasets of one rig.")


def sum_robot_time_by_run_id(snapshots: Sequence[Snapshot]) -> dict[str, float]:
    """Return the seconds that a rig spent on the episodes of `snapshots`, by the run that collected them."""
    totals_s: dict[str, float] = defaultdict(float)
    for snapshot in snapshots:
        for index, origin in enumerate(snapshot.origins):
            if not origin.simulated:
                totals_s[origin.run] += snapshot.episodes.select(snapshot.origin_index == index).robot_time_s
    return dict(totals_s)


def fetch_rig(tracker: TrackingClient, record: RunRecord, artifact: str = "rig.yaml") -> RigSpec:
    """Return the rig or twin that the run logged as `artifact`."""
    with tracker.repository.fetch_artifact(record, artifact, "rig file") as path:
        return validate_rig(migrate_stored_rig(read_yaml(path)), f"{artifact} of the run {record.info.run_name}")


def has_rig_episodes(snapshots: Sequence[Snapshot]) -> bool:
    """Return whether a rig recorded any real episode of `snapshots`, which makes an offline run a hardware run."""
    return any(not origin.simulated for snapshot in snapshots if not snapshot.synthetic for origin in snapshot.origins)


def get_simulated_mask(snapshot: Snapshot, is_hardware_run: bool) -> np.ndarray:
    """Return a bool mask [episodes] of the simulated episodes. It is all False unless `is_hardware_run`."""
    return np.array([is_hardware_run and origin.simulated for origin in snapshot.origins])[snapshot.origin_index]


def resolve_model_name(tracker: TrackingClient, problem: ProblemSpec) -> str:
    """Return the registered model's name, with a suffix if another rig of the same name has a champion under it."""
    name = format_model_name(tracker.config.registry_name, problem)
    if not problem.rig:
        return name
    identity = str(problem.rig.identity)
    suffixed_name = f"{name}-{hashlib.sha256(identity.encode()).hexdigest()[:6]}"
    if get_champion(tracker.client, suffixed_name):
        return suffixed_name
    promotion = find_promotion(tracker, name)
    return suffixed_name if promotion and _get_rig_identity(tracker, promotion) != identity else name


def find_promotion(tracker: TrackingClient, name: str) -> RunRecord | None:
    """Return the latest run of `promote` that scored the current champion of the model `name` as the challenger."""
    champion = get_champion(tracker.client, name)
    runs = (
        tracker.repository.search_runs(f"tags.stage = 'promote' and tags.policy_run_id = '{champion.run_id}'")
        if champion
        else []
    )
    return next((run for run in runs if run.data.params.get("model") == name), None)


def _get_rig_identity(tracker: TrackingClient, promotion: RunRecord) -> str:
    tags = promotion.data.tags
    if "simulated" in tags:
        return str(tags.get("rig_identity"))
    # Version 0.4.0 logged no identity. Its twins carry none, so the policy's own run identifies their rig.
    source = tracker.client.get_run(tags["policy_run_id"]) if tags.get("venue") == "twin" else promotion
    return str(fetch_rig(tracker, source).identity)
