"""Finds the user's functions, and the tracers, that derivative rules hold.

JAX wraps a rule in several layers, which differ in every release. So we do not unwrap
it by name, but follow references as the garbage collector does.
"""

import types
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax

from .._base.aliases import Jaxpr
from .._signature import reach
from .._signature.guard import Guard
from .._signature.snapshot import Snapshot

T = TypeVar("T")

# These types lead to a module's globals, and from there to the whole program.
_LEAD_TO_GLOBALS = (
    type,
    types.ModuleType,
    types.CodeType,
    types.FrameType,
    Guard,
    Snapshot,
)
# Every tree's structure holds the registry, and that holds every class's functions.
_REGISTRY = type(jax.tree_util.default_registry)
_JAXS_DEAD_ENDS = jax.core.Trace | jax.core.Tracer | jax.Array | Jaxpr | _REGISTRY
_DEAD_ENDS = (*_LEAD_TO_GLOBALS, _JAXS_DEAD_ENDS)

IsWanted = Callable[[types.FunctionType], bool]


def _reachable(rules: Sequence[object], stops_at: IsWanted) -> Iterator[object]:
    """All that the rules refer to, apart from globals and what is behind `stops_at`."""

    def follow(item: object) -> Sequence[object]:
        if type(item) is types.FunctionType:
            is_end = stops_at(item)
        elif type(item) is dict:
            is_end = "__builtins__" in item  # It is the globals of a module.
        else:
            is_end = isinstance(item, _DEAD_ENDS)
        return () if is_end else reach.referents(item)

    return reach.walk(rules, follow)


def functions_in(
    rules: Sequence[object], is_wanted: IsWanted
) -> list[types.FunctionType]:
    """The wanted functions that the rules refer to, but not those inside these."""
    return [
        item
        for item in _reachable(rules, stops_at=is_wanted)
        if type(item) is types.FunctionType and is_wanted(item)
    ]


def instances_in(rules: Sequence[object], cls: type[T]) -> list[T]:
    """The instances of a class that the rules refer to."""
    items = _reachable(rules, stops_at=lambda _: False)
    return [item for item in items if isinstance(item, cls)]
