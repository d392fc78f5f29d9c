"""The true physical parameters of each surrogate rig, which deviate randomly from its rig file.

The build number seeds all errors, so reordering any random draw changes every build. Points are complex: x + iy.
"""

import cmath
import math
from dataclasses import dataclass

import numpy as np

from griplab.components.rig.gripper_spec import GripperSpec, Joint

STALL_TORQUE_NM = 0.39


@dataclass(frozen=True)
class ServoParameters:
    """The dynamics and the zero offset of one servo."""

    stiffness_nm_per_rad: float
    max_torque_nm: float
    damping_nms_per_rad: float
    friction_nm: float
    friction_per_load: float
    """The additional gear friction per unit of motor torque."""
    inertia_kgm2: float
    speed_rad_s: float
    zero_offset_rad: float


@dataclass(frozen=True)
class LinkParameters:
    """The geometry of one link, its marker's pose in the link frame, and its servo."""

    length_mm: float
    half_widths_mm: tuple[float, float]
    """At the joint and at the tip."""
    marker_mm: complex
    marker_rad: float
    servo: ServoParameters


class SurrogateBuild:
    """The parameters of one surrogate rig. Offsets are uniform, and scale factors are log-uniform.

    Args:
        spec: The nominal rig.
        number: The seed. Even builds have stiff servos, and odd builds have compliant, high-friction servos.
        has_three_arms: Use a three-armed valve, regardless of `spec`.
    """

    def __init__(self, spec: GripperSpec, number: int, has_three_arms: bool = False) -> None:
        self._rng, self._motion = np.random.default_rng([2027, number]), spec.motion
        self.has_high_friction = number % 2 == 1
        self.bases_mm = [complex(*finger.base_mm) + self._sample_offset_2d(0.7) for finger in spec.fingers]
        self.fingers = [
            [self._sample_link(joint, finger.width_mm, joint is finger.joints[-1]) for joint in finger.joints]
            for finger in spec.fingers
        ]
        self.contact_friction = 0.6 * self._sample_scale(2)
        self.camera_scale = 1 + self._sample_offset(0.01)
        self.radial_distortion_per_mm2 = self._sample_offset(3e-7)
        self.marker_noise_std = 0.3 * (1 + self._sample_offset(0.5))
        """In millimeters for positions, and in degrees for angles."""
        self.delay_s = self._rng.uniform(0, 0.04)

        object_spec = spec.object
        self.center_mm = complex(*object_spec.centre_mm) + self._sample_offset_2d(3)
        self.marker_mm = self._sample_offset_2d(1)
        self.marker_rad = math.radians(self._sample_offset(4))
        self.hinge_friction_nm = 0.005 * self._sample_scale(2.5)
        self.hinge_ripple = cmath.rect(self._rng.uniform(0, 0.4), self._sample_offset(math.pi))
        """The relative amplitude and the phase of the hinge friction's variation over one revolution."""
        self.floor_friction_n = 0.1 * self._sample_scale(2)
        self.tether_n_per_m = 5 * self._sample_scale(1.3)
        if object_spec.kind == "cube":
            half_side_mm = object_spec.side_mm / 2 + self._sample_offset(1)
            self.polygons_mm = [[half_side_mm * corner for corner in (-1 - 1j, 1 - 1j, 1 + 1j, -1 + 1j)]]
        else:
            arm_count = 3 if has_three_arms else object_spec.arms
            length_mm = object_spec.arm_length_mm + self._sample_offset(2)
            half_width_mm = object_spec.arm_width_mm / 2 + self._sample_offset(1.5)
            self.polygons_mm = [
                _build_arm_polygon(length_mm + self._sample_offset(0.5), half_width_mm, math.tau * index / arm_count)
                for index in range(arm_count)
            ]

    @property
    def torque_margin(self) -> float:
        """The weakest servo's net torque at half speed, divided by the hinge friction. The nominal rig has 6."""
        servos = [link.servo for finger in self.fingers for link in finger]
        net_torques_nm = (
            servo.max_torque_nm - servo.friction_nm - servo.damping_nms_per_rad * servo.speed_rad_s / 2
            for servo in servos
        )
        return min(net_torques_nm) / self.hinge_friction_nm

    def _sample_link(self, joint: Joint, width_mm: float, is_distal: bool) -> LinkParameters:
        half_width_mm = width_mm / 2 + self._sample_offset(1.5)
        return LinkParameters(
            length_mm=joint.link_mm + self._sample_offset(3 if is_distal else 1.5),
            half_widths_mm=(half_width_mm, half_width_mm * (0.75 if is_distal else 1)),
            marker_mm=complex(joint.marker.along_mm, joint.marker.across_mm) + self._sample_offset_2d(1),
            marker_rad=math.radians(self._sample_offset(2)),
            servo=self._sample_servo(),
        )

    def _sample_servo(self) -> ServoParameters:
        uniform, torque_limit_nm = self._rng.uniform, self._motion.torque_fraction * STALL_TORQUE_NM
        return ServoParameters(
            stiffness_nm_per_rad=uniform(0.36, 0.54) if self.has_high_friction else uniform(1.5, 2.5),
            max_torque_nm=torque_limit_nm * (uniform(0.98, 1.22) if self.has_high_friction else uniform(0.7, 1.3)),
            damping_nms_per_rad=uniform(0.011, 0.021) if self.has_high_friction else uniform(0.01, 0.02),
            friction_nm=uniform(0.012, 0.020) if self.has_high_friction else uniform(0.001, 0.003),
            friction_per_load=uniform(0, 0.05),
            inertia_kgm2=uniform(0.0009, 0.0012) if self.has_high_friction else 0.0003,
            speed_rad_s=math.radians(self._motion.speed_deg_s) * uniform(0.78, 1.02),
            zero_offset_rad=math.radians(self._sample_offset(2.5)),
        )

    def _sample_offset(self, bound: float) -> float:
        return self._rng.uniform(-bound, bound)

    def _sample_offset_2d(self, bound_mm: float) -> complex:
        return complex(self._sample_offset(bound_mm), self._sample_offset(bound_mm))

    def _sample_scale(self, max_factor: float) -> float:
        return max_factor ** self._sample_offset(1)


def _build_arm_polygon(length_mm: float, half_width_mm: float, heading_rad: float) -> list[complex]:
    corners = (-1j * half_width_mm, length_mm - 1j * half_width_mm, length_mm + 1j * half_width_mm, 1j * half_width_mm)
    return [corner * cmath.rect(1, heading_rad) for corner in corners]
