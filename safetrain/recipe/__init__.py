"""What is known of icefall, k2 and their tokenizers."""
