"""The guarded step as a pure state machine, and its votes. It imports no torch."""
