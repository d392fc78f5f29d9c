"""Policies for inference: the TD3 actor with optional MPC, or a custom learner."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..collect import Actor
from ..custom import CustomLearner, get_tensors, make_custom, seed_global_generators
from ..errors import UserError
from ..seeds import RandomStream, make_torch_rng
from ..settings import Settings
from ..tasks.problem import Problem, ProblemSpec
from ..tasks.task_environment import StepResult
from ..user_code import UserClass
from ..world_model.custom import make_world_model
from .mpc import SamplingMPC
from .td3 import ActorCritic


class Policy:
    """A goal-conditioned policy with weights initialized from `seed`.

    Attributes:
        networks: The actor and the critics.
        model: The world model, or None if `model.updates_per_step` is 0.
        mpc: The planner that refines the actor's action, or None if `look_ahead.candidates` is 0.
    """

    select_for_observation: Callable[[np.ndarray], Policy] | None = None
    """If set, `act` uses the policy that this returns for the observation."""

    def __init__(self, problem: Problem, settings: Settings, seed: int) -> None:
        self.problem, self.settings = problem, settings
        self.networks = ActorCritic(problem, settings.td3, make_torch_rng(seed, RandomStream.WEIGHTS, 0))
        self.model = self.mpc = None
        if settings.model.updates_per_step:
            self.model = make_world_model(problem, settings.model, make_torch_rng(seed, RandomStream.WEIGHTS, 1))
        if self.model and settings.look_ahead.candidates:
            penalty, rng = settings.imagination.disagreement_penalty, make_torch_rng(seed, RandomStream.WEIGHTS, 2)
            self.mpc = SamplingMPC(self.networks, self.model, settings.look_ahead, penalty, rng)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the live tensors by stored name. Loading writes to them in place."""
        components = [component for component in (self.networks, self.model, self.mpc) if component]
        return {name: tensor for component in components for name, tensor in component.state_dict().items()}

    def adapt_to(self, current_spec: ProblemSpec) -> Policy:
        """Return this policy with its actions mapped to, and limited by, the joint ranges of `current_spec`."""
        problem = self.problem.adapt_action_ranges(current_spec)
        if problem is self.problem:
            return self
        policy, tensors = type(self)(problem, self.settings, seed=0), self.state_dict()
        for name, tensor in policy.state_dict().items():
            tensor.copy_(tensors[name])
        return policy

    def act(self, observation: np.ndarray, goal: np.ndarray, collecting: bool = False) -> np.ndarray:
        """Return the action [actions] in [-1, 1] for one observation, without exploration noise.

        Args:
            observation: [observation_size], in the format of datasets: raw marker poses on a gripper.
            goal: [goal_size].
            collecting: Use the exploratory mode of MPC or of a custom learner.

        Raises:
            UserError: `observation` or `goal` has the wrong shape.
        """
        layout = self.problem.layout
        if (np.shape(observation), np.shape(goal)) != ((layout.observation_size,), (layout.goal_size,)):
            raise UserError(
                f"observation and goal must have the shapes ({layout.observation_size},) and ({layout.goal_size},), "
                f"not {np.shape(observation)} and {np.shape(goal)}. On a gripper, pass the environment's "
                'info["markers"] as the observation.'
            )
        policy = self.select_for_observation(observation) if self.select_for_observation else self
        with torch.inference_mode():
            inputs = (torch.tensor(values, dtype=torch.float32)[None] for values in (observation, goal))
            return policy.compute_actions(*inputs, collecting=collecting)[0].numpy()

    def compute_actions(self, observation: Tensor, goal: Tensor, *, collecting: bool = False) -> Tensor:
        """Map `observation` [batch, observation] and `goal` [batch, goal] to actions [batch, actions].

        ONNX export traces this method, so it must use only PyTorch operations.
        """
        state = self.problem.encoder.to_state(observation)
        return self.mpc.act(state, goal, collecting) if self.mpc else self.networks.act(state, goal)

    def __call__(self, step_result: StepResult) -> np.ndarray:
        return self.act(step_result.observation, step_result.goal)

    def make_exploration_actor(self, noise: float, rng: np.random.Generator) -> Actor:
        """Return the behavior policy for collection, which adds Gaussian noise of standard deviation `noise`."""

        def select_action(step_result: StepResult) -> np.ndarray:
            action = self.act(step_result.observation, step_result.goal, collecting=True)
            return np.clip(action + rng.normal(0, noise, action.shape), -1, 1)

        return select_action


class CustomActor:
    """Adapts a `CustomLearner` to the inference interface of `ActorCritic`."""

    def __init__(self, problem: Problem, learner: CustomLearner, user_class: UserClass) -> None:
        self.problem, self.learner, self.user_class, self.is_trained = problem, learner, user_class, False

    def state_dict(self) -> dict[str, Tensor]:
        return {f"learner.{name}": tensor for name, tensor in get_tensors(self.learner, self.user_class).items()}

    @torch.no_grad()
    def act(self, state: Tensor, goal: Tensor, exploring: bool = False) -> Tensor:
        """Call the learner's `act`, validate its result, and return actions [batch, actions] in [-1, 1]."""
        with self.user_class.catch_errors("act"):
            output = torch.as_tensor(self.learner.act(state, goal, exploring), dtype=torch.float32, device="cpu")
        if list(output.shape) != (expected_shape := [len(state), self.problem.layout.action_size]):
            raise self.user_class.make_error(
                "act", f"it must return the shape {expected_shape}, not {list(output.shape)}"
            )
        if output.isnan().any():
            raise self.user_class.make_error("act", "it returned an action that is NaN")
        return self.problem.action_codec.decode(output.clamp(-1, 1))


class CustomPolicy(Policy):
    """A policy that acts through the custom learner that `settings.learner` names."""

    def __init__(self, problem: Problem, settings: Settings, seed: int) -> None:
        assert settings.learner
        self.problem, self.settings = problem, settings
        rng = make_torch_rng(seed, RandomStream.WEIGHTS)
        learner, user_class = make_custom(settings.learner, CustomLearner, problem, settings, rng)  # type: ignore[type-abstract]
        self.networks = self.actor = CustomActor(problem, learner, user_class)  # type: ignore[assignment]
        self.model = self.mpc = None

    def compute_actions(self, observation: Tensor, goal: Tensor, *, collecting: bool = False) -> Tensor:
        return self.actor.act(self.problem.encoder.to_state(observation), goal, collecting)

    def make_exploration_actor(self, noise: float, rng: np.random.Generator) -> Actor:
        """Return the behavior policy. `noise` is ignored, because the learner implements its own exploration."""

        def select_action(step_result: StepResult) -> np.ndarray:
            seed_global_generators(torch.Generator().manual_seed(int(rng.integers(2**63))))
            return self.act(step_result.observation, step_result.goal, collecting=True)

        return select_action


def make_policy(problem: Problem, settings: Settings, seed: int) -> Policy:
    """Return an untrained `Policy`, or a `CustomPolicy` if `settings.learner` is set."""
    return (CustomPolicy if settings.learner else Policy)(problem, settings, seed)
