"""Fitted rig files preserve the rig's safety limits and identity."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from griplab.components.fitting.gripper_priors import (
    expand_twin_parameters,
    list_dynamics_priors,
    list_geometry_priors,
)
from griplab.components.fitting.priors import apply_offsets
from griplab.components.fitting.results import build_fitted_rig
from griplab.components.fitting.solver import MAX_NORMALIZED_OFFSET
from griplab.components.rig.demo import DemoRig, apply_hidden_errors, make_demo_rig
from griplab.components.rig.gripper_spec import GripperSpec, Symmetry
from griplab.components.rig.servo_models import SERVO_MODELS
from griplab.components.rig.spec import get_builtin_rig_path, load_rig, read_rig_file
from griplab.components.rig.twin import Twin
from griplab.components.rig.writer import write_rig_file

VALVE = load_rig(get_builtin_rig_path("valve"))
HARDWARE = {"hardware": {"port": "/dev/null", "camera": 0, "calibration": "/camera.yaml"}}


def sample_twin(rig, rng):
    base = expand_twin_parameters(rig)
    priors = [*list_geometry_priors(base), *list_dynamics_priors(base)]
    return apply_offsets(base, priors, rng.uniform(-MAX_NORMALIZED_OFFSET, MAX_NORMALIZED_OFFSET, len(priors)))


def sample_rig(connection, rng):
    """Return a rig whose joint limits have many decimals and lie on ticks, midway between ticks, or at random."""
    values = VALVE.model_dump(exclude={"symmetry"}) | connection
    values["motion"]["torque_fraction"] = rng.uniform(0.05, 1)
    for joint in (joint for finger in values["fingers"] for joint in finger["joints"]):
        joint["servo"], joint["offset_deg"] = str(rng.choice(list(SERVO_MODELS))), rng.uniform(-300, 300)
        model = SERVO_MODELS[joint["servo"]]
        low_ticks = rng.choice([0, 300, 300.5, rng.uniform(0, 400)])
        high_ticks = rng.choice([model.max_tick, 701.5, rng.uniform(600, 1000)])
        angles_deg = joint["sign"] * np.array([low_ticks, high_ticks]) * model.deg_per_tick + joint["offset_deg"]
        joint["range_deg"], joint["home_deg"] = sorted(angles_deg.tolist()), float(rng.choice(angles_deg))
    return GripperSpec.model_validate(values)


def get_limit_ticks(rig):
    return [[joint.to_ticks(angle_deg) for angle_deg in (*joint.range_deg, joint.home_deg)] for joint in rig.joints]


@given(
    st.sampled_from([HARDWARE, HARDWARE | {"simulated": True}, {"driver": "a:B"}, {"twin_of": "a:B"}]), st.integers(0)
)
def test_repeated_fits_preserve_limits_and_identity(connection, seed):
    rng = np.random.default_rng(seed)
    original = rig = sample_rig(connection, rng)
    for _ in range(3):
        rig = build_fitted_rig(rig, sample_twin(rig, rng), Symmetry())
        assert get_limit_ticks(rig) == get_limit_ticks(original)
        assert (rig.motion, rig.identity, rig.hardware) == (original.motion, original.identity, original.hardware)
        if not rig.hardware:
            assert [joint.range_deg for joint in rig.joints] == [joint.range_deg for joint in original.joints]


def test_written_rig_preserves_limits_when_twin_has_wider_limits(tmp_path):
    rng = np.random.default_rng(0)
    rig = sample_rig(HARDWARE, rng)
    write_rig_file(build_fitted_rig(rig, sample_twin(VALVE, rng), Symmetry()), tmp_path / "fitted.yaml", "")
    written = read_rig_file(tmp_path / "fitted.yaml")
    assert (get_limit_ticks(written), written.motion) == (get_limit_ticks(rig), rig.motion)


@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.parametrize("offset", [-MAX_NORMALIZED_OFFSET, MAX_NORMALIZED_OFFSET])
def test_parameters_at_schema_bounds_remain_valid(sign, offset):
    servo = {"zero_deg": 45 * sign, "delay_s": 0.1 + 0.1 * sign, "friction_nm": 0}
    physics = {"object_turn_deg": 180 * sign, "servos": {"XL-320": servo}, "valve_friction_nm": 0}
    base = expand_twin_parameters(GripperSpec.model_validate(VALVE.model_dump() | {"twin": physics}))
    priors = [*list_geometry_priors(base), *list_dynamics_priors(base)]
    twin = build_fitted_rig(VALVE, apply_offsets(base, priors, np.full(len(priors), offset)), Symmetry())
    assert twin.twin.object_turn_deg == pytest.approx(-162 * np.sign(offset))
    assert twin.get_motor(twin.joints[0]).zero_deg == np.clip(45 * sign + 3 * offset, -45, 45)


@pytest.mark.parametrize("task", ["valve", "cube"])
def test_demo_rig_dynamics_are_independent_of_fitted_rig_file(task):
    default, rng = make_demo_rig(load_rig(get_builtin_rig_path(task))), np.random.default_rng(0)
    fitted = build_fitted_rig(default, sample_twin(default, rng), Symmetry())
    goals_deg = rng.uniform(*np.transpose([joint.range_deg for joint in default.joints]), (5, 4))
    expected, *actual = (
        [rig.reset(0).markers, *(rig.move(goal_deg).markers for goal_deg in goals_deg)]
        for rig in (Twin(apply_hidden_errors(default)), DemoRig(default), DemoRig(fitted))
    )
    np.testing.assert_array_equal(actual, [expected, expected])
