"""The implementation of `replay`. It does not import Prefect, which takes longer to load than a plain page to write."""

from collections.abc import Callable
from dataclasses import dataclass

from ...components.counters import RunCounters
from ...components.errors import UserError
from ...components.replay.comparison import summarize_drift, summarize_predictions
from ...components.replay.page import describe_accuracy, describe_drift, write_page
from ...components.replay.selection import check_page_size, load_stored_episodes, select_default_episodes
from ...components.store.disk import translate_disk_errors
from ...components.store.numbering import format_numbers, parse_numbers
from ...components.tasks.catalog import describe_backend, get_backend_tags
from ..parameters import ReplayParameters
from ..tracking.client import TrackingClient
from ..workspace import Workspace

PAGE_FILE = "replay.html"


@dataclass(frozen=True)
class ReplayResult:
    """The result of `replay`. `model` and `drift` hold the prediction and drift metrics, if requested."""

    run: str
    page: str
    episodes: int
    steps: int
    synthetic: bool
    model: dict[str, float] | None
    drift: dict[str, float] | None
    repeated: list[int]
    """The numbers of the episodes whose actions were replayed."""
    backend: str | None
    """Where they were replayed: `twin`, `simulated rig` or `hardware`."""
    dataset: str | None
    """The new dataset that stores the episodes replayed on a rig."""
    robot_time_s: float
    """The robot time of the replay, including resets and invalid steps."""
    spoiled_episodes: int


def is_page_only(parameters: ReplayParameters) -> bool:
    """Return whether `parameters` request no comparison with a rig or a world model."""
    return parameters.on is None and parameters.model is None


def prepare_replay(parameters: ReplayParameters) -> Callable[[], ReplayResult]:
    """Validate `parameters`, and return the function that runs the comparisons and writes the page."""
    if not is_page_only(parameters):
        from . import replay_comparisons as comparisons
    workspace = Workspace(parameters.workspace)
    name, episodes, rig_reference, output_path = parameters.name, parameters.episodes, parameters.on, parameters.out
    dataset = workspace.store.open(name)
    numbers = (
        select_default_episodes(dataset.read()) if episodes is None else parse_numbers([str(episodes)], len(dataset))
    )
    snapshot = dataset.read(numbers)
    check_page_size(snapshot)
    recorded = load_stored_episodes(dataset, snapshot)
    target = None if rig_reference is None else comparisons.resolve_replay_rig(snapshot, rig_reference)
    replayable = (
        comparisons.select_replayable_episodes(target, recorded, require_all=episodes is not None) if target else []
    )
    if output_path and (output_path.exists() or not output_path.parent.is_dir()):
        raise UserError(f"--out must name a new file in an existing directory (got {output_path}).")
    tracker = TrackingClient(workspace)
    world_model, model_run_name = None, None
    if parameters.model is not None:
        world_model, model_run_name = comparisons.load_compatible_model(tracker, parameters.model, snapshot)

    def run_replay() -> ReplayResult:
        params = {"dataset": name, "episodes": format_numbers(numbers), "on": rig_reference, "model": model_run_name}
        tags = {"stage": "replay", "task": dataset.layout.task} | (get_backend_tags(target.spec) if target else {})
        with tracker.lifecycle.start_run(f"replay-{name}", tags, params) as run:
            run.log_dataset(snapshot, "replay")
            predictions = comparisons.predict_transitions(world_model, recorded) if world_model else {}
            accuracy = summarize_predictions(list(predictions.values())) if predictions else None
            counters = RunCounters()
            replays = (
                comparisons.replay_actions(target, replayable, episodes is not None, workspace, run, counters)
                if target
                else {}
            )
            drift = summarize_drift(list(replays.values())) if replays else None
            run.log_params({"repeated": format_numbers(replays)})
            run.log_metrics(accuracy or {}, 0, "model/")
            run.log_metrics(drift or {}, 0, "drift/")

            notes = []
            if model_run_name:
                notes.append(f"Blue: one-step predictions of the world model of {model_run_name} from each true state.")
            if target:
                backend = describe_backend(target.spec)
                notes.append(f"Pink: the same actions replayed on {target.rig.name} ({backend}), in marked episodes.")
            summaries = [describe_accuracy(accuracy)] if accuracy else []
            summaries += [describe_drift(drift, len(replays))] if drift else []
            page = (output_path or workspace.get_run_directory(run.id) / PAGE_FILE).resolve()
            with translate_disk_errors(page.parent):
                write_page(page, dataset, recorded, predictions, replays, notes, summaries)
                with run.write_artifact(PAGE_FILE) as artifact_path:
                    artifact_path.write_bytes(page.read_bytes())
        return ReplayResult(
            run=run.name,
            page=str(page),
            episodes=len(recorded),
            steps=snapshot.episodes.steps,
            synthetic=dataset.synthetic,
            model=accuracy,
            drift=drift,
            repeated=sorted(replays),
            backend=describe_backend(target.spec) if target else None,
            dataset=run.name if target and not target.rig.is_twin else None,
            robot_time_s=counters.robot_time_s,
            spoiled_episodes=counters.aborted_episodes,
        )

    return run_replay
