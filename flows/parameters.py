"""The parameters of every flow, with defaults and help: one definition for Python, the CLI, forms and schedules.

This module imports neither torch, Prefect nor MLflow, so that `--help` is fast.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import ConfigDict, Field, TypeAdapter

from ..components.config import parse_yaml
from ..components.errors import UserError

MAX_CELLS = 2000
"""The maximum number of runs in a study or report."""
PRESET_HELP = "dyna, td3, paper-mbrl or paper-mfrl."


class FlowParameters:
    """Base class of the frozen dataclasses that each hold one flow's parameters.

    A subclass's docstring is the flow's help. A field's help is the description in its type, or else its docstring.
    """

    __pydantic_config__ = ConfigDict(use_attribute_docstrings=True, extra="forbid")


def get_json_schema(parameters_class: type[FlowParameters]) -> dict[str, Any]:
    """Return the JSON schema of `parameters_class`, including each field's help."""
    return TypeAdapter(parameters_class).json_schema()


Count = Annotated[int, Field(ge=1, le=100_000_000)]
Names = Annotated[list[str], Field(min_length=1)]
SeedValue = Annotated[int, Field(ge=0, lt=2**32)]
Overrides = dict[str, Any]
"""Settings by dotted key, such as {"td3.batch_size": 256}."""

TaskName = Annotated[str, Field(description="valve, cube, turn, push, a custom module:Task, or gym:ID.")]
RunReference = Annotated[
    str, Field(description="A run's name or id, a unique prefix of either, or a registered alias.")
]
RigReference = Annotated[str, Field(description="twin, demo or a rig file.")]
Seed = Annotated[SeedValue, Field(description="Random seed for goals, noise and initial weights.")]
WorkspaceDirectory = Annotated[Path | None, Field(description="The directory that stores datasets and runs.")]


def parse_assignments(assignments: Iterable[str], source: str) -> Overrides:
    """Parse `KEY=VALUE` strings, whose values are YAML. `source` names their origin in errors, such as `--set`."""
    values = {}
    for assignment in assignments:
        key, separator, value = assignment.partition("=")
        if not (separator and value.strip()):
            raise UserError(f"{source} takes KEY=VALUE, such as td3.batch_size=256, not {assignment!r}.")
        values[key.strip()] = parse_yaml(value, f"{source} {key}")
    return values


Preset = Annotated[str, Field(description=PRESET_HELP)]
PresetOverrides = Annotated[Overrides | None, Field(description="Overrides of the preset's settings, by dotted key.")]
InitialPolicy = Annotated[str | None, Field(description="A run or policy file that provides the initial weights.")]
TaskOverride = Annotated[str | None, Field(description="Another task on the same rig. Default: the dataset's task.")]
UpdateCount = Annotated[Count | None, Field(description="Number of gradient updates. Default: scales with the data.")]


@dataclass(frozen=True)
class TrainParameters(FlowParameters):
    """Train a policy on the twin or a rig, and evaluate it."""

    task: TaskName
    preset: Annotated[
        str | None, Field(description=f"twin-first, {PRESET_HELP} Default: twin-first on a rig, else dyna.")
    ] = None
    rig: RigReference = "twin"
    steps: Annotated[int, Field(ge=0, le=100_000_000)] | None = None
    """Number of real steps, including the warm-up. Default: the preset's. With 0, train on stored data only."""
    episodes: Count | None = None
    """Number of episodes after the warm-up, as an alternative to steps."""
    seed: Seed = 0
    settings: PresetOverrides = None
    data: list[str] | None = None
    """Datasets of any task on this rig, to pretrain on before the robot moves."""
    init: InitialPolicy = None
    workspace: WorkspaceDirectory = None


@dataclass(frozen=True)
class ResumeParameters(FlowParameters):
    """Resume an interrupted run without repeating completed episodes, or extend a run."""

    run: RunReference
    rig: str | None = None
    """A new rig file for a run on hardware, if its port, camera, geometry or motion limits have changed."""
    workspace: WorkspaceDirectory = None
    steps: Count | None = None
    """Number of additional real steps. This also extends a finished run."""


@dataclass(frozen=True)
class TrainOfflineParameters(FlowParameters):
    """Train the world model and TD3 offline, from stored datasets and model rollouts. Uses no rig."""

    datasets: Names
    """Real datasets of one rig."""
    preset: Preset = "dyna"
    updates: UpdateCount = None
    seed: Seed = 0
    settings: PresetOverrides = None
    init: InitialPolicy = None
    workspace: WorkspaceDirectory = None
    task: TaskOverride = None


@dataclass(frozen=True)
class TrainPolicyParameters(FlowParameters):
    """Train TD3 offline on real or synthetic datasets. Uses no rig."""

    datasets: Names
    """Datasets of one rig. Their transitions are sampled uniformly."""
    model: str | None = None
    """A run whose world model provides rollouts and model-predictive control. Its weights stay frozen."""
    init: InitialPolicy = None
    preset: Preset = "dyna"
    updates: UpdateCount = None
    seed: Seed = 0
    settings: PresetOverrides = None
    workspace: WorkspaceDirectory = None
    task: TaskOverride = None


@dataclass(frozen=True)
class FitModelParameters(FlowParameters):
    """Train the world model on real datasets, and evaluate it on held-out episodes."""

    datasets: Names
    """Real datasets of one rig."""
    preset: str = "dyna"
    """dyna or paper-mbrl."""
    updates: Count | None = None
    """Number of gradient updates. Default: early stopping on the validation error."""
    seed: Seed = 0
    settings: PresetOverrides = None
    workspace: WorkspaceDirectory = None
    task: TaskOverride = None


@dataclass(frozen=True)
class ImagineParameters(FlowParameters):
    """Generate world model rollouts, and store them as a synthetic dataset."""

    dataset: str
    """The real dataset that provides the initial states."""
    model: str
    """The run whose world model generates the rollouts."""
    into: str
    """The name of the new dataset."""
    policy: str | None = None
    """A run whose actor selects the actions. Default: random actions."""
    rollouts: Annotated[int, Field(ge=1, le=1_000_000)] = 2000
    """Number of rollouts."""
    seed: Seed = 0
    settings: Overrides | None = None
    """Overrides of imagination.length, imagination.noise and imagination.average_members."""
    workspace: WorkspaceDirectory = None
    task: TaskOverride = None


PolicyReference = Annotated[str, Field(description="A run's name, id or registered alias, or a policy file.")]
PolicyRig = Annotated[str, Field(description="twin (the latest fit of the policy's rig), demo or a rig file.")]
RuleOverrides = Annotated[Overrides | None, Field(description="Overrides of task.*, by dotted key.")]


@dataclass(frozen=True)
class CollectParameters(FlowParameters):
    """Collect episodes into a dataset, with random actions or a policy plus exploration noise."""

    task: TaskName
    episodes: Count
    """Number of episodes to collect."""
    into: str
    """The output dataset, which is created if it does not exist."""
    policy: str | None = None
    """A run or policy file that selects the actions. Default: random actions."""
    rig: RigReference = "twin"
    seed: SeedValue = 0
    """Random seed for goals and noise. Appending to a dataset draws new ones, even with the same seed."""
    settings: Overrides | None = None
    """Overrides of task.* and exploration.noise, by dotted key."""
    workspace: WorkspaceDirectory = None


@dataclass(frozen=True)
class EvaluateParameters(FlowParameters):
    """Evaluate a policy on seeded goals."""

    run: PolicyReference
    episodes: Count = 100
    """Number of evaluation episodes."""
    rig: PolicyRig = "twin"
    seed: SeedValue = 0
    """Random seed for the goals. Evaluations with the same seed use the same goals."""
    settings: RuleOverrides = None
    workspace: WorkspaceDirectory = None


@dataclass(frozen=True)
class PromoteParameters(FlowParameters):
    """Register a run's policy, and make it the rig's champion if it is significantly better than the incumbent."""

    run: RunReference
    rig: str = "twin"
    """The rig on which both policies are evaluated, and whose champion may change: twin, demo or a rig file."""
    episodes: Count | None = None
    """Number of goals per policy. Default: 100 in simulation, 20 on hardware."""
    seed: SeedValue | None = None
    """Random seed for the goals. Default: derived from the challenger's run id."""
    settings: Overrides | None = None
    """Overrides of task.*, by dotted key. They apply to both policies, regardless of their training settings."""
    workspace: WorkspaceDirectory = None


@dataclass(frozen=True)
class PlayParameters(FlowParameters):
    """Run a policy on the specified goals, on the twin or a rig."""

    run: PolicyReference
    goal: Annotated[list[float], Field(max_length=10_000)] | None = None
    """A sequence of goals: degrees for a valve, x and y in mm for a cube. Default: one random goal."""
    rig: PolicyRig = "twin"
    video: Path | None = None
    """An .mp4 or .gif file to write. On hardware it shows the camera frames."""
    into: str | None = None
    """The dataset that stores the episodes. Default: a new one, named after the run."""
    seed: SeedValue = 0
    """Random seed for the twin's initial state."""
    settings: RuleOverrides = None
    workspace: WorkspaceDirectory = None


@dataclass(frozen=True, kw_only=True)
class FitRigParameters(FlowParameters):
    """Identify the rig's parameters from brief excitation or stored data, and write them to a new rig file."""

    rig: str | None = None
    """An approximate rig file, or demo. Default: rig.yaml, or with --data the rig that recorded the data."""
    out: Path
    """The new rig file. An image of the fit is written beside it."""
    data: list[str] | None = None
    """Datasets to fit to, instead of moving the rig."""
    steps: Annotated[int, Field(ge=20, le=400)] | None = None
    """Number of excitation steps. Default: 80 on a planar gripper, and 400 on a rig with a model."""
    no_object: bool = False
    """The object is removed from the rig, with its marker still in view. The fingers avoid each other."""
    seed: Seed = 0
    workspace: WorkspaceDirectory = None


@dataclass(frozen=True)
class ReplayParameters(FlowParameters):
    """Write an HTML page that replays a dataset's episodes, and compare them with a world model or a rig."""

    name: str
    """The dataset's name."""
    episodes: str | int | None = None
    """Episode numbers, such as 3,10-19. Default: up to 200, evenly spaced."""
    on: str | Path | None = None
    """twin, demo or a rig file, on which to replay the recorded actions and measure the drift. It replays all
    specified episodes, or by default 20 on a twin and 5 on a rig.
    """
    model: str | None = None
    """A run whose world model's predictions are overlaid on the recorded episodes."""
    out: Path | None = None
    """A new file for the page, which is also logged to the MLflow run."""
    workspace: WorkspaceDirectory = None


@dataclass(frozen=True)
class StudyParameters(FlowParameters):
    """Train a grid of presets, settings and seeds, and write a report. A rerun skips the finished cells."""

    file: str
    """A study file, or a built-in study: paper or ablation."""
    seeds: Annotated[int, Field(ge=1, le=MAX_CELLS)] | None = None
    """Number of seeds, starting at 0. Overrides the file's seeds."""
    workers: Annotated[int, Field(ge=1, le=256)] | None = None
    """Number of local worker processes. Default: one per core, up to 8."""
    ray: str | None = None
    """The address of a Ray cluster to run on instead: HOST:PORT, ray://HOST:PORT or auto."""
    workspace: WorkspaceDirectory = None
    quick: bool = False
    """Run a reduced version of the built-in study paper."""


@dataclass(frozen=True)
class ReportParameters(FlowParameters):
    """Compare runs in one HTML report, including hardware runs."""

    runs: Annotated[list[str], Field(min_length=1, max_length=MAX_CELLS)]
    """Runs that trained or evaluated a policy, or entire studies."""
    out: Path | None = None
    """A new directory for a copy of the report, which is also logged to a separate MLflow run."""
    workspace: WorkspaceDirectory = None
