"""Validates the joint angles and object pose that the custom driver of a rig with `model:` returns."""

import math

import mujoco
import numpy as np

from ...errors import UserError
from ..goal_limits import limit_streamed_goals
from ..model_spec import ModelRigSpec
from ..protocol import JointReading
from .validator import ANGLE_TOLERANCE_DEG, ReadingValidator, check_finite, find_angle_error, format_values

QUATERNION_NORM_TOLERANCE = 0.02
MAX_POSITION_M = 2
"""A position this close to the origin is in meters, unless the model's object is also near the origin."""
MIN_REST_DISTANCE_MM = 10
UPRIGHT_COSINE = math.cos(math.radians(5))
RESPONSE_CHECK_COUNT = 20
MIN_GOAL_DEVIATION_DEG = 1
RADIAN_RESPONSE_RANGE = (1 / 3, 1.5)
"""The ratio of the joints' motion, converted from radians, to the goals' motion at which the unit is radians."""


class JointValidator(ReadingValidator[ModelRigSpec, JointReading]):
    """Validates a `JointReading`, and normalizes its quaternion. A hinge's angle stays unwrapped."""

    reading_class = JointReading

    def __init__(self, spec: ModelRigSpec) -> None:
        super().__init__(spec)
        self._low_deg, self._high_deg = np.transpose([joint.range_deg for joint in spec.joints])
        self._joints_deg: list[float] | None = None
        self._goals_deg = np.array([joint.home_deg for joint in spec.joints])
        self._first_moves: list[tuple[np.ndarray, np.ndarray]] = []

    def check_units(self, reading: JointReading, elapsed_s: float, is_reset: bool) -> None:
        """Also raise RigFault if a joint is far outside its range, or the first moves reveal radians."""
        super().check_units(reading, elapsed_s, is_reset)
        if error := self._find_range_error(reading.joints_deg) or (not is_reset and self._find_response_error(reading)):
            raise self._make_fault(error)

    def limit_goals(self, goals_deg: list[float]) -> np.ndarray:
        """Also keep each goal within `max_step_deg` of its last measured joint angle."""
        if self._joints_deg is None:
            raise UserError("Call reset before the first move: goals_deg is limited relative to the measured joints.")
        self._goals_deg = np.array(limit_streamed_goals(self._spec, goals_deg, self._joints_deg))
        return self._goals_deg.copy()

    def _validate_measurements(self, reading: JointReading, duration_s: float) -> JointReading:
        spec = self._spec
        joints_deg, pose = (np.array(values, float, ndmin=1) for values in (reading.joints_deg, reading.object_pose))
        if joints_deg.shape != (len(spec.joints),):
            raise self._make_fault(
                f"joints_deg of shape {joints_deg.shape}, not ({len(spec.joints)},): "
                f"one angle for each of {spec.joint_names}"
            )
        if pose.shape != (spec.object.pose_size,):
            fields = "angle_deg" if spec.object.is_hinged else "x_mm, y_mm, z_mm, qw, qx, qy, qz"
            raise self._make_fault(f"an object_pose of shape {pose.shape}, not ({spec.object.pose_size},): [{fields}]")
        check_finite(joints_deg, "value in joints_deg", duration_s)
        self._joints_deg = joints_deg.tolist()
        check_finite(pose, "value in object_pose", duration_s)
        if not spec.object.is_hinged:
            if abs((norm := np.linalg.norm(pose[3:])) - 1) > QUATERNION_NORM_TOLERANCE:
                raise self._make_fault(
                    f"the quaternion {format_values(pose[3:])} of norm {norm:.3g} in object_pose[3:]. "
                    "Return a unit quaternion [qw, qx, qy, qz]"
                )
            pose[3:] /= norm
        return JointReading(joints_deg, pose, duration_s)

    def _find_home_pose_error(self, reading: JointReading) -> str | None:
        home_deg = np.array([joint.home_deg for joint in self._spec.joints])
        if error := find_angle_error("joints_deg", reading.joints_deg, home_deg):
            return error
        if (errors_deg := np.abs(reading.joints_deg - home_deg)).max() > ANGLE_TOLERANCE_DEG:
            index = int(errors_deg.argmax())
            return (
                f"{reading.joints_deg[index]:.4g} for the joint {self._spec.joint_names[index]!r} after a reset, but "
                f"its home_deg is {home_deg[index]:g}. Move to the home angles in reset, and return degrees in the "
                "order of the rig file's joints, with the model's signs and zeros"
            )
        if self._spec.object.is_hinged:
            return None
        return _find_position_error(self._spec, reading.object_pose[:3]) or _find_order_error(reading.object_pose[3:])

    def _get_max_duration_s(self, is_reset: bool) -> float:
        return self._spec.motion.home_timeout_s if is_reset else self._spec.control_period_s

    def _find_range_error(self, joints_deg: np.ndarray) -> str | None:
        excess_deg = np.maximum(self._low_deg - joints_deg, joints_deg - self._high_deg)
        if excess_deg.max() <= ANGLE_TOLERANCE_DEG:
            return None
        joint = self._spec.joints[index := int(excess_deg.argmax())]
        return (
            f"{joints_deg[index]:.4g} for the joint {joint.name!r}, which is {excess_deg[index]:.0f} degrees outside "
            f"its range_deg {list(joint.range_deg)}. Check the joint, and the driver's order, signs and zeros"
        )

    def _find_response_error(self, reading: JointReading) -> str | None:
        """Detect radians by the size of the first moves, since a home pose near zero looks alike in both units."""
        if len(self._first_moves) == RESPONSE_CHECK_COUNT:
            return None
        self._first_moves.append((self._goals_deg, reading.joints_deg))
        if len(self._first_moves) < RESPONSE_CHECK_COUNT:
            return None
        goal_deviation_deg, joint_deviation = np.std(self._first_moves, axis=0).mean(axis=1)
        min_ratio, max_ratio = RADIAN_RESPONSE_RANGE
        if goal_deviation_deg < MIN_GOAL_DEVIATION_DEG or not (
            min_ratio < math.degrees(joint_deviation) / goal_deviation_deg < max_ratio
        ):
            return None
        return (
            f"joints_deg with a standard deviation of {joint_deviation:.2g} over the first {RESPONSE_CHECK_COUNT} "
            f"moves, whose goals had {goal_deviation_deg:.2g} degrees. They are probably in radians: return degrees"
        )


def _find_position_error(spec: ModelRigSpec, position: np.ndarray) -> str | None:
    if np.linalg.norm(position) > MAX_POSITION_M:
        return None
    rest_position_mm = 1000 * mujoco.MjModel.from_xml_string(spec.mjcf).body(spec.object.body).pos
    if np.linalg.norm(rest_position_mm) < MIN_REST_DISTANCE_MM:
        return None
    return (
        f"the object position {format_values(position)}, where the model's object rests at "
        f"{format_values(rest_position_mm)} mm. It is probably in meters: return millimeters"
    )


def _find_order_error(quaternion: np.ndarray) -> str | None:
    """Describe the error if the object stands on an edge, but would be upright with the scalar part last."""
    if np.abs(_compute_vertical(quaternion)).max() > UPRIGHT_COSINE:
        return None
    if _compute_vertical(np.roll(quaternion, 1))[2] < UPRIGHT_COSINE:
        return None
    return (
        f"the quaternion {format_values(quaternion)}, with which the object stands on an edge after a reset. "
        "It is probably [qx, qy, qz, qw]: return [qw, qx, qy, qz]"
    )


def _compute_vertical(quaternion: np.ndarray) -> np.ndarray:
    """Return the world's +z axis in the frame of a body with the orientation `quaternion`."""
    matrix = np.zeros(9)
    mujoco.mju_quat2Mat(matrix, quaternion)
    return matrix[6:]
