"""The `dataset` commands and their text output. None of them starts a server."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import App, Parameter

from ..components.durations import format_duration
from .options import DEFAULT_OPTIONS, CommonOptions, get_console
from .output import SYNTHETIC_LABEL, format_command, print_rows, print_table

if TYPE_CHECKING:
    from ..components.store.summary import Coverage, SourceSummary

HISTOGRAM_BARS = "·▁▂▃▄▅▆▇█"
MAX_LISTED_SOURCES = 10
INTACT_MESSAGE = "No corruption found."
DatasetName = Annotated[str, Parameter(help="The name of the dataset.")]
EpisodeNumbers = Annotated[list[str], Parameter(help="Episode numbers, or ranges such as 10-19.")]
app = App(name="dataset", help="List, inspect, verify, import and export datasets.")


@app.command(name="list", sort_key=0)
def show_datasets(*, common: CommonOptions = DEFAULT_OPTIONS) -> None:
    """List the datasets in the workspace."""
    from ..components.store.manifest import list_datasets

    common.print_result({"datasets": list_datasets(common.open_workspace().datasets_directory)}, _print_dataset_list)


@app.command(name="info", sort_key=1)
def show_info(name: DatasetName, /, *, common: CommonOptions = DEFAULT_OPTIONS) -> None:
    """Show a dataset's size, success rate and coverage, and the rigs and policies that produced it."""
    from ..components.store.summary import describe_dataset

    common.print_result(describe_dataset(common.open_workspace().store.open(name)), _print_dataset_info)


@app.command(name="verify", sort_key=2)
def verify_files(name: DatasetName, /, *, common: CommonOptions = DEFAULT_OPTIONS) -> int:
    """Verify all of a dataset's data, and list corrupt files and intact episodes. Exits with 2 on corruption."""
    from ..components.store.integrity import verify_dataset

    report = verify_dataset(common.open_workspace().store.get_directory(name))
    advice = INTACT_MESSAGE
    if report.damage:
        repair_command = format_command(common, "dataset", "repair", name)
        advice = f"Restore the directory from a backup, or keep the intact episodes: {repair_command}"
    common.print_result(
        {"name": name, "ok": not report.damage, **vars(report)}, lambda result: _print_integrity_report(result, advice)
    )
    return 2 if report.damage else 0


@app.command(name="repair", sort_key=3)
def repair_files(name: DatasetName, /, *, common: CommonOptions = DEFAULT_OPTIONS) -> None:
    """Keep the intact episodes of a corrupt dataset, and exclude the lost ones. Nothing is deleted."""
    from ..components.store.integrity import QUARANTINE_DIRECTORY, repair_dataset

    directory = common.open_workspace().store.get_directory(name)
    report = repair_dataset(directory)
    advice = INTACT_MESSAGE
    if report.damage:
        advice = f"Repaired. Corrupt files were moved to {directory / QUARANTINE_DIRECTORY}."
    common.print_result({"name": name, **vars(report)}, lambda result: _print_integrity_report(result, advice))


@app.command(name="exclude", sort_key=4)
def exclude_episodes(
    name: DatasetName, episodes: EpisodeNumbers, /, *, reason: str = "", common: CommonOptions = DEFAULT_OPTIONS
) -> None:
    """Exclude episodes from training, replays and exports, without deleting them.

    Args:
        reason: A note that `dataset info` shows.
    """
    from ..components.store.numbering import parse_numbers

    dataset = common.open_workspace().store.open(name)
    dataset.exclude(parse_numbers(episodes, len(dataset)), reason)
    _print_exclusions(name, dataset.read_manifest().excluded, common)


@app.command(name="include", sort_key=5)
def include_episodes(
    name: DatasetName, episodes: EpisodeNumbers, /, *, common: CommonOptions = DEFAULT_OPTIONS
) -> None:
    """Undo the exclusion of episodes."""
    from ..components.store.numbering import parse_numbers

    dataset = common.open_workspace().store.open(name)
    dataset.include(parse_numbers(episodes, len(dataset)))
    _print_exclusions(name, dataset.read_manifest().excluded, common)


@app.command(name="import", sort_key=6)
def import_episodes(
    path: Path,
    /,
    *,
    into: str,
    task: str | None = None,
    episode_steps: int | None = None,
    common: CommonOptions = DEFAULT_OPTIONS,
) -> None:
    """Create a dataset from a Minari dataset or a D4RL-style file.

    Args:
        path: The directory of a Minari dataset, or a D4RL-style HDF5 file.
        into: The name of the new dataset.
        task: gym:ID, the environment in which to evaluate policies. Minari datasets usually specify it.
        episode_steps: The episode time limit, for data that has no truncation flags or marks truncation as terminal.
    """
    from ..components.store.exchange.importing import import_dataset
    from ..components.trust import add_trusted_names

    workspace = common.open_workspace()
    imported = import_dataset(workspace.store, path, into, task, episode_steps)
    add_trusted_names(workspace.root, [task] if task else [])
    counts = {"episodes": len(imported.episodes), "steps": imported.episodes.steps, "synthetic": imported.synthetic}
    rows = [("Dataset", into), ("Task", imported.layout.task), ("Imported", _format_counts(counts))]
    rows += [("Note", note) for note in imported.notes]
    rows.append(("Next", format_command(common, "train-policy" if imported.synthetic else "train-offline", into)))
    common.print_result(
        {"name": into, "task": imported.layout.task, **counts, "notes": imported.notes}, lambda _: print_rows(rows)
    )


@app.command(name="export", sort_key=7)
def export_episodes(name: DatasetName, path: Path, /, *, common: CommonOptions = DEFAULT_OPTIONS) -> None:
    """Export a dataset in Minari format, without its excluded episodes and camera frames.

    Args:
        path: A new directory, such as ~/.minari/datasets/valve-v0.
    """
    from ..components.store.exchange.minari_export import export_minari

    snapshot = common.open_workspace().store.open(name).read()
    minari_id = export_minari(snapshot, path)
    counts = {"episodes": len(snapshot.episodes), "steps": snapshot.episodes.steps, "synthetic": snapshot.synthetic}
    rows = [("Exported", _format_counts(counts)), ("Load with", f"minari.MinariDataset({str(path / 'data')!r})")]
    common.print_result({"name": name, "path": path, "minari_id": minari_id, **counts}, lambda _: print_rows(rows))


app.command(
    f"{__package__}.runs:remove_datasets", name="remove", help="Delete datasets that no run depends on.", sort_key=8
)


def _print_dataset_list(result: dict[str, list[dict[str, Any]]]) -> None:
    if not result["datasets"]:
        get_console().print("No datasets yet. Create one with: griplab collect valve --episodes 20 --into first")
        return
    rows = map(_format_dataset_row, result["datasets"])
    print_table(["Dataset", "Task", "Kind", "Episodes", "Size"], rows, numeric=["Episodes", "Size"])


def _print_dataset_info(info: dict[str, Any]) -> None:
    from ..components.store.numbering import format_numbers

    rows = [
        ("Dataset", info["name"] + (f" ({SYNTHETIC_LABEL})" if info["synthetic"] else "")),
        ("Task", info["task"]),
        ("Episodes", f"{info['episodes']:,}, with {info['steps']:,} steps, in {_format_size(info['bytes'])}"),
    ]
    numbers_by_reason: dict[str, list[int]] = {}
    for number, reason in info["excluded"].items():
        numbers_by_reason.setdefault(reason or "no reason given", []).append(number)
    rows += [("Excluded", f"{format_numbers(numbers)} ({reason})") for reason, numbers in numbers_by_reason.items()]
    if not info["episodes"]:
        print_rows(rows)
        return
    if info["tests"]:
        rows.append(("Evaluation", f"episodes {format_numbers(info['tests'])}"))
    if info["incomplete"]:
        rows.append(("Incomplete", f"episodes {format_numbers(info['incomplete'])} (omitted from success and return)"))
    if info["robot_time_s"]:
        rows.append(("Robot time", format_duration(info["robot_time_s"])))
    if info["success_rate"] is not None:
        rows.append(("Success", f"{info['success_rate']:.0%}"))
    if info["mean_return"] is not None:
        rows.append(("Mean return", f"{info['mean_return']:.1f}"))
    if info["object_moved_share"] is not None:
        rows.append(("Contact", f"the object moved in {info['object_moved_share']:.0%} of steps"))
    print_rows([*rows, ("Sensors", ", ".join(info["sensors"]) or "none"), ("Digest", info["digest"])])

    get_console().print()
    sources, headings = info["sources"], ["Run", "Policy", "Rig", "Episodes", "Success"]
    print_table(headings, map(_format_source_row, sources[-MAX_LISTED_SOURCES:]), numeric=headings[-2:])
    if omitted_sources := sources[:-MAX_LISTED_SOURCES]:
        get_console().print(f"and {len(omitted_sources)} earlier sources, which --json lists")
    get_console().print()
    print_table(["Coverage", "From", "", "To"], map(_format_coverage_row, info["coverage"]), numeric=["From"])


def _print_integrity_report(report: dict[str, Any], advice: str) -> None:
    from ..components.store.numbering import format_numbers

    rows = [("Dataset", report["name"])]
    for corruption in report["damage"]:
        rows.append(("Corrupt", f"{corruption.file}: {corruption.cause}" if corruption.file else corruption.cause))
        rows.append(("", f"episodes lost: {format_numbers(corruption.lost) or 'none'}"))
    intact_numbers = f" ({format_numbers(report['good'])})" if report["damage"] and report["good"] else ""
    print_rows([*rows, ("Intact", f"{len(report['good']):,} episodes{intact_numbers}"), ("", advice)])


def _print_exclusions(name: str, excluded: dict[int, str], common: CommonOptions) -> None:
    from ..components.store.numbering import format_numbers

    rows = [("Dataset", name), ("Excluded", format_numbers(excluded) or "none")]
    common.print_result({"name": name, "excluded": excluded}, lambda _: print_rows(rows))


def _format_dataset_row(entry: dict[str, Any]) -> list[str]:
    if entry["problem"]:
        return [entry["name"], "", "unreadable: see `dataset verify`", "", ""]
    kind = "SYNTHETIC" if entry["synthetic"] else "recorded"
    return [entry["name"], entry["task"], kind, f"{entry['episodes']:,}", _format_size(entry["bytes"])]


def _format_source_row(source: SourceSummary) -> list[str]:
    backend = f"twin {source.twin_version}" if source.twin_version else source.backend
    return [
        source.run[:8],
        f"{source.policy} (test)" if source.test else source.policy,
        f"{source.rig} ({backend})" if source.rig else "",
        f"{source.episodes:,}",
        "" if source.success_rate is None else f"{source.success_rate:.0%}",
    ]


def _format_coverage_row(coverage: Coverage) -> list[str]:
    max_count, max_level = max(coverage.counts), len(HISTOGRAM_BARS) - 1
    # Ceiling division, so that only an empty bin is drawn as a dot.
    histogram = "".join(HISTOGRAM_BARS[-(-count * max_level // max_count)] for count in coverage.counts)
    return [coverage.name, f"{coverage.low:.4g}", histogram, f"{coverage.high:.4g}"]


def _format_counts(counts: dict[str, Any]) -> str:
    text = f"{counts['episodes']:,} episodes, {counts['steps']:,} steps"
    return f"{text} ({SYNTHETIC_LABEL})" if counts["synthetic"] else text


def _format_size(size_bytes: int) -> str:
    from rich.filesize import decimal

    return decimal(size_bytes)
