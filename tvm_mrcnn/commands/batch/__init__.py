"""What `predict` and `evaluate` share: finding inputs, running a model over them, and writing results."""
