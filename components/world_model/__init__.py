"""The world model: a probabilistic dynamics ensemble, its accuracy metrics and model rollouts."""
