"""`safetrain report`."""
