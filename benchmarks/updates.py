"""Compare the time of one TD3 update with Stable-Baselines3 and SBX: `python benchmarks/updates.py [--json]`.

All three run interleaved in one process pinned to one core, with the same transitions and network sizes. Times include
batch sampling. griplab's is that of `Learner.train_td3`, which training calls, so it also includes goal relabeling.
"""

import argparse
import json
from collections.abc import Callable
from types import ModuleType

import gymnasium
import numpy as np
import sbx
import stable_baselines3
import torch
from stable_baselines3.common.logger import Logger
from timing import build_valve_learner, pin_to_one_core, time_interleaved

from griplab.components.learning.learner import Learner

CONFIGURATIONS = {"paper": ((128, 64, 32), 32), "default": ((128, 128), 128)}
"""The hidden layer sizes and the batch size."""
UPDATES_PER_CALL = 20
"""As in one training iteration."""
MATMUL_SIZE = 512
"""The size of the square matrix product that measures the core's peak throughput."""


class SpacesOnlyEnv(gymnasium.Env):
    """Provides the spaces that a baseline's constructor requires. It is never stepped."""

    def __init__(self, feature_count: int, action_count: int) -> None:
        self.observation_space = gymnasium.spaces.Box(-20, 20, (feature_count,))
        self.action_space = gymnasium.spaces.Box(-1, 1, (action_count,))


def make_baseline_update(library: ModuleType, learner: Learner, device: str) -> Callable[[], object]:
    """Return a function that updates the TD3 of `library`, with the transitions and network sizes of `learner`."""
    settings, transitions = learner.settings.td3, learner.real_buffer.get_all()
    features, next_features = (
        learner.problem.features(state, transitions.goal).numpy()
        for state in (transitions.state, transitions.next_state)
    )
    actions, rewards = transitions.action.numpy(), transitions.reward.numpy() / 100
    agent = library.TD3(
        "MlpPolicy",
        SpacesOnlyEnv(features.shape[1], actions.shape[1]),
        buffer_size=len(transitions),
        policy_kwargs={"net_arch": list(settings.hidden)},
        device=device,
    )
    agent.set_logger(Logger(None, []))
    for row in zip(features, next_features, actions, rewards, transitions.terminated, strict=True):
        agent.replay_buffer.add(*map(np.asarray, row), [{}])
    return lambda: agent.train(gradient_steps=UPDATES_PER_CALL, batch_size=settings.batch_size)


def count_update_flops(learner: Learner) -> float:
    """Return the floating-point operations in the matrix products of one TD3 update."""

    def count_pass_flops(network) -> tuple[int, int]:
        """Return the cost per sample of a forward pass, and of a forward and a backward pass."""
        layer_flops = 2 * np.multiply(network.sizes[:-1], network.sizes[1:])
        # Weight gradients and input gradients each cost one forward pass. The first layer needs no input gradient.
        return layer_flops.sum(), 3 * layer_flops.sum() - layer_flops[0]

    networks, settings = learner.policy.networks, learner.settings.td3
    actor_forward, actor_training = count_pass_flops(networks.actor)
    critic_forward, critic_training = count_pass_flops(networks.critics)
    critic_update = actor_forward + 2 * critic_forward + 2 * critic_training
    actor_update = actor_training + 2 * critic_forward
    return float((critic_update + actor_update / settings.policy_delay) * settings.batch_size)


def compare_libraries(hidden_sizes: tuple[int, ...], batch_size: int, device: str) -> dict[str, float]:
    """Return each library's time per update, griplab's speedups, and its fraction of the core's peak throughput."""
    overrides = {"td3.hidden": hidden_sizes, "td3.batch_size": batch_size, "compute.device": device}
    learner = build_valve_learner("td3", overrides | {"td3.actor_norm": "none", "td3.critic_norm": "none"})
    matrix, rng = torch.randn(MATMUL_SIZE, MATMUL_SIZE), torch.Generator().manual_seed(0)
    times_s = time_interleaved(
        griplab=lambda: learner.train_td3(UPDATES_PER_CALL, 0, rng),
        sb3=make_baseline_update(stable_baselines3, learner, device),
        sbx=make_baseline_update(sbx, learner, "auto"),
        matmul=lambda: matrix @ matrix,
    )
    peak_flops_s = 2 * MATMUL_SIZE**3 / times_s.pop("matmul")
    return {f"{name}_ms": time_s / UPDATES_PER_CALL * 1000 for name, time_s in times_s.items()} | {
        "vs_sb3": times_s["sb3"] / times_s["griplab"],
        "vs_sbx": times_s["sbx"] / times_s["griplab"],
        "core_peak_gflops": peak_flops_s / 1e9,
        "share_of_peak": count_update_flops(learner) * UPDATES_PER_CALL / times_s["griplab"] / peak_flops_s,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    arguments = parser.parse_args()
    pin_to_one_core()
    results = {name: compare_libraries(*sizes, arguments.device) for name, sizes in CONFIGURATIONS.items()}
    if arguments.json:
        print(json.dumps(results))
    else:
        for name, metrics in results.items():
            print(f"{name:<8}", "  ".join(f"{key} {value:.3g}" for key, value in metrics.items()))


if __name__ == "__main__":
    main()
