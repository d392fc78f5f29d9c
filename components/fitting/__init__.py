"""System identification: estimates the twin's geometry and dynamics from a rig's transitions."""
