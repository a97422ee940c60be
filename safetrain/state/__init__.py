"""Training state in memory, other than the weights: random generators, buffers and module attributes."""
