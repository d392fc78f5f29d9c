"""A reimplementation of ROBEL's DClawTurnRandom (Ahn et al., 2019), as the task `gym:dclaw:DClawTurn-v0`.

Requires ROBEL's MuJoCo model: set DCLAW_MODEL to the path of dclaw3xh_valve3_v0.xml.
"""

import os
from pathlib import Path

import gymnasium
import mujoco
import numpy as np

DEFAULT_MODEL_PATH = Path(__file__).parents[2] / "shared/data/dclaw/dclaw/assets/dclaw3xh_valve3_v0.xml"
MODEL_PATH = Path(os.environ.get("DCLAW_MODEL", DEFAULT_MODEL_PATH))
JOINT_COUNT = 9
MAX_EPISODE_STEPS = 40
FRAME_SKIP = 40
INITIAL_POSE_RAD = np.radians([0, -60, 60] * 3)
JOINT_LIMITS_RAD = np.array([0.48, np.pi / 3, np.pi / 2] * 3)
MAX_JOINT_DELTA_RAD = np.radians(12)
VELOCITY_PENALTY_THRESHOLD_RAD_S = 0.5
BONUS_THRESHOLD_RAD = 0.25
SUCCESS_THRESHOLD_RAD = 0.1


def wrap_rad(angle_rad):
    """Wrap `angle_rad` to [-pi, pi)."""
    return (angle_rad + np.pi) % (2 * np.pi) - np.pi


class DClawTurn(gymnasium.Env):
    """Rotate a valve to a random goal angle with three fingers.

    An action [9] holds normalized joint targets. An observation [21] holds the joint angles, the cosine and sine of the
    valve angle, the previous action and the goal error. Angles are in radians.
    """

    def __init__(self):
        self.model = mujoco.MjModel.from_xml_path(str(MODEL_PATH))
        self.data = mujoco.MjData(self.model)
        self.dt = FRAME_SKIP * self.model.opt.timestep
        self.action_space = gymnasium.spaces.Box(-1, 1, (JOINT_COUNT,))
        bounds = np.array([np.inf] * (2 * JOINT_COUNT + 2) + [np.pi], dtype=np.float32)
        self.observation_space = gymnasium.spaces.Box(-bounds, bounds)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        mujoco.mj_resetData(self.model, self.data)
        valve_rad, goal_offset_rad = self.np_random.uniform(-np.pi / 3, np.pi / 3, 2)
        self.data.qpos[:JOINT_COUNT], self.data.qpos[-1] = INITIAL_POSE_RAD, valve_rad
        self.goal_rad = np.pi + goal_offset_rad
        mujoco.mj_forward(self.model, self.data)
        return self._get_observation(np.zeros(JOINT_COUNT)), {}

    def step(self, action):
        joints_rad = self.data.qpos[:JOINT_COUNT]
        self.data.ctrl[:] = np.clip(
            action * JOINT_LIMITS_RAD, joints_rad - MAX_JOINT_DELTA_RAD, joints_rad + MAX_JOINT_DELTA_RAD
        )
        mujoco.mj_step(self.model, self.data, FRAME_SKIP)
        observation, speeds_rad_s = self._get_observation(action), np.abs(self.data.qvel[:JOINT_COUNT])
        reward = self.compute_step_reward(None, action, observation)
        reward -= np.linalg.norm(speeds_rad_s[speeds_rad_s >= VELOCITY_PENALTY_THRESHOLD_RAD_S])
        is_success = bool(abs(observation[-1]) < SUCCESS_THRESHOLD_RAD)
        return observation, float(reward), False, False, {"is_success": is_success}

    def compute_step_reward(self, observation, action, next_observation):
        """Return the reward without the velocity penalty, because observations contain no velocities."""
        error_rad = np.abs(wrap_rad(next_observation[..., -1]))
        pose_error_rad = np.linalg.norm(next_observation[..., :JOINT_COUNT] - INITIAL_POSE_RAD, axis=-1)
        is_near_goal, is_success = error_rad < BONUS_THRESHOLD_RAD, error_rad < SUCCESS_THRESHOLD_RAD
        return -5 * error_rad - pose_error_rad + 10 * is_near_goal + 50 * is_success

    def _get_observation(self, action):
        valve_rad = self.data.qpos[-1]
        valve_features, goal_error = [np.cos(valve_rad), np.sin(valve_rad)], [wrap_rad(self.goal_rad - valve_rad)]
        return np.concatenate([self.data.qpos[:JOINT_COUNT], valve_features, action, goal_error], dtype=np.float32)


gymnasium.register("DClawTurn-v0", DClawTurn, max_episode_steps=MAX_EPISODE_STEPS)
