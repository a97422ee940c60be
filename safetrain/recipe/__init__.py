"""All that knows the names and the habits of icefall's loops and of k2."""
