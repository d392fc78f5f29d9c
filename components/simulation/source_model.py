"""Compiles a maker's MJCF or URDF file, after repairing its meshes and inertias. The result is independent of a rig."""

import math
import re
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import NamedTuple
from xml.etree.ElementTree import Element, tostring

import mujoco
import numpy as np

from ..errors import UserError
from .documents import MAX_BODIES, MAX_GEOMS, MAX_NAME_CHARACTERS, remove_elements
from .meshes import read_mesh, simplify_hull
from .messages import RepairLog
from .model_files import MESH_SUFFIXES, FileSignature, ModelFiles, get_signature
from .urdf import convert_urdf

MAX_MESH_BYTES = 50_000_000
MAX_TOTAL_MESH_BYTES = 200_000_000
MAX_MODEL_SIZE_M = 10
MAX_MAGNITUDE = 1e12
MAX_PART_SIZE_M = 2
"""In a model with a mesh over `MAX_MODEL_SIZE_M`, every mesh over this size is in millimeters."""
MIN_MASS_KG = 1e-6
MIN_INERTIA_KG_M2 = 1e-13
MASSLESS_LINK_KG = 0.001
MAX_CACHED_MODELS = 8
MAX_BODY_ELEMENTS = 3000
"""Includes the visual geoms and sites."""
MAX_MESH_RESOLUTION = 200
"""For the parameters of a procedural mesh."""
VISUAL_TAGS = {"texture", "layer", "skin", "light", "camera", "visual", "statistic"}
IGNORED_TAGS = VISUAL_TAGS | {"size", "custom", "sensor", "extension"}
UNSUPPORTED_TAGS = {"plugin", "flex", "flexcomp", "composite", "hfield", "attach", "model"}


@dataclass(frozen=True)
class SourceModel:
    """A compiled model file with no visual geoms, in which every body and joint has a name."""

    model: mujoco.MjModel
    is_urdf: bool
    repairs: tuple[str, ...]
    signatures: tuple[FileSignature, ...]


class _MeshReference(NamedTuple):
    text: str
    source_directory: Path | None
    """The directory of the XML file that contains the reference."""


_cache: dict[Path, SourceModel] = {}


def load_source_model(path: Path) -> SourceModel:
    """Read and compile the MJCF or URDF file `path`. The result is cached until one of its files changes."""
    cached = _cache.get(path.absolute())
    if cached and all(get_signature(signature[0]) == signature for signature in cached.signatures):
        return cached
    repairs = RepairLog()
    files = ModelFiles(path.absolute(), repairs)
    root = files.read_document()
    is_urdf = root.tag == "robot"
    try:
        model = _compile_document(convert_urdf(root, repairs) if is_urdf else root, files)
    except UserError:
        raise
    except (ValueError, RuntimeError, mujoco.FatalError) as error:  # Qhull raises RuntimeError.
        # The line numbers are those of the expanded document.
        reason = " ".join(re.sub(r",? line \d+|^(XML )?Error: ", "", str(error)).split()).rstrip(".")
        raise UserError(f"MuJoCo cannot compile it: {reason:.400}.") from None
    if len(_cache) >= MAX_CACHED_MODELS:
        _cache.clear()
    source = _cache[path.absolute()] = SourceModel(model, is_urdf, repairs.get_sentences(), tuple(files.signatures))
    return source


def _compile_document(root: Element, files: ModelFiles) -> mujoco.MjModel:
    remove_elements(root, (element for element in root.iter() if element.tag in IGNORED_TAGS))
    for material in root.iter("material"):
        material.attrib.pop("texture", None)
    for site in root.findall(".//site[@mesh]"):
        del site.attrib["mesh"]
        site.set("type", "sphere")
    _check_document(root)
    references = _extract_mesh_references(root)
    spec = mujoco.MjSpec.from_string(tostring(root, "unicode"))
    spec.compiler.fusestatic = spec.compiler.discardvisual = spec.compiler.alignfree = False
    spec.compiler.LRopt.mode = mujoco.mjtLRMode.mjLRMODE_NONE  # It would simulate muscles for seconds.
    if (geom_count := sum(_is_colliding(geom, set()) for geom in spec.geoms)) > MAX_GEOMS:
        raise UserError(f"It has {geom_count:,} collision geoms, over the limit of {MAX_GEOMS}. Simplify the model.")
    _assign_names(spec)
    invalid_bodies = _repair_inertials(spec)
    _assign_colors(spec)
    _load_meshes(spec, files, references)
    model = spec.compile()
    _estimate_inertias(model, invalid_bodies, files.repairs)
    _check_dimensions(model)
    return model


def _extract_mesh_references(root: Element) -> dict[str, _MeshReference]:
    """Replace each mesh's `file` by a key of the result, since MuJoCo's parser rewrites URLs as paths."""
    references = {}
    for index, mesh in enumerate(root.findall("asset/mesh[@file]")):
        text, directory = mesh.attrib["file"], mesh.attrib.pop("source_directory", None)
        references[str(index)] = _MeshReference(text, Path(directory) if directory else None)
        mesh.attrib |= {"file": str(index), "name": mesh.get("name") or PureWindowsPath(text).stem}
    return references


def _check_document(root: Element) -> None:
    names = {element.get(key) for element in root.iter() for key in ("name", "class", "model")}
    for element in root.iter():
        for key, value in element.items():
            if value not in names and not all(_is_plausible(word, key) for word in value.split()):
                owner = f"<{element.tag:.40}> {element.get('name', ''):.100}".strip()
                raise UserError(f"{key:.40}={value!r:.80} of {owner} must be finite and below {MAX_MAGNITUDE:g}.")
        if element.tag in UNSUPPORTED_TAGS:
            fix = "Remove it, or replace it with rigid bodies."
            if element.tag in ("attach", "model"):
                fix = "Save a flat copy with `mujoco.MjSpec.from_file(path).to_xml()`, and use that file."
            raise UserError(f"<{element.tag}> is not supported. {fix}")
        if len(name := element.get("name", "")) > MAX_NAME_CHARACTERS:
            raise UserError(f"The name {name!r:.40} is over the limit of {MAX_NAME_CHARACTERS} characters.")
        if any(float(word) > MAX_MESH_RESOLUTION for word in element.get("params", "").split()):
            raise UserError(f"The parameters of mesh {name!r} are over the limit of {MAX_MESH_RESOLUTION}.")
    for tag, label, limit in (("body", "bodies", MAX_BODIES), ("*", "elements in its bodies", MAX_BODY_ELEMENTS)):
        if (count := sum(_count_elements(world, tag) for world in root.findall("worldbody"))) > limit:
            raise UserError(f"It has {count:,} {label}, over the limit of {limit:,}. Simplify the model.")


def _is_plausible(word: str, attribute: str) -> bool:
    """Return False if `word` is a number that would overflow the simulation. Only a limit may be infinite."""
    try:
        number = float(word)
    except ValueError:
        return True
    return abs(number) < MAX_MAGNITUDE or (attribute.endswith("range") and not math.isnan(number))


def _count_elements(parent: Element, tag: str) -> int:
    """Count the elements with `tag` (`*` for any) below `parent`, after expanding each <replicate>."""
    count = sum((tag in ("*", child.tag)) + _count_elements(child, tag) for child in parent)
    return max(count, tag == "*") * max(1, int(parent.get("count", 1))) if parent.tag == "replicate" else count


def _assign_names(spec: mujoco.MjSpec) -> None:
    for prefix, elements in (("body", spec.bodies), ("joint", spec.joints)):
        names = {element.name for element in elements}
        for index, element in enumerate(elements):
            if not element.name:
                element.name = get_unique_name(f"{prefix}{index}", names)


def get_unique_name(name: str, used_names: set[str]) -> str:
    """Return `name`, with underscores appended until it is not in `used_names`."""
    while name in used_names:
        name += "_"
    return name


def _repair_inertials(spec: mujoco.MjSpec) -> list[str]:
    """Make every inertial compile, and return the bodies whose inertia is a placeholder."""
    invalid_bodies = []
    for body in spec.bodies[1:]:
        if not body.explicitinertial:
            continue
        moments = np.sort(body.inertia)
        if not math.isnan(body.fullinertia[0]):
            moments = np.linalg.eigvalsh(np.array(body.fullinertia)[[[0, 3, 4], [3, 1, 5], [4, 5, 2]]])
        if body.mass < 0:
            raise UserError(f"Body {body.name!r} has the negative mass {body.mass:g}. Correct it.")
        if not (moments[0] > MIN_INERTIA_KG_M2 and moments[0] + moments[1] >= moments[2] * 0.99 and body.mass > 0):
            body.fullinertia[:] = [math.nan, 0, 0, 0, 0, 0]
            body.inertia[:] = MIN_INERTIA_KG_M2
            invalid_bodies.append(body.name)
    spec.compiler.balanceinertia = True  # For a rounding error in the moments of a thin plate.
    spec.compiler.boundmass = max(spec.compiler.boundmass, MIN_MASS_KG)
    spec.compiler.boundinertia = max(spec.compiler.boundinertia, MIN_INERTIA_KG_M2)
    return invalid_bodies


def _estimate_inertias(model: mujoco.MjModel, invalid_bodies: list[str], repairs: RepairLog) -> None:
    """Give `invalid_bodies` and massless moving links the inertia of a sphere that is as large as their geoms."""
    for index in range(1, model.nbody):
        body, geoms = model.body(index), np.flatnonzero(model.geom_bodyid == index)
        is_massless = body.jntnum[0] > 0 and model.body_mass[model.body_weldid == index].sum() < 10 * MIN_MASS_KG
        if not (is_massless or body.name in invalid_bodies):
            continue
        if is_massless:
            box_volume_m3 = np.prod(2 * model.geom_aabb[geoms, 3:], axis=1).sum()
            body.mass[0] = max(MASSLESS_LINK_KG, 500 * box_volume_m3)
            body.ipos[:] = model.geom_pos[geoms].mean(axis=0) if len(geoms) else 0
            repairs.add("Estimated the missing mass of {names} from the collision shapes.", body.name)
        elif body.mass[0] > MIN_MASS_KG and body.weldid[0]:
            repairs.add("Replaced the zero or invalid inertia of {names} by an estimate.", body.name)
        radius_m = max(0.005, 0.7 * model.geom_rbound[geoms].max(initial=0))
        body.inertia[:] = 0.4 * body.mass[0] * radius_m**2
    mujoco.mj_setConst(model, mujoco.MjData(model))


def _get_paired_geom_names(spec: mujoco.MjSpec) -> set[str]:
    return {name for pair in spec.pairs for name in (pair.geomname1, pair.geomname2)}


def _is_colliding(geom: mujoco.MjsGeom, paired_names: set[str]) -> bool:
    return bool(geom.contype or geom.conaffinity) or geom.name in paired_names


def _is_inertial(geom: mujoco.MjsGeom, compiler: mujoco.MjsCompiler) -> bool:
    """Return whether `geom` contributes to the inertia of its body."""
    mode, (low, high) = compiler.inertiafromgeom, compiler.inertiagrouprange
    is_inferred = mode == 1 or (mode == 2 and not geom.parent.explicitinertial)
    has_mass = geom.density > 0 if math.isnan(geom.mass) else geom.mass > 0
    return is_inferred and has_mass and low <= geom.group <= high


def _assign_colors(spec: mujoco.MjSpec) -> None:
    """Give each collision geom the color of the nearest visual geom of its body, or else its own material's."""
    paired_names = _get_paired_geom_names(spec)
    materials = {material.name: material.rgba for material in spec.materials}
    for geom in spec.geoms:
        if geom.material in materials and (geom.rgba == [0.5, 0.5, 0.5, 1]).all():
            geom.rgba = materials[geom.material]
        geom.material = ""
    for body in spec.bodies[1:]:
        visuals = [geom for geom in body.geoms if not _is_colliding(geom, paired_names)]
        positions_m = np.array([geom.pos for geom in visuals])
        for geom in body.geoms if visuals else ():
            if _is_colliding(geom, paired_names):
                geom.rgba = visuals[np.linalg.norm(positions_m - geom.pos, axis=1).argmin()].rgba


def _load_meshes(spec: mujoco.MjSpec, files: ModelFiles, references: dict[str, _MeshReference]) -> None:
    """Locate the meshes that affect the physics, and delete the others. Only a hull is kept where that suffices."""
    paired_names, users = _get_paired_geom_names(spec), dict[str, list[mujoco.MjsGeom]]()
    for geom in spec.geoms:
        if geom.meshname and not (_is_colliding(geom, paired_names) or _is_inertial(geom, spec.compiler)):
            spec.delete(geom)
        elif geom.meshname:
            users.setdefault(geom.meshname, []).append(geom)
    paths = {}
    for mesh in spec.meshes:
        if mesh.name in users and mesh.file:
            text, directory = references[mesh.file]
            path = files.find_mesh(PureWindowsPath(text).name if spec.strippath else text, spec.meshdir, directory)
            if path and path.suffix.lower() in MESH_SUFFIXES:
                paths[mesh.name] = path
                continue
            _remove_unavailable_mesh(spec, text, users.pop(mesh.name), path, files.repairs)
        if mesh.name not in users:
            spec.delete(mesh)
    _check_mesh_sizes(list(paths.values()))
    spec.meshdir, spec.strippath = "", False
    sizes_m = {name: _load_mesh(spec.mesh(name), path, users[name], spec.compiler) for name, path in paths.items()}
    for name, size_m in sizes_m.items():
        if max(sizes_m.values()) > MAX_MODEL_SIZE_M and size_m > MAX_PART_SIZE_M:
            spec.mesh(name).scale /= 1000
            files.repairs.add("Scaled {names} from millimeters to meters.", paths[name].name)


def _remove_unavailable_mesh(
    spec: mujoco.MjSpec, reference: str, geoms: list[mujoco.MjsGeom], path: Path | None, repairs: RepairLog
) -> None:
    """Delete the visual `geoms` of a mesh whose file is missing or unsupported. Raise UserError if one collides."""
    paired_names = _get_paired_geom_names(spec)
    for geom in geoms:
        if _is_colliding(geom, paired_names):
            subject = f"The collision mesh {reference!r:.300} of {geom.parent.name!r}"
            if path:
                raise UserError(f"{subject} is in an unsupported format. Save an STL or OBJ copy beside it.")
            raise UserError(f"{subject} is missing. Copy the maker's mesh directory too, or correct the path.")
        spec.delete(geom)
    repairs.add("Ignored the missing or unsupported visual mesh {names}, so it adds no mass.", reference)


def _check_mesh_sizes(paths: list[Path]) -> None:
    sizes = [path.stat().st_size for path in paths]
    if max(sizes, default=0) > MAX_MESH_BYTES:
        largest = paths[np.argmax(sizes)]
        raise UserError(f"The mesh {largest} is over the limit of {MAX_MESH_BYTES:,} bytes. Export a coarser one.")
    if sum(sizes) > MAX_TOTAL_MESH_BYTES:
        raise UserError(f"Its meshes are over the limit of {MAX_TOTAL_MESH_BYTES:,} bytes. Export coarser ones.")


def _load_mesh(mesh: mujoco.MjsMesh, path: Path, geoms: list[mujoco.MjsGeom], compiler: mujoco.MjsCompiler) -> float:
    """Replace the file of `mesh` by its data, and return its size in meters."""
    try:
        vertices, faces = read_mesh(path)
    except OSError as error:
        raise UserError(f"The mesh {path} is unreadable: {error.strerror}.") from None
    mesh.file = mesh.content_type = ""
    if any(_is_inertial(geom, compiler) or geom.type != mujoco.mjtGeom.mjGEOM_MESH for geom in geoms):
        distinct, indices = np.unique(vertices, axis=0, return_inverse=True)
        mesh.uservert, mesh.userface = distinct.ravel(), indices[faces].ravel()
    else:
        vertices = simplify_hull(vertices)
        mesh.uservert = vertices.ravel()
    return float(np.abs(np.ptp(vertices, axis=0) * mesh.scale).max())


def _check_dimensions(model: mujoco.MjModel) -> None:
    for index in np.flatnonzero(model.body_weldid).tolist():
        size_m = max(np.abs(model.body_pos[index]).max(), model.geom_rbound[model.geom_bodyid == index].max(initial=0))
        if not size_m <= MAX_MODEL_SIZE_M:
            raise UserError(
                f"Body {model.body(index).name!r} has a size or offset of {size_m:g} m, over the limit of "
                f"{MAX_MODEL_SIZE_M} m. If the file is in millimeters, convert it to meters."
            )
