"""A page on loopback that shows the running rig or twin, with a Stop button."""
