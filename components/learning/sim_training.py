"""Sim-to-real training: identify the twin from real transitions, then train in it with domain randomization."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from copy import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..fitting.accuracy import TwinAccuracy
from ..fitting.identification import make_identifier
from ..fitting.identifier import ParameterPosterior, TransitionBatch
from ..nn.compute import configure_torch
from ..rig.model_spec import ModelRigSpec
from ..rig.model_twin import BatchedModelTwin
from ..rig.spec import RigSpec
from ..rig.twin import BatchedTwin
from ..seeds import RandomStream, make_numpy_rng, make_torch_rng
from ..simulation.simulator import MAX_THREADS
from ..tasks.problem import Steps
from ..tasks.rig_problem import RigProblem
from .learner import Learner

EXPLAINED_FRACTION_RAMP = (0.35, 0.55)
"""Over this range of `TwinAccuracy.explained`, the simulated fraction rises linearly from 0 to `practice.share`."""
CHAOTIC_EXPLAINED_FRACTION_RAMP = (0.0, 0.15)
"""The same for a struck object, of whose motion in one step even the true parameters explain little."""
INITIAL_MAX_EVALUATIONS, WARM_START_MAX_EVALUATIONS = 12, 6
"""The solver's `max_evaluations` in the first round, and in later, warm-started rounds."""
EVALUATION_EPISODES = 96
MAX_EXPLORATION_NOISE = 0.6
"""Each simulated action gets Gaussian noise with a standard deviation drawn uniformly up to this value."""

BatchedActor = Callable[[Tensor, Tensor], Tensor]
"""Maps observations [twins, observation] and goals [twins, goal] to actions [twins, actions]."""


class SimulationTrainer:
    """Alternates system identification with training of `learner` in twins sampled from the posterior.

    `prior_twin` is the prior mean: the rig file's twin, or a previously identified one.
    """

    def __init__(self, learner: Learner, prior_twin: RigSpec, seed: int) -> None:
        assert isinstance(learner.problem, RigProblem)
        self.learner, self.problem, self.settings = learner, learner.problem, learner.settings.practice
        self.prior_twin, self.seed, self.identifier = prior_twin, seed, make_identifier(prior_twin)
        self.round_count, self.identification_step_count = torch.tensor(0), torch.tensor(0)
        """The number of completed rounds, and the number of real transitions that the latest one used."""
        parameter_count = len(self.identifier.list_priors(self.identifier.expand_parameters(prior_twin)))
        self._normalized_offsets = torch.zeros(parameter_count, dtype=torch.float64)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the live tensors by checkpoint name."""
        return {
            "practice.rounds": self.round_count,
            "practice.after_steps": self.identification_step_count,
            "practice.spreads": self._normalized_offsets,
            "practice.share": self.learner.simulated_fraction,
        }

    def identify_twin(self, transitions: TransitionBatch) -> tuple[ParameterPosterior, TwinAccuracy]:
        """Start a round: fit the twin to `transitions`, and set the learner's simulated fraction from its accuracy."""
        max_evaluations = WARM_START_MAX_EVALUATIONS if self.round_count else INITIAL_MAX_EVALUATIONS
        initial_offsets = self._normalized_offsets.numpy()
        posterior = self.identifier.identify(self.prior_twin, transitions, max_evaluations, initial_offsets)
        accuracy = self.identifier.measure_accuracy(posterior.twin, transitions)
        self._normalized_offsets.copy_(torch.from_numpy(posterior.normalized_offsets))
        is_chaotic = self.identifier.has_chaotic_contacts(self.prior_twin)
        ramp = CHAOTIC_EXPLAINED_FRACTION_RAMP if is_chaotic else EXPLAINED_FRACTION_RAMP
        twin_weight = float(np.interp(accuracy.explained, ramp, (0, 1)))
        self.learner.simulated_fraction.fill_(self.settings.share * twin_weight)
        if twin_weight and self.problem.calibrate(posterior.twin):
            self.learner.refresh_buffers()
        self.round_count += 1
        self.identification_step_count.fill_(len(transitions))
        return posterior, accuracy

    def train(self, posterior: ParameterPosterior, on_iteration: Callable[[int, dict[str, float]], None]) -> None:
        """Run `practice.turns` training iterations, with new transitions from twins sampled from `posterior`.

        `on_iteration` receives the number of completed iterations and the latest metrics.
        """
        settings, learner = self.settings, self.learner
        rng = make_numpy_rng(self.seed, RandomStream.SIMULATION_TRAINING, int(self.round_count))
        learning_rng = make_torch_rng(self.seed, RandomStream.SIMULATION_TRAINING, int(self.round_count))
        twins = posterior.sample_twins(settings.twins, settings.doubt, rng)
        initial_count = learner.simulated_buffer.added_count
        with closing(self._generate_episodes(twins, rng, learning_rng)) as episodes:
            for iteration in range(settings.turns):
                while learner.simulated_buffer.added_count - initial_count <= iteration * settings.steps_per_turn:
                    learner.add_simulated_transitions(next(episodes))
                on_iteration(iteration + 1, learner.run_iteration(iteration, False, learning_rng))

    def _generate_episodes(
        self, twins: Sequence[RigSpec], rng: np.random.Generator, noise_rng: torch.Generator
    ) -> Generator[Steps]:
        """Yield one exploratory episode in each of `twins` at a time.

        With `practice.prefetch`, a thread simulates the next episodes while the caller trains. They use the weights at
        the time of the previous request, so the result does not depend on timing.
        """
        batch = _make_batched_twin(twins, rng, max_threads=1 if self.settings.prefetch else MAX_THREADS)
        if not self.settings.prefetch:
            while True:
                yield self._run_episodes(batch, self._make_exploration_actor(noise_rng), rng)[0]
        noise_rng = torch.Generator().manual_seed(int(rng.integers(2**63)))
        with ThreadPoolExecutor(1, initializer=configure_torch, initargs=(self.learner.settings.compute,)) as worker:
            pending = worker.submit(self._run_episodes, batch, self._make_exploration_actor(noise_rng), rng)
            while True:
                transitions, _ = pending.result()
                pending = worker.submit(self._run_episodes, batch, self._make_exploration_actor(noise_rng), rng)
                yield transitions

    def _make_exploration_actor(self, rng: torch.Generator) -> BatchedActor:
        """Return a snapshot of the actor, with Gaussian noise."""
        networks = copy(self.learner.policy.networks)
        networks.actor_weights = networks.actor_weights.clone()

        def select_action(observation: Tensor, goal: Tensor) -> Tensor:
            action = networks.act(self.problem.encoder.to_state(observation), goal)
            noise_std = MAX_EXPLORATION_NOISE * torch.rand(len(action), 1, generator=rng)
            return (action + noise_std * torch.randn(action.shape, generator=rng)).clamp(-1, 1)

        return select_action

    def estimate_success_rate(
        self, posterior: ParameterPosterior, modify_twin: Callable[[Any], RigSpec] = lambda twin: twin
    ) -> float:
        """Return the policy's success rate in twins sampled from `posterior`, each passed through `modify_twin`."""
        rng, policy = make_numpy_rng(self.seed, RandomStream.PERIODIC_EVALUATION_GOALS), self.learner.policy
        samples = posterior.sample_twins(EVALUATION_EPISODES, self.settings.doubt, rng)
        twins = _make_batched_twin(list(map(modify_twin, samples)), rng)
        with torch.no_grad():
            return float(self._run_episodes(twins, policy.compute_actions, rng)[1].float().mean())

    def _run_episodes(
        self, twins: BatchedTwin | BatchedModelTwin, act: BatchedActor, rng: np.random.Generator
    ) -> tuple[Steps, Tensor]:
        """Run one episode per twin, and return all transitions and each episode's final success flag [twins]."""
        problem = self.problem
        transitions: list[Steps] = []
        twin_indices: list[Tensor] = []
        observation = _to_observation(twins.reset())
        goal = torch.tensor(np.array([problem.sample_goal(row, rng) for row in observation.numpy()]))
        is_active, is_solved = torch.ones(len(goal), dtype=torch.bool), torch.zeros(len(goal), dtype=torch.bool)
        state = problem.encoder.add_sensors(problem.encoder.to_state(observation), twins.get_sensors())
        action = torch.zeros(len(goal), problem.layout.action_size)
        while is_active.any() and len(transitions) < problem.steps_per_episode:
            action[is_active] = act(observation[is_active], goal[is_active])
            goals_deg = problem.to_goals_deg(action, state).double().numpy()
            observation = _to_observation(twins.move(goals_deg, is_active.numpy()))
            next_state = problem.encoder.add_sensors(problem.encoder.to_state(observation), twins.get_sensors())
            reward, success = problem.reward_function.compute_reward_and_success(state, action, next_state, goal)
            terminated = success & problem.task.ends_on_success
            transitions.append(Steps(state, goal, action, reward, terminated, next_state)[is_active])
            twin_indices.append(is_active.nonzero()[:, 0])
            state, is_solved, is_active = next_state, success.where(is_active, is_solved), is_active & ~terminated
        if self.learner.settings.td3.return_steps > 1:  # Returns accumulate over consecutive rows.
            return Steps.join(transitions)[torch.cat(twin_indices).argsort(stable=True)], is_solved
        return Steps.join(transitions), is_solved


def _make_batched_twin(
    twins: Sequence[Any], rng: np.random.Generator, max_threads: int = MAX_THREADS
) -> BatchedTwin | BatchedModelTwin:
    return (
        BatchedModelTwin(twins, rng, max_threads) if isinstance(twins[0], ModelRigSpec) else BatchedTwin(twins, 1, rng)
    )


def _to_observation(values: np.ndarray) -> Tensor:
    return torch.tensor(values, dtype=torch.float32).flatten(1)
