"""The flow `play`: runs a stored policy on user-specified goals."""

import os
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from ..components.collect import EpisodeRecording, run_episode
from ..components.counters import RunCounters
from ..components.errors import UserError
from ..components.evaluation.media import (
    VIDEO_SUFFIXES,
    has_camera_images,
    render_camera_frames,
    render_schematic_frames,
    write_video,
)
from ..components.files import write_atomically
from ..components.nn.compute import configure_torch
from ..components.policy.policy import Policy
from ..components.seeds import RandomStream, make_numpy_rng
from ..components.store.disk import translate_disk_errors
from ..components.tasks.catalog import make_problem
from ..components.tasks.problem import Problem
from ..components.tasks.rig_problem import RigProblem
from ..components.tasks.task_environment import StepResult, TaskEnvironment
from .engine.flow import Work, flow
from .engine.tasks import as_task, log_to_prefect
from .live.server import open_monitored_environment, report_progress
from .parameters import PlayParameters
from .presets import apply_allowed_overrides
from .steps.evaluation import select_target
from .steps.recording import EpisodeRecorder, validate_output_dataset
from .steps.results import FlowResult, describe_target
from .steps.run_context import get_result_fields, start_run
from .tracking.client import TrackingClient
from .tracking.references import find_policy
from .tracking.run import TrackedRun
from .workspace import Workspace


@dataclass(frozen=True)
class GoalResult:
    """The result for one goal. `success` is None if the task has no success criterion, `error` if it has no goal."""

    goal: list[float]
    success: bool | None
    error: float | None
    """The final distance to the goal, in the task's unit."""
    steps: int

    def __str__(self) -> str:
        goal = ", ".join(f"{value:.4g}" for value in self.goal)
        status = {True: "reached in", False: "not reached in", None: "played for"}[self.success]
        error = "" if self.error is None else f", error {self.error:.1f}"
        return f"{goal}{': ' if goal else ''}{status} {self.steps} step{'' if self.steps == 1 else 's'}{error}"


@dataclass(frozen=True, kw_only=True)
class PlayResult(FlowResult):
    success: bool | None
    """Whether every goal was reached."""
    error: float | None
    """The maximum final error over all goals."""
    steps: int
    goals: list[GoalResult]
    played_on: str
    simulated: bool
    twin_fit_run: str | None
    robot_time_s: float
    spoiled_episodes: int
    dataset: str
    video: Path | None

    @property
    def summary(self) -> str:
        target = describe_target(self.played_on, self.simulated, self.twin_fit_run)
        if self.success is None:
            return f"Played {self.steps} steps {target}."
        success_count = sum(bool(result.success) for result in self.goals)
        return f"Reached {success_count} of {len(self.goals)} {target}."


@flow(PlayParameters)
def play(parameters: PlayParameters) -> Work[PlayResult]:
    workspace = Workspace(parameters.workspace)
    tracker = TrackingClient(workspace)
    stored_policy = find_policy(tracker, parameters.run)
    policy = stored_policy.load()
    settings = apply_allowed_overrides(policy.settings, parameters.settings, "task.")
    target = select_target(tracker, policy, stored_policy.name, stored_policy.record, parameters.rig, settings.task)
    spec = target.problem
    problem = make_problem(spec)
    goals = _parse_goals(parameters.goal or [], problem)
    if parameters.video:
        _check_video(parameters.video, problem)
    if parameters.into:
        validate_output_dataset(workspace, parameters.into, spec)

    def play_goals() -> PlayResult:
        configure_torch(settings.compute)
        with start_run(
            tracker, "play", spec, settings, parameters.seed, policy=stored_policy.name, goal=parameters.goal
        ) as run:
            run.set_tags(stored_policy.tags | target.tags)
            with open_monitored_environment(problem, run.name) as environment:
                recorder = EpisodeRecorder(workspace, parameters.into or run.name, problem, run)
                player = _GoalPlayer(environment, policy.adapt_to(spec), stored_policy.name, recorder, parameters)
                for goal_number, goal in enumerate(goals, 1):
                    as_task(player.play_goal, name=f"Goal {goal_number} of {len(goals)}")(goal)
                    report_progress("Playing", goal_number, len(goals), str(player.goal_results[-1]))
            recorder.log_dataset("output")
            if parameters.video:
                as_task(_save_video, name="Write video")(run, parameters.video, problem, player.recordings)
            goal_results = player.goal_results
            return PlayResult(
                **get_result_fields(tracker, run),
                success=all(result.success for result in goal_results) if problem.layout.has_success else None,
                error=max((result.error for result in goal_results if result.error is not None), default=None),
                steps=sum(result.steps for result in goal_results),
                goals=goal_results,
                played_on=target.backend,
                **target.result_fields,
                robot_time_s=player.counters.robot_time_s,
                spoiled_episodes=player.counters.aborted_episodes,
                dataset=recorder.dataset.name,
                video=parameters.video,
            )

    return play_goals


class _GoalPlayer:
    def __init__(
        self,
        environment: TaskEnvironment,
        policy: Policy,
        policy_name: str,
        recorder: EpisodeRecorder,
        parameters: PlayParameters,
    ) -> None:
        self.environment = environment
        self.policy = policy
        self.policy_name = policy_name
        self.recorder = recorder
        self.parameters = parameters
        self.counters = RunCounters()
        self.goal_results: list[GoalResult] = []
        self.recordings: list[EpisodeRecording] = []

    def play_goal(self, goal: np.ndarray | None) -> None:
        """Run one episode from the object's current pose. An aborted episode is retried, since no score is at risk."""
        goal_index, problem = len(self.goal_results), self.recorder.problem
        step_count, is_complete = 0, False
        while not is_complete:
            start = self.environment.reset(
                make_numpy_rng(self.parameters.seed, RandomStream.GOALS, goal_index), reseed=not goal_index, goal=goal
            )
            recording, on_episode = EpisodeRecording([]), partial(self.recorder.add_episode, policy=self.policy_name)
            is_complete = run_episode(
                self.environment, start, self.policy, on_episode, counters=self.counters, recording=recording
            )
            step_count += len(recording.actions)
            if self.parameters.video:
                self.recordings.append(recording)
        last_step = recording.step_results[-1]
        success = last_step.success if problem.layout.has_success else None
        result = GoalResult(last_step.goal.tolist(), success, _compute_goal_error(problem, last_step), step_count)
        self.goal_results.append(result)
        metrics = {"success": success, "error": result.error, "steps": step_count}
        self.recorder.run.log_metrics(
            {name: value for name, value in metrics.items() if value is not None}, goal_index, "play/"
        )
        log_to_prefect(str(result))


def _parse_goals(values: list[float], problem: Problem) -> list[np.ndarray | None]:
    """Split the flat list `values` into goals. An empty list gives `[None]`, which selects one random goal."""
    if not values:
        return [None]
    goal_size = problem.layout.goal_size or len(values)
    return [problem.validate_goal(values[start : start + goal_size]) for start in range(0, len(values), goal_size)]


def _compute_goal_error(problem: Problem, last_step: StepResult) -> float | None:
    if not problem.layout.goal_size:
        return None
    offset = problem.encoder.compute_goal_offset(
        problem.encoder.to_state(torch.tensor(last_step.observation)), torch.tensor(last_step.goal)
    )
    return float(torch.linalg.vector_norm(offset))


def _check_video(path: Path, problem: Problem) -> None:
    if not isinstance(problem, RigProblem):
        raise UserError(f"{problem.layout.task} has no rig, so it cannot be rendered. Omit --video.")
    if path.suffix.lower() not in VIDEO_SUFFIXES:
        raise UserError(f"--video must end in {' or '.join(VIDEO_SUFFIXES)} (got {path.name!r}). Change the suffix.")
    if path.exists():
        raise UserError(f"{path} exists and is never overwritten. Choose another --video.")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise UserError(f"Cannot write the video {path}. Set --video to a file in an existing, writable directory.")


def _save_video(run: TrackedRun, path: Path, problem: Problem, recordings: list[EpisodeRecording]) -> None:
    assert isinstance(problem, RigProblem)
    render_frames = render_camera_frames if has_camera_images(recordings) else render_schematic_frames
    with translate_disk_errors(path.parent), write_atomically(path) as temporary_path:
        write_video(temporary_path, render_frames(problem, recordings))
    with run.write_artifact(f"play{path.suffix.lower()}") as artifact:
        shutil.copyfile(path, artifact)
