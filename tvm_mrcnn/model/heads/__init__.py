"""A file per head that runs on each detection."""
