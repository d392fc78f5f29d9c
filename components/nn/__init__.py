"""Ensemble MLPs, normalization, Adam and compiled updates, shared by TD3 and the world model."""
