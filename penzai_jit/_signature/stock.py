"""Shares the snapshots of statics that lead to neither the user's code nor any data.

A selection rebuilds every block but leaves their statics, so each need only be checked.
"""

from collections.abc import Callable, Hashable, Sequence

from .._base.caches import BoundedCache
from .snapshot import Snapshot

stock_snapshots = BoundedCache[Hashable, tuple[Sequence[object], Snapshot]](1024)
"""Snapshots by their statics' ids. An entry holds the statics, to keep those in use."""


def stock_snapshot(
    holder: Hashable, statics: Sequence[object], make: Callable[[], Snapshot]
) -> Snapshot:
    """A current snapshot of these very statics, which is made if none has been kept.

    `holder` stands for whatever else `make` reads, such as the classes in a spec.
    """
    key = (holder, *map(id, statics))
    if entry := stock_snapshots.get(key):
        _, kept = entry
        if kept.guard.is_intact():
            return kept
    new = make()
    if not (new.runs_user_code or new.has_data):
        stock_snapshots.put(key, (statics, new))
    return new
