"""Plot the README's learning curves: `python benchmarks/stand_in_curve.py RUNS BASELINE`.

RUNS and BASELINE are files with the output of `stand_in_runs.py valve --curve` and `stand_in_baseline.py valve`.
"""

import json
import sys
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

OUTPUT_PATH = Path(__file__).parents[1] / "docs" / "images" / "score-by-robot-time.png"
TICKS_MINUTES = [1, 2, 5, 10, 20, 60]


def read_json_lines(path: str) -> list[dict]:
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def plot_curve(axes: Axes, label: str, minutes: np.ndarray, scores: np.ndarray) -> None:
    """Plot the mean and range of `scores` [builds, points] against `minutes` [points]."""
    (line,) = axes.plot(minutes, scores.mean(axis=0), "o-", label=label)
    axes.fill_between(minutes, scores.min(axis=0), scores.max(axis=0), color=line.get_color(), alpha=0.15, linewidth=0)


def main(runs_path: str, baseline_path: str) -> None:
    runs = read_json_lines(runs_path)
    twin_first_minutes = np.mean([[minutes for minutes, _ in run["expected"]] for run in runs], axis=0)
    twin_first_scores = np.array([[*run["by_round"][:-1], run["score"]] for run in runs])

    builds = {run["build"] for run in runs}
    baselines = [row["scores"] for row in read_json_lines(baseline_path) if row["build"] in builds]
    minutes_per_step = np.mean([run["robot_minutes"] / run["steps"] for run in runs])
    baseline_minutes = np.array([int(step_count) for step_count in baselines[0]]) * minutes_per_step
    baseline_scores = np.array([list(scores.values()) for scores in baselines])

    figure = Figure(figsize=(5.6, 3.8), dpi=130, layout="constrained")
    axes = figure.subplots()
    plot_curve(axes, "twin-first", twin_first_minutes, twin_first_scores)
    plot_curve(axes, "dyna, from scratch", baseline_minutes, baseline_scores)
    axes.set(xscale="log", ylim=(0, 103), xlabel="Robot minutes", ylabel="Success rate (%): mean and range")
    axes.set_title(f"Valve, on {len(runs)} simulated rigs that differ from their file", fontsize=11)
    axes.set_xticks(TICKS_MINUTES, labels=map(str, TICKS_MINUTES))
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend(loc="lower left")
    figure.savefig(OUTPUT_PATH)


if __name__ == "__main__":
    main(*sys.argv[1:])
