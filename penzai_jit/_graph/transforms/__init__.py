"""Differentiates and batches a graph piece by piece, so equal blocks share the work."""
