"""Dynamixel servo control through the ROBOTIS SDK."""
