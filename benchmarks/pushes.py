"""Compare `fit-model` with a published physics model on real pushes: `python benchmarks/pushes.py [DIRECTORY]`.

Each push is a one-step episode in the object's initial frame. The observation is the object's pose, and the action is
the pusher's start position and displacement.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np

from griplab.components.angles import wrap_deg
from griplab.components.learning.learner import is_held_out
from griplab.components.settings import ModelSettings
from griplab.flows.world_model import fit_model

DEFAULT_DATA_DIRECTORY = Path(__file__).parents[2] / "shared" / "data" / "pushes"


def read_pushes(path: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the actions [pushes, 4] in mm, the measured final poses, and the published model's predicted poses.

    Poses are [pushes, 3]: x in mm, y in mm and the angle in degrees.
    """
    rows = np.genfromtxt(path, delimiter=",", names=True)

    def get_relative_position_mm(prefix: str) -> np.ndarray:
        offset_mm = rows[f"{prefix}_x_mm"] - rows["start_x_mm"] + 1j * (rows[f"{prefix}_y_mm"] - rows["start_y_mm"])
        rotated_mm = offset_mm * np.exp(-1j * np.radians(rows["start_deg"]))
        return np.column_stack([rotated_mm.real, rotated_mm.imag])

    def get_relative_pose(prefix: str) -> np.ndarray:
        return np.column_stack([get_relative_position_mm(prefix), wrap_deg(rows[f"{prefix}_deg"] - rows["start_deg"])])

    start_mm = get_relative_position_mm("tip_start")
    actions = np.hstack([start_mm, get_relative_position_mm("tip_end") - start_mm])
    return actions, get_relative_pose("end"), get_relative_pose("published")


def import_pushes(name: str, actions: np.ndarray, poses: np.ndarray, workspace: Path) -> None:
    """Create the dataset `name` in `workspace`, from the `actions` and final `poses` of `read_pushes`."""
    hdf5_path = workspace / f"{name}.h5"
    with h5py.File(hdf5_path, "w") as file:
        file.update(observations=0 * poses, actions=actions, next_observations=poses, rewards=np.zeros(len(poses)))
        file.update(terminals=np.zeros(len(poses), dtype=bool), timeouts=np.ones(len(poses), dtype=bool))
    arguments = ["-m", "griplab.cli", "dataset", "import", hdf5_path, "--into", name, "--workspace", workspace]
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def main(data_directory: Path) -> None:
    print("Mean absolute error on held-out pushes: x mm, y mm, degrees")
    for path in sorted(data_directory.glob("*.csv")):
        actions, poses, published_poses = read_pushes(path)
        with tempfile.TemporaryDirectory() as workspace:
            import_pushes(path.stem, actions, poses, Path(workspace))
            accuracy = fit_model([path.stem], workspace=workspace).accuracy
        held_out_mask = is_held_out(np.arange(len(poses)), ModelSettings().hold_out_every)
        published_errors = np.abs(published_poses - poses)[held_out_mask]
        published_errors[:, 2] = np.abs(wrap_deg(published_errors[:, 2]))
        print(
            f"{path.stem:<6} {held_out_mask.sum()} of {len(poses)}",
            f"fit-model {np.round(list(accuracy.overall.model.values()), 2)}",
            f"published {published_errors.mean(axis=0).round(2)}",
            f"90 % interval coverage {accuracy.coverage[0.9]:.0%}",
            flush=True,
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else DEFAULT_DATA_DIRECTORY)
