"""Small MJCF, URDF and STL files, for the tests of model loading."""

from itertools import product

import mujoco
import numpy as np
from scipy.spatial import ConvexHull

from griplab.components.simulation.meshes import STL_TRIANGLE
from griplab.components.simulation.model import ModelRequest, prepare_model
from griplab.components.simulation.model_checks import check_model

BOX = '<collision><origin xyz="0.05 0 0"/><geometry><box size="0.06 0.02 0.02"/></geometry></collision>'
INERTIAL = '<inertial><origin xyz="0.05 0 0"/><mass value="0.1"/><inertia ixx="1e-5" iyy="8e-5" izz="8e-5"/></inertial>'
LIMIT = '<limit lower="-2" upper="2" effort="10"/>'
ARM_URDF = f"""<?xml version="1.0" encoding="utf-8"?>
<robot name="arm">
  <link name="base">
    <collision><origin xyz="0 0 0.04"/><geometry><cylinder radius="0.02" length="0.08"/></geometry></collision>
  </link>
  <link name="upper">{INERTIAL}{BOX}</link>
  <link name="lower">{INERTIAL}{BOX}<!--lower--></link>
  <joint name="shoulder" type="revolute">
    <parent link="base"/><child link="upper"/><origin xyz="0 0 0.1"/><axis xyz="0 1 0"/>{LIMIT}
  </joint>
  <joint name="elbow" type="revolute">
    <parent link="upper"/><child link="lower"/><origin xyz="0.1 0 0"/><axis xyz="0 1 0"/>{LIMIT}<!--elbow-->
  </joint>
  <!--robot-->
</robot>
"""
ARM_MJCF = """<mujoco>
  <compiler angle="radian"/>
  <default><joint axis="0 1 0" damping="0.1" armature="0.001"/></default>
  <worldbody>
    <body name="base" pos="0 0 0.1"><!--base-->
      <body name="upper">
        <joint name="shoulder" range="-2 2"/><geom type="capsule" fromto="0 0 0 0.1 0 0" size="0.01"/>
        <body name="lower" pos="0.1 0 0">
          <joint name="elbow" range="-2 2"/><geom type="capsule" fromto="0 0 0 0.1 0 0" size="0.01"/><!--lower-->
        </body>
      </body>
    </body>
    <body name="wheel" pos="0.15 0 0">
      <joint name="valve" axis="0 0 1"/><geom type="box" size="0.03 0.005 0.01"/>
    </body>
    <!--world-->
  </worldbody>
  <actuator><position joint="shoulder" kp="3"/><position joint="elbow" kp="3"/></actuator>
  <!--mujoco-->
</mujoco>
"""


def edit_model(text, *replacements, **insertions):
    """Return `text` with (old, new) `replacements`, and with `insertions` at the comments that they name."""
    for old, new in (*replacements, *((f"<!--{name}-->", content) for name, content in insertions.items())):
        assert old in text
        text = text.replace(old, new)
    return text


def format_mesh_collision(filename, tag="collision"):
    return f'<{tag}><geometry><mesh filename="{filename}"/></geometry></{tag}>'


def write_box_mesh(path, size=0.02, is_ascii=False):
    """Write a cube with the edge length `size` as OBJ, or as binary or ASCII STL."""
    corners = np.array(list(product((-0.5, 0.5), repeat=3))) * size
    faces = [face if np.linalg.det(corners[face]) > 0 else face[::-1] for face in ConvexHull(corners).simplices]
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".obj":
        lines = [f"v {x} {y} {z}\n" for x, y, z in corners] + [f"f {a + 1} {b + 1} {c + 1}\n" for a, b, c in faces]
        path.write_text("".join(lines))
    elif is_ascii:
        loops = ("".join(f"vertex {x} {y} {z}\n" for x, y, z in corners[face]) for face in faces)
        facets = "".join(f"facet normal 0 0 0\nouter loop\n{loop}endloop\nendfacet\n" for loop in loops)
        path.write_text(f"solid box\n{facets}endsolid box\n")
    else:
        triangles = np.zeros(len(faces), STL_TRIANGLE)
        triangles["vertices"] = corners[np.array(faces)]
        path.write_bytes(b"solid".ljust(80) + len(faces).to_bytes(4, "little") + triangles.tobytes())


def prepare_text(path, content, **options):
    """Write `content` to `path`, prepare and check it, and return the compiled model and the PreparedModel."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    is_mjcf = path.suffix == ".xml" and "object_body" not in options
    defaults = {"object_joint": "valve"} if is_mjcf else {"object_body": "cube", "centre_mm": (150, 100)}
    request = ModelRequest(**{"joint_names": ("shoulder", "elbow")} | defaults | options)
    prepared = prepare_model(path, request)
    check_model(prepared.mjcf, request)
    return mujoco.MjModel.from_xml_string(prepared.mjcf), prepared
