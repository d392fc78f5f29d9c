"""Startup and authentication of the Prefect and MLflow servers."""
