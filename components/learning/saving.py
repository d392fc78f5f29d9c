"""Policies, world models and checkpoints as safetensors files with JSON metadata. Nothing is pickled.

Logged MLflow models import `load_policy` and `read` by name, so both must keep their names and this module.
"""

import json
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ..config import validate_config
from ..errors import RunStopped, UserError
from ..files import write_atomically
from ..policy.policy import Policy, make_policy
from ..settings import Settings, migrate_settings
from ..tasks.catalog import make_problem
from ..tasks.problem import ProblemSpec
from ..trust import allow_task_of_mlflow_model
from ..world_model.custom import make_world_model
from ..world_model.ensemble import WorldModel

FORMAT_VERSION = 4
WeightsKind = Literal["policy", "world model", "checkpoint"]


@dataclass(frozen=True)
class SavedWeights:
    """The contents of a weight file."""

    problem: ProblemSpec
    settings: Settings
    tensors: dict[str, Tensor]
    origin: dict[str, Any] = field(default_factory=dict)
    """For a policy, the provenance of the run that trained it."""

    def copy_into(self, live_tensors: dict[str, Tensor], source: str) -> None:
        """Copy the saved tensors into `live_tensors`.

        Raise UserError, naming `source`, if one is missing or differs.
        """
        for name, tensor in live_tensors.items():
            if name not in self.tensors:
                raise UserError(f"{source}: tensor {name!r} is missing, but the settings require it.")
            if (saved_shape := self.tensors[name].shape) != tensor.shape:
                raise UserError(
                    f"{source}: tensor {name!r} has shape {list(saved_shape)}; "
                    f"the settings require {list(tensor.shape)}."
                )
            tensor.copy_(self.tensors[name])


def write_weights(path: Path, kind: WeightsKind, saved: SavedWeights) -> None:
    """Write `saved` to `path` atomically, as a file of this `kind`. Raise RunStopped if writing fails."""
    metadata = {
        "kind": kind,
        "format_version": FORMAT_VERSION,
        "problem": saved.problem.model_dump(mode="json"),
        "settings": saved.settings.model_dump(mode="json"),
        "origin": saved.origin,
    }
    # Clone, because safetensors rejects tensors that share memory, such as tied weights.
    tensors = {
        name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in saved.tensors.items()
    }
    metadata["checksum"] = _compute_checksum(tensors)
    try:
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(save(tensors, {"griplab": json.dumps(metadata)}))
    except OSError as error:
        raise RunStopped(
            f"Cannot save the {kind} to {path}: {error.strerror}. Any previous file is unchanged."
        ) from None


def read(path: Path, kind: WeightsKind) -> SavedWeights:
    """Read the weight file at `path` and migrate its settings, without importing any class that it names.

    Raises:
        UserError: The file is unreadable or corrupt, is not of this `kind`, or has a newer format version.
    """
    try:
        with safe_open(path, framework="pt") as file:
            metadata: dict[str, Any] = json.loads((file.metadata() or {})["griplab"])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - not a dict
        stored_kind, version = metadata["kind"], int(metadata["format_version"])
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is corrupt or is not a griplab {kind}: {error}") from None
    if stored_kind != kind:
        raise UserError(f"{path} contains a {stored_kind}, not a {kind}.")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, but this griplab reads up to {FORMAT_VERSION}. Upgrade griplab."
        )
    if metadata.get("checksum") != _compute_checksum(tensors):
        raise UserError(f"{path} is corrupt: its tensors do not match the stored checksum.")
    problem = validate_config(ProblemSpec, metadata.get("problem"), str(path))
    settings = validate_config(Settings, migrate_settings(metadata.get("settings"), version), str(path))
    origin = metadata.get("origin")
    return SavedWeights(problem, settings, tensors, origin if isinstance(origin, dict) else {})


def _compute_checksum(tensors: dict[str, Tensor]) -> int:
    """Return the CRC-32 of the tensors' raw bytes. NumPy lacks some PyTorch dtypes, such as bfloat16."""
    flat_tensors = (tensors[name].flatten() for name in sorted(tensors) if tensors[name].numel())
    return zlib.crc32(b"".join(tensor.view(torch.uint8).numpy().tobytes() for tensor in flat_tensors))


def save_policy(path: Path, policy: Policy, origin: dict[str, Any] | None = None) -> None:
    """Write `policy` to `path`, with `origin` as its provenance."""
    write_weights(
        path, "policy", SavedWeights(policy.problem.saved_spec, policy.settings, policy.state_dict(), origin or {})
    )


def load_policy(path: str | Path) -> Policy:
    """Load the policy at `path`. Raise UserError if the file is invalid or names an untrusted class."""
    saved = read(Path(path), "policy")
    allow_task_of_mlflow_model(saved.problem.layout.task)
    policy = make_policy(make_problem(saved.problem), saved.settings, seed=0)
    saved.copy_into(policy.state_dict(), str(path))
    return policy


def save_model(path: Path, model: WorldModel) -> None:
    """Write the world model `model` to `path`."""
    settings = Settings(view=model.problem.spec.view, model=model.settings)
    write_weights(path, "world model", SavedWeights(model.problem.saved_spec, settings, model.state_dict()))


def load_model(path: Path) -> WorldModel:
    """Load the world model at `path`. Raise UserError if the file is invalid or names an untrusted class."""
    saved = read(path, "world model")
    model = make_world_model(make_problem(saved.problem), saved.settings.model, torch.Generator())
    saved.copy_into(model.state_dict(), str(path))
    return model


def load_initial_weights(policy: Policy, saved: SavedWeights, source: str) -> None:
    """Warm-start the networks and the world model of `policy` from whichever of them `saved` contains.

    Raises:
        UserError: The view or a tensor shape differs. The message refers to `saved` as `source`.
    """
    if saved.problem.view != policy.problem.spec.view:
        raise UserError(
            f"{source} was trained with view={saved.problem.view}, but this run has view={policy.problem.spec.view}. "
            "Use its preset, or set the same view."
        )
    for component in (policy.networks, policy.model):
        if component and next(iter(component.state_dict()), None) in saved.tensors:
            saved.copy_into(component.state_dict(), source)
            component.is_trained = True
