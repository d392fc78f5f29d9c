"""The commands that manage tracked runs: `runs`, `export`, `import` and `remove`."""

import sys
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter, validators
from rich.filesize import decimal

from ..components.errors import RunStopped, UserError, to_printable
from ..components.spreadsheet import write_csv
from ..flows.runs import COLUMNS, MAX_RUNS, SortOrder, list_runs
from .options import DEFAULT_OPTIONS, CommonOptions, Flag, get_console
from .output import format_command, print_rows, print_table

if TYPE_CHECKING:
    from ..flows.remove import RemovalPlan

DEFAULT_LIMIT = 30
BACKEND_FILTERS = {"physical-rig": "hardware", "simulated-rig": "simulated rig"}
"""The values of --on that filter by the column `backend`. The others filter by `venue`."""
EXPORT_SUFFIXES = (".onnx", ".safetensors", ".zip")
SkipConfirmation = Annotated[bool, Parameter(negative="", help="Skip the confirmation prompt.")]


def show_runs(
    *,
    task: str | None = None,
    preset: str | None = None,
    rig: str | None = None,
    on: Literal["twin", "hardware", "physical-rig", "simulated-rig", "gym"] | None = None,
    stage: str | None = None,
    status: Literal["running", "finished", "failed", "killed"] | None = None,
    filter: str = "",
    sort: SortOrder = "started",
    reverse: Flag = False,
    limit: Annotated[int | None, Parameter(validator=validators.Number(gte=1, lte=MAX_RUNS))] = None,
    disk: Flag = False,
    csv: Path | None = None,
    common: CommonOptions = DEFAULT_OPTIONS,
) -> None:
    """List runs and their scores.

    Args:
        task: Only runs of this task.
        preset: Only runs of this preset.
        rig: Only runs on the rig of this name, or on its twin.
        on: Only runs on this backend. hardware selects both physical and simulated rigs.
        stage: Only runs of this command, such as train.
        status: Only runs with this status.
        filter: An MLflow search expression, such as "metrics.real_steps < 1000".
        sort: The sort key: newest, best score, fewest steps, least robot time or most disk usage first.
        reverse: Reverse the sort order.
        limit: The maximum number of runs. Default: 30, or all with --csv.
        disk: Show the disk usage of each run, excluding datasets.
        csv: Write the list to this CSV file.
    """
    options = {"task": task, "preset": preset, "rig": rig, "stage": stage, "status": status}
    options |= {"backend": BACKEND_FILTERS[on]} if on in BACKEND_FILTERS else {"venue": on}
    filters = {key: value for key, value in options.items() if value is not None}
    if csv and (csv.is_dir() or not csv.parent.is_dir()):
        raise UserError(f"--csv must be a file path in an existing directory, got {csv}.")
    limit, disk = limit or (MAX_RUNS if csv else DEFAULT_LIMIT), disk or sort == "disk"
    rows = list_runs(common.open_workspace(), limit, filters, filter, sort, reverse, disk)
    if csv:
        write_csv(csv, rows, [*COLUMNS, "bytes"] if disk else COLUMNS)
        common.print_result({"runs": rows}, lambda _: print_rows([("Written", f"{len(rows):,} runs to {csv}")]))
    else:
        common.print_result({"runs": rows}, lambda _: _print_run_table(rows, bool(filters or filter), disk))


def _print_run_table(rows: list[dict[str, Any]], is_filtered: bool, show_disk_usage: bool) -> None:
    if not rows:
        get_console().print("No run matches." if is_filtered else "No runs yet. Start one with: griplab train valve")
        return
    table_rows = []
    for run in rows:
        started = datetime.fromisoformat(run["started"]).astimezone().strftime("%d %b %H:%M")
        steps = "" if run["real_steps"] is None else f"{run['real_steps']:,}"
        score = "" if run["mean_return"] is None else f"{run['mean_return']:.1f}"
        if run["success_rate"] is not None:
            score = f"{run['success_rate']:.0%}"
        status = run["status"].lower() + (f" as {run['went_on_as']}" if run["went_on_as"] else "")
        cells = [run["run"], status, started, run["backend"] or "", steps, score]
        table_rows.append([*cells, decimal(run["bytes"])] if show_disk_usage else cells)
    numeric = ["Steps", "Score", "Disk"] if show_disk_usage else ["Steps", "Score"]
    print_table(["Run", "Status", "Started", "On", *numeric], table_rows, numeric)


def export_file(run: str, file: Path, /, *, force: Flag = False, common: CommonOptions = DEFAULT_OPTIONS) -> None:
    """Export a run's policy, or the whole run with its data and metrics, to one file.

    Args:
        run: A run, or a policy file.
        file: FILE.onnx for onnxruntime, FILE.safetensors for griplab, or FILE.zip for `griplab import`.
        force: Overwrite the file if it exists.
    """
    if file.suffix.lower() not in EXPORT_SUFFIXES:
        raise UserError(f"The name of {file} must end in .onnx or .safetensors for the policy, or .zip for the run.")
    if file.is_dir() or (file.exists() and not force):
        raise UserError(f"{file} already exists. Choose another name, or pass --force to overwrite a file.")
    from ..flows.exchange import export_policy, export_run

    export = export_run if file.suffix.lower() == ".zip" else export_policy
    common.print_result(export(common.open_workspace(), run, file), _print_export_result)


def _print_export_result(result: dict[str, Any]) -> None:
    rows = [("Run", result["run"]), ("Written", f"{result['path']} ({decimal(result['bytes'])})")]
    if "datasets" in result:
        rows.append(("Datasets", ", ".join(result["datasets"]) or "none"))
        rows += [("Omitted", name) for name in result["left_out"]]
    if "goal_size" in result:
        rows.append(("Inputs", f"observation [1, {result['observation_size']}], goal [1, {result['goal_size']}]"))
        rows.append(("Output", f"action [1, {len(result['action_low'])}], within -1 to 1"))
    print_rows(rows)


def import_archive(
    file: Path,
    /,
    *,
    allow: Annotated[tuple[str, ...], Parameter(negative="")] = (),
    common: CommonOptions = DEFAULT_OPTIONS,
) -> None:
    """Import an exported run into this workspace, with its data, weights and metrics.

    Args:
        file: An archive written by `griplab export RUN FILE.zip`.
        allow: A trusted Python module that the run may import when it is used. Repeatable.
    """
    from ..flows.exchange import import_run

    result = import_run(common.open_workspace(), file, allow)
    rows = [("Run", result["run"]), ("Datasets", ", ".join(result["datasets"]) or "none")]
    common.print_result(result, lambda _: print_rows([*rows, ("Next", format_command(common, "runs"))]))


def remove_runs(
    *runs: str,
    dataset: Annotated[tuple[str, ...], Parameter(negative="")] = (),
    with_dependants: Flag = False,
    yes: SkipConfirmation = False,
    common: CommonOptions = DEFAULT_OPTIONS,
) -> None:
    """Permanently delete runs and datasets, after showing their disk usage.

    Args:
        runs: Runs to delete, with their artifacts, models and checkpoints. Their datasets are kept.
        dataset: A dataset to delete. Repeatable.
        with_dependants: Also delete every run that depends on these. A champion is never deleted.
    """
    if not (runs or dataset):
        raise UserError("Name a run, or a dataset with --dataset. `griplab runs --sort disk` shows the largest runs.")
    from ..flows.remove import remove_runs_and_datasets

    plan = remove_runs_and_datasets(
        common.open_workspace(), runs, dataset, with_dependants, (lambda _: None) if yes else _confirm_removal
    )
    rows = [("Removed", line) for line in _describe_removal(plan)] + [("Freed", decimal(_sum_bytes(plan)))]
    for name in plan.kept_datasets:
        remove_command = format_command(common, "remove", "--dataset", name)
        rows.append(("Kept", f"the dataset {name}. To delete it: {remove_command}"))
    common.print_result({**vars(plan), "bytes": _sum_bytes(plan)}, lambda _: print_rows(rows))


def remove_datasets(
    names: list[str], /, *, yes: SkipConfirmation = False, common: CommonOptions = DEFAULT_OPTIONS
) -> None:
    """Delete datasets that no run depends on, after showing their disk usage.

    Args:
        names: The names of the datasets.
    """
    remove_runs(dataset=tuple(names), yes=yes, common=common)


def _confirm_removal(plan: RemovalPlan) -> None:
    print(*map(to_printable, _describe_removal(plan)), sep="\n", file=sys.stderr)
    print(f"Permanently delete {decimal(_sum_bytes(plan))}? [y/N] ", end="", file=sys.stderr, flush=True)
    if not (answer := sys.stdin.readline()):
        print(file=sys.stderr)
        raise UserError("Nothing was removed: standard input ended without an answer. In a script, pass --yes.")
    if answer.strip().lower() not in ("y", "yes"):
        raise RunStopped("Nothing was removed.")


def _describe_removal(plan: RemovalPlan) -> list[str]:
    sizes_by_kind = {"run": plan.runs, "dataset": plan.datasets}
    return [f"{kind} {name} ({decimal(size)})" for kind, sizes in sizes_by_kind.items() for name, size in sizes.items()]


def _sum_bytes(plan: RemovalPlan) -> int:
    return sum(plan.runs.values()) + sum(plan.datasets.values())
