"""`safetrain.Run`, and the session and the epoch that wire the step to the checkpoints and the watchers."""
