"""From a call to its graph, made once for each signature."""
