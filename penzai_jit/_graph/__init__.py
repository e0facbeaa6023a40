"""Traced computations, and what can be learned or made from one alone."""
