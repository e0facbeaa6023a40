"""Puts back what we change for the length of a trace, even under Ctrl-C.

A `with` block cannot promise that. Python may raise `KeyboardInterrupt` as `__exit__`
starts, and the clean-up is then skipped. So each change first registers its inverse
with `on_exit`, and `restoring` runs the inverses again if it is interrupted.
"""

import functools
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class _Pending(threading.local):
    """The inverses that a thread has registered and not yet run, the latest last."""

    def __init__(self) -> None:
        self.inverses: list[Callable[[], object]] = []


_pending = _Pending()


def restoring(function: Callable[[], T]) -> T:
    """Calls `function`, and then the inverses that it registered, the latest first."""
    depth = len(_pending.inverses)
    try:
        try:
            return function()
        finally:
            _unwind(depth)
    finally:
        _unwind(depth)  # This has work to do only if the first was interrupted.


def _unwind(depth: int) -> None:
    inverses = _pending.inverses
    while len(inverses) > depth:
        inverses[-1]()
        inverses.pop()


def on_exit(inverse: Callable[..., object], *args: object, **kwargs: object) -> None:
    """Has the innermost `restoring` on this thread call `inverse` as it ends.

    Register it before the change. It must be harmless if the change was never made,
    and harmless if it runs twice.
    """
    _pending.inverses.append(functools.partial(inverse, *args, **kwargs))


def set_until_exit(owner: object, name: str, value: object) -> None:
    on_exit(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
