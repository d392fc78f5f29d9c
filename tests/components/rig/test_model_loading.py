"""Loading, storing and drafting rig files with `model:`."""

import logging
import shlex
from xml.sax.saxutils import quoteattr

import mujoco
import numpy as np
import pytest
from PIL import Image
from support.model_files import ARM_MJCF, ARM_URDF, edit_model, format_mesh_collision, write_box_mesh

from griplab.components.config import MAX_YAML_BYTES, parse_yaml, to_yaml
from griplab.components.errors import UserError
from griplab.components.rig.model_simulator import ModelSimulator
from griplab.components.rig.model_spec import MAX_MJCF_CHARACTERS
from griplab.components.rig.spec import get_builtin_rig_path, load_rig, validate_rig
from griplab.components.simulation.collisions import find_overlaps
from griplab.components.simulation.reach import Reach
from griplab.components.tasks.catalog import describe_problem

RIG = """name: arm
model: arm.urdf
joints:
  - {name: shoulder, range_deg: [-90, 90], home_deg: 0}
object: {body: cube}
"""


@pytest.fixture
def rig_path(tmp_path):
    (tmp_path / "arm.urdf").write_text(ARM_URDF)
    (tmp_path / "rig.yaml").write_text(RIG)
    return tmp_path / "rig.yaml"


@pytest.fixture
def init_rig(cli, tmp_path):
    """Run `rig init` on a model file or text, and return the command's JSON result and the loaded rig."""

    def run_init(model, object_name):
        path, rig = tmp_path / "my model.xml" if isinstance(model, str) else model, tmp_path / "my rigs" / "rig.yaml"
        if isinstance(model, str):
            path.write_text(model, encoding="utf-8")
        return cli("rig", "init", rig, "--model", path, "--object", object_name, "--json").json, load_rig(rig)

    return run_init


def compile_at_home(rig):
    model = mujoco.MjModel.from_xml_string(rig.mjcf)
    joints, qpos = [model.joint(name).id for name in rig.joint_names], model.qpos0.copy()
    qpos[model.jnt_qposadr[joints]] = np.radians([joint.home_deg for joint in rig.joints])
    return model, joints, qpos


def assert_valve_is_near_but_clear(rig):
    model, joints, home_qpos = compile_at_home(rig)
    rng, data = np.random.default_rng(1), mujoco.MjData(model)

    def count_collisions(error_deg):
        samples = np.tile(home_qpos, (200, 1))
        samples[:, model.jnt_qposadr[joints]] += np.radians(rng.uniform(-error_deg, error_deg, (200, len(joints))))
        samples[:, model.joint(rig.object.joint).qposadr[0]] = rng.uniform(-np.pi, np.pi, 200)
        return sum(bool(find_overlaps(model, data, qpos)) for qpos in samples)

    assert count_collisions(3) == 0
    assert count_collisions(2 * rig.max_step_deg) > 0


def assert_tip_can_surround_cube(rig):
    model, joints, home_qpos = compile_at_home(rig)
    reach = Reach(model, joints, np.radians([joint.range_deg for joint in rig.joints]), home_qpos)
    cube_m = model.body("cube").pos
    assert reach.get_tip(home_qpos) - cube_m == pytest.approx([0, 0, 0.06], abs=0.025)
    for angle in np.linspace(0, 2 * np.pi, 7):
        assert reach.solve(cube_m + 0.125 * np.array([np.cos(angle), np.sin(angle), 0]), home_qpos) is not None


def test_loading_logs_one_line_once_and_notices_a_changed_mesh(rig_path, caplog):
    write_box_mesh(rig_path.with_name("tip.stl"))
    rig_path.with_name("arm.urdf").write_text(edit_model(ARM_URDF, lower=format_mesh_collision("tip.stl")))
    with caplog.at_level(logging.INFO, "griplab"):
        rig = load_rig(rig_path)
        assert load_rig(rig_path) == rig
    assert caplog.messages == [
        "Made 3 repairs to arm.urdf, which `griplab rig init --model` lists. Locked 'elbow', which `joints` omits."
    ]
    assert rig.object.centre_mm is not None
    write_box_mesh(rig_path.with_name("tip.stl"), size=0.01, is_ascii=True)
    assert load_rig(rig_path).mjcf != rig.mjcf


def test_stored_rig_needs_no_model_file_but_must_match_its_mjcf(rig_path):
    rig = load_rig(rig_path)
    rig_path.with_name("arm.urdf").unlink()
    with pytest.raises(UserError, match=r"rig\.yaml: model arm\.urdf: It does not exist"):
        load_rig(rig_path)
    rig_path.write_text(text := to_yaml(rig))
    assert load_rig(rig_path) == rig
    assert "mjcf: |\n  <mujoco" in text
    rig_path.write_text(text.replace("control_period_s: 0.1", "control_period_s: 0.025"))
    with pytest.raises(UserError, match=r"until you remove it.*another object, control period"):
        load_rig(rig_path)


def test_largest_mjcf_round_trips_through_yaml(rig_path):
    rig, line = load_rig(rig_path), " <asset/>\n"
    padding = line * ((MAX_MJCF_CHARACTERS - len(rig.mjcf)) // len(line))
    rig = rig.model_copy(update={"mjcf": rig.mjcf.replace("</mujoco>", padding + "</mujoco>")})
    text = to_yaml(rig).replace("\n", "\r\n")
    assert validate_rig(parse_yaml(text.encode(), "rig"), "rig") == rig
    with pytest.raises(UserError, match="over 100,000 bytes"):
        parse_yaml(text + "#" * MAX_YAML_BYTES, "rig")


def test_home_that_blocks_the_valve_is_reported(tmp_path, caplog):
    text = get_builtin_rig_path("turn").read_text().replace("home_deg: 36", "home_deg: 0", 1)
    (tmp_path / "rig.yaml").write_text(text)
    (tmp_path / "claw.xml").write_text(get_builtin_rig_path("turn").with_name("claw.xml").read_text())
    load_rig(tmp_path / "rig.yaml")
    assert "the object hits 'lower1' as it rotates" in caplog.text


@pytest.mark.parametrize("start_deg", [-60, -20, 20])
def test_builtin_claw_turns_the_valve_with_an_open_loop_gait(start_deg):
    rig = load_rig(get_builtin_rig_path("turn"))
    simulator, gait_deg = ModelSimulator(rig), np.repeat([(-20, 32), (-20, -15), (20, -15), (20, 32)], [5, 2, 5, 2], 0)
    simulator.set_state(simulator.home_deg, np.array([start_deg]))
    for step in range(40):
        joints_deg, goals_deg = simulator.get_servos_deg(), np.tile(gait_deg[(step + 2) % len(gait_deg)], 3)
        simulator.stream(goals_deg.clip(joints_deg - rig.max_step_deg, joints_deg + rig.max_step_deg))
    assert simulator.get_object_pose()[0] - start_deg > 240


def test_builtin_rigs_start_near_their_objects():
    assert_valve_is_near_but_clear(load_rig(get_builtin_rig_path("turn")))
    assert_tip_can_surround_cube(load_rig(get_builtin_rig_path("push")))


def test_init_drafts_a_trainable_rig_for_the_builtin_arm(init_rig):
    result, rig = init_rig(get_builtin_rig_path("push").with_name("arm.xml"), "cube")
    _, command, task, _, path = shlex.split(result["next"])
    assert (command, describe_problem(task, path).rig) == ("train", rig)
    assert rig.model.startswith("../")
    assert np.asarray(Image.open(result["picture"])).std() > 10
    assert_tip_can_surround_cube(rig)


def test_init_drafts_dclaw_as_published(init_rig, external_data):
    result, rig = init_rig(external_data / "dclaw/dclaw/assets/dclaw3xh_valve3_v0.xml", "valve_OBJRx")
    assert rig.joint_names == [f"{finger}{joint}" for finger in ("FFJ1", "MFJ2", "THJ3") for joint in range(3)]
    assert [joint.range_deg for joint in rig.joints[:2]] == [(-23, 25), (-87, 87)]
    assert (result["task"], compile_at_home(rig)[0].njnt) == ("turn", 10)
    assert_valve_is_near_but_clear(rig)


def test_init_drafts_so101_as_published(init_rig, external_data):
    result, rig = init_rig(external_data / "so101/so101_new_calib.urdf", "cube")
    assert (rig.joint_names[0], rig.joint_names[-1]) == ("shoulder_pan", "gripper")
    assert rig.joints[-1].range_deg == (-3, 3)
    assert "'base_link / shoulder_link'" in result["repairs"][1]
    assert_tip_can_surround_cube(rig)


def test_init_uses_a_clear_keyframe_and_accepts_the_objects_body(init_rig):
    keyframe = '<keyframe><key qpos="0 0 0"/><key name="home" qpos="-0.5 0.25 0"/></keyframe>'
    _, rig = init_rig(edit_model(ARM_MJCF, mujoco=keyframe), "wheel")
    assert (rig.object.joint, [joint.home_deg for joint in rig.joints]) == ("valve", [-28.6, 14.3])


def test_init_finds_a_pose_beside_the_cube_for_a_planar_arm(init_rig):
    planar = edit_model(ARM_URDF, ('xyz="0 1 0"', 'xyz="0 0 1"'), ('xyz="0 0 0.1"', 'xyz="0 0 0.03"'))
    _, rig = init_rig(planar, "cube")
    model, joints, qpos = compile_at_home(rig)
    tip_m = Reach(model, joints, model.jnt_range[joints], qpos).get_tip(qpos)
    assert 0.03 < np.linalg.norm(tip_m - model.body("cube").pos) < 0.08


def test_init_orders_numbered_joints_by_number(init_rig):
    _, rig = init_rig(edit_model(ARM_URDF, ('"shoulder"', '"1"'), ('"elbow"', '"0"')), "cube")
    assert rig.joint_names == ["0", "1"]


@pytest.mark.parametrize(
    "name", ["true", "1e3", "\U0001f916", "肘 é", "a\u00a0b\u200bc", "\u201cq\u201d", "\"a': {#,\\ <&>\n${x}"]
)
def test_any_joint_name_survives_drafting_and_storage(init_rig, name):
    _, rig = init_rig(edit_model(ARM_MJCF, ('"elbow"', quoteattr(name))), "valve")
    assert rig.joint_names == ["shoulder", name]
    assert validate_rig(parse_yaml(to_yaml(rig).encode(), "rig"), "rig") == rig


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["new.yaml", "--model", "arm.xml"], "--object: 'valve', or 'cube'"),
        (["new.yaml", "--model", "arm.xml", "--object", "valv"], "Did you mean 'valve'?"),
        (["new.yaml", "--model", "arm.xml", "--object", "base"], "several joints"),
        (["new.yaml", "--model", "gone.xml", "--object", "cube"], "gone.xml: It does not exist"),
        (["new.yaml", "--model", "arm.xml", "--port", "x"], "Remove --port"),
        (["new.yaml", "--object", "cube"], "Add --model"),
        (["rig.yaml", "--model", "arm.xml", "--object", "valve"], "rig.yaml exists"),
        (["photo.yaml", "--model", "arm.xml", "--object", "valve"], "photo.png exists"),
        (["arm.xml", "--model", "arm.xml", "--object", "valve", "--force"], "is the rig file to write"),
    ],
)
def test_init_refuses_mistakes_and_writes_nothing(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    files = {"arm.xml": ARM_MJCF, "rig.yaml": RIG, "photo.png": ""}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    output = cli("rig", "init", *arguments)
    assert (output.status, message in output.err) == (2, True), output.err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files
