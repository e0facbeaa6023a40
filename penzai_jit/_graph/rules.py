"""Finds the user's functions, and the tracers, that derivative rules hold.

JAX wraps a rule in several layers, which differ in every release. So we do not unwrap
it by name, but follow references as the garbage collector does.
"""

import gc
import types
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax

from .._base.aliases import Jaxpr
from .._signature import code
from .._signature.guard import Guard
from .._signature.snapshot import Snapshot

T = TypeVar("T")

# Each of these leads to a module's globals, and from there to the whole program.
_DEAD_ENDS = (type, types.ModuleType, types.CodeType, types.FrameType, Guard, Snapshot)
# Every tree's structure holds the registry, and that holds every class's functions.
_REGISTRY = type(jax.tree_util.default_registry)
_JAXS_DEAD_ENDS = jax.core.Trace | jax.core.Tracer | jax.Array | Jaxpr | _REGISTRY

IsWanted = Callable[[types.FunctionType], bool]


def _is_globals(item: object) -> bool:
    return type(item) is dict and "__builtins__" in item


def _reachable(rules: Sequence[object], stops_at: IsWanted) -> Iterator[object]:
    """All that the rules refer to, apart from globals and what is behind `stops_at`."""
    pending, seen = list(rules), dict[int, object]()
    while pending:
        if id(item := pending.pop()) in seen:
            continue
        seen[id(item)] = item
        yield item
        if type(item) is types.FunctionType:
            if not stops_at(item):
                pending += [*code.cell_contents(item), vars(item)]
                pending += [item.__defaults__, item.__kwdefaults__]
        elif not (
            isinstance(item, (*_DEAD_ENDS, _JAXS_DEAD_ENDS)) or _is_globals(item)
        ):
            pending += gc.get_referents(item)
            if callable(item) and code.is_user_class(type(item)):
                pending.append(type(item).__call__)


def functions_in(
    rules: Sequence[object], is_wanted: IsWanted
) -> list[types.FunctionType]:
    """The wanted functions that the rules refer to, but not those inside these."""
    found = _reachable(rules, is_wanted)
    return [x for x in found if type(x) is types.FunctionType and is_wanted(x)]


def instances_in(rules: Sequence[object], cls: type[T]) -> list[T]:
    return [x for x in _reachable(rules, lambda _: False) if isinstance(x, cls)]
