"""Counters of a run: transitions, episodes, training iterations, faults and robot time."""

from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from pydantic import ValidationError

from .config import Config
from .durations import format_duration
from .files import write_atomically
from .rig.protocol import RigFault, SpoiledStep
from .store.episodes import Episodes

RECENT_EPISODES = 20
"""The window of the moving averages of success and return."""
TIME_TOLERANCE_S = 0.01
"""Smaller differences in robot time are rounding errors of the stored float32 durations."""


class _CountersFile(Config):
    """The format of `tally.json`."""

    robot_time_s: float
    spoiled_episodes: int


@dataclass(kw_only=True)
class RunCounters:
    """Counters for one series of episodes. Training and evaluation use separate instances.

    "Offline" data comes from input datasets; everything else is collected by the run itself.
    """

    offline_episodes: int = 0
    offline_steps: int = 0
    """All offline transitions: real, simulated and synthetic."""
    offline_real_steps: int = 0
    offline_robot_time_s: float = 0.0
    initial_fit_robot_time_s: float = 0.0
    """The robot time behind a reused twin fit, excluding `offline_robot_time_s`."""

    episodes: int = 0
    successes: int = 0
    stored_steps: int = 0
    """Transitions of the episodes that have ended."""
    stored_time_s: float = 0.0
    unstored_time_s: float = 0.0
    """Robot time that is in no episode yet. It is added to the reset duration of the next one."""
    robot_time_s: float = 0.0
    """Robot time as measured while acting, including failed attempts. `total_robot_time_s` survives a resume."""

    steps: int = 0
    """Collected transitions that the learner has received, including those of the current episode."""
    warmup_steps: int = 0
    warmup_episodes: int = 0
    """Episodes that started during the warm-up."""
    iterations: int = 0
    simulated_steps: int = 0

    aborted_episodes: int = 0
    consecutive_aborted_episodes: int = 0
    last_fault: str = ""
    """The message of the latest invalid step."""

    _recent_results: deque[tuple[bool, float]] = field(
        default_factory=lambda: deque(maxlen=RECENT_EPISODES), init=False, repr=False
    )

    @property
    def real_steps(self) -> int:
        """Real transitions, offline and stored: the step against which metrics are logged."""
        return self.offline_real_steps + self.stored_steps

    @property
    def total_robot_time_s(self) -> float:
        """The robot time behind all real data of the run, computed from the stored durations."""
        return self.initial_fit_robot_time_s + self.offline_robot_time_s + self.stored_time_s + self.unstored_time_s

    def count_offline_data(self, real_episodes: Episodes, simulated_steps: int) -> None:
        """Count the real episodes and the number of simulated transitions of one input dataset."""
        self.offline_real_steps += real_episodes.steps
        self.offline_robot_time_s += real_episodes.robot_time_s
        self.simulated_steps += simulated_steps

    def count_episode(self, episode: Episodes) -> None:
        """Count one collected `episode` that has ended."""
        success = bool(episode.success[0])
        self._recent_results.append((success, float(episode.returns[0])))
        self.episodes += 1
        self.successes += int(success)
        self.stored_steps += episode.steps
        self.stored_time_s += episode.robot_time_s

    def add_unstored_time(self, duration_s: float) -> None:
        """Count `duration_s` of robot time that produced no transition."""
        self.robot_time_s += duration_s
        self.unstored_time_s += duration_s

    def count_invalid_step(self, error: SpoiledStep) -> None:
        """Count the episode that `error` aborted, and the duration of its invalid step."""
        self.add_unstored_time(error.duration_s)
        self.aborted_episodes += 1
        self.consecutive_aborted_episodes += 1
        self.last_fault = str(error)

    def check_aborted_episodes(self, limit: int) -> None:
        """Raise RigFault once `limit` consecutive episodes have been aborted."""
        if self.consecutive_aborted_episodes >= limit:
            raise RigFault(
                f"{self.consecutive_aborted_episodes} consecutive episodes were aborted. {self.last_fault}"
            ) from None

    def get_total_metrics(self) -> dict[str, float]:
        """Return the cumulative metrics. `simulated_steps` and `spoiled_episodes` are omitted while zero."""
        totals = {"real_steps": self.real_steps, "robot_minutes": self.total_robot_time_s / 60}
        optional = {"simulated_steps": self.simulated_steps, "spoiled_episodes": self.aborted_episodes}
        return totals | {name: count for name, count in optional.items() if count}

    def get_episode_metrics(self, episode: Episodes, has_success: bool) -> dict[str, float]:
        """Return the cumulative metrics and those of `episode`, which must be the latest one counted."""
        metrics = self.get_total_metrics()
        metrics |= {"collect/return": float(episode.returns[0]), "collect/episode_steps": episode.steps}
        if has_success:
            metrics["collect/recent_success"] = fmean(success for success, _ in self._recent_results)
        return metrics

    def format_status(self, has_success: bool) -> str:
        """Return the recent success count (or mean return) and the robot time, for a progress bar."""
        if not self._recent_results:
            return ""
        successes, returns = zip(*self._recent_results, strict=True)
        score = f"success {sum(successes)}/{len(successes)}" if has_success else f"return {fmean(returns):.0f}"
        return f"recent {score}  robot {format_duration(self.total_robot_time_s)}"

    def save(self, path: Path) -> None:
        """Write to `path` what a resume cannot recompute from the dataset: failed attempts and lost episodes."""
        content = _CountersFile(
            robot_time_s=self.stored_time_s + self.unstored_time_s, spoiled_episodes=self.aborted_episodes
        )
        with suppress(OSError), write_atomically(path) as temporary_path:  # The dataset reports a full disk.
            temporary_path.write_text(content.model_dump_json(), encoding="utf-8")

    def restore(self, path: Path) -> None:
        """Read `path`, after the stored episodes have been counted. A missing or corrupt file is ignored."""
        with suppress(FileNotFoundError, ValidationError):
            content = _CountersFile.model_validate_json(path.read_bytes())
            self.aborted_episodes = content.spoiled_episodes
            if content.robot_time_s > self.stored_time_s + TIME_TOLERANCE_S:
                self.add_unstored_time(content.robot_time_s - self.stored_time_s)
