"""Batch layouts, and the rules for a bad cut that blame and check share."""
