"""Export of a policy, including MPC, as one ONNX graph that runs without PyTorch or griplab."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import UserError
from ..files import write_atomically
from .interface import describe_interface
from .policy import Policy

OPSET = 18


class _PolicyModule(torch.nn.Module):
    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, observation: Tensor, goal: Tensor) -> Tensor:
        return self.policy.compute_actions(observation, goal)


def export_onnx(policy: Policy, path: Path) -> dict[str, Any]:
    """Write `policy` to `path` as a graph from `observation` and `goal` to `action`, each with batch size 1.

    Returns:
        The file's metadata, from `describe_interface`.

    Raises:
        UserError: The policy has a custom learner, onnxscript is not installed, or tracing fails.
    """
    if learner := policy.settings.learner:
        raise UserError(
            f"ONNX export does not support the custom learner {learner}. Export its networks with torch.onnx.export."
        )
    try:
        from onnxscript import opset18
    except ImportError:
        raise UserError("ONNX export requires the extra `onnx`. Install it with: pip install onnxscript") from None

    def hypot(x: Any, y: Any) -> Any:
        return opset18.Sqrt(opset18.Add(opset18.Mul(x, x), opset18.Mul(y, y)))

    layout = policy.problem.layout
    example_inputs = (torch.zeros(1, layout.observation_size), torch.zeros(1, layout.goal_size))
    try:
        with _suppress_exporter_output(), torch.no_grad():
            program = torch.onnx.export(
                torch.export.export(_PolicyModule(policy).eval(), example_inputs),
                output_names=["action"],
                opset_version=OPSET,
                custom_translation_table={torch.ops.aten.hypot.default: hypot},
                verbose=False,
            )
    except Exception as error:  # Tracing runs user-defined task code, which can raise anything.
        raise UserError(
            f"The policy cannot be exported to ONNX: the goal and reward functions of {layout.task} are traced, so "
            "they must use PyTorch operations that ONNX supports, with no NumPy and no branching on tensor values. "
            f"({_describe_root_cause(error)})"
        ) from None
    assert program
    metadata = describe_interface(policy.problem.spec)
    program.model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # It holds stack traces with local paths.
    with write_atomically(path) as temporary_path:
        program.save(temporary_path, external_data=False)
    return metadata


@contextmanager
def _suppress_exporter_output() -> Iterator[None]:
    """Suppress the exporter's warnings about unused packages, and its dump of the partial graph on failure."""
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _describe_root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]
