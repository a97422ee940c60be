"""What safetrain knows of icefall's loops and of torch's elastic launcher."""
