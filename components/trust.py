"""The import policy for tasks, learners and world models.

A name such as `module:Class` or `gym:module:ID` imports a module, which runs its code. A stored file may come from
anywhere, so a name that only such a file contains is refused.
"""

import ast
import re
import sys
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path

from .errors import UserError
from .store.manifest import GYM_PREFIX

TRUSTED_FILE = Path(".griplab", "trusted.txt")
"""Within a workspace: one name per line."""
NAME_KEYS = ("task", "learner", "custom")
"""The keys that hold such names in stored JSON. Not `driver`, which is imported only from the user's own rig file."""
_GYM_ID_PATTERN = re.compile(r"[\w.-]{1,100}(/[\w.-]{1,100})?")

_trusted: set[str] = set()
_workspaces: dict[Path, Callable[[], Iterable[str]]] = {}
"""Each open workspace, with a function that lists the tasks of the runs that were started in it."""
_is_loading_mlflow_model = ContextVar("is_loading_mlflow_model", default=False)


def select_import_names(names: Iterable[str]) -> list[str]:
    """Return the `names` that import a module, as `module:Name`."""
    return [name.removeprefix(GYM_PREFIX) for name in names if ":" in name.removeprefix(GYM_PREFIX)]


def is_import_free(task: str) -> bool:
    """Return whether `task` is built in or a well-formed Gymnasium id without a module."""
    return task in ("valve", "cube", "turn", "push") or (
        task.startswith(GYM_PREFIX) and bool(_GYM_ID_PATTERN.fullmatch(task.removeprefix(GYM_PREFIX)))
    )


def allow_imports(names: Iterable[str]) -> None:
    """Trust `names` in this process. Only for names that the user specified."""
    _trusted.update(names)


def register_workspace(workspace: Path, list_run_tasks: Callable[[], Iterable[str]]) -> None:
    """Trust the names that `workspace` lists. `list_run_tasks` returns the tasks of the runs started in it."""
    _workspaces[workspace] = list_run_tasks
    allow_imports(read_trusted_names(workspace))


def read_trusted_names(workspace: Path) -> list[str]:
    """Return the names in the `TRUSTED_FILE` of `workspace`, or an empty list if it is unreadable."""
    with suppress(OSError):
        return (workspace / TRUSTED_FILE).read_text(encoding="utf-8-sig", errors="replace").split()
    return []


def add_trusted_names(workspace: Path, names: Iterable[str]) -> None:
    """Append those `names` that import a module to the `TRUSTED_FILE` of `workspace`."""
    if new_names := sorted(set(select_import_names(names)) - set(read_trusted_names(workspace))):
        (workspace / TRUSTED_FILE).parent.mkdir(exist_ok=True)
        with (workspace / TRUSTED_FILE).open("a", encoding="utf-8") as file:
            file.write("".join(f"\n{name}" for name in new_names))


def trust(names: Iterable[str]) -> None:
    """Trust `names` and the task of the policy that is loaded next.

    Only for the code of logged MLflow models, which is stored with them and passes no task.
    """
    allow_imports(names)
    _is_loading_mlflow_model.set(True)


def allow_task_of_mlflow_model(task: str) -> None:
    """Trust `task` if `trust` was called since the last policy was loaded."""
    if _is_loading_mlflow_model.get():
        _is_loading_mlflow_model.set(False)
        allow_imports([task])


def check_trusted(name: str, role: str) -> None:
    """Raise UserError unless `name` may be imported. `role` is "task", "learner" or "world model"."""
    is_task = role == "task"
    import_name = name.removeprefix(GYM_PREFIX) if is_task else name
    if _trusted & {name, import_name} or _is_imported(import_name):
        return
    if not (is_task and (":" not in import_name or _is_workspace_task(import_name))):
        raise UserError(
            f"This needs the {role} {name!r:.200}, and griplab imports no code that only a stored file names. If you "
            f"trust it, add that name as a line to {TRUSTED_FILE} in the workspace or, in Python, import its module "
            "first."
        )


def check_archive_name(name: str, workspace: Path, allowed_modules: Collection[str]) -> None:
    """Raise UserError unless a file of `workspace` defines `name`, or its module is one of `allowed_modules`."""
    module = name.partition(":")[0]
    if not re.fullmatch(r"[\w.]+:[\w./-]+", name):
        raise UserError(f"The archive names {name!r:.100}, which cannot be a task, a learner or a world model.")
    if module not in allowed_modules and not _is_defined_in(workspace, name):
        raise UserError(
            f"The archive names {name!r:.100}, and using its run would import that module, which runs its code. "
            f"If you trust it, put its file in the workspace or repeat the command with --allow {module:.100}."
        )


def _is_imported(name: str) -> bool:
    """A workspace file named like another imported module, such as `random.py`, has not run yet."""
    module_name = name.rpartition(":")[0]
    if module_name not in sys.modules:
        return False
    origin = getattr(sys.modules[module_name], "__file__", None)
    files = (workspace / f"{module_name}.py" for workspace in _workspaces)
    return all(origin and file.resolve() == Path(origin).resolve() for file in files if file.is_file())


def _is_workspace_task(name: str) -> bool:
    """Workspaces of griplab 0.4.0 and earlier do not list their tasks in TRUSTED_FILE."""
    return any(
        _is_defined_in(workspace, name) or name in select_import_names(list_run_tasks())
        for workspace, list_run_tasks in list(_workspaces.items())
    )


def _is_defined_in(workspace: Path, name: str) -> bool:
    """Return whether a file of `workspace` defines the class or registers the environment, without running it.

    A script that moves the robot does neither.
    """
    module_name, _, member = name.partition(":")
    with suppress(OSError, SyntaxError, ValueError):
        if module_name.isidentifier():
            tree = ast.parse((workspace / f"{module_name}.py").read_bytes())
            classes = [node.name for node in tree.body if isinstance(node, ast.ClassDef)]
            return member in classes or any(_is_registration(node, member) for node in ast.walk(tree))
    return False


def _is_registration(node: ast.AST, env_id: str) -> bool:
    if not (isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == "register"):
        return False
    ids = [*node.args[:1], *(keyword.value for keyword in node.keywords if keyword.arg == "id")]
    return any(isinstance(value, ast.Constant) and value.value == env_id for value in ids)
