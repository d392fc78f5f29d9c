"""Stable-Baselines3 and SBX baselines as custom learners, so that one report compares them with griplab's presets:

    PYTHONPATH=benchmarks:docs/examples griplab study benchmarks/studies/peers.yaml

They use griplab's features, reward scale and evaluation goals, and the hindsight replay of docs/examples/sb3_sac.py.
"""

from dataclasses import replace

import jax
import numpy as np
import sbx
import stable_baselines3
import torch
from sb3_sac import SAC

EXPLORATION_NOISE_STD = 0.15


class TorchTD3(SAC):
    """Stable-Baselines3's TD3, with Gaussian exploration noise."""

    algorithm = stable_baselines3.TD3
    options = {"target_policy_noise": 0.1}  # noqa: RUF012

    def act(self, state, goal, exploring):
        action = super().act(state, goal, exploring=False)
        return action + EXPLORATION_NOISE_STD * torch.randn_like(action) if exploring else action


class JaxCheckpointMixin:
    """Saves and loads an SBX actor through PyTorch copies of its weights.

    griplab loads a `state_dict` in place, and JAX arrays are immutable. The critics are not saved, so a resumed run
    retrains them.
    """

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._has_trained = False
        self._actor_tensors = self._export_actor_weights()

    def learn(self):
        self._load_weights_if_untrained()
        self._has_trained = True
        return super().learn()

    def act(self, state, goal, exploring):
        self._load_weights_if_untrained()
        return super().act(state, goal, exploring)

    def state_dict(self):
        if self._has_trained:
            for tensor, weights in zip(self._actor_tensors, self._export_actor_weights(), strict=True):
                tensor.copy_(weights)
        return {f"actor.{index}": tensor for index, tensor in enumerate(self._actor_tensors)}

    def _export_actor_weights(self):
        return [torch.tensor(np.asarray(leaf)) for leaf in jax.tree.leaves(self.agent.policy.actor_state.params)]

    def _load_weights_if_untrained(self):
        if not self._has_trained:
            actor = self.agent.policy.actor_state
            leaves = [jax.numpy.array(tensor.numpy()) for tensor in self._actor_tensors]
            self.agent.policy.actor_state = actor.replace(params=jax.tree.structure(actor.params).unflatten(leaves))


class JaxSAC(JaxCheckpointMixin, SAC):
    """SBX's SAC."""

    algorithm = sbx.SAC


class JaxTD3(JaxCheckpointMixin, TorchTD3):
    """SBX's TD3."""

    algorithm = sbx.TD3


class DroQ(JaxSAC):
    """SAC with layer normalization, dropout and a high update-to-data ratio, for D'Claw."""

    updates_per_step = 10
    reward_scale = 0.05
    options = {  # noqa: RUF012
        "gamma": 0.95,
        "ent_coef": "auto_0.01",
        "policy_delay": 5,
        "policy_kwargs": {"net_arch": [128, 128], "layer_norm": True, "dropout_rate": 0.01},
    }

    def store(self, transitions):
        super().store(replace(transitions, reward=transitions.reward * self.reward_scale))
