"""Appending, merging, reading, excluding and summarizing episodes."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import PROJECT_ROOT
from support.episodes import LAYOUT, assert_episodes_equal, make_episodes, make_numbered_episode

from griplab.components.errors import UserError
from griplab.components.store.dataset import DatasetStore
from griplab.components.store.episodes import Origin, concatenate_episodes
from griplab.components.store.manifest import FORMAT_VERSION, PartFile
from griplab.components.store.numbering import format_numbers, parse_numbers
from griplab.components.store.summary import summarize_snapshot

FORMATS_DIRECTORY = Path(__file__).parent / "formats"
VALID_EPISODES = make_episodes([2, 3])


@pytest.fixture
def store(tmp_path):
    return DatasetStore(tmp_path / "datasets")


def read_part_files(dataset):
    return {path.name: path.read_bytes() for path in dataset.path.glob("episodes-*")}


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.tuples(st.lists(st.integers(1, 6), min_size=1, max_size=3), st.booleans()), min_size=1, max_size=5),
    st.booleans(),
    st.integers(0, 2),
)
def test_append_read_round_trip_is_independent_of_merges(tmp_path_factory, appends, frames, goal_size):
    layout = LAYOUT.model_copy(update={"goal_size": goal_size})
    dataset, written, runs = DatasetStore(tmp_path_factory.mktemp("store")).create("d", layout), [], []
    for seed, (lengths, merge) in enumerate(appends):
        written.append(make_episodes(lengths, seed, layout, frames))
        runs += [str(seed % 2)] * len(lengths)
        dataset.append(written[-1], Origin(run=runs[-1]))
        if merge:
            digest = dataset.read().digest
            dataset.merge()
            assert dataset.read().digest == digest
    snapshot = dataset.read(frames=True)
    assert_episodes_equal(snapshot.episodes, concatenate_episodes(written))
    assert snapshot.numbers.tolist() == list(range(len(dataset)))
    assert [origin.run for origin in snapshot.origins] == list(dict.fromkeys(runs))
    assert [snapshot.origins[index].run for index in snapshot.origin_index] == runs
    assert dataset.read().episodes.frames_jpeg == []


def test_split_agrees_with_select():
    episodes = make_episodes([3, 1, 4, 2], frames=True)
    for number, episode in enumerate(episodes.split()):
        assert_episodes_equal(episode, episodes.get_episode(number))
    assert_episodes_equal(list(episodes.split([0, 1, 3]))[1], episodes.select(np.array([False, True, True, False])))


def test_digest_depends_only_on_content(store):
    def store_and_digest(name, episodes, synthetic=False):
        dataset = store.create(name, LAYOUT, synthetic)
        dataset.append(episodes, Origin(run=name))
        return dataset.read().digest

    episodes = make_episodes([2, 3])
    assert store_and_digest("a", episodes) == store_and_digest("b", episodes)
    assert (
        len(
            {
                store_and_digest("c", episodes),
                store_and_digest("d", episodes, True),
                store_and_digest("e", replace(episodes, rewards=episodes.rewards + 1)),
            }
        )
        == 3
    )
    assert store.open("a").read([1]).digest == store_and_digest("f", episodes.get_episode(1))
    assert len(store_and_digest("g", episodes)) <= 36  # MLflow's limit


def test_excluded_episodes_are_read_only_by_number(store):
    dataset, episodes = store.create("d", LAYOUT), make_episodes([1, 2, 3, 4])
    dataset.append(episodes, Origin())
    before = dataset.read()
    dataset.exclude([1, 3], "a cable was in view")
    dataset.merge()
    assert store.open("d").read().numbers.tolist() == [0, 2]
    assert_episodes_equal(dataset.read().episodes, episodes.select(np.array([True, False, True, False])))
    assert dataset.read(before.numbers).digest == before.digest
    assert len(dataset) == 4
    dataset.include([3])
    assert dataset.read_manifest().excluded == {1: "a cable was in view"}
    for invalid_call in (lambda: dataset.exclude([4]), lambda: dataset.read([4]), lambda: dataset.read([-1])):
        with pytest.raises(UserError, match="numbered 0 to 3"):
            invalid_call()
    dataset.exclude(range(4))
    with pytest.raises(UserError, match="All are excluded"):
        dataset.read()


def test_merge_preserves_merged_files_and_optional_arrays(store):
    dataset = store.create("d", LAYOUT)
    variants = [
        make_episodes([2], frames=True),
        make_episodes([2], sensors=("servo_load", "volts")),
        make_episodes([2]),
    ]
    for episodes in variants:
        dataset.append(episodes, Origin())
    dataset.merge()
    merged = read_part_files(dataset)
    dataset.append(make_episodes([2]), Origin())
    dataset.merge()
    assert merged.items() <= read_part_files(dataset).items()
    for number, episodes in enumerate(variants):
        assert_episodes_equal(dataset.read([number], frames=True).episodes, episodes)


def test_frequent_merges_bound_file_count_at_linear_cost(store, monkeypatch):
    monkeypatch.setattr("griplab.components.store.dataset.MERGE_TARGET_BYTES", 100_000)
    monkeypatch.setattr("griplab.components.store.dataset.MAX_SMALL_FILES", 4)
    dataset, written_files, cumulative_bytes = store.create("d", LAYOUT), {}, []
    for number in range(60):
        dataset.append(make_episodes([200], number), Origin())
        dataset.merge()
        written_files |= read_part_files(dataset)
        cumulative_bytes.append(sum(map(len, written_files.values())))
    assert len(read_part_files(dataset)) <= 12
    assert cumulative_bytes[59] < 2.2 * cumulative_bytes[29]  # Rewriting everything each time would give 4.


def test_append_does_not_list_or_read_part_files(store, monkeypatch):
    dataset = store.create("d", LAYOUT)
    dataset.append(make_numbered_episode(0), Origin())
    second_handle = store.open("d")
    with monkeypatch.context() as patch:
        patch.setattr(os, "listdir", None)
        patch.setattr(PartFile, "read_bytes", None)
        second_handle.append(make_numbered_episode(1), Origin())
        dataset.append(make_numbered_episode(2), Origin())
    assert_episodes_equal(
        dataset.read().episodes, concatenate_episodes([make_numbered_episode(number) for number in range(3)])
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"rewards": np.array([0, 0, np.nan, 0, 0])}, "rewards contains NaN in row 2"),
        ({"goals": np.full((7, 1), 1e39)}, "goals contains infinity"),
        ({"sensors": {"volts": np.full(7, np.inf)}}, "volts contains infinity"),
        ({"observations": VALID_EPISODES.observations[:-1]}, r"observations has shape \(6, 6\).*T \+ 1"),
        ({"observations": VALID_EPISODES.observations[:, :3]}, r"expected \(7, 6\)"),
        ({"actions": np.full((5, 2), 1.5)}, "magnitude 1.5 is outside"),
        ({"lengths": np.array([5, 0])}, "values from 1 to the number of actions"),
        ({"sensors": {"../x": np.zeros(7)}}, "7 numeric rows and a name matching"),
        ({"frames_jpeg": [b"x"]}, "1 frames for 7"),
    ],
)
def test_append_rejects_invalid_episodes(store, change, cause):
    dataset = store.create("d", LAYOUT)
    with pytest.raises(UserError, match=cause):
        dataset.append(replace(VALID_EPISODES, **change), Origin())
    assert len(dataset) == 0


@pytest.mark.parametrize(
    "name", ["../x", "a/b", "a\\b", "/x", "", ".", "..", ".x", "-x", "x ", "a\nb", "\0", "é" * 101]
)
def test_store_rejects_invalid_names(store, name):
    for operation in (
        store.open,
        store.check_name_available,
        lambda name: store.open_or_create(name, LAYOUT),
        lambda name: store.create(name, LAYOUT),
    ):
        with pytest.raises(UserError, match="is not a valid dataset name"):
            operation(name)
    assert list(store.directory.parent.iterdir()) == []


def test_store_accepts_unicode_and_glob_characters_in_names(store):
    names = ["[red] *?", "vanne d'été", "夜"]
    for name in names:
        dataset = store.open_or_create(name, LAYOUT)
        dataset.append(VALID_EPISODES, Origin())
        dataset.merge()
        assert_episodes_equal(store.open(name).read().episodes, VALID_EPISODES)
    assert store.list_names() == names
    with pytest.raises(UserError, match='Did you mean "vanne d\'été"'):
        store.open("vanne d'ete")


def test_store_rejects_overwrites_and_mixing_synthetic_data(store):
    store.create("real", LAYOUT).append(VALID_EPISODES, Origin())
    store.create("rollouts", LAYOUT, synthetic=True).append(VALID_EPISODES, Origin())
    (store.directory / "notes").mkdir()
    for name, cause in [("rollouts", "is synthetic"), ("notes", "already exists")]:
        for operation in (store.check_appendable, lambda name: store.open_or_create(name, LAYOUT)):
            with pytest.raises(UserError, match=cause):
                operation(name)
    with pytest.raises(UserError, match="already exists"):
        store.create("real", LAYOUT)
    assert len(store.open_or_create("real", LAYOUT)) == 2

    (synthetic_path,) = (store.directory / "rollouts").glob("*.h5")
    with h5py.File(synthetic_path) as file:
        assert file.attrs["synthetic"]
    next((store.directory / "real").glob("*.h5")).unlink()
    synthetic_path.rename(store.directory / "real" / synthetic_path.name)
    with pytest.raises(UserError, match="synthetic flag differs"):
        store.open("real").read()


def test_origin_over_hdf5_attribute_limit_round_trips(store):
    dataset, origin = store.create("d", LAYOUT), Origin(rig={"name": "é" * 100_000})
    dataset.append(VALID_EPISODES, origin)
    assert dataset.read().origins == [origin]


def test_summary_counts_by_source(store):
    dataset, first, second = store.create("d", LAYOUT), make_episodes([2, 2]), make_episodes([4])
    poses = np.zeros((5, 6))
    poses[:, -1] = [179.5, -179.5, -170, -170, -170]  # Only the second step exceeds the motion threshold.
    dataset.append(replace(first, observations=np.zeros((6, 6)), success=[True, False]), Origin(rig={"name": "a"}))
    dataset.append(replace(second, observations=poses, success=[True]), Origin(policy="p", rig={"name": "b"}))
    summary = summarize_snapshot(dataset.read())
    assert (summary.episodes, summary.steps, summary.success_rate, summary.object_moved_share) == (3, 8, 2 / 3, 1 / 8)
    actual = [
        (source.rig, source.policy, source.episodes, source.steps, source.success_rate) for source in summary.sources
    ]
    assert actual == [("a", "random", 2, 4, 0.5), ("b", "p", 1, 4, 1.0)]
    assert summary.coverage[2].counts == [4, 0, 0, 0, 0, 0, 6, 0, 0, 0, 0, 1]


@settings(max_examples=30, derandomize=True, database=None, deadline=None)
@given(st.sets(st.integers(0, 30)))
def test_format_and_parse_numbers_round_trip(numbers):
    assert parse_numbers([format_numbers(numbers)], 31) == sorted(numbers)


@pytest.mark.parametrize("token", ["x", "5-3", "1-", "0-999999999999"])
def test_parse_numbers_rejects_invalid_tokens(token):
    with pytest.raises(UserError, match="episode"):
        parse_numbers([token], 10)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_released_format_version_is_readable(version):
    snapshot = DatasetStore(FORMATS_DIRECTORY).open(f"version-{version}").read(frames=True)
    assert snapshot.numbers.tolist() == [0, 2]
    assert snapshot.episodes.lengths.tolist() == [2, 1]
    assert snapshot.episodes.observations[:, 0].tolist() == [0, 6, 12, 42, 48]
    assert snapshot.episodes.frames_jpeg == [b"0", b"1", b"2", b"7", b"8"]
    assert [origin.policy for origin in snapshot.origins] == ["random", "trained"]
    assert [origin.test for origin in snapshot.origins] == [False, version >= 2]
    assert (snapshot.layout, snapshot.digest) == (LAYOUT, "83a68f52153f91ab3135d7eb272fae84")


def test_readme_h5py_example_reads_dataset(tmp_path):
    dataset, episodes = DatasetStore(tmp_path / "datasets").create("sample-valve", LAYOUT), make_episodes([2, 3, 4, 5])
    first, second = episodes.split([0, 3])
    dataset.append(first, Origin())
    before_merge = read_part_files(dataset)
    dataset.merge()
    for name, content in before_merge.items():  # Simulate a merge that was killed before deleting them.
        (dataset.path / name).write_bytes(content)
    dataset.append(second, Origin())
    dataset.exclude([1])
    (example,) = re.findall(r"```python\n(.*?)```", (PROJECT_ROOT / "datasets/README.md").read_text(), re.DOTALL)
    assert "griplab" not in example
    save_script = (
        "\nimport numpy; numpy.savez('read', **{f'{k}{n}': v for n, e in episodes.items() for k, v in e.items()})"
    )
    subprocess.run([sys.executable, "-c", example + save_script], cwd=tmp_path, check=True)
    expected = {
        f"{key}{number}": getattr(episodes.get_episode(number), key)
        for number in (0, 2, 3)
        for key in ("observations", "actions")
    }
    np.testing.assert_equal(dict(np.load(tmp_path / "read.npz")), expected)
