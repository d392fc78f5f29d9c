"""The `rig` commands for ArUco markers, images and camera calibration."""

import sys
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter, validators

from ..components.errors import UserError
from .options import DEFAULT_OPTIONS, CommonOptions
from .output import print_lines
from .rig_options import DEFAULT_RIG_FILE, Force, RigFile, check_overwrite, read_gripper_rig


def write_marker_sheets(
    rig: Path | None = None,
    *,
    out: Path = Path("markers.pdf"),
    force: Force = False,
    common: CommonOptions = DEFAULT_OPTIONS,
) -> None:
    """Write a PDF of the markers and the calibration board, to print at 100 % on A4 or US Letter.

    Args:
        rig: The rig file. Default: rig.yaml if it exists, otherwise the paper's gripper.
        out: The output PDF file.
    """
    from ..components.files import write_atomically
    from ..components.rig.hardware.setup.printout import render_pages, save_pdf
    from ..components.rig.spec import get_builtin_rig_path

    if out.suffix.lower() != ".pdf":
        raise UserError(f"--out must end in .pdf, which preserves the scale of the markers, got {out.name}.")
    check_overwrite(out, force)
    spec = read_gripper_rig(rig or (DEFAULT_RIG_FILE if DEFAULT_RIG_FILE.exists() else get_builtin_rig_path("valve")))
    with write_atomically(out) as temporary_path:
        save_pdf(render_pages(spec), temporary_path)
    common.print_result(
        {"path": out, "ids": spec.marker_ids}, lambda _: print_lines(f"Wrote {out}. Print it at 100 %.")
    )


def calibrate_camera(
    rig: RigFile = DEFAULT_RIG_FILE,
    *,
    photos: Path | None = None,
    out: Path | None = None,
    views: Annotated[int, Parameter(validator=validators.Number(gte=8, lte=100))] = 20,
    timeout_s: Annotated[float, Parameter(validator=validators.Number(gt=0, lte=3600))] = 180,
    force: Force = False,
    common: CommonOptions = DEFAULT_OPTIONS,
) -> None:
    """Calibrate the camera's intrinsics from live views of the printed board, or from photos of it.

    Args:
        rig: The rig file, or a directory of photos.
        photos: A directory of photos from the rig's camera, at the resolution that the rig uses.
        out: The output file. Default: hardware.calibration in the rig file, or camera.yaml.
        views: The number of distinct views to capture.
        timeout_s: The timeout for capturing all views, in seconds.
    """
    from ..components.rig.hardware.setup import calibrate as calibration
    from ..components.rig.hardware.vision.calibration import write_calibration

    if rig.is_dir():
        rig, photos = DEFAULT_RIG_FILE, rig
    hardware = None if photos and not rig.exists() else read_gripper_rig(rig).required_hardware
    configured_path = hardware.calibration if hardware and isinstance(hardware.calibration, Path) else None
    out = out or configured_path or Path("camera.yaml")
    if out.suffix.lower() not in (".yaml", ".yml", ".xml"):
        raise UserError(f"The calibration file must end in .yaml, .yml or .xml, got {out}. Specify one with --out.")
    check_overwrite(out, force)
    if photos:
        board_views = calibration.load_board_views(photos)
    else:
        assert hardware
        _print_progress("Hold the board still under the camera, then move and tilt it. Cover the whole frame.")
        board_views = calibration.capture_board_views(hardware, views, timeout_s, _print_progress)
    result = calibration.calibrate_camera(board_views)
    write_calibration(result.intrinsics, out)
    message = f"Wrote {out} from {result.view_count} views. The reprojection error is {result.error_px:.2f} pixels."
    if out.absolute() != configured_path:
        message += " Set hardware.calibration in the rig file to this path."
    fields = result.intrinsics.model_dump() | {"path": out, "views": result.view_count, "error_px": result.error_px}
    common.print_result(fields, lambda _: print_lines(*_format_intrinsics(fields), message))


def detect_markers(
    image: Path,
    /,
    *,
    rig: Path | None = None,
    dictionary: str | None = None,
    out: Path | None = None,
    force: Force = False,
    common: CommonOptions = DEFAULT_OPTIONS,
) -> None:
    """Detect the markers in an image.

    Args:
        image: A JPEG or PNG file.
        rig: A rig file. If specified, also estimate the poses of its markers, in millimeters.
        dictionary: The name of the OpenCV ArUco dictionary. Default: the rig's, or DICT_4X4_50.
        out: An output file for the image, annotated with the detections.
    """
    from ..components.rig.hardware.settings import MarkerSettings
    from ..components.rig.hardware.vision.detector import MarkerDetector
    from ..components.rig.hardware.vision.images import draw_detections, read_image, write_image
    from ..components.rig.hardware.vision.tracker import PoseEstimator
    from ..components.rig.protocol import SpoiledStep

    spec, pixels = read_gripper_rig(rig) if rig else None, read_image(image)
    dictionary = dictionary or (spec.required_hardware.markers if spec else MarkerSettings()).dictionary
    detections = MarkerDetector(dictionary).detect(pixels)
    result: dict[str, Any] = {
        "ids": [detection.id for detection in detections],
        "centres_px": [detection.center_px.tolist() for detection in detections],
        "image_size": pixels.shape[1::-1],
    }
    lines = ["Marker {} at ({:.1f}, {:.1f}) px".format(detection.id, *detection.center_px) for detection in detections]
    if spec:
        try:
            poses = PoseEstimator(spec).measure(pixels).poses.tolist()
            result["poses"] = dict(zip(spec.marker_ids, poses, strict=True))
            lines += [
                "Marker {}: {:z.1f}, {:z.1f} mm, {:z.1f} degrees".format(marker_id, *pose)
                for marker_id, pose in result["poses"].items()
            ]
        except SpoiledStep as error:
            result |= {"poses": None, "problem": str(error)}
            lines.append(f"No poses. {error}")
    if out:
        check_overwrite(out, force)
        write_image(draw_detections(pixels, detections), out)
    common.print_result(result, lambda _: print_lines(*lines or [f"No {dictionary} marker found. Check --dictionary."]))


def show_intrinsics(path: Path, /, *, common: CommonOptions = DEFAULT_OPTIONS) -> None:
    """Show the camera intrinsics in a calibration file.

    Args:
        path: OpenCV, ROS or Kalibr YAML, XML, JSON or text, an .npz, or matrix.txt and distortion.txt (or .npy).
    """
    from ..components.rig.hardware.vision.calibration import read_calibration

    common.print_result(read_calibration(path).model_dump(), lambda fields: print_lines(*_format_intrinsics(fields)))


def _format_intrinsics(values: dict[str, Any]) -> list[str]:
    return [
        "fx {fx:.2f}  fy {fy:.2f}  cx {cx:.2f}  cy {cy:.2f}".format_map(values),
        "distortion " + " ".join(f"{value:.6g}" for value in values["distortion"]),
        "image size " + ("{}x{}".format(*values["image_size"]) if values["image_size"] else "not specified"),
    ]


def _print_progress(text: str) -> None:
    print(text, file=sys.stderr)
