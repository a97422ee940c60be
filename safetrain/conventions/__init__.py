"""The names that icefall's scripts give to their functions, settings, flags and files."""
