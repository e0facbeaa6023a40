"""The layers that change an activation, and the nodes that `pj.after` makes."""
