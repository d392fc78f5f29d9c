"""Rigs with `model:` on emulated Dynamixel servos: streamed goals, the object's servo, parking and `rig check`."""

import os
import signal
import time

import numpy as np
import pytest
from support import wait_until

from griplab.components.errors import UserError
from griplab.components.rig.emulator.model_robot import add_default_servos
from griplab.components.rig.hardware.servos.tables import Register
from griplab.components.rig.hardware.setup.model_check import ModelRigDiagnostics
from griplab.components.rig.hardware.statics import prepare_robot
from griplab.components.rig.hardware.wiring import BusSettings
from griplab.components.rig.protocol import RigFault, SpoiledStep
from griplab.components.rig.spec import get_builtin_rig_path, load_rig, validate_rig
from griplab.components.rig.writer import write_rig_file

CLAW = load_rig(get_builtin_rig_path("turn"))
HOME_DEG = np.array([joint.home_deg for joint in CLAW.joints])
GOAL_PWM, PROFILE_VELOCITY, VELOCITY_LIMIT = Register(100, 2), Register(112, 4), Register(44, 4)
ARM_MJCF = """
<mujoco>
  <worldbody>
    <geom type="plane" size="1 1 0.1"/>
    <body name="link" pos="0 0 0.08">
      <joint name="lift: 1" axis="0 -1 0" range="-80 80" damping="0.1" armature="0.005"/>
      <geom type="capsule" fromto="0 0 0 0.25 0 0" size="0.01" mass="0.4"/>
    </body>
    <body name="valve" pos="0 0.2 0.05">
      <joint name="valve" damping="0.02" armature="0.0005"/>
      <geom type="capsule" fromto="0 0 0 0.04 0 0" size="0.01" mass="0.02"/>
    </body>
  </worldbody>
  <actuator><position joint="lift: 1" kp="12" forcerange="-3 3"/></actuator>
</mujoco>
"""
ARM_YAML = """
name: arm
model: arm.xml
joints: [{name: "lift: 1", range_deg: [-30, 60], home_deg: 30}]
object: {joint: valve}
"""
REST_DEG = -16.3
"""The angle at which the arm's tip touches the table."""


@pytest.fixture
def arm(tmp_path):
    """One heavy link that falls onto a table without torque."""
    (tmp_path / "arm.xml").write_text(ARM_MJCF)
    (tmp_path / "arm.yaml").write_text(ARM_YAML)
    return load_rig(tmp_path / "arm.yaml")


def connect_servos(spec, **settings):
    return add_default_servos(spec).model_copy(update={"hardware": BusSettings(port="servos", **settings)})


def record_trajectory(emulated_rig):
    """Return a list that receives the first joint's angle in every emulated cycle in which it has torque."""
    robot, angles_deg = emulated_rig.emulator.gripper, []
    advance = robot.advance

    def advance_and_record():
        advance()
        if robot.servos[0].torque_fraction:
            angles_deg.append(robot.simulator.get_servos_deg()[0])

    robot.advance = advance_and_record
    return angles_deg


def test_episode_streams_limited_goals_and_measures_passive_object(make_emulated_rig):
    emulated_rig = make_emulated_rig("turn")
    emulated_rig.servos[0][VELOCITY_LIMIT] = 150  # The owner's limit.
    rig = emulated_rig.open()
    angles_deg = [rig.reset(seed).object_pose[0] for seed in (1, None, 1)]
    assert max(np.abs(angles_deg)) < 61 and angles_deg[2] == pytest.approx(angles_deg[0], abs=1.5) != angles_deg[1]
    assert emulated_rig.torque_enabled_ids == [1, 2, 3, 4, 5, 6]
    assert [servo[PROFILE_VELOCITY] for servo in emulated_rig.servos[:2]] == [150, 330]
    assert {(servo[GOAL_PWM], servo.unlimited_torque_count) for servo in emulated_rig.servos} == {(295, 0)}

    reading = rig.move(np.add(HOME_DEG, [500, 0, -500, 0, 0, 0]))
    goals_deg = emulated_rig.emulator.gripper.simulator.goals_deg
    assert goals_deg[:3] == pytest.approx([12, HOME_DEG[1], -12], abs=0.5) and 8 < reading.joints_deg[0] < 13
    assert reading.duration_s == pytest.approx(0.1) and reading.sensors["servo_load"].shape == (6,)
    assert reading.joints_deg == pytest.approx(emulated_rig.emulator.get_ground_truth()["servo_deg"], abs=0.05)

    simulator = emulated_rig.emulator.gripper.simulator
    simulator.reset_servos(simulator.get_servos_deg() - np.array([0] * 6 + [900]))
    assert rig.move(HOME_DEG).object_pose[0] == pytest.approx(angles_deg[2] - 900, abs=1)
    assert rig.reset(1).object_pose[0] == pytest.approx(angles_deg[0], abs=1.5)

    emulated_rig.inject_faults(power_cycle=[7])  # This loses the object's revolutions.
    with pytest.raises(SpoiledStep, match="Servo 7 restarted"):
        rig.move(HOME_DEG)
    assert emulated_rig.torque_enabled_ids == []


def test_object_is_driven_only_with_joints_at_home(make_emulated_rig):
    emulated_rig = make_emulated_rig("turn").shorten_timeouts()
    rig, robot, errors_deg = emulated_rig.open_and_reset(), emulated_rig.emulator.gripper, []
    advance = robot.advance

    def advance_and_record():
        advance()
        if robot.servos[-1].torque_fraction:
            errors_deg.append(np.abs(robot.simulator.get_servos_deg()[:-1] - HOME_DEG).max())

    robot.advance = advance_and_record
    for _ in range(5):
        rig.move(np.array([20, 0] * 3))
    rig.reset(1)
    assert errors_deg and max(errors_deg) < 1
    emulated_rig.inject_faults(blocked=[7])
    with pytest.raises(RigFault, match=r"The object \(servo 7\) stopped at"):
        rig.reset(2)
    assert emulated_rig.torque_enabled_ids == []


def test_late_goal_is_reported_and_slow_callback_does_not_prolong_period(make_emulated_rig):
    rig = make_emulated_rig("turn", fast=False).open_and_reset()
    assert rig.move(HOME_DEG, lambda: time.sleep(0.6)).duration_s < 0.4
    assert rig.move(HOME_DEG).duration_s > 0.3
    assert rig.health()["late_goals"] == 1


def test_jammed_joint_raises_fault(make_emulated_rig):
    emulated_rig = make_emulated_rig("turn")
    rig = emulated_rig.open_and_reset()
    emulated_rig.inject_faults(blocked=[3])
    with pytest.raises(RigFault, match="Servo 3 is jammed"):
        for direction in (1, -1) * 10:
            rig.move(HOME_DEG + 10 * direction)


def test_robot_is_parked_slowly_before_deliberate_release_but_not_after_fault(make_emulated_rig, arm):
    emulated_rig = make_emulated_rig(arm).update_spec(hardware__safety__resume_below_c=54)
    rig, trajectory_deg = emulated_rig.open_and_reset(), record_trajectory(emulated_rig)
    emulated_rig.inject_faults(heat=[1])
    with pytest.raises(SpoiledStep, match=r"Servo 1 is at \d+ C"):
        rig.move([30])
        rig.move([30])
    assert trajectory_deg[-1] == pytest.approx(REST_DEG, abs=1) and emulated_rig.torque_enabled_ids == []
    assert np.abs(np.diff(trajectory_deg[::20])).max() / 0.4 < 40

    rig.reset()
    emulated_rig.inject_faults(overload=[2])
    with pytest.raises(SpoiledStep, match="overload"):
        rig.move([30])
    assert trajectory_deg[-1] > 25 and emulated_rig.torque_enabled_ids == []

    rig.reset()
    rig.close()
    assert trajectory_deg[-1] == pytest.approx(REST_DEG, abs=1) and emulated_rig.torque_enabled_ids == []
    assert rig.release_error is None


def test_robot_is_parked_before_idle_release(make_emulated_rig, arm):
    emulated_rig = make_emulated_rig(arm).update_spec(hardware__safety__idle_release_s=0.1)
    trajectory_deg, rig = record_trajectory(emulated_rig), emulated_rig.open_and_reset()
    wait_until(lambda: not emulated_rig.torque_enabled_ids)
    assert trajectory_deg[-1] == pytest.approx(REST_DEG, abs=1)
    with pytest.raises(SpoiledStep, match="idle"):
        rig.move([30])


def test_first_stop_parks_and_second_stop_releases_at_once(make_emulated_rig, arm):
    emulated_rig = make_emulated_rig(arm, fast=False).update_spec(hardware__park_deg={"lift: 1": -16})
    rig, robot, signal_angles_deg = emulated_rig.open_and_reset(), emulated_rig.emulator.gripper, []
    trajectory_deg = record_trajectory(emulated_rig)
    advance = robot.advance

    def advance_and_signal():
        advance()
        if trajectory_deg[-1] < 20 and not signal_angles_deg:
            signal_angles_deg.append(trajectory_deg[-1])
            os.kill(os.getpid(), signal.SIGTERM)

    def raise_interrupt():
        raise KeyboardInterrupt

    robot.advance = advance_and_signal
    with pytest.raises(SystemExit):
        rig.move([30], raise_interrupt)
    assert emulated_rig.torque_enabled_ids == [] and REST_DEG + 10 < trajectory_deg[-1] < 20


def test_open_rejects_torque_that_holds_robot_and_joint_outside_range(make_emulated_rig, arm):
    emulated_rig = make_emulated_rig(arm)
    emulated_rig.servos[0].write(64, b"\1")
    with pytest.raises(UserError, match=r"Torque is already on in servo 1, .* Support the robot"):
        emulated_rig.open()
    assert any("already on" in result.text for result in ModelRigDiagnostics(emulated_rig.spec).run())
    assert emulated_rig.torque_enabled_ids == [1]
    emulated_rig.servos[0].write(64, b"\0")
    with pytest.raises(UserError, match=r"over 15 outside its range_deg.* correct its sign and offset_deg"):
        emulated_rig.update_spec(joints__0__offset_deg=-90).open()


@pytest.mark.parametrize("sign", [1, -1])
def test_check_verifies_sign_by_gravity_load(make_emulated_rig, arm, sign):
    emulated_rig = make_emulated_rig(arm).update_spec(
        joints__0__sign=sign, joints__0__offset_deg=-180 * sign, joints__0__home_deg=0, simulated=True
    )
    results = {result.part: result for result in ModelRigDiagnostics(emulated_rig.spec).run()}
    failed_parts = [part for part, result in results.items() if result.passed is False]
    assert failed_parts == ([] if sign == 1 else ["sign of joint 'lift: 1'"])
    assert results["control period"].passed and results["sign of joint 'lift: 1'"].passed is (sign == 1)


def test_statics_decide_parking_and_reject_unsafe_rigs(arm):
    assert prepare_robot(connect_servos(CLAW)) == prepare_robot(connect_servos(arm, park=False)) == []
    path_deg = prepare_robot(connect_servos(arm))
    assert [path_deg[0][0], path_deg[-1][0]] == pytest.approx([30, REST_DEG], abs=0.5)

    def change_joint(spec, index, **changes):
        joints = list(spec.joints)
        joints[index] = joints[index].model_copy(update=changes)
        return connect_servos(spec.model_copy(update={"joints": tuple(joints)}))

    with pytest.raises(UserError, match=r"up to 0\.49 Nm .* XL330-M288 is limited to 0\.26 Nm\. Narrow"):
        prepare_robot(change_joint(arm, 0, servo="XL330-M288"))
    with pytest.raises(UserError, match=r"takes a motion\.torque_fraction of 0\.59"):
        prepare_robot(change_joint(arm, 0, servo="XC330-M288"))
    with pytest.raises(UserError, match="comes to rest outside its range_deg"):
        prepare_robot(change_joint(arm, 0, range_deg=(25, 60)))
    with pytest.raises(UserError, match="Choose a home_deg that clears the object"):
        prepare_robot(change_joint(CLAW, 1, home_deg=0))


@pytest.mark.parametrize(
    ("section", "changes", "message"),
    [
        ("object", {"id": None}, "requires the keys servo and id in object"),
        ("object", {"id": 1}, "servo id 1 is used twice"),
        ("object", {"servo": "XL-320"}, "only on a planar gripper"),
        ("object", {"offset_deg": 0}, r"object: its start range \[-60, 60\] is beyond the travel"),
        ("object", {"joint": None, "body": "cube"}, "cannot measure the free body 'cube'.* driver:"),
        ("hardware", {"park_deg": {"lift": 0}}, "names 'lift', which joints does not list"),
        ("hardware", {"park_deg": {"lift: 1": 70}}, "70 lies outside the range_deg"),
    ],
)
def test_rig_file_rejects_invalid_wiring(arm, section, changes, message):
    values = connect_servos(arm).model_dump(mode="json")
    values[section] |= changes
    with pytest.raises(UserError, match=message):
        validate_rig(values, "rig.yaml")


@pytest.mark.parametrize("has_inline_model", [False, True])
def test_written_rig_file_loads_unchanged(arm, tmp_path, has_inline_model):
    values = connect_servos(arm, park_deg={"lift: 1": -16}).model_dump()
    values["twin"]["joints"], values["hardware"]["port"] = {"lift: 1": {"zero_deg": 2}}, tmp_path / "servos"
    spec = validate_rig(values, "rig.yaml")
    write_rig_file(spec if has_inline_model else spec.model_copy(update={"mjcf": ""}), tmp_path / "copy.yaml", "Copy.")
    assert load_rig(tmp_path / "copy.yaml") == spec
