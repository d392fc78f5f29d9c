"""Execution of functions as Prefect flows and tasks."""
