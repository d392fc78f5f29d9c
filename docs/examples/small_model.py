"""One Gaussian network as griplab's world model. With this file in the workspace:

griplab train valve --set model.custom=small_model:Gaussian --set model.members=1
"""

import torch
from torch import nn

from griplab.components.custom import CustomModel, Forecast

SCALE = 10
"""Typical magnitude of the predicted residuals, in degrees and millimeters."""


class Gaussian(CustomModel):
    def __init__(self, problem, settings, seed):
        super().__init__(problem, settings, seed)
        placeholder = problem.blank_steps()
        input_size = problem.model_inputs(placeholder.state, placeholder.goal, placeholder.action).shape[1]
        state_size = placeholder.state.shape[1]
        self.network = nn.Sequential(
            nn.Linear(input_size, 128), nn.SiLU(), nn.Linear(128, 128), nn.SiLU(), nn.Linear(128, 2 * state_size)
        )
        self.optimizer = torch.optim.Adam(self.network.parameters(), settings.learning_rate)

    def predict(self, state, goal, action):
        residual, raw_std = self.network(self.problem.model_inputs(state, goal, action)).chunk(2, dim=-1)
        # `expected_state` is the next state without contact, so the network only learns the residual.
        next_state = self.problem.expected_state(state, action) + SCALE * residual
        return Forecast(next_state, std=SCALE * (nn.functional.softplus(raw_std) + 0.02))

    def learn(self, steps):
        prediction = self.predict(steps.state, steps.goal, steps.action)
        error = self.problem.difference(steps.next_state, prediction.next_state)  # Wraps angles.
        loss = -torch.distributions.Normal(0, prediction.std).log_prob(error).mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()

    def state_dict(self):
        return self.network.state_dict()
