"""Each command's options, progress and report."""
