"""A small icefall-style recipe and its corpus."""
