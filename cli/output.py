"""Text output: labeled rows, tables, suggested commands, and the summaries of flow results."""

import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..components.durations import format_duration
from ..components.errors import to_printable
from .options import CommonOptions, get_console

if TYPE_CHECKING:
    from ..flows.steps.results import DatasetResult, FlowResult, ModelResult, PolicyResult

SYNTHETIC_LABEL = "SYNTHETIC: world model rollouts"
MIN_LABEL_WIDTH = 12
LOW_EXPECTED_SUCCESS_RATE = 0.8
LabeledRows = list[tuple[str, str]]


def format_command(common: CommonOptions, *arguments: str) -> str:
    """Return a shell-quoted `griplab` command line that keeps the current `--workspace`."""
    return shlex.join(["griplab", *arguments, *(["--workspace", str(common.workspace)] if common.workspace else [])])


def print_lines(*lines: str) -> None:
    """Print `lines` without wrapping them."""
    get_console().print(*lines, sep="\n", soft_wrap=True)


def print_rows(rows: Sequence[tuple[str, str]]) -> None:
    """Print `(label, text)` pairs in two aligned columns."""
    console = get_console()
    label_width = max([MIN_LABEL_WIDTH, *(len(label) + 1 for label, _ in rows)])
    for label, text in rows:
        console.print(label.ljust(label_width), style="dim", end="")
        console.print(to_printable(text), style="bold" if label == "Score" else "", soft_wrap=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], numeric: Sequence[str]) -> None:
    """Print a table in which the columns named in `numeric` are right-aligned."""
    from rich.table import Column, Table

    columns = (Column(name, justify="right" if name in numeric else "left", overflow="fold") for name in headings)
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(to_printable, row))
    get_console().print(table)


def print_policy_result(result: PolicyResult, common: CommonOptions) -> None:
    """Print the result of a flow that trained or evaluated a policy."""
    rows = [("Score", result.score)]
    if result.test_spoiled_episodes:
        rows.append(("", f"evaluation episodes aborted by a fault: {result.test_spoiled_episodes}"))
    if result.expected_success_rate is not None:
        rows.append(("Expected", f"{result.expected_success_rate * 100:.0f}/100, in the fitted twins"))
        if result.expected_success_rate < LOW_EXPECTED_SUCCESS_RATE:
            rows.append(("", f"to train longer: {format_command(common, 'resume', result.run, '--steps', '60')}"))
    robot_times = [result.cost] if result.cost else []
    if result.scored_on == "hardware":
        robot_times.append(f"{format_duration(result.test_robot_time_s)} for the final evaluation")
    rows += _label_first_row("Robot time", robot_times)
    if result.spoiled_episodes:
        rows.append(("Aborted", f"{result.spoiled_episodes:,} of the training episodes"))
    rows += _label_first_row("Policy", [result.model_uri])
    rows += _label_first_row("Dataset", [result.dataset, result.test_dataset])
    next_commands = [*_suggest_play(result), ["runs"]]
    if result.dataset:
        evaluate_command = ["evaluate", result.policy, "--seed", "1"]
        next_commands = [evaluate_command, *_suggest_play(result), ["replay", result.dataset], ["up"]]
    common.print_result(result, lambda _: _print_summary(result, rows, next_commands, common))


def print_dataset_result(result: DatasetResult, common: CommonOptions) -> None:
    """Print the result of a flow that appended episodes to a dataset."""
    rows = [("Dataset", result.dataset), ("Added", result.added)]
    if result.spoiled_episodes:
        rows.append(("Aborted", f"episodes aborted by a fault: {result.spoiled_episodes:,}"))
    if result.success_rate is not None:
        rows.append(("Success", f"{result.success_rate:.0%}"))
    if not result.synthetic:
        rows.append(("Robot time", format_duration(result.robot_time_s) + (" (simulated)" if result.simulated else "")))
    train_command = "train-policy" if result.synthetic else "train-offline"
    next_commands = [["dataset", "info", result.dataset], [train_command, result.dataset]]
    common.print_result(result, lambda _: _print_summary(result, rows, next_commands, common))


def print_model_result(result: ModelResult, common: CommonOptions) -> None:
    """Print a world model's held-out errors beside those of the persistence baseline."""

    def print_text(_: object) -> None:
        accuracy = result.accuracy
        subsets = [errors for errors in (accuracy.overall, accuracy.in_contact) if errors]
        columns = [column for errors in subsets for column in (errors.model, errors.nothing_moves)]
        headings = ["Model", "Persistence", "Model, in contact", "Persistence"][: len(columns)]
        table_rows = (
            [name.replace("_", " "), *(f"{column[name]:.2f}" for column in columns)] for name in accuracy.overall.model
        )
        print_table(["Mean one-step error", *headings], table_rows, numeric=headings)
        rows = [
            ("Held out", f"{accuracy.overall.steps:,} of {result.real_steps + result.simulated_steps:,} steps"),
            ("Uncertainty", result.calibration),
        ]
        rollout_command = ["imagine", result.datasets[0], "--model", result.run, "--into", f"{result.run}-rollouts"]
        _print_summary(result, rows, [rollout_command], common)

    common.print_result(result, print_text)


def _suggest_play(result: PolicyResult) -> list[list[str]]:
    """Return the command that plays the policy on the rig that evaluated it, if that rig is known."""
    if not (result.rig and result.scored_on):
        return []
    rig_option = [] if result.rig == "twin" else ["--rig", _make_relative(Path(result.rig))]
    return [["play", result.policy, *rig_option]]


def _label_first_row(label: str, texts: Iterable[str | None]) -> LabeledRows:
    return [("" if index else label, text) for index, text in enumerate(filter(None, texts))]


def _print_summary(
    result: FlowResult, rows: LabeledRows, next_commands: list[list[str]], common: CommonOptions
) -> None:
    rows = [("Run", result.run), *rows, ("Artifacts", _shorten_uri(result.artifacts))]
    rows += _label_first_row("Next", (format_command(common, *arguments) for arguments in next_commands))
    get_console().print()
    print_rows(rows)


def _shorten_uri(uri: str) -> str:
    # Imported here because they would slow down --help.
    from urllib.parse import urlsplit
    from urllib.request import url2pathname

    if not uri.startswith("file://"):
        return uri
    return _make_relative(Path(url2pathname(urlsplit(uri).path)))


def _make_relative(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
