"""`safetrain report` tells what has happened in a run, from its events and its metrics. It needs no torch."""
