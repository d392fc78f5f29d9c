# Where runs are tracked. This file is optional, and so is every key in it.

# A lab's own server (http://... or https://...) or a database URL.
# Without it, MLFLOW_TRACKING_URI, or else SQLite in .griplab/mlflow/ in this workspace.
# tracking_uri: http://127.0.0.1:5000

# Without it, MLFLOW_EXPERIMENT_NAME, or else griplab.
# experiment: griplab

# Where a new experiment keeps its files: a folder, relative to the workspace, or a URI.
# artifact_location: artifacts

# Registered policies are named <registry_name>-<task>-<rig>-real, or -twin.
registry_name: griplab

# The port of the MLflow UI that `griplab up` serves on loopback.
ui_port: 5000
