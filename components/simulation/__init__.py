"""MuJoCo models: loading, simulation and rendering. Nothing here depends on rigs or tasks."""
