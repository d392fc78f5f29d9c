"""Prefect flows, settings and presets, MLflow tracking and the workspace."""

import os

LIBRARY_DEFAULTS = {
    # Prefect, MLflow and Ray read these once, on import, and send telemetry by default.
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SKIP_PIP_REQUIREMENTS_CHECK": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Both clients would retry an unreachable server for minutes. Undelivered data is stored and sent later.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "PREFECT_CLIENT_MAX_RETRIES": "2",
    # Prefect repeats this request before a task, which would fail a run during a server outage.
    "PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED": "false",
}
for _name, _value in LIBRARY_DEFAULTS.items():
    os.environ.setdefault(_name, _value)

# A proxy cannot reach this machine's loopback interface, and must not receive the local servers' keys.
_no_proxy_hosts = [host.strip() for name in ("no_proxy", "NO_PROXY") for host in os.environ.get(name, "").split(",")]
if "*" not in _no_proxy_hosts:
    _hosts = dict.fromkeys(filter(None, [*_no_proxy_hosts, "127.0.0.1", "localhost"]))
    os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(_hosts)
