"""The layer that stands at a recorded site, in a copy of the model."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from jax.extend import core as jex_core
from jax.interpreters import batching
from penzai import pz
from penzai.core.named_axes import NamedArrayBase

from ..._base.aliases import Arrays
from ..._base.internals import RAW_VALUE, raw_value, transformations
from ..._graph.transforms.masks import BatchAxes, BatchInfo
from ..._layers.facade import Facade
from ..._trace import scope
from ..._tree import nodes
from ..._tree.flatten import is_array
from ..._tree.named import root_of
from ..._tree.places import Place, Route
from ..._tree.templates import filled, take_leaves

_RUNS_ONCE = frozenset(
    {"BatchTrace", "JVPTrace", "LinearizeTrace", "checkpoint", "jit"}
)

Update = Callable[[Arrays], Arrays]


@pz.pytree_dataclass
class Tap(Facade, pz.nn.Layer):
    """Passes for its body, and keeps what that returns.

    Attributes:
        runs: A tuple with the result of each call.
        shifts: None, or an array to add to each inexact one of a result. They are
            zeros, and the derivative by them is that by the result.
    """

    body: Callable[..., Any]
    runs: pz.StateVariable[Any] = dataclasses.field(repr=False)
    shifts: pz.StateVariable[Any] = dataclasses.field(repr=False)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # A parent may ask `isinstance`.
        return Tap if isinstance(self.body, Facade) else type(self.body)

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        if loops := _around() - _RUNS_ONCE:
            raise ValueError(
                "pj.record needs each site to run exactly once, but this one is "
                f"inside a {min(loops)}.\nSelect the layer around that."
            )
        result = root_of(self.body(*args, **kwargs)).rebuild(_with_names_last)
        template, places = take_leaves(Place(result), is_array)

        def keep(arrays: Arrays) -> Arrays:
            runs = *raw_value(self.runs), filled(template, arrays)
            setattr(self.runs, RAW_VALUE, runs)
            shifts = raw_value(self.shifts) or [None] * len(arrays)
            return [
                x if y is None else x + y for x, y in zip(arrays, shifts, strict=True)
            ]

        shifted = _whole([place.node for place in places], keep)
        return result if raw_value(self.shifts) is None else filled(template, shifted)


def _with_names_last(_: Place, node: object) -> object:
    """Then a mapped axis can be put in front of the data, as a positional one."""
    is_mapped = isinstance(node, NamedArrayBase) and "BatchTrace" in _around()
    return node.with_positional_prefix() if is_mapped else node  # type: ignore[attr-defined]


def _around() -> set[str]:
    outer = scope.active.value
    return transformations(outer.trace_id if outer else None)


def _whole(arrays: Arrays, update: Update) -> Arrays:
    """Updates arrays as they are outside any `vmap`, with the mapped axes in front."""
    if arrays and "BatchTrace" in _around():
        return _whole_p.bind(*arrays, update=update)
    return update(arrays)


def _batch(
    info: BatchInfo, arrays: Arrays, axes: BatchAxes, *, update: Update
) -> object:
    moved = [
        jnp.broadcast_to(x, (info.size, *x.shape))
        if i is None
        else jnp.moveaxis(x, i, 0)
        for x, i in zip(arrays, axes, strict=True)
    ]
    return _whole(moved, update), [0] * len(moved)


_whole_p = jex_core.Primitive("penzai_jit_record")
_whole_p.multiple_results = True
batching.fancy_primitive_batchers[_whole_p] = _batch


def tapped(tree: Any, routes: Mapping[Route, str]) -> tuple[Any, dict[Route, Tap]]:
    """A copy with a tap at each route, whose variables are labelled with its path."""
    taps: dict[Route, Tap] = {}
    above = {route[:end] for route in routes for end in range(len(route))}

    def visit(node: Any, route: Route) -> Any:
        if route in above and (parts := nodes.split(node)):
            node = parts.join(
                [visit(x, (*route, i)) for i, x in enumerate(parts.children)]
            )
        if route in routes:
            runs = pz.StateVariable((), label=f"recorded {routes[route]}")
            shifts = pz.StateVariable(None, label=f"shifts {routes[route]}")
            node = taps[route] = Tap(node, runs, shifts)
        return node

    return visit(tree, ()), taps
