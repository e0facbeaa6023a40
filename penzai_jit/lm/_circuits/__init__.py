"""A transformer as a graph, whose edges lead from heads and MLPs to later ones."""
