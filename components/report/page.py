"""Write a report: a self-contained HTML page, with each table as CSV and each figure as PDF beside it."""

import base64
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

import numpy as np
from jinja2 import Environment
from matplotlib.axes import Axes
from matplotlib.colors import TABLEAU_COLORS
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

from ..evaluation.media import compute_moving_average, style_axes
from ..spreadsheet import write_csv
from .results import ExcludedRun, RunResult, SeedGroup, SeedGroups, group_results, select_best_groups
from .statistics import MIN_SEEDS, TaskRanking, build_rankings, compute_score_interval
from .tables import build_detail_tables, build_result_tables

PAGE_FILE = "report.html"
COLORS = [str(color) for color in TABLEAU_COLORS.values()]
PAPER_WINDOW = 100
"""The moving-average window of the paper's learning curves, in episodes."""
LOG_AXIS_MIN_RATIO = 8
PANEL_WIDTH_IN, PANEL_HEIGHT_IN, LEGEND_LINE_IN = 5.0, 3.3, 0.17
LEGEND_WIDTH_CHARS = 60
GroupPlotter = Callable[[Axes, SeedGroup, str], None]
PanelSeries = list[tuple[SeedGroup, str]]
"""The groups that one panel plots, each with its color."""


@dataclass(frozen=True)
class Chart:
    """A figure with one panel per task. `name` is its file stem and HTML id."""

    name: str
    title: str
    note: str
    plot_group: GroupPlotter
    panels: list[PanelSeries]

    def plot_panel(self, series: PanelSeries) -> Figure:
        """Plot `series` without a legend. The HTML page renders the legend as text, so that it wraps."""
        figure = Figure(figsize=(PANEL_WIDTH_IN, PANEL_HEIGHT_IN), dpi=200, layout="constrained")
        self._plot_series(figure.add_subplot(), series)
        return figure

    def plot(self) -> Figure:
        """Plot all panels with their legends, for the PDF."""
        columns, rows = min(len(self.panels), 2), (len(self.panels) + 1) // 2
        labels = [[textwrap.fill(group.label, LEGEND_WIDTH_CHARS) for group, _ in series] for series in self.panels]
        legend_height_in = LEGEND_LINE_IN * max(len("\n".join(texts).splitlines()) + 1 for texts in labels)
        figure = Figure(
            figsize=(PANEL_WIDTH_IN * columns, (PANEL_HEIGHT_IN + legend_height_in) * rows), layout="constrained"
        )
        subfigures = figure.subfigures(rows, columns, squeeze=False).ravel()
        for subfigure, series, texts in zip(subfigures, self.panels, labels, strict=False):
            self._plot_series(subfigure.add_subplot(), series)
            handles = [Line2D([], [], color=color) for _, color in series]
            legend = subfigure.legend(
                handles, ["-"] * len(handles), frameon=False, fontsize=8, loc="outside lower left"
            )
            for entry, text in zip(legend.get_texts(), texts, strict=True):  # User text must not parse as mathtext.
                entry.set(text=text, parse_math=False)
        return figure

    def _plot_series(self, axes: Axes, series: PanelSeries) -> None:
        for group, color in series:
            self.plot_group(axes, group, color)
        x_maxima = [float(np.asarray(line.get_xdata()).max()) for line in axes.lines]
        if max(x_maxima) > LOG_AXIS_MIN_RATIO * min(x_maxima) > 0:
            axes.set_xscale("log")
            axes.xaxis.set(major_locator=LogLocator(subs=(1, 3)), major_formatter=FormatStrFormatter("%g"))
            axes.xaxis.set_minor_formatter(NullFormatter())
        else:
            axes.set_xlim(0, 1.04 * max(x_maxima) or 1)
        first_group = series[0][0]
        title = first_group.task if first_group.conditions.is_on_rig else f"{first_group.task} (simulated)"
        style_axes(axes, textwrap.fill(title, LEGEND_WIDTH_CHARS))


def build_charts(groups: SeedGroups) -> list[Chart]:
    """Return the charts of `groups` that have data."""
    panels = [
        list(zip(select_best_groups(task_groups, len(COLORS)), COLORS, strict=False)) for task_groups in groups.values()
    ]
    training_panels = [
        [(group, color) for group, color in series if all(len(result.returns) for result in group.results)]
        for series in panels
    ]
    is_truncated = any(len(task_groups) > len(COLORS) for task_groups in groups.values())
    truncation_note = f" Each panel shows the {len(COLORS)} best learners." if is_truncated else ""
    charts = [
        Chart(
            "score-by-robot-time",
            "Score against robot time",
            "Curves are means over seeds, and dots are single seeds. Bands are 95 % confidence intervals, drawn for "
            f"{MIN_SEEDS} or more seeds." + truncation_note,
            _plot_score_by_time,
            panels,
        ),
        Chart(
            "learning-curves",
            "Learning curves",
            f"The training return, averaged over {PAPER_WINDOW} episodes as in the paper, whose curves are published "
            "only as images. Curves are means over seeds, and bands show their range." + truncation_note,
            _plot_return_by_episode,
            [series for series in training_panels if series],
        ),
    ]
    return [chart for chart in charts if chart.panels]


def _plot_score_by_time(axes: Axes, group: SeedGroup, color: str) -> None:
    curve = group.compute_curve()
    _, minutes, scores, _ = np.moveaxis(np.array(curve), 2, 0)  # Each has shape (evaluations, seeds).
    low, high = np.array([compute_score_interval(points, group.has_success) or (np.nan, np.nan) for points in curve]).T
    axes.plot(minutes.mean(axis=1), scores.mean(axis=1), color=color, marker="D", markersize=5, markevery=[-1])
    axes.fill_between(minutes.mean(axis=1), low, high, color=color, alpha=0.12, linewidth=0)
    axes.scatter(minutes, scores, 6, color=color, alpha=0.6, linewidths=0)
    axes.set(xlabel="Robot time (minutes)", ylabel="Success (%)" if group.has_success else "Mean return")
    if group.has_success:
        axes.set_ylim(-3, 103)


def _plot_return_by_episode(axes: Axes, group: SeedGroup, color: str) -> None:
    count = min(len(result.returns) for result in group.results)
    averages = np.array([compute_moving_average(result.returns[:count], PAPER_WINDOW) for result in group.results])
    episodes = np.arange(1, count + 1)
    axes.plot(episodes, averages.mean(axis=0), color=color)
    axes.fill_between(episodes, averages.min(axis=0), averages.max(axis=0), color=color, alpha=0.15, linewidth=0)
    axes.set(xlabel="Episode", ylabel="Return")


def write_report(
    directory: Path, title: str, results: Sequence[RunResult], excluded_runs: Sequence[ExcludedRun]
) -> list[TaskRanking]:
    """Write the report on `results` into `directory`, which is created if needed, and return its rankings."""
    groups = group_results(results)
    rankings = build_rankings(groups)
    result_tables = build_result_tables(groups, excluded_runs)
    detail_tables = build_detail_tables(groups)
    charts = build_charts(groups)
    directory.mkdir(parents=True, exist_ok=True)
    for table in (*result_tables, *detail_tables):
        write_csv(directory / f"{table.name}.csv", table.rows, table.columns)
    for chart in charts:
        chart.plot().savefig(directory / f"{chart.name}.pdf")
    template = Environment(autoescape=True).from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    page = template.render(
        title=title,
        run_count=len(results),
        hardware_count=sum(result.conditions.backend == "hardware" for result in results),
        excluded_runs=excluded_runs,
        rankings=rankings,
        result_tables=result_tables,
        detail_tables=detail_tables,
        charts=charts,
        encode_png=_encode_png,
    )
    (directory / PAGE_FILE).write_text(page, encoding="utf-8")
    return rankings


def _encode_png(figure: Figure) -> str:
    """Return `figure` as a base64-encoded PNG."""
    figure.savefig(buffer := BytesIO(), format="png", transparent=True)
    return base64.b64encode(buffer.getvalue()).decode()
