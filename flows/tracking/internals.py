"""Every use of MLflow that has no public interface. Review this module and database.py when upgrading MLflow."""

import json
import logging
import sqlite3

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.utils.credentials import get_default_host_creds
from mlflow.utils.rest_utils import http_request
from sqlalchemy.exc import SQLAlchemyError

STORE_ERRORS = (MlflowException, SQLAlchemyError, sqlite3.Error)
"""The errors of a backend store. MLflow does not wrap all of its database driver's errors."""
VIEW_KEY = "griplab"
VIEW_COLUMNS = [
    *(f"metrics.`{key}`" for key in ("test/success_rate", "test/mean_return", "real_steps", "robot_minutes")),
    *(f"tags.`{key}`" for key in ("task", "preset", "seed", "rig", "venue")),
]
EXPERIMENT_TAGS = {
    "mlflow.experimentKind": "custom_model_development",
    f"mlflow.sharedViewState.{VIEW_KEY}": json.dumps({"selectedColumns": VIEW_COLUMNS}),
}
"""UI state of a new experiment. By default the UI opens on traces and shows no metric columns."""

# This logger prints a traceback for each database error, which is also raised and then reported in one line.
logging.getLogger("mlflow.store.db.utils").setLevel(logging.CRITICAL)


def ping_server(uri: str, timeout_s: float) -> None:
    """Send one health request to `uri`, and raise MlflowException if there is no response within `timeout_s`.

    Unlike a plain HTTP request, this uses the TLS settings, proxies and credentials of MLflow's client.
    """
    http_request(get_default_host_creds(uri), "/health", "GET", max_retries=0, timeout=timeout_s)


def delete_artifacts(client: MlflowClient, location: str, name: str | None = None) -> None:
    """Delete the artifact `name` under the URI `location`, or all of its artifacts if `name` is None."""
    get_artifact_repository(location, tracking_uri=client.tracking_uri).delete_artifacts(name)


def get_server_environment(store_uri: str, artifacts_uri: str) -> dict[str, str]:
    """Return the variables that `mlflow server` passes to a worker that serves `store_uri` and `artifacts_uri`."""
    from mlflow.server import constants  # Importing the package loads the whole web application.

    return {
        constants.BACKEND_STORE_URI_ENV_VAR: store_uri,
        constants.REGISTRY_STORE_URI_ENV_VAR: store_uri,
        constants.ARTIFACT_ROOT_ENV_VAR: "mlflow-artifacts:/",
        constants.SERVE_ARTIFACTS_ENV_VAR: "true",
        constants.ARTIFACTS_DESTINATION_ENV_VAR: artifacts_uri,
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
