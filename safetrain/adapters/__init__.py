"""What safetrain knows of icefall, and every use of torch's private API."""
