"""Expand a study file into cells. A cell is one training run, keyed by everything that determines its result."""

import ast
import functools
import hashlib
import itertools
import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from ...components.config import Config, read_config, to_yaml
from ...components.errors import UserError, to_printable
from ...components.rig.spec import load_rig
from ...components.store.manifest import GYM_PREFIX
from ...components.tasks.catalog import DEMO, TWIN, describe_problem
from ..engine.flow import prepare_flow
from ..parameters import MAX_CELLS, Count, Overrides, SeedValue
from ..presets import flatten_settings, get_default_budget, resolve_settings
from ..train import train
from ..workspace import Workspace

SOURCE_ROOT = Path(__file__).parents[2]
TRAINING_CODE_PATTERNS = ("components/**/*.py", "flows/steps/*.py", "flows/train.py")
"""Presets and built-in rigs are omitted, because a cell's key includes their resolved values."""
NON_TRAINING_DIRECTORIES = tuple(
    f"components/{directory}/" for directory in ("replay", "report", "rig/emulator", "rig/hardware", "store/exchange")
)
LIBRARIES = ("gymnasium", "mujoco", "numpy", "torch")
BUILTIN_DIRECTORY = Path(__file__).with_name("builtin")
DEFAULT_SEED_BATCH_SIZES = {"cpu": 1, "cuda": 32}
"""One seed saturates a CPU core, so batching does not help there. It leaves a GPU almost idle."""
_AS_LIST = BeforeValidator(lambda value: value if isinstance(value, list) else [value])


def _validate_label(label: str) -> str:
    if not label.isprintable():
        raise ValueError("a name must be one line without control characters")
    return label


Label = Annotated[str, Field(min_length=1, max_length=100, coerce_numbers_to_str=True), AfterValidator(_validate_label)]


class Grid(Config):
    """The Cartesian product of tasks, presets, variants, budgets, setting values and seeds."""

    tasks: Annotated[list[str], _AS_LIST, Field(min_length=1)] | None = None
    presets: Annotated[list[str], _AS_LIST] = Field(["dyna"], min_length=1)
    seeds: list[SeedValue] = Field([0, 1, 2], min_length=1)
    """A list of seeds, or a count N for the seeds 0 to N - 1."""
    steps: Annotated[list[Count], _AS_LIST, Field(min_length=1)] | None = None
    episodes: Annotated[list[Count], _AS_LIST, Field(min_length=1)] | None = None
    rig: str = TWIN
    settings: Overrides | None = None
    """Setting overrides for every cell."""
    variants: dict[Label, Overrides | None] | None = None
    """Named sets of setting overrides. Each is a separate learner."""
    grid: Overrides | None = None
    """A list of values for each setting. Every combination is run."""

    @field_validator("seeds", mode="before")
    @classmethod
    def _expand_seed_count(cls, seeds: Any) -> Any:
        if isinstance(seeds, list):
            return seeds
        if not (str(seeds).isdecimal() and 1 <= int(seeds) <= MAX_CELLS):
            raise ValueError(f"must be a list of seeds, or a count from 1 to {MAX_CELLS:,}")
        return list(range(int(seeds)))

    @model_validator(mode="after")
    def _validate_axes(self) -> Self:
        if self.steps and self.episodes:
            raise ValueError("specify steps or episodes, not both")
        for key, values in flatten_settings(self.grid or {}).items():
            if not (isinstance(values, list) and values):
                raise ValueError(f"grid.{key} must be a list of one or more values")
        return self


class StudyConfig(Grid):
    """The schema of a study file."""

    name: Label | None = None
    """Default: the file's stem. Running a study with the same name again skips its finished cells."""
    parts: list[Grid] = Field([Grid()], min_length=1)
    """Separate grids. Each inherits the keys that it does not set from the study."""
    seeds_at_once: int | None = Field(None, ge=1, le=256)
    """The number of seeds that train as one batched learner. Default: 1 on a CPU, 32 on a GPU."""

    def resolve_grids(self) -> list[Grid]:
        """Return one grid per part, with inherited values filled in."""
        grids: list[Grid] = []
        for part in self.parts:
            overrides = {name: getattr(part, name) for name in part.model_fields_set}
            budget = {"steps": None, "episodes": None} if part.steps or part.episodes else {}
            settings = flatten_settings(self.settings or {}) | flatten_settings(part.settings or {})
            grids.append(self.model_copy(update=budget | overrides | {"settings": settings}))
        return grids

    @model_validator(mode="after")
    def _validate_tasks(self) -> Self:
        if not all(grid.tasks for grid in self.resolve_grids()):
            raise ValueError("tasks is missing")
        return self


@dataclass(frozen=True)
class Cell:
    """The specification of one training run, complete enough for a worker on another machine."""

    key: str
    """`DIGEST-SEED`. The digest covers the settings and the code, so changing either creates a new cell."""
    task: str
    preset: str
    variant: str
    point: Overrides
    """The cell's value for each setting in `Grid.grid`."""
    seed: int
    budget: dict[str, int]
    settings: Overrides
    rig_yaml: str | None
    modules: dict[str, bytes]
    """The source of the custom task, learner and world model, by path in the workspace."""
    code_digest: str
    """The result of `compute_code_digest` where the study started."""
    seeds_at_once: int

    @property
    def learner(self) -> str:
        """The label in reports: the custom learner or the preset, then the variant, custom model and grid values."""
        custom_model = {key: value for key, value in self.settings.items() if key == "model.custom" and value}
        values = [f"{key}={value}" for key, value in (custom_model | self.point).items() if key != "learner"]
        return ", ".join(filter(None, [self.settings.get("learner") or self.preset, self.variant, *values]))

    @property
    def budget_label(self) -> str:
        return " ".join(f"{count} {unit}" for unit, count in self.budget.items())

    @property
    def title(self) -> str:
        return f"{self.task}, {self.learner}, {self.budget_label}, seed {self.seed}"

    @property
    def combination(self) -> str:
        """The key without the seed, shared by cells that differ only in their seed."""
        return self.key.partition("-")[0]


@functools.cache
def compute_code_digest(root: Path = SOURCE_ROOT) -> str:
    """Hash the training code under `root` and the library versions. The digest is independent of machine and Git."""
    names = sorted(
        path.relative_to(root).as_posix() for pattern in TRAINING_CODE_PATTERNS for path in root.glob(pattern)
    )
    texts = [(root / name).read_text("utf-8") for name in names if not name.startswith(NON_TRAINING_DIRECTORIES)]
    versions = [version(library).partition("+")[0] for library in LIBRARIES]
    return hashlib.sha256("\0".join([*texts, *versions]).encode()).hexdigest()[:12]


def collect_custom_modules(directory: Path, names: Iterable[str]) -> dict[str, bytes]:
    """Return the source of each `module:Name` in `names` and of its transitive imports, by path within `directory`."""
    pending, sources = [name.partition(":")[0] for name in names if ":" in name], {}
    while pending:
        for path in _find_module_files(directory, pending.pop()):
            if (name := path.relative_to(directory).as_posix()) not in sources:
                sources[name] = path.read_bytes()
                pending += _parse_imports(sources[name])
    return sources


def _find_module_files(directory: Path, module: str) -> list[Path]:
    parts = module.split(".")
    if (directory / parts[0] / "__init__.py").is_file():  # The whole package, to cover relative imports.
        return sorted((directory / parts[0]).rglob("*.py"))
    path = directory.joinpath(*parts[:-1], f"{parts[-1]}.py")
    return [path] if path.is_file() else []


def _parse_imports(source: bytes) -> Iterator[str]:
    with suppress(SyntaxError):  # A package may contain an invalid file that is never imported.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def resolve_study_file(file: str, quick: bool) -> Path:
    """Return the path `file`, or the built-in study of that name. Raise `UserError` if it has no `quick` version."""
    names = sorted(path.stem for path in BUILTIN_DIRECTORY.glob("*.yaml"))
    is_builtin = file in names and not Path(file).is_file()
    if quick and not (is_builtin and f"{file}-quick" in names):
        raise UserError(f"--quick applies only to the built-in study `paper`, not to {file}. Omit it.")
    return (BUILTIN_DIRECTORY / (f"{file}-quick.yaml" if quick else f"{file}.yaml")) if is_builtin else Path(file)


def read_study(workspace: Workspace, path: Path, seed_count: int | None = None) -> tuple[str, list[Cell]]:
    """Read the study file `path`. A `seed_count` replaces its seeds with 0 to `seed_count - 1`.

    Returns:
        The study's name and cells. Cells are ordered by seed, so that early results cover every combination.

    Raises:
        UserError: The file is invalid, has too many or ambiguous cells, or `train` would reject a cell.
    """
    study = read_config(StudyConfig, path)
    grids = [(grid, range(seed_count) if seed_count else grid.seeds) for grid in study.resolve_grids()]
    if (count := sum(len(seeds) * math.prod(map(len, _get_axes(grid))) for grid, seeds in grids)) > MAX_CELLS:
        raise UserError(f"{path} spans {count:,} cells, but the limit is {MAX_CELLS:,}. Split it into several studies.")
    indexed_cells = [
        (seed_index, replace(cell, key=f"{cell.key}-{seed}", seed=seed))
        for grid, seeds in grids
        for values in itertools.product(*_get_axes(grid))
        for cell in [_build_template_cell(workspace, path, grid, study.seeds_at_once, *values)]
        for seed_index, seed in enumerate(seeds)
    ]
    cells = list({cell.key: cell for _, cell in sorted(indexed_cells, key=lambda entry: entry[0])}.values())
    if duplicates := [title for title, count in Counter(cell.title for cell in cells).items() if count > 1]:
        raise UserError(f"{path}: two parts define the cell `{duplicates[0]}`. Name a variant to distinguish them.")
    return study.name or to_printable(path.stem), cells


def _get_axes(grid: Grid) -> list[Any]:
    budgets = [{"steps": size} for size in grid.steps or []] or [{"episodes": size} for size in grid.episodes or []]
    return [
        grid.tasks,
        grid.presets,
        grid.variants or [""],
        budgets or [{}],
        *flatten_settings(grid.grid or {}).values(),
    ]


def _build_template_cell(
    workspace: Workspace,
    path: Path,
    grid: Grid,
    batch_size: int | None,
    task: str,
    preset: str,
    variant: str,
    budget: dict[str, Any],
    *values: Any,
) -> Cell:
    """Validate one combination, and return its cell with seed 0 and a key that lacks the seed suffix."""
    rig = TWIN if grid.rig == TWIN else str(path.parent / Path(grid.rig).expanduser())
    point = dict(zip(flatten_settings(grid.grid or {}), values, strict=True))
    variant_settings = (grid.variants or {}).get(variant) or {}
    settings = flatten_settings(grid.settings or {}) | flatten_settings(variant_settings) | point
    if grid.rig == DEMO or (rig != TWIN and not load_rig(Path(rig)).is_twin):
        raise UserError(
            f"{path}: a study runs in simulation, but {grid.rig} has `hardware:` or `driver:`. "
            "Use `griplab train` on that rig, and compare its runs with `griplab report`."
        )
    try:
        rig_spec = None if task.startswith(GYM_PREFIX) else describe_problem(task, rig).rig
        budget = budget or get_default_budget(preset, task, rig_spec)
        prepare_flow(train, task, preset, rig, settings=settings, workspace=workspace.root, **budget)
    except UserError as error:
        raise UserError(f"{path}, variant {variant}: {error}" if variant else f"{path}: {error}") from None
    resolved = resolve_settings(preset, task, settings, rig=rig_spec)
    problem = describe_problem(task, rig, resolved.task, resolved.view)
    rig_yaml, classes = to_yaml(problem.rig) if problem.rig else None, resolved.classes
    modules = collect_custom_modules(workspace.root, [task.removeprefix(GYM_PREFIX), *classes])
    code_digest = compute_code_digest()
    key_inputs = [preset, variant, point, budget, resolved.model_dump(), problem.model_dump(), modules, code_digest]
    digest = hashlib.sha256(json.dumps(key_inputs, sort_keys=True, default=str).encode()).hexdigest()[:20]
    # A custom class may use global random generators, which batched seeds would share.
    batch_size = 1 if classes else batch_size or DEFAULT_SEED_BATCH_SIZES[resolved.compute.device]
    return Cell(digest, task, preset, variant, point, 0, budget, settings, rig_yaml, modules, code_digest, batch_size)
