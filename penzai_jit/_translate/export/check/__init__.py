"""Compares a translation with its module, on the example."""
