"""What a call is keyed by, and whether any of that has changed."""
