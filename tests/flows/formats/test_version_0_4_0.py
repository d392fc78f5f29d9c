"""Files that griplab 0.4.0 wrote still load. Never regenerate them with a later version.

Both come from `griplab train valve --rig demo --preset twin-first --steps 30` with TINY_SETTINGS and 5-step episodes.
The archive is the output of `griplab export` without its images. The MLflow model omits its wheel and environment
files, and the two absolute paths in its MLmodel file have neutral prefixes.
"""

import zipfile
from pathlib import Path

import mlflow
import numpy as np
import pytest

from griplab.flows.evaluate import evaluate
from griplab.flows.exchange import import_run
from griplab.flows.loading import load_policy
from griplab.flows.workspace import Workspace

ARCHIVE_PATH = Path(__file__).with_name("run-0.4.0.zip")
MODEL_PATH = Path(__file__).with_name("mlflow-model-0.4.0.zip")
RUN_NAME = "valve-twin-first-s0-4ad163"
MODEL_INPUT = np.linspace(-1, 1, 22, dtype=np.float32)
# Recorded with version 0.4.0.
EXPECTED_ACTION = [-0.1831250786781311, -0.6262375116348267, 0.0945422574877739, -0.3854319453239441]
EXPECTED_MEAN_RETURN = -505.23062896728516


def test_archive_is_imported_evaluated_and_resumed(prefect_server, tmp_path, cli):
    workspace = Workspace(tmp_path)
    imported = import_run(workspace, ARCHIVE_PATH)
    assert (imported["run"], imported["status"]) == (RUN_NAME, "FINISHED")
    assert imported["datasets"] == [RUN_NAME, f"{RUN_NAME}-tests"]
    action = load_policy(RUN_NAME, workspace=tmp_path).act(MODEL_INPUT[:21], MODEL_INPUT[21:])
    np.testing.assert_allclose(action, EXPECTED_ACTION, atol=1e-5)

    evaluation = evaluate(RUN_NAME, episodes=2, workspace=tmp_path)
    assert (evaluation.real_steps, evaluation.mean_return) == (30, pytest.approx(EXPECTED_MEAN_RETURN, rel=1e-3))
    assert evaluation.twin_fit_run == RUN_NAME  # The workspace has no fit, so the run's own is used.

    resumed = cli("resume", RUN_NAME, "--steps", 5, "--rig", "demo", "--json", workspace=tmp_path).json
    assert (resumed["run"], resumed["real_steps"]) == (RUN_NAME, 35)
    assert workspace.store.open(RUN_NAME).read().episodes.steps == 35


def test_mlflow_model_predicts_recorded_action(tmp_path):
    with zipfile.ZipFile(MODEL_PATH) as archive:
        archive.extractall(tmp_path)
    actions = mlflow.pyfunc.load_model(str(tmp_path)).predict(MODEL_INPUT[None])
    np.testing.assert_allclose(actions, [EXPECTED_ACTION], atol=1e-5)
