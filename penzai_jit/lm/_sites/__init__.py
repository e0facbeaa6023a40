"""A transformer's activations and weights by name, in every family."""
