"""Functional ensemble MLPs on a flat weight vector, and input normalization."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .compute import ComputeSettings

Norm = Literal["none", "layer", "batch"]

BATCH_NORM_MOMENTUM = 0.1
BFLOAT16_MIN_MULTIPLICATIONS = 1_000_000
"""Below this size, the overhead of a bfloat16 matrix product exceeds its gain."""
NARROW_LAYER_LIMIT = 8
"""BLAS is slow on a matrix product with fewer rows or columns than this."""
MIN_COLUMN_STD = 1e-4
"""A column with a smaller standard deviation counts as constant."""


@dataclass(frozen=True)
class EnsembleMLP:
    """The architecture of `members` MLPs that run as one batch.

    It holds no weights, so it is hashable and traceable.
    """

    sizes: tuple[int, ...]
    """Input size, hidden layer sizes, output size."""
    members: int = 1
    norm: Norm = "none"
    activation: Literal["relu", "silu"] = "relu"
    parts: int = 1
    """Number of input blocks. Each passes separately through shared hidden layers; the output layer joins them."""
    bfloat16: bool = False
    """Run the hidden layers' large matrix products in bfloat16. Weights and sums remain float32."""

    @cached_property
    def layer_sizes(self) -> list[tuple[int, int]]:
        """The input and output size of each layer."""
        inputs, *hidden, outputs = self.sizes
        return [*pairwise([inputs // self.parts, *hidden]), (hidden[-1] * self.parts, outputs)]

    @cached_property
    def shapes(self) -> list[tuple[int, int, int]]:
        """The tensor shapes: weight and bias per layer, then batch norm's gains and shifts, then its statistics."""
        shapes = [(self.members, rows, outputs) for inputs, outputs in self.layer_sizes for rows in (inputs, 1)]
        norm_shapes = [(self.members, 1, size) for size in self.sizes[1:-1] for _ in range(2)]
        return shapes + norm_shapes + norm_shapes if self.norm == "batch" else shapes

    def configure_for_updates(self, compute: ComputeSettings) -> EnsembleMLP:
        """Return a copy with the precision that `compute` selects for gradient updates."""
        return replace(self, bfloat16=compute.uses_bfloat16)

    def initialize_weights(self, rng: torch.Generator) -> Tensor:
        """Sample a flat weight vector from `rng`, with the distribution of torch.nn.Linear."""
        shapes, hidden_count = self.shapes, len(self.sizes) - 2
        bounds = [1 / math.sqrt(inputs) for inputs, _ in self.layer_sizes for _ in range(2)]
        tensors = [
            (torch.rand(shape, generator=rng) * 2 - 1) * bound for shape, bound in zip(shapes, bounds, strict=False)
        ]
        constants = [1.0, 0.0] * hidden_count + [0.0, 1.0] * hidden_count
        tensors += [torch.full(shape, value) for shape, value in zip(shapes[len(tensors) :], constants, strict=False)]
        return flatten_tensors(tensors)

    def unpack(self, weights: Tensor) -> list[Tensor]:
        """Split the flat vector `weights` into views with `shapes`."""
        shapes = self.shapes
        tensors = weights.split([members * rows * columns for members, rows, columns in shapes])
        return [tensor.view(shape) for tensor, shape in zip(tensors, shapes, strict=True)]

    def __call__(self, layers: list[Tensor], inputs: Tensor, batch_statistics: list[Tensor] | None = None) -> Tensor:
        """Run the forward pass.

        Args:
            layers: The result of `unpack`.
            inputs: [batch, inputs], shared by all members, or [members, batch, inputs].
            batch_statistics: If a list, batch norm uses this batch's mean and variance and appends them to it. If None,
                it uses the running statistics.

        Returns:
            [members, batch, outputs].
        """
        values = inputs.expand(len(layers[0]), -1, -1)
        depth = len(self.sizes) - 1
        for layer in range(depth):
            weights = layers[2 * layer]
            if self.parts > 1:
                values = values.reshape(len(weights), -1, weights.shape[1])
            multiplication_count = values.numel() * weights.shape[-1]
            if self.bfloat16 and layer < depth - 1 and multiplication_count >= BFLOAT16_MIN_MULTIPLICATIONS:
                product = torch.bmm(values.bfloat16(), weights.bfloat16()).float()
            else:
                product = _multiply_batched(values, weights)
            values = product + layers[2 * layer + 1]
            if layer == depth - 1:
                break
            if self.norm == "layer":
                values = functional.layer_norm(values, values.shape[-1:])
            elif self.norm == "batch":
                values = _apply_batch_norm(values, layers[2 * (depth + layer) :], 2 * (depth - 1), batch_statistics)
            values = values.relu() if self.activation == "relu" else functional.silu(values)
        return values

    def update_batch_statistics(self, weights: Tensor, batch_statistics: list[Tensor]) -> Tensor:
        """Return `weights` with batch norm's running statistics updated from `batch_statistics`."""
        if not batch_statistics:
            return weights
        statistics = flatten_tensors(batch_statistics)
        return torch.cat(
            [weights[: -len(statistics)], weights[-len(statistics) :].lerp(statistics, BATCH_NORM_MOMENTUM)]
        )


def flatten_tensors(tensors: list[Tensor]) -> Tensor:
    """Concatenate `tensors` into one flat vector."""
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _multiply_batched(values: Tensor, weights: Tensor) -> Tensor:
    """Compute torch.bmm, transposed if there are few outputs, which is then several times faster."""
    if weights.shape[-1] >= NARROW_LAYER_LIMIT:
        return torch.bmm(values, weights)
    transposed = weights.mT if weights.shape[-1] > 1 else weights.reshape(len(weights), 1, -1)
    return torch.bmm(transposed, values.mT).mT


def _apply_batch_norm(
    values: Tensor, norm_tensors: list[Tensor], statistics_index: int, batch_statistics: list[Tensor] | None
) -> Tensor:
    if batch_statistics is None:
        mean, variance = norm_tensors[statistics_index], norm_tensors[statistics_index + 1]
    else:
        mean, variance = values.mean(dim=1, keepdim=True), values.var(dim=1, keepdim=True, correction=0)
        batch_statistics += [mean, variance * values.shape[1] / (values.shape[1] - 1)]
    return (values - mean) * (variance + 1e-5).rsqrt() * norm_tensors[0] + norm_tensors[1]


class Normalizer(NamedTuple):
    """Per-column standardization. `mean` and `scale` are [columns], and are saved with the weights."""

    mean: Tensor
    scale: Tensor

    @staticmethod
    def create_identity(size: int) -> Normalizer:
        """Return a normalizer of `size` columns that leaves its input unchanged."""
        return Normalizer(torch.zeros(size), torch.ones(size))

    def fit(self, rows: Tensor, min_scale: float = 0.0) -> None:
        """Fit to `rows` [batch, columns] in place, with `min_scale` as a floor. Constant columns get a scale of 1."""
        std = rows.std(dim=0, correction=0).clamp(min=min_scale)
        self.mean.copy_(rows.mean(dim=0))
        self.scale.copy_(std.where(std > MIN_COLUMN_STD, 1.0))

    def __call__(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.scale

    def state_dict(self, prefix: str) -> dict[str, Tensor]:
        return {f"{prefix}.mean": self.mean, f"{prefix}.scale": self.scale}
