"""Picks items out of flat lists, and puts them back."""

import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from .aliases import Ints, Mask

T = TypeVar("T")


def picker(indices: Ints | Sequence[str]) -> Callable[[Any], tuple[Any, ...]]:
    """Like `itemgetter(*indices)`, but it gives a tuple for any number of indices."""
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    if indices:
        (index,) = indices
        return lambda items: (items[index],)
    return lambda _: ()


def chosen(mask: Mask, items: Sequence[T]) -> list[T]:
    """The items at which a mask is true."""
    return [item for item, keep in zip(items, mask, strict=True) if keep]


def present(items: Iterable[T | None]) -> list[T]:
    return [item for item in items if item is not None]


def spread(mask: Mask, items: Iterable[T], rest: Sequence[T] = ()) -> list[Any]:
    """The inverse of `chosen`. The gaps are filled from `rest`, or else with None."""
    remaining = iter(items)
    gaps: Sequence[object] = rest or [None] * len(mask)
    return [
        next(remaining) if keep else gap for keep, gap in zip(mask, gaps, strict=True)
    ]


def are_identical(a: Sequence[object], b: Sequence[object]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))


def equal_ones(items: Iterable[Hashable]) -> tuple[int, ...]:
    """A number for each item, the same for equal ones: "aba" gives (0, 1, 0)."""
    numbers: dict[Hashable, int] = {}
    return tuple([numbers.setdefault(item, len(numbers)) for item in items])
