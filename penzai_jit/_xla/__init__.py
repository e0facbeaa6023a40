"""Runs traces as XLA programs, one for each distinct region."""
