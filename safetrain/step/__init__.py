"""The guarded step: its passes, the split and the rewind."""
