"""Episode replay: an HTML viewer, world model predictions, and open-loop replay of actions on a rig."""
