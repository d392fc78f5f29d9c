"""Run and score evaluation episodes on seeded goals.

Each goal gets one attempt, because a retry after a fault would reward the policy that caused the fault.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from pydantic import ValidationError

from ..collect import Actor, EpisodeRecording, run_episode
from ..config import Config
from ..counters import RunCounters
from ..files import write_atomically
from ..policy.policy import Policy
from ..rig.protocol import RigFault
from ..seeds import RandomStream, make_numpy_rng
from ..store.disk import translate_disk_errors
from ..store.episodes import Episodes, concatenate_episodes
from ..tasks.catalog import TWIN, get_backend, open_environment
from ..tasks.problem import Problem
from ..tasks.task_environment import TaskEnvironment
from .statistics import Interval, compute_mean_interval, compute_success_interval

ENVIRONMENT_BATCH_SIZE = 16
"""Twins per batch. With more, the tensors of MPC exceed the CPU cache."""


class EpisodeResult(Config):
    """The result of one evaluation episode. An aborted episode counts as a failure."""

    success: bool = False
    steps: int = 0
    total_reward: float = 0.0
    worst_reward: float = 0.0
    """The minimum step reward, clipped to at most 0."""
    robot_time_s: float = 0.0
    trouble: str | None = None
    """The message of the fault that aborted the episode."""
    missed_steps: int = 0
    """The steps that remained when the episode was aborted."""

    @property
    def is_aborted(self) -> bool:
        return self.trouble is not None

    @staticmethod
    def from_episode(episode: Episodes) -> EpisodeResult:
        """Summarize one `episode` that was not aborted."""
        return EpisodeResult(
            success=bool(episode.success[0]),
            steps=episode.steps,
            total_reward=float(episode.returns[0]),
            worst_reward=min(float(episode.rewards.min()), 0),
            robot_time_s=episode.robot_time_s,
        )


@dataclass(frozen=True)
class EvaluationScore:
    """Statistics over the episodes of one evaluation. Intervals are 95 % confidence intervals."""

    episodes: int
    successes: int | None
    """None if the task has no success criterion."""
    mean_return: float
    return_interval: Interval | None
    """Student's t interval; None for a single episode."""
    mean_steps: float
    robot_time_s: float
    aborted_episodes: int = 0

    @property
    def success_rate(self) -> float | None:
        return None if self.successes is None else self.successes / self.episodes

    @property
    def success_interval(self) -> Interval | None:
        return None if self.successes is None else compute_success_interval(self.successes, self.episodes)

    def to_metrics(self) -> dict[str, float]:
        """Return the statistics that are defined, by metric name."""
        metrics = {"mean_return": self.mean_return, "mean_steps": self.mean_steps, "episodes": self.episodes}
        metrics |= {"spoiled_episodes": self.aborted_episodes, "robot_minutes": self.robot_time_s / 60}
        if self.success_rate is not None:
            metrics["success_rate"] = self.success_rate
        for name, interval in (("success", self.success_interval), ("return", self.return_interval)):
            if interval:
                metrics[f"{name}_low"], metrics[f"{name}_high"] = interval
        return metrics


class _JournalFile(Config):
    """The format in which an `EpisodeEvaluator` stores its results and counters."""

    trials: list[EpisodeResult] = []  # noqa: RUF012 - pydantic copies it
    robot_time_s: float = 0.0
    spoiled: int = 0


class EpisodeEvaluator:
    """Runs the episodes of one evaluation in `environment`.

    Args:
        steps_per_episode: The episode length, from which the missed steps of an aborted episode are computed.
        on_episode: Receives each episode and its actor.
        journal_path: A file that is updated after each episode, from which an interrupted evaluation resumes.
    """

    def __init__(
        self,
        environment: TaskEnvironment,
        steps_per_episode: int,
        on_episode: Callable[[Actor, Episodes], None] = lambda actor, episode: None,
        journal_path: Path | None = None,
    ) -> None:
        self.environment = environment
        self._steps_per_episode = steps_per_episode
        self._on_episode = on_episode
        self._journal_path = journal_path
        journal = _JournalFile()
        if journal_path:
            with suppress(FileNotFoundError, ValidationError):
                journal = _JournalFile.model_validate_json(journal_path.read_bytes())
        # If every episode was aborted, the results say nothing about the policy, so the repaired rig starts over.
        self.results = [] if all(result.is_aborted for result in journal.trials) else journal.trials
        self.counters = RunCounters(robot_time_s=journal.robot_time_s, aborted_episodes=journal.spoiled)
        """Includes the attempts that are not in `results`: interrupted and discarded ones."""
        self.latest_recording: EpisodeRecording | None = None
        """The recording of the latest episode, or None if its result came from the journal."""
        self._requested_count = 0

    def run_episode(self, actor: Actor, rng: np.random.Generator) -> EpisodeResult:
        """Return the next result, from the journal or by running `actor` on a start and goal drawn from `rng`."""
        self._requested_count += 1
        self.latest_recording = None
        if self._requested_count > len(self.results):
            try:
                self._attempt_episode(actor, rng)
            except RigFault as fault:
                self.counters.add_unstored_time(fault.duration_s)
                raise
            finally:
                self._save_journal()
        return self.results[self._requested_count - 1]

    def add_episode(self, episode: Episodes) -> None:
        """Add a complete `episode` from another simulated environment as the next result."""
        self._requested_count += 1
        self.results.append(EpisodeResult.from_episode(episode))
        self.counters.robot_time_s += episode.robot_time_s

    def check_any_completed(self) -> None:
        """Raise RigFault if every episode was aborted."""
        if all(result.is_aborted for result in self.results):
            raise RigFault(f"Every evaluation episode was aborted, so there is no score. {self.results[-1].trouble}")

    def _attempt_episode(self, actor: Actor, rng: np.random.Generator) -> None:
        counters = self.counters
        start_time_s, previous_aborted_count = counters.robot_time_s, counters.aborted_episodes
        reset_result = self.environment.reset(rng, reseed=True)
        self.latest_recording = recording = EpisodeRecording([])
        on_episode = partial(self._on_episode, actor)
        try:
            is_complete = run_episode(
                self.environment, reset_result, actor, on_episode, counters=counters, recording=recording
            )
        except RigFault as fault:
            counters.aborted_episodes = previous_aborted_count + 1
            self._add_result(recording, counters.robot_time_s + fault.duration_s - start_time_s, str(fault))
            raise
        self._add_result(recording, counters.robot_time_s - start_time_s, None if is_complete else counters.last_fault)

    def _add_result(self, recording: EpisodeRecording, robot_time_s: float, fault_message: str | None) -> None:
        result = EpisodeResult.from_episode(recording.to_episode()) if recording.actions else EpisodeResult()
        updates: dict[str, object] = {"robot_time_s": robot_time_s}
        if fault_message is not None:
            missed_steps = self._steps_per_episode - result.steps
            updates |= {"success": False, "trouble": fault_message, "missed_steps": missed_steps}
        self.results.append(result.model_copy(update=updates))

    def _save_journal(self) -> None:
        if path := self._journal_path:
            journal = _JournalFile(
                trials=self.results, robot_time_s=self.counters.robot_time_s, spoiled=self.counters.aborted_episodes
            )
            with translate_disk_errors(path.parent), write_atomically(path) as temporary_path:
                temporary_path.write_text(journal.model_dump_json(), encoding="utf-8")


def run_evaluation_episodes(
    environment: TaskEnvironment,
    actor: Actor,
    count: int,
    seed: int,
    stream: RandomStream = RandomStream.FINAL_EVALUATION_GOALS,
) -> Episodes:
    """Run `count` episodes in a simulated `environment`, with starts and goals drawn from `seed` and `stream`."""
    episodes: list[Episodes] = []
    evaluator = EpisodeEvaluator(
        environment, steps_per_episode=0, on_episode=lambda _, episode: episodes.append(episode)
    )
    for index in range(count):
        evaluator.run_episode(actor, make_numpy_rng(seed, stream, index))
    return concatenate_episodes(episodes)


def is_batchable(problem: Problem, policy: Policy) -> bool:
    """Return whether to use `run_batched_episodes`, which makes MPC a third cheaper.

    Only twins qualify: a Gymnasium environment may control a real machine, and a custom learner may be stateful.
    """
    return get_backend(problem.spec) == TWIN and policy.mpc is not None


def run_batched_episodes(
    problem: Problem, policy: Policy, indices: range, seed: int, stream: RandomStream
) -> Iterator[Episodes]:
    """Yield the episodes of `indices` in order, with the same starts and goals as `run_evaluation_episodes`."""
    environments = [open_environment(problem) for _ in indices[:ENVIRONMENT_BATCH_SIZE]]
    for offset in range(0, len(indices), ENVIRONMENT_BATCH_SIZE):
        active = [
            (environment, EpisodeRecording([environment.reset(make_numpy_rng(seed, stream, index), reseed=True)]))
            for environment, index in zip(environments, indices[offset:], strict=False)
        ]
        recordings = [recording for _, recording in active]
        while active:
            results = [recording.step_results[-1] for _, recording in active]
            observations = torch.tensor(np.array([result.observation for result in results]))
            with torch.inference_mode():
                goals = torch.tensor(np.array([result.goal for result in results]))
                actions = policy.compute_actions(observations, goals)
            for (environment, recording), action in zip(active, actions.numpy(), strict=True):
                recording.actions.append(action)
                recording.step_results.append(environment.step(action))
            active = [(environment, recording) for environment, recording in active if not recording.has_ended]
        yield from (recording.to_episode() for recording in recordings)


def compute_returns(results: Sequence[EpisodeResult]) -> np.ndarray:
    """Return the returns of `results`, shape [episodes].

    Each missed step gets the worst step reward of the evaluation. With negative rewards, aborting would otherwise pay.
    """
    worst_reward = min(result.worst_reward for result in results)
    return np.array([result.total_reward + result.missed_steps * worst_reward for result in results])


def score_results(results: Sequence[EpisodeResult], has_success: bool) -> EvaluationScore:
    """Aggregate `results`. `has_success` tells whether the task has a success criterion."""
    returns = compute_returns(results)
    return EvaluationScore(
        episodes=len(results),
        successes=sum(result.success for result in results) if has_success else None,
        mean_return=float(returns.mean()),
        return_interval=compute_mean_interval(returns),
        mean_steps=float(np.mean([result.steps + result.missed_steps for result in results])),
        robot_time_s=sum(result.robot_time_s for result in results),
        aborted_episodes=sum(result.is_aborted for result in results),
    )


def score_episodes(episodes: Episodes, has_success: bool) -> EvaluationScore:
    """Aggregate `episodes`, none of which may be aborted."""
    return score_results([EpisodeResult.from_episode(episode) for episode in episodes.split()], has_success)
