"""The gripper's planar MuJoCo model (MJCF), and its moves from rest to rest."""

import cmath
import math
from collections.abc import Sequence

import mujoco
import numpy as np

from ..angles import wrap_deg
from ..simulation.simulator import ServoSimulator
from .gripper_spec import Finger, GripperSpec, Joint
from .objects import Corners
from .servo_models import PERIOD_S, SERVO_MODELS

TIMESTEPS_S = {1: 0.004, 2: 0.01}
"""Integration step by twin version. The motors of version 2 are slow enough for the longer step."""
HALF_HEIGHT_M = 0.03
"""The object is taller than the fingers, so that contact forces are horizontal."""


def build_mjcf(spec: GripperSpec) -> str:
    """Return the MJCF document of `spec`, in SI units."""
    timestep_s = TIMESTEPS_S[spec.twin.version]
    stiff_solref = f'"{2 * timestep_s} 1"'  # The stiffest constraint that MuJoCo integrates stably.
    servos = "".join(
        f'<position joint="servo{joint.id}" kp="{spec.get_motor(joint).stiffness_nm_per_rad}" forcerange="-1 1"/>'
        for joint in spec.joints
    )
    geoms, meshes = zip(*(_build_piece_xml(spec, *piece) for piece in enumerate(spec.object.pieces_mm)), strict=True)
    fingers = "".join(_build_finger_xml(finger, spec) for finger in spec.fingers)
    return f"""
    <mujoco>
      <option timestep="{timestep_s}" gravity="0 0 0" integrator="implicitfast" cone="elliptic"/>
      <default>
        <geom friction="{spec.twin.contact_friction} 0 0" solref={stiff_solref} solimp="0.95 0.99 0.001"/>
        <joint axis="0 0 1" solreffriction={stiff_solref} solimpfriction="0.99 0.999 0.001" solreflimit={stiff_solref}/>
      </default>
      <asset>{"".join(meshes)}</asset>
      <worldbody>{fingers}{_build_object_xml(spec, "".join(geoms))}</worldbody>
      <actuator>{servos}</actuator>
    </mujoco>"""


def _build_finger_xml(finger: Finger, spec: GripperSpec) -> str:
    position, marker_position = (f"{x_mm / 1000} {y_mm / 1000} 0" for x_mm, y_mm in (finger.base_mm, finger.marker_mm))
    xml = f'<site name="marker{finger.base_marker}" pos="{marker_position}"/>'
    for joint, width_mm in zip(finger.joints, finger.widths_mm, strict=True):
        xml += f'<body pos="{position}" euler="0 0 {spec.get_motor(joint).zero_deg}">'
        xml += _build_link_xml(joint, width_mm, spec)
        position = f"{joint.link_mm / 1000} 0 0"
    return xml + "</body>" * len(finger.joints)


def _build_link_xml(joint: Joint, width_mm: float, spec: GripperSpec) -> str:
    motor, backlash_deg = spec.get_motor(joint), spec.twin.backlash_deg
    backlash_joint = f'<joint range="{-backlash_deg / 2} {backlash_deg / 2}" damping="0.001" armature="2e-5"/>'
    return f"""
      <joint name="servo{joint.id}" damping="{motor.back_emf_nms_per_rad}" armature="{motor.inertia_kgm2}"
             frictionloss="{motor.friction_nm}"/>
      {backlash_joint if backlash_deg else ""}
      <geom type="capsule" fromto="0 0 0 {joint.link_mm / 1000} 0 0" size="{width_mm / 2000}" mass="0.02"/>
      <site name="marker{joint.marker.id}" pos="{joint.marker.along_mm / 1000} {joint.marker.across_mm / 1000} 0"/>"""


def _build_object_xml(spec: GripperSpec, geoms: str) -> str:
    rig_object, twin = spec.object, spec.twin
    if rig_object.is_hinged:
        resistance = f'frictionloss="{twin.valve_friction_nm}" damping="{twin.valve_damping_nms_per_rad}"'
        joints = f'<joint name="object" {resistance} armature="5e-5"/>'
    else:
        slide = f'type="slide" stiffness="{twin.tether_n_per_m}" frictionloss="{twin.cube_friction_n}" damping="0.5"'
        twist_friction_nm = twin.cube_friction_n * rig_object.radius_mm / 1000 / math.sqrt(8)
        joints = f"""
          <joint name="object" axis="1 0 0" {slide}/>
          <joint axis="0 1 0" {slide}/>
          <joint stiffness="{twin.tether_nm_per_rad}" frictionloss="{twist_friction_nm}" damping="0.0005"/>"""
    x_m, y_m = (
        (center + shift) / 1000 for center, shift in zip(rig_object.centre_mm, twin.object_shift_mm, strict=True)
    )
    # MuJoCo would lay out the data of a symmetric object differently, and a batch needs one common layout.
    return f"""
      <body name="object" simple="false" pos="{x_m} {y_m} 0">
        {joints}
        <frame euler="0 0 {twin.object_turn_deg}">{geoms}</frame>
        <site name="marker{rig_object.marker}"/>
      </body>"""


def _build_piece_xml(spec: GripperSpec, index: int, corners_mm: Corners) -> tuple[str, str]:
    """Return the geom and the mesh asset of a convex piece. A rectangle is a box, whose contacts are exact and fast."""
    mass_kg = 0.01 if spec.object.is_hinged else 0.04 / len(spec.object.pieces_mm)
    corners_m = [corner / 1000 for corner in corners_mm]
    if len(corners_m) != 4:
        vertices = " ".join(
            f"{corner.real} {corner.imag} {z}" for corner in corners_m for z in (-HALF_HEIGHT_M, HALF_HEIGHT_M)
        )
        geom = f'<geom type="mesh" mesh="piece{index}" mass="{mass_kg}"/>'
        return geom, f'<mesh name="piece{index}" vertex="{vertices}"/>'
    center, along, across = sum(corners_m) / 4, corners_m[1] - corners_m[0], corners_m[2] - corners_m[1]
    placement = f'pos="{center.real} {center.imag} 0" euler="0 0 {math.degrees(cmath.phase(along))}"'
    return (
        f'<geom type="box" {placement} size="{abs(along) / 2} {abs(across) / 2} {HALF_HEIGHT_M}" mass="{mass_kg}"/>',
        "",
    )


class PlanarSimulator(ServoSimulator):
    """Noise-free gripper dynamics. Set `goals_deg`, `speeds_deg_s` and the torque limits, then call `advance`.

    Args:
        specs: One rig, or a sequence of rigs, which adds a leading batch dimension to every array. The rigs may differ
            in dimensions and physical parameters; everything else comes from the first.
        copies: Number of simulations per rig in a sequence.
    """

    def __init__(self, specs: GripperSpec | Sequence[GripperSpec], copies: int = 1) -> None:
        rigs = [specs] if isinstance(specs, GripperSpec) else specs
        self.spec = spec = rigs[0]
        models = [mujoco.MjModel.from_xml_string(build_mjcf(rig)) for rig in rigs]
        motors = [[rig.get_motor(joint) for joint in rig.joints] for rig in rigs]
        super().__init__(
            models,
            None if isinstance(specs, GripperSpec) else copies,
            [f"servo{joint.id}" for joint in spec.joints],
            period_s=PERIOD_S,
            delays_s=np.array([[motor.delay_s for motor in row] for row in motors]),
            stall_torques_nm=np.array([[motor.stall_torque_nm for motor in row] for row in motors]),
            speed_factors=np.array([[motor.speed_factor for motor in row] for row in motors]),
        )
        self._sites_m, self._rotations = self._bind("site_xpos"), self._bind("site_xmat")
        self._object_index = self.model.joint("object").qposadr[0]
        self._marker_sites = [self.model.site(f"marker{id_}").id for id_ in spec.marker_ids]
        self._offsets_deg = np.array([joint.offset_deg for joint in spec.joints])
        self._ticks_deg = np.array([SERVO_MODELS[joint.servo].deg_per_tick for joint in spec.joints])
        self.zeros_deg = self._repeat_per_copy([[motor.zero_deg for motor in row] for row in motors])
        self._object_start_m = self._repeat_per_copy([model.body("object").pos[:2] for model in models])

        self.home_deg = np.array([joint.home_deg for joint in spec.joints])
        self.speeds_deg_s[:] = spec.motion.speed_deg_s
        self.set_torque_limits(np.array([[rig.motion.torque_fraction] for rig in rigs]))
        self.set_state(self.home_deg)

    def set_state(self, servos_deg: np.ndarray, object_pose: np.ndarray | None = None) -> None:
        """Set the joint angles and the object's pose, with zero velocity.

        Args:
            servos_deg: [..., joints].
            object_pose: [..., 3], x_mm, y_mm and angle_deg. A hinge uses only the angle. None is the rest pose.
        """
        self.reset_servos(servos_deg)
        if object_pose is not None:
            shift_m = object_pose[..., :2] / 1000 - self._object_start_m
            pose = np.concatenate([shift_m, np.radians(object_pose[..., 2:])], axis=-1)
            self._qpos[..., self._object_index :] = pose[..., self.spec.object.free_columns]

    def reset_tethered_object(self) -> None:
        """Approximate the tether pulling the object past a finger, which a planar model cannot simulate.

        The object is set to its rest pose with the fingers spread. They close on it over the next few periods.
        """
        self.set_state(np.array(self.spec.spread_deg))
        self.goals_deg[:] = self.home_deg

    def move_to(
        self, goals_deg: np.ndarray, timeout_s: float, wait_s: float, active: np.ndarray | bool = True
    ) -> np.ndarray:
        """Move until every servo is within tolerance of its goal, then hold the position.

        Args:
            goals_deg: [..., joints], rounded to servo ticks.
            timeout_s: Time after which the servos hold their position even if they have not arrived.
            wait_s: Settling time after the move.
            active: Boolean mask [...] of the simulations to run.

        Returns:
            The simulated time [...] in seconds, including `wait_s`.
        """
        self.goals_deg[:] = goals_deg = self.quantize_to_ticks(goals_deg)
        max_periods, wait_periods = max(1, round(timeout_s / PERIOD_S)), round(wait_s / PERIOD_S)
        tolerance_deg, end_periods = self.spec.motion.tolerance_deg, np.full(self._qpos.shape[:-1], max_periods)
        # No servo can arrive before its set point is near the goal, so arrival checks start there.
        distances_deg = np.abs(goals_deg - self.get_servos_deg()) - 2 * tolerance_deg
        earliest_arrival = (distances_deg / (self.speeds_deg_s * self._speed_factors * PERIOD_S)).max(axis=-1).min()
        period, end_periods = (
            int(np.clip(earliest_arrival, 1, max_periods)),
            np.where(active, end_periods, -wait_periods),
        )
        self.advance(period, np.flatnonzero(end_periods > 0))
        while True:
            servos_deg = self.get_servos_deg()
            has_arrived = np.abs(servos_deg - goals_deg).max(axis=-1) < tolerance_deg
            end_periods = np.where(has_arrived, np.minimum(end_periods, period), end_periods)
            if (is_stopping := (end_periods == period)[..., None]).any():
                np.copyto(self.goals_deg, self.quantize_to_ticks(servos_deg), where=is_stopping)
                # The set point may be far ahead of a blocked link.
                np.copyto(self._set_points_rad[0], np.radians(self.goals_deg), where=is_stopping)
            if not len(running := np.flatnonzero(period < end_periods + wait_periods)):
                return (end_periods + wait_periods) * PERIOD_S
            self.advance(1, running)
            period += 1

    def quantize_to_ticks(self, angles_deg: np.ndarray) -> np.ndarray:
        """Round `angles_deg` [..., joints] to each servo's encoder resolution."""
        return np.round((angles_deg - self._offsets_deg) / self._ticks_deg) * self._ticks_deg + self._offsets_deg

    def get_loads(self) -> np.ndarray:
        """Return the torques [..., joints] as fractions of nominal stall torque, positive counterclockwise."""
        return self._forces_nm / [SERVO_MODELS[joint.servo].stall_torque_nm for joint in self.spec.joints]

    def get_markers(self) -> np.ndarray:
        """Return the noise-free x_mm, y_mm and angle_deg of each marker, [..., markers, 3]."""
        self._batch.forward(stage=mujoco.mjtStage.mjSTAGE_POS.value)
        rotations = self._rotations[..., self._marker_sites, :]
        angles_deg = wrap_deg(np.degrees(np.arctan2(rotations[..., 3:4], rotations[..., :1])))
        return np.concatenate([self._sites_m[..., self._marker_sites, :2] * 1000, angles_deg], axis=-1)
