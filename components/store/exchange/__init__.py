"""Dataset exchange: Minari import and export, and D4RL import."""
