"""Functional Adam, and the execution of gradient updates: compiled, as a CUDA graph, or batched over seeds.

Updates are pure functions of flat vectors, so that each compiles into one graph with few kernels.
"""

import functools
import logging
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import RunStopped
from .compute import ComputeSettings
from .network import NARROW_LAYER_LIMIT

logger = logging.getLogger("griplab")

BETAS, EPSILON = (0.9, 0.999), 1e-8
NOISY_LOGGERS = ("torch._inductor.scheduler", "torch.utils.cpp_extension")
"""The first dumps its graph if there is no compiler. The second warns of a missing GPU even in CPU builds."""

Tensors = tuple[Tensor, ...]
StepFunction = Callable[..., tuple[Tensor]]
UpdateFunction = Callable[[Tensors, Tensors, Any], Tensor]
"""(state, inputs, config) -> metrics. Modifies `state` in place. `config` is constant across calls."""

_compiled_cache: dict[Hashable, StepFunction] = {}
"""Loading a graph from PyTorch's disk cache takes seconds, which a study worker would repeat for every cell."""
_build_lock = threading.Lock()
"""Tracing and CUDA graph capture are not thread-safe."""
_current_group: ContextVar[tuple[_SeedGroup, int] | None] = ContextVar("current_group", default=None)
"""Inside `train_seeds_batched`, this thread's group and seed index."""


class AdamState(NamedTuple):
    """A flat weight vector with Adam's first and second moments. The field names are stored in checkpoints."""

    weights: Tensor
    momentum: Tensor
    second_moment: Tensor

    @staticmethod
    def initialize(weights: Tensor) -> AdamState:
        """Return the state of `weights` before the first update."""
        return AdamState(weights, torch.zeros_like(weights), torch.zeros_like(weights))

    def state_dict(self, prefix: str) -> dict[str, Tensor]:
        return {f"{prefix}.{name}": tensor for name, tensor in zip(self._fields, self, strict=True)}


class AdamSchedule:
    """Precomputes Adam's scalar factors, which a compiled graph would recompute for every weight."""

    def __init__(self, learning_rate: float, weight_decay: float = 0.0) -> None:
        self.learning_rate, self.weight_decay, self.updates = learning_rate, weight_decay, torch.zeros(())

    def advance(self, count: int) -> Tensor:
        """Advance by `count` updates, and return their weight decay factor, step size and epsilon as [count, 3]."""
        learning_rate, update_count = self.learning_rate, int(self.updates)
        self.updates += count
        timesteps = range(update_count + 1, update_count + count + 1)
        corrections = [(1 - BETAS[0] ** t, (1 - BETAS[1] ** t) ** 0.5) for t in timesteps]
        decay_factor = 1 - learning_rate * self.weight_decay
        return torch.tensor(
            [(decay_factor, learning_rate * second / first, EPSILON * second) for first, second in corrections]
        )


def apply_adam_step(state: AdamState, gradient: Tensor, factors: Tensor) -> AdamState:
    """Return `state` after one step of torch.optim.AdamW on `gradient`. `factors` is a row of `advance`."""
    decay_factor, step_size, epsilon = factors.unbind()
    momentum = BETAS[0] * state.momentum + (1 - BETAS[0]) * gradient
    second_moment = BETAS[1] * state.second_moment + (1 - BETAS[1]) * gradient * gradient
    weights = state.weights * decay_factor - step_size * momentum / (second_moment.sqrt() + epsilon)
    return AdamState(weights, momentum, second_moment)


def copy_state(destination: AdamState, source_state: AdamState) -> None:
    """Copy `source_state` into `destination` in place."""
    for target, source in zip(destination, source_state, strict=True):
        target.copy_(source)


class UpdateRunner:
    """Applies `update` to `state` in place, and compiles it on the first call if `compute.compile` is set.

    With `batched_seeds`, every tensor has an additional leading seed axis, and the seeds are updated independently.
    """

    def __init__(
        self,
        update: UpdateFunction,
        state: Tensors,
        config: Hashable,
        compute: ComputeSettings,
        batched_seeds: bool = False,
    ):
        def run_update(*tensors: Tensor) -> tuple[Tensor]:
            return (update(tensors[: len(state)], tensors[len(state) :], config),)

        self.state, self.is_compiled = state, compute.compile
        self._eager_step = torch.vmap(run_update) if batched_seeds else run_update
        self._step: StepFunction | None = None
        self._cache_key = (update, config, batched_seeds, compute.device, compute.threads)

    def __call__(self, *inputs: Tensor) -> Tensor:
        """Run one update per row of `inputs`, each [updates, ...], and return the stacked metrics on the CPU."""
        device = self.state[0].device
        batches = list(zip(*(tensor.to(device).contiguous().unbind() for tensor in inputs), strict=True))
        if not self._step:
            with _build_lock:
                run = self._compile(batches[0]) if self.is_compiled else self._eager_step
                self._step = self._capture_cuda_graph(run, batches[0]) if device.type == "cuda" else run
        return torch.stack([self._step(*self.state, *batch)[0] for batch in batches]).cpu()

    def _compile(self, example: Tensors) -> StepFunction:
        """Trace once for the shapes of `example`. They are static, so torch.compile's per-call guards are skipped."""
        key = (self._cache_key, *(tensor.shape for tensor in (*self.state, *example)))
        if key in _compiled_cache:
            return _compiled_cache[key]
        for name in NOISY_LOGGERS:
            logging.getLogger(name).disabled = True
        options = {
            "cpp_wrapper": self.state[0].is_cpu,
            "compile_threads": 1,  # Each compile worker would import torch, for a graph that is a single C++ file.
            "cpp.enable_floating_point_contract_flag": "fast",
        }
        tensors: list[Any] = [tensor.clone() for tensor in (*self.state, *example)]
        try:
            # These are the only private PyTorch APIs that griplab uses, and they are slow to import.
            from torch import _inductor
            from torch.fx.experimental.proxy_tensor import make_fx

            decompositions = {torch.ops.aten.bmm.default: _decompose_narrow_bmm}
            graph = make_fx(lambda *args: self._eager_step(*args), decompositions, tracing_mode="fake")(*tensors)
            step = _inductor.compile(graph, tensors, options)
            step(*tensors)  # Run once on copies, to detect a graph that compiles but fails at run time.
        except Exception:  # A missing or incompatible compiler can raise anything; eager mode is equivalent.
            logger.debug("Compilation of the update failed.", exc_info=True)
            _warn_uncompiled()
            self.is_compiled = False
            return self._eager_step
        return _compiled_cache.setdefault(key, step)

    def _capture_cuda_graph(self, run: StepFunction, example: Tensors) -> StepFunction:
        """Capture the kernels of `run` as a CUDA graph, so that a single launch replays them all."""
        static_inputs = [tensor.clone() for tensor in example]
        graph = torch.cuda.CUDAGraph()
        side_stream = torch.cuda.Stream()
        # cuBLAS initialization and Triton autotuning cannot be captured, so warm up on a side stream with copied state.
        side_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side_stream):
            for _ in range(3):
                run(*(tensor.clone() for tensor in self.state), *static_inputs)
        torch.cuda.current_stream().wait_stream(side_stream)
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            (metrics,) = run(*self.state, *static_inputs)

        def replay_graph(*tensors: Tensor) -> tuple[Tensor]:
            for static_input, tensor in zip(static_inputs, tensors[len(self.state) :], strict=True):
                static_input.copy_(tensor)
            graph.replay()
            return (metrics.clone(),)

        return replay_graph


def _decompose_narrow_bmm(left: Tensor, right: Tensor) -> Any:
    """Rewrite a narrow bmm as multiply and sum, which fuses with adjacent operations and avoids BLAS overhead.

    Long reductions with several outputs are excluded, because they would read their weights with a stride.
    """
    rows, inner_size, columns = *left.shape[1:], right.shape[-1]
    if inner_size >= NARROW_LAYER_LIMIT and min(rows, columns) > 1:
        return NotImplemented
    return (left[..., None] * right[:, None]).sum(dim=2)


@functools.cache
def _warn_uncompiled() -> None:
    logger.warning(
        "Training runs uncompiled, which is slower. Compilation requires a C++ compiler (g++) and Python's headers."
    )


def make_update_runner(
    update: UpdateFunction, state: Tensors, config: Hashable, compute: ComputeSettings
) -> Callable[..., Tensor]:
    """Return an `UpdateRunner` or, inside `train_seeds_batched`, an equivalent that joins the batched update."""
    if membership := _current_group.get():
        group, seed_index = membership
        return group.register_update(seed_index, update, state, config, compute)
    return UpdateRunner(update, state, config, compute)


def train_seeds_batched[T](runs: Sequence[Callable[[], T]]) -> list[T]:
    """Call each of `runs` in its own thread, with their gradient updates batched, and return their results.

    Each run blocks at an update until all active runs have reached it. The runs must therefore have equal settings and
    start at iteration 0. The first error is raised after all runs have ended.
    """
    group = _SeedGroup(len(runs))
    with ThreadPoolExecutor(max(len(runs), 1)) as pool:
        members = [partial(group.run_member, seed_index, run) for seed_index, run in enumerate(runs)]
        futures: list[Future[T]] = [pool.submit(partial(copy_context().run, member)) for member in members]
    return [future.result() for future in futures]


@dataclass
class _SharedUpdate:
    """One batched update function, with the pending (state, inputs) and the results by seed index."""

    runner: UpdateRunner
    pending: dict[int, tuple[Tensors, Tensors]] = field(default_factory=dict)
    results: dict[int, Tensor | BaseException] = field(default_factory=dict)


class _SeedGroup:
    """A barrier for seeds that train together. The last thread to arrive runs the update for all."""

    def __init__(self, size: int) -> None:
        self._size, self._active_seeds = size, set(range(size))
        self._shared_updates: dict[Hashable, _SharedUpdate] = {}
        self._condition = threading.Condition()

    def run_member[T](self, seed_index: int, run: Callable[[], T]) -> T:
        _current_group.set((self, seed_index))
        try:
            return run()
        finally:
            with self._condition:  # Stop the other seeds from waiting for this one.
                self._active_seeds.discard(seed_index)
                self._condition.notify_all()

    def register_update(
        self, seed_index: int, update: UpdateFunction, state: Tensors, config: Hashable, compute: ComputeSettings
    ) -> Callable[..., Tensor]:
        with self._condition:
            if (update, config) not in self._shared_updates:
                stacked = tuple(torch.stack([tensor] * self._size) for tensor in state)
                self._shared_updates[update, config] = _SharedUpdate(
                    UpdateRunner(update, stacked, config, compute, batched_seeds=True)
                )
            shared = self._shared_updates[update, config]
        return lambda *inputs: self._wait_for_update(shared, seed_index, state, inputs)

    def _wait_for_update(self, shared: _SharedUpdate, seed_index: int, state: Tensors, inputs: Tensors) -> Tensor:
        with self._condition:
            shared.pending[seed_index] = (state, inputs)
            self._condition.wait_for(
                lambda: seed_index in shared.results or self._active_seeds <= shared.pending.keys()
            )
            if seed_index not in shared.results:
                requests, shared.pending = shared.pending, {}
                try:
                    shared.results |= self._run_batched_update(shared.runner, requests)
                except BaseException as error:
                    shared.results |= dict.fromkeys(requests, error)
                self._condition.notify_all()
            result = shared.results.pop(seed_index)
        if isinstance(result, BaseException):
            raise RunStopped(f"The batched update that this run shares with other seeds failed: {result}") from result
        return result

    def _run_batched_update(
        self, runner: UpdateRunner, requests: dict[int, tuple[Tensors, Tensors]]
    ) -> dict[int, Tensor]:
        # A finished seed is padded with another's data, because a smaller batch would require recompilation.
        states, inputs = zip(*(requests.get(n) or requests[min(requests)] for n in range(self._size)), strict=True)
        for stacked, tensors in zip(runner.state, zip(*states, strict=True), strict=True):
            torch.stack(tensors, out=stacked)
        metrics = runner(*(torch.stack(tensors, dim=1) for tensors in zip(*inputs, strict=True)))
        for seed_index, (state, _) in requests.items():
            for tensor, stacked in zip(state, runner.state, strict=True):
                tensor.copy_(stacked[seed_index])
        return {seed_index: metrics[:, seed_index] for seed_index in requests}
