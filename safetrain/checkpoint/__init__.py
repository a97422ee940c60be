"""Training state on disk: resume points, safe saves, lines of training and incidents."""
