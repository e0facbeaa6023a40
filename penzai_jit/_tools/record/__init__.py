"""Reads what chosen layers return, and derivatives by that."""
