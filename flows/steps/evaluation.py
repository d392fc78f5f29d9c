"""Select the rig or twin on which a policy is evaluated, run the evaluation, and log its results."""

import csv
import hashlib
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mlflow.entities import Run as RunRecord

from ...components.collect import Actor, EpisodeRecording
from ...components.durations import format_duration
from ...components.errors import UserError
from ...components.evaluation.episodes import (
    EpisodeEvaluator,
    EpisodeResult,
    EvaluationScore,
    compute_returns,
    is_batchable,
    run_batched_episodes,
    score_results,
)
from ...components.evaluation.media import has_camera_images, render_camera_frames, render_schematic_frames, write_video
from ...components.hints import hint_on_failure
from ...components.policy.policy import Policy
from ...components.rig.spec import RigSpec
from ...components.seeds import RandomStream, make_numpy_rng
from ...components.store.episodes import Episodes
from ...components.tasks.catalog import TWIN, describe_problem, get_backend, is_simulated
from ...components.tasks.compatibility import check_policy_compatible
from ...components.tasks.problem import Problem, ProblemSpec
from ...components.tasks.rig_problem import RigProblem
from ...components.tasks.task import Rules
from ...components.tasks.task_environment import TaskEnvironment
from ..tracking.client import TrackingClient
from ..tracking.dataset_names import TEST_DATASET_SUFFIX
from ..tracking.run import TrackedRun
from ..workspace import Workspace
from .fits import FITTED_RIG_FILE, load_fit
from .progress import show_progress_bar
from .recording import EpisodeRecorder
from .rigs import fetch_rig

DEFAULT_EVALUATION_EPISODES = {"twin": 100, "gym": 100, "hardware": 20}
VIDEO_STEPS = 60

logger = logging.getLogger("griplab")


@dataclass(frozen=True)
class EvaluationTarget:
    """The problem, including its rig or twin, on which a policy is evaluated."""

    problem: ProblemSpec
    twin_fit_run: str | None = None
    """The run that fitted the twin, if `problem` is on a fitted twin."""

    @property
    def tags(self) -> dict[str, str]:
        return {"twin_fit_run": self.twin_fit_run} if self.twin_fit_run else {}

    @property
    def result_fields(self) -> dict[str, Any]:
        return {"simulated": is_simulated(self.problem), "twin_fit_run": self.twin_fit_run}

    @property
    def backend(self) -> str:
        return get_backend(self.problem)


@dataclass(frozen=True)
class PolicyEvaluator:
    """Evaluates policies on `problem` for `run`. On hardware, it stores every episode and can resume."""

    workspace: Workspace
    run: TrackedRun
    problem: Problem
    step: int
    """The number of real steps against which scores are logged."""

    @property
    def dataset_name(self) -> str:
        """The dataset of evaluation episodes. It is separate from the run's, so that the run never trains on them."""
        return f"{self.run.dataset_name}{TEST_DATASET_SUFFIX}"

    def evaluate(
        self, environment: TaskEnvironment, policy: Policy, policy_name: str, episode_count: int, seed: int
    ) -> EvaluationScore:
        """Run `episode_count` episodes whose goals depend only on `seed`, and log the score, a table and videos.

        Raises:
            RigFault: The rig failed, or every episode was aborted.
        """
        with self.open_episode_evaluator(environment, {policy: policy_name}, episode_count, seed) as evaluator:
            video_recordings = self._run_episodes(evaluator, policy, episode_count, seed)
            evaluator.check_any_completed()
            score = replace(
                score_results(evaluator.results, self.problem.layout.has_success),
                robot_time_s=evaluator.counters.robot_time_s,
                aborted_episodes=evaluator.counters.aborted_episodes,
            )
            self.run.log_metrics(score.to_metrics(), self.step, "test/")
            self.log_table("test_episodes.csv", {"episode": range(episode_count)} | to_table_columns(evaluator.results))
            self._log_videos(video_recordings)
        return score

    @contextmanager
    def open_episode_evaluator(
        self, environment: TaskEnvironment, policy_names: Mapping[Any, str], episode_count: int, seed: int
    ) -> Iterator[EpisodeEvaluator]:
        """Yield the evaluator for one evaluation of the policies that are the keys of `policy_names`."""
        if environment.is_simulation:
            yield EpisodeEvaluator(environment, self.problem.steps_per_episode)
            return
        recorder = EpisodeRecorder(self.workspace, self.dataset_name, self.problem, self.run)
        journal_path = self._get_journal_path(list(policy_names), episode_count, seed)

        def record_episode(actor: Actor, episode: Episodes) -> None:
            recorder.add_episode(episode, policy_names[actor], is_evaluation=True)

        evaluator = EpisodeEvaluator(environment, self.problem.steps_per_episode, record_episode, journal_path)
        if evaluator.results:
            logger.warning("Resuming an interrupted evaluation after its first %d episodes.", len(evaluator.results))
        yield evaluator
        recorder.log_dataset("test")
        journal_path.unlink(missing_ok=True)

    def get_result_fields(self, score: EvaluationScore | None) -> dict[str, Any]:
        """Return the fields of `PolicyResult` that describe the evaluation. `score` is None if none was run."""
        names = ("success_rate", "success_interval", "mean_return", "return_interval")
        return {name: score and getattr(score, name) for name in names} | {
            "task": self.problem.layout.task,
            "scored_on": score and get_backend(self.problem.spec),
            "test_episodes": score.episodes if score else 0,
            "test_robot_time_s": score.robot_time_s if score else 0.0,
            "test_spoiled_episodes": score.aborted_episodes if score else 0,
            "test_dataset": self.dataset_name if self.dataset_name in self.workspace.store.list_names() else None,
        }

    def log_table(self, name: str, columns: Mapping[str, Sequence[Any]]) -> None:
        """Log `columns`, which must have equal lengths, as the CSV artifact `name`."""
        with self.run.write_artifact(name) as path, path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([tuple(columns), *zip(*columns.values(), strict=True)])

    def _run_episodes(
        self, evaluator: EpisodeEvaluator, policy: Policy, episode_count: int, seed: int
    ) -> list[EpisodeRecording]:
        """Return the recordings for the video. The episodes after those run in batches where possible."""
        video_recordings: list[EpisodeRecording] = []
        with show_progress_bar("Evaluating", episode_count, "episodes") as update_progress:
            for index in range(episode_count):
                is_in_video = sum(len(recording.step_results) for recording in video_recordings) < VIDEO_STEPS
                if not is_in_video and is_batchable(self.problem, policy):
                    break
                evaluator.run_episode(policy, make_numpy_rng(seed, RandomStream.FINAL_EVALUATION_GOALS, index))
                if is_in_video and evaluator.latest_recording:
                    video_recordings.append(evaluator.latest_recording)
                update_progress(index + 1, f"robot {format_duration(evaluator.counters.robot_time_s)}")
            remaining_indices = range(len(evaluator.results), episode_count)
            for episode in run_batched_episodes(
                self.problem, policy, remaining_indices, seed, RandomStream.FINAL_EVALUATION_GOALS
            ):
                evaluator.add_episode(episode)
                update_progress(len(evaluator.results), f"robot {format_duration(evaluator.counters.robot_time_s)}")
        return video_recordings

    def _get_journal_path(self, policies: Sequence[Policy], episode_count: int, seed: int) -> Path:
        """Hash everything that identifies the evaluation. The rig's port and camera may change between attempts."""
        spec = self.problem.spec
        assert spec.rig
        driver = {"driver": spec.rig.driver} if spec.rig.driver else {}
        rig = spec.rig.as_twin().model_dump(mode="json", exclude={"twin_of"}) | driver
        identity = [spec.layout.task, rig, spec.rules.model_dump(), episode_count, seed]
        digest = hashlib.sha256(json.dumps(identity).encode())
        for policy in policies:
            for tensor in policy.state_dict().values():
                digest.update(tensor.cpu().numpy().tobytes())
        return self.workspace.make_state_directory("tests") / f"{digest.hexdigest()[:32]}.json"

    def _log_videos(self, recordings: list[EpisodeRecording]) -> None:
        if not (isinstance(self.problem, RigProblem) and recordings):
            return
        recordings = [EpisodeRecording(recording.step_results[: VIDEO_STEPS + 1]) for recording in recordings]
        with self.run.write_artifact("test_episodes.gif") as path:
            write_video(path, render_schematic_frames(self.problem, recordings))
        if has_camera_images(recordings):
            with self.run.write_artifact("test_episodes.mp4") as path:
                write_video(path, render_camera_frames(self.problem, recordings))


def select_target(
    tracker: TrackingClient, policy: Policy, policy_name: str, record: RunRecord | None, rig: str, rules: Rules
) -> EvaluationTarget:
    """Return the target on which to evaluate `policy.adapt_to(target.problem)`.

    Args:
        policy_name: Names the policy in error messages.
        record: The run that trained the policy, if it is known.
        rig: `demo`, a rig file, or `twin` for the latest fitted twin of the policy's rig.
        rules: The task rules of the evaluation.

    Raises:
        UserError: The policy is incompatible with the rig, or its environment is not installed.
    """
    spec = policy.problem.spec
    if not policy.problem.has_simulation:
        raise UserError(
            f"{spec.layout.task} is not installed in the form in which its data was recorded, "
            f"so the policy of {policy_name} cannot be evaluated."
        )
    selected_rig, fit_run = _select_twin(tracker, spec.rig, record) if rig == TWIN and spec.rig else (rig, None)
    problem = describe_problem(spec.layout.task, selected_rig, rules, spec.view)
    check_policy_compatible(f"The policy of {policy_name}", spec, problem)
    return EvaluationTarget(problem, fit_run)


def add_resume_hint(problem: ProblemSpec) -> AbstractContextManager[None]:
    """If `problem` is on hardware, add a note on resuming the evaluation to any exception but UserError."""
    if get_backend(problem) != "hardware":
        return nullcontext()
    return hint_on_failure("Finished evaluation episodes are saved. Repeat the command to continue.", (UserError,))


def to_table_columns(results: Sequence[EpisodeResult]) -> dict[str, Sequence[Any]]:
    """Return the CSV columns for `results`, with one row per episode."""
    return {
        "success": [int(result.success) for result in results],
        "steps": [result.steps for result in results],
        "return": compute_returns(results).round(2).tolist(),
        "spoiled": [int(result.is_aborted) for result in results],
    }


def _select_twin(tracker: TrackingClient, rig: RigSpec, record: RunRecord | None) -> tuple[RigSpec, str | None]:
    """Prefer the workspace's latest fit, then the run's artifact, which is all that an imported run has."""
    if fit := load_fit(tracker.workspace, rig):
        return fit.twin, fit.source.run
    if record and not rig.is_twin and record.data.metrics.get("twin/share"):
        return fetch_rig(tracker, record, FITTED_RIG_FILE).as_twin(), record.info.run_name
    return rig.as_twin(), None
