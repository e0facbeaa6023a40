"""Rewrites a graph for padded arrays, so that one program serves many lengths.

`labels.py` says how each primitive relates the dimensions of its arrays, and
`dimensions.py` joins those over a graph. `rewrite.py` then makes the padded graph,
with a rule from `rules.py` for each equation that padding would change.
"""
