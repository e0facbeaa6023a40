"""Runs a user's layer in a padded batch or with a cache, as it runs on one whole text.

What such a layer does at one length says nothing about another: it may slice `[16:]`,
or test `n == 4`. So it is called, or traced, at each length that it can meet.

    finding.py       Tells these layers from those whose code we know.
    row_guard.py     Calls a layer on each row.
    cache_checks.py  Decides whether a layer can run on one new token at a time.

The means are in `_padding/rows/`, which cuts a batch into rows, runs and traces a layer
on other arrays, and keeps what those traces have shown.
"""
