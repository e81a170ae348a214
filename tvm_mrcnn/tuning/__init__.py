"""The search for faster knobs, behind the `tune` and `rpc` commands. Nothing here is public."""
