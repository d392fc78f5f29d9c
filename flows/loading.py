"""The public API for loading a workspace's datasets and policies."""

from pathlib import Path

from ..components.config import validate_config
from ..components.errors import UserError
from ..components.learning import saving
from ..components.learning.transitions import Transitions, load_stored_transitions, load_task_transitions
from ..components.policy.policy import Policy
from ..components.policy.range_matching import match_environment_ranges
from ..components.tasks.catalog import describe_offline_problem, describe_problem, make_problem
from ..components.tasks.compatibility import check_policy_compatible
from ..components.tasks.task import Rules
from .tracking.database import resolve_policy_path
from .workspace import Workspace


def load_dataset(
    name: str,
    task: str | None = None,
    *,
    rig: str | Path | None = None,
    workspace: str | Path | None = None,
    **rules: float,
) -> Transitions:
    """Load the transitions of a dataset, omitting its excluded episodes.

    Args:
        name: The dataset's name.
        task: Any task on the dataset's rig, from which goals, rewards, terminations and features are computed. By
            default the transitions are returned as stored, without features.
        rig: A rig file. Actions are converted to its joint ranges and speed. Default: the latest episode's rig.
        workspace: The workspace directory. Defaults to `GRIPLAB_WORKSPACE`, or else the working directory.
        **rules: Overrides of the task's `tolerance` (degrees for a valve, mm for a cube) or `success_bonus`.

    Returns:
        NumPy arrays with one row per transition, such as `action` of shape [transitions, action_size] in [-1, 1].
        `sensors` and `next_sensors` map the name of each stored sensor to such an array.
        The result can be passed to a torch `DataLoader`.

    Raises:
        UserError: The dataset is missing or incompatible with `task`, or `rig` or `rules` is passed without `task`.
    """
    if task is None and (rig or rules):
        raise UserError(f"{'rig' if rig else next(iter(rules))} applies only to a task. Also pass task=.")
    snapshot = Workspace(workspace).store.open(name).read()
    if task is None:
        return load_stored_transitions(snapshot)
    task_rules = validate_config(Rules, rules, "load_dataset")
    spec = (
        describe_problem(task, rig, task_rules)
        if rig
        else describe_offline_problem(snapshot, task_rules, "joints", task)
    )
    return load_task_transitions(snapshot, make_problem(spec))


def load_policy(run: str | Path, *, rig: str | Path | None = None, workspace: str | Path | None = None) -> Policy:
    """Load a trained policy.

    Args:
        run: A run's name or id, a registered alias such as `champion`, or the path of a policy file.
        rig: A rig file. Actions are converted to its action ranges. Defaults to the rig of the open environment whose
            measurement is passed to `act` or, if none is open, the rig that the policy was trained on.
        workspace: The workspace directory. Defaults to `GRIPLAB_WORKSPACE`, or else the working directory.

    Returns:
        A policy whose `act(measurement, goal)` returns an action of shape [action_size].

    Raises:
        UserError: The policy is missing, corrupt or incompatible with `rig`, or it names an untrusted module.
    """
    opened_workspace = Workspace(workspace)
    if path := resolve_policy_path(opened_workspace, str(run)):
        policy = saving.load_policy(path)
    else:
        from .tracking.client import TrackingClient
        from .tracking.references import find_policy  # MLflow takes seconds to import, and a file does not need it.

        policy = find_policy(TrackingClient(opened_workspace), str(run)).load()
    if rig is None:
        return match_environment_ranges(policy)
    training_spec = policy.problem.spec
    target_spec = describe_problem(training_spec.layout.task, rig, training_spec.rules, training_spec.view)
    check_policy_compatible(f"The policy of {run}", training_spec, target_spec)
    return match_environment_ranges(policy, target_spec)
