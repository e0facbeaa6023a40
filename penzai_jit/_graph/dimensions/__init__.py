"""Finds which dimensions of a graph's arrays are the same axis."""
