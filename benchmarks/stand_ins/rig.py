"""A rig driver that simulates a `SurrogateBuild` in Pymunk, whose units here are millimeters, kilograms and seconds."""

import cmath
import math
from dataclasses import dataclass

import numpy as np
import pymunk

from griplab.components.rig.gripper_spec import GripperSpec
from griplab.components.rig.protocol import Reading

from .builds import LinkParameters, SurrogateBuild

TIMESTEP_S = 0.005
STEPS_PER_POLL = 4
NEWTON, NEWTON_METER = 1e3, 1e6
"""In simulation units."""
TICK_RAD = math.radians(300 / 1023)


def parse_build_number(name: str) -> int:
    """Return the number at the end of `name`, such as 4 for "stand-in-4", "other-4" or "4"."""
    return int(name.rpartition("-")[2])


@dataclass
class DelayedCommand:
    """Goal positions that reach the servos after `remaining_delay_s`."""

    remaining_delay_s: float
    goals_rad: list[float]


class ActuatedLink:
    """A link and its position-controlled servo, whose setpoint ramps to the latest goal at the servo's speed."""

    def __init__(
        self, space: pymunk.Space, parent: pymunk.Body, parameters: LinkParameters, friction: float, group: int
    ) -> None:
        self.parameters, self.servo, self.parent = parameters, parameters.servo, parent
        self.body = pymunk.Body(0.02, self.servo.inertia_kgm2 * NEWTON_METER)
        length_mm, (root_mm, tip_mm) = parameters.length_mm, parameters.half_widths_mm
        shapes = [
            pymunk.Poly(self.body, [(0, -root_mm), (length_mm, -tip_mm), (length_mm, tip_mm), (0, root_mm)]),
            pymunk.Circle(self.body, tip_mm, (length_mm, 0)),
            pymunk.Circle(self.body, root_mm),
        ]
        for shape in shapes:
            shape.friction, shape.filter = friction, pymunk.ShapeFilter(group=group)
        self.gear_friction = pymunk.SimpleMotor(parent, self.body, 0)
        back_emf = pymunk.DampedRotarySpring(parent, self.body, 0, 0, self.servo.damping_nms_per_rad * NEWTON_METER)
        space.add(self.body, *shapes, self.gear_friction, back_emf)
        self.setpoint_rad = self.goal_rad = 0.0

    @property
    def encoder_rad(self) -> float:
        """The joint angle that the servo reports."""
        return self.body.angle - self.parent.angle - self.servo.zero_offset_rad

    def step_controller(self) -> float:
        """Advance the setpoint and the gear friction by one timestep. Return the motor torque in simulation units."""
        servo, max_delta_rad = self.servo, self.servo.speed_rad_s * TIMESTEP_S
        self.setpoint_rad += min(max(self.goal_rad - self.setpoint_rad, -max_delta_rad), max_delta_rad)
        commanded_nm = servo.stiffness_nm_per_rad * (self.setpoint_rad - self.encoder_rad)
        torque_nm = min(max(commanded_nm, -servo.max_torque_nm), servo.max_torque_nm)
        self.gear_friction.max_force = (servo.friction_nm + servo.friction_per_load * abs(torque_nm)) * NEWTON_METER
        return torque_nm * NEWTON_METER


class SurrogateRig:
    """Simulates the build whose number ends `spec.name`. If the name contains "other", the valve has three arms."""

    def __init__(self, spec: GripperSpec) -> None:
        self.spec, self.rng = spec, np.random.default_rng(0)
        self.build = build = SurrogateBuild(spec, parse_build_number(spec.name), has_three_arms="other" in spec.name)
        self.space = space = pymunk.Space()
        space.iterations, space.collision_slop = 30, 0.02
        friction = math.sqrt(build.contact_friction)  # Pymunk multiplies the coefficients of the two shapes.
        self.fingers = []
        for group, (base_mm, link_parameters) in enumerate(zip(build.bases_mm, build.fingers, strict=True), 1):
            parent, anchor_mm, finger = space.static_body, (base_mm.real, base_mm.imag), []
            for parameters in link_parameters:
                link = ActuatedLink(space, parent, parameters, friction, group)
                finger.append(link)
                space.add(pymunk.PivotJoint(parent, link.body, anchor_mm, (0, 0)))
                parent, anchor_mm = link.body, (parameters.length_mm, 0)
            self.fingers.append(finger)
        self.links = [link for finger in self.fingers for link in finger]
        self.home_rad = [math.radians(joint.home_deg) for joint in spec.joints]
        self._pending_commands: list[DelayedCommand] = []
        self._add_object(friction)
        self._set_state(self.home_rad, 0)

    def reset(self, seed=None) -> Reading:
        """Move to the home pose. A `seed` reseeds the marker noise and sets a valve to a random angle."""
        motion = self.spec.motion
        travel_s = self._move_to(self.home_rad, motion.home_timeout_s)
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        if not self.spec.object.is_hinged:
            self._set_state(np.radians(self.spec.spread_deg), 0)
            self._send_goals(self.home_rad)
        elif seed is not None:
            self._set_state(self.home_rad, self.rng.uniform(-math.pi, math.pi))
        return self._settle_and_read(motion.home_rest_s, travel_s)

    def move(self, goals_deg, meanwhile=lambda: None) -> Reading:
        """Call `meanwhile`, move to `goals_deg` [joints], and read the markers after settling."""
        meanwhile()
        motion = self.spec.motion
        travel_s = self._move_to(np.radians(goals_deg).tolist(), motion.timeout_s)
        return self._settle_and_read(motion.settle_s, travel_s)

    def health(self):
        return {}

    def close(self):
        pass

    def _add_object(self, friction):
        build, ground = self.build, self.space.static_body
        center_mm = (build.center_mm.real, build.center_mm.imag)
        self.object_body = body = pymunk.Body(0.04, 75 if self.spec.object.is_hinged else 17)
        shapes = [pymunk.Poly(body, [(point.real, point.imag) for point in polygon]) for polygon in build.polygons_mm]
        for shape in shapes:
            shape.friction = friction
        self.rotational_friction = pymunk.SimpleMotor(ground, body, 0)
        pivot = pymunk.PivotJoint(ground, body, center_mm, (0, 0))
        if self.spec.object.is_hinged:
            springs = [pymunk.DampedRotarySpring(ground, body, 0, 0, 0.002 * NEWTON_METER)]
        else:
            # A force-limited pivot without position correction models Coulomb friction with the floor.
            pivot.max_bias, pivot.max_force = 0, build.floor_friction_n * NEWTON
            self.rotational_friction.max_force = build.floor_friction_n * NEWTON * 15
            springs = [
                pymunk.DampedSpring(ground, body, center_mm, (0, 0), 0, build.tether_n_per_m, 0.5),
                pymunk.DampedRotarySpring(ground, body, 0, 0.002 * NEWTON_METER, 0.0005 * NEWTON_METER),
            ]
        self.space.add(body, *shapes, self.rotational_friction, pivot, *springs)

    def _set_state(self, servos_rad, object_rad):
        """Set all bodies to rest at the specified angles, and discard pending commands."""
        servo_angles, poses = iter(servos_rad), [(self.object_body, self.build.center_mm, object_rad)]
        for origin_mm, finger in zip(self.build.bases_mm, self.fingers, strict=True):
            heading_rad = 0.0
            for link in finger:
                link.setpoint_rad = link.goal_rad = float(next(servo_angles))
                heading_rad += link.goal_rad + link.servo.zero_offset_rad
                poses.append((link.body, origin_mm, heading_rad))
                origin_mm += cmath.rect(link.parameters.length_mm, heading_rad)
        for body, position_mm, angle_rad in poses:
            body.position, body.angle = (position_mm.real, position_mm.imag), angle_rad
            body.velocity, body.angular_velocity = (0, 0), 0
        self._pending_commands.clear()

    def _send_goals(self, goals_rad):
        quantized_rad = [round(goal_rad / TICK_RAD) * TICK_RAD for goal_rad in goals_rad]
        self._pending_commands.append(DelayedCommand(self.build.delay_s, quantized_rad))

    def _move_to(self, goals_rad, timeout_s):
        """Move until within tolerance of `goals_rad` or until `timeout_s`, then hold. Return the elapsed seconds."""
        self._send_goals(goals_rad)
        tolerance_rad, poll_count = math.radians(self.spec.motion.tolerance_deg), 0
        while poll_count < round(timeout_s / (TIMESTEP_S * STEPS_PER_POLL)):
            self._step_physics(STEPS_PER_POLL)
            poll_count += 1
            errors_rad = (abs(link.encoder_rad - goal) for link, goal in zip(self.links, goals_rad, strict=True))
            if max(errors_rad) < tolerance_rad:
                break
        self._send_goals([link.encoder_rad for link in self.links])
        return poll_count * TIMESTEP_S * STEPS_PER_POLL

    def _step_physics(self, step_count):
        build = self.build
        if self.spec.object.is_hinged:
            ripple = (build.hinge_ripple * cmath.rect(1, self.object_body.angle)).real
            self.rotational_friction.max_force = build.hinge_friction_nm * (1 + ripple) * NEWTON_METER
        for _ in range(step_count):
            self._deliver_commands()
            for finger in self.fingers:
                reaction_torque = 0.0
                for link in reversed(finger):
                    torque = link.step_controller()
                    link.body.torque, reaction_torque = torque - reaction_torque, torque
            self.space.step(TIMESTEP_S)

    def _deliver_commands(self):
        for command in self._pending_commands:
            command.remaining_delay_s -= TIMESTEP_S
        while self._pending_commands and self._pending_commands[0].remaining_delay_s < 0:
            for link, goal_rad in zip(self.links, self._pending_commands.pop(0).goals_rad, strict=True):
                link.goal_rad, link.setpoint_rad = goal_rad, link.encoder_rad

    def _settle_and_read(self, settle_s, travel_s):
        """Simulate `settle_s` seconds, and return the marker poses with camera distortion and noise."""
        self._step_physics(round(settle_s / TIMESTEP_S))
        build = self.build
        mounts = [(link.body, link.parameters.marker_mm, link.parameters.marker_rad) for link in self.links]
        positions_mm, angles_rad = list(build.bases_mm), [0.0] * len(build.bases_mm)
        for body, marker_mm, marker_rad in (*mounts, (self.object_body, build.marker_mm, build.marker_rad)):
            positions_mm.append(complex(*body.position) + marker_mm * cmath.rect(1, body.angle))
            angles_rad.append(body.angle + marker_rad)
        observed_mm = np.array(positions_mm)
        observed_mm *= build.camera_scale * (1 + build.radial_distortion_per_mm2 * np.abs(observed_mm - 50j) ** 2)
        markers = np.column_stack([observed_mm.real, observed_mm.imag, np.degrees(angles_rad)])
        markers += self.rng.normal(0, build.marker_noise_std, markers.shape)
        markers[:, 2] = (markers[:, 2] + 180) % 360 - 180
        return Reading(markers, travel_s + settle_s)
