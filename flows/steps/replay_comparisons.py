"""Compares recorded episodes with a world model's predictions, and with an open-loop replay on a rig."""

from pathlib import Path
from typing import cast

from ...components.counters import RunCounters
from ...components.errors import RunStopped, UserError
from ...components.replay.comparison import (
    PredictionSamples,
    ReplayedEpisode,
    convert_actions,
    replay_episodes,
    sample_predictions,
    summarize_drift,
)
from ...components.replay.selection import StoredEpisode, get_recorded_spec, make_rig_problem
from ...components.rig.model_spec import ModelRigSpec
from ...components.seeds import RandomStream, make_torch_rng
from ...components.store.dataset import Snapshot
from ...components.store.numbering import format_numbers
from ...components.tasks.action_codec import get_joint_ranges
from ...components.tasks.catalog import TWIN, describe_problem, make_origin
from ...components.tasks.compatibility import check_model_compatible
from ...components.tasks.rig_problem import RigProblem
from ...components.tasks.task_environment import RigEnvironment
from ...components.world_model.ensemble import WorldModel
from ..engine.tasks import as_task
from ..live.server import open_monitored_environment
from ..tracking.artifacts import fetch_world_model
from ..tracking.client import TrackingClient
from ..tracking.run import TrackedRun
from ..workspace import Workspace
from .progress import show_progress_bar

DEFAULT_TWIN_EPISODES = 20
DEFAULT_HARDWARE_EPISODES = 5


def resolve_replay_rig(snapshot: Snapshot, rig_reference: str | Path) -> RigProblem:
    """Return the problem of `snapshot` on the rig `rig_reference`. Raise UserError if it cannot be replayed there."""
    spec = get_recorded_spec(snapshot)
    if not spec.rig:
        raise UserError(f"{spec.layout.task} is a Gymnasium environment and has no rig or twin. Omit --on.")
    if snapshot.synthetic:
        raise UserError(f"Dataset {snapshot.name!r} is synthetic, so drift is undefined. Omit --on.")
    if rig_reference == TWIN:
        return make_rig_problem(spec)
    target_spec = describe_problem(spec.layout.task, rig_reference, spec.rules)
    check_model_compatible(f"Dataset {snapshot.name!r}", spec, target_spec)
    return make_rig_problem(target_spec)


def select_replayable_episodes(
    problem: RigProblem, recorded: list[StoredEpisode], require_all: bool
) -> list[StoredEpisode]:
    """Return the episodes whose actions are within the joint ranges of `problem`, since clipping would appear as drift.

    Raises:
        UserError: No episode qualifies, or `require_all` is set and one does not.
    """
    replayable = {stored.number: stored for stored in recorded if convert_actions(problem, stored) is not None}
    out_of_range = [stored for stored in recorded if stored.number not in replayable]
    if out_of_range and (require_all or not replayable):
        keys = "range_deg or motion.speed_deg_s" if isinstance(problem.rig, ModelRigSpec) else "range_deg"
        raise UserError(
            f"Episodes {format_numbers([stored.number for stored in out_of_range])} command angles beyond the "
            f"{keys} of the rig {problem.rig.name!r}, {_describe_limits(problem)}. They were recorded with "
            f"{_describe_limits(out_of_range[0].rig_problem)}. Select other episodes with --episodes."
        )
    return list(replayable.values())


def _describe_limits(problem: RigProblem) -> str:
    rig = problem.rig
    if isinstance(rig, ModelRigSpec):
        return f"{get_joint_ranges(rig)} at {rig.motion.speed_deg_s:g} deg/s"
    return str(problem.action_codec.ranges)


def load_compatible_model(tracker: TrackingClient, reference: str, snapshot: Snapshot) -> tuple[WorldModel, str]:
    """Return the world model of the run `reference`, adapted to the actions of `snapshot`, and the run's name."""
    record, spec = tracker.repository.find_run(reference), get_recorded_spec(snapshot)
    model, name = fetch_world_model(tracker, record), record.info.run_name
    check_model_compatible(f"The world model of {name}", model.problem.spec, spec)
    return model.adapt_to(spec), name


@as_task
def predict_transitions(model: WorldModel, recorded: list[StoredEpisode]) -> dict[int, PredictionSamples]:
    """Sample one-step predictions for every recorded transition, by episode number."""
    return {
        stored.number: sample_predictions(model, stored.episode, make_torch_rng(0, RandomStream.REPORTS, stored.number))
        for stored in recorded
    }


@as_task
def replay_actions(
    problem: RigProblem,
    recorded: list[StoredEpisode],
    replay_all: bool,
    workspace: Workspace,
    run: TrackedRun,
    counters: RunCounters,
) -> dict[int, ReplayedEpisode]:
    """Replay the recorded actions on the rig, and return the results by episode number.

    Episodes on hardware cost robot time, so they are stored in a dataset that is named after `run`.
    """
    is_twin, replays = problem.rig.is_twin, {}
    default_count = DEFAULT_TWIN_EPISODES if is_twin else DEFAULT_HARDWARE_EPISODES
    episode_count = len(recorded) if replay_all else min(len(recorded), default_count)
    run.log_json("rig.json", problem.rig.model_dump(mode="json"))
    with (
        open_monitored_environment(problem, run.name) as environment,
        show_progress_bar("Replaying", episode_count) as advance,
    ):
        dataset = None if is_twin else workspace.store.create(run.name, problem.layout)

        def record_replay(replayed: ReplayedEpisode) -> None:
            if dataset is not None:
                dataset.append(replayed.episode, make_origin(problem, run.id, "recorded actions"))
            replays[replayed.recorded.number] = replayed
            run.log_metrics(summarize_drift([replayed]), len(replays), "episode_drift/")
            advance(len(replays), "")

        try:
            replay_episodes(cast(RigEnvironment, environment), recorded, episode_count, record_replay, counters)
        finally:
            run.log_metrics(
                {"robot_minutes": counters.robot_time_s / 60, "spoiled_episodes": counters.aborted_episodes}, 0
            )
        run.log_metrics(environment.get_health(), 0, "rig/")
    if dataset is not None:
        dataset.merge()
    if not replays:
        raise RunStopped(f"The first step of every episode was invalid, so nothing was compared. {counters.last_fault}")
    return replays
