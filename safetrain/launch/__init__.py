"""`safetrain run`: the recipe file, the launcher, its workers and their watchdog."""
