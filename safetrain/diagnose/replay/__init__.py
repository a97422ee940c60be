"""`safetrain replay`: running a failed step again, to find what caused it."""
