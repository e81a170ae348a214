"""Live PyTorch models."""
