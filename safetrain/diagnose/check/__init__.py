"""`safetrain check`."""
