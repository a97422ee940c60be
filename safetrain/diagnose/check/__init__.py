"""`safetrain check` finds the bad cuts of a corpus, and its flaws as a whole, without training."""
