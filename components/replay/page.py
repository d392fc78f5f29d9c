"""The replay page: one self-contained HTML file that needs no server or network.

Episodes are converted here to task-independent shapes (in millimeters) and charts, which the scripts in `assets` draw.
"""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template

import cv2
import numpy as np

from ..files import write_atomically
from ..store.dataset import Dataset
from ..tasks.model_problem import ModelProblem
from .charts import make_charts, split_unit
from .comparison import PredictionSamples, ReplayedEpisode
from .gripper_scene import describe_gripper_scene
from .model_scene import ModelScenes
from .selection import StoredEpisode
from .serialization import Json, to_rounded_list, to_script_json

MAX_START_OFFSET_DEG, MAX_START_OFFSET_MM = 3, 5
"""Above this initial difference in the object's pose, drift no longer measures the rig's repeatability."""
DRIFT_LABELS = {"object_deg": "object angle", "start_gap_deg": "initial offset", "start_gap_mm": "initial distance"}
MAX_DATA_BYTES = 45_000_000
"""MLflow does not preview files over 50 MiB."""
DOWNSCALE_MODES = {"half": cv2.IMREAD_REDUCED_COLOR_2, "a quarter of": cv2.IMREAD_REDUCED_COLOR_4}
DOWNSCALED_JPEG_QUALITY = 75
ASSET_DIRECTORY = Path(__file__).parent / "assets"
SCRIPTS = ("draw.js", "scene.js", "geometry.js", "rasterizer.js", "model_view.js", "charts.js", "player.js")


@dataclass(frozen=True)
class MetricSummary:
    """A titled group of formatted metrics, shown both on the page and in the terminal."""

    title: str
    metrics: dict[str, str]


def describe_accuracy(accuracy: Mapping[str, float]) -> MetricSummary:
    """Format `accuracy`, the result of `summarize_predictions`."""
    metrics = {}
    for name in (key.removeprefix("error_") for key in accuracy if key.startswith("error_")):
        error, baseline_error = accuracy[f"error_{name}"], accuracy[f"nothing_moves_{name}"]
        metrics[name.replace("_", " ")] = f"{error:.2f} (persistence baseline: {baseline_error:.2f})"
    metrics["90 % interval"] = f"covers {accuracy['inside_90_band']:.0%} of observations"
    return MetricSummary("World model: mean absolute one-step error", metrics)


def describe_drift(drift: Mapping[str, float], episode_count: int) -> MetricSummary:
    """Format `drift`, the result of `summarize_drift` over `episode_count` replays."""
    metrics = {}
    for name, value in drift.items():
        label, unit = split_unit(name)
        metrics[DRIFT_LABELS.get(name, label)] = f"{value:.2f} {unit}"
    if drift["start_gap_deg"] > MAX_START_OFFSET_DEG:
        metrics["initial offset"] += ": the initial object angle differs from the recording, so drift is unreliable"
    if drift.get("start_gap_mm", 0) > MAX_START_OFFSET_MM:
        metrics["initial distance"] += (
            ": the object's initial position differs from the recording, so drift is unreliable"
        )
    return MetricSummary(f"Drift: median over replayed episodes (n = {episode_count}) of the mean over steps", metrics)


def describe_episode(
    recorded: StoredEpisode,
    has_success: bool,
    predictions: PredictionSamples | None,
    replay: ReplayedEpisode | None,
    model_scenes: ModelScenes,
) -> Json:
    """Return the page's JSON for `recorded`, with `predictions` and `replay` as optional overlays."""
    episode, origin, problem = recorded.episode, recorded.origin, recorded.problem
    backend = "simulated twin" if origin.backend_label == "twin" else origin.backend_label
    rig = f"{problem.rig.name} ({backend})" if problem else ""
    details = {"Policy": origin.policy, "Rig": rig, "Run": origin.run}
    outcome = "terminated" if episode.terminated[0] else "truncated"
    if recorded.is_incomplete:
        outcome, step_limit = "incomplete", origin.rules["steps_per_episode"]
        details["Ended"] = f"after {episode.steps} of {step_limit} steps, so it is neither a success nor a failure"
    elif has_success:
        outcome = "success" if episode.success[0] else "no success"
    tags = {"evaluation": origin.test, "replayed": replay is not None}
    describe_scene = model_scenes.describe_scene if isinstance(problem, ModelProblem) else describe_gripper_scene
    return {
        "number": recorded.number,
        "steps": episode.steps,
        "outcome": outcome,
        "return": round(float(episode.returns[0]), 1),
        "facts": details,
        "times_s": to_rounded_list(
            np.cumsum(episode.durations_s, dtype=float), 2 if isinstance(problem, ModelProblem) else 1
        ),
        "tags": [tag for tag, applies in tags.items() if applies],
        "excluded": recorded.excluded,
        "scene": describe_scene(recorded, predictions, replay) if problem else None,
        "charts": make_charts(recorded, predictions, replay),
    }


def write_page(
    path: Path,
    dataset: Dataset,
    episodes: Sequence[StoredEpisode],
    predictions: Mapping[int, PredictionSamples],
    replays: Mapping[int, ReplayedEpisode],
    notes: Sequence[str] = (),
    summaries: Sequence[MetricSummary] = (),
) -> None:
    """Atomically write the replay page, reducing predictions and frames to fit `MAX_DATA_BYTES`.

    Args:
        path: The HTML file to write.
        dataset: The dataset that contains `episodes`.
        episodes: The episodes to show.
        predictions: World model predictions by episode number.
        replays: Open-loop replays by episode number.
        notes: Messages for the page header.
        summaries: Metrics for the page header.
    """
    has_success, notes = dataset.layout.has_success, list(notes)
    model_scenes = ModelScenes(episodes)
    models = model_scenes.describe_models()
    max_episode_bytes = MAX_DATA_BYTES - len(to_script_json(models))
    descriptions = [
        describe_episode(stored, has_success, predictions.get(stored.number), replays.get(stored.number), model_scenes)
        for stored in episodes
    ]
    budget_bytes = max_episode_bytes - len(to_script_json(descriptions))
    if budget_bytes < 0 and predictions:
        for scene in filter(None, (description["scene"] for description in descriptions)):
            scene["predicted"] = None
        notes.append("To limit the page size, predictions appear only in the charts. Select fewer with --episode.")
        budget_bytes = max_episode_bytes - len(to_script_json(descriptions))
    for description, frames in zip(descriptions, _fit_frames(episodes, budget_bytes, notes), strict=True):
        description["frames"] = [base64.b64encode(frame).decode() for frame in frames]
    data = {
        "name": dataset.name,
        "task": dataset.layout.task,
        "synthetic": dataset.synthetic,
        "total": len(dataset),
        "notes": notes,
        "summaries": [{"title": summary.title, "metrics": summary.metrics} for summary in summaries],
        "models": models,
        "episodes": descriptions,
    }
    page = Template((ASSET_DIRECTORY / "page.html").read_text(encoding="utf-8")).substitute(
        style=(ASSET_DIRECTORY / "page.css").read_text(encoding="utf-8"),
        script="\n".join((ASSET_DIRECTORY / name).read_text(encoding="utf-8") for name in SCRIPTS),
        data=to_script_json(data),
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8")


def _fit_frames(episodes: Sequence[StoredEpisode], budget_bytes: int, notes: list[str]) -> list[list[bytes]]:
    """Return each episode's frames within `budget_bytes`: downscale them first, then drop later episodes' frames."""
    frames = original_frames = [stored.episode.frames_jpeg for stored in episodes]
    scale_label = None
    for label, mode in DOWNSCALE_MODES.items():
        if any(frames) and _compute_cumulative_bytes(frames)[-1] > budget_bytes:
            frames, scale_label = (
                [[_downscale_jpeg(frame, mode) for frame in episode_frames] for episode_frames in original_frames],
                label,
            )
    kept_frames = [
        episode_frames if total <= budget_bytes else []
        for episode_frames, total in zip(frames, _compute_cumulative_bytes(frames), strict=True)
    ]
    if scale_label:
        omission_note = "" if kept_frames == frames else ", and omitted for later episodes"
        notes.append(
            f"To limit the page size, frames are {scale_label} their width{omission_note}. Select fewer with --episode."
        )
    return kept_frames


def _compute_cumulative_bytes(frames: list[list[bytes]]) -> np.ndarray:
    """Return the cumulative JSON size by episode: base64 takes 4 bytes per 3, plus padding, quotes and a comma."""
    return np.cumsum([sum(len(frame) * 4 // 3 + 6 for frame in episode_frames) for episode_frames in frames])


def _downscale_jpeg(frame: bytes, mode: int) -> bytes:
    image = cv2.imdecode(np.frombuffer(frame, np.uint8), mode) if frame else None
    if image is None:
        return b""
    return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, DOWNSCALED_JPEG_QUALITY])[1].tobytes()
