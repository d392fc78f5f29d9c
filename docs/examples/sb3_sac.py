"""Stable-Baselines3's SAC as griplab's learner. With this file in the workspace:

pip install stable-baselines3
griplab train valve --steps 8000 --set learner=sb3_sac:SAC
"""

from dataclasses import replace

import gymnasium
import numpy as np
import stable_baselines3
import torch
from stable_baselines3.common.logger import Logger

from griplab.components.custom import CustomLearner
from griplab.components.tasks.problem import Steps


class SAC(CustomLearner):
    """SAC with hindsight experience replay. Override the class attributes in a subclass to change hyperparameters."""

    algorithm = stable_baselines3.SAC
    options = {"ent_coef": "auto_0.1"}  # noqa: RUF012
    updates_per_step = 4
    hindsight_goals = 4

    def __init__(self, problem, settings, seed):
        super().__init__(problem, settings, seed)
        placeholder = problem.blank_steps()
        dummy_env = gymnasium.Env()  # Only declares the spaces: griplab steps the rig.
        dummy_env.observation_space = gymnasium.spaces.Box(
            -np.inf, np.inf, self.features(placeholder.state, placeholder.goal)[0].shape
        )
        dummy_env.action_space = gymnasium.spaces.Box(-1, 1, placeholder.action[0].shape)
        defaults = {"learning_rate": 1e-3, "gamma": 0.9, "tau": 0.01, "policy_kwargs": {"net_arch": [128, 128]}}
        self.agent = self.algorithm("MlpPolicy", dummy_env, seed=seed, device="cpu", **defaults | self.options)
        self.agent.set_logger(Logger(None, []))
        self.episode, self.steps = None, []

    def features(self, state, goal):
        return self.problem.features(state, goal).numpy()

    def remember(self, steps, episode):
        self.store(steps)
        for episode_index in episode.unique_consecutive().tolist():
            if episode_index != self.episode:
                self.relabel()
                self.episode, self.steps = episode_index, []
            self.steps.append(steps[episode == episode_index])

    def relabel(self):
        """Store the finished episode again, with goals achieved later in it (HER's "future" strategy)."""
        if self.steps and self.problem.layout.goal_size and self.problem.knows_reward:
            steps = Steps.join(self.steps)
            rng, indices = np.random.default_rng([self.seed, self.episode]), np.arange(len(steps))
            for _ in range(self.hindsight_goals):
                goal = self.problem.achieved(steps.next_state[rng.integers(indices, len(steps))])
                self.store(self.problem.rejudged(replace(steps, goal=goal)))

    def store(self, steps):
        features, next_features = self.features(steps.state, steps.goal), self.features(steps.next_state, steps.goal)
        rewards = steps.reward.numpy() * self.problem.reward_scale
        for transition in zip(
            features, next_features, steps.action.numpy(), rewards, steps.terminated.numpy(), strict=True
        ):
            self.agent.replay_buffer.add(*transition, infos=[{}])

    def learn(self):
        self.agent.train(self.updates_per_step, batch_size=128)
        return {"loss": self.agent.logger.name_to_value["train/critic_loss"]}

    def act(self, state, goal, exploring):
        return torch.tensor(self.agent.predict(self.features(state, goal), deterministic=not exploring)[0])

    def state_dict(self):
        return self.agent.policy.state_dict()
