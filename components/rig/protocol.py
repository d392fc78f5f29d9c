"""The driver interface, which the twin, the Dynamixel gripper and custom drivers implement."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from ..errors import RunStopped, UserError
from .spec import RigSpec

if TYPE_CHECKING:  # `rig release` imports this module and must start quickly.
    import numpy as np


@dataclass(frozen=True)
class Picture:
    """A camera frame for the live page and videos. It is not stored in datasets.

    Attributes:
        jpeg: The JPEG-encoded frame.
        mm_to_px: [3, 3], the homography from the rig's plane to pixels. Without it, no markers or goal are drawn.
    """

    jpeg: bytes
    mm_to_px: np.ndarray | None = None


@dataclass(frozen=True)
class Reading:
    """The measurement of a rig at rest, after a move or a reset.

    Attributes:
        markers: [markers, 3], x_mm, y_mm and angle_deg in the rig's frame, in the order of `spec.marker_ids`:
            the finger bases, each finger's links from its base outward, then the object.
        duration_s: Robot time of the move or reset, including settling, retries and cooling.
        sensors: Arrays that are stored in datasets but not used for training, such as `servo_deg` and `servo_load`
            [joints]. Names consist of letters, digits and `_`. Every reading must have the same names and shapes.
        frame_jpeg: A JPEG-encoded frame that is stored in datasets. It is also displayed if `picture` is None.
        picture: A frame that is displayed but not stored.
    """

    markers: np.ndarray
    duration_s: float
    sensors: dict[str, np.ndarray] = field(default_factory=dict)
    frame_jpeg: bytes | None = None
    picture: Picture | None = None


@dataclass(frozen=True)
class JointReading:
    """The measurement of a rig with `model:`, at the end of a control period or a reset.

    Attributes:
        joints_deg: [joints], in the order of `spec.joints`.
        object_pose: [angle_deg] for an object on a hinge, or [x_mm, y_mm, z_mm, qw, qx, qy, qz] for a free body, in the
            model's world frame.
        duration_s: Robot time of the control period or the reset.
        sensors: As in `Reading`.
        frame_jpeg: As in `Reading`.
        picture: As in `Reading`.
    """

    joints_deg: np.ndarray
    object_pose: np.ndarray
    duration_s: float
    sensors: dict[str, np.ndarray] = field(default_factory=dict)
    frame_jpeg: bytes | None = None
    picture: Picture | None = None


class RigError(Exception):
    """Base class of the errors of a move or a reset.

    Args:
        message: Names the part that failed.
        duration_s: Robot time of the failed call. If a custom driver omits it, the wall-clock time is used.
    """

    def __init__(self, message: str = "", duration_s: float = 0.0) -> None:
        super().__init__(message)
        self.duration_s = duration_s


class SpoiledStep(RigError):
    """An invalid step, whose next state could not be measured. The episode ends before it, and the rig is reset."""


class RigFault(RigError, RunStopped):
    """A fault that needs an operator. The rig is closed, the collected data is kept, and the run stops."""


class RigInUseError(UserError):
    """Another run holds the rig."""


def do_nothing() -> None:
    """Serve as the default callback of a move."""


class Rig[ReadingT: Reading | JointReading = Reading | JointReading](Protocol):
    """An open rig. A custom driver is a class with these four methods, constructed as `Class(spec)`.

    A planar gripper returns a `Reading`, and a rig with `model:` a `JointReading`.
    """

    @property
    def spec(self) -> RigSpec: ...

    def reset(self, seed: int | None = None) -> ReadingT:
        """Move the joints to their home angles, and return the reading at rest.

        Args:
            seed: For simulators. The twin reseeds its noise and samples the object's initial pose.

        Raises:
            SpoiledStep: The measurement failed. A custom driver's reset is then retried.
            RigFault: The rig needs an operator.
        """

    def move(self, goals_deg: np.ndarray, meanwhile: Callable[[], None] = do_nothing) -> ReadingT:
        """Move to `goals_deg`, and return the reading at rest or, with `model:`, after one control period.

        Args:
            goals_deg: [joints], finite angles within each `range_deg`, in the order of `spec.joints`.
            meanwhile: Callback to run once after the motion starts, so that training overlaps with it. It may outlast
                the move, and must not prolong the motion.

        Raises:
            SpoiledStep: The next state could not be measured.
            RigFault: The rig needs an operator.
        """

    def health(self) -> dict[str, float]:
        """Return diagnostic counters and gauges, such as retries and temperatures, which are logged under `rig/`."""

    def close(self) -> None:
        """Disable torque and release the rig. It is also called after any error or stop request."""


def validate_goals(rig: Rig, goals_deg: np.ndarray) -> list[float]:
    """Return `goals_deg` as floats. Close `rig` and raise UserError unless there is one finite angle per joint."""
    goals, joint_count = [float(goal) for goal in goals_deg], len(rig.spec.joints)
    if len(goals) != joint_count or not all(map(math.isfinite, goals)):
        rig.close()
        raise UserError(f"goals_deg must be {joint_count} finite joint angles, not {goals}.")
    return goals
