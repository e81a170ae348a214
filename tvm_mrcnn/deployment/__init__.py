"""What `pack` writes: an artifact with all that a device needs to run it."""
