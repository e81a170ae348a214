"""What any part needs from the machine: its CPUs and GPUs, caches, downloads and optional packages."""
