"""Adds the table and the cube to a flattened model, and puts a free object on the table."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element

import mujoco
import numpy as np

from ..errors import UserError
from .documents import add_element, get_section, set_attributes
from .flattening import POSE_DECIMALS
from .joint_selection import ADDED_CUBE
from .messages import RepairLog
from .reach import Reach
from .source_model import get_unique_name
from .structure import clip_to_limits, compute_kinematics, get_subtree_mask, get_surface_points

TABLE = "table"
TABLE_COLOR = (0.82, 0.8, 0.76, 1)
CUBE_COLOR = (0.85, 0.25, 0.2, 1)
CUBE_FRICTION = 0.4
"""Plastic on wood. MuJoCo's default of 1 would make a cube tip over instead of sliding."""
LINK_CLEARANCE_M = 0.002
"""Between the table and a moving link that hangs below the robot's base."""


def add_table(root: Element, model: mujoco.MjModel, object_name: str, repairs: RepairLog) -> float:
    """Name the surface under the object `table`, or add one, and return its height. `model` is `root`, compiled."""
    data = compute_kinematics(model, clip_to_limits(model, model.qpos0))
    body = mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_BODY, object_name)
    elements = [geom for parent in root.iter() if parent.tag.endswith("body") for geom in parent.findall("geom")]
    support, height_m = _find_support(model, data, body)
    names = {geom.get("name", "") for geom in elements}
    if support is None or TABLE not in names:
        for element in root.iter():  # Also the pairs and tendons that refer to a renamed geom.
            for key in ("geom", "geom1", "geom2", *(["name"] if element.tag == "geom" else [])):
                if element.get(key) == TABLE:
                    element.set(key, get_unique_name(TABLE, names))
                elif support is not None and element.get(key) == model.geom(support).name:
                    element.set(key, TABLE)
    if support is None:
        plane = add_element(get_section(root, "worldbody"), "geom", name=TABLE, type="plane", size=(0, 0, 0.05))
        set_attributes(plane, pos=(0, 0, height_m), friction=CUBE_FRICTION, rgba=TABLE_COLOR, **_get_masks(root))
        repairs.add(f"Added a table at the model's lowest point, z = {height_m * 1000:.1f} mm.")
    elif TABLE not in names:
        elements[support].set("name", TABLE)
    return height_m


def _find_support(model: mujoco.MjModel, data: mujoco.MjData, body: int) -> tuple[int | None, float]:
    """Return the fixed geom that supports the object `body` (-1 for a new one), or None, and the table's height."""
    is_fixed, heights_m = model.body_weldid[model.geom_bodyid] == 0, dict[int, float]()
    for geom in map(int, np.flatnonzero(is_fixed)):
        points_m = get_surface_points(model, data, [geom])
        if not len(points_m):
            if data.geom_xmat[geom, 8] > 0.999:
                heights_m[geom] = data.geom_xpos[geom, 2]
        elif body < 0:
            if TABLE in (model.geom(geom).name, model.body(model.geom_bodyid[geom]).name):
                heights_m[geom] = points_m[:, 2].max()
        elif np.all(data.xipos[body] > [*points_m.min(axis=0)[:2], points_m[:, 2].max()]) and np.all(
            data.xipos[body, :2] < points_m.max(axis=0)[:2]
        ):
            heights_m[geom] = points_m[:, 2].max()
    if heights_m:
        support = max(heights_m, key=heights_m.__getitem__)
        return support, float(heights_m[support])
    is_link = ~is_fixed & ~get_subtree_mask(model, [body] if body >= 0 else [])[model.geom_bodyid]
    base_m, links_m = (
        get_surface_points(model, data, np.flatnonzero(mask))[:, 2].min(initial=np.inf) for mask in (~is_link, is_link)
    )
    return None, round(float(base_m if base_m <= links_m else links_m - LINK_CLEARANCE_M), 5)


def _get_masks(root: Element) -> dict[str, int | None]:
    """Return the contact masks of a geom that collides with all others."""
    mask = 1
    for geom in root.findall("worldbody//geom"):
        mask |= int(geom.get("contype", 1)) | int(geom.get("conaffinity", 1))
    return dict.fromkeys(("contype", "conaffinity"), None if mask == 1 else mask)


def find_cube_centre(
    model: mujoco.MjModel,
    joints: Sequence[int],
    ranges_rad: np.ndarray,
    qpos: np.ndarray,
    table_m: float,
    size_m: float,
) -> np.ndarray:
    """Return a position [2] for the cube, in meters and rounded to 5 mm, around which the robot's tip has room."""
    centre_m = Reach(model, joints, ranges_rad, qpos).find_centre(table_m, size_m)
    if centre_m is None:
        raise UserError(
            f"The robot's tip cannot reach the table at z = {table_m * 1000:.0f} mm within the joints' ranges. "
            "Widen `range_deg`, add a plane at the table's height to the model, or set `object.centre_mm`."
        )
    return (centre_m * 200).round() / 200 + 0


def add_cube(root: Element, centre_m: np.ndarray, table_m: float, size_m: float, mass_kg: float) -> None:
    """Add a free cube that rests at `centre_m` on a table at the height `table_m`."""
    masks, used_names = _get_masks(root), {element.get("name", "") for element in root.iter()}
    name = get_unique_name(ADDED_CUBE, used_names)
    body = add_element(get_section(root, "worldbody"), "body", name=ADDED_CUBE, pos=(*centre_m, table_m + size_m / 2))
    add_element(body, "inertial", pos=(0, 0, 0), mass=mass_kg, diaginertia=[mass_kg * size_m**2 / 6] * 3)
    add_element(body, "joint", name=name, type="free")
    geom = add_element(body, "geom", name=name, type="box", size=[size_m / 2] * 3, rgba=CUBE_COLOR)
    set_attributes(geom, friction=CUBE_FRICTION, **masks)


def rest_on_table(root: Element, model: mujoco.MjModel, name: str, centre_m: np.ndarray, table_m: float) -> np.ndarray:
    """Move the free body `name` onto the table, at `centre_m` unless that is NaN, and return its position [2]."""
    body, data = model.body(name), compute_kinematics(model, model.qpos0)
    geoms = np.flatnonzero(get_subtree_mask(model, [body.id])[model.geom_bodyid])
    centre_m = np.where(np.isnan(centre_m), body.pos[:2], centre_m)
    height_m = body.pos[2] + table_m - get_surface_points(model, data, geoms)[:, 2].min()
    element = next(element for element in root.iter("body") if element.get("name") == name)
    set_attributes(element, pos=np.round([*centre_m, height_m], POSE_DECIMALS))
    return centre_m
