"""Builds variants of the built-in rigs."""

from griplab.components.rig.gripper_spec import GripperSpec
from griplab.components.rig.spec import get_builtin_rig_path, load_rig


def build_rig(overrides, kind="valve"):
    """Return the built-in rig `kind` with `overrides` by dotted key, such as {"fingers.0.base_mm": [30, 0]}."""
    values = load_rig(get_builtin_rig_path(kind)).model_dump(mode="json")
    for key, value in overrides.items():
        *parents, leaf_key = [int(part) if part.isdigit() else part for part in key.split(".")]
        section = values
        for parent in parents:
            section = section[parent]
        section[leaf_key] = value
    return GripperSpec.model_validate(values)
