"""Writes a compiled model's physics as flat MJCF: no defaults, frames, files, actuators or visual geoms."""

from functools import cache
from typing import Any
from xml.etree.ElementTree import Element

import mujoco
import numpy as np

from .documents import MAX_SOLVER_ITERATIONS, PREPARED_SCHEMA, add_element, get_section, set_attributes
from .meshes import simplify_hull
from .source_model import get_unique_name

POSE_DECIMALS = 7
VERTEX_DECIMALS = 5
_SOLVER = {"solref": "solref", "solimp": "solimp"}
_LIMIT = {"margin": "margin", "solreflimit": "solref", "solimplimit": "solimp"}
_CONTACT = {"friction": "friction", "margin": "margin", "gap": "gap"} | _SOLVER
FIELDS = {
    "body": {"pos": "pos", "quat": "quat", "gravcomp": "gravcomp"},
    "jnt": {"pos": "pos", "axis": "axis", "stiffness": "stiffness"} | _LIMIT,
    "dof": {name: name for name in ("damping", "armature", "frictionloss")}
    | {"solreffriction": "solref", "solimpfriction": "solimp"},
    "geom": {name: name for name in ("pos", "quat", "contype", "conaffinity", "condim", "priority")} | _CONTACT,
    "site": {"pos": "pos", "quat": "quat"},
    "pair": {"condim": "dim", "solreffriction": "solreffriction"} | _CONTACT,
    "tendon": {name: name for name in ("stiffness", "damping", "armature", "frictionloss")}
    | {"margin": "margin", "solreflimit": "solref_lim", "solimplimit": "solimp_lim"},
    "eq": _SOLVER,
}
"""For each prefix of MjModel's arrays: the MJCF attributes, and the suffixes of the arrays that hold them."""
OPTIONS = ("gravity", "impratio", "density", "viscosity", "wind", "tolerance")
ITERATION_OPTIONS = ("iterations", "ls_iterations", "noslip_iterations")
SIZE_COUNTS = {"sphere": 1, "capsule": 2, "cylinder": 2, "mesh": 0}


def flatten_model(model: mujoco.MjModel) -> Element:
    """Return the MJCF of `model`, whose bodies and joints must have names. Meshes become small convex hulls."""
    return _Writer(model).write()


def get_enum_name(enum: Any, value: int) -> str:
    """Return the MJCF keyword of a MuJoCo enum's `value`, such as `hinge` for `mjJNT_HINGE`."""
    return enum(int(value)).name.partition("_")[2].lower()


@cache
def _get_default_model() -> mujoco.MjModel:
    """Return a model whose last element of each kind has the default of every attribute in `FIELDS`."""
    return mujoco.MjModel.from_xml_string(
        '<mujoco><worldbody><geom name="a" size="1"/><body><joint name="j"/><geom name="b" size="1"/><site/></body>'
        '</worldbody><contact><pair geom1="a" geom2="b"/></contact><equality><joint joint1="j"/></equality>'
        '<tendon><fixed><joint joint="j" coef="1"/></fixed></tendon></mujoco>'
    )


class _Writer:
    def __init__(self, model: mujoco.MjModel) -> None:
        self.model = model
        self.root = Element("mujoco", model=model.names.partition(b"\0")[0].decode(errors="replace")[:100])
        self.names = set(model.names.decode(errors="replace").split("\0"))
        self.bodies: list[Element] = []
        self.geoms: dict[int, Element] = {}
        self.sites: dict[int, Element] = {}
        self.meshes: set[int] = set()

    def write(self) -> Element:
        model = self.model
        add_element(self.root, "compiler", angle="radian", inertiafromgeom="false")
        self._write_option()
        get_section(self.root, "asset")
        self.bodies.append(get_section(self.root, "worldbody"))
        for index in range(1, model.nbody):
            self._write_body(index)
        for index in np.flatnonzero(model.geom_contype | model.geom_conaffinity).tolist():
            self._write_geom(index)
        self._write_contacts()
        for index in range(model.ntendon):
            self._write_tendon(index)
        for index in np.flatnonzero(model.eq_active0).tolist():
            self._write_equality(index)
        for body in self.bodies:
            body[:] = sorted(body, key=lambda child: child.tag == "body")
        return self.root

    def _get_fields(self, prefix: str, index: int) -> dict[str, Any]:
        """Return the attributes of element `index` that differ from MuJoCo's defaults."""
        values = {}
        for attribute, suffix in FIELDS[prefix].items():
            value = getattr(self.model, f"{prefix}_{suffix}")[index]
            value = value.round(POSE_DECIMALS) if attribute in ("pos", "quat", "axis") else value
            if np.any(value != getattr(_get_default_model(), f"{prefix}_{suffix}")[-1]):
                values[attribute] = value
        return values

    def _get_name(self, kind: str, index: int) -> str:
        """Return the name of the `geom`, `site`, `tendon` or `mesh` at `index`, or a generated one."""
        return getattr(self.model, kind)(index).name or get_unique_name(f"{kind}{index}", self.names)

    def _write_option(self) -> None:
        option, default = self.model.opt, _get_default_model().opt
        values = {name: getattr(option, name) for name in OPTIONS}
        values |= {name: np.clip(getattr(option, name), 0, MAX_SOLVER_ITERATIONS) for name in ITERATION_OPTIONS}
        changed = {name: value for name, value in values.items() if np.any(value != getattr(default, name))}
        element = add_element(self.root, "option", **changed, cone="elliptic" if option.cone else None)
        set_attributes(element, solver=("PGS", "CG", None)[option.solver])
        for name, enum in (("fricmix", mujoco.mjtFricMix), ("solmix", mujoco.mjtSolMix)):
            if getattr(option, name) != getattr(default, name):
                element.set(name, get_enum_name(enum, getattr(option, name)))
        for flag in sorted(PREPARED_SCHEMA["flag"]):
            if option.disableflags & getattr(mujoco.mjtDisableBit, f"mjDSBL_{flag.upper()}").value:
                get_section(element, "flag").set(flag, "disable")

    def _write_body(self, index: int) -> None:
        model, body = self.model, self.model.body(index)
        element = add_element(self.bodies[body.parentid[0]], "body", name=body.name, **self._get_fields("body", index))
        self.bodies.append(element)
        orientation = body.iquat.round(POSE_DECIMALS)
        inertial = add_element(element, "inertial", pos=body.ipos.round(POSE_DECIMALS), mass=body.mass)
        moments = np.minimum(body.inertia, (body.inertia.sum() - body.inertia) * (1 - 1e-5))  # Valid after rounding.
        set_attributes(inertial, quat=orientation if orientation[0] != 1 else None, diaginertia=moments)
        for joint in np.flatnonzero(model.jnt_bodyid == index).tolist():
            joint_type, address = get_enum_name(mujoco.mjtJoint, model.jnt_type[joint]), model.jnt_qposadr[joint]
            fields = self._get_fields("jnt", joint) | self._get_fields("dof", model.jnt_dofadr[joint])
            if joint_type in ("hinge", "slide"):
                fields |= {"ref": model.qpos0[address] or None, "springref": model.qpos_spring[address] or None}
            fields["range"] = model.jnt_range[joint] if model.jnt_limited[joint] else None
            add_element(element, "joint", name=model.joint(joint).name, type=joint_type, **fields)

    def _write_geom(self, index: int) -> Element:
        if index in self.geoms:
            return self.geoms[index]
        geom = self.model.geom(index)
        geom_type = get_enum_name(mujoco.mjtGeom, geom.type[0])
        size = geom.size[: SIZE_COUNTS.get(geom_type, 3)].round(POSE_DECIMALS)
        element = add_element(self.bodies[geom.bodyid[0]], "geom", name=geom.name or None, type=geom_type)
        set_attributes(element, mesh=self._write_mesh(geom.dataid[0]) if geom_type == "mesh" else None)
        set_attributes(element, size=size if len(size) else None, **self._get_fields("geom", index))
        self.geoms[index] = set_attributes(element, rgba=[*geom.rgba[:3].astype(float).clip(0, 1).round(2), 1])
        return element

    def _write_mesh(self, index: int) -> str:
        model, name = self.model, self._get_name("mesh", index)
        if index not in self.meshes:
            self.meshes.add(index)
            vertices = model.mesh_vert[model.mesh_vertadr[index] :][: model.mesh_vertnum[index]].astype(float)
            hull = simplify_hull(vertices).round(VERTEX_DECIMALS)
            add_element(get_section(self.root, "asset"), "mesh", name=name, vertex=hull.ravel())
        return name

    def _reference_geom(self, index: int) -> str:
        return set_attributes(self._write_geom(index), name=self._get_name("geom", index)).attrib["name"]

    def _reference_site(self, index: int) -> str:
        if index not in self.sites:
            body, fields = self.bodies[self.model.site_bodyid[index]], self._get_fields("site", index)
            self.sites[index] = add_element(body, "site", name=self._get_name("site", index), **fields)
        return self.sites[index].attrib["name"]

    def _write_contacts(self) -> None:
        model, section = self.model, get_section(self.root, "contact")
        for index in range(model.npair):
            first, second = self._reference_geom(model.pair_geom1[index]), self._reference_geom(model.pair_geom2[index])
            add_element(section, "pair", geom1=first, geom2=second, **self._get_fields("pair", index))
        for signature in model.exclude_signature:
            first, second = (model.body(body).name for body in divmod(int(signature), 1 << 16))
            add_element(section, "exclude", body1=first, body2=second)

    def _write_tendon(self, index: int) -> None:
        model = self.model
        wraps = range(model.tendon_adr[index], model.tendon_adr[index] + model.tendon_num[index])
        tag = "fixed" if model.wrap_type[wraps[0]] == mujoco.mjtWrap.mjWRAP_JOINT else "spatial"
        tendon = add_element(get_section(self.root, "tendon"), tag, name=self._get_name("tendon", index))
        set_attributes(tendon, range=model.tendon_range[index] if model.tendon_limited[index] else None)
        set_attributes(tendon, springlength=model.tendon_lengthspring[index], **self._get_fields("tendon", index))
        for wrap in wraps:
            target, parameter = model.wrap_objid[wrap], model.wrap_prm[wrap]
            match get_enum_name(mujoco.mjtWrap, model.wrap_type[wrap]):
                case "joint":
                    add_element(tendon, "joint", joint=model.joint(target).name, coef=parameter)
                case "pulley":
                    add_element(tendon, "pulley", divisor=parameter)
                case "site":
                    add_element(tendon, "site", site=self._reference_site(target))
                case _:
                    side_site = self._reference_site(round(parameter)) if parameter >= 0 else None
                    add_element(tendon, "geom", geom=self._reference_geom(target), sidesite=side_site)

    def _write_equality(self, index: int) -> None:
        model, data = self.model, self.model.eq_data[index]
        tag = get_enum_name(mujoco.mjtEq, model.eq_type[index])
        kind = tag if tag in ("joint", "tendon") else get_enum_name(mujoco.mjtObj, model.eq_objtype[index])
        element = add_element(get_section(self.root, "equality"), tag, **self._get_fields("eq", index))
        for number, target in enumerate((model.eq_obj1id[index], model.eq_obj2id[index]), 1):
            if target >= 0:
                name = self._reference_site(target) if kind == "site" else getattr(model, kind)(target).name
                element.set(f"{kind}{number}", name or self._get_name(kind, target))
        if kind == tag:
            set_attributes(element, polycoef=data[:5])
        if kind == "body":
            set_attributes(element, anchor=data[:3], relpose=data[3:10] if tag == "weld" else None)
        if tag == "weld":
            set_attributes(element, torquescale=data[10])
