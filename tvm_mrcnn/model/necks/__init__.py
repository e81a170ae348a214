"""A file per neck."""
