"""Each training framework's key names, conventions and configs."""
