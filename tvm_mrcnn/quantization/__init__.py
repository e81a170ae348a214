"""Reduced precision: calibration, and the one policy that gives each layer its number format."""
