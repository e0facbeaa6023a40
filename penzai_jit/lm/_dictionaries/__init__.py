"""Sparse autoencoders and transcoders: the layer, its files, and splicing it in."""
