"""What a run writes about itself: events, metrics, its heartbeat and its locks. It imports no torch."""
