"""The option types and argument checks that the `rig` commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from ..components.errors import UserError

if TYPE_CHECKING:
    from ..components.rig.gripper_spec import GripperSpec
    from ..components.rig.spec import RigSpec

DEFAULT_RIG_FILE = Path("rig.yaml")
RigFile = Annotated[Path, Parameter(help="The rig file.")]
Force = Annotated[bool, Parameter(negative="", help="Overwrite the file if it exists.")]
ObjectKindOption = Literal["valve", "cube"]
Baud = Literal[57600, 115200, 1000000, 2000000, 3000000, 4000000]


def check_overwrite(path: Path, force: bool) -> None:
    """Raise `UserError` if `path` is a directory, or if it exists and `force` is false."""
    if path.is_dir():
        raise UserError(f"{path} is a directory. Specify a file path.")
    if path.exists() and not force:
        raise UserError(f"{path} exists. Choose another name, or pass --force to overwrite it.")


def read_hardware_rig(rig: Path) -> RigSpec:
    """Read the rig file `rig` for direct servo access. Raise `UserError` if it specifies a custom driver."""
    from ..components.rig.spec import read_rig_file

    spec = read_rig_file(rig)
    if spec.driver:
        raise UserError(
            f"{rig} specifies a custom `driver:`, but this command requires `hardware:`. "
            "A driver disables torque in its `close` method."
        )
    return spec


def read_gripper_rig(rig: Path) -> GripperSpec:
    """Read the rig file `rig` for a marker or camera command. Raise `UserError` if it has `model:`."""
    from ..components.rig.gripper_spec import GripperSpec
    from ..components.rig.spec import read_rig_file

    spec = read_rig_file(rig)
    if not isinstance(spec, GripperSpec):
        raise UserError(
            f"{rig} has `model:`, so its servos or its driver measure it, with no markers and no camera calibration. "
            "This command applies only to a planar gripper."
        )
    return spec


def inline_model(spec: RigSpec, rig: Path) -> RigSpec:
    """Load any model of `spec`, from the rig file `rig`. Unlike `load_rig`, this requires no camera calibration."""
    from ..components.rig.model_loading import load_model
    from ..components.rig.model_spec import ModelRigSpec

    return load_model(spec, rig) if isinstance(spec, ModelRigSpec) else spec
