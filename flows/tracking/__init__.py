"""Experiment tracking with MLflow: runs, metrics, artifacts and the model registry."""
