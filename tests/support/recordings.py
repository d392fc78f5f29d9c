"""Small datasets of random actions on the twin."""

import numpy as np

from griplab.components.collect import make_random_actor, run_episode
from griplab.components.replay.selection import load_stored_episodes
from griplab.components.tasks.catalog import describe_problem, make_origin, make_problem, open_environment
from griplab.components.tasks.task import Rules


def record_dataset(
    store, name, task, count, steps=5, transform=lambda episode: episode, synthetic=False, policy="random", rig="twin"
):
    """Record `count` random-action episodes as dataset `name`, applying `transform` to each before it is stored."""
    problem = make_problem(describe_problem(task, rig, rules=Rules(steps_per_episode=steps)))
    environment, rng = open_environment(problem), np.random.default_rng(0)
    dataset, act = store.create(name, problem.layout, synthetic), make_random_actor(problem.layout.action_size, rng)
    for _ in range(count):
        episodes = []
        run_episode(environment, environment.reset(rng, reseed=True), act, episodes.append)
        dataset.append(transform(episodes[0]), make_origin(problem, "", policy))
    return dataset


def load_recorded_episodes(dataset):
    return load_stored_episodes(dataset, dataset.read())
