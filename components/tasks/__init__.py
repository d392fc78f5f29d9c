"""Tasks as reinforcement learning problems: goals, rewards, state encoding and Gymnasium adapters."""
