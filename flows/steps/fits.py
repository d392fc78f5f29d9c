"""Stores the latest fitted twin of each rig: the prior of its next twin-first run, and what `--rig twin` simulates."""

import hashlib
import logging
from pathlib import Path

from pydantic import NonNegativeFloat

from ...components.config import Config, read_config, to_yaml
from ...components.errors import UserError
from ...components.files import write_atomically
from ...components.rig.gripper_spec import GripperSpec
from ...components.rig.model_simulator import export_mjcf
from ...components.rig.model_spec import ModelRigSpec
from ...components.rig.spec import RigSpec, StoredRig
from ...components.tasks.compatibility import find_geometry_difference
from ..tracking.run import TrackedRun
from ..workspace import Workspace

FITTED_RIG_FILE, FITTED_MODEL_FILE = "fitted_rig.yaml", "fitted_model.xml"
IDENTITY_FIELDS = {"twin_of", "simulated"}

logger = logging.getLogger("griplab")


class FitSource(Config):
    """The provenance of a fit."""

    run: str = "unknown"
    """The name of the run that made the fit. Version 0.4.0 recorded neither this nor the robot time."""
    robot_time_s_by_run_id: dict[str, NonNegativeFloat] = {}  # noqa: RUF012 - pydantic copies it
    """The robot time of that data, by the run that collected it. It includes the data of the fit's own prior."""


class StoredFit(Config):
    """The content of a file in `.griplab/fits`."""

    twin: StoredRig
    source: FitSource
    rig_file_digest: str
    """`compute_rig_file_digest` of the rig file that the fit started from."""


def compute_rig_file_digest(rig: RigSpec) -> str:
    """Hash the values of `rig` that a fit estimates. `motion` holds the user's limits, which no fit changes."""
    return _compute_hash(rig.as_twin().model_dump_json(exclude={"motion"}))


def save_fit(workspace: Workspace, rig: RigSpec, twin: RigSpec, source: FitSource) -> None:
    """Store `twin` as the latest fit of `rig`. A fit to a twin's steps describes no rig, and is not stored."""
    if rig.is_twin:
        return
    fit = StoredFit(twin=_copy_identity(rig, twin), source=source, rig_file_digest=compute_rig_file_digest(rig))
    with write_atomically(_get_path(workspace, rig)) as temporary_path:
        temporary_path.write_text(to_yaml(fit), encoding="utf-8")


def log_fitted_rig(run: TrackedRun, fitted_rig: RigSpec) -> None:
    """Log `fitted_rig` as an artifact of `run` and, if it has `model:`, its twin as an MJCF file."""
    with run.write_artifact(FITTED_RIG_FILE) as path:
        path.write_text(to_yaml(fitted_rig), encoding="utf-8")
    if isinstance(fitted_rig, ModelRigSpec):
        with run.write_artifact(FITTED_MODEL_FILE) as path:
            path.write_text(export_mjcf(fitted_rig), encoding="utf-8")


def load_fit(workspace: Workspace, rig: RigSpec) -> StoredFit | None:
    """Return the latest fit of the rig that `rig` controls or is the twin of, or None if there is no usable one."""
    if rig.identity is None:
        return None
    try:
        fit = _read_fit(workspace, rig)
    except UserError as error:
        logger.warning("Ignoring a corrupt fit. The next twin-first run on the rig replaces it. %s", error)
        return None
    return fit if fit and not find_geometry_difference(fit.twin, rig) else None


def select_prior(workspace: Workspace, rig: RigSpec) -> tuple[RigSpec, FitSource | None]:
    """Return the twin that system identification of `rig` starts from, and its source if it is a stored fit.

    A rig file that was edited since the fit takes precedence over it.
    """
    fit = None if rig.is_twin else load_fit(workspace, rig)
    if fit and fit.rig_file_digest == compute_rig_file_digest(rig):
        return fit.twin.model_copy(update={"motion": rig.motion}), fit.source
    return rig.as_twin(), None


def _read_fit(workspace: Workspace, rig: RigSpec) -> StoredFit | None:
    if (path := _get_path(workspace, rig)).exists():
        return read_config(StoredFit, path)
    # Version 0.4.0 stored the twin alone, under a hash of the whole rig file.
    path = path.with_stem(_compute_hash(rig.as_twin().model_dump_json(exclude=IDENTITY_FIELDS)))
    if not path.exists():
        return None
    twin = _copy_identity(rig, read_config(GripperSpec, path))
    return StoredFit(twin=twin, source=FitSource(), rig_file_digest=compute_rig_file_digest(rig))


def _copy_identity(rig: RigSpec, twin: RigSpec) -> RigSpec:
    return twin.model_copy(update={name: getattr(rig.as_twin(), name) for name in IDENTITY_FIELDS})


def _get_path(workspace: Workspace, rig: RigSpec) -> Path:
    """One robot has a separate fit for each kind of object that it holds."""
    return (
        workspace.state_directory
        / "fits"
        / f"rig-{_compute_hash(f'{rig.identity} {rig.object.kind} {rig.object.mounting}')}.yaml"
    )


def _compute_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
