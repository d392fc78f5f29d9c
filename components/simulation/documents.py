"""Parses and formats the XML of model files. It does not import MuJoCo or NumPy, so rig validation can use it."""

from collections.abc import Iterable
from typing import Any
from xml.etree.ElementTree import Element, SubElement, TreeBuilder, indent, tostring
from xml.parsers import expat

MAX_BODIES = 200
MAX_GEOMS = 500
MAX_XML_DEPTH = 80
MAX_XML_ELEMENTS = 50_000
MAX_HULL_VERTICES = 32
MAX_NAME_CHARACTERS = 200
MIN_TIMESTEP_S = 0.001
MAX_SOLVER_ITERATIONS = 200
_SOLVER = "solref solimp"
PREPARED_SCHEMA = {
    tag: frozenset(attributes.split())
    for tag, attributes in {
        "mujoco": "model",
        "compiler": "angle inertiafromgeom",
        "option": "timestep integrator cone solver gravity impratio density viscosity wind tolerance iterations "
        "ls_iterations noslip_iterations fricmix solmix",
        "flag": "equality frictionloss gravity limit filterparent",
        "asset": "",
        "mesh": "name vertex",
        "worldbody": "",
        "body": "name pos quat gravcomp",
        "inertial": "pos quat mass diaginertia",
        "joint": "name type pos axis range ref springref stiffness damping armature frictionloss margin solreflimit "
        "solimplimit solreffriction solimpfriction joint1 joint2 polycoef joint coef " + _SOLVER,
        "geom": "name type mesh size pos quat rgba contype conaffinity condim priority friction margin gap "
        "geom sidesite " + _SOLVER,
        "site": "name pos quat site",
        "contact": "",
        "pair": "geom1 geom2 condim friction margin gap solreffriction " + _SOLVER,
        "exclude": "body1 body2",
        "tendon": "tendon1 tendon2 polycoef " + _SOLVER,
        "fixed": "name range springlength stiffness damping armature frictionloss margin solreflimit solimplimit",
        "spatial": "name range springlength stiffness damping armature frictionloss margin solreflimit solimplimit",
        "pulley": "divisor",
        "equality": "",
        "connect": "body1 body2 site1 site2 anchor " + _SOLVER,
        "weld": "body1 body2 site1 site2 anchor relpose torquescale " + _SOLVER,
        "actuator": "",
        "position": "name joint kp forcerange",
    }.items()
}
"""The attributes of each element of a prepared MJCF. None of them reads a file, runs code or allocates memory."""


def parse_xml(content: bytes | str) -> Element:
    """Parse `content`, keeping namespace prefixes as part of the names.

    Raises:
        ValueError: `content` is malformed, declares an entity, or exceeds `MAX_XML_DEPTH` or `MAX_XML_ELEMENTS`.
    """
    builder, parser = TreeBuilder(), expat.ParserCreate()
    depth = element_count = 0

    def start_element(tag: str, attributes: dict[str, str]) -> None:
        nonlocal depth, element_count
        depth, element_count = depth + 1, element_count + 1
        if depth > MAX_XML_DEPTH:
            raise ValueError(f"it nests over {MAX_XML_DEPTH} levels")
        if element_count > MAX_XML_ELEMENTS:
            raise ValueError(f"it has over {MAX_XML_ELEMENTS:,} elements")
        builder.start(tag, attributes)

    def end_element(tag: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(tag)

    def reject_declaration(*_: object) -> None:
        raise ValueError("its DOCTYPE declares an entity or a default attribute, which can expand without limit")

    parser.StartElementHandler, parser.EndElementHandler = start_element, end_element
    parser.EntityDeclHandler = parser.AttlistDeclHandler = reject_declaration
    try:
        parser.Parse(content, True)
    except (expat.ExpatError, LookupError) as error:
        raise ValueError(str(error)) from None
    return builder.close()


def validate_prepared_mjcf(text: str) -> str:
    """Return the untrusted `text` if it is empty or a prepared MJCF, which is safe to compile and to simulate.

    Raises:
        ValueError: It has an element or attribute outside `PREPARED_SCHEMA`, or exceeds a limit.
    """
    if not text:
        return text
    try:
        # MuJoCo's parser must not see elements where this parser sees a comment or a processing instruction.
        if "<!" in text or "<?" in text:
            raise ValueError("it has a comment or a declaration")
        root = parse_xml(text)
        if root.tag != "mujoco":
            raise ValueError("its root element is not <mujoco>")
        for element in root.iter():
            _validate_prepared_element(element)
        for tag, limit in (("inertial", MAX_BODIES), ("body", MAX_BODIES), ("geom", MAX_GEOMS), ("joint", MAX_GEOMS)):
            if len(root.findall(f".//{tag}")) > limit + 2:  # The table and the cube are added.
                raise ValueError(f"it has over {limit} <{tag}> elements")
    except ValueError as error:
        raise ValueError(f"not a model that griplab prepared: {error}. Remove `mjcf` to load `model` again") from None
    return text


def _validate_prepared_element(element: Element) -> None:
    if element.tag not in PREPARED_SCHEMA:
        raise ValueError(f"it has the element <{element.tag:.40}>")
    for name, value in element.items():
        if name not in PREPARED_SCHEMA[element.tag]:
            raise ValueError(f"<{element.tag}> has the attribute {name!r:.40}")
        if name.endswith("iterations") and not 0 <= int(value) <= MAX_SOLVER_ITERATIONS:
            raise ValueError(f"{name} is not between 0 and {MAX_SOLVER_ITERATIONS}")
        if name == "timestep" and not MIN_TIMESTEP_S <= float(value) <= 1:
            raise ValueError(f"timestep is not between {MIN_TIMESTEP_S} and 1")
        if name == "vertex" and len(value.split()) > 3 * MAX_HULL_VERTICES:
            raise ValueError(f"a mesh has over {MAX_HULL_VERTICES} vertices")


def format_value(value: Any) -> str:
    """Format a string, a number or a sequence of numbers as an attribute, with 7 significant digits."""
    if isinstance(value, str):
        return value
    numbers = [float(number) for number in value] if isinstance(value, Iterable) else [float(value)]
    return " ".join(f"{number:.0f}" if number.is_integer() else f"{number:.7g}" for number in (n + 0 for n in numbers))


def set_attributes(element: Element, /, **attributes: Any) -> Element:
    """Set the `attributes` of `element` that are not None, and return it."""
    element.attrib |= {name: format_value(value) for name, value in attributes.items() if value is not None}
    return element


def add_element(parent: Element, tag: str, /, **attributes: Any) -> Element:
    """Append an element with the `attributes` that are not None, and return it."""
    return set_attributes(SubElement(parent, tag), **attributes)


def get_section(root: Element, tag: str) -> Element:
    """Return the first child of `root` with `tag`, which is appended if there is none."""
    section = root.find(tag)
    return SubElement(root, tag) if section is None else section


def remove_elements(root: Element, elements: Iterable[Element]) -> None:
    """Remove `elements`, at any depth, from the tree `root`."""
    removed = set(elements)
    for parent in list(root.iter()):
        parent[:] = [child for child in parent if child not in removed]


def format_xml(root: Element) -> str:
    """Serialize `root` as indented ASCII, which passes through YAML's text normalization unchanged."""
    indent(root, " ")
    return tostring(root, "us-ascii").decode().replace(" />\n", "/>\n").replace("\x7f", "&#127;") + "\n"
