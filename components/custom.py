"""Base classes for custom learners and world models. See docs/own-learner.md."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .errors import UserError
from .settings import ModelSettings, Settings
from .tasks.problem import Problem, Steps
from .trust import check_trusted
from .user_code import UserClass, find_class


class CustomComponent(ABC):
    """A user-defined component whose tensors are saved with the policy."""

    @abstractmethod
    def state_dict(self) -> Mapping[str, Tensor]:
        """Return the live tensors by name, as torch.nn.Module does. Loading writes to them in place."""


class CustomLearner(CustomComponent):
    """An RL algorithm that replaces TD3, the world model and MPC. Constructed as `Class(problem, settings, seed)`."""

    def __init__(self, problem: Problem, settings: Settings, seed: int) -> None:
        super().__init__()
        self.problem, self.settings, self.seed = problem, settings, seed

    @abstractmethod
    def remember(self, steps: Steps, episode: Tensor) -> None:
        """Add the transitions `steps`, which are in chronological order.

        `episode` [batch] holds their episode indices.
        """

    @abstractmethod
    def learn(self) -> Mapping[str, float] | None:
        """Run the training iteration for one real step, and return metrics by name or None."""

    @abstractmethod
    def act(self, state: Tensor, goal: Tensor, exploring: bool) -> Tensor:
        """Map `state` [batch, state] and `goal` [batch, goal] to actions [batch, actions] in [-1, 1].

        `exploring` is true during data collection, where the learner adds its own exploration noise.
        """


class Forecast(NamedTuple):
    """A Gaussian one-step prediction. Each field may have a leading ensemble axis of size `model.members`."""

    next_state: Tensor  # [batch, state]
    std: Tensor  # [batch, state]
    reward: Tensor | None = None  # [batch]; required only if the reward function is unknown
    ending: Tensor | None = None  # [batch]; termination probability, used only if termination is unknown


class CustomModel(CustomComponent):
    """A dynamics model that replaces the ensemble. Constructed as `Class(problem, settings.model, seed)`."""

    def __init__(self, problem: Problem, settings: ModelSettings, seed: int) -> None:
        super().__init__()
        self.problem, self.settings, self.seed = problem, settings, seed

    @abstractmethod
    def learn(self, steps: Steps) -> float:
        """Run one update on `steps`, a random sample of members x batch_size transitions, and return the loss."""

    @abstractmethod
    def predict(self, state: Tensor, goal: Tensor, action: Tensor) -> Forecast:
        """Predict one step from `state` [batch, state], `goal` [batch, goal] and `action` [batch, actions]."""


def make_custom[C: CustomComponent](
    name: str, base: type[C], problem: Problem, settings: object, rng: torch.Generator
) -> tuple[C, UserClass]:
    """Import the subclass of `base` at `name` (module:Class), and instantiate it with a seed drawn from `rng`.

    Returns:
        The instance, and the `UserClass` that reports errors in its methods.

    Raises:
        UserError: `name` is untrusted, cannot be imported, or is not a concrete subclass of `base`.
    """
    kind = "learner" if issubclass(base, CustomLearner) else "world model"
    check_trusted(name, kind)
    custom_class = find_class(name, kind)
    if not issubclass(custom_class, base):
        raise UserError(f"{name} is not a subclass of griplab.components.custom.{base.__name__}.")
    if missing := sorted(custom_class.__abstractmethods__):
        raise UserError(f"The {kind} {name!r} must define {', '.join(missing)}.")
    user_class = UserClass(f"{kind} {name!r}", custom_class)
    with user_class.catch_errors("__init__"):
        instance = custom_class(problem, settings, seed_global_generators(rng))  # type: ignore[call-arg]
    first, second = (get_tensors(instance, user_class).values() for _ in range(2))
    if not first or [tensor.data_ptr() for tensor in first] != [tensor.data_ptr() for tensor in second]:
        raise user_class.make_error(
            "state_dict", "it must return one or more live tensors, not copies, because loading writes to them in place"
        )
    return instance, user_class


def get_tensors(instance: CustomComponent, user_class: UserClass) -> dict[str, Tensor]:
    """Return the `state_dict` of `instance`, detached and checked to be storable."""
    with user_class.catch_errors("state_dict"):
        state = instance.state_dict()
    if not isinstance(state, Mapping):
        raise user_class.make_error("state_dict", f"it must return live tensors by name, not {type(state).__name__}")
    for name, value in state.items():
        if not (isinstance(value, Tensor) and value.layout == torch.strided):
            actual_type = value.layout if isinstance(value, Tensor) else type(value).__name__
            raise user_class.make_error(
                "state_dict", f"only dense live tensors can be saved, but {name!r} is {actual_type}"
            )
    return {name: tensor.detach() for name, tensor in state.items()}


def seed_global_generators(rng: torch.Generator) -> int:
    """Seed the global PyTorch and NumPy generators from `rng`, for reproducible user code, and return the seed."""
    seed = int(torch.randint(2**31, (), generator=rng))
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    return seed
