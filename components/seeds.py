"""Independent random streams, each a pure function of the seed and a counter.

No stream carries state between episodes or steps. Evaluation therefore cannot affect training, and a resumed run draws
the same numbers as an uninterrupted one without saving any generator state.
"""

from enum import IntEnum

import numpy as np
import torch


class RandomStream(IntEnum):
    """The purpose of a stream. The values are part of the seed, so changing one changes all results."""

    GOALS = 0
    EXPLORATION = 1
    WEIGHTS = 2
    LEARNING = 3
    PERIODIC_EVALUATION_GOALS = 4
    FINAL_EVALUATION_GOALS = 5
    REPORTS = 6
    SIMULATION_TRAINING = 7


def make_numpy_rng(seed: int, stream: RandomStream, counter: int = 0) -> np.random.Generator:
    """Return the NumPy generator of `stream` at `counter`, such as an episode or iteration index."""
    return np.random.default_rng([seed, stream, counter])


def make_torch_rng(seed: int, stream: RandomStream, counter: int = 0) -> torch.Generator:
    """Return a CPU torch generator that is seeded from `make_numpy_rng(seed, stream, counter)`."""
    return torch.Generator().manual_seed(int(make_numpy_rng(seed, stream, counter).integers(2**63)))
