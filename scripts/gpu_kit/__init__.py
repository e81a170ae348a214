"""The parts of gpu_check.py: building the kit, running it, and its jobs."""
