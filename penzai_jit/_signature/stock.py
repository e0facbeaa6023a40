"""Shares the snapshots of statics that lead to neither the user's code nor any data.

A selection rebuilds every block but leaves their statics, so each need only be checked.
"""

import collections
from collections.abc import Callable, Hashable, Sequence

from .._base.caches import BoundedCache
from .snapshot import Snapshot

_CONTAINERS = frozenset({dict, collections.OrderedDict})

stock_snapshots = BoundedCache[Hashable, tuple[Sequence[object], Snapshot]](1024)
"""Snapshots by their statics' ids. An entry holds the statics, to keep those in use."""


def block_snapshot(statics: Sequence[object], make: Callable[[], Snapshot]) -> Snapshot:
    """A current snapshot whose guard watches these very statics of a closed block."""
    return _kept_or_made(tuple(map(id, statics)), statics, make)


def region_snapshot(
    spec: Hashable, statics: Sequence[object], make: Callable[[], Snapshot]
) -> Snapshot:
    """A snapshot of a region's statics, which serves only the call that is traced.

    So any empty dict will do for another. Each trace builds those anew.
    """
    ids: list[object] = [
        type(x) if type(x) in _CONTAINERS and not x else id(x) for x in statics
    ]
    return _kept_or_made((spec, *ids), statics, make)


def _kept_or_made(
    key: Hashable, statics: Sequence[object], make: Callable[[], Snapshot]
) -> Snapshot:
    if entry := stock_snapshots.get(key):
        _, kept = entry
        if kept.guard.is_intact():
            return kept
    new = make()
    if not (new.runs_user_code or new.has_data):
        stock_snapshots.put(key, (statics, new))
    return new
