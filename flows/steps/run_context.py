"""MLflow run creation and logging that several flows share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...components.config import to_yaml
from ...components.evaluation.media import plot_model_accuracy
from ...components.settings import Settings
from ...components.tasks.catalog import get_backend_tags
from ...components.tasks.problem import Problem, ProblemSpec, Steps
from ...components.trust import add_trusted_names
from ...components.world_model.accuracy import ModelAccuracy, measure_accuracy
from ...components.world_model.ensemble import WorldModel
from ...components.world_model.rollouts import Rollouts
from ..presets import flatten_settings
from ..tracking.client import TrackingClient
from ..tracking.run import TrackedRun


@contextmanager
def start_run(
    tracker: TrackingClient, stage: str, problem: ProblemSpec, settings: Settings, seed: int, **params: Any
) -> Iterator[TrackedRun]:
    """Start an MLflow run with the name, tags, settings and rig file of every stage, plus the non-None `params`."""
    task, preset = problem.layout.task, params.get("preset")
    tags = {"stage": stage, "task": task, "seed": str(seed)} | get_backend_tags(problem)
    tags |= {"preset": preset} if preset else {}
    tags["task_rules"] = problem.rules.model_dump_json()
    specified_params = {name: value for name, value in params.items() if value is not None}
    name_parts = [task.rpartition(":")[2], preset, None if stage == "train" else stage, f"s{seed}"]
    all_params = {"task": task, "seed": seed} | specified_params | flatten_settings(settings.model_dump(mode="json"))
    with tracker.lifecycle.start_run("-".join(filter(None, name_parts)), tags, all_params) as run:
        add_trusted_names(tracker.workspace.root, [task, *settings.classes])
        if problem.rig:
            with run.write_artifact("rig.yaml") as path:
                path.write_text(to_yaml(problem.rig), encoding="utf-8")
        yield run


def get_result_fields(tracker: TrackingClient, run: TrackedRun) -> dict[str, Any]:
    """Return the `FlowResult` fields of `run`."""
    uri = tracker.config.public_uri if not tracker.config.get_database_path(tracker.workspace) else tracker.uri
    return {"run": run.name, "run_id": run.id, "tracking_uri": uri, "artifacts": run.record.info.artifact_uri}


def log_model_accuracy(
    run: TrackedRun, model: WorldModel, held_out: Steps, step: int, with_figure: bool
) -> ModelAccuracy:
    """Evaluate `model` on the `held_out` transitions, and log its metrics at `step` and optionally a figure."""
    accuracy = measure_accuracy(model, held_out)
    run.log_metrics(accuracy.to_metrics(), step, "model/")
    run.set_tags({"model_uncertainty": accuracy.uncertainty})
    if with_figure:
        with run.write_artifact("model_accuracy.png") as path:
            plot_model_accuracy(accuracy).savefig(path)
    return accuracy


def log_rollout_sample(run: TrackedRun, problem: Problem, rollouts: Rollouts, count: int = 10) -> None:
    """Log the first `count` of `rollouts` as the artifact synthetic_rollouts.json."""
    episodes = rollouts.to_episodes(problem)
    sample = [
        {name: getattr(rollout, name).tolist() for name in ("observations", "goals", "actions", "rewards")}
        | {"terminated": bool(rollout.terminated[0])}
        for rollout, _ in zip(episodes.split(), range(count), strict=False)
    ]
    run.log_json("synthetic_rollouts.json", {"synthetic": True, "rollouts": sample})
