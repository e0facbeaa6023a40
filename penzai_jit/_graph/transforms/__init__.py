"""Derivatives and batches of a graph, made piece by piece so that blocks share them."""
