"""`safetrain doctor`."""
