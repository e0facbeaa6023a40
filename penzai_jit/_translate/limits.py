"""Words the sizes that a layer takes, where its assumptions are formulas.

Code that pads a text to whole chunks leaves dozens of assumptions such as
`(n + (64 - n % 64) % 64) // 64 == 1`. Trying the sizes nearby shows what they mean.
"""

import contextlib
import functools
import itertools
import types
from collections.abc import Callable, Sequence

from .matching import AGAIN, AssumptionError, MismatchError
from .sizes import Number, Size, evaluate

_REACH = 2048
"""How far above a call's size others are tried."""


def as_limit(errors: Sequence[AssumptionError]) -> MismatchError | None:
    """An error that gives a range for one axis, if that is all that the call misses.

    `errors` has one for each of a layer's forwards that the call has the types for.
    """
    if not any(_is_formula(error.condition.test) for error in errors):
        return None
    slots = errors[0].slots
    for slot, x in slots.values.items():
        for axis, size in enumerate(getattr(x, "shape", ())):
            is_taken = functools.partial(_is_taken, errors, axis, size)
            limit = _range_near(size, is_taken)
            if limit:
                name = slots.names[slot]
                is_text = name.endswith(("ids", "tokens")) and axis == x.ndim - 1
                return MismatchError(
                    f"takes {limit} {'tokens' if is_text else 'entries'} along axis "
                    f"{axis} of {name}, but its shape is {x.shape}.\n{AGAIN}"
                )
    return None


def _is_formula(test: Number) -> bool:
    """Whether it is more than a comparison of sizes and numbers."""
    sides = test.args if type(test) is Size else ()
    return any(type(x) is Size and x.function != "dim" for x in sides)


def _is_taken(errors: Sequence[AssumptionError], axis: int, old: int, new: int) -> bool:
    """Whether a forward would run if the arrays had `new` for `old` along an axis."""

    def resized(x: object) -> object:
        shape = getattr(x, "shape", ())
        if shape[axis : axis + 1] != (old,):
            return x
        return types.SimpleNamespace(shape=(*shape[:axis], new, *shape[axis + 1 :]))

    for error in errors:
        values = {slot: resized(x) for slot, x in error.slots.values.items()}
        # A formula may divide by a size that is 0 here.
        with contextlib.suppress(ArithmeticError, ValueError):
            if all(evaluate(x.test, values) for x in error.forward.conditions):
                return True
    return False


def _range_near(size: int, is_taken: Callable[[int], bool]) -> str | None:
    """The sizes that are taken, if they are one range on one side of `size`."""
    end = size + _REACH
    taken = [n for n in range(1, end + 1) if is_taken(n)]
    if not taken or any(b != a + 1 for a, b in itertools.pairwise(taken)):
        return None
    lowest = taken[0]
    highest = taken[-1]
    if highest == end:
        return f"at least {lowest}"
    if lowest == highest:
        return f"exactly {lowest}"
    if lowest <= 2 and size > highest:  # A size of 1 has an error of its own.
        return f"at most {highest}"
    return f"from {lowest} to {highest}"
