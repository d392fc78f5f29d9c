"""Minari import and export, and D4RL import."""

import json
import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import gymnasium
import h5py
import minari
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.wrappers import ClipAction, NormalizeObservation, RecordEpisodeStatistics, RescaleAction
from minari.data_collector import EpisodeBuffer
from support.episodes import LAYOUT, assert_episodes_equal, make_episodes

from griplab.components.errors import UserError
from griplab.components.store.dataset import DatasetStore
from griplab.components.store.episodes import Origin
from griplab.components.store.exchange.importing import import_dataset
from griplab.components.store.exchange.minari_export import export_minari
from griplab.components.tasks.catalog import describe_problem

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")
ROWS = np.arange(15)
IS_LAST = ROWS % 5 == 4


@pytest.fixture
def store(tmp_path):
    return DatasetStore(tmp_path / "datasets")


@pytest.fixture
def minari_root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    return tmp_path / "minari"


@pytest.fixture
def pendulum(minari_root):
    """Three episodes, written by Minari itself."""
    env, rng, buffers = gymnasium.make("Pendulum-v1"), np.random.default_rng(0), []
    for seed in range(3):
        observations, actions = [env.reset(seed=seed)[0]], rng.uniform(-2, 2, (4 + seed, 1)).astype(np.float32)
        next_observations, rewards, *_ = zip(*map(env.step, actions), strict=True)
        is_last = np.arange(len(actions)) == len(actions) - 1
        flags = {"terminations": is_last & (seed == 1), "truncations": is_last & (seed != 1)}
        buffers.append(
            EpisodeBuffer(
                observations=np.array([*observations, *next_observations]), actions=actions, rewards=rewards, **flags
            )
        )
    buffers = [replace(buffer, rewards=list(buffer.rewards)) for buffer in buffers]
    return minari.create_dataset_from_buffers("lab/swing-v0", buffers, env=env, algorithm_name="noise")


def create_and_export(store, path, layout=LAYOUT, synthetic=False):
    """Create a dataset with two origins, export it to `path`, and return its snapshot."""
    dataset, episodes = store.create(path.name, layout, synthetic), make_episodes([3, 1, 4], layout=layout)
    for run, batch in zip("ab", episodes.split([0, 2]), strict=True):
        dataset.append(batch, Origin(run=run))
    export_minari(dataset.read(), path)
    return dataset.read()


def test_minari_import_export_round_trip(store, pendulum, minari_root):
    import_dataset(store, minari_root / "lab/swing-v0", "swing")
    imported = store.open("swing").read()
    assert imported.layout == describe_problem("gym:Pendulum-v1").layout
    assert imported.episodes.terminated.tolist() == [False, True, False]
    assert (imported.synthetic, imported.origins[0].policy) == (False, "noise")
    for actual, expected in zip(imported.episodes.split(), pendulum, strict=True):
        np.testing.assert_array_equal(actual.observations, expected.observations)
        np.testing.assert_array_equal(actual.actions, expected.actions / 2)

    assert export_minari(imported, minari_root / "exported-v0") == "exported-v0"
    exported = minari.load_dataset("exported-v0")
    assert (exported.total_steps, exported.recover_environment().spec.id) == (15, "Pendulum-v1")
    for actual, expected in zip(exported, pendulum, strict=True):
        for name in ("observations", "actions", "rewards", "terminations", "truncations"):
            np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-6)


def test_rig_dataset_export_import_round_trip(store, minari_root):
    original = create_and_export(store, minari_root / "valve-v0")
    minari_dataset = minari.load_dataset("valve-v0")
    for expected, episode in zip(original.episodes.split(), minari_dataset, strict=True):
        np.testing.assert_array_equal(episode.observations["observation"], expected.observations)
        assert {key: rows[0] for key, rows in episode.observations.items()} in minari_dataset.observation_space
        assert episode.infos["is_success"][-1] == expected.success[0]
    import_dataset(store, minari_root / "valve-v0/data/main_data.hdf5", "reimported")
    reimported = store.open("reimported").read()
    assert_episodes_equal(reimported.episodes, original.episodes)
    assert (reimported.digest, reimported.origins, reimported.origin_index.tolist()) == (
        original.digest,
        original.origins,
        [0, 0, 1],
    )
    with pytest.raises(UserError, match="never overwritten"):
        export_minari(original, minari_root / "valve-v0")
    with pytest.raises(UserError, match="never overwritten"):
        import_dataset(store, minari_root / "valve-v0", "reimported")


def test_synthetic_flag_survives_minari_combine(store, minari_root):
    create_and_export(store, minari_root / "rollouts-v0", synthetic=True)
    create_and_export(store, minari_root / "real-v0")
    assert "SYNTHETIC" in minari.load_dataset("rollouts-v0").storage.metadata["description"]
    minari.combine_datasets([minari.load_dataset("real-v0"), minari.load_dataset("rollouts-v0")], "mixed-v0")
    for name in ("rollouts", "mixed"):
        import_dataset(store, minari_root / f"{name}-v0", name)
        assert store.open(name).synthetic


def test_goal_observations_and_asymmetric_bounds_round_trip(store, minari_root):
    observations = {"observation": np.float32([[1, 2], [3, 4]]), "achieved_goal": np.float32([[5], [6]])}
    observations["desired_goal"] = np.float32([[7], [7]])
    flags = {"rewards": [1.0], "terminations": [True], "truncations": [False], "infos": {"is_success": [False, True]}}
    minari.create_dataset_from_buffers(
        "reach-v0",
        [EpisodeBuffer(observations=observations, actions=np.float32([[20, 0]]), **flags)],
        observation_space=Dict({name: Box(-9, 9, rows.shape[1:]) for name, rows in observations.items()}),
        action_space=Box(np.float32([-10, 0]), np.float32([30, 5])),
    )
    import_dataset(store, minari_root / "reach-v0", "reach")
    imported = store.open("reach").read()
    assert imported.layout.task == "gym:minari/reach-v0"
    assert imported.episodes.observations.tolist() == [[1, 2, 5], [3, 4, 6]]
    assert (imported.episodes.actions.tolist(), imported.episodes.success.tolist()) == ([[0.5, -1]], [True])
    export_minari(imported, minari_root / "exported-v0")
    exported = minari.load_dataset("exported-v0")[0]
    np.testing.assert_equal((exported.observations, exported.actions), (observations, [[20, 0]]))


def record_minari_episode(env, name, actions):
    """Write the Minari dataset `name` with one episode of `actions` in `env`."""
    observations = [env.reset(seed=0)[0]]
    next_observations, rewards, *_ = zip(*map(env.step, actions := np.float32(actions)[:, None]), strict=True)
    flags = {"terminations": [False] * len(actions), "truncations": [False] * (len(actions) - 1) + [True]}
    steps = EpisodeBuffer(
        observations=np.array([*observations, *next_observations]), actions=actions, rewards=[*rewards], **flags
    )
    minari.create_dataset_from_buffers(name, [steps], env=env)


@pytest.mark.parametrize(
    ("wrap", "task"),
    [
        (lambda env: RescaleAction(env, -1.0, 1.0), None),
        (lambda env: RecordEpisodeStatistics(RescaleAction(env, -5.0, 3.0)), None),
        (ClipAction, None),
        # Minari cannot write arrays into its metadata, so this dataset names no environment.
        (lambda env: RescaleAction(env, np.float32([-1]), np.float32([1])), "gym:Pendulum-v1"),
    ],
)
def test_import_inverts_action_wrappers(store, minari_root, wrap, task):
    record_minari_episode(wrap(gymnasium.make("Pendulum-v1")), "wrapped-v0", [1, -0.5, 0.25])
    imported = import_dataset(store, minari_root / "wrapped-v0", "d", task)
    assert imported.layout == describe_problem("gym:Pendulum-v1").layout
    unwrapped_env = gymnasium.make("Pendulum-v1")
    unwrapped_env.reset(seed=0)
    replayed_observations = [
        unwrapped_env.step(action * imported.layout.action_high)[0] for action in imported.episodes.actions
    ]
    np.testing.assert_allclose(replayed_observations, imported.episodes.observations[1:], atol=1e-6)


def test_modified_environment_gets_placeholder_task(store, minari_root):
    record_minari_episode(NormalizeObservation(gymnasium.make("Pendulum-v1", g=3.0)), "altered-v0", [1, 1])
    imported = import_dataset(store, minari_root / "altered-v0", "d")
    assert imported.layout.task == "gym:minari/altered-v0"
    assert "with NormalizeObservation, custom g" in imported.notes[0]


def edit_metadata(directory, **changes):
    path = directory / "data/metadata.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_import_rejects_task_that_names_module(store, pendulum, minari_root):
    directory = minari_root / "lab/swing-v0"
    edit_metadata(directory, env_spec=json.dumps({"id": "Other-v0", "entry_point": "colorsys_missing:Env"}))
    assert import_dataset(store, directory, "plain").layout.task == "gym:Other-v0"
    edit_metadata(directory, env_spec=json.dumps({"id": "tabnanny:Other-v0"}))
    create_and_export(store, minari_root / "custom-v0", LAYOUT.model_copy(update={"task": "tabnanny:Task"}))
    for path in (directory, minari_root / "custom-v0"):
        with pytest.raises(UserError, match="names a Python module"):
            import_dataset(store, path, "rejected")
    assert import_dataset(store, minari_root / "custom-v0", "trusted", "tabnanny:Task").layout.task == "tabnanny:Task"
    assert "tabnanny" not in sys.modules


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"action_space": minari.serialization.serialize_space(Discrete(2))}, "continuous"),
        ({"action_space": minari.serialization.serialize_space(Box(-np.inf, np.inf, (1,)))}, "no finite bounds"),
        ({"data_format": "arrow"}, "data_format.*hdf5"),
        ({"total_episodes": 4}, "has 3 episodes and total_episodes is 4"),
        ({"env_spec": "{"}, "env_spec"),
    ],
)
def test_import_rejects_invalid_minari_metadata(store, pendulum, minari_root, changes, cause):
    edit_metadata(minari_root / "lab/swing-v0", **changes)
    with pytest.raises(UserError, match=cause):
        import_dataset(store, minari_root / "lab/swing-v0", "d")


def test_import_rejects_minari_episode_with_missing_observation(store, pendulum, minari_root):
    with h5py.File(minari_root / "lab/swing-v0/data/main_data.hdf5", "r+") as file:
        file["episode_1/observations"].resize(5, axis=0)
    with pytest.raises(UserError, match=r"in episode_1, .*5 steps require 6 observations"):
        import_dataset(store, minari_root / "lab/swing-v0", "d")
    assert store.list_names() == []


def write_d4rl(tmp_path, **changes):
    """Write seven rows, with a termination in row 2 and a truncation in row 4. `changes` overrides arrays."""
    arrays = {
        "observations": np.arange(7.0)[:, None] * [1, 1, 1],
        "actions": np.linspace(-0.6, 0.6, 7)[:, None],
        "rewards": np.arange(7.0)[:, None],
        "terminals": np.arange(7) == 2,
        "timeouts": np.arange(7) == 4,
    }
    with h5py.File(tmp_path / "hop medium.hdf5", "w") as file:
        for name, values in (arrays | changes).items():
            if isinstance(values, dict):
                file.create_dataset(name, **values)
            elif values is not None:
                file[name] = values
    return tmp_path / "hop medium.hdf5"


def test_d4rl_never_pairs_rows_across_episodes(store, tmp_path):
    notes = import_dataset(store, write_d4rl(tmp_path), "d").notes
    imported = store.open("d").read()
    assert imported.layout.task == "gym:d4rl/hop-medium"
    assert [episode.observations[:, 0].tolist() for episode in imported.episodes.split()] == [
        [0, 1, 2, 2],
        [3, 4],
        [5, 6],
    ]
    assert imported.episodes.rewards.tolist() == [0, 1, 2, 3, 5]
    assert imported.episodes.terminated.tolist() == [True, False, False]
    assert "2 truncated steps were dropped and 1 terminal" in notes[0]


def test_d4rl_with_next_observations_keeps_every_step(store, tmp_path):
    next_observations = np.array([1, 2, 20, 4, 40, 50, 60])[:, None] * [1, 1, 1]
    assert (
        import_dataset(store, write_d4rl(tmp_path, next_observations=next_observations), "d", "gym:Pendulum-v1").notes
        == []
    )
    imported = store.open("d").read()
    assert imported.layout == describe_problem("gym:Pendulum-v1").layout
    rows = [episode.observations[:, 0].tolist() for episode in imported.episodes.split()]
    assert rows == [[0, 1, 2, 20], [3, 4, 40], [5, 50], [6, 60]]
    np.testing.assert_allclose(imported.episodes.actions[:, 0], np.linspace(-0.3, 0.3, 7), atol=1e-7)


def write_d4rl_with_three_episodes(tmp_path, **changes):
    """Write 15 rows without boundary flags. `changes` adds flags for three episodes of five steps."""
    arrays = {"observations": ROWS[:, None] * [0.1, 1, 1], "actions": np.zeros(15), "rewards": ROWS, "timeouts": None}
    return write_d4rl(tmp_path, **arrays | {"terminals": np.zeros(15)} | changes)


@pytest.mark.parametrize(
    "flags",
    [
        {"episode_terminals": IS_LAST.astype(np.float32)},
        {"terminals": None, "terminations": np.zeros(15), "truncations": IS_LAST[:, None]},
        {"terminals": IS_LAST, "timeouts": IS_LAST},
        {"terminals": None, "dones": IS_LAST, "infos/TimeLimit.truncated": IS_LAST},
        {"dones": IS_LAST},
        {"episode_starts": ROWS % 5 == 0},
        {"episode_ids": ROWS // 5},
        {"episode_lengths": [5, 5, 5]},
        {"episode_ends": [5, 10, 15]},
    ],
    ids=lambda flags: "+".join(flags),
)
def test_d4rl_boundary_conventions_give_same_episodes(store, tmp_path, flags):
    imported = import_dataset(store, write_d4rl_with_three_episodes(tmp_path, **flags), "d").episodes
    assert [episode.observations[:, 1].tolist() for episode in imported.split()] == ROWS.reshape(3, 5).tolist()
    assert not imported.terminated.any()


def test_d4rl_drops_step_whose_next_observation_is_reset(store, tmp_path):
    next_observations = np.float32((ROWS[:, None] + 1) * [0.1, 1, 1])  # `observations` is float64.
    imported = import_dataset(
        store, write_d4rl_with_three_episodes(tmp_path, timeouts=IS_LAST, next_observations=next_observations), "d"
    ).episodes
    assert [episode.observations[-1, 1] for episode in imported.split()] == [4, 9, 15]


def test_d4rl_without_truncations_uses_environment_time_limit(store, tmp_path):
    arrays = {"observations": np.ones((600, 3)), **dict.fromkeys(("actions", "rewards", "terminals"), np.zeros(600))}
    imported = import_dataset(store, write_d4rl(tmp_path, **arrays, timeouts=np.zeros(600)), "d", "gym:Pendulum-v1")
    assert imported.episodes.lengths.tolist() == [199] * 3


def write_d4rl_with_done_flags(tmp_path, lengths, **changes):
    """Write episodes whose `terminals` is true at every last step."""
    row_count = sum(lengths)
    arrays = {"observations": np.ones((row_count, 3)), **dict.fromkeys(("actions", "rewards"), np.zeros(row_count))}
    terminals = np.isin(np.arange(1, row_count + 1), np.cumsum(lengths))
    return write_d4rl(tmp_path, **arrays | {"terminals": terminals, "timeouts": None} | changes)


@pytest.mark.parametrize("timeouts", [None, np.zeros(430)], ids=["absent", "all-false"])
@pytest.mark.parametrize("options", [{"task": "gym:Pendulum-v1"}, {"episode_steps": 200}], ids=str)
def test_d4rl_terminal_flag_at_the_time_limit_is_a_truncation(store, tmp_path, options, timeouts):
    path = write_d4rl_with_done_flags(tmp_path, [200, 30, 200], timeouts=timeouts)
    episodes = import_dataset(store, path, "d", **options).episodes
    assert (episodes.lengths.tolist(), episodes.terminated.tolist()) == ([199, 30, 199], [False, True, False])


@pytest.mark.parametrize(("task", "limit"), [(None, 50), ("gym:Pendulum-v1", 50), ("gym:Pendulum-v1", 250)])
def test_d4rl_ambiguous_terminal_flag_is_rejected_with_both_fixes(store, tmp_path, task, limit):
    path = write_d4rl_with_done_flags(tmp_path, [limit, 30, limit])
    with pytest.raises(UserError, match=rf"add --episode-steps {limit}\. .* --episode-steps {limit + 1}\."):
        import_dataset(store, path, "d", task)
    assert import_dataset(store, path, "limit", task, limit).episodes.terminated.tolist() == [False, True, False]
    assert import_dataset(store, path, "terminal", task, limit + 1).episodes.terminated.all()


def test_d4rl_terminal_states_are_kept_where_the_file_is_unambiguous(store, tmp_path):
    assert import_dataset(store, write_d4rl_with_done_flags(tmp_path, [9, 5, 7]), "varied").episodes.terminated.all()
    path = write_d4rl_with_three_episodes(tmp_path, terminals=ROWS == 4, timeouts=IS_LAST)
    assert import_dataset(store, path, "flagged", episode_steps=5).episodes.terminated.tolist() == [True, False, False]


def write_minari_with_done_flags(name, flag_truncations, **options):
    """Write episodes of 4, 2 and 4 steps whose `terminations` is true at every last step."""
    buffers = []
    for length in (4, 2, 4):
        is_last = np.arange(length) == length - 1
        steps = {"actions": np.zeros((length, 1), np.float32), "rewards": [0.0] * length, "terminations": is_last}
        truncations = is_last & (flag_truncations and length == 4)
        buffers.append(
            EpisodeBuffer(observations=np.zeros((length + 1, 3), np.float32), truncations=truncations, **steps)
        )
    minari.create_dataset_from_buffers(name, buffers, **options)


def test_minari_terminal_flag_at_the_time_limit_is_a_truncation(store, minari_root):
    spaces = {"observation_space": Box(-9, 9, (3,)), "action_space": Box(-2, 2, (1,))}
    write_minari_with_done_flags("stated-v0", False, env=gymnasium.make("Pendulum-v1", max_episode_steps=4))
    write_minari_with_done_flags("both-v0", True, **spaces)
    write_minari_with_done_flags("ambiguous-v0", False, **spaces)
    with pytest.raises(UserError, match="add --episode-steps 4"):
        import_dataset(store, minari_root / "ambiguous-v0", "ambiguous")
    for name, episode_steps in (("stated", None), ("both", None), ("ambiguous", 4)):
        episodes = import_dataset(store, minari_root / f"{name}-v0", name, episode_steps=episode_steps).episodes
        assert episodes.terminated.tolist() == [False, True, False]


def test_d4rl_without_truncations_uses_episode_steps(store, tmp_path):
    path = write_d4rl(tmp_path, timeouts=None, actions=np.linspace(-3, 3, 7))
    assert "--episode-steps" in import_dataset(store, path, "unknown").notes[0]
    imported = import_dataset(store, path, "limited", episode_steps=2)
    assert [episode.observations[:, 0].tolist() for episode in imported.episodes.split()] == [
        [0, 1],
        [2, 2],
        [3, 4],
        [5, 6],
    ]
    assert (imported.layout.action_high, imported.episodes.actions[0, 0]) == ((3,), -1)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"rewards": np.full(7, np.nan)}, "rewards contains NaN"),
        ({"actions": np.full((7, 1), np.inf)}, "actions contains infinity"),
        ({"observations": np.zeros((6, 3))}, "observations has 6 rows, expected 7"),
        ({"episode_lengths": [3, 3]}, "does not partition the 7 steps"),
        ({"terminals": None}, "'terminals' is missing"),
        ({"rewards": np.array([b"text"] * 7)}, "not a numeric array"),
        ({"infos": h5py.ExternalLink("other.h5", "/")}, "external or soft link"),
        ({"rewards": {"shape": (7,), "dtype": "f4", "external": [("other.bin", 0, 28)]}}, "external or virtual"),
        ({"rewards": {"shape": (10**12,), "dtype": "f4", "chunks": (9,)}}, "declares 4,000,000,000,000 bytes"),
        ({"rewards": {"shape": (10**8,), "dtype": "f4", "chunks": (9,)}}, "that are not allocated"),
        (
            {"rewards": {"shape": (7,), "dtype": "f4", "compression": 32015, "allow_unknown_filter": True}},
            "unsupported compression",
        ),
    ],
)
def test_invalid_d4rl_file_is_rejected_without_creating_files(store, tmp_path, changes, cause):
    with pytest.raises(UserError, match=cause):
        import_dataset(store, write_d4rl(tmp_path, **changes), "d")
    assert not store.directory.exists()


def test_import_rejects_corrupt_datatype(store, tmp_path):
    path = write_d4rl(tmp_path)
    exponent_bias = (1023).to_bytes(4, "little")
    path.write_bytes(path.read_bytes().replace(exponent_bias, b"\xff\x03\x55\x00"))
    with pytest.raises(UserError, match="the file is corrupt"):
        import_dataset(store, path, "d")


def test_export_rejects_insufficient_disk_space(store, tmp_path, monkeypatch):
    original = create_and_export(store, tmp_path / "first-v0")
    size_bytes = (tmp_path / "first-v0/data/main_data.hdf5").stat().st_size
    monkeypatch.setattr(shutil, "disk_usage", lambda directory: SimpleNamespace(free=size_bytes))
    with pytest.raises(UserError, match=r"but only [\d.]+ MB are free"):
        export_minari(original, tmp_path / "second-v0")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["datasets", "first-v0"]


def test_import_rejects_truncated_missing_and_non_hdf5_files(store, tmp_path):
    path = write_d4rl(tmp_path)
    for content, cause in [(path.read_bytes()[:-50], "is truncated"), (b"hello", "not HDF5")]:
        path.write_bytes(content)
        with pytest.raises(UserError, match=cause):
            import_dataset(store, path, "d")
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(UserError, match="Pass a Minari dataset directory"):
            import_dataset(store, path, "d")
