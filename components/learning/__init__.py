"""The learner, the training loop, simulation training and weight files."""
