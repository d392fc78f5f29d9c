"""Marker pose estimation from camera frames."""
