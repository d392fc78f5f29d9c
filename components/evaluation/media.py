"""Figures and videos of a run. Figures avoid pyplot, so they need no display and share no global state."""

import math
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import chain
from pathlib import Path

import av
import cv2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from ..collect import EpisodeRecording
from ..counters import RECENT_EPISODES
from ..simulation.scene import BACKGROUND_COLOR, TEXT_COLOR
from ..store.episodes import Episodes
from ..tasks.model_problem import ModelProblem
from ..tasks.rendering import interpolate_observations, render_camera_view, render_schematic
from ..tasks.rig_problem import RigProblem
from ..tasks.task_environment import StepResult
from ..world_model.accuracy import ModelAccuracy, PredictionErrors

BLUE, GREEN, GRAY = "#3b6fb6", "#1e965a", "#a9aeb8"
MAX_BARS = 24
VIDEO_SUFFIXES = (".mp4", ".gif")
FRAME_MS = 70
FRAMES_PER_STEP = 5
FRAMES_AT_END = 10
CurvePoint = tuple[float, ...]
"""Robot minutes, the score, and the lower and upper bounds of its confidence interval."""


def plot_learning_curve(
    title: str,
    episodes: Episodes,
    has_success: bool,
    periodic_points: Sequence[CurvePoint],
    final_point: CurvePoint | None,
) -> Figure:
    """Plot the training `episodes` and the periodic and final evaluations against robot time.

    The score is the success rate (a fraction, plotted in percent) if `has_success`, and otherwise the return.
    """
    figure = Figure(figsize=(6.4, 3.6), dpi=130, layout="constrained")
    axes = figure.subplots()
    scale = 100 if has_success else 1
    minutes = np.cumsum(episodes.durations_s, dtype=np.float64)[np.cumsum(episodes.lengths + 1) - 1] / 60
    moving_average = compute_moving_average(episodes.success if has_success else episodes.returns) * scale
    axes.plot(minutes, moving_average, color=GRAY, label=f"training, mean of last {RECENT_EPISODES} episodes")
    series = [
        (periodic_points, "o-", BLUE, "periodic evaluation"),
        ([final_point] if final_point else [], "D", GREEN, "final evaluation"),
    ]
    for points, style, color, label in series:
        if points:
            x, y, low, high = np.array(points).T * [[1], [scale], [scale], [scale]]
            axes.errorbar(x, y, [y - low, high - y], fmt=style, color=color, capsize=3, label=f"{label}, 95 % interval")
    axes.set(xlabel="Robot time (minutes)", ylabel="Success (%)" if has_success else "Return")
    axes.set_xlim(left=0)
    if has_success:
        axes.set_ylim(-3, 103)
    axes.legend(frameon=False, fontsize=8)
    style_axes(axes, title)
    return figure


def compute_moving_average(values: np.ndarray, window: int = RECENT_EPISODES) -> np.ndarray:
    """Return the trailing mean of 1-D `values`, with the same length. The first windows are shorter than `window`."""
    return np.convolve(values, np.ones(window))[: len(values)] / np.minimum(np.arange(len(values)) + 1, window)


def plot_model_accuracy(accuracy: ModelAccuracy) -> Figure:
    """Plot the one-step errors in `accuracy` beside the persistence baseline, and the calibration curve."""
    subsets = [("All held-out steps", accuracy.overall), ("Steps that moved the object", accuracy.in_contact)]
    panels = [(title, errors) for title, errors in subsets if errors]
    figure = Figure(figsize=(4.2 * (len(panels) + 1), 4.2), dpi=110, layout="constrained")
    *error_axes, calibration_axes = figure.subplots(1, len(panels) + 1)
    for axes, (title, errors) in zip(error_axes, panels, strict=True):
        _plot_errors(axes, errors)
        style_axes(axes, f"{title} ({errors.steps})")
    levels, coverages = np.array(list(accuracy.coverage.items())).T * 100
    calibration_axes.plot([0, 100], [0, 100], color=GRAY, linestyle=":", label="calibrated")
    calibration_axes.plot(levels, coverages, "o-", color=BLUE, label="world model")
    calibration_axes.set(xlabel="Nominal coverage (%)", ylabel="Empirical coverage (%)")
    calibration_axes.legend(frameon=False, fontsize=8)
    style_axes(calibration_axes, f"Uncertainty: {accuracy.uncertainty}")
    return figure


def _plot_errors(axes: Axes, errors: PredictionErrors) -> None:
    names = list(errors.model)[:MAX_BARS]
    rows = -np.arange(len(names))
    axes.barh(rows + 0.2, [errors.model[name] for name in names], 0.4, color=BLUE, label="world model")
    axes.barh(rows - 0.2, [errors.nothing_moves[name] for name in names], 0.4, color=GRAY, label="persistence baseline")
    axes.set_yticks(rows, [name.replace("_", " ") for name in names], fontsize=8)
    axes.set_xlabel("Mean one-step error")
    axes.legend(frameon=False, fontsize=8)


def style_axes(axes: Axes, title: str) -> None:
    """Set `title` as literal text, and hide the top and right spines of `axes`."""
    axes.set_title(title, fontsize=10, loc="left", parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)


def write_video(path: Path, frames: Iterator[np.ndarray]) -> None:
    """Write `frames`, RGB uint8 arrays of shape (height, width, 3), as a looping GIF or H.264 MP4, by `path` suffix."""
    first_frame = next(frames)
    if path.suffix.lower() == ".gif":
        # One palette per frame, since a later frame may have colors that the first lacks.
        images = (
            Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE) for frame in chain([first_frame], frames)
        )
        next(images).save(path, "GIF", save_all=True, append_images=images, duration=FRAME_MS, loop=0, optimize=False)
        return
    # Pass a file object, because FFmpeg would interpret a name such as "tcp:x.mp4" as a URL.
    with path.open("wb") as file, av.open(file, "w", format="mp4") as video:
        # Most players decode only this pixel format, which requires even dimensions.
        height, width = (size // 2 * 2 for size in first_frame.shape[:2])
        frame_format = {"pix_fmt": "yuv420p", "height": height, "width": width}
        stream = video.add_stream("h264", Fraction(1000, FRAME_MS), {"preset": "veryfast"}, **frame_format)
        for frame in chain([first_frame], frames):
            video.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        video.mux(stream.encode())


def has_camera_images(recordings: Sequence[EpisodeRecording]) -> bool:
    """Return whether any step of `recordings` has a camera image."""
    return any(result.picture for recording in recordings for result in recording.step_results)


def render_camera_frames(problem: RigProblem, recordings: Iterable[EpisodeRecording]) -> Iterator[np.ndarray]:
    """Yield video frames of `recordings`: the camera image of each step, with the goal overlaid."""
    source, frames_per_step = _describe_source(problem), _get_frames_per_step(problem)
    for number, recording in enumerate(recordings, 1):
        for step, result in enumerate(recording.step_results):
            if (image := render_camera_view(problem, result)) is None:
                continue
            caption = f"{source}   episode {number}   step {step}"
            frame_count = round((step + 1) * frames_per_step) - round(step * frames_per_step)
            if result is recording.step_results[-1]:
                caption, frame_count = f"{caption}   {_describe_ending(result)}", frame_count + FRAMES_AT_END
            yield from [_add_caption(image, caption)] * frame_count


def _add_caption(image: np.ndarray, caption: str) -> np.ndarray:
    scale = image.shape[1] / 1000
    cv2.rectangle(image, (0, 0), (image.shape[1], round(48 * scale)), TEXT_COLOR, cv2.FILLED)
    corner = (round(16 * scale), round(34 * scale))
    return cv2.putText(image, caption, corner, cv2.FONT_HERSHEY_SIMPLEX, scale, BACKGROUND_COLOR, 1, cv2.LINE_AA)


def render_schematic_frames(problem: RigProblem, recordings: Iterable[EpisodeRecording]) -> Iterator[np.ndarray]:
    """Yield schematic video frames of `recordings`, interpolating linearly between the measured poses."""
    source, frames_per_step = _describe_source(problem), _get_frames_per_step(problem)
    for number, recording in enumerate(recordings, 1):
        results, caption = recording.step_results, f"{source}   episode {number}"
        for frame_number in range(1, int((len(results) - 1) * frames_per_step) + 1):
            position = frame_number / frames_per_step
            step = math.ceil(position)
            start, end = results[step - 1 : step + 1]
            observation = interpolate_observations(
                problem, start.observation, end.observation, float(position - step + 1)
            )
            yield render_schematic(problem, observation, start.goal, f"{caption}   step {step}")
        caption = f"{caption}   step {len(results) - 1}   {_describe_ending(results[-1])}"
        yield from [render_schematic(problem, results[-1].observation, results[-1].goal, caption)] * FRAMES_AT_END


def _get_frames_per_step(problem: RigProblem) -> Fraction:
    """Return the number of video frames per step. A rig with a control period plays in real time."""
    if isinstance(problem, ModelProblem):
        return Fraction(round(problem.rig.control_period_s * 1000), FRAME_MS)
    return Fraction(FRAMES_PER_STEP)


def _describe_source(problem: RigProblem) -> str:
    return "measured" if problem.rig.is_physical else "simulated"


def _describe_ending(final_step: StepResult) -> str:
    if not (final_step.terminated or final_step.truncated):
        return "aborted"
    return "solved" if final_step.success else "not solved"
