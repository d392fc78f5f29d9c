"""The entry point of `gymnasium.make("griplab/Valve-v0", ...)`: an environment that records its episodes."""

import atexit
import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from contextvars import copy_context
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from ..components.collect import EpisodeRecording, store_episode
from ..components.counters import RunCounters
from ..components.rig.protocol import RigFault, SpoiledStep, do_nothing
from ..components.store.episodes import Episodes
from ..components.tasks.catalog import get_backend_tags, open_environment
from ..components.tasks.env import GripperEnv
from ..components.tasks.rig_problem import RigProblem
from ..components.tasks.task_environment import StepResult
from ..components.trust import add_trusted_names
from .workspace import Workspace

POLICY_NAME = "own code"
"""The policy that a dataset records for episodes of the user's loop."""

logger = logging.getLogger("griplab")


def make_env(task: str, record: str | None = None, workspace: str | Path | None = None, **options: Any) -> GripperEnv:
    """Return the Gymnasium environment of `task`.

    Args:
        record: The dataset that receives the episodes. Hardware episodes are stored even without it.
        workspace: The directory of the dataset and the MLflow run.
        options: Arguments of `GripperEnv`.
    """
    resolved_workspace = Workspace(workspace)
    return GripperEnv(
        task, environment_factory=lambda problem: RecordingEnvironment(problem, resolved_workspace, record), **options
    )


class RecordingEnvironment:
    """A `TaskEnvironment` that groups the steps of the user's loop into episodes.

    It stores and logs them if `dataset_name` is set, and always on hardware, where the run's name is the default.
    """

    def __init__(self, problem: RigProblem, workspace: Workspace, dataset_name: str | None) -> None:
        self.problem = problem
        self._recording: EpisodeRecording | None = None
        self._fault: RigFault | None = None
        self._counters = RunCounters()
        self._on_episode: Callable[[Episodes], None] = lambda episode: None
        # Context variables must be reset in the context that set them, and a notebook may close this in another cell.
        self._context = copy_context()
        self._exit_stack = self._context.run(self._open_environment, workspace, dataset_name)
        self.is_simulation = self._environment.is_simulation
        atexit.register(self.close)  # Many training scripts never close their environment.

    def reset(self, rng: np.random.Generator, reseed: bool, goal: Any = None) -> StepResult:
        """Store the current episode as incomplete, and start a new one."""
        self._end_episode(is_complete=False)
        try:
            result = self._environment.reset(rng, reseed, goal)
        except RigFault as fault:
            self._abort_episode(fault)
            raise
        self._recording, self._fault = EpisodeRecording([result]), None
        return result

    def step(self, action: np.ndarray, during_move: Callable[[], None] = do_nothing) -> StepResult:
        """Execute and record `action`, of shape [action_size]. Raise ResetNeeded if no episode is in progress."""
        if not (recording := self._recording):
            raise gymnasium.error.ResetNeeded("Call reset() before the first step, and after a failed step.")
        try:
            result = self._environment.step(action, during_move)
        except BaseException as error:
            self._abort_episode(error)
            raise
        recording.actions.append(np.clip(action, -1, 1))
        recording.step_results.append(result)
        if result.terminated or result.truncated:
            self._counters.consecutive_aborted_episodes = 0
            self._end_episode(is_complete=True)
            # The caller may continue stepping without a reset.
            self._recording = EpisodeRecording([replace(result, duration_s=0.0)])
        return result

    def get_health(self) -> dict[str, float]:
        """Return the rig's health metrics."""
        return self._environment.get_health()

    def close(self) -> None:
        """Store the current episode, close the rig and end the run, as failed if a fault is unresolved."""
        atexit.unregister(self.close)
        fault = self._fault
        self._exit_stack.callback(self._end_episode, is_complete=False)
        self._context.run(self._exit_stack.__exit__, type(fault) if fault else None, fault, None)

    def _open_environment(self, workspace: Workspace, dataset_name: str | None) -> ExitStack:
        with ExitStack() as stack:
            if dataset_name is None and self.problem.rig.is_twin:
                self._environment = stack.enter_context(closing(open_environment(self.problem)))
            else:
                self._start_recorded_run(stack, workspace, dataset_name)
            return stack.pop_all()

    def _start_recorded_run(self, stack: ExitStack, workspace: Workspace, dataset_name: str | None) -> None:
        # MLflow takes seconds to import, and only recording needs it.
        from .steps.recording import CountingRecorder, validate_output_dataset
        from .tracking.client import TrackingClient

        problem, task = self.problem, self.problem.layout.task
        if dataset_name is not None:
            validate_output_dataset(workspace, dataset_name, problem.spec)
        tags = {"stage": "record", "task": task} | get_backend_tags(problem.spec)
        run_params = {"task": task} | {f"task.{name}": value for name, value in problem.rules}
        run = stack.enter_context(
            TrackingClient(workspace).lifecycle.start_run(f"{task.rpartition(':')[2]}-record", tags, run_params)
        )
        add_trusted_names(workspace.root, [task])
        if dataset_name is None:
            dataset_name = run.dataset_name
            logger.warning("This rig's episodes are stored in the dataset %r. Pass record= to change it.", dataset_name)
        run.log_params({"into": dataset_name})
        self._environment = stack.enter_context(closing(open_environment(problem)))
        recorder = CountingRecorder(workspace, dataset_name, problem, run, POLICY_NAME)
        stack.callback(recorder.log_dataset, "output")

        def record_episode(episode: Episodes) -> None:
            recorder.record_episode(episode)
            run.log_metrics(self._environment.get_health(), recorder.counters.real_steps, "rig/")

        self._counters, self._on_episode = recorder.counters, record_episode

    def _abort_episode(self, error: BaseException) -> None:
        """End the episode at its last valid step, since the state of the rig after `error` is unknown."""
        if isinstance(error, RigFault):
            self._counters.add_unstored_time(error.duration_s)
            self._fault = error
        elif isinstance(error, SpoiledStep):
            self._counters.count_invalid_step(error)
        self._end_episode(is_complete=False)
        if isinstance(error, SpoiledStep):
            try:
                self._counters.check_aborted_episodes(self.problem.max_aborted_episodes)
            except RigFault as fault:
                self._fault = fault
                raise

    def _end_episode(self, is_complete: bool) -> None:
        recording, self._recording = self._recording, None
        if recording:
            store_episode(recording, is_complete, self._counters, self._on_episode)
