"""Camera calibration files (OpenCV, ROS, Kalibr and NumPy formats) and the ChArUco calibration board.

OpenCV is imported lazily, because loading a rig file reads its calibration and must stay fast.
"""

import io
import json
import re
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any
from xml.etree import ElementTree

import numpy as np

from ....config import MAX_YAML_BYTES, parse_yaml, validate_config
from ....errors import UserError
from ....files import write_atomically
from ..settings import HardwareSettings, Intrinsics

if TYPE_CHECKING:
    import cv2

Fields = Mapping[str, Any]

# Keys are compared in lowercase, with only their letters and digits.
MATRIX_KEYS = ("cameramatrix", "intrinsicmatrix", "cammatrix", "k", "mtx", "intrinsics", "intrinsic", "matrix")
DISTORTION_KEYS = (
    *("distortioncoefficients", "distortioncoeffs", "distcoeffs", "distcoeff", "distcoefs", "distortionmatrix"),
    *("d", "dist", "coeffs", "distortion"),
)
SIZE_KEYS = (
    *(("imagewidth", "imageheight"), ("cameraresolution",), ("imagesize",), ("imgsize",), ("framesize",)),
    *(("resolution",), ("dim",), ("width", "height")),
)
SUPPORTED_LENS_PATTERN = (
    "plumbbob|rationalpolynomial|radtan|radialtangential|rectilinear|brownconrady|(full)?opencv|none"
)
UNSUPPORTED_LENS_PATTERN = (
    ".*(fisheye|equi|kannala|kb4|omni|scaramuzza|sphere|inversebrown|modifiedbrown).*|mei|ds|e?ucm|fov"
)
MAX_SKEW = 0.002
"""As a fraction of the focal length. OpenCV's camera model has no skew."""
MAX_BYTES = MAX_YAML_BYTES
MAX_ARCHIVE_BYTES = 20_000_000
"""An .npz often also contains the corners of every view."""
SUPPORTED_FORMATS = "OpenCV, ROS or Kalibr YAML, XML, JSON or text, an .npz, or matrix.txt and distortion.txt (or .npy)"
ARRAY_SUFFIXES = (".txt", ".csv", ".npy")
PICKLE_SUFFIXES = (".pkl", ".pickle", ".pckl", ".p")
ROLE_PATTERNS = {"distortion": "dist(ortion)?", "matrix": "matrix|mtx|intrinsics?"}
"""File name patterns by content. The first match wins, because some files are named distortion_matrix."""
GENERIC_WORD_PATTERN = r"cam(era)?|calib(ration)?|coef(ficient|f)?s?|[\W_]"
READ_ERRORS = (OSError, ValueError, TypeError, EOFError, MemoryError, RuntimeError, ElementTree.ParseError)
SQUARE_COUNTS = (7, 9)
SQUARE_MM = 24
MARGIN_MM = 6
BOARD_SIZE_MM = tuple(count * SQUARE_MM + 2 * MARGIN_MM for count in SQUARE_COUNTS)


def parse_intrinsics(fields: object, source: str) -> Intrinsics:
    """Extract the intrinsics from the parsed `fields` of the file `source`.

    Raises:
        ValueError: A field is missing or has the wrong shape.
        UserError: The lens model is unsupported or ambiguous, or a value is out of range.
    """
    fields = _select_camera_fields(fields)
    _check_lens_model(fields, source)
    fx, fy, cx, cy = _parse_pinhole(fields)
    distortion = _parse_distortion(fields)
    if len(distortion) == 4 and not any(
        re.fullmatch(SUPPORTED_LENS_PATTERN, model) for model in _get_lens_models(fields).values()
    ):
        raise UserError(
            f"{source} has four distortion coefficients and names no model, which is how OpenCV saves a fisheye. "
            "If they are k1 k2 p1 p2 of an ordinary lens, add a fifth of 0. If not, run `griplab rig calibrate`."
        )
    candidate_sizes = (
        [number for key in keys for number in _parse_numbers(fields[key])]
        for keys in SIZE_KEYS
        if fields.keys() >= set(keys)
    )
    # A width and height may also be the chessboard's, so they must contain the principal point.
    size = next((size[:2] for size in candidate_sizes if len(size) > 1 and size[0] > cx and size[1] > cy), None)
    values = {"fx": fx, "fy": fy, "cx": cx, "cy": cy, "distortion": distortion, "image_size": size}
    return validate_config(Intrinsics, values, source)


def _normalize_name(name: object) -> str:
    return re.sub(r"[^a-z0-9]", "", str(name).lower())


def _normalize_keys(fields: Fields) -> Fields:
    return {_normalize_name(key): value for key, value in fields.items() if value is not None}


def _select_camera_fields(content: object) -> Fields:
    """Normalize the keys, and merge in the single section that describes a camera, such as Kalibr's cam0."""
    if not isinstance(content, Mapping):
        raise ValueError("it has no `key: value` lines")
    fields = _normalize_keys(content)
    sections = {key: _normalize_keys(value) for key, value in fields.items() if isinstance(value, Mapping)}
    cameras = [key for key, section in sections.items() if section.keys() & {*MATRIX_KEYS, "fx"}]
    if len(cameras) > 1:
        raise ValueError(f"it describes several cameras ({', '.join(cameras)}), so keep only the rig's")
    if not cameras:
        return fields
    return {key: value for key, value in fields.items() if key != cameras[0]} | dict(sections[cameras[0]])


def _get_lens_models(fields: Fields) -> dict[str, str]:
    keys = [key for key in fields if re.search("model|type|lens|projection", key) and isinstance(fields[key], str)]
    return {key: _normalize_name(fields[key]) for key in keys}


def _check_lens_model(fields: Fields, source: str) -> None:
    models = _get_lens_models(fields)
    flags = [_normalize_name(value) for key, value in fields.items() if "fisheye" in key or key == "xi"]
    # Only the distortion model must be a known one: a camera's "model" may be its product name.
    if (
        any(re.fullmatch(UNSUPPORTED_LENS_PATTERN, model) for model in models.values())
        or not re.fullmatch(f"{SUPPORTED_LENS_PATTERN}|pinhole|", models.get("distortionmodel", ""))
        or not all(re.fullmatch("0*|false|no", flag) for flag in flags)
    ):
        raise UserError(f"{source} describes a fisheye or other special lens. Run `griplab rig calibrate`.")


def _parse_pinhole(fields: Fields) -> list[float]:
    """Return [fx, fy, cx, cy]."""
    key = next((key for key in MATRIX_KEYS if key in fields), None)
    if key is None:
        for names in (("fx", "fy", "cx", "cy"), ("fx", "fy", "ppx", "ppy")):
            if fields.keys() >= set(names):
                return [float(fields[name]) for name in names]
        raise ValueError("it has no camera_matrix")
    numbers = _parse_numbers(fields[key])
    if key == "intrinsics" and len(numbers) == 4:
        return numbers
    if len(numbers) != 9 or [numbers[3], *numbers[6:]] != [0, 0, 0, 1] or abs(numbers[1]) > MAX_SKEW * numbers[0]:
        raise ValueError("its camera matrix is not fx 0 cx, 0 fy cy, 0 0 1")
    return [numbers[index] for index in (0, 4, 2, 5)]


def _parse_distortion(fields: Fields) -> list[float]:
    if key := next((key for key in DISTORTION_KEYS if key in fields), None):
        return _parse_numbers(fields[key])
    if fields.keys() >= {"k1", "k2", "p1", "p2"}:
        return [float(fields.get(name, 0)) for name in ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6")]
    raise ValueError("it has no distortion_coefficients")


def _parse_numbers(value: Any) -> list[float]:
    if isinstance(value, Mapping):
        value = value["data"] if "data" in value else [value.get("width"), value.get("height")]
    if isinstance(value, str):
        # Strip parentheses only around a list: around a single number, they are a spreadsheet's minus sign.
        text = re.sub(r'[\[\];"]', " ", re.sub(r"(?:np\.)?(?:array)?\(([^(),]*,[^()]*)\)", r"\1", value))
        # In space-separated numbers, a comma between digits is a decimal comma, which `float` rejects.
        separators = r"\s+|,(?!\d)" if re.search(r"\d[ \t]+[-+\d]", text) else r"[\s,]+"
        value = [float(word) for word in re.split(separators, text) if word]
    return np.array(value, dtype=float).ravel().tolist()


def load_intrinsics(hardware: HardwareSettings) -> Intrinsics:
    """Return the inline intrinsics of `hardware`, or read its calibration file."""
    calibration = hardware.calibration
    return calibration if isinstance(calibration, Intrinsics) else read_calibration(calibration)


def read_calibration(path: Path) -> Intrinsics:
    """Read the file or directory `path`. Raise `UserError` if it is missing, malformed or unsupported."""
    if not path.exists():
        raise UserError(
            f"There is no calibration at {path}. Run `griplab rig calibrate`, or correct hardware.calibration."
        )
    try:
        return parse_intrinsics(_read_fields(path), str(path))
    except UserError:
        raise
    except (*READ_ERRORS, zipfile.BadZipFile, zlib.error) as error:
        cause = "it is not UTF-8 text" if isinstance(error, UnicodeError) else str(error).rstrip(".")
        raise UserError(f"Cannot read the calibration {path}: {cause}. Expected {SUPPORTED_FORMATS}.") from None


def write_calibration(intrinsics: Intrinsics, path: Path) -> None:
    """Write `intrinsics` atomically as OpenCV YAML, or as XML if `path` ends in .xml."""
    import cv2

    with write_atomically(path) as temporary_path:
        format_flag = cv2.FILE_STORAGE_FORMAT_XML if path.suffix.lower() == ".xml" else cv2.FILE_STORAGE_FORMAT_YAML
        storage = cv2.FileStorage("", cv2.FILE_STORAGE_WRITE | cv2.FILE_STORAGE_MEMORY | format_flag)
        for key, pixels in zip(("image_width", "image_height"), intrinsics.image_size or (), strict=False):
            storage.write(key, pixels)
        storage.write("camera_matrix", np.array(intrinsics.matrix))
        storage.write("distortion_coefficients", np.array([intrinsics.distortion]))
        temporary_path.write_text(storage.releaseAndGetString())


def _read_fields(path: Path) -> Fields:
    if path.is_dir():
        return {role: _read_array(_find_role_file(path, role)) for role in ROLE_PATTERNS}
    suffix = path.suffix.lower()
    if suffix in PICKLE_SUFFIXES:
        raise UserError(
            f"{path} is a pickle, which can run code when it is read. "
            'Save it again with numpy.savez("camera.npz", mtx=matrix, dist=distortion).'
        )
    if suffix == ".npz":
        return _read_archive_fields(path)
    if suffix in ARRAY_SUFFIXES and (role := _get_role(path)) and not _has_distortion(path):
        return {
            file_role: _read_array(path if file_role == role else _find_role_file(path.parent, file_role, path))
            for file_role in ROLE_PATTERNS
        }
    if suffix == ".npy":
        raise ValueError("one .npy holds one array, so name a pair such as matrix.npy and distortion.npy")
    if suffix == ".xml":
        return {
            node.tag: node.findtext("data") or node.text or "" for node in ElementTree.fromstring(_read_bytes(path))
        }
    if suffix == ".json":
        return json.loads(_read_bytes(path))
    if suffix in (".txt", ".csv", ".ini"):
        return _parse_text_fields(_read_text(path))
    # Without its `%YAML:1.0` line and its tags, OpenCV's YAML is ordinary YAML. ROS prints `---` after a message.
    return parse_yaml(
        re.sub(r"%YAML[: ]\d\.\d|!!opencv-[\w-]+|!!python/tuple|---\s*\Z", "", _read_text(path)), str(path)
    )


def _read_bytes(path: Path, max_bytes: int = MAX_BYTES) -> bytes:
    with path.open("rb") as file:
        content = file.read(max_bytes + 1)
    if len(content) > max_bytes:
        raise UserError(f"{path} is over {max_bytes:,} bytes. Keep only the camera matrix, distortion and size in it.")
    return content


def _read_text(path: Path) -> str:
    return "\n".join(_read_bytes(path).decode("utf-8-sig").splitlines())


def _parse_text_fields(text: str) -> Fields:
    """Parse numbers under headings (ROS's ost.txt, script output), or an unlabeled matrix and then distortion."""
    text = re.sub(r"(?m)#.*|^\[[A-Za-z].*\][ \t]*$", "", text)
    numbers, *sections = re.split(r"(?m)^[ \t]*([A-Za-z][\w()]*(?: [A-Za-z(][\w()]*)*)[ \t]*[:=,]?", text)
    if sections:
        names = [re.sub(r"\(.*", "", heading) for heading in sections[::2]]
        if len(set(names)) < len(names):
            raise ValueError("it repeats a heading, as the calibration of a stereo pair does")
        return dict(zip(names, sections[1::2], strict=True))
    rows = [row for row in numbers.splitlines() if re.search(r"\d", row)]
    # A matrix may also be saved as one column.
    matrix_row_count = 3 if rows and len(re.findall(r"[-+\d.eE]+", rows[0])) > 1 else 9
    return {"matrix": "\n".join(rows[:matrix_row_count]), "distortion": "\n".join(rows[matrix_row_count:]) or None}


def _has_distortion(path: Path) -> bool:
    """Return whether a matrix file, such as intrinsics.txt, also contains the distortion."""
    if path.suffix.lower() == ".npy" or _get_role(path) != "matrix":
        return False
    fields = _parse_text_fields(_read_text(path))
    return len(fields) > 1 and all(fields.values())


def _read_archive_fields(path: Path) -> Fields:
    """Read an .npz, skipping object arrays, in which scripts store each view's pose."""
    fields: dict[str, Any] = {}
    with zipfile.ZipFile(io.BytesIO(_read_bytes(path, MAX_ARCHIVE_BYTES))) as archive:
        for member in archive.infolist()[:100]:
            with archive.open(member) as file:
                try:
                    array = np.lib.format.read_array(io.BytesIO(file.read(MAX_BYTES)), allow_pickle=False)
                except ValueError:
                    continue
            fields[member.filename.removesuffix(".npy")] = array.tolist() if array.ndim == 0 else array
    # `savez(file, matrix, distortion)` uses positional names.
    return {"matrix": fields.get("arr_0"), "distortion": fields.get("arr_1")} | fields


def _read_array(path: Path) -> np.ndarray | str:
    if path.suffix.lower() == ".npy":
        return np.lib.format.read_array(io.BytesIO(_read_bytes(path)), allow_pickle=False)
    return re.sub(r"#.*", "", _read_text(path))


def _get_role(path: Path) -> str | None:
    return next((role for role, pattern in ROLE_PATTERNS.items() if re.search(pattern, path.stem.lower())), None)


def _get_camera_name(path: Path) -> str:
    """Return the part of the file name that identifies the camera, such as the 2 in cam2_matrix.txt."""
    return re.sub("|".join([*ROLE_PATTERNS.values(), GENERIC_WORD_PATTERN]), "", path.stem.lower())


def _find_role_file(directory: Path, role: str, paired_path: Path | None = None) -> Path:
    files = [
        file for file in directory.glob("[!.]*") if file.suffix.lower() in ARRAY_SUFFIXES and _get_role(file) == role
    ]
    if paired_path:
        files = [
            file
            for file in files
            if (_get_camera_name(file), file.suffix) == (_get_camera_name(paired_path), paired_path.suffix)
        ]
    if len(files) != 1:
        file_names = ", ".join(sorted(file.name for file in files)) or "none"
        raise ValueError(
            f"it needs exactly one {role} file{' named like it' if paired_path else ''}, and has {file_names}"
        )
    return files[0]


def make_charuco_board() -> cv2.aruco.CharucoBoard:
    """Create the ChArUco board, which can be detected when only partly visible."""
    import cv2

    dictionary = cv2.aruco.getPredefinedDictionary(cv2.aruco.DICT_5X5_100)
    return cv2.aruco.CharucoBoard(SQUARE_COUNTS, SQUARE_MM, 0.7 * SQUARE_MM, dictionary)


def render_board(pixels_per_mm: int) -> np.ndarray:
    """Render the board, `BOARD_SIZE_MM` with its margin, as a grayscale image at `pixels_per_mm`."""
    size = [side_mm * pixels_per_mm for side_mm in BOARD_SIZE_MM]
    return make_charuco_board().generateImage(size, marginSize=MARGIN_MM * pixels_per_mm)
