"""Snapshots, checkpoints, incidents and their health."""
