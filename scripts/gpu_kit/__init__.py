"""The two halves of gpu_check.py, and what they share."""
