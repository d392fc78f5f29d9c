"""Device and precision settings, and the check for diverged losses."""

import math
from typing import Literal

import torch
from pydantic import Field

from ..config import Config
from ..errors import RunStopped, UserError


class ComputeSettings(Config):
    """Hardware use of gradient updates."""

    device: Literal["cpu", "cuda"] = "cpu"
    """Device for gradient updates. Inference always runs on the CPU."""
    threads: int = Field(1, ge=1, le=256)
    """PyTorch intra-op threads. The default networks are too small to benefit from more than one."""
    compile: bool = True
    """Compile the gradient updates, if a C++ compiler is available."""
    bfloat16: bool = True
    """Mixed precision: compiled updates run large matrix products in bfloat16 on CPUs with AVX-512 BF16."""

    @property
    def uses_bfloat16(self) -> bool:
        """Whether mixed precision is both enabled and supported."""
        is_supported = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
        return self.bfloat16 and self.compile and self.device == "cpu" and is_supported


def check_device(settings: ComputeSettings) -> None:
    """Raise UserError if `settings.device` is unavailable."""
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise UserError(
            "--device cuda requires a GPU and a CUDA build of PyTorch, but torch.cuda.is_available() is False. "
            "Use --device cpu."
        )


def configure_torch(settings: ComputeSettings) -> None:
    """Apply `settings.threads`, and flush denormal numbers to zero in the calling thread."""
    torch.set_num_threads(settings.threads)
    # Adam's moments for unused weights decay into denormal numbers, on which arithmetic is many times slower.
    torch.set_flush_denormal(True)


def check_finite(name: str, value: float) -> None:
    """Raise RunStopped if `value`, the loss called `name`, is NaN or infinite."""
    if not math.isfinite(value):
        raise RunStopped(
            f"The {name} is no longer a finite number ({value}), so training stopped. All collected episodes are "
            "stored. Try a lower learning rate."
        )
