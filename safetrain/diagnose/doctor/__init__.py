"""`safetrain doctor` tests whether a machine and its libraries are fit to train."""
