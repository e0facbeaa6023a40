"""The steps of a call that `FromNumpy` and `FromTorch` share."""

import inspect
from collections.abc import Callable
from typing import Any

from .._base.aliases import Mask
from .axes import Arguments
from .calls import ForeignCall, Loop, Task
from .options import ForeignLayer


def keywords_of(function: Callable[..., object]) -> frozenset[str]:
    """The keywords that a function names. Other side inputs are not meant for it."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return frozenset()
    kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    return frozenset(p.name for p in parameters if p.kind in kinds)


def foreign_call(
    layer: ForeignLayer, task: Task, arguments: Arguments, looped: Mask, **details: Any
) -> ForeignCall:
    """A task's call on the arguments' arrays, then on others that may be `looped`."""
    has_axis = any(arguments.has_axis)
    if arguments.is_looped:
        task = Loop(task, (*arguments.has_axis, *looped), arguments.size)
    batchable = []
    # State and seeds are per element of a `vmap`, so one call cannot serve them all.
    if layer.batched and not (details.get("state_count") or any(looped)):
        batchable = [flag or not has_axis for flag in arguments.has_axis]
        batchable += [False] * len(looped)
    details |= {"batchable": batchable, "has_batch_axis": has_axis}
    return ForeignCall(task, layer._title, **details)
