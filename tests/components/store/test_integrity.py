"""Detection and repair of corrupt dataset files."""

import json
import shutil

import h5py
import numpy as np
import pytest
from support.episodes import LAYOUT, assert_episodes_equal, make_episodes

from griplab.components.errors import UserError
from griplab.components.store.dataset import DatasetStore
from griplab.components.store.episodes import Origin
from griplab.components.store.integrity import repair_dataset, verify_dataset

EPISODES = make_episodes([20, 30, 10, 20, 5], frames=True)


@pytest.fixture
def dataset(tmp_path):
    """Episodes 0-3 in one file and 4 in another."""
    dataset = DatasetStore(tmp_path).create("d", LAYOUT)
    for batch in EPISODES.split([0, 4]):
        dataset.append(batch, Origin())
        dataset.merge()
    return dataset


@pytest.fixture
def path(dataset):
    return min(dataset.path.glob("*.h5"))


def flip_bit(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 0x10
    path.write_bytes(content)


def assert_repaired(dataset, intact_numbers):
    repair_dataset(dataset.path)
    assert verify_dataset(dataset.path).damage == []
    snapshot = dataset.read(frames=True)
    assert snapshot.numbers.tolist() == intact_numbers
    assert_episodes_equal(snapshot.episodes, EPISODES.select(np.isin(np.arange(5), intact_numbers)))
    assert len(dataset) == 5


def test_bit_flip_loses_only_one_episode(dataset, path):
    assert (verify_dataset(dataset.path).good, verify_dataset(dataset.path).damage) == ([0, 1, 2, 3, 4], [])
    flip_bit(path, path.read_bytes().index(EPISODES.get_episode(1).observations[3].tobytes()))
    corrupt_content = path.read_bytes()
    with pytest.raises(UserError, match=f"{path.name}: checksum mismatch.*dataset verify d"):
        dataset.read()
    assert_episodes_equal(dataset.read([4], frames=True).episodes, EPISODES.get_episode(4))
    (corrupt_file,) = verify_dataset(dataset.path).damage
    assert (corrupt_file.file, corrupt_file.lost) == (path.name, [1])
    assert_repaired(dataset, [0, 2, 3, 4])
    assert [copy.read_bytes() for copy in (dataset.path / "damaged").iterdir()] == [corrupt_content]


def test_random_bit_flips_are_detected_and_repair_keeps_intact_episodes(dataset, path, tmp_path):
    intact_counts = []
    for offset in np.random.default_rng(0).choice(path.stat().st_size, 60, replace=False):
        copy = shutil.copytree(dataset.path, tmp_path / f"copy-{offset}")
        flip_bit(copy / path.name, offset)
        with pytest.raises(UserError, match="is corrupt"):
            DatasetStore(tmp_path).open(copy.name).read()
        intact_numbers = verify_dataset(copy).good
        assert_repaired(DatasetStore(tmp_path).open(copy.name), intact_numbers)
        intact_counts.append(len(intact_numbers))
    assert set(intact_counts) == {1, 4, 5}  # Corrupt HDF5 metadata, episode data, and padding.


def test_truncated_file_is_reported(dataset, path):
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match="the file is truncated"):
        dataset.read()
    assert verify_dataset(dataset.path).damage[0].lost == [0, 1, 2, 3]
    assert_repaired(dataset, [4])


def test_missing_last_file_is_reported_and_its_numbers_are_not_reused(dataset):
    max(dataset.path.glob("*.h5")).unlink()
    with pytest.raises(UserError, match="episodes 4 is missing"):
        dataset.read()
    assert_repaired(dataset, [0, 1, 2, 3])
    dataset.append(EPISODES.get_episode(0), Origin())
    assert dataset.read().numbers.tolist() == [0, 1, 2, 3, 5]


def test_merge_skips_corrupt_file_without_masking_it(dataset):
    for episode in EPISODES.split():
        dataset.append(episode, Origin())
    (corrupt_path,) = dataset.path.glob("episodes-00000007-*")
    flip_bit(corrupt_path, corrupt_path.read_bytes().index(EPISODES.get_episode(2).actions.tobytes()))
    dataset.merge()
    assert [(corrupt_file.file, corrupt_file.lost) for corrupt_file in verify_dataset(dataset.path).damage] == [
        (corrupt_path.name, [7])
    ]


def test_repair_recovers_from_superseded_files(tmp_path):
    dataset = DatasetStore(tmp_path).create("d", LAYOUT)
    for episode in EPISODES.split():
        dataset.append(episode, Origin())
    superseded_files = {path: path.read_bytes() for path in dataset.path.glob("*.h5")}
    dataset.merge()
    next(dataset.path.glob("*.h5")).write_bytes(b"")
    for path, content in superseded_files.items():
        path.write_bytes(content)
    dataset.merge()
    assert_repaired(dataset, [0, 1, 2, 3, 4])


@pytest.mark.parametrize(
    "corrupt", [lambda path: path.unlink(), lambda path: flip_bit(path, path.read_text().index("30.0"))]
)
def test_repair_rebuilds_manifest_from_part_files(dataset, corrupt):
    corrupt(dataset.path / "dataset.json")
    store = DatasetStore(dataset.path.parent)
    with pytest.raises(UserError, match=r"cannot read dataset\.json"):
        store.open("d")
    assert verify_dataset(store.get_directory("d")).good == [0, 1, 2, 3, 4]
    assert_repaired(dataset, [0, 1, 2, 3, 4])


def write_nan(file, other_path):
    file["rewards"][3] = np.nan


def drop_last_observation(file, other_path):
    file["observations"] = file.pop("observations")[:-1]


def add_external_link(file, other_path):
    del file["rewards"]
    file["rewards"] = h5py.ExternalLink(other_path, "rewards")


def add_external_storage(file, other_path):
    file.create_dataset("rewards", file.pop("rewards").shape, "f4", external=[(other_path, 0, 320)])


def add_virtual_dataset(file, other_path):
    layout = h5py.VirtualLayout(file.pop("rewards").shape, "f4")
    layout[:] = h5py.VirtualSource(other_path, "rewards", layout.shape)
    file.create_virtual_dataset("rewards", layout)


def declare_terabytes(file, other_path):
    del file["rewards"]
    file.create_dataset("rewards", (10**12,), "f4", chunks=(1000,))


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (write_nan, "rewards contains NaN in row 3"),
        (drop_last_observation, r"observations has shape \(83, 6\), expected \(84, 6\)"),
        (add_external_link, "external or soft link"),
        (add_external_storage, "external or virtual storage"),
        (add_virtual_dataset, "external or virtual storage"),
        (declare_terabytes, "declares 4,000,000,000,000 bytes"),
    ],
)
def test_read_reports_cause_of_corruption(dataset, path, corrupt, cause):
    with h5py.File(path, "r+") as file:
        corrupt(file, str(max(dataset.path.glob("*.h5"))))
    with pytest.raises(UserError, match=cause):
        dataset.read()
    assert verify_dataset(dataset.path).damage[0].file == path.name


def test_newer_format_is_rejected_and_not_repaired(dataset, path):
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = 7
    for operation in (dataset.read, lambda: repair_dataset(dataset.path)):
        with pytest.raises(UserError, match=r"format version 7, newer.*Upgrade griplab"):
            operation()
    assert path.exists()
    manifest = dataset.path / "dataset.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 7}))
    with pytest.raises(UserError, match="format version 7, newer"):
        DatasetStore(dataset.path.parent).open("d")


def test_interrupted_repair_is_resumable(tmp_path):
    dataset = DatasetStore(tmp_path).create("d", LAYOUT)
    dataset.append(EPISODES, Origin())
    (path,) = dataset.path.glob("*.h5")
    flip_bit(path, path.read_bytes().index(EPISODES.get_episode(2).actions.tobytes()))
    corrupt_content = path.read_bytes()
    repair_dataset(dataset.path)
    path.write_bytes(corrupt_content)
    assert_repaired(dataset, [0, 1, 3, 4])
