"""Task lookup and validation, and the factories for problem specs, problems and environments."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from ..backends import get_backend_label
from ..config import Config, validate_config
from ..errors import UserError, suggest_choice
from ..rig.demo import make_demo_rig
from ..rig.driver import check_driver, open_rig
from ..rig.model_spec import ModelRigSpec
from ..rig.spec import RigSpec, get_builtin_rig_path, load_rig
from ..store.dataset import Snapshot
from ..store.episodes import Layout, Origin
from ..store.manifest import GYM_PREFIX
from ..trust import allow_imports, check_trusted
from ..user_code import UserClass, UserCodeError, describe_error, find_class, report_as_user_error
from . import gym
from .action_codec import compute_offset_changes_deg, get_action_ranges, get_rig_action_ranges, replace_joint_ranges
from .compatibility import find_environment_difference, parse_stored_problem
from .encoding import Encoding, StateRepresentation
from .model_problem import ModelProblem
from .problem import Problem, ProblemSpec
from .rig_problem import GripperProblem, RigProblem
from .task import CubeTask, PushTask, Rules, Task, TaskTransition, TurnTask, ValveTask
from .task_environment import RigEnvironment, TaskEnvironment

logger = logging.getLogger("griplab")

TWIN, DEMO = "twin", "demo"
TASKS: dict[str, type[Task]] = {"valve": ValveTask, "cube": CubeTask, "turn": TurnTask, "push": PushTask}
MOUNTINGS = {"valve": ("hinge",), "cube": ("tether", "table")}
BUILTIN_MOUNTINGS = {CubeTask: ("tether",), PushTask: ("table",)}
"""The goals of these tasks and their subclasses suit one mounting only."""
TASK_METHODS = [name for name, member in vars(Task).items() if callable(member) and not name.startswith("_")]
FINITE_RESULTS = {"draw_goal": "goal", "reward": "reward", "judge": "reward", "judge_step": "reward"}
"""The methods whose result must be finite, with its name. The others are also called with placeholder zeros."""
BATCH_HINT = "Except for `draw_goal`, its methods must accept tensors with any leading dimensions."


class _SensorSizes(Config):
    sensors: dict[str, Annotated[int, Field(ge=1, le=1000)] | None]


def describe_problem(
    task: str, rig: str | Path | RigSpec = TWIN, rules: Rules | None = None, view: StateRepresentation = "joints"
) -> ProblemSpec:
    """Validate a task against a rig without opening the rig, and return the spec of the problem.

    Args:
        task: A name in `TASKS`, `module:Task` or `gym:ID`. It is trusted as user input, so call `check_trusted` first
            on a name from a stored file.
        rig: `twin`, `demo`, the path of a rig file, or a loaded rig.
        rules: Overrides of the task's parameters.
        view: The state representation.

    Raises:
        UserError: The task is unknown, fails its validation, or requires another object mounting.
    """
    allow_imports([task])
    rules = rules or Rules()
    if task.startswith(GYM_PREFIX):
        if rig != TWIN:
            raise UserError(f"{task} is a Gymnasium environment and takes no rig. Omit --rig.")
        return gym.describe_environment(task, rules, view)
    with report_as_user_error():
        task_instance = _make_task(task, rules)
        with _find_user_class(task).catch_errors("achieved"):
            goal_size = len(task_instance.achieved(torch.zeros(3)))
    if rig in (TWIN, DEMO):
        builtin_rig = load_rig(get_builtin_rig_path(task_instance.twin or task_instance.object))
        rig = make_demo_rig(builtin_rig) if rig == DEMO else builtin_rig
    elif not isinstance(rig, RigSpec):
        check_driver(rig := load_rig(Path(rig)))
    assert isinstance(rig, RigSpec)
    _check_mounting(task, task_instance, rig)
    action_low, action_high = zip(*get_rig_action_ranges(rig), strict=True)
    layout = Layout(
        task=task,
        observation_size=rig.observation_size,
        goal_size=goal_size,
        action_low=action_low,
        action_high=action_high,
        has_success=True,
    )
    spec = ProblemSpec(layout=layout, rig=rig, rules=rules, view=view)
    with report_as_user_error():
        problem = _make_rig_problem(spec, rig, task_instance)
    layout = layout.model_copy(update={"has_success": _validate_task(problem)})
    # The effective rules are stored, so that editing the task's class does not change a resumed run.
    return spec.model_copy(update={"layout": layout, "rules": problem.rules})


def describe_stored_problem(
    snapshot: Snapshot, rules: Rules, view: StateRepresentation, origin: int = -1
) -> ProblemSpec:
    """Return the spec that reads `snapshot` without conversion, on the twin of the rig at the index `origin`."""
    spec = parse_stored_problem(snapshot, origin)
    if spec.rig:  # Episodes of a Gymnasium environment are read without importing it.
        check_trusted(spec.layout.task, "task")
    rig = spec.rig and replace_joint_ranges(spec.rig.as_twin(), get_action_ranges(spec.layout))
    return spec.model_copy(update={"rig": rig, "rules": rules, "view": view})


def describe_offline_problem(
    snapshot: Snapshot, rules: Rules, view: StateRepresentation, task: str | None = None
) -> ProblemSpec:
    """Return the spec for offline training on `snapshot`: `task` or the stored task, on the latest rig's twin."""
    stored = parse_stored_problem(snapshot, snapshot.origin_index[-1])
    if not task:
        check_trusted(stored.layout.task, "task")
    if stored.rig:
        return describe_problem(task or stored.layout.task, stored.rig.as_twin(), rules, view)
    if task and task != stored.layout.task:
        raise UserError(
            f"Dataset {snapshot.name!r} was recorded in {stored.layout.task} and cannot be used for {task!r}. "
            "Omit --task."
        )
    with suppress(UserError):  # Imported data is usable for training without its environment.
        spec = describe_problem(stored.layout.task, TWIN, rules, view)
        if not (difference := find_environment_difference(stored, spec)):
            return spec
        logger.warning(
            "Dataset %r is incompatible with %s: %s. The policy will not be evaluated. Try reimporting the dataset.",
            *(snapshot.name, stored.layout.task, difference),
        )
    return stored.model_copy(update={"rules": rules, "view": view, "functions": ()})


def to_twin_problem(spec: ProblemSpec) -> ProblemSpec:
    """Return `spec` with its rig replaced by that rig's twin."""
    return spec.model_copy(update={"rig": spec.rig and spec.rig.as_twin()})


def inherit_encoding(trained: ProblemSpec, current: ProblemSpec) -> ProblemSpec:
    """Return `current` with the feature and action encoding of weights that were trained on `trained`."""
    if not (trained.rig and current.rig):
        inherited_fields = ("functions", "angles", "repeated_actions")
        return current.model_copy(update={name: getattr(trained, name) for name in inherited_fields})
    # Files before format 4 store no tolerance. A world model never uses it, and may come from another task.
    tolerance = trained.rules.tolerance or _find_task_class(current.layout.task).tolerance
    changes_deg = compute_offset_changes_deg(trained.rig, current.rig)
    encoding = (trained.encoding or Encoding.from_rig(trained.rig, tolerance)).shift_action_ranges(changes_deg)
    model_encoding = trained.model_encoding and trained.model_encoding.shift_action_ranges(changes_deg)
    return current.model_copy(update={"encoding": encoding, "model_encoding": model_encoding})


def make_problem(spec: ProblemSpec) -> Problem:
    """Build the problem that `spec` describes. Raises UserError if its task is untrusted or cannot be loaded."""
    if spec.rig:
        return _make_rig_problem(spec, spec.rig, _make_task(spec.layout.task, spec.rules))
    check_trusted(spec.layout.task, "task")
    env = None
    with suppress(UserError):  # Imported data is usable for training without its environment.
        env = gym.make_gym_env(spec.layout.task, spec.rules)
    return gym.GymProblem(spec, env)


def open_environment(problem: Problem) -> TaskEnvironment:
    """Open the environment of `problem`. On hardware this acquires the rig and enables torque, so always close it."""
    if isinstance(problem, RigProblem):
        return RigEnvironment(problem, open_rig(problem.rig))
    return gym.GymEnvironment(problem)


def make_origin(problem: Problem, run_id: str, policy: str) -> Origin:
    """Return the provenance record of episodes that `policy` collects on `problem` in the run `run_id`."""
    rig = problem.spec.rig
    return Origin(
        run=run_id,
        policy=policy,
        rig=rig and rig.model_dump(mode="json"),
        rules=dict(problem.rules if isinstance(problem, RigProblem) else problem.spec.rules),
        simulated=not rig or rig.is_twin,
        twin_version=rig.twin.version if rig and rig.is_twin else None,
    )


def get_backend(spec: ProblemSpec) -> str:
    """Return what executes the steps of `spec`: `gym`, `twin`, or `hardware`, which includes custom drivers."""
    return "gym" if spec.rig is None else TWIN if spec.rig.is_twin else "hardware"


def is_simulated(spec: ProblemSpec) -> bool:
    """Return whether no physical rig executes the steps of `spec`."""
    return not (spec.rig and spec.rig.is_physical)


def describe_backend(spec: ProblemSpec) -> str:
    """Return the label for users: `twin`, `gym`, `simulated rig` or `hardware`."""
    return get_backend_label(get_backend(spec), is_simulated(spec))


def get_backend_tags(spec: ProblemSpec) -> dict[str, str]:
    """Return the MLflow tags that record what executes the steps of `spec`."""
    tags = {"venue": get_backend(spec), "simulated": str(is_simulated(spec)).lower()}
    if rig := spec.rig:
        tags["rig"] = rig.name
        if rig.identity:
            tags["rig_identity"] = str(rig.identity)
        if rig.is_twin:
            tags["twin_version"] = str(rig.twin.version)
    return tags


def _make_rig_problem(spec: ProblemSpec, rig: RigSpec, task: Task) -> RigProblem:
    return ModelProblem(spec, rig, task) if isinstance(rig, ModelRigSpec) else GripperProblem(spec, rig, task)


def _check_mounting(name: str, task: Task, rig: RigSpec) -> None:
    builtin_mountings = (mountings for cls, mountings in BUILTIN_MOUNTINGS.items() if isinstance(task, cls))
    mountings = next(builtin_mountings, MOUNTINGS[task.object])
    if rig.object.mounting not in mountings:
        raise UserError(
            f"The task {name!r} needs a {task.object} or another object on a {' or a '.join(mountings)}, "
            f"but the rig {rig.name!r} has a {rig.object.kind} on a {rig.object.mounting}."
        )


def _find_task_class(name: str) -> type[Task]:
    if name in TASKS:
        return TASKS[name]
    module_name, _, class_name = name.partition(":")
    if name.startswith(GYM_PREFIX) or not (class_name and all(part.isidentifier() for part in module_name.split("."))):
        raise UserError(
            f"Unknown task {name!r}. {suggest_choice(name, TASKS)} A task can also be gym:ID or module:Task."
        )
    check_trusted(name, "task")
    task_class = find_class(name, "task")
    if not issubclass(task_class, Task):
        raise UserError(f"{name} is not a subclass of griplab.components.tasks.task.Task.")
    defined = {member for cls in task_class.__mro__ if cls is not Task for member in vars(cls)}
    required = ["object", "steps_per_episode"]
    if "judge_step" not in defined or defined & {"achieved", "draw_goal"}:
        required += ["tolerance", "achieved", "draw_goal"]
    if missing := [member for member in required if member not in defined]:
        raise UserError(f"The task {name!r} must define {', '.join(missing)}.")
    if task_class.object not in MOUNTINGS:
        raise UserError(
            f"The task {name!r} has the object {task_class.object!r}. Set `object` to 'valve' for any object on a "
            "hinge, or to 'cube' for any on a tether or a table."
        )
    if task_class.twin not in (None, *TASKS):
        raise UserError(f"The task {name!r} has the twin {task_class.twin!r}. Choose from {', '.join(TASKS)}.")
    validate_config(_SensorSizes, {"sensors": task_class.sensors}, f"The task {name!r}")
    return task_class


def _find_user_class(name: str) -> UserClass:
    return UserClass(f"task {name!r}", _find_task_class(name))


def _make_task(name: str, rules: Rules) -> Task:
    """Instantiate a task and wrap its custom methods, so that their errors are reported alike at every call site."""
    user_class = _find_user_class(name)
    with user_class.catch_errors("__init__"):
        task = user_class.cls(rules)
    for method_name in _list_overridden_methods(user_class.cls):
        setattr(task, method_name, partial(_call_method, user_class, method_name, getattr(task, method_name)))
    return task


def _list_overridden_methods(cls: type) -> list[str]:
    return [name for name in TASK_METHODS if getattr(getattr(cls, name), "__module__", None) != Task.__module__]


def _call_method(user_class: UserClass, name: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with user_class.catch_errors(name, reraise=(ValueError,) if name == "given_goal" else ()):
        result = method(*args, **kwargs)
        # An exported graph cannot branch on values.
        if name in FINITE_RESULTS and not torch.compiler.is_compiling():
            values = result
            if name.startswith("judge"):
                values, _ = result
            # A NaN input comes from a diverged world model, and is not the task's error.
            if not _is_finite(values) and all(map(_is_finite_input, args)):
                raise user_class.make_error(name, f"it returned a {FINITE_RESULTS[name]} that is not a finite number")
        return result


def _is_finite(values: Any) -> bool:
    return bool(torch.as_tensor(values).isfinite().all())


def _is_finite_input(argument: object) -> bool:
    values = argument.after.pose if isinstance(argument, TaskTransition) else argument
    return not isinstance(values, torch.Tensor) or _is_finite(values)


def _validate_task(problem: RigProblem) -> bool:
    """Call the task unbatched, as the environment does, and batched, as the learner does. Return `has_success`."""
    name = problem.layout.task
    validate_config(Rules, dict(problem.rules), f"The task {name!r}")
    try:
        _check_task_outputs(problem, batch_shape=())
        return _check_task_outputs(problem, batch_shape=(5, 7))
    except UserCodeError as error:
        raise UserError(f"{error} {BATCH_HINT}") from error.__cause__
    except Exception as error:  # An invalid result of user code can fail in any later call.
        raise UserError(f"The task {name!r} failed validation: {describe_error(error)} {BATCH_HINT}") from None


def _check_task_outputs(problem: RigProblem, batch_shape: tuple[int, ...]) -> bool:
    """Check each task method's result at the home pose, and return whether the task reports success."""
    task, goal_size = problem.task, problem.layout.goal_size
    user_class = _find_user_class(problem.layout.task)

    def check_shape(method: str, result: object, *expected: int, optional: bool = False) -> None:
        actual = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
        if actual != list(expected) and not (optional and result is None):
            raise user_class.make_error(method, f"it must return a tensor of the shape {list(expected)}, not {actual}")

    observation = problem.rest_observation
    goal = torch.tensor(problem.sample_goal(observation.numpy(), np.random.default_rng(0)))
    if goal.shape != (goal_size,):
        raise user_class.make_error(
            "draw_goal", f"it returned the shape {list(goal.shape)}, but `achieved` returns [{goal_size}]"
        )
    check_shape("goal_pose", task.goal_pose(problem.get_object_pose(observation), goal), 3, optional=True)
    if goal_size:
        with suppress(ValueError):  # It may reject any goal.
            check_shape("given_goal", task.given_goal(goal), goal_size)
    state, goal = problem.encoder.to_state(observation).expand(*batch_shape, -1), goal.expand(*batch_shape, -1)
    check_shape("achieved", problem.achieved(state), *batch_shape, goal_size)
    check_shape("mirror_goal", task.mirror_goal(goal), *batch_shape, goal_size, optional=True)
    if not problem.features(state, goal).isfinite().all():
        method = "offset" if problem.achieved(state).isfinite().all() else "achieved"
        raise user_class.make_error(method, "it returned a value that is not a finite number")
    transition = problem.reward_function.make_transition(state, problem.encoder.compute_hold_action(state), state, goal)
    reward, success = task.judge_step(transition)
    is_valid = isinstance(reward, Tensor) and reward.shape == batch_shape
    if success is not None:
        is_valid &= isinstance(success, Tensor) and (success.shape, success.dtype) == (batch_shape, torch.bool)
    if not is_valid:
        overridden = _list_overridden_methods(type(task))
        method = next((name for name in ("judge_step", "judge", "reward") if name in overridden), "offset")
        raise user_class.make_error(
            method, f"it must return one reward and one boolean per transition, as tensors of shape {list(batch_shape)}"
        )
    problem.reward_function.compute_idle_reward(state, goal)
    return success is not None
