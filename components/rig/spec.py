"""Reads rig files, which describe a planar gripper (`fingers:`) or any robot with an MJCF or URDF (`model:`)."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Discriminator, Tag

from ..config import read_yaml, validate_config
from .gripper_spec import GripperSpec
from .model_spec import ModelRigSpec

RigSpec = GripperSpec | ModelRigSpec


def _get_spec_class(values: Any) -> type[RigSpec]:
    has_model = isinstance(values, ModelRigSpec) or (isinstance(values, dict) and "model" in values)
    return ModelRigSpec if has_model else GripperSpec


def validate_rig(values: Any, source: str) -> RigSpec:
    """Build the rig that `values` describes. Raises UserError with one line, prefixed by `source`, per invalid key."""
    return validate_config(_get_spec_class(values), values, source)


def migrate_stored_rig(values: Any) -> Any:
    """Migrate the stored rig `values`: forbid importing its driver, and default a missing twin version to 1."""
    if isinstance(values, dict) and values.get("driver"):
        values = values | {"driver_folder": None}  # Datasets and policies are untrusted.
    if isinstance(values, dict) and isinstance(twin := values.get("twin"), dict):
        return values | {"twin": {"version": 1} | twin}
    return values


StoredRig = Annotated[
    Annotated[GripperSpec, Tag("GripperSpec")] | Annotated[ModelRigSpec, Tag("ModelRigSpec")],
    Discriminator(lambda values: _get_spec_class(values).__name__),
    BeforeValidator(migrate_stored_rig),
]


def get_builtin_rig_path(name: str) -> Path:
    """Return the path of a built-in rig file: the paper's `valve` or `cube`, or `turn` or `push`."""
    return Path(__file__).parent / "builtin" / f"{name}.yaml"


def read_rig_file(path: Path) -> RigSpec:
    """Read the rig file at `path` and resolve its relative paths, without loading the camera calibration or model."""
    values = read_yaml(path)
    spec = validate_rig({} if values is None else values, str(path))
    if spec.driver:
        return spec.model_copy(update={"driver_folder": path.parent.absolute() / (spec.driver_folder or "")})
    return spec.model_copy(update={"hardware": spec.hardware and spec.hardware.resolve_paths(path.parent)})


def load_rig(path: Path) -> RigSpec:
    """Read the rig file at `path` and inline its model or camera intrinsics, so that runs and datasets record them."""
    spec = read_rig_file(path)
    if isinstance(spec, ModelRigSpec):
        from .model_loading import load_model  # MuJoCo is slow to import.

        return load_model(spec, path)
    if spec.hardware is None:
        return spec
    from .hardware.vision.calibration import load_intrinsics  # OpenCV is slow to import.

    hardware = spec.hardware.model_copy(update={"calibration": load_intrinsics(spec.hardware)})
    return spec.model_copy(update={"hardware": hardware})
