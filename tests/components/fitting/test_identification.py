"""System identification of twins with known parameter errors."""

import numpy as np
import pytest
from hidden_builds import HIDDEN_PHYSICS, apply_build_errors
from hypothesis import given
from hypothesis import strategies as st

from griplab.components.fitting.excitation import select_collision_free_action, select_excitation_action
from griplab.components.fitting.gripper_identifier import GripperIdentifier
from griplab.components.fitting.gripper_priors import (
    expand_twin_parameters,
    list_dynamics_priors,
    list_geometry_priors,
)
from griplab.components.fitting.priors import apply_offsets
from griplab.components.fitting.results import (
    build_fitted_rig,
    detect_symmetry,
    mask_object_poses,
    measure_twin_accuracy,
    remove_object,
)
from griplab.components.fitting.solver import MAX_NORMALIZED_OFFSET
from griplab.components.fitting.transitions import MarkerTransitions
from griplab.components.rig.gripper_spec import GripperSpec, Symmetry
from griplab.components.rig.hardware.settings import HardwareSettings
from griplab.components.rig.simulator import PlanarSimulator
from griplab.components.rig.spec import get_builtin_rig_path, load_rig
from griplab.components.rig.twin import Twin

NOMINAL_RIG = load_rig(get_builtin_rig_path("valve"))


def collect_transitions(true_rig, count, select_action=select_excitation_action, seed=0):
    """Return `count` transitions of `true_rig`, with actions selected on NOMINAL_RIG."""
    rig, rng = Twin(true_rig), np.random.default_rng(seed)
    low, high = np.transpose([joint.range_deg for joint in NOMINAL_RIG.joints])
    markers, goals_deg = [rig.reset(seed).markers], []
    for _ in range(count):
        goals_deg.append(low + (select_action(NOMINAL_RIG, markers[-1], rng) + 1) / 2 * (high - low))
        markers.append(rig.move(goals_deg[-1]).markers)
    return MarkerTransitions(np.array(markers[:-1]), np.array(goals_deg), np.array(markers[1:]), np.arange(count) == 0)


@pytest.fixture(scope="module")
def identification():
    """The posterior from 45 transitions of a perturbed rig, and 25 held-out transitions."""
    transitions = collect_transitions(apply_build_errors(NOMINAL_RIG, link_error_mm=4, **HIDDEN_PHYSICS), 70)
    return GripperIdentifier().identify(NOMINAL_RIG, transitions[:45], max_evaluations=10), transitions[45:]


def test_identification_recovers_link_lengths_zeros_and_object_center(identification):
    twin = identification[0].twin
    assert [finger.joints[0].link_mm for finger in twin.fingers] == pytest.approx([66, 62], abs=1)
    assert twin.object.centre_mm == pytest.approx((3, 73), abs=0.7)
    assert [twin.get_motor(finger.joints[0]).zero_deg for finger in twin.fingers] == pytest.approx([3, 0], abs=1)
    assert twin.twin.marker_noise_mm == pytest.approx(0.3, abs=0.08)


def test_identified_twin_halves_held_out_prediction_error(identification):
    posterior, held_out = identification
    nominal, identified = measure_twin_accuracy(NOMINAL_RIG, held_out), measure_twin_accuracy(posterior.twin, held_out)
    assert identified.object_deg < 0.5 * nominal.object_deg and identified.joints_deg < 0.5 * nominal.joints_deg
    assert identified.explained > 0.7


def test_detect_symmetry_reports_only_valid_symmetries(identification):
    assert detect_symmetry(identification[0].twin, identification[1]) == Symmetry(mirror=False, object_turns=4)
    nominal_transitions = collect_transitions(NOMINAL_RIG, 30)
    assert detect_symmetry(NOMINAL_RIG, nominal_transitions) == Symmetry(mirror=True, object_turns=4)
    three_arm_rig = NOMINAL_RIG.model_copy(update={"object": NOMINAL_RIG.object.model_copy(update={"arms": 3})})
    assert detect_symmetry(three_arm_rig, nominal_transitions) == Symmetry()


def test_hardware_rig_gets_zeros_as_offsets_and_retains_base_markers(identification):
    twin, hardware = identification[0].twin, HardwareSettings(port="/dev/null", camera=0, calibration="camera.yaml")
    rig = build_fitted_rig(NOMINAL_RIG.model_copy(update={"hardware": hardware}), twin, Symmetry())
    assert rig.joints[0].offset_deg == pytest.approx(-60 + twin.get_motor(twin.joints[0]).zero_deg, abs=0.001)
    assert (rig.get_motor(rig.joints[0]).zero_deg, rig.hardware) == (0, hardware)
    assert [finger.marker_mm for finger in rig.fingers] == [finger.base_mm for finger in NOMINAL_RIG.fingers]


def test_collision_free_excitation_leaves_contact_parameters_poorly_identified():
    true_rig = apply_build_errors(NOMINAL_RIG, link_error_mm=6, **HIDDEN_PHYSICS | {"object_shift_mm": (0, 500)})
    transitions = mask_object_poses(collect_transitions(true_rig, 30, select_collision_free_action))
    thin_fingers = (finger.model_copy(update={"width_mm": 0.01}) for finger in true_rig.fingers)
    collision_free = measure_twin_accuracy(true_rig.model_copy(update={"fingers": tuple(thin_fingers)}), transitions)
    assert collision_free.joints_deg == pytest.approx(measure_twin_accuracy(true_rig, transitions).joints_deg, abs=0.01)
    posterior = GripperIdentifier().identify(remove_object(NOMINAL_RIG), transitions, max_evaluations=3)
    poorly_identified = posterior.poorly_identified
    assert {"object arm_length_mm", "contact_friction", "finger 1 tip length"} <= set(poorly_identified)
    assert not {"servo 1 link length", "servo 1 zero_deg"} & set(poorly_identified)


def test_displaced_tip_marker_is_not_attributed_to_servo_zero_without_contacts():
    values = remove_object(NOMINAL_RIG).model_dump(exclude={"symmetry"})
    values["fingers"][0]["joints"][1]["marker"]["across_mm"] += 13
    transitions = mask_object_poses(
        collect_transitions(GripperSpec.model_validate(values), 20, select_collision_free_action)
    )
    posterior = GripperIdentifier().identify(remove_object(NOMINAL_RIG), transitions, max_evaluations=6)
    joint = posterior.twin.joints[1]
    assert (posterior.twin.get_motor(joint).zero_deg, joint.marker.across_mm) == pytest.approx((0, -2.5), abs=3.5)
    assert {"servo 2 zero_deg", "finger 1 tip marker direction"} <= set(posterior.poorly_identified)


def test_underestimated_tip_length_is_poorly_identified():
    values = NOMINAL_RIG.model_dump(exclude={"symmetry"})
    values["fingers"][0]["joints"][1]["link_mm"] = 57
    posterior = GripperIdentifier().identify(
        NOMINAL_RIG, collect_transitions(GripperSpec.model_validate(values), 25), max_evaluations=3
    )
    assert posterior.twin.joints[1].link_mm < 53 and "finger 1 tip length" in posterior.poorly_identified


@given(st.sampled_from(["valve", "cube"]), st.integers(0, 1000))
def test_offsets_within_bounds_give_twins_that_simulate_in_one_batch(task, seed):
    rig = expand_twin_parameters(load_rig(get_builtin_rig_path(task)))
    priors = [*list_geometry_priors(rig), *list_dynamics_priors(rig)]
    samples = np.random.default_rng(seed).uniform(-MAX_NORMALIZED_OFFSET, MAX_NORMALIZED_OFFSET, (2, len(priors)))
    assert np.isfinite(
        PlanarSimulator([rig, *(apply_offsets(rig, priors, offsets) for offsets in samples)]).get_markers()
    ).all()
