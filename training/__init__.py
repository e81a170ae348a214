"""Trains the bundled demo model. docs/demo-model.md has the commands."""
