"""Discovery, camera calibration and diagnostics for the `griplab rig` commands."""
