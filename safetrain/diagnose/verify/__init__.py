"""`safetrain verify`: short trials of the user's script, plain and guarded, and what they show when compared."""
