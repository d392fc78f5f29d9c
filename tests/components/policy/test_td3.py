"""TD3 updates: against a reference implementation, compiled, and batched over seeds."""

import copy
import logging
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from io import StringIO

import pytest
import torch
from support import TINY_SETTINGS, build_learner, build_learner_with_data, collect_random_episodes, train_for_iterations
from torch import nn

from griplab.components.errors import RunStopped
from griplab.components.nn import updates
from griplab.components.nn.updates import train_seeds_batched

BATCH_SIZE, POLICY_DELAY = 16, 2


def to_torch_modules(network, weights):
    """Return the members of `network` with `weights` as torch.nn modules."""
    layers, members = network.unpack(weights), []
    for member in range(network.members):
        modules = []
        for index in range(len(network.sizes) - 1):
            linear = nn.Linear(*network.sizes[index : index + 2])
            linear.weight.data = layers[2 * index][member].T.clone()
            linear.bias.data = layers[2 * index + 1][member, 0].clone()
            size = linear.out_features
            norms = {"layer": nn.LayerNorm(size, elementwise_affine=False), "batch": nn.BatchNorm1d(size)}
            modules += [linear, norms.get(network.norm, nn.Identity()), nn.ReLU()]
        members.append(nn.Sequential(*modules[:-2]))
    return nn.ModuleList(members)


def train_reference_td3(networks, transitions, noise):
    """Run TD3 as published, with autograd and torch.optim, and return the online and target networks."""
    settings = networks.settings
    (actor,) = to_torch_modules(networks.actor, networks.actor_weights)
    critics = to_torch_modules(networks.critics, networks.critic_weights)
    target_actor, target_critics = copy.deepcopy(actor).eval(), copy.deepcopy(critics)
    actor_adam = torch.optim.Adam(actor.parameters(), settings.actor_learning_rate)
    critic_adam = torch.optim.Adam(critics.parameters(), settings.critic_learning_rate)
    for update_count, rows in enumerate(torch.arange(len(transitions)).split(BATCH_SIZE), 1):
        batch = transitions[rows]
        features = networks.compute_features(batch.state, batch.goal)
        next_features = networks.compute_features(batch.next_state, batch.goal)
        with torch.no_grad():
            smoothing = (noise[rows] * settings.target_noise).clamp(-0.5, 0.5)
            next_inputs = torch.cat(
                [next_features, (target_actor(next_features).tanh() + smoothing).clamp(-1, 1)], dim=1
            )
            next_value = torch.minimum(*(critic(next_inputs)[:, 0] for critic in target_critics))
            target = 0.01 * batch.reward + torch.where(batch.terminated, 0, 0.9 * next_value)
        critic_adam.zero_grad()
        inputs = torch.cat([features, batch.action], dim=1)
        sum(nn.functional.mse_loss(critic(inputs)[:, 0], target) for critic in critics).backward()
        critic_adam.step()
        if update_count % POLICY_DELAY == 0:
            actor_adam.zero_grad()
            pre_tanh = actor(features)
            q = critics[0](torch.cat([features, pre_tanh.tanh()], dim=1))
            imitation = (
                settings.imitation * q.abs().mean().item() * nn.functional.mse_loss(pre_tanh.tanh(), batch.action)
            )
            (settings.saturation_penalty * pre_tanh.square().mean() + imitation - q.mean()).backward()
            actor_adam.step()
            for target_network, online_network in ((target_actor, actor), (target_critics, critics)):
                for target_tensor, online_tensor in zip(
                    target_network.state_dict().values(), online_network.state_dict().values(), strict=True
                ):
                    if target_tensor.is_floating_point():
                        target_tensor.lerp_(online_tensor, settings.tau)
    return [actor.eval()], critics, [target_actor], target_critics


@pytest.mark.parametrize(("actor_norm", "critic_norm", "imitation"), [("layer", "layer", 0.5), ("batch", "none", 0)])
def test_updates_match_reference_implementation(actor_norm, critic_norm, imitation):
    settings = {"actor_norm": actor_norm, "critic_norm": critic_norm, "imitation": imitation, "discount": 0.9}
    settings |= {"tau": 0.3, "target_noise": 0.6, "actor_learning_rate": 0.003, "shaping": False, "averaging": 0}
    learner = build_learner_with_data({"td3": settings})
    sample = learner.real_buffer.sample(3 * POLICY_DELAY * BATCH_SIZE, torch.Generator().manual_seed(0))
    transitions = replace(sample.steps, terminated=torch.arange(len(sample.steps)) % 3 == 0)
    networks = learner.policy.networks
    expected = train_reference_td3(
        networks, transitions, torch.randn(transitions.action.shape, generator=torch.Generator().manual_seed(1))
    )

    learner.td3.train(sample._replace(steps=transitions), torch.Generator().manual_seed(1))

    actual = (networks.actor_weights, networks.critic_weights, learner.td3.target_actor, learner.td3.target_critics)
    for network, weights, modules in zip((networks.actor, networks.critics) * 2, actual, expected, strict=True):
        inputs = torch.randn(50, network.sizes[0], generator=torch.Generator().manual_seed(2))
        outputs = torch.stack([module(inputs) for module in modules])
        # Batch norm cancels the preceding bias, so its gradient is rounding error, which Adam amplifies.
        tolerance = 0.01 if network.norm == "batch" else 1e-4
        torch.testing.assert_close(network(network.unpack(weights), inputs), outputs, atol=tolerance, rtol=0)


@pytest.mark.parametrize(("action", "value"), [(-0.8, 5.0), (0.8, 1.0)])
def test_critics_bootstrap_through_truncation_but_not_termination(cliff_learner, action, value):
    critics = cliff_learner.policy.networks.critics
    q = critics(critics.unpack(cliff_learner.policy.networks.critic_weights), torch.tensor([[0.0, action]]))
    assert q.flatten().tolist() == pytest.approx([value] * 2, abs=0.4)


@pytest.fixture(scope="module")
def cliff_learner():
    # With two-step episodes, treating truncation as termination would give about 1.4 instead of 1 / (1 - 0.8).
    settings = {"task.steps_per_episode": 2, "td3": {"discount": 0.8, "tau": 0.2, "critic_learning_rate": 0.005}}
    learner = build_learner_with_data(
        settings, {"td3.batch_size": 64, "td3.target_noise": 0.1}, task="gym:toy_envs:Cliff-v0", episodes=200
    )
    learner.train_td3(800, 0, torch.Generator().manual_seed(0))
    return learner


def test_each_minibatch_has_requested_synthetic_fraction(monkeypatch):
    learner, penalties = build_learner_with_data({"replay.new_goal_share": 0}), []
    learner.synthetic_buffer.add(learner.real_buffer.get_all(), penalty=torch.ones(len(learner.real_buffer)))
    monkeypatch.setattr(learner.td3, "train", lambda sample, rng: penalties.append(sample.penalty) or {})
    learner.train_td3(4, 0.25, torch.Generator())
    assert penalties[0].view(4, BATCH_SIZE).mean(dim=1).tolist() == [0.25] * 4


def test_non_finite_loss_stops_training_and_preserves_inference_weights():
    learner = build_learner_with_data()
    before = learner.policy.networks.actor_weights.clone()
    sample = learner.real_buffer.sample(POLICY_DELAY * BATCH_SIZE, torch.Generator())
    with pytest.raises(RunStopped, match="no longer a finite number"):
        learner.td3.train(sample._replace(penalty=sample.penalty + torch.inf), torch.Generator())
    assert torch.equal(learner.policy.networks.actor_weights, before)


def test_shaping_changes_critic_outputs_but_not_value_estimates():
    # The state never changes, so the same reward repeats indefinitely.
    learner = build_learner("cube", TINY_SETTINGS, {"replay.new_goal_share": 0, "td3.tau": 0.2})
    transitions = learner.problem.to_transitions(collect_random_episodes(learner.problem, 40))
    transitions = learner.problem.rejudged(replace(transitions, next_state=transitions.state))
    learner.real_buffer.add(transitions := transitions[~transitions.terminated])
    metrics = learner.train_td3(400, 0, torch.Generator().manual_seed(0))
    networks = learner.policy.networks
    idle_return = transitions.reward * 0.01 / (1 - networks.discount)
    assert idle_return.mean() < -2 and abs(metrics["td3/q_mean"]) < 0.3
    torch.testing.assert_close(
        networks.estimate_value(transitions.state, transitions.goal), idle_return, atol=0.3, rtol=0
    )


def test_inference_weights_are_ema_of_trained_weights():
    learner = build_learner_with_data({"td3.averaging": 0.75, "model.averaging": 0.5})
    before = {name: tensor.clone() for name, tensor in learner.state_dict().items()}
    learner.run_iteration(0, False, torch.Generator())
    after = learner.state_dict()
    for acting, trained, fraction in (("actor", "td3.actor", 0.25), ("model", "model_trainer", 0.5)):
        change = after[f"{trained}.weights"] - before[f"{trained}.weights"]
        assert change.abs().max() > 1e-4
        torch.testing.assert_close(after[f"{acting}.weights"], before[f"{acting}.weights"] + fraction * change)


@pytest.mark.parametrize("actor_norm", ["layer", "batch"])
def test_batched_seeds_match_separate_runs_of_different_lengths(actor_norm):
    settings = {"td3.actor_norm": actor_norm}
    runs = [partial(train_for_iterations, settings, count=count, seed=seed) for seed, count in enumerate([1, 4, 3])]
    for batched, run in zip(train_seeds_batched(runs), runs, strict=True):
        assert not isinstance(batched.td3.updates, updates.UpdateRunner)
        # Batch norm cancels the preceding bias, so its gradient is rounding error, which Adam amplifies.
        tolerance = 0.02 if actor_norm == "batch" else 1e-4
        torch.testing.assert_close(batched.state_dict(), run().state_dict(), atol=tolerance, rtol=1e-3)


def test_failing_seed_does_not_block_other_seeds():
    learners = []

    def train_and_fail():
        train_for_iterations(count=1)
        raise RunStopped("injected failure")

    with pytest.raises(RunStopped, match="injected failure"):
        train_seeds_batched([train_and_fail, lambda: learners.append(train_for_iterations(seed=1))])
    torch.testing.assert_close(
        learners[0].state_dict(), train_for_iterations(seed=1).state_dict(), atol=1e-4, rtol=1e-3
    )


def test_compiled_updates_match_eager_updates():
    compiled, eager = train_for_iterations({"compute.compile": True}), train_for_iterations()
    assert compiled.td3.updates.is_compiled and compiled.model_trainer._updates.is_compiled
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict(), atol=1e-4, rtol=1e-3)

    # The two compiled graphs run on two threads, and must be correct under any interleaving.
    interval_s = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(compiled.train_world_model, 1500, torch.Generator())
            compiled.train_td3(3000, 0, torch.Generator())
            future.result()
    finally:
        sys.setswitchinterval(interval_s)
    counts = [compiled.state_dict()[f"{prefix}.updates"] for prefix in ("model_trainer", "td3.critics")]
    assert counts == [3 + 1500, 6 + 3000]


def test_missing_compiler_falls_back_to_eager_mode_and_warns_once(monkeypatch):
    log_output = StringIO()
    monkeypatch.setattr(logging.getLogger("griplab"), "handlers", [logging.StreamHandler(log_output)])
    monkeypatch.setattr(updates, "_compiled_cache", {})
    updates._warn_uncompiled.cache_clear()
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True}):
        fallback = train_for_iterations({"compute.compile": True})
    assert not fallback.td3.updates.is_compiled
    torch.testing.assert_close(fallback.state_dict(), train_for_iterations().state_dict(), atol=0, rtol=0)
    assert log_output.getvalue().count("runs uncompiled") == 1
