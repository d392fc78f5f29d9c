"""Run episodes in an environment and record their transitions."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from .counters import RunCounters
from .errors import RunStopped
from .rig.protocol import SpoiledStep, do_nothing
from .store.episodes import Episodes
from .tasks.task_environment import StepResult, TaskEnvironment

Actor = Callable[[StepResult], np.ndarray]
"""Maps the latest step result to an action of shape [action_size], in [-1, 1]."""


@dataclass
class EpisodeRecording:
    """An episode in progress. `step_results` starts with the reset, so it has one more entry than `actions`."""

    step_results: list[StepResult]
    actions: list[np.ndarray] = field(default_factory=list)

    @property
    def robot_time_s(self) -> float:
        return sum(result.duration_s for result in self.step_results)

    @property
    def has_ended(self) -> bool:
        return self.step_results[-1].terminated or self.step_results[-1].truncated

    def to_episode(self, first_step: int = 0) -> Episodes:
        """Return the transitions from index `first_step` onward as one episode."""
        results = self.step_results[first_step:]
        last_result = results[-1]
        frames = [result.frame_jpeg for result in results if result.frame_jpeg]

        def to_array(values: list) -> np.ndarray:
            return np.array(values, dtype=np.float32)

        return Episodes(
            lengths=np.array([len(results) - 1]),
            terminated=np.array([last_result.terminated]),
            success=np.array([last_result.success]),
            observations=to_array([result.observation for result in results]),
            goals=to_array([result.goal for result in results]),
            durations_s=to_array([result.duration_s for result in results]),
            # An interrupt can occur between appending an action and appending its result.
            actions=to_array(self.actions[first_step : first_step + len(results) - 1]),
            rewards=to_array([result.reward for result in results[1:]]),
            sensors={name: to_array([result.sensors[name] for result in results]) for name in last_result.sensors},
            frames_jpeg=frames if len(frames) == len(results) else [],  # A missing frame must not lose the episode.
        )


def run_episode(
    environment: TaskEnvironment,
    reset_result: StepResult,
    act: Actor,
    on_episode: Callable[[Episodes], None],
    *,
    counters: RunCounters | None = None,
    max_steps: int | None = None,
    during_move: Callable[[], None] = do_nothing,
    on_step: Callable[[Episodes], None] | None = None,
    recording: EpisodeRecording | None = None,
) -> bool:
    """Run the actor `act` in `environment` from `reset_result` until the episode ends.

    Args:
        on_episode: Receives the episode. On hardware it also receives an interrupted one, which has cost robot time.
            An interrupted simulated episode is dropped, so that a resumed run repeats it exactly.
        counters: Accumulates robot time and aborted episodes.
        max_steps: Truncates the episode after this many transitions.
        during_move: Called while the robot executes each action.
        on_step: Receives each transition as an episode of length 1.
        recording: An empty recording that receives every step result.

    Returns:
        False if an invalid step aborted the episode.

    Raises:
        RunStopped: An observation, goal or reward is not finite.
        RigFault: The rig failed, or too many consecutive episodes were aborted.
    """
    counters = counters or RunCounters()
    recording = recording or EpisodeRecording([])
    recording.step_results.append(reset_result)
    result, is_complete = reset_result, False
    try:
        while not (recording.has_ended or len(recording.actions) == max_steps):
            action = act(result).astype(np.float32)
            result = environment.step(action, during_move)
            if not np.isfinite([*result.observation, *result.goal, result.reward]).all():
                raise RunStopped("The task returned an observation, goal or reward that is not a finite number.")
            recording.actions.append(action)
            recording.step_results.append(result)
            if on_step:
                on_step(recording.to_episode(first_step=len(recording.actions) - 1))
        is_complete = True
        counters.consecutive_aborted_episodes = 0
    except SpoiledStep as error:
        counters.count_invalid_step(error)
    finally:
        if is_complete or not environment.is_simulation:
            store_episode(recording, is_complete, counters, on_episode)
    counters.check_aborted_episodes(environment.problem.max_aborted_episodes)
    return is_complete


def store_episode(
    recording: EpisodeRecording, is_complete: bool, counters: RunCounters, on_episode: Callable[[Episodes], None]
) -> None:
    """Pass `recording` to `on_episode`, with the unstored time of `counters` added to its reset duration.

    A recording without transitions only adds to the unstored time.
    """
    if len(recording.step_results) == 1:
        counters.add_unstored_time(recording.robot_time_s)
        return
    counters.robot_time_s += recording.robot_time_s
    episode = recording.to_episode()
    episode.durations_s[0] += counters.unstored_time_s
    counters.unstored_time_s = 0.0
    # A task may require the goal to be held until the end, so an interrupted episode is not a success.
    on_episode(replace(episode, success=episode.success & (is_complete or episode.terminated)))


def make_random_actor(action_size: int, rng: np.random.Generator) -> Actor:
    """Return an actor that samples `action_size` values uniformly from [-1, 1]."""
    return lambda result: rng.uniform(-1, 1, action_size)
