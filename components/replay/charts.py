"""The time-series charts of an episode on the replay page."""

from typing import Any

import numpy as np
import torch

from ..tasks.model_problem import ModelProblem
from ..tasks.rendering import compute_error_rates
from .comparison import PredictionSamples, ReplayedEpisode
from .selection import StoredEpisode
from .serialization import Json, to_rounded_list

PREDICTION_TITLES = {
    "object_deg": "Rotation per step, deg",
    "object_x_mm": "Displacement in x, mm",
    "object_y_mm": "Displacement in y, mm",
}
MAX_LINES = 8
MAX_SENSOR_CHARTS = 6
LOAD_SENSOR = "servo_load"


def split_unit(name: str) -> tuple[str, str]:
    """Split a metric `name` such as `servo_1_deg` into the label "servo 1" and the unit "deg"."""
    label, _, unit = name.replace("_", " ").rpartition(" ")
    return label, unit


def make_charts(
    recorded: StoredEpisode, predictions: PredictionSamples | None, replay: ReplayedEpisode | None
) -> list[Json]:
    """Return the charts of `recorded`, with those of `predictions` and `replay` if given."""
    return [
        *_make_error_charts(recorded, replay),
        *(_make_prediction_charts(predictions) if predictions else []),
        *(_make_drift_charts(replay) if replay else []),
        *_make_recording_charts(recorded),
    ]


def _make_error_charts(recorded: StoredEpisode, replay: ReplayedEpisode | None) -> list[Json]:
    episode, problem = recorded.episode, recorded.problem
    if not episode.goals.size:
        return []
    if not problem:
        achieved = episode.observations[:, episode.observations.shape[1] - episode.goals.shape[1] :]
        if achieved.shape != episode.goals.shape:
            return []
        return [_make_chart("Error", [_make_line("recorded", np.linalg.norm(episode.goals - achieved, axis=1))])]
    task = problem.task

    def compute_goal_error(observations: np.ndarray) -> np.ndarray:
        goals = torch.tensor(episode.goals[: len(observations)])
        return task.offset(task.achieved(problem.get_object_pose(observations)), goals).norm(dim=-1).numpy()

    lines = [_make_line("recorded", compute_goal_error(episode.observations), "recorded")]
    if replay:
        lines.append(_make_line("replayed", compute_goal_error(replay.observations), "replayed"))
    unit = {(0.0, 1.0): ", deg", (1.0, 0.0): ", mm"}.get(compute_error_rates(task), "")
    return [_make_chart(f"Error{unit}", lines, target=task.tolerance)]


def _make_prediction_charts(predictions: PredictionSamples) -> list[Json]:
    charts = []
    for column, name in enumerate(predictions.names):
        low, median, high = predictions.quantiles[..., column]
        lines = [
            _make_line("recorded", predictions.observed[:, column], "recorded"),
            _make_line("model", median, "predicted"),
        ]
        title = PREDICTION_TITLES.get(name, f"Change of {name.replace('_', ' ')}")
        charts.append(_make_chart(title, lines, per_step=True, band=[to_rounded_list(low), to_rounded_list(high)]))
    return charts


def _make_drift_charts(replay: ReplayedEpisode) -> list[Json]:
    drift, joint_labels = replay.compute_drift(), _get_joint_labels(replay.recorded)
    joint_drifts = [drift.pop(name) for name in list(drift) if name.startswith(("servo_", "joint_"))]
    pose_lines = [_make_line(", ".join(split_unit(name)), values) for name, values in drift.items()]
    joint_lines = [_make_line(label, values) for label, values in zip(joint_labels, joint_drifts, strict=False)]
    charts = [_make_chart("Drift from the recording", pose_lines), _make_chart("Drift by servo, deg", joint_lines)]
    return [chart for chart in charts if chart["lines"]]


def _make_recording_charts(recorded: StoredEpisode) -> list[Json]:
    episode, problem, joint_labels = recorded.episode, recorded.problem, _get_joint_labels(recorded)
    charts, decimals = [], 3
    sensor_names = [LOAD_SENSOR] if LOAD_SENSOR in episode.sensors else []
    if isinstance(problem, ModelProblem):
        joints_deg, goals_deg, _ = problem.kinematics.split_observation(episode.observations)
        charts.append(_make_chart("Joint angle, deg", _make_lines(joints_deg, joint_labels, 1)))
        charts.append(_make_chart("Joint goal, deg", _make_lines(goals_deg[1:], joint_labels, 1), per_step=True))
        sensor_names, decimals = list(dict.fromkeys([*sensor_names, *episode.sensors]))[:MAX_SENSOR_CHARTS], 2
    action_lines = _make_lines(episode.actions, joint_labels, decimals)
    charts.append(_make_chart("Action", action_lines, per_step=True, range=[-1, 1]))
    for name in sensor_names:
        values = episode.sensors[name]
        labels = joint_labels if name == LOAD_SENSOR or values[0].size == len(joint_labels) else []
        charts.append(_make_chart(name.replace("_", " ").capitalize(), _make_lines(values, labels)))
    if not problem:
        charts.append(_make_chart("Observation", _make_lines(episode.observations, [])))
    if not problem or problem.task.judges_whole_step:
        charts.append(_make_chart("Reward", [_make_line("reward", episode.rewards)], per_step=True))
    return charts


def _get_joint_labels(recorded: StoredEpisode) -> list[str]:
    problem = recorded.problem
    if isinstance(problem, ModelProblem):
        return problem.rig.joint_names
    return [f"servo {joint.id}" for joint in problem.rig.joints] if problem else []


def _make_lines(columns: np.ndarray, names: list[str], decimals: int = 3) -> list[Json]:
    """Return one line for each of `names`, or else for the first `MAX_LINES` of `columns` [rows, ...], by number."""
    names = names or [str(index + 1) for index in range(MAX_LINES)]
    named_columns = zip(names, columns.reshape(len(columns), -1).T, strict=False)
    return [_make_line(name, column, decimals=decimals) for name, column in named_columns]


def _make_chart(title: str, lines: list[Json], per_step: bool = False, **extras: Any) -> Json:
    """Return a chart whose `lines` have one value per observation or, with `per_step`, one per step."""
    return {"title": title, "lines": lines, "per_step": per_step, **extras}


def _make_line(name: str, values: np.ndarray, role: str | None = None, decimals: int = 3) -> Json:
    return {"name": name, "values": to_rounded_list(values, decimals), "role": role}
