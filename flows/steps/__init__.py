"""What flows share: inputs, plans, stages, results and progress."""
