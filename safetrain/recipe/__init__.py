"""How to work with icefall's schedulers, checkpoints and tokenizers, and with k2."""
