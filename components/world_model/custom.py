"""Adapts a `CustomModel` to the `WorldModel` interface that rollouts, MPC and accuracy metrics use."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..custom import CustomModel, Forecast, get_tensors, make_custom, seed_global_generators
from ..errors import UserError
from ..nn.compute import ComputeSettings
from ..settings import ModelSettings
from ..tasks.problem import Problem, ProblemSpec, Steps
from .ensemble import LOG_STD_BOUNDS, GaussianMixture, ModelTrainer, Prediction, WorldModel

FORECAST_BOUNDS = {"std": (0, math.inf), "ending": (0, 1)}


class CustomWorldModel(WorldModel):
    """A world model that delegates prediction to the class that `settings.custom` names."""

    def __init__(self, problem: Problem, settings: ModelSettings, rng: torch.Generator) -> None:
        super().__init__(problem, settings, rng)
        assert settings.custom
        self.custom_model, self.user_class = make_custom(settings.custom, CustomModel, self.problem, settings, rng)  # type: ignore[type-abstract]

    def state_dict(self) -> dict[str, Tensor]:
        tensors = get_tensors(self.custom_model, self.user_class)
        prefixed_tensors = {f"model.custom.{name}": tensor for name, tensor in tensors.items()}
        return self.target_normalizer.state_dict("model.targets") | prefixed_tensors

    def adapt_to(self, current_spec: ProblemSpec) -> WorldModel:
        model = CustomWorldModel(self.problem.adapt_action_ranges(current_spec), self.settings, torch.Generator())
        tensors = self.state_dict()
        for name, tensor in model.state_dict().items():
            tensor.copy_(tensors[name])
        return model

    def build_examples(self, transitions: Steps, mirrored: bool = False) -> Tensor:
        """Pack `transitions` into rows [batch, columns], because the custom model computes its own features."""
        return torch.column_stack(list(vars(transitions).values()))

    def unpack_examples(self, examples: Tensor) -> Steps:
        """Invert `build_examples`."""
        widths = [values.numel() for values in vars(self.problem.blank_steps()).values()]
        state, goal, action, reward, terminated, next_state = examples.split(widths, dim=-1)
        return Steps(state, goal, action, reward[:, 0], terminated[:, 0].bool(), next_state)

    @torch.no_grad()
    def predict(self, state: Tensor, goal: Tensor, action: Tensor) -> Prediction:
        forecast, problem, settings = self._get_forecast(state, goal, action), self.problem, self.settings
        baseline, shape = self._compute_baseline(state, action), (settings.members, *state.shape)
        means, stds = problem.difference(forecast.next_state, baseline).expand(shape), forecast.std.expand(shape)
        if not problem.knows_reward:
            if forecast.reward is None:
                raise UserError(
                    f"{settings.custom} must set Forecast.reward, because the reward function of "
                    f"{problem.layout.task} is unknown."
                )
            baseline_reward = problem.reward_function.compute_baseline_reward(state, action, forecast.next_state)
            reward = (forecast.reward - baseline_reward).expand(shape[:-1])[..., None]
            means, stds = torch.cat([means, reward], dim=-1), torch.cat([stds, torch.zeros_like(reward)], dim=-1)
        log_stds = (stds / self.target_normalizer.scale).log().clamp(min=LOG_STD_BOUNDS[0])
        # Represent the single Gaussian as a mixture of identical components.
        tensors = (
            torch.full((*shape[:-1], 1), -math.log(settings.components)),
            self.target_normalizer(means),
            log_stds,
        )
        mixture = GaussianMixture(*(tensor.unsqueeze(-2).expand(-1, -1, settings.components, -1) for tensor in tensors))
        termination_probability = torch.zeros(()) if forecast.ending is None else forecast.ending
        return Prediction(mixture, termination_probability.logit().expand(shape[:-1]), baseline, state, action)

    def _get_forecast(self, state: Tensor, goal: Tensor, action: Tensor) -> Forecast:
        """Call the custom model's `predict` and validate its result."""
        with self.user_class.catch_errors("predict"):
            result = self.custom_model.predict(state, goal, action)
            forecast = Forecast(*(getattr(result, name) for name in Forecast._fields))
        shape = [self.settings.members, *state.shape]
        for name, values, expected in zip(Forecast._fields, forecast, [shape] * 2 + [shape[:-1]] * 2, strict=True):
            if values is None and name in ("reward", "ending"):
                continue
            if violation := _describe_forecast_violation(name, values, expected):
                raise self.user_class.make_error("predict", f"Forecast.{name} {violation}")
        return forecast

    def predict_with_random_members(
        self, state: Tensor, goal: Tensor, action: Tensor, rng: torch.Generator
    ) -> Prediction:
        prediction, row_indices = self.predict(state, goal, action), torch.arange(len(state))
        member_indices = torch.randint(self.settings.members, row_indices.shape, generator=rng)
        mixture = GaussianMixture(*(tensor[member_indices, row_indices][None] for tensor in prediction.mixture))
        return Prediction(
            mixture,
            prediction.termination_logits[member_indices, row_indices][None],
            prediction.baseline,
            state,
            action,
        )


def _describe_forecast_violation(name: str, values: object, shape: list[int]) -> str | None:
    """Return why `values` is invalid as the field `name`, which must broadcast to `shape`, or None if valid."""
    if not isinstance(values, Tensor):
        return f"must be a tensor, not {type(values).__name__}"
    sizes = zip(reversed(values.shape), reversed(shape), strict=False)
    if values.ndim > len(shape) or any(size not in (1, expected) for size, expected in sizes):
        return f"must have the shape {shape[1:]} or {shape}, not {list(values.shape)}"
    if torch.compiler.is_compiling():  # An exported graph cannot branch on values.
        return None
    if not values.isfinite().all():
        return "contains NaN or infinity"
    low, high = FORECAST_BOUNDS.get(name, (-math.inf, math.inf))
    return f"must be within [{low}, {high}]" if ((values < low) | (values > high)).any() else None


class CustomTrainer:
    """Provides the interface of `ModelTrainer` for a custom model."""

    def __init__(self, model: CustomWorldModel) -> None:
        self.model, self._update_count = model, torch.zeros((), dtype=torch.long)

    def state_dict(self) -> dict[str, Tensor]:
        return {"model_trainer.updates": self._update_count}

    def start_updates(self, examples: Tensor) -> Callable[[], float]:
        """Train on `examples` like `ModelTrainer.start_updates`, but synchronously."""
        model, losses = self.model, []
        seed_global_generators(torch.Generator().manual_seed(int(self._update_count)))
        for batch in examples.split(model.settings.members * model.settings.batch_size):
            with model.user_class.catch_errors("learn"):
                losses.append(float(model.custom_model.learn(model.unpack_examples(batch))))
            if not math.isfinite(losses[-1]):
                raise model.user_class.make_error("learn", f"its loss is {losses[-1]}, not a finite number")
        self._update_count += len(losses)
        loss = float(torch.tensor(losses).mean())
        return lambda: loss


def make_world_model(problem: Problem, settings: ModelSettings, rng: torch.Generator) -> WorldModel:
    """Return an untrained ensemble, or the custom model if `settings.custom` is set."""
    return (CustomWorldModel if settings.custom else WorldModel)(problem, settings, rng)


def make_trainer(model: WorldModel, compute: ComputeSettings) -> ModelTrainer | CustomTrainer:
    """Return the trainer that matches the type of `model`."""
    return CustomTrainer(model) if isinstance(model, CustomWorldModel) else ModelTrainer(model, compute)
