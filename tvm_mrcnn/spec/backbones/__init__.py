"""A file per backbone."""
