"""Capture: from a body and its arguments to a signature and flat arrays."""
