"""Logging and fetching policies and world models, and packaging a policy as an MLflow model."""

import base64
import functools
import hashlib
import inspect
import io
import sys
import warnings
from importlib.metadata import metadata, requires, version
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

import mlflow.pyfunc
import numpy as np
from mlflow.entities import Run as RunRecord
from mlflow.models import Model, ModelSignature
from mlflow.types import Schema, TensorSpec

from ...components.learning.saving import (
    SavedWeights,
    WeightsKind,
    load_model,
    load_policy,
    read,
    save_model,
    save_policy,
)
from ...components.policy.interface import describe_interface
from ...components.policy.policy import Policy
from ...components.tasks.problem import ProblemSpec
from ...components.tasks.rig_problem import RigProblem
from ...components.world_model.ensemble import WorldModel
from .client import TrackingClient
from .run import TrackedRun

WHEEL_PACKAGES = ("cli", "components", "flows")
WHEEL_SUFFIXES = (".py", ".typed", ".yaml", ".xml", ".html", ".css", ".js")
POLICY_FILE, MODEL_FILE = "policy.safetensors", "world_model.safetensors"
MODEL_NAME = "policy"
REQUIREMENTS = ("mlflow", "numpy", "torch", "safetensors")


def log_policy(run: TrackedRun, policy: Policy) -> str:
    """Log `policy` to `run` as a safetensors file and as an MLflow model, and return the model URI."""
    with run.sender.post_with_files("model", name=MODEL_NAME) as directory, run.write_artifact(POLICY_FILE) as path:
        save_policy(path, policy, _describe_origin(run))
        write_mlflow_model(directory / MODEL_NAME, path, policy.problem.spec, _list_custom_modules(policy))
    return f"runs:/{run.id}/{MODEL_NAME}"  # Unlike the model id, this is known during an outage.


def _list_custom_modules(policy: Policy) -> list[str]:
    """Return the single-file modules of a custom task, learner or world model, to bundle with the MLflow model."""
    problem = policy.problem
    files = {getattr(sys.modules.get(name.partition(":")[0]), "__file__", "") for name in policy.settings.classes}
    if isinstance(problem, RigProblem):
        files.add(inspect.getfile(type(problem.task)))
    modules = {name.partition(":")[0] for name in (problem.layout.task, *policy.settings.classes) if ":" in name}
    return sorted(file for file in files if file and Path(file).stem in modules)


def _describe_origin(run: TrackedRun) -> dict[str, Any]:
    """Return the run metadata that a policy file stores, for use without MLflow."""
    totals = {key: value for key in ("real_steps", "robot_minutes") if (value := run.get_latest_value(key)) is not None}
    return {"run": run.name, "preset": run.record.data.tags.get("preset"), **totals}


def write_mlflow_model(
    directory: Path, policy_file: Path, spec: ProblemSpec, code_paths: list[str] | None = None
) -> None:
    """Write an MLflow pyfunc model.

    Its input has shape (batch, observation_size + goal_size) and its output (batch, action_size), both float32.

    Args:
        directory: The model directory to create.
        policy_file: The absolute path of the policy's safetensors file.
        spec: The policy's problem.
        code_paths: Custom Python modules to bundle.
    """
    layout = spec.layout
    float32, wheel = np.dtype(np.float32), f"wheels/{_get_wheel_name()}"
    signature = ModelSignature(
        Schema([TensorSpec(float32, (-1, layout.observation_size + layout.goal_size))]),
        Schema([TensorSpec(float32, (-1, layout.action_size))]),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # About type hints, which the signature makes redundant.
        mlflow.pyfunc.save_model(
            str(directory),
            python_model=str(Path(__file__).with_name("policy_model.py")),
            artifacts={"policy": policy_file.as_uri()},
            code_paths=code_paths or None,
            signature=signature,
            metadata=describe_interface(spec),
            # By default MLflow copies pyproject.toml and uv.lock, which can hold tokens, from the working directory.
            uv_project_path=directory,
            pip_requirements=[*(f"{name}=={version(name).partition('+')[0]}" for name in REQUIREMENTS), wheel],
        )
    _remove_local_paths(directory / "MLmodel")
    (directory / "wheels").mkdir()
    (directory / wheel).write_bytes(_build_wheel())


def _remove_local_paths(mlmodel_path: Path) -> None:
    """MLflow records the absolute source paths of the files that it copies. Loading uses only the copies."""
    model = Model.load(mlmodel_path)
    flavor = model.flavors[mlflow.pyfunc.FLAVOR_NAME]
    flavor["model_code_path"] = Path(flavor["model_code_path"]).name
    for artifact in flavor["artifacts"].values():
        artifact["uri"] = artifact["path"]
    model.save(mlmodel_path)


def log_world_model(run: TrackedRun, model: WorldModel) -> None:
    """Log `model` to `run` as a safetensors file."""
    with run.write_artifact(MODEL_FILE) as path:
        save_model(path, model)


def fetch_policy(tracker: TrackingClient, record: RunRecord) -> Policy:
    """Load the policy of the run `record`. Raise UserError if it has none."""
    with tracker.repository.fetch_artifact(record, POLICY_FILE, "policy") as path:
        return load_policy(path)


def fetch_world_model(tracker: TrackingClient, record: RunRecord) -> WorldModel:
    """Load the world model of the run `record`. Raise UserError if it has none."""
    with tracker.repository.fetch_artifact(record, MODEL_FILE, "world model") as path:
        return load_model(path)


def fetch_weights(tracker: TrackingClient, record: RunRecord, kind: WeightsKind) -> SavedWeights:
    """Read the policy or world model weights of the run `record`, as `kind` selects, without building a network."""
    with tracker.repository.fetch_artifact(record, POLICY_FILE if kind == "policy" else MODEL_FILE, kind) as path:
        return read(path, kind)


def _get_wheel_name() -> str:
    return f"griplab-{version('griplab')}-py3-none-any.whl"


@functools.cache
def _build_wheel() -> bytes:
    """Return the running griplab as a wheel. A logged model bundles it, because the name on PyPI is not griplab's.

    The wheel is assembled directly: an installed griplab has neither its pyproject.toml nor a build backend.
    """
    root, dist_info = Path(__file__).parents[2], f"griplab-{version('griplab')}.dist-info"
    paths = [
        path
        for package in WHEEL_PACKAGES
        for path in sorted((root / package).rglob("*"))
        if path.suffix in WHEEL_SUFFIXES
    ]
    files = {f"griplab/{path.relative_to(root).as_posix()}": path.read_bytes() for path in paths}
    fields = ["Metadata-Version: 2.1", "Name: griplab", f"Version: {version('griplab')}"]
    fields.append(f"Requires-Python: {metadata('griplab')['Requires-Python']}")
    fields += [f"Requires-Dist: {entry}" for entry in requires("griplab") or [] if "extra ==" not in entry]
    files[f"{dist_info}/METADATA"] = "\n".join([*fields, ""]).encode()
    files[f"{dist_info}/WHEEL"] = b"Wheel-Version: 1.0\nGenerator: griplab\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    lines = [f"{name},sha256={_compute_record_hash(content)},{len(content)}" for name, content in files.items()]
    files[f"{dist_info}/RECORD"] = "\n".join([*lines, f"{dist_info}/RECORD,,", ""]).encode()
    with ZipFile(buffer := io.BytesIO(), "w") as wheel:
        for name, content in files.items():
            wheel.writestr(ZipInfo(name), content, ZIP_DEFLATED)
    return buffer.getvalue()


def _compute_record_hash(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
