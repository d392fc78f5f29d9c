"""The learning problem of a task on a rig with `model:`."""

import numpy as np
import torch
from torch import Tensor

from ..errors import UserError
from ..rig.model_kinematics import ModelKinematics
from ..rig.model_simulator import build_model_spec
from ..rig.model_spec import ModelRigSpec
from ..rig.protocol import JointReading, Reading
from ..rig.spec import RigSpec
from .model_encoding import ModelStateEncoder
from .problem import ProblemSpec
from .rewards import TaskRewardFunction
from .rig_problem import WORKSPACE_SAMPLE_COUNT, RigProblem
from .task import Task


class ModelProblem(RigProblem):
    """`task` on a rig with `model:`.

    An observation holds the joint angles, the last goals and the object's pose. An action is each goal's offset from
    its joint, as a fraction of `rig.max_step_deg`.
    """

    rig: ModelRigSpec
    is_streaming = True

    def __init__(self, spec: ProblemSpec, rig: ModelRigSpec, task: Task) -> None:
        super().__init__(spec, rig, task)
        if spec.view != "joints":
            raise UserError(
                f"The rig {rig.name!r} has no markers, so the setting view={spec.view} and the paper's presets do not "
                "apply to it. Use the preset twin-first, dyna or td3."
            )
        self.kinematics = kinematics = ModelKinematics(rig)
        x_mm, y_mm, _ = kinematics.object_center_mm.tolist()
        task.centre_mm = (x_mm, y_mm)
        self.encoder = ModelStateEncoder(kinematics, task, self.encoding, self.action_codec)
        self.reward_function = TaskRewardFunction(task, self.encoder)
        rest_pose = [0.0] if rig.object.is_hinged else [*kinematics.object_center_mm.tolist(), 1, 0, 0, 0]
        self.rest_observation = torch.cat([kinematics.home_deg, kinematics.home_deg, torch.tensor(rest_pose)])

    def calibrate(self, twin: RigSpec) -> bool:
        # Zero errors displace an arm's fingertip by a cube's size. A policy learns where a fixed hinge is anyway.
        if self.rig.object.is_hinged:
            return False
        assert isinstance(twin, ModelRigSpec)
        self.kinematics.calibrate(build_model_spec(twin).compile())
        return True

    def state_dict(self, prefix: str) -> dict[str, Tensor]:
        return {} if self.rig.object.is_hinged else self.kinematics.state_dict(prefix)

    def to_goals_deg(self, action: Tensor, state: Tensor) -> Tensor:
        return self.kinematics.to_goals_deg(action, self.encoder.get_joints_deg(state))

    def to_observation(self, reading: Reading | JointReading, goals_deg: np.ndarray | None) -> np.ndarray:
        assert isinstance(reading, JointReading)
        goals_deg = self.kinematics.home_deg.numpy() if goals_deg is None else goals_deg
        return np.concatenate([reading.joints_deg, goals_deg, reading.object_pose], dtype=np.float32)

    def sample_reachable_points_mm(self) -> tuple[Tensor, float]:
        kinematics, rng = self.kinematics, torch.Generator().manual_seed(0)
        fractions = torch.rand(WORKSPACE_SAMPLE_COUNT, len(self.rig.joints), generator=rng)
        tips_mm = kinematics.compute_fingertips_mm(kinematics.low_deg.lerp(kinematics.high_deg, fractions))
        return tips_mm.flatten(0, 1)[:, :2], kinematics.object_radius_mm
