"""JAX layers in PyTorch programs: on tensors, in autograd and as modules."""
