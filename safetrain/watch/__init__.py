"""Watching a run for divergence, for training that is finite but wrong, and for resources that run out."""
