"""Drivers for simulated rigs that deviate from their rig files. The prefix of the rig's name selects the deviation."""

from griplab.components.config import to_yaml
from griplab.components.rig.gripper_spec import GripperSpec
from griplab.components.rig.spec import get_builtin_rig_path, load_rig
from griplab.components.rig.twin import Twin

HIDDEN_PHYSICS = {"servos": {1: {"zero_deg": 3}, 4: {"zero_deg": -2}}, "object_shift_mm": (3, -2)}
PHYSICS_BY_VARIANT = {
    "off": HIDDEN_PHYSICS,
    "heavy": {"valve_friction_nm": 0.015},
    "seized": {"valve_friction_nm": 5},
    "empty": {"object_shift_mm": (0, 500)},
}
open_drivers = set()


def apply_build_errors(spec, link_error_mm=0, **physics):
    """Return the twin of `spec` with `physics`, and with its first link longer by `link_error_mm`."""
    values = spec.as_twin().model_dump(exclude={"symmetry"}) | {"twin": physics}
    values["fingers"][0]["joints"][0]["link_mm"] += link_error_mm
    values["fingers"][0]["joints"][0]["marker"]["along_mm"] += link_error_mm
    return GripperSpec.model_validate(values)


class HiddenErrorDriver(Twin):
    def __init__(self, spec):
        variant = spec.name.partition("-")[0]
        if variant == "disc":
            disc = {"kind": "disc", "mounting": "hinge", "marker": 6, "centre_mm": (0, 75), "diameter_mm": 20}
            super().__init__(GripperSpec.model_validate(apply_build_errors(spec).model_dump() | {"object": disc}))
        else:
            super().__init__(apply_build_errors(spec, **PHYSICS_BY_VARIANT[variant]))
        open_drivers.add(self)

    def close(self):
        open_drivers.discard(self)


def write_driver_rig_file(directory, task, name):
    """Write the built-in rig of `task`, driven by `HiddenErrorDriver`, and return the path."""
    path = directory / f"{name}.yaml"
    spec = load_rig(get_builtin_rig_path(task)).model_copy(
        update={"name": name, "driver": f"{__name__}:HiddenErrorDriver"}
    )
    path.write_text(to_yaml(spec))
    return str(path)
