"""Runs a user's layer in a padded batch or with a cache, as it runs on one whole text.

What such a layer does at one length says nothing about another: it may slice `[16:]`,
or test `n == 4`. So it is called, or traced, at each length that it can meet.

`finding.py` tells these layers from those whose code we know. `calls.py` runs one on
other arrays, and `traces.py` compares its traces. `rows.py` and `row_guard.py` call it
on each row of a batch, and `branches.py` does so where the lengths are traced.
`cache_checks.py` decides whether it can run on one new token at a time.
"""
