"""Preparation keeps a model's physics, and repairs what is unambiguous."""

import mujoco
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import ConvexHull
from support.model_files import (
    ARM_MJCF,
    ARM_URDF,
    BOX,
    INERTIAL,
    LIMIT,
    edit_model,
    format_mesh_collision,
    prepare_text,
    write_box_mesh,
)

from griplab.components.simulation.documents import MAX_HULL_VERTICES, validate_prepared_mjcf
from griplab.components.simulation.meshes import simplify_hull
from griplab.components.simulation.structure import compute_kinematics

SEEDS = st.integers(0, 2**32 - 1)
FINGER = """<link name="finger">{inertial}</link>
<joint name="knuckle" type="{type}">
  <parent link="lower"/><child link="finger"/><origin xyz="0.1 0 0"/><axis xyz="0 1 0"/>{extra}
</joint>"""


@pytest.fixture
def prepare_urdf(tmp_path):
    return lambda *edits, options=None, **insertions: prepare_text(
        tmp_path / "arm" / "urdf" / "arm.urdf", edit_model(ARM_URDF, *edits, **insertions), **options or {}
    )


@pytest.fixture
def prepare_mjcf(tmp_path):
    return lambda *edits, options=None, **insertions: prepare_text(
        tmp_path / "arm.xml", edit_model(ARM_MJCF, *edits, **insertions), **options or {}
    )


def has_repair(prepared, text):
    return any(text in repair for repair in prepared.repairs)


def simulate_goals(model, goals, duration_s=1.0):
    data = mujoco.MjData(model)
    data.ctrl[:] = goals
    mujoco.mj_step(model, data, round(duration_s / model.opt.timestep))
    return data


def format_numbers(values):
    return " ".join(map(str, values))


@given(SEEDS)
def test_random_urdf_tree_matches_mujocos_own_parser(tmp_path_factory, seed):
    rng, parts, names = np.random.default_rng(seed), ['<link name="link0"/>'], []

    def draw_origin(scale):
        return f'<origin xyz="{format_numbers(rng.normal(0, scale, 3))}" rpy="{format_numbers(rng.normal(0, 2, 3))}"/>'

    for index in range(1, rng.integers(2, 8)):
        joint_type = rng.choice(["revolute", "continuous", "fixed"]) if index > 1 else "revolute"
        names += [f"joint{index}"] * (joint_type != "fixed")
        inertia = '<inertia ixx="3e-4" iyy="4e-4" izz="5e-4" ixy="2e-5" ixz="-3e-5" iyz="1e-5"/>'
        parts += [
            f'<link name="link{index}"><inertial>{draw_origin(0.02)}<mass value="0.2"/>{inertia}</inertial>'
            f'<collision>{draw_origin(0.03)}<geometry><cylinder radius="0.002" length="0.004"/></geometry></collision>'
            "</link>",
            f'<joint name="joint{index}" type="{joint_type}"><parent link="link{rng.integers(index)}"/>'
            f'<child link="link{index}"/>{draw_origin(0.1)}<axis xyz="{format_numbers(rng.normal(size=3))}"/>{LIMIT}'
            "</joint>",
        ]
    compiler = '<mujoco><compiler fusestatic="false"/></mujoco>'
    text = f'<robot name="tree">{compiler}{"".join(rng.permutation(parts))}</robot>'
    order = tuple(map(str, rng.permutation(names)))
    model, _ = prepare_text(tmp_path_factory.mktemp("tree") / "a.urdf", text, joint_names=order, centre_mm=(2000, 0))
    reference, angles = mujoco.MjModel.from_xml_string(text), rng.uniform(-2, 2, len(names))
    model.dof_armature[:] = 0
    results = []
    for compiled in (model, reference):
        data = mujoco.MjData(compiled)
        for name, angle in zip(names, angles, strict=True):
            data.joint(name).qpos, data.joint(name).qvel = angle, 3 * angle
        mujoco.mj_forward(compiled, data)
        geoms = compiled.body_geomadr[[compiled.joint(name).bodyid[0] for name in names]]
        forces = [data.joint(name).qfrc_bias[0] for name in names]
        results.append(np.column_stack([data.geom_xpos[geoms], data.geom_xmat[geoms], forces]))
    np.testing.assert_allclose(*results, atol=2e-5)
    assert tuple(model.joint(joint).name for joint in model.actuator_trnid[:, 0]) == order


@given(SEEDS, st.sampled_from([1, 0.1, 0]))
def test_hull_is_small_and_close_to_the_mesh(seed, thickness):
    points = np.random.default_rng(seed).normal(size=(500, 3)) * [1, 0.5, thickness]
    hull = simplify_hull(points)
    planes = ConvexHull(hull).equations
    assert len(hull) <= MAX_HULL_VERTICES
    assert (points @ planes[:, :3].T + planes[:, 3]).max() < 0.02 * np.ptp(points, axis=0).max()


def test_flat_mjcf_has_the_same_dynamics(prepare_mjcf):
    insertions = {
        "lower": """<site name="tip" pos="0.1 0 0"/>
            <frame pos="0.1 0 0" euler="0.2 0 0.3"><body name="flap" gravcomp="0.3">
              <joint name="flap" stiffness="0.05" springref="0.3" ref="0.1" frictionloss="0.001"/>
              <geom name="flap" type="ellipsoid" size="0.01 0.005 0.008" pos="0.03 0 0" contype="0" conaffinity="0"/>
              <geom size="0.02" contype="0" conaffinity="0"/><site pos="0.03 0 0" name="end"/>
            </body></frame>""",
        "world": """<geom name="floor" type="plane" size="1 1 1" pos="0 0 0.05" contype="0" conaffinity="0"/>
            <site name="anchor" pos="0 0 0.3"/><site name="side" pos="0.1 0 0.3"/>
            <geom name="drum" size="0.03" pos="0.1 0 0.2" contype="0" conaffinity="0"/>
            <body name="strut" pos="0 0.1 0.1">
              <joint name="strut" type="ball"/><geom size="0.02" pos="0 0.05 0"/>
            </body>""",
        "mujoco": """<option timestep="0.01" integrator="implicitfast" cone="elliptic" impratio="3" fricmix="min"/>
            <contact><pair geom1="floor" geom2="flap" friction="0.3 0.3" margin="0.001"/></contact>
            <tendon>
              <spatial stiffness="0.5">
                <site site="anchor"/><geom geom="drum" sidesite="side"/><site site="tip"/>
              </spatial>
              <fixed name="sum"><joint joint="elbow" coef="0.5"/><joint joint="flap" coef="1"/></fixed>
            </tendon>
            <equality>
              <tendon tendon1="sum" solref="0.5 1"/>
              <connect body1="strut" body2="upper" anchor="0 0 0.01" solref="1 1"/>
              <weld body1="strut" solref="2 1" torquescale="0.1" anchor="0.01 0 0"/>
            </equality>""",
    }
    model, prepared = prepare_mjcf(**insertions)
    reference = mujoco.MjModel.from_xml_string(edit_model(ARM_MJCF, **insertions))
    expected = simulate_goals(reference, [0.4, 0.2])
    assert expected.ncon
    np.testing.assert_allclose(simulate_goals(model, [0.4, 0.2]).qpos, expected.qpos, atol=1e-4)
    assert validate_prepared_mjcf(prepared.mjcf)
    assert prepared.repairs == ("Kept 'flap', 'strut' as passive or mimic joints, with no servo.",)


@pytest.mark.parametrize(("period_s", "timestep_s"), [(0.1, 0.01), (0.07, 0.01), (0.025, 0.025 / 3)])
def test_timestep_divides_the_control_period(prepare_mjcf, period_s, timestep_s):
    assert prepare_mjcf(options={"control_period_s": period_s})[0].opt.timestep == pytest.approx(timestep_s)


@pytest.mark.parametrize("effort", [0, 0.01, 1000])
def test_estimated_servos_track_goals_whatever_the_stated_effort(prepare_urdf, effort):
    dynamics = '<dynamics damping="3" friction="10"/>'
    model, prepared = prepare_urdf(('effort="10"', f'effort="{effort}"'), elbow=dynamics)
    np.testing.assert_allclose(simulate_goals(model, [-0.2, 0.2], 0.5).qpos[:2], [-0.2, 0.2], atol=0.025)
    assert model.actuator_forcerange[0, 1] == pytest.approx(3.5 * 9.81 * 0.1 * (0.05 + 0.15))
    assert has_repair(prepared, "Gave 'shoulder', 'elbow' position servos")
    assert has_repair(prepared, "Reduced the damping or friction of 'elbow'")


@pytest.mark.parametrize(
    ("actuator", "gain", "torque_nm", "repair"),
    [
        ('<position joint="elbow" kp="1" gear="2" forcerange="-1 1"/>', 4, 2, None),
        ('<general joint="elbow" biastype="affine" gainprm="5" biasprm="0 -5 -0.1" forcerange="-1 1"/>', 5, 1, None),
        ('<motor joint="elbow" gear="0.1" ctrlrange="-1 1"/>', 0.1 / np.radians(4), 0.1, "Replaced the actuators"),
        ('<position joint="elbow" kp="1000" forcerange="-1 1"/>', 21, 1, "Lowered the gain of 'elbow'"),
    ],
)
def test_actuators_become_position_servos(prepare_mjcf, actuator, gain, torque_nm, repair):
    model, prepared = prepare_mjcf(('<position joint="elbow" kp="3"/>', actuator + '<motor joint="valve"/>'))
    assert model.nu == 2
    assert model.actuator_gainprm[1, 0] == pytest.approx(gain, rel=0.05)
    assert model.actuator_forcerange[1, 1] == pytest.approx(torque_nm)
    assert not model.actuator_biasprm[:, 2].any()
    assert simulate_goals(model, [0, -0.3]).qpos[1] == pytest.approx(-0.3, abs=0.02)
    assert has_repair(prepared, repair) if repair else not prepared.repairs


def test_undamped_servo_settles(prepare_mjcf):
    model, prepared = prepare_mjcf((' damping="0.1" armature="0.001"', ""))
    assert np.abs(simulate_goals(model, [-0.3, 0.3]).qvel).max() < 1e-3
    assert model.dof_armature[:2].all()
    assert has_repair(prepared, "Added damping to 'shoulder', 'elbow'")


@pytest.mark.parametrize(
    ("reference", "location", "repair"),
    [
        ("tip.stl", "urdf/tip.stl", None),
        ("tip.obj", "urdf/tip.obj", None),
        ("package://arm/meshes/tip.stl", "meshes/tip.stl", "package://"),
        ("package://renamed_description/meshes/my%20tip.stl", "meshes/my tip.stl", "package://"),
        ("package://other/meshes/tip.stl", "../other/meshes/tip.stl", "package://"),
        ("file://$(find arm)/meshes/tip.stl", "meshes/tip.stl", "package://"),
        ("file:///home/maker/arm/meshes/tip.stl", "meshes/tip.stl", "file://"),
        ("C:\\maker\\meshes\\tip.stl", "urdf/meshes/tip.stl", "separators"),
        ("..\\Meshes\\TIP.STL", "meshes/tip.stl", "separators"),
        ("meshes/tip.stl", "meshes/tip.stl", "directory"),
        ("tip.dae", "urdf/tip.stl", "STL or OBJ copy"),
    ],
)
def test_mesh_paths_are_resolved(prepare_urdf, tmp_path, reference, location, repair):
    (tmp_path / "arm").mkdir()
    write_box_mesh(tmp_path / "arm" / location)
    model, prepared = prepare_urdf(lower=format_mesh_collision(reference))
    assert np.linalg.norm(model.mesh_vert, axis=1) == pytest.approx([0.01 * 3**0.5] * 8, abs=1e-4)
    assert has_repair(prepared, repair) if repair else len(prepared.repairs) == 2
    assert "tip" not in prepared.mjcf


@pytest.mark.parametrize(("size", "is_ascii"), [(0.02, True), (20, False)])
def test_ascii_and_millimeter_meshes_keep_their_mass(prepare_mjcf, tmp_path, size, is_ascii):
    write_box_mesh(tmp_path / "meshes" / "tip.stl", size, is_ascii)
    model, prepared = prepare_mjcf(
        lower='<body name="tip" pos="0.1 0 0"><geom type="mesh" mesh="tip"/></body>',
        mujoco='<compiler meshdir="meshes"/><asset><mesh file="tip.stl"/></asset>',
    )
    assert model.body("tip").mass[0] == pytest.approx(0.008, rel=1e-4)
    assert has_repair(prepared, "Scaled 'tip.stl' from millimeters") == (size > 1)


def test_missing_visual_files_are_harmless(prepare_urdf, prepare_mjcf):
    visual = format_mesh_collision("gone.dae", "visual").replace("<geometry>", '<material name="red"/><geometry>')
    model, _ = prepare_urdf(lower=visual, robot='<material name="red"><color rgba="1 0 0 0.5"/></material>')
    assert list(model.geom_rgba[model.body("lower").geomadr[0]]) == [1, 0, 0, 1]
    model, prepared = prepare_mjcf(
        lower='<geom type="mesh" mesh="gone" material="wood" contype="0" conaffinity="0"/>',
        mujoco='<asset><mesh file="gone.stl"/><texture name="t" file="gone.png"/><material name="wood" texture="t"/>'
        '</asset><sensor><jointpos joint="elbow"/></sensor>',
    )
    assert (model.ngeom, model.nmesh) == (3, 0)
    assert has_repair(prepared, "visual mesh 'gone.stl'")


def test_urdf_without_collisions_uses_its_visuals(prepare_urdf):
    model, prepared = prepare_urdf(("collision>", "visual>"))
    assert model.ngeom == 5
    assert has_repair(prepared, "visual shapes")


@pytest.mark.parametrize(
    ("edit", "repair"),
    [
        (('ixx="1e-5" iyy="8e-5" izz="8e-5"', 'ixx="0" iyy="0" izz="0"'), "invalid inertia of 'upper', 'lower'"),
        (('ixx="1e-5"', 'ixx="1"'), "invalid inertia"),
        (('ixx="1e-5"', 'ixx="1e-5" ixy="1"'), "invalid inertia"),
        (('value="0.1"', 'value="0"'), "missing mass of 'upper', 'lower'"),
    ],
)
def test_invalid_inertials_are_estimated(prepare_urdf, edit, repair):
    model, prepared = prepare_urdf(edit)
    assert 0.005 < model.body("lower").mass[0] <= 0.1
    assert 1e-6 < model.body("lower").inertia.min() < 1e-4
    assert has_repair(prepared, repair)


def test_overlapping_links_do_not_jam(prepare_urdf):
    collar = '<collision><origin xyz="-0.1 0 -0.02"/><geometry><sphere radius="0.02"/></geometry></collision>'
    model, prepared = prepare_urdf(('length="0.08"', 'length="0.14"'), ('radius="0.02"', 'radius="0.03"'))
    assert simulate_goals(model, [-0.3, 0]).qpos[0] == pytest.approx(-0.3, abs=0.03)
    assert has_repair(prepared, "overlap at rest: 'base / upper'")
    assert has_repair(prepare_urdf(lower=collar, options={"home_deg": (0, 0)})[1], "'base / lower'")


def test_mimic_joint_follows_its_leader(prepare_urdf):
    finger = FINGER.format(inertial=INERTIAL, type="continuous", extra='<mimic joint="elbow" multiplier="-0.5"/>')
    model, prepared = prepare_urdf(robot=finger)
    data = simulate_goals(model, [-0.3, -0.4])
    assert data.joint("knuckle").qpos[0] == pytest.approx(-0.5 * data.joint("elbow").qpos[0], abs=0.01)
    assert not model.joint("knuckle").limited[0]
    assert has_repair(prepared, "Kept 'knuckle'")
    assert prepare_urdf(robot=finger, options={"joint_names": ("shoulder", "elbow", "knuckle")})[0].neq == 0
    assert prepare_urdf(robot=finger, options={"joint_names": ("shoulder",)})[1].locked_joints == ("elbow", "knuckle")


def test_unlisted_slide_is_locked_within_its_limits(prepare_urdf):
    limit = '<limit lower="0.01" upper="0.04"/>'
    model, prepared = prepare_urdf(robot=FINGER.format(inertial=INERTIAL + BOX, type="prismatic", extra=limit))
    assert compute_kinematics(model, model.qpos0).body("finger").xpos == pytest.approx([0.2, 0.01, 0.1])
    assert model.body("finger").jntnum[0] == 0
    assert has_repair(prepared, "Locked 'knuckle'")


def test_floating_base_is_fixed_and_overlay_is_removed(prepare_mjcf):
    model, prepared = prepare_mjcf(
        base='<freejoint/><geom size="0.005" pos="-0.03 0 0"/>',
        world='<body name="ghost"><joint name="ghost"/><geom size="0.1" contype="0" conaffinity="0"/></body>'
        '<body name="handle" mocap="true" pos="0 0 0.1"/>',
        mujoco='<equality><weld body1="handle" body2="base"/></equality>',
    )
    assert [model.joint(index).name for index in range(model.njnt)] == ["shoulder", "elbow", "valve"]
    assert prepared.repairs == (
        "Removed the visual-only joints 'ghost'.",
        "Fixed the floating body 'base' to the world.",
    )


def test_nested_includes_are_expanded(prepare_mjcf, tmp_path):
    write_box_mesh(tmp_path / "parts" / "tip.stl")
    (tmp_path / "parts" / "outer.xml").write_text('<mujoco><include file="inner.xml"/></mujoco>')
    (tmp_path / "parts" / "inner.xml").write_text(
        '<mujocoinclude><asset><mesh file="tip.stl"/></asset></mujocoinclude>'
    )
    model, _ = prepare_mjcf(lower='<geom type="mesh" mesh="tip"/>', mujoco='<include file="parts\\outer.xml"/>')
    assert model.nmesh == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_encoding_does_not_change_the_result(tmp_path, encoding):
    text = ARM_URDF.replace('"upper"', '"bras supérieur"')
    variant = "\r\n<!-- a -- b -->" + text.replace("\n", "\r\n")
    expected = prepare_text(tmp_path / "plain.urdf", text)[1]
    assert prepare_text(tmp_path / "variant.urdf", variant.encode(encoding))[1] == expected


@pytest.mark.parametrize(
    ("support", "height_m"),
    [
        ('<geom type="plane" size="1 1 1" pos="0 0 -0.05"/>', -0.05),
        (
            '<geom type="plane" size="1 1 1" pos="0 0 -1"/>'
            '<geom name="desk" type="box" size="1 1 0.01" pos="0 0 -0.03"/>',
            -0.02,
        ),
    ],
)
def test_models_own_free_body_rests_on_its_support(prepare_mjcf, support, height_m):
    puck = '<body name="puck" pos="0.1 0.1 0.3"><freejoint/><geom type="cylinder" size="0.02 0.01"/></body>'
    model, prepared = prepare_mjcf(world=support + puck, options={"object_body": "puck", "centre_mm": None})
    assert model.body("puck").pos == pytest.approx([0.1, 0.1, height_m + 0.01])
    assert simulate_goals(model, [0, 0]).body("puck").xpos == pytest.approx(model.body("puck").pos, abs=0.001)
    assert model.geom("table").pos[2] == pytest.approx(height_m, abs=0.011)
    assert (prepared.centre_mm, prepared.is_cube_added) == ((100, 100), False)


def test_added_cube_rests_within_reach(prepare_urdf):
    model, prepared = prepare_urdf(options={"centre_mm": None, "cube_size_mm": 30, "cube_mass_kg": 0.02})
    x_mm, y_mm = prepared.centre_mm
    assert 70 < x_mm < 150
    assert model.body("cube").mass[0] == pytest.approx(0.02)
    assert simulate_goals(model, [0, 0]).body("cube").xpos == pytest.approx([x_mm / 1000, y_mm, 0.015], abs=0.001)
