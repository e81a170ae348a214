"""The files that weights and class names are saved in, read as data."""
