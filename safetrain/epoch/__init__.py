"""The decorator: attaches to a loop, resumes it and rolls it back."""
