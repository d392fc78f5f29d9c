"""The commands that run a flow. Each imports its flow lazily, so that `--help` loads no heavy library."""

import webbrowser
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from ..components.durations import format_duration
from ..components.errors import to_printable
from ..flows.parameters import (
    CollectParameters,
    EvaluateParameters,
    FitModelParameters,
    ImagineParameters,
    PlayParameters,
    PromoteParameters,
    ReplayParameters,
    ReportParameters,
    ResumeParameters,
    StudyParameters,
    TrainOfflineParameters,
    TrainParameters,
    TrainPolicyParameters,
    get_json_schema,
)
from .flow_command import FlowArguments, define_flow_command
from .options import CommonOptions, get_console
from .output import (
    SYNTHETIC_LABEL,
    format_command,
    print_dataset_result,
    print_lines,
    print_model_result,
    print_policy_result,
    print_rows,
    print_table,
)

if TYPE_CHECKING:
    from ..components.spreadsheet import Row
    from ..flows.play import PlayResult
    from ..flows.promote import PromotionResult
    from ..flows.steps.replay_page import ReplayResult
    from ..flows.study.report import ReportResult
    from ..flows.study.run import StudyResult

EPISODE_HELP = "An episode number, or a range such as 10-19. Repeatable. Default: up to 200, evenly spaced."
GOAL_HELP = get_json_schema(PlayParameters)["properties"]["goal"]["description"]
Goals = Annotated[list[float] | None, Parameter(help=GOAL_HELP, consume_multiple=True, negative="")]


@define_flow_command(TrainParameters, device=True)
def run_train(arguments: FlowArguments, common: CommonOptions) -> None:
    from ..flows.train import train

    print_policy_result(train(**arguments), common)


@define_flow_command(ResumeParameters)
def run_resume(arguments: FlowArguments, common: CommonOptions) -> None:
    from ..flows.train import resume

    print_policy_result(resume(**arguments), common)


@define_flow_command(TrainOfflineParameters, device=True)
def run_train_offline(arguments: FlowArguments, common: CommonOptions) -> None:
    from ..flows.offline import train_offline

    print_policy_result(train_offline(**arguments), common)


@define_flow_command(TrainPolicyParameters, device=True)
def run_train_policy(arguments: FlowArguments, common: CommonOptions) -> None:
    from ..flows.offline import train_policy

    print_policy_result(train_policy(**arguments), common)


@define_flow_command(CollectParameters)
def run_collect(arguments: FlowArguments, common: CommonOptions) -> None:
    from ..flows.collect import collect

    print_dataset_result(collect(**arguments), common)


@define_flow_command(FitModelParameters, device=True)
def run_fit_model(arguments: FlowArguments, common: CommonOptions) -> None:
    from ..flows.world_model import fit_model

    print_model_result(fit_model(**arguments), common)


@define_flow_command(ImagineParameters)
def run_imagine(arguments: FlowArguments, common: CommonOptions) -> None:
    from ..flows.world_model import imagine

    print_dataset_result(imagine(**arguments), common)


@define_flow_command(EvaluateParameters)
def run_evaluate(arguments: FlowArguments, common: CommonOptions) -> None:
    from ..flows.evaluate import evaluate

    print_policy_result(evaluate(**arguments), common)


@define_flow_command(PlayParameters, omit=["goal"])
def run_play(arguments: FlowArguments, common: CommonOptions, *, goal: Goals = None) -> None:
    from ..flows.play import play

    common.print_result(play(**arguments, goal=goal), _print_play_result)


def _print_play_result(result: PlayResult) -> None:
    rows = [("Run", result.run), *(("Goal", str(goal)) for goal in result.goals), ("Result", result.summary)]
    if result.spoiled_episodes:
        rows.append(("Aborted", f"{result.spoiled_episodes} episodes, which were retried"))
    rows += [("Robot time", format_duration(result.robot_time_s)), ("Dataset", result.dataset)]
    if result.video:
        rows.append(("Video", str(result.video)))
    get_console().print()
    print_rows(rows)


@define_flow_command(PromoteParameters)
def run_promote(arguments: FlowArguments, common: CommonOptions) -> None:
    from ..flows.promote import promote

    common.print_result(promote(**arguments), _print_promotion_result)


def _print_promotion_result(result: PromotionResult) -> None:
    get_console().print()
    print_rows(result.rows)
    print_lines(to_printable(result.outcome))


@define_flow_command(ReplayParameters, omit=["episodes"])
def run_replay(
    arguments: FlowArguments,
    common: CommonOptions,
    *,
    episode: Annotated[tuple[str, ...], Parameter(help=EPISODE_HELP, negative="", show_default=False)] = (),
    open_page: Annotated[bool, Parameter(name="--open", help="Open the page in the browser.", negative="")] = False,
) -> None:
    from ..flows.steps.replay_page import is_page_only, prepare_replay

    parameters = ReplayParameters(**arguments, episodes=",".join(episode) or None)
    if is_page_only(parameters):
        result = prepare_replay(parameters)()
    else:
        from ..flows.replay import replay

        result = replay(**vars(parameters))
    common.print_result(result, _print_replay_result)
    if open_page:
        webbrowser.open(Path(result.page).as_uri())


def _print_replay_result(result: ReplayResult) -> None:
    from ..components.replay.page import describe_accuracy, describe_drift

    size = f"{result.episodes:,}, with {result.steps:,} steps" + (f"; {SYNTHETIC_LABEL}" if result.synthetic else "")
    rows = [("Run", result.run), ("Episodes", size)]
    if result.backend:
        rows.append(("Replayed on", result.backend))
    summaries = [describe_accuracy(result.model)] if result.model else []
    summaries += [describe_drift(result.drift, len(result.repeated))] if result.drift else []
    for summary in summaries:
        rows += [("", f"{summary.title}:"), *(("", f"  {name:<19}{text}") for name, text in summary.metrics.items())]
    if result.spoiled_episodes:
        rows.append(("Aborted", f"{result.spoiled_episodes} of the replayed episodes ended at an invalid step"))
    if result.dataset:
        rows.append(("Robot time", f"{result.robot_time_s / 60:.1f} min"))
        rows.append(("Dataset", f"{result.dataset} holds the replayed episodes"))
    print_rows([*rows, ("Page", Path(result.page).as_uri())])


@define_flow_command(StudyParameters)
def run_study(arguments: FlowArguments, common: CommonOptions) -> int:
    from ..flows.study.run import study

    result = study(**arguments)
    common.print_result(result, lambda result: _print_study_result(result, common))
    return 1 if result.failed else 0


@define_flow_command(ReportParameters)
def run_report(arguments: FlowArguments, common: CommonOptions) -> None:
    from ..flows.study.report import report

    common.print_result(report(**arguments), _print_report_result)


def _print_report_result(result: ReportResult) -> None:
    rows = []
    for ranking in result.verdicts:
        rows += [("Result", f"{ranking.task}: {ranking.headline}"), *(("", line) for line in ranking.details)]
    print_rows([*rows, ("Run", result.run), ("Report", result.report)])


def _print_study_result(result: StudyResult, common: CommonOptions) -> None:
    columns = list(result.cells[0])
    group_columns = [name for name in columns[: columns.index("seed")] if any(row[name] != "" for row in result.cells)]
    groups: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    for row in result.cells:
        if row["went_on_as"]:
            row = row | {"preset": f"{row['preset']}, went on as {row['went_on_as']}"}
        groups[tuple(str(row[name]) for name in group_columns)].append(row)
    score_columns = ["seeds", "mean score", "range"]
    table_rows = ([*labels, *_summarize_scores(rows)] for labels, rows in groups.items())
    get_console().print()
    print_table([*group_columns, *score_columns], table_rows, score_columns)
    get_console().print("\nScores are simulated.")
    _print_report_result(result)
    failure_text = f"{result.failed} of {len(result.cells)} cells. Repeat the command to retry them."
    failure_rows = [("Failed", failure_text)] if result.failed else []
    print_rows([("Table", result.table), *failure_rows, ("Next", format_command(common, "up"))])


def _summarize_scores(rows: list[Row]) -> list[str]:
    """Return the number of finished seeds and, if any has a score, the mean and range of the scores."""
    from statistics import fmean

    finished = f"{sum(row['status'] == 'finished' for row in rows)}/{len(rows)}"
    has_success = any(row["success_rate"] is not None for row in rows)
    key, spec = ("success_rate", ".0%") if has_success else ("mean_return", ".1f")
    if not (scores := [row[key] for row in rows if row[key] is not None]):
        return [finished]
    return [finished, f"{fmean(scores):{spec}}", f"{min(scores):{spec}} to {max(scores):{spec}}"]
