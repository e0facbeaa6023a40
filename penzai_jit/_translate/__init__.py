"""Translates a torch module into a tree of JAX layers. Only `export/` imports torch."""
