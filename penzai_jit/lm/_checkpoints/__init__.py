"""A checkpoint as transformers stores it: files, config, tensors and adapter."""
