"""Imports user-defined classes by name (`module:Class`), and reports their errors with file and line."""

import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from .errors import RunStopped, UserError, suggest_choice

USER_CODE_ERRORS = (Exception, SystemExit)
"""The exceptions that a bug in user code can raise, which excludes interrupts and stop signals."""


class UserCodeError(RunStopped):
    """The user's task, learner or world model raised an exception or returned an invalid value."""


@dataclass(frozen=True)
class UserClass:
    """Converts the errors of a user-defined class to UserCodeError. `label` is, for example, "learner 'mine:SAC'"."""

    label: str
    cls: type

    @contextmanager
    def catch_errors(self, method: str, reraise: tuple[type[Exception], ...] = ()) -> Iterator[None]:
        """Raise UserCodeError for any exception of the block, except for the types in `passing`."""
        reraised_types: tuple[type[Exception], ...] = (UserCodeError, *reraise)
        try:
            yield
        except reraised_types:
            raise
        except USER_CODE_ERRORS as error:
            raise self.make_error(method, f"{type(error).__name__}: {error}", error) from error

    def make_error(self, method: str, reason: str, cause: BaseException | None = None) -> UserCodeError:
        """Return an error that names the class, `method`, `reason` and the source line."""
        location = self._find_location(method, cause)
        return UserCodeError(f"The {self.label} failed in `{method}`: {reason.rstrip('.: ')}{location}.")

    def _find_location(self, method: str, cause: BaseException | None) -> str:
        """Return the innermost line of the traceback in the method's file, or else the line of its definition."""
        code = getattr(inspect.unwrap(getattr(self.cls, method)), "__code__", None)
        if code is None:
            return ""
        frames = traceback.extract_tb(cause.__traceback__) if cause else []
        lines = [frame.lineno for frame in frames if frame.filename == code.co_filename]
        return f" ({Path(code.co_filename).name}, line {lines[-1] if lines else code.co_firstlineno})"


@contextmanager
def report_as_user_error() -> Iterator[None]:
    """Convert UserCodeError to UserError. Before a run starts, a bug in user code counts as invalid input."""
    try:
        yield
    except UserCodeError as error:
        raise UserError(str(error)) from error.__cause__


def find_class(name: str, role: str, directory: Path | None = None) -> type:
    """Import and return the class `name`, given as `module:Class`.

    Args:
        role: What messages call the class, such as "task" or "driver".
        directory: A file here takes precedence over any other module of the same name.

    Raises:
        UserError: The import fails, or the module has no such class.
    """
    module_name, _, class_name = name.partition(":")
    try:
        module = import_module(module_name, directory)
    except USER_CODE_ERRORS as error:
        is_missing = isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}.")
        hint = f" Put its file in the workspace{f' or in {directory}' if directory else ''}." if is_missing else ""
        raise UserError(f"Cannot import the {role} {name!r}: {describe_error(error)}{hint}") from error
    attribute = getattr(module, class_name, None)
    if isinstance(attribute, type):
        return attribute
    for entry in sys.path:
        other_spec = PathFinder.find_spec(module_name, [entry])
        if other_spec and other_spec.origin and other_spec.origin != getattr(module, "__file__", None):
            raise UserError(
                f"{other_spec.origin} is shadowed by another module named {module_name!r}. Rename the file."
            )
    classes = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
    raise UserError(f"{module_name} has no class {class_name!r} for the {role}. {suggest_choice(class_name, classes)}")


def describe_error(error: BaseException) -> str:
    """Summarize `error` in one sentence, with the file and line that raised it."""
    text = f"{type(error).__name__}: {error}".rstrip(".: ")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "importlib" not in frame.filename]
    if isinstance(error, SyntaxError) or len(frames) < 2 or frames[-1].filename == __file__:
        return f"{text}."
    return f"{text} ({Path(frames[-1].filename).name}, line {frames[-1].lineno})."


def import_module(module_name: str, directory: Path | None = None) -> ModuleType:
    """Import `module_name`, preferring a file in `directory`, then the last match on `sys.path`."""
    importlib.invalidate_caches()  # The file may be newer than this process.
    if not (directory and (directory / f"{module_name}.py").is_file()):
        # The workspace is last on the path, where the standard `test` or `random` would shadow a file of that name.
        files = (Path(entry, f"{module_name}.py") for entry in reversed(sys.path))
        matches = (file.parent for file in files if os.path.isfile(file))  # noqa: PTH113 - never raises
        directory = next(matches, directory)
    if directory:
        # Appended, so that the directory's files never shadow a library.
        if str(directory) not in sys.path:
            sys.path.append(str(directory))
        file = directory / f"{module_name}.py"
        if file.is_file() and not _has_origin(importlib.util.find_spec(module_name), file):
            return _import_file(file)
    return importlib.import_module(module_name)


def _has_origin(spec: ModuleSpec | None, file: Path) -> bool:
    return bool(spec and spec.origin and Path(spec.origin).resolve() == file.resolve())


@cache
def _import_file(file: Path) -> ModuleType:
    """Import `file` under a unique module name, since another module has its name."""
    spec = importlib.util.spec_from_file_location(f"{file.stem}_{len(sys.modules)}", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
