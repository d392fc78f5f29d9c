"""Small Gymnasium environments with known dynamics and optimal policies."""

import math

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict


class Coin(gymnasium.Env):
    """Bimodal dynamics: the first observation is -1 or +1 regardless of the action, and the second is constant."""

    observation_space, action_space = Box(-9, 9, (2,)), Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.array([0, 3], dtype=np.float32), {}

    def step(self, action):
        side = self.np_random.choice([-1, 1]) + self.np_random.normal(0, 0.03)
        return np.array([side, 3], dtype=np.float32), float(side > 0), False, False, {}


class Cliff(gymnasium.Env):
    """Reward 1 per step. A positive action terminates the episode."""

    observation_space, action_space = Box(-1, 1, (1,)), Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, dtype=np.float32), {}

    def step(self, action):
        return np.zeros(1, dtype=np.float32), 1.0, bool(action[0] > 0), False, {}


class AsymmetricBounds(Cliff):
    """Asymmetric action bounds. The observation is the action, and the reward is highest at (4, -0.75)."""

    observation_space = Box(-9, 9, (2,))
    action_space = Box(np.array([2, -1], dtype=np.float32), np.array([5, 0], dtype=np.float32))

    def reset(self, *, seed=None, options=None):
        return np.zeros(2, dtype=np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        print("a chatty environment")
        return action, -float(np.abs(action - [4, -0.75]).sum()), False, False, {}


class Reach(gymnasium.Env):
    """A point moves toward a goal, with a sparse reward."""

    action_space = Box(-1, 1, (2,))
    observation_space = Dict({key: Box(-9, 9, (2,)) for key in ("observation", "achieved_goal", "desired_goal")})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.point, self.goal = self.np_random.uniform(-1, 1, (2, 2)).astype(np.float32)
        return self.observe(), {}

    def step(self, action):
        self.point = self.point + 0.4 * action
        terminated = bool(self.compute_terminated(self.point, self.goal, {}))
        return (
            self.observe(),
            self.compute_reward(self.point, self.goal, {}),
            terminated,
            False,
            {"is_success": terminated},
        )

    def observe(self):
        return {"observation": self.point.copy(), "achieved_goal": self.point.copy(), "desired_goal": self.goal.copy()}

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return np.linalg.norm(achieved_goal - desired_goal, axis=-1) < 0.15

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0


class RewardOverflow(Cliff):
    """From the 60th step on, the square of the reward overflows float32."""

    step_count = 0

    def step(self, action):
        self.step_count += 1
        return np.zeros(1, dtype=np.float32), 1e30 if self.step_count >= 60 else 1.0, False, False, {}


class NoSuccessInfo(Reach):
    """Omits the success flag from `info`."""

    def step(self, action):
        return *super().step(action)[:4], {}


class FinalSuccessInfo(Reach):
    """Reports success only at the end of an episode, after its sixth step."""

    step_count = 0

    def step(self, action):
        *results, _, info = super().step(action)
        self.step_count += 1
        return (*results, True, info) if self.step_count % 6 == 0 else (*results, False, {})


class UnbatchedReward(Reach):
    """Its reward and termination functions are not vectorized."""

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return math.dist(achieved_goal, desired_goal) < 0.15

    def compute_reward(self, achieved_goal, desired_goal, info):
        return 0.0 if self.compute_terminated(achieved_goal, desired_goal, info) else -1.0


class WrongAxisReward(Reach):
    """For a batch of two goals, `compute_reward` returns the right shape and the wrong values."""

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -sum(np.abs(achieved_goal - desired_goal))


class InfoReward(Reach):
    def step(self, action):
        self.point = self.point + 0.4 * action
        return self.observe(), -1.0, False, False, {"effort": 1.0}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -info["effort"]


class ScaledReward(gymnasium.RewardWrapper):
    def reward(self, reward):
        return 1000 * reward


class ScaledRewardFunction(ScaledReward):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.reward(self.env.compute_reward(achieved_goal, desired_goal, info))


class KnownReward(AsymmetricBounds):
    """Defines `compute_step_reward`, which is not vectorized."""

    def compute_step_reward(self, observation, action, next_observation):
        return -abs(float(action[0]) - 4) - abs(float(next_observation[1]) + 0.75)


class Dial(gymnasium.Env):
    """Rotates by up to 1 rad per step. The observation is the angle and the previous action."""

    observation_space, action_space = Box(np.float32([-math.pi, -9]), np.float32([math.pi, 9])), Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.angle = 0.0
        return np.zeros(2, dtype=np.float32), {}

    def step(self, action):
        self.angle = (self.angle + float(action[0]) + math.pi) % math.tau - math.pi
        return np.array([self.angle, action[0]], dtype=np.float32), 0.0, False, False, {}


class PartialReward(KnownReward):
    """The reward of `step` is 5 less than that of `compute_step_reward`."""

    def compute_step_reward(self, *step):
        return super().compute_step_reward(*step) + 5


for env_class in (
    Coin,
    Cliff,
    AsymmetricBounds,
    Reach,
    RewardOverflow,
    NoSuccessInfo,
    FinalSuccessInfo,
    UnbatchedReward,
    WrongAxisReward,
    InfoReward,
):
    gymnasium.register(f"{env_class.__name__}-v0", env_class, max_episode_steps=10)
for env_class in (KnownReward, PartialReward, Dial):
    gymnasium.register(f"{env_class.__name__}-v0", env_class, max_episode_steps=10)
for env_class in (ScaledReward, ScaledRewardFunction):
    gymnasium.register(f"{env_class.__name__}-v0", lambda env_class=env_class: env_class(Reach()), max_episode_steps=10)
