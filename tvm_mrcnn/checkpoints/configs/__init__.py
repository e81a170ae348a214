"""Config files, read as data."""
