"""The files that weights are saved in, read as data."""
