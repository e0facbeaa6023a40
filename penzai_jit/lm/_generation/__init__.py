"""Continues a prompt, with a key-value cache where that is safe."""
