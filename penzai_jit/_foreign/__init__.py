"""torch modules and NumPy functions as layers of a JAX model."""
