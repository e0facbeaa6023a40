"""Traces one layer at other lengths, to learn what it does along "seq" and "kv_seq".

It is traced on copies of its variables and containers, and nothing is computed.
"""

import copy
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core as jex_core
from penzai import pz
from penzai.core.named_axes import NamedArrayBase

from .._base.aliases import Arrays, Aval, Axes, Operand
from .._graph.graph import Graph
from .._graph.padding.dimensions import Groups, dimensions_of
from .._graph.padding.labels import Role
from .._graph.passes.order import drop_dead_code
from .._graph.scalars import open_graphs
from .._layers.positions import KV_SEQ, POSITION_AXES, POSITIONS, SEQ, SideInputs
from .._trace import scope
from .._tree.flatten import is_array
from .._tree.named import data_axes, data_of, root_of, with_data
from .._tree.places import Place
from .._tree.templates import filled, take_leaves
from .._tree.variables import is_variable, kind_of

# JAX adds or omits these where a dimension has size 1, and they change no value.
_LAYOUT = frozenset({"broadcast_in_dim", "copy", "reshape", "squeeze", "transpose"})


class Probe:
    """A trace of `layer(x, **side_inputs)`, with `length` positions or as they are.

    Attributes:
        graph: What the result needs. It takes `consts`, then the data of `inputs`.
        queries: The dimensions that run along the call's own tokens.
        keys: Those that run along the keys, which with a cache are more.
        is_pure: Whether the layer neither writes a variable nor calls back.
    """

    def __init__(
        self, layer: Any, x: object, side_inputs: SideInputs, length: int | None = None
    ) -> None:
        root = root_of((x, dict(side_inputs)))
        template, places = take_leaves(root, pz.nx.is_namedarray)
        self.inputs: list[NamedArrayBase] = [place.node for place in places]
        self._width = side_inputs[POSITIONS].named_shape[SEQ]
        self._length = length
        layer, template = Place((layer, template)).rebuild(_copied, fresh=True)
        variables = [
            x.node for x in Place((layer, template)).leaves() if is_variable(x.node)
        ]
        olds = [kind_of(var).read(var) for var in variables]

        def run(*arrays: jax.Array) -> Arrays:
            given, keywords = filled(template, [*map(with_data, self.inputs, arrays)])
            result = root_of(layer(given, **keywords))
            self._result, leaves = take_leaves(result, lambda y: is_array(data_of(y)))
            self._outputs = [leaf.node for leaf in leaves]
            return list(map(data_of, self._outputs))

        with scope.active.holding(None):  # The copy is no region of an outer wrapper.
            closed = jax.make_jaxpr(run)(*map(self._resized, self.inputs))
        whole, self.consts = Graph.of(closed), closed.consts
        news = (kind_of(var).read(var) for var in variables)
        is_written = any(new is not old for new, old in zip(news, olds, strict=True))
        self.is_pure = not (is_written or whole.effects)
        eqns = [eqn.replace(effects=frozenset()) for eqn in whole.eqns]
        self.graph = drop_dead_code(whole.with_eqns(eqns))
        self.queries = self._groups(lambda axis, size: not self._is_key(axis, size))
        self.keys = self._groups(self._is_key)

    def _resized(self, x: NamedArrayBase) -> Aval:
        aval = jax.typeof(x.data_array)
        axes = _axes_of(x, lambda *_: self._length is not None)
        shape = [self._length if i in axes else n for i, n in enumerate(aval.shape)]
        return aval.update(shape=tuple(shape))

    def _is_key(self, axis: Hashable, size: int) -> bool:
        """Cached keys and values are along "seq" too, with the cache's length."""
        return axis == KV_SEQ or size != self._width

    def _groups(self, is_wanted: Callable[[Hashable, int], bool]) -> Groups:
        axes = [_axes_of(x, is_wanted) for x in self.inputs]
        axes += [
            _axes_of(y, lambda axis, _: is_wanted(axis, self._width))
            for y in self._outputs
        ]
        arrays = *self.graph.invars[len(self.consts) :], *self.graph.outvars
        return dimensions_of(self.graph).of_axes(arrays, axes)

    def role_of(self, groups: Groups) -> Role:
        """What the layer does along these dimensions."""
        dimensions = dimensions_of(self.graph)
        role = dimensions.role_of(groups)
        padded = dimensions.axes_in(groups, self.graph.outvars)
        for y, axes in zip(self._outputs, padded, strict=True):
            if not set(axes) <= set(_axes_of(y, lambda *_: True)):
                role |= Role.RIGID  # Under another name, we would lose sight of it.
        return role

    def held_along(self, groups: Groups) -> list[Operand]:
        """The arrays that the layer itself has along these dimensions."""
        held, dimensions = (
            self.graph.invars[: len(self.consts)],
            dimensions_of(self.graph),
        )
        return [x for x in held if not groups.isdisjoint(dimensions.of(x))]

    def rows(self, names: set[Hashable]) -> Groups:
        """The dimensions that run along these other axes of the inputs."""
        axes = [
            tuple(i for n, i in data_axes(x).items() if n in names) for x in self.inputs
        ]
        arrays = self.graph.invars[len(self.consts) :]
        return dimensions_of(self.graph).of_axes(arrays, axes)

    def has_steps_of(self, other: "Probe") -> bool:
        """Whether both apply the same operations and numbers, whatever the shapes."""
        is_same = [*_steps(self.graph)] == [*_steps(other.graph)]
        return is_same and self.has_constants_of(other)

    def has_constants_of(self, other: "Probe") -> bool:
        is_as_many = len(self.consts) == len(other.consts)
        return is_as_many and all(map(_start_alike, self.consts, other.consts))

    def result_of(self, outputs: Arrays) -> Any:
        pairs = zip(self._outputs, outputs, strict=True)
        named = [data if data_of(y) is y else with_data(y, data) for y, data in pairs]
        return filled(self._result, named)


def try_probe(
    layer: object, x: object, side_inputs: SideInputs, length: int | None = None
) -> Probe | None:
    """None if the layer needs real values, or holds an array of another length."""
    try:
        return Probe(layer, x, side_inputs, length)
    except (TypeError, ValueError, IndexError):
        return None


def _copied(_: Place, node: object) -> object:
    return copy.copy(node) if is_variable(node) else node


def _axes_of(x: object, is_wanted: Callable[[Hashable, int], bool]) -> Axes:
    if not isinstance(x, NamedArrayBase):
        return ()
    own = ((name, i) for name, i in data_axes(x).items() if name in POSITION_AXES)
    return tuple(i for name, i in own if is_wanted(name, x.named_shape[name]))


def _steps(graph: Graph) -> Iterator[Hashable]:
    for eqn in graph.eqns:
        literals = [x.val for x in eqn.invars if isinstance(x, jex_core.Literal)]
        yield from (np.asarray(x).tobytes() for x in literals)
        for body in open_graphs(eqn):
            yield from _steps(body)
        if eqn.primitive.name not in _LAYOUT:
            yield eqn.primitive.name


def _start_alike(a: Any, b: Any) -> bool:
    """Whether two constants agree as far as both go, as `np.arange(length)` does."""
    if a is b or isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer):
        return a is b
    if np.ndim(a) != np.ndim(b):
        return False
    common = tuple(map(slice, map(min, np.shape(a), np.shape(b))))
    return np.asarray(a)[common].tobytes() == np.asarray(b)[common].tobytes()
