"""Inlines the prepared model into a rig with `model:`."""

import logging
import os
from functools import lru_cache
from pathlib import Path

from ..errors import UserError, to_printable
from ..simulation.messages import format_names
from ..simulation.model import ModelRequest, PreparedModel, prefix_errors, prepare_model
from ..simulation.model_checks import ModelCheckResult, check_model
from ..simulation.model_files import FileSignature
from ..simulation.source_model import load_source_model
from .model_spec import MAX_MJCF_CHARACTERS, ModelRigSpec

CACHE_SIZE = 16
logger = logging.getLogger(__name__)


def load_model(spec: ModelRigSpec, rig_path: Path) -> ModelRigSpec:
    """Return `spec`, from the file `rig_path`, with `mjcf` and a free object's `centre_mm`.

    An existing `mjcf` is only checked. Raises UserError if the model is invalid or does not match `spec`.
    """
    request, mjcf = get_model_request(spec), spec.mjcf
    if mjcf:
        subject = f"{rig_path}: mjcf, which overrides model until you remove it"
    else:
        path, subject = get_model_path(spec.model, rig_path), f"{rig_path}: model {spec.model:.200}"
        with prefix_errors(subject):
            mjcf = _prepare_once(path, load_source_model(path).signatures, request).mjcf
    with prefix_errors(subject):
        centre_mm = _check_once(mjcf, request).centre_mm
    placed_object = spec.object.model_copy(update={"centre_mm": spec.object.centre_mm or centre_mm})
    return spec.model_copy(update={"mjcf": mjcf, "object": placed_object})


def get_model_path(model: str, rig_path: Path) -> Path:
    """Resolve the `model` key of the rig file `rig_path`, which may have been written on another system."""
    return rig_path.absolute().parent / os.path.expanduser(model.replace("\\", "/"))  # noqa: PTH111 - never raises.


def get_model_request(spec: ModelRigSpec) -> ModelRequest:
    return ModelRequest(
        joint_names=tuple(spec.joint_names),
        control_period_s=spec.control_period_s,
        object_joint=spec.object.joint,
        object_body=spec.object.body,
        ranges_deg=tuple(joint.range_deg for joint in spec.joints),
        home_deg=tuple(joint.home_deg for joint in spec.joints),
        cube_size_mm=spec.object.size_mm,
        cube_mass_kg=spec.object.mass_kg,
        centre_mm=spec.object.centre_mm,
    )


def prepare_storable_model(path: Path, request: ModelRequest) -> PreparedModel:
    """Prepare the model file `path`. Raises UserError if the result is too large for a rig to store."""
    prepared = prepare_model(path, request)
    if len(prepared.mjcf) > MAX_MJCF_CHARACTERS:
        raise UserError(
            f"Its collision model has {len(prepared.mjcf):,} characters, over the limit of {MAX_MJCF_CHARACTERS:,}. "
            "Use fewer collision meshes."
        )
    return prepared


@lru_cache(CACHE_SIZE)
def _prepare_once(path: Path, signatures: tuple[FileSignature, ...], request: ModelRequest) -> PreparedModel:
    """Prepare the model and log a summary. `signatures` invalidates the cache when a file changes."""
    prepared = prepare_storable_model(path, request)
    if prepared.repairs:
        count, locked = len(prepared.repairs), format_names(prepared.locked_joints)
        logger.info(
            "Made %s to %s, which `griplab rig init --model` lists.%s",
            "1 repair" if count == 1 else f"{count} repairs",
            to_printable(path.name),
            f" Locked {locked}, which `joints` omits." if locked else "",
        )
    return prepared


@lru_cache(CACHE_SIZE)
def _check_once(mjcf: str, request: ModelRequest) -> ModelCheckResult:
    result = check_model(mjcf, request)
    if result.blocking_bodies:
        logger.warning(
            "At the home pose, the object hits %s as it rotates, so a reset may jam. Change home_deg.",
            format_names(result.blocking_bodies),
        )
    return result
