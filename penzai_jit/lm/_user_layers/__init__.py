"""Runs a user's layer in a padded batch or with a cache, as it runs on one whole text.

What such a layer does at one length says nothing about another: it may slice `[16:]`,
or test `n == 4`. So it is called, or traced, at each length that it can meet.

    finding.py       Tells these layers from those whose code we know.
    calls.py         Runs one on other arrays and variables.
    traces.py        Traces one, and compares its traces at two lengths.
    surveys.py       Keeps what those traces have shown.
    rows.py          Cuts a padded batch into rows, and joins their results.
    row_guard.py     Calls a layer on each row.
    branches.py      Does so where the rows' lengths are traced.
    cache_checks.py  Decides whether a layer can run on one new token at a time.
"""
