"""A model that cannot be repaired is refused with its cause, and a stored model is validated."""

import pytest
from support.model_files import ARM_MJCF, ARM_URDF, edit_model, format_mesh_collision, prepare_text, write_box_mesh

from griplab.components.errors import UserError
from griplab.components.simulation.documents import validate_prepared_mjcf
from griplab.components.simulation.model_files import MAX_INCLUDE_DEPTH, MAX_XML_BYTES
from griplab.components.simulation.source_model import MAX_MESH_BYTES

ELBOW = '<joint name="elbow" type="revolute">'
ENTITIES = "".join(f'<!ENTITY e{level + 1} "{f"&e{level};" * 10}">' for level in range(9))
URDF_ERRORS = {
    "collision mesh 'package://arm/gone.stl' of 'lower' is missing": edit_model(
        ARM_URDF, lower=format_mesh_collision("package://arm/gone.stl")
    ),
    "Expand it with `xacro": edit_model(ARM_URDF, robot='<xacro:property name="a" value="1"/>'),
    "xacro template": edit_model(ARM_URDF, ('radius="0.02"', 'radius="${radius}"')),
    "slide .prismatic. joint.*only hinges": edit_model(ARM_URDF, (ELBOW, ELBOW.replace("revolute", "prismatic"))),
    "unsupported type 'planar'": edit_model(ARM_URDF, (ELBOW, ELBOW.replace("revolute", "planar"))),
    "no joint 'elbow'.*Did you mean 'Elbow'": edit_model(ARM_URDF, ('"elbow"', '"Elbow"')),
    "unknown link 'uper'. Did you mean 'upper'": edit_model(ARM_URDF, ('parent link="upper"', 'parent link="uper"')),
    "form a loop": edit_model(ARM_URDF, ('parent link="base"', 'parent link="lower"')),
    "'base', 'spare' have no parent": edit_model(ARM_URDF, robot='<link name="spare"/>'),
    "unique name": edit_model(ARM_URDF, robot='<link name="lower"/>'),
    "mimics the unknown joint": edit_model(ARM_URDF, elbow='<mimic joint="wrist"/>'),
    "joint 'elbow', xyz='0,1 0 0'.*decimal separator": edit_model(ARM_URDF, ('xyz="0.1 0 0"', 'xyz="0,1 0 0"')),
    "value='nan' must be a finite number": edit_model(ARM_URDF, ('value="0.1"', 'value="nan"')),
    "negative mass": edit_model(ARM_URDF, ('value="0.1"', 'value="-1"')),
    "above its upper limit": edit_model(ARM_URDF, ('lower="-2"', 'lower="3"')),
    "convert it to meters": edit_model(ARM_URDF, ('xyz="0.1 0 0"', 'xyz="100 0 0"')),
    "not valid MJCF or URDF.*line 7": ARM_URDF[: ARM_URDF.index("<!--lower")],
    "root element is <sdf>": "<sdf/>",
    "declares an entity": f'<!DOCTYPE robot [<!ENTITY e0 "a">{ENTITIES}]><robot name="&e9;"/>',
    "nests over 80 levels": "<robot>" * 1000,
    "over 50,000 elements": "<robot>" + "<a/>" * 60_000,
    "over the limit of 5,000,000 bytes": ARM_URDF + " " * MAX_XML_BYTES,
}
MJCF_ERRORS = {
    "is a ball joint": edit_model(ARM_MJCF, ('name="elbow" range="-2 2"', 'name="elbow" type="ball"')),
    "no joint 'valve', which `object.joint` names": edit_model(ARM_MJCF, ('"valve"', '"knob"')),
    "'wheel' has no collision shape": edit_model(ARM_MJCF, ('type="box"', 'type="box" contype="0" conaffinity="0"')),
    "included file 'gone.xml' is missing": edit_model(ARM_MJCF, mujoco='<include file="gone.xml"/>'),
    "includes itself": edit_model(ARM_MJCF, mujoco='<include file="arm.xml"/>'),
    "<flexcomp> is not supported": edit_model(ARM_MJCF, world='<flexcomp count="999 999 999"/>'),
    "1,000,004 bodies, over the limit": edit_model(
        ARM_MJCF, world='<replicate count="1000"><replicate count="1000"><body/></replicate></replicate>'
    ),
    "603 collision geoms, over the limit": edit_model(ARM_MJCF, world='<geom size="0.01"/>' * 600),
    "contacts at once": edit_model(
        ARM_MJCF, world='<geom size="0.5" pos="0 0 0.1"/>' * 60, lower='<geom size="0.01"/>' * 60
    ),
    "parameters of mesh": edit_model(ARM_MJCF, mujoco='<asset><mesh builtin="cone" params="999999 1"/></asset>'),
    "MuJoCo cannot compile it.*colour": edit_model(ARM_MJCF, world='<geom size="0.01" colour="red"/>'),
    "unstable: joint 'shoulder' has the gain 1e.09": edit_model(ARM_MJCF, ('kp="3"', 'kp="1e9" forcerange="-1 1"')),
    "range='nan 2' of <joint> shoulder must be finite": edit_model(ARM_MJCF, ("-2 2", "nan 2")),
    "negative gain, damping": edit_model(ARM_MJCF, ('damping="0.1"', 'damping="-0.1"')),
    "unstable: joint 'valve' diverges": edit_model(ARM_MJCF, ('"valve"', '"valve" stiffness="1e7" springref="1"')),
}


@pytest.mark.parametrize("message", URDF_ERRORS | MJCF_ERRORS)
def test_invalid_model_is_refused(tmp_path, monkeypatch, capfd, message):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / ("arm.urdf" if message in URDF_ERRORS else "arm.xml")
    with pytest.raises(UserError, match=message):
        prepare_text(path, (URDF_ERRORS | MJCF_ERRORS)[message])
    assert (list(tmp_path.iterdir()), *capfd.readouterr()) == ([path], "", "")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranges_deg": ((-90, 90), (-120, 90))}, r"'elbow' exceeds the model's limits \[-114.6, 114.6\]"),
        ({"home_deg": (60, 0)}, "home pose, 'lower' penetrates the table"),
        ({"home_deg": (25, 0), "centre_mm": (150, 0)}, "'cube' penetrates 'lower'.*centre_mm"),
        ({"ranges_deg": ((-90, -45), (-10, 10)), "centre_mm": None}, "cannot reach the table"),
        ({"object_body": "cub"}, "no body 'cub'.*Did you mean 'cube'"),
        ({"object_body": "lower"}, "not a free body"),
        ({"joint_names": ("shoulder",), "object_joint": "elbow", "object_body": None}, "part of the robot's"),
    ],
)
def test_rig_that_does_not_match_its_model_is_refused(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        prepare_text(tmp_path / "arm.urdf", ARM_URDF, **options)


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("tip.stl", lambda file: file.truncate(200), "truncated"),
        ("tip.obj", lambda file: file.truncate(0), "truncated"),
        ("tip.stl", lambda file: file.write(b"version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
        ("tip.stl", lambda file: file.truncate(MAX_MESH_BYTES + 1), "over the limit of 50,000,000 bytes"),
        ("tip.dae", lambda file: None, "Save an STL or OBJ copy"),
    ],
)
def test_unusable_collision_mesh_is_refused(tmp_path, name, corrupt, message):
    write_box_mesh(tmp_path / name)
    with (tmp_path / name).open("r+b") as file:
        corrupt(file)
    with pytest.raises(UserError, match=message):
        prepare_text(tmp_path / "arm.urdf", edit_model(ARM_URDF, lower=format_mesh_collision(name)))


@pytest.mark.parametrize(("depth", "width", "message"), [(MAX_INCLUDE_DEPTH + 1, 1, "nest over"), (8, 9, "200 files")])
def test_include_expansion_is_limited(tmp_path, depth, width, message):
    for level in range(depth + 1):
        includes = f'<include file="{level + 1}.xml"/>' * width * (level < depth)
        (tmp_path / f"{level}.xml").write_text(f"<mujoco>{includes}</mujoco>")
    with pytest.raises(UserError, match=message):
        prepare_text(tmp_path / "arm.xml", edit_model(ARM_MJCF, mujoco='<include file="0.xml"/>'))


@pytest.mark.parametrize(
    "content",
    [
        '<include file="other.xml"/>',
        '<asset><mesh file="other.stl"/></asset>',
        '<extension><plugin plugin="mujoco.pid"/></extension>',
        '<size memory="100G"/>',
        '<option iterations="1000000000"/>',
        '<option timestep="1e-9"/>',
        '<worldbody><replicate count="1000000"><body/></replicate></worldbody>',
        f"<worldbody>{'<body/>' * 300}</worldbody>",
        '<?ignored > <include file="other.xml"/> ?>',
        "<worldbody>",
    ],
    ids=lambda content: content[:24],
)
def test_stored_mjcf_cannot_read_files_or_exhaust_resources(content):
    with pytest.raises(ValueError, match="not a model that griplab prepared"):
        validate_prepared_mjcf(f"<mujoco>{content}</mujoco>")
