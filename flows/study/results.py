"""Read the scores and evaluation conditions of MLflow runs, for reports and for a study's results table."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from mlflow.entities import Run as RunRecord

from ...components.backends import DEMO_NAME_PREFIX, get_backend_label, is_simulated_run
from ...components.config import read_yaml
from ...components.errors import UserError
from ...components.report.results import ConditionValues, EvaluationConditions, EvaluationPoint, RunResult
from ...components.rig.connection import RigIdentity
from ...components.rig.model_spec import ModelRigSpec
from ...components.rig.spec import migrate_stored_rig, validate_rig
from ...components.spreadsheet import Row
from ...components.tasks.task import Rules
from ..tracking.artifacts import fetch_weights
from ..tracking.client import TrackingClient
from ..tracking.metrics import read_metric_history
from .grid import Cell

TABLE_FILE = "results.csv"
TABLE_METRICS = {
    "real_steps": "real_steps",
    "robot_minutes": "robot_minutes",
    "test_episodes": "test/episodes",
    "success_rate": "test/success_rate",
    "mean_return": "test/mean_return",
}
"""The MLflow metric of each column of `TABLE_FILE`."""
IDENTITY_FIELDS = {"name", "simulated", "twin_of"}


def get_exclusion_reason(record: RunRecord) -> str | None:
    """Return why `record` has no final score, or None if it has one."""
    if record.info.status != "FINISHED":
        return record.data.tags.get("error", "").partition("\n")[0] or "The run has not finished."
    return None if "test/mean_return" in record.data.metrics else "The run has no evaluation episodes."


def describe_fallback(training: RunRecord) -> str:
    """Return the label suffix of a run that fell back to another preset, or an empty string."""
    fallback_preset = training.data.tags.get("went_on_as")
    return f", went on as {fallback_preset}" if fallback_preset else ""


def read_run_result(
    tracking: TrackingClient, record: RunRecord, label: str, training: RunRecord | None = None
) -> RunResult:
    """Read the result of `record`. If it only evaluated a policy, `training` is the run that trained that policy."""

    def read_history(key: str) -> dict[int, float]:
        points = read_metric_history(tracking.client, record.info.run_id, key) if key in metrics else {}
        return {step: point.value for step, point in points.items()}

    training = training or record
    metrics, tags, training_data = record.data.metrics, record.data.tags, training.data
    steps, robot_minutes = int(training_data.metrics["real_steps"]), training_data.metrics["robot_minutes"]
    simulated_steps = int(training_data.metrics.get("simulated_steps", 0))
    conditions = read_conditions(tracking, record, training)
    # Steps in a twin are not real on any rig, and steps on a simulated rig are not real on hardware.
    if conditions.is_on_rig and read_training_backend(tracking, training) not in ("hardware", conditions.backend):
        steps, robot_minutes, simulated_steps = 0, 0.0, steps + simulated_steps

    has_success = "test/success_rate" in metrics
    key, scale = ("success_rate", 100) if has_success else ("mean_return", 1)
    minutes, episode_counts = read_history("check/after_robot_minutes"), read_history("check/episodes")
    evaluations = [
        (step, minutes[step], score, episode_counts[step]) for step, score in read_history(f"check/{key}").items()
    ]
    evaluations.append((steps, robot_minutes, metrics[f"test/{key}"], metrics["test/episodes"]))
    returns = list(read_history("collect/return").values())
    quantities = [name.removeprefix("model/error/") for name in metrics if name.startswith("model/error/")]
    return RunResult(
        task=tags["task"],
        preset=training_data.tags.get("preset", ""),
        label=label,
        seed=int(training_data.tags["seed"]),
        has_success=has_success,
        # Rounded, because 0.95 * 100 could fall below the 95 % threshold in floating point.
        evaluation_points=[
            EvaluationPoint(step, elapsed_minutes, round(score * scale, 6), int(count))
            for step, elapsed_minutes, score, count in evaluations
        ],
        returns=np.array(returns[int(training_data.params.get("exploration.warmup_episodes", 0)) :] or returns),
        model_errors={
            name: (metrics[f"model/error/{name}"], metrics[f"model/nothing_moves/{name}"]) for name in quantities
        },
        run=record.info.run_name,
        conditions=conditions,
        simulated_steps=simulated_steps,
        aborted_test_episodes=int(metrics.get("test/spoiled_episodes", 0)),
        initial_fit_run=training_data.tags.get("initial_fit_run"),
        initial_fit_robot_minutes=training_data.metrics.get("initial_fit_robot_minutes"),
    )


def build_result_row(cell: Cell, grid_keys: Sequence[str], run: RunRecord | None, error: str | None) -> Row:
    """Return the row of `cell` in `TABLE_FILE`, with one column per setting in `grid_keys`."""
    is_finished = run is not None and run.info.status == "FINISHED"
    metrics: Mapping[str, float] = run.data.metrics if run and is_finished else {}
    values = {name: metrics.get(key) for name, key in TABLE_METRICS.items()}
    return {
        "task": cell.task,
        "preset": cell.settings.get("learner") or cell.preset,
        "variant": cell.variant,
        **{key: cell.point.get(key, "") for key in grid_keys},
        "budget": cell.budget_label,
        "seed": cell.seed,
        "status": "finished" if is_finished else "failed",
        **values,
        **{name: int(count) for name in ("real_steps", "test_episodes") if (count := values[name]) is not None},
        "run": run and run.info.run_name,
        "run_id": run and run.info.run_id,
        "error": None if is_finished else error or "The run did not finish.",
        "went_on_as": run.data.tags.get("went_on_as") if run else None,
    }


def read_conditions(tracking: TrackingClient, record: RunRecord, training: RunRecord) -> EvaluationConditions:
    """Return the conditions of `record`. `training` is the run that trained its policy, and may be `record`."""
    tags = record.data.tags
    backend, rules = get_backend_label(tags["venue"], is_simulated_run(tags)), _read_rules(tracking, record, training)
    if backend == "gym":
        return EvaluationConditions(backend, rules=rules)
    rig_values = _read_rig_values(tracking, record)
    if backend == "twin":
        twin = validate_rig(migrate_stored_rig(rig_values), f"The rig.yaml of {record.info.run_name}")
        twin_values = twin.model_dump(mode="json", exclude=IDENTITY_FIELDS)
        if isinstance(twin, ModelRigSpec):  # The model's content matters, and its path does not.
            twin_values["model"] = hashlib.sha256(twin_values.pop("mjcf").encode()).hexdigest()[:8]
        twin_parameters = tuple(_flatten_values(twin_values))
        return EvaluationConditions(
            backend, str(twin.identity or twin.name), rules, twin_parameters, tags.get("twin_fit_run", "")
        )
    # Runs of version 0.4.0 have no rig_identity tag.
    identity = RigIdentity(rig_values["name"], rig_values.get("driver") or "hardware", backend != "hardware")
    return EvaluationConditions(backend, tags.get("rig_identity", str(identity)), rules)


def read_training_backend(tracking: TrackingClient, training: RunRecord) -> str:
    """Return the backend that produced the run's `real_steps`. For an offline run, that is the backend of its data."""
    tags = training.data.tags
    if tags["venue"] == "hardware" or tags.get("real_steps_on") != "hardware":
        return get_backend_label(tags["venue"], is_simulated_run(tags))
    is_demo = tags.get("rig", "").startswith(DEMO_NAME_PREFIX)
    is_simulated = is_demo or ("rig" in tags and bool(_read_rig_values(tracking, training).get("simulated")))
    return get_backend_label("hardware", is_simulated)


def _read_rig_values(tracking: TrackingClient, record: RunRecord) -> dict[str, Any]:
    if "twin_fit_run" in record.data.tags:  # An offline run trains with rig.yaml, but is evaluated in a fitted twin.
        with suppress(UserError), tracking.repository.fetch_artifact(record, "test_rig.yaml", "test rig file") as path:
            return read_yaml(path)
    with tracking.repository.fetch_artifact(record, "rig.yaml", "rig file") as path:
        return read_yaml(path)


def _read_rules(tracking: TrackingClient, record: RunRecord, training: RunRecord) -> ConditionValues:
    """Return the rules with the task's defaults filled in, so that a default equals the same value set explicitly."""
    if "task_rules" in record.data.tags:
        rules = json.loads(record.data.tags["task_rules"])
    else:  # Version 0.4.0 logs only the overrides. Its policy file holds the values that the training run resolved.
        rules = {}
        with suppress(UserError):
            rules = fetch_weights(tracking, training, "policy").problem.rules.model_dump()
        for name in Rules.model_fields:
            value, training_value = (run.data.params.get(f"task.{name}", "None") for run in (record, training))
            if value != "None" or training_value != "None":
                rules[name] = None if value == "None" else float(value)
    return tuple((f"task.{name}", _format_value(rules.get(name))) for name in Rules.model_fields)


def _flatten_values(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for name in sorted(value):
            yield from _flatten_values(value[name], f"{key}.{name}" if key else name)
    else:
        yield key, _format_value(value)


def _format_value(value: Any) -> str:
    return "default" if value is None else str(value).removesuffix(".0")
