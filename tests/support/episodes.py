"""Random episodes for the store's tests, and entry points of writer processes."""

from dataclasses import fields

import numpy as np

from griplab.components.store.dataset import DatasetStore
from griplab.components.store.episodes import Episodes, Layout, Origin

LAYOUT = Layout(
    task="valve", observation_size=6, goal_size=1, action_low=(-10, 0), action_high=(30, 5), has_success=True
)


def make_episodes(lengths, seed=0, layout=LAYOUT, frames=False, sensors=("servo_load",)):
    """Return random episodes of the given `lengths`, which are determined by `seed`."""
    rng, lengths = np.random.default_rng(seed), np.array(lengths)
    episode_count, step_count = len(lengths), lengths.sum()

    def sample_uniform(*shape):
        return rng.uniform(-1, 1, shape).astype(np.float32)

    return Episodes(
        lengths=lengths,
        terminated=rng.random(episode_count) < 0.5,
        success=(rng.random(episode_count) < 0.5) & layout.has_success,
        observations=sample_uniform(step_count + episode_count, layout.observation_size),
        goals=sample_uniform(step_count + episode_count, layout.goal_size),
        durations_s=sample_uniform(step_count + episode_count) + 1,
        actions=sample_uniform(step_count, layout.action_size),
        rewards=sample_uniform(step_count),
        sensors={name: sample_uniform(step_count + episode_count, 2) for name in sensors},
        frames_jpeg=[rng.bytes(rng.integers(1, 30)) for _ in range(step_count + episode_count)] if frames else [],
    )


def make_numbered_episode(number):
    """Return an episode determined by `number`, so that a reader can verify its content."""
    return make_episodes([1 + number % 5], seed=number)


def assert_episodes_equal(actual, expected):
    for field in fields(Episodes):
        np.testing.assert_equal(getattr(actual, field.name), getattr(expected, field.name), err_msg=field.name)


def append_until_killed(directory, connection):
    """Append and merge forever, sending the episode count to `connection` after each append."""
    dataset = DatasetStore(directory).open_or_create("shared", LAYOUT)
    connection.send(len(dataset))
    while True:
        number = len(dataset)
        dataset.append(make_numbered_episode(number), Origin())
        connection.send(number + 1)
        if number % 2:
            dataset.merge()


def append_as_run(directory, run, count):
    """Append `count` numbered episodes with the origin `run`, merging after every fourth."""
    dataset = DatasetStore(directory).open_or_create("shared", LAYOUT)
    for number in range(count):
        dataset.append(make_numbered_episode(number), Origin(run=run))
        if number % 4 == 3:
            dataset.merge()
