"""Gaussian mixtures, compared with torch.distributions."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Categorical, Independent, MixtureSameFamily, Normal

from griplab.components.world_model.ensemble import LOG_STD_BOUNDS, GaussianMixture

SIZES = st.integers(1, 5)


def sample_mixture(seed, components, dimensions, groups):
    rng = torch.Generator().manual_seed(seed)
    outputs = torch.randn(2, 7, components * (groups + 2 * dimensions), generator=rng, dtype=torch.float64) * 2
    values = torch.randn(2, 7, dimensions, generator=rng, dtype=torch.float64)
    return GaussianMixture.from_outputs(outputs, components, groups), values


@given(st.integers(0, 1000), SIZES, SIZES)
def test_joint_mixture_matches_torch_distributions(seed, components, dimensions):
    mixture, values = sample_mixture(seed, components, dimensions, groups=1)
    gaussians = Independent(Normal(mixture.means, mixture.log_stds.exp()), 1)
    reference = MixtureSameFamily(Categorical(logits=mixture.log_weights[..., 0]), gaussians)
    torch.testing.assert_close(mixture.log_prob(values), reference.log_prob(values))
    torch.testing.assert_close(mixture.mean(), reference.mean)


@given(st.integers(0, 1000), SIZES, SIZES)
def test_per_dimension_mixture_matches_torch_distributions(seed, components, dimensions):
    mixture, values = sample_mixture(seed, components, dimensions, groups=dimensions)
    reference = MixtureSameFamily(
        Categorical(logits=mixture.log_weights.mT), Normal(mixture.means.mT, mixture.log_stds.exp().mT)
    )
    torch.testing.assert_close(mixture.log_prob(values), reference.log_prob(values).sum(-1))
    torch.testing.assert_close(mixture.cdf(values), reference.cdf(values))


def test_extreme_outputs_give_finite_gradient_and_bounded_log_stds():
    outputs = torch.tensor([[1e4, 0, -1e4, -1e4, 50, 1e4]], requires_grad=True)
    mixture = GaussianMixture.from_outputs(outputs, components=2, groups=1)
    mixture.log_prob(torch.tensor([[100.0]])).backward()
    assert outputs.grad.isfinite().all()
    assert mixture.log_stds.flatten().tolist() == pytest.approx(LOG_STD_BOUNDS, abs=0.01)


def test_joint_samples_use_one_component_with_its_probability():
    weights, means = torch.tensor([[0.2], [0.5], [0.3]]), torch.tensor([[-5.0, 5], [0, 0], [5, -5]])
    mixture = GaussianMixture(
        *(part.expand(20_000, -1, -1) for part in (weights.log(), means, torch.full((3, 2), -3.0)))
    )
    samples = mixture.sample(torch.Generator().manual_seed(0)).round()
    assert (samples.sum(dim=-1) == 0).all()
    assert [(samples[:, 0] == x).float().mean() for x in (-5, 0, 5)] == pytest.approx([0.2, 0.5, 0.3], abs=0.015)
