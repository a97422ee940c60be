"""`safetrain.guard`: it rewrites an icefall-style loop so that the loop calls the guarded step."""
