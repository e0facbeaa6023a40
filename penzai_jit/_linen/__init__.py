"""Flax Linen modules as trees of layers. Flax is imported on first use."""
