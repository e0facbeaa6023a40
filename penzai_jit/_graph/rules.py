"""Looks behind JAX's wrappers of derivative rules, which differ in every release."""

import gc
import types
from collections.abc import Callable, Iterator, Sequence

import jax

from .._base.aliases import Jaxpr
from .._signature import code

_DEAD_ENDS = (type, types.ModuleType, types.CodeType, types.FrameType)
_JAXS_DEAD_ENDS = jax.core.Trace | jax.core.Tracer | jax.Array | Jaxpr

IsWanted = Callable[[types.FunctionType], bool]


def _reachable(rules: Sequence[object], stops_at: IsWanted) -> Iterator[object]:
    """All that they hold, globals apart."""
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
        elif not isinstance(item, (*_DEAD_ENDS, _JAXS_DEAD_ENDS)):
            pending += gc.get_referents(item)
            if callable(item) and code.is_user_class(type(item)):
                pending.append(type(item).__call__)


def functions_in(
    rules: Sequence[object], is_wanted: IsWanted
) -> list[types.FunctionType]:
    """The outermost functions that are wanted."""
    found = _reachable(rules, is_wanted)
    return [x for x in found if type(x) is types.FunctionType and is_wanted(x)]


def closures_in(rules: Sequence[object]) -> list[types.FunctionType]:
    found = _reachable(rules, lambda _: False)
    return [x for x in found if type(x) is types.FunctionType and x.__closure__]


def tracers_in(rules: Sequence[object]) -> list[jax.core.Tracer]:
    found = _reachable(rules, lambda _: False)
    return [x for x in found if isinstance(x, jax.core.Tracer)]
