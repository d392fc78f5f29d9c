"""Robustness of system identification to marker measurement outliers."""

from dataclasses import replace

import numpy as np
import pytest

from griplab.components.fitting.gripper_identifier import fit_geometry
from griplab.components.fitting.gripper_priors import expand_twin_parameters
from griplab.components.fitting.results import detect_symmetry, measure_twin_accuracy
from griplab.components.fitting.robust import compute_inlier_rms, subtract_mean_angle
from griplab.components.fitting.transitions import MarkerTransitions, compute_residuals
from griplab.components.rig.gripper_spec import GripperSpec, Symmetry
from griplab.components.rig.spec import get_builtin_rig_path, load_rig
from griplab.components.rig.twin import Twin

BASE, INNER, TIP, OBJECT = 0, 2, 3, 6
FLIP, ROTATION_90_DEG, DISPLACEMENT = (0, 0, 180), (0, 0, 90), (28, -28, 0)


def collect_transitions(rig, count=40):
    """Return one episode of `count` random transitions."""
    twin, rng = Twin(rig), np.random.default_rng(0)
    goals_deg = rng.uniform(*np.transpose([joint.range_deg for joint in rig.joints]), (count, len(rig.joints)))
    frames = np.array([twin.reset(0).markers, *(twin.move(goal_deg).markers for goal_deg in goals_deg)])
    return MarkerTransitions(frames[:-1], goals_deg, frames[1:], np.arange(count) == 0)


def add_outlier(transitions, frame_index, marker_index, offset):
    frames = np.concatenate([transitions.before, transitions.after[-1:]])
    frames[frame_index, marker_index] += offset
    return replace(transitions, before=frames[:-1], after=frames[1:])


@pytest.fixture(scope="module", params=["valve", "cube"])
def clean_data(request):
    rig = load_rig(get_builtin_rig_path(request.param))
    transitions = collect_transitions(rig)
    return (
        rig,
        transitions,
        fit_geometry(expand_twin_parameters(rig), transitions)[0],
        measure_twin_accuracy(rig, transitions),
    )


@pytest.mark.parametrize(
    ("frame_index", "marker_index", "offset"),
    [
        (0, BASE, FLIP),
        (0, INNER, FLIP),
        (17, INNER, DISPLACEMENT),
        (40, TIP, DISPLACEMENT),
        (0, OBJECT, DISPLACEMENT),
        (17, OBJECT, DISPLACEMENT),
        (17, OBJECT, ROTATION_90_DEG),
        (40, OBJECT, ROTATION_90_DEG),
    ],
)
def test_single_outlier_does_not_change_estimates(clean_data, frame_index, marker_index, offset):
    rig, transitions, expected, expected_accuracy = clean_data
    transitions = add_outlier(transitions, frame_index, marker_index, offset)
    actual = fit_geometry(expand_twin_parameters(rig), transitions)[0]
    assert actual.twin.marker_noise_mm == pytest.approx(expected.twin.marker_noise_mm, abs=0.03)
    assert actual.twin.marker_noise_deg == pytest.approx(expected.twin.marker_noise_deg, abs=0.03)
    assert actual.object.centre_mm == pytest.approx(expected.object.centre_mm, abs=1 if rig.object.is_hinged else 2.5)
    assert [joint.link_mm for joint in actual.joints] == pytest.approx(
        [joint.link_mm for joint in expected.joints], abs=0.5
    )
    assert measure_twin_accuracy(rig, transitions).to_metrics() == pytest.approx(
        expected_accuracy.to_metrics(), rel=0.15
    )


def test_outlier_does_not_change_detected_symmetry(clean_data):
    rig, transitions = clean_data[:2]
    assert detect_symmetry(rig, add_outlier(transitions, 0, OBJECT, FLIP)) == Symmetry(mirror=True, object_turns=4)


@pytest.mark.parametrize("mean_deg", [0, 90, 180])
def test_noise_estimate_is_unbiased_on_clean_data(mean_deg):
    angles_deg = (np.random.default_rng(0).normal(mean_deg, 0.25, (81, 500)) + 180) % 360 - 180
    assert compute_inlier_rms(subtract_mean_angle(angles_deg)) == pytest.approx(0.25, rel=0.015)


@pytest.mark.parametrize("clean_data", ["valve"], indirect=True)
def test_large_model_errors_are_not_rejected_as_outliers(clean_data):
    rig, transitions = clean_data[:2]
    # A real rotation in transition 17: the offset persists in all later frames.
    transitions = add_outlier(transitions, slice(18, None), OBJECT, ROTATION_90_DEG)
    assert measure_twin_accuracy(rig, transitions).object_deg == pytest.approx(
        np.abs(compute_residuals([rig], transitions)[0, :, -1]).mean()
    )


@pytest.mark.parametrize("outlier_frames", [[], [0, 9, 20, 31, 40]])
def test_seized_valve_has_no_explained_motion_and_no_symmetry(outlier_frames):
    values = load_rig(get_builtin_rig_path("valve")).model_dump() | {"twin": {"valve_friction_nm": 5}}
    seized_rig = GripperSpec.model_validate(values)
    transitions = add_outlier(collect_transitions(seized_rig), outlier_frames, OBJECT, FLIP)
    accuracy = measure_twin_accuracy(seized_rig, transitions)
    assert (accuracy.object_moved, accuracy.explained) == (False, 0)
    assert detect_symmetry(seized_rig, transitions) == Symmetry()
