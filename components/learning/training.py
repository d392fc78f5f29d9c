"""The online training loop and its checkpoints.

The learner runs one training iteration per real step, while the robot executes its next action. The acting policy
therefore lags one transition behind. The lag is counted in steps, never in wall time, so a seed gives the same result
on computers of any speed. A rig that streams its goals cannot wait for an iteration, so it trains between episodes.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from ..collect import make_random_actor, run_episode
from ..config import Config
from ..counters import RunCounters
from ..errors import UserError
from ..rig.protocol import do_nothing
from ..seeds import RandomStream, make_numpy_rng, make_torch_rng
from ..store.episodes import Episodes
from ..tasks.task_environment import StepResult, TaskEnvironment
from .learner import Learner
from .saving import SavedWeights, read, write_weights
from .sim_training import SimulationTrainer


class Budget(Config):
    """The amount of data that a run collects. With neither `steps` nor `episodes`, it trains offline."""

    steps: int | None = None
    """Real steps, including the warm-up."""
    episodes: int | None = None
    """Episodes after the warm-up."""
    first_turns: int = 1
    """Initial training iterations, run when the warm-up ends. Offline data can end it before the robot moves."""

    @property
    def is_offline(self) -> bool:
        return not (self.steps or self.episodes)

    @property
    def size(self) -> int:
        """The budget in `unit`."""
        return self.steps or self.episodes or self.first_turns

    @property
    def unit(self) -> str:
        return "steps" if self.steps else "episodes" if self.episodes else "iterations"


@dataclass
class TrainingLoop:
    """Interleaves data collection with the training iterations of `learner` until `budget` is used.

    Attributes:
        on_iteration: Receives the metrics of each training iteration.
        on_first_iteration: Called before the first iteration, which may compile the updates.
        simulation_trainer: Set in a twin-first run, whose warm-up uses excitation actions instead of random ones.
    """

    learner: Learner
    budget: Budget
    seed: int
    on_iteration: Callable[[dict[str, float]], None] = lambda metrics: None
    on_first_iteration: Callable[[], None] = do_nothing
    counters: RunCounters = field(default_factory=RunCounters)
    simulation_trainer: SimulationTrainer | None = None

    @property
    def is_warming_up(self) -> bool:
        counters, settings = self.counters, self.learner.settings.exploration
        return not self.budget.is_offline and (
            counters.offline_steps + counters.warmup_steps < settings.warmup_steps
            or counters.offline_episodes + counters.warmup_episodes < settings.warmup_episodes
        )

    @property
    def progress(self) -> int:
        """The used part of the budget, in `budget.unit`."""
        if self.budget.steps:
            return self.counters.steps
        if self.budget.episodes:
            return self.counters.episodes - self.counters.warmup_episodes
        return self.counters.iterations

    def add_offline_episodes(self, episodes: Episodes) -> None:
        """Add stored `episodes` to the replay buffer. They count toward the warm-up."""
        self.learner.add_episodes(episodes, self.counters.offline_episodes)
        self.counters.offline_episodes += len(episodes)
        self.counters.offline_steps += episodes.steps

    def run_episode(self, environment: TaskEnvironment, on_episode: Callable[[Episodes], None]) -> None:
        """Collect one episode in `environment`, training during each action, and pass it to `on_episode`."""
        counters, policy = self.counters, self.learner.policy
        if is_streaming := policy.problem.is_streaming:
            self.run_pending_iterations()
        rng = make_numpy_rng(self.seed, RandomStream.EXPLORATION, counters.episodes)
        random_actor = make_random_actor(policy.problem.layout.action_size, rng)
        exploration_actor = policy.make_exploration_actor(policy.settings.exploration.noise, rng)
        trainer, excitation_policy = self.simulation_trainer, None
        if trainer and not counters.iterations:
            excitation_policy = trainer.identifier.make_excitation_policy(trainer.prior_twin, rng)

        def select_action(result: StepResult) -> np.ndarray:
            # Pretrained weights also wait for the warm-up: on another rig they may never touch the object.
            if counters.iterations:
                return exploration_actor(result)
            return excitation_policy(result.observation) if excitation_policy else random_actor(result)

        def finish_episode(episode: Episodes) -> None:
            self._count_episode(episode)
            on_episode(episode)

        reset_result = self._reset_environment(environment)
        max_steps = self.budget.steps and self.budget.steps - counters.steps
        # End the episode with the warm-up, or the untrained policy would act for the rest of it.
        if self.simulation_trainer and self.is_warming_up:
            remaining_warmup_steps = policy.settings.exploration.warmup_steps - counters.offline_steps - counters.steps
            if remaining_warmup_steps > 0:
                max_steps = remaining_warmup_steps
        run_episode(
            environment,
            reset_result,
            select_action,
            finish_episode,
            counters=counters,
            max_steps=max_steps,
            during_move=do_nothing if is_streaming else self.run_pending_iterations,
            on_step=self._add_transition,
        )

    def replay_episode(self, episode: Episodes, simulation: TaskEnvironment | None, should_train: bool) -> None:
        """Replay a stored `episode` of this run, to restore the replay buffer and the state of `simulation`.

        With `should_train`, its training iterations are repeated too.
        """
        if simulation:
            self._reset_environment(simulation)
        for step_index in range(episode.steps):
            if simulation:
                simulation.step(episode.actions[step_index])
            if should_train and not (step_index and self.learner.problem.is_streaming):
                self.run_pending_iterations()
            self._add_transition(_get_transition(episode, step_index))
        self._count_episode(episode)

    def run_pending_iterations(self, iteration_limit: float = math.inf) -> None:
        """Run pending training iterations until the iteration count reaches `iteration_limit`."""
        counters = self.counters
        due_count = 0 if self.is_warming_up else self.budget.first_turns + counters.steps - counters.warmup_steps
        while counters.iterations < min(due_count, iteration_limit):
            if counters.iterations == 0:
                self.on_first_iteration()
                self.learner.fit_normalizers()
            rng = make_torch_rng(self.seed, RandomStream.LEARNING, counters.iterations)
            metrics = self.learner.run_iteration(counters.iterations, self._is_real_only_phase, rng)
            counters.iterations += 1
            self.on_iteration(metrics)

    @property
    def _is_real_only_phase(self) -> bool:
        warmup_steps = self.counters.warmup_steps if self.budget.steps else 0
        real_only_fraction = self.learner.settings.imagination.real_first
        return self.progress - warmup_steps < real_only_fraction * (self.budget.size - warmup_steps)

    def _reset_environment(self, environment: TaskEnvironment) -> StepResult:
        episode_index = self.counters.episodes
        return environment.reset(
            make_numpy_rng(self.seed, RandomStream.GOALS, episode_index), reseed=episode_index == 0
        )

    def _add_transition(self, transition: Episodes) -> None:
        self.learner.add_episodes(transition, self.counters.offline_episodes + self.counters.episodes)
        if self.is_warming_up:
            self.counters.warmup_steps += 1
        self.counters.steps += 1

    def _count_episode(self, episode: Episodes) -> None:
        counters = self.counters
        if counters.steps - episode.steps < counters.warmup_steps:
            counters.warmup_episodes += 1
        counters.count_episode(episode)


def save_checkpoint(path: Path, training: TrainingLoop) -> None:
    """Write the weights, optimizer states, synthetic and simulated transitions, and counters to `path`.

    Call it only between episodes. The real replay buffer is rebuilt from the run's dataset, and the random streams
    follow from the seed and the counters, so neither is saved.
    """
    learner, counters = training.learner, training.counters
    synthetic_buffer = learner.synthetic_buffer
    tensors = learner.state_dict() | {
        "imagined.rows": synthetic_buffer.rows[: len(synthetic_buffer)],
        "counters": torch.tensor([counters.episodes, counters.iterations, synthetic_buffer.added_count]),
    }
    if training.simulation_trainer:
        tensors |= training.simulation_trainer.state_dict()
        tensors["simulated.rows"] = learner.simulated_buffer.base_rows
        tensors["simulated.added"] = torch.tensor(learner.simulated_buffer.added_count)
    write_weights(path, "checkpoint", SavedWeights(learner.problem.spec, learner.settings, tensors))


def restore_checkpoint(
    path: Path,
    training: TrainingLoop,
    episodes: Episodes | None,
    simulation: TaskEnvironment | None,
    on_episode: Callable[[Episodes], None],
    lost_episodes: Collection[int] = (),
) -> None:
    """Advance a new `training` loop to the end of the run's stored episodes.

    Training iterations that the checkpoint lacks are repeated.

    Args:
        path: The checkpoint, which need not exist.
        episodes: The episodes that the run has collected. None at its start, when only the initial iterations on
            offline data are run.
        simulation: A simulated environment, whose state is restored by replaying the actions.
        on_episode: Receives each replayed episode.
        lost_episodes: Indices of episodes lost to corruption. Their steps return to the budget.

    Raises:
        UserError: The checkpoint covers more episodes than the dataset has.
    """
    for temporary_path in path.parent.glob(".draft-*"):  # Left by a process that was killed while saving.
        temporary_path.unlink()
    checkpoint_episode_count = _load_checkpoint(path, training) if path.exists() else 0
    stored_episodes = list(episodes.split()) if episodes else []
    episode_count = len(stored_episodes) + len(lost_episodes)
    if checkpoint_episode_count > episode_count:
        raise UserError(
            f"The checkpoint covers {checkpoint_episode_count} episodes, but the run's dataset has only "
            f"{episode_count}. Restore the dataset from a backup, or start a new run."
        )
    if not training.budget.is_offline:
        training.run_pending_iterations()
    stored_indices = (index for index in range(episode_count) if index not in lost_episodes)
    for index, episode in zip(stored_indices, stored_episodes, strict=True):
        training.counters.episodes = index
        training.replay_episode(episode, simulation, should_train=index >= checkpoint_episode_count)
        on_episode(episode)
    training.counters.episodes = episode_count


def _load_checkpoint(path: Path, training: TrainingLoop) -> int:
    """Load the checkpoint at `path` into `training`, and return the number of episodes that it covers."""
    checkpoint, learner = read(path, "checkpoint"), training.learner
    episode_count, training.counters.iterations, synthetic_count = checkpoint.tensors["counters"].tolist()
    checkpoint.copy_into(learner.state_dict(), str(path))
    learner.synthetic_buffer.restore(checkpoint.tensors["imagined.rows"], synthetic_count)
    if training.simulation_trainer:
        checkpoint.copy_into(training.simulation_trainer.state_dict(), str(path))
        for buffer in (learner.simulated_buffer, learner.simulated_model_buffer):
            buffer.restore(checkpoint.tensors["simulated.rows"], int(checkpoint.tensors["simulated.added"]))
        if learner.problem.state_dict("kinematics"):  # The input datasets were added before it was loaded.
            learner.refresh_buffers()
    return episode_count


def _get_transition(episode: Episodes, step_index: int) -> Episodes:
    rows = slice(step_index, step_index + 2)
    is_last = step_index == episode.steps - 1
    return Episodes(
        lengths=np.array([1]),
        terminated=episode.terminated & is_last,
        success=episode.success & is_last,
        observations=episode.observations[rows],
        goals=episode.goals[rows],
        durations_s=episode.durations_s[rows],
        actions=episode.actions[step_index : step_index + 1],
        rewards=episode.rewards[step_index : step_index + 1],
        sensors={name: values[rows] for name, values in episode.sensors.items()},
    )
