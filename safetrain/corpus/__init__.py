"""Flaws of a corpus as a whole, which no single cut shows. `safetrain check` and a run's start both look for them."""
