"""Validation of the readings that a custom driver returns."""
