"""Rewrites a graph for padded arrays, so that one program serves many lengths.

`_graph/dimensions/` finds which dimensions are the padded axis. `rewrite.py` then makes
the padded graph, with a rule from `rules.py` for each equation that padding would
change. `forms.py` tells whether two graphs differ in their lengths alone.
"""
