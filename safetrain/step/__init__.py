"""One guarded step: fetch, forward, backward, and the votes between them."""
