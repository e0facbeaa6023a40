"""Moves arrays between libraries, and lets JAX call another library."""
