"""The code of a logged MLflow model. MLflow copies this file and runs it on loading, so its imports are absolute."""

from pathlib import Path
from typing import Any

import numpy as np
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel, PythonModelContext

from griplab.components.learning.saving import load_policy, read
from griplab.components.policy.range_matching import match_environment_ranges
from griplab.components.trust import trust


class PolicyModel(PythonModel):
    """A policy as an MLflow pyfunc model."""

    def load_context(self, context: PythonModelContext) -> None:
        """Load the policy from the model's artifacts."""
        path = Path(context.artifacts["policy"])
        trust(read(path, "policy").settings.classes)  # Loading an MLflow model already executes its code.
        self.policy = match_environment_ranges(load_policy(path))

    def predict(self, context: PythonModelContext, model_input: np.ndarray, params: Any = None) -> np.ndarray:
        """Map rows of shape (batch, observation_size + goal_size) to actions in [-1, 1], (batch, action_size)."""
        observation_size = self.policy.problem.layout.observation_size
        return np.stack([self.policy.act(row[:observation_size], row[observation_size:]) for row in model_input])


set_model(PolicyModel())
