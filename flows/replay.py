"""The flow `replay`: an HTML page of stored episodes, with world model predictions and open-loop drift on a rig."""

from .engine.flow import Work, flow
from .parameters import ReplayParameters
from .steps.replay_page import ReplayResult, prepare_replay


@flow(ReplayParameters)
def replay(parameters: ReplayParameters) -> Work[ReplayResult]:
    return prepare_replay(parameters)
