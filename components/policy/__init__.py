"""TD3, the replay buffer, model-predictive control (MPC) and policy inference."""
