"""Converts URDF to MJCF, including the mimic joints and colors that MuJoCo's own parser omits."""

import math
from collections import Counter
from xml.etree.ElementTree import Element

from scipy.spatial.transform import Rotation

from ..errors import UserError, suggest_choice
from .documents import MAX_BODIES, MAX_XML_DEPTH, add_element, get_section, set_attributes
from .messages import RepairLog, format_names

JOINT_TYPES = {"revolute": "hinge", "continuous": "hinge", "prismatic": "slide", "spherical": "ball"}
INERTIA_ATTRIBUTES = ("ixx", "iyy", "izz", "ixy", "ixz", "iyz")


def convert_urdf(robot: Element, repairs: RepairLog) -> Element:
    """Return the MJCF of the URDF `robot`. Its root link is fixed to the world, and visuals supply only colors."""
    return _Converter(robot, repairs).convert()


class _Converter:
    def __init__(self, robot: Element, repairs: RepairLog) -> None:
        self.robot, self.repairs = robot, repairs
        self.links, self.joints = _index_by_name(robot, "link"), _index_by_name(robot, "joint")
        self.root = Element("mujoco", model=robot.get("name", "robot"))
        self.mesh_names: dict[tuple[str, tuple[float, ...]], str] = {}
        self.colors = {
            material.get("name"): color
            for material in robot.iter("material")
            if (color := material.find("color")) is not None
        }
        self.shape_tag = "visual" if robot.find("link/collision") is None else "collision"

    def convert(self) -> Element:
        if len(self.links) > MAX_BODIES:
            raise UserError(f"It has {len(self.links):,} links, over the limit of {MAX_BODIES}.")
        mesh_directory = _get_attribute(self.robot, "mujoco/compiler", "meshdir") or None
        add_element(self.root, "compiler", angle="radian", eulerseq="XYZ", meshdir=mesh_directory)
        if self.shape_tag == "visual":
            self.repairs.add("Used the visual shapes for collisions, since no link has a <collision>.")
        self._add_link(get_section(self.root, "worldbody"), self._find_root_link(), None, depth=0)
        reached = {body.get("name") for body in self.root.iter("body")} | {"world"}
        if unreached := [name for name in self.links if name not in reached]:
            raise UserError(f"The links {format_names(unreached)} form a loop, but URDF joints must form a tree.")
        for joint in self.joints.values():
            self._add_mimic(joint)
        return self.root

    def _find_root_link(self) -> str:
        for name, joint in self.joints.items():
            for role in ("parent", "child"):
                if (link := _get_attribute(joint, role, "link")) not in self.links:
                    raise UserError(
                        f"The {role} of joint {name!r} is the unknown link {link!r}. {suggest_choice(link, self.links)}"
                    )
        parent_counts = Counter(_get_attribute(joint, "child", "link") for joint in self.joints.values())
        if repeated := [name for name, count in parent_counts.items() if count > 1]:
            raise UserError(f"Link {repeated[0]!r} is the child of several joints, but URDF joints must form a tree.")
        roots = [name for name in self.links if name not in parent_counts]
        if len(roots) != 1:
            problem = f"{format_names(roots)} have no parent" if roots else "it has none"
            raise UserError(f"A URDF needs one root link, but {problem}. Connect all links by joints, as a tree.")
        return roots[0]

    def _add_link(self, parent: Element, name: str, joint: Element | None, depth: int) -> None:
        if depth > MAX_XML_DEPTH - 5:
            raise UserError(f"Its longest chain has over {MAX_XML_DEPTH - 5} links.")
        link = self.links[name]
        body = parent if name == "world" and joint is None else add_element(parent, "body", name=name)
        if body is not parent:
            self._add_inertial(body, link)
        if joint is not None:
            self._add_joint(body, joint)
        for shape in link.findall(self.shape_tag):
            self._add_geom(body, shape, link)
        for child_joint in self.joints.values():
            if _get_attribute(child_joint, "parent", "link") == name:
                # MuJoCo allows a free joint only at the top level, whose frame is the root link's.
                is_free = child_joint.get("type") == "floating" and joint is None
                child_parent = get_section(self.root, "worldbody") if is_free else body
                self._add_link(child_parent, _get_attribute(child_joint, "child", "link"), child_joint, depth + 1)

    def _add_inertial(self, body: Element, link: Element) -> None:
        if (inertial := link.find("inertial")) is None:
            return
        owner = f"link {link.get('name')!r}"
        pose = _read_origin(inertial, owner)
        xx, yy, zz, xy, xz, yz = (_read_numbers(inertial, "inertia", key, [0], owner)[0] for key in INERTIA_ATTRIBUTES)
        rotation = Rotation.from_euler("xyz", pose["euler"]).as_matrix()
        tensor = rotation @ [[xx, xy, xz], [xy, yy, yz], [xz, yz, zz]] @ rotation.T
        mass = _read_numbers(inertial, "mass", "value", [0], owner)
        full_inertia = tensor[[0, 1, 2, 0, 0, 1], [0, 1, 2, 1, 2, 2]]
        add_element(body, "inertial", pos=pose["pos"], mass=mass, fullinertia=full_inertia)

    def _add_joint(self, body: Element, joint: Element) -> None:
        name, joint_type = joint.get("name"), joint.get("type", "")
        owner = f"joint {name!r}"
        set_attributes(body, **_read_origin(joint, owner))
        if joint_type == "floating":
            add_element(body, "freejoint", name=name)
        if joint_type in ("fixed", "floating"):
            return
        if joint_type not in JOINT_TYPES:
            choices = suggest_choice(joint_type, [*JOINT_TYPES, "fixed", "floating"])
            raise UserError(f"Joint {name!r} has the unsupported type {joint_type!r:.40}. {choices}")
        low, high, effort = (_read_numbers(joint, "limit", key, [0], owner)[0] for key in ("lower", "upper", "effort"))
        if low > high:
            raise UserError(f"Joint {name!r} has the lower limit {low:g} above its upper limit {high:g}. Swap them.")
        element = add_element(body, "joint", name=name, type=JOINT_TYPES[joint_type])
        set_attributes(
            element,
            axis=_read_numbers(joint, "axis", "xyz", [1, 0, 0], owner),
            range=(low, high) if low < high and joint_type in ("revolute", "prismatic") else None,
            actuatorfrcrange=(-effort, effort) if effort > 0 and joint_type != "spherical" else None,
            damping=_read_numbers(joint, "dynamics", "damping", [0], owner),
            frictionloss=_read_numbers(joint, "dynamics", "friction", [0], owner),
        )

    def _add_geom(self, body: Element, shape: Element, link: Element) -> None:
        owner = f"link {link.get('name')!r}"
        if (geometry := shape.find("geometry/*")) is None:
            raise UserError(f"A <{shape.tag}> of {owner} has no <geometry>. Add one, or remove the element.")
        geom = add_element(body, "geom", type=geometry.tag, rgba=self._find_color(geometry, link))
        set_attributes(geom, **_read_origin(shape, owner))
        match geometry.tag:
            case "box":
                set_attributes(geom, size=[edge / 2 for edge in _read_numbers(geometry, ".", "size", [0] * 3, owner)])
            case "sphere" | "cylinder" | "capsule":
                radius, length = (_read_numbers(geometry, ".", key, [0], owner)[0] for key in ("radius", "length"))
                set_attributes(geom, size=(radius, length / 2))
            case "mesh":
                scale = _read_numbers(geometry, ".", "scale", [1] * 3, owner)
                key = (geometry.get("filename", ""), tuple(scale))
                if key not in self.mesh_names:
                    self.mesh_names[key] = name = f"mesh{len(self.mesh_names)}"
                    add_element(get_section(self.root, "asset"), "mesh", name=name, file=key[0] or "?", scale=scale)
                geom.set("mesh", self.mesh_names[key])
            case _:
                raise UserError(f"The shape <{geometry.tag:.40}> of {owner} is not a box, cylinder, sphere or mesh.")

    def _find_color(self, geometry: Element, link: Element) -> list[float] | None:
        """Return the color of the link's visual with the same `geometry`, or else of its first colored visual."""
        visuals = link.findall("visual")
        visuals.sort(key=lambda visual: all(other.attrib != geometry.attrib for other in visual.findall("geometry/*")))
        for material in (material for visual in visuals for material in visual.findall("material")):
            color = material.find("color")
            try:
                if color is not None or (color := self.colors.get(material.get("name"))) is not None:
                    return _read_numbers(color, ".", "rgba", [0.5] * 4, "")
            except UserError:
                continue  # A color has no effect on the physics.
        return None

    def _add_mimic(self, joint: Element) -> None:
        if joint.find("mimic") is None or joint.get("type") not in JOINT_TYPES:
            return
        name, leader = joint.get("name"), _get_attribute(joint, "mimic", "joint")
        movable = [key for key, other in self.joints.items() if other.get("type") in JOINT_TYPES and key != name]
        if leader not in movable:
            raise UserError(f"Joint {name!r} mimics the unknown joint {leader!r}. {suggest_choice(leader, movable)}")
        offset = _read_numbers(joint, "mimic", "offset", [0], f"joint {name!r}")
        multiplier = _read_numbers(joint, "mimic", "multiplier", [1], f"joint {name!r}")
        coefficients = [*offset, *multiplier, 0, 0, 0]
        add_element(get_section(self.root, "equality"), "joint", joint1=name, joint2=leader, polycoef=coefficients)


def _index_by_name(robot: Element, tag: str) -> dict[str, Element]:
    elements: dict[str, Element] = {}
    for element in robot.findall(tag):
        name = element.get("name", "")
        if not name or name in elements:
            raise UserError(f"Each <{tag}> needs a unique name, but {name!r:.100} is empty or repeated.")
        elements[name] = element
    return elements


def _get_attribute(element: Element, path: str, name: str) -> str:
    child = element.find(path)
    return "" if child is None else child.get(name, "")


def _read_numbers(element: Element, path: str, name: str, default: list[float], owner: str) -> list[float]:
    """Parse the attribute `name` at `path` as `len(default)` finite numbers. `owner` appears in the error."""
    text = _get_attribute(element, path, name)
    try:
        numbers = [float(word) for word in text.split()] or default
        if name == "scale" and len(numbers) == 1:
            numbers *= 3
        if len(numbers) == len(default) and all(map(math.isfinite, numbers)):
            return numbers
    except ValueError:
        pass
    expected = "a finite number" if len(default) == 1 else f"{len(default)} finite numbers separated by spaces"
    raise UserError(f"In {owner}, {name}={text!r:.80} must be {expected}, with a period as the decimal separator.")


def _read_origin(element: Element, owner: str) -> dict[str, list[float]]:
    return {
        "pos": _read_numbers(element, "origin", "xyz", [0] * 3, owner),
        "euler": _read_numbers(element, "origin", "rpy", [0] * 3, owner),
    }
