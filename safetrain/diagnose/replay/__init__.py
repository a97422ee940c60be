"""`safetrain replay`."""
