"""Compare world model updates and rollouts with a PyTorch loop over members: `python benchmarks/world_model.py`."""

import copy
from functools import partial

import torch
from timing import build_valve_learner, pin_to_one_core, time_interleaved
from torch import Tensor, nn

from griplab.components.learning.learner import Learner
from griplab.components.world_model.ensemble import Prediction, WorldModel
from griplab.components.world_model.rollouts import generate_rollouts

ROLLOUT_COUNTS = {"five training iterations": 500, "one batch of imagine": 2000}


class UnbatchedEnsemble:
    """The baseline: one `nn.Module` and one AdamW per member, with the data, features and loss of `learner`."""

    def __init__(self, learner: Learner) -> None:
        self.learner, self.settings = learner, learner.settings.model
        self.model: WorldModel = learner.policy.model
        *hidden_layers, output_layer = self.model.network.layer_sizes
        self.members = [
            nn.Sequential(
                nn.Unflatten(1, (self.model.network.parts, -1)),
                *[module for sizes in hidden_layers for module in (nn.Linear(*sizes), nn.SiLU())],
                nn.Flatten(),
                nn.Linear(*output_layer),
            )
            for _ in range(self.settings.members)
        ]
        self.optimizers = [torch.optim.AdamW(member.parameters(), 1e-3) for member in self.members]

    def train(self, update_count: int, rng: torch.Generator) -> None:
        """Run `update_count` updates of each member."""
        input_size = self.model.network.sizes[0]
        for _ in range(update_count):
            for member, optimizer in zip(self.members, self.optimizers, strict=True):
                examples = self.learner.model_buffer.sample(self.settings.batch_size, rng).derived
                batch = self.model.normalize_examples(examples)
                mixture, targets = self.model.head(member(batch[:, :input_size]))[0], batch[:, input_size:-1]
                mean_error = (mixture.mean() - targets).abs().sum(dim=-1).mean()
                optimizer.zero_grad()
                (self.settings.mean_error_weight * mean_error - mixture.log_prob(targets).mean()).backward()
                optimizer.step()

    @torch.no_grad()
    def predict_with_random_members(
        self, state: Tensor, goal: Tensor, action: Tensor, rng: torch.Generator
    ) -> Prediction:
        """Run every member on every row, and select one random member's output per row."""
        inputs = self.model._compute_inputs(state, goal, action)
        outputs = torch.stack([member(inputs) for member in self.members])
        member_indices = torch.randint(len(outputs), (len(state),), generator=rng)
        return self.model._build_prediction(outputs[member_indices, torch.arange(len(state))][None], state, action)


def print_comparison(label: str, times_s: dict[str, float]) -> None:
    griplab_ms, loop_ms = times_s["griplab"] * 1000, times_s["loop"] * 1000
    print(f"{label:<44} griplab {griplab_ms:6.2f} ms  loop {loop_ms:6.2f} ms  speedup {loop_ms / griplab_ms:.1f}")


def main() -> None:
    pin_to_one_core()
    learner, rng = build_valve_learner("dyna", {}), torch.Generator().manual_seed(0)
    baseline, settings = UnbatchedEnsemble(learner), learner.settings
    update_count = settings.model.updates_per_step
    times_s = time_interleaved(
        griplab=lambda: learner.train_world_model(update_count, rng), loop=lambda: baseline.train(update_count, rng)
    )
    print_comparison(f"{update_count} updates, one training iteration", times_s)

    baseline_model = copy.copy(learner.policy.model)
    baseline_model.predict_with_random_members = baseline.predict_with_random_members
    for label, rollout_count in ROLLOUT_COUNTS.items():
        batch = learner.real_buffer.sample(rollout_count, rng).steps
        arguments = (learner.policy.networks.act, batch.state, batch.goal, settings.imagination, rng)
        times_s = time_interleaved(
            griplab=partial(generate_rollouts, learner.policy.model, *arguments),
            loop=partial(generate_rollouts, baseline_model, *arguments),
        )
        print_comparison(f"{rollout_count} rollouts, {label}", times_s)


if __name__ == "__main__":
    main()
