"""Surrogate rigs: Pymunk simulations of a gripper with assembly errors. They share no code with the twin."""
