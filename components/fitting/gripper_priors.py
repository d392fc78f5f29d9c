"""The parameters of a planar gripper that system identification adjusts, with their typical build tolerances."""

from dataclasses import asdict

from ..rig.gripper_spec import GripperSpec
from .priors import KeyPath, ParameterPrior

SHARED_SERVO_LOG_STDS = {
    "stall_torque_nm": 0.3,
    "stiffness_nm_per_rad": 1.0,
    "back_emf_nms_per_rad": 0.5,
    "friction_nm": 1.0,
    "inertia_kgm2": 0.7,
    "speed_factor": 0.15,
}
"""Each of these four tables holds the standard deviations of log-normal factors, by parameter name."""
PER_SERVO_LOG_STDS = {"stall_torque_nm": 0.15, "back_emf_nms_per_rad": 0.2, "friction_nm": 0.2, "speed_factor": 0.1}
HINGE_LOG_STDS = {"valve_friction_nm": 0.7, "valve_damping_nms_per_rad": 0.7}
TETHER_LOG_STDS = {"cube_friction_n": 0.7, "tether_n_per_m": 0.5, "tether_nm_per_rad": 0.7}


def expand_twin_parameters(rig: GripperSpec) -> GripperSpec:
    """Return the version 2 twin of `rig`, with all identifiable parameters explicit and no declared symmetry."""
    rig_values = rig.as_twin().model_dump(mode="json", exclude={"symmetry"})
    servos = {joint.id: asdict(rig.get_motor(joint)) for joint in rig.joints}
    rig_values["twin"] |= {"version": 2, "servos": servos, "servo_strength": {}, "object_shift_mm": (0, 0)}
    for entry, finger in zip(rig_values["fingers"], rig.fingers, strict=True):
        entry |= {"tip_width_mm": finger.widths_mm[-1], "base_marker_mm": finger.marker_mm}
    return GripperSpec.model_validate(rig_values)


def list_geometry_priors(rig: GripperSpec) -> list[ParameterPrior]:
    """Return the priors of the parameters that static marker poses identify."""
    priors = []
    for index, finger in enumerate(rig.fingers):
        finger_path: KeyPath = ("fingers", index)
        priors += [
            ParameterPrior(f"finger {index + 1} base {axis}", ((*finger_path, "base_mm", column),), 3)
            for column, axis in enumerate("xy")
        ]
        for link_index, joint in enumerate(finger.joints):
            marker, name = ((*finger_path, "joints", link_index, "marker"),), f"marker {joint.marker.id}"
            priors.append(ParameterPrior(f"{name} distance from its joint", marker, 5, "marker radius"))
            if link_index < len(finger.joints) - 1:
                priors.append(ParameterPrior(f"{name} direction", marker, 5, "marker heading"))
                priors.append(
                    ParameterPrior(
                        f"servo {joint.id} link length", ((*finger_path, "joints", link_index, "link_mm"),), 5, "size"
                    )
                )
    return priors


def list_dynamics_priors(rig: GripperSpec) -> list[ParameterPrior]:
    """Return the priors of the servo and contact parameters. Checkpoints depend on their order."""
    return [*_list_servo_priors(rig), *list_contact_priors(rig)]


def list_contact_priors(rig: GripperSpec) -> list[ParameterPrior]:
    """Return the priors of the parameters that only contacts with the object identify."""
    return [*_list_fingertip_priors(rig), *_list_object_priors(rig)]


def list_confounded_pairs(rig: GripperSpec) -> list[tuple[str, str]]:
    """Return the names of each fingertip's marker direction and servo zero. Free motion identifies only their sum."""
    return [
        (f"finger {finger_number} tip marker direction", f"servo {finger.joints[-1].id} zero_deg")
        for finger_number, finger in enumerate(rig.fingers, 1)
    ]


def _list_servo_priors(rig: GripperSpec) -> list[ParameterPrior]:
    def get_keys(name: str, *servo_ids: int) -> tuple[KeyPath, ...]:
        return tuple(("twin", "servos", str(servo_id), name) for servo_id in servo_ids)

    servo_ids = [joint.id for joint in rig.joints]
    priors = [
        ParameterPrior(f"servos' {name}", get_keys(name, *servo_ids), std, "factor")
        for name, std in SHARED_SERVO_LOG_STDS.items()
    ]
    priors.append(ParameterPrior("servos' delay_s", get_keys("delay_s", *servo_ids), 0.015, "delay"))
    for servo_id in servo_ids:
        priors.append(ParameterPrior(f"servo {servo_id} zero_deg", get_keys("zero_deg", servo_id), 3, "zero"))
        priors += [
            ParameterPrior(f"servo {servo_id} {name}", get_keys(name, servo_id), std, "factor")
            for name, std in PER_SERVO_LOG_STDS.items()
        ]
    return priors


def _list_fingertip_priors(rig: GripperSpec) -> list[ParameterPrior]:
    priors = [
        ParameterPrior(
            "link width", tuple(("fingers", index, "width_mm") for index in range(len(rig.fingers))), 2, "size"
        )
    ]
    for index, finger in enumerate(rig.fingers):
        name, tip_path = f"finger {index + 1} tip", ("fingers", index, "joints", len(finger.joints) - 1)
        priors += [
            ParameterPrior(f"{name} length", ((*tip_path, "link_mm"),), 3, "size"),
            ParameterPrior(f"{name} width", (("fingers", index, "tip_width_mm"),), 3, "size"),
            ParameterPrior(
                f"{name} marker direction", ((*tip_path, "marker"),), 2, "marker heading", is_heavy_tailed=True
            ),
        ]
    return priors


def _list_object_priors(rig: GripperSpec) -> list[ParameterPrior]:
    rig_object = rig.object
    priors = [ParameterPrior("object_turn_deg", (("twin", "object_turn_deg"),), 3, "angle")]
    for column, axis in enumerate("xy"):
        priors.append(
            ParameterPrior(
                f"object centre {axis}", (("object", "centre_mm", column),), 0.7 if rig_object.is_hinged else 2
            )
        )
    for name, value in rig_object:
        if name.endswith("_mm") and name != "centre_mm":
            # A scalar is a length. A sequence holds polygon vertices, which scale together.
            std, transform = (2.0, "size") if isinstance(value, float | int) else (0.05, "factor")
            priors.append(ParameterPrior(f"object {name}", (("object", name),), std, transform))  # type: ignore[arg-type]
    log_stds = {"contact_friction": 0.5} | (HINGE_LOG_STDS if rig_object.is_hinged else TETHER_LOG_STDS)
    return priors + [ParameterPrior(name, (("twin", name),), std, "factor") for name, std in log_stds.items()]
