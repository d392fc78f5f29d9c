"""The entry point of system identification, for either kind of rig."""

from typing import Any

from ..rig.model_spec import ModelRigSpec
from ..rig.spec import RigSpec
from .gripper_identifier import GripperIdentifier
from .identifier import Identifier
from .model_identifier import ModelIdentifier


def make_identifier(rig: RigSpec) -> Identifier[Any, Any]:
    """Return the identifier for the class of `rig`."""
    return ModelIdentifier() if isinstance(rig, ModelRigSpec) else GripperIdentifier()
