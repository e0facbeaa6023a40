"""Traces of a user's layer, and proofs that two differ in their lengths alone."""

import functools
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import TypeVar

import jax
import numpy as np
from jax import lax
from penzai.core.named_axes import NamedArrayBase

from ..._base.aliases import Arrays, Axes, Eqn, Operand
from ..._edits.positions import POSITION_AXES
from ..._graph import passes
from ..._graph.dimensions.joining import Group, Groups, dimensions_of
from ..._graph.dimensions.labels import SCATTERS, Role
from ..._graph.fingerprint import Fingerprint
from ..._graph.graph import Graph, shape_of, variables_in
from ..._graph.passes.order import drop_dead_code
from ..._trace import hooks
from ..._tree.named import data_axes, data_of, root_of, with_data
from ..._tree.templates import filled, take_leaves
from ..graphs.forms import form_of, without_calls
from .calls import CallInputs, CallOutputs, Data, LayerCall, Value, is_value

T = TypeVar("T")


def struct_like(data: Data, shape: Sequence[int]) -> jax.ShapeDtypeStruct:
    """The type of an array, with another shape."""
    aval = jax.typeof(data)
    keeps_sharding = not aval.sharding.mesh.empty and len(shape) == aval.ndim
    return jax.ShapeDtypeStruct(
        tuple(shape),
        aval.dtype,
        sharding=aval.sharding if keeps_sharding else None,
        weak_type=aval.weak_type,
    )


def type_of(value: Value) -> Value:
    """An array, named or not, with its type in place of its data."""
    data = data_of(value)
    if isinstance(data, jax.ShapeDtypeStruct):
        return value
    return with_new_data(value, struct_like(data, np.shape(data)))


def with_new_data(value: Value, data: Data) -> Value:
    """`data`, with the names of `value` if that has any."""
    return with_data(value, data) if isinstance(value, NamedArrayBase) else data


def taken_apart(tree: object) -> tuple[object, list[Value]]:
    """A template of a tree, and its arrays or their types."""
    template, places = take_leaves(root_of(tree), is_value)
    return template, [place.node for place in places]


def types_of(tree: T) -> T:
    """A tree with types in place of its arrays' data."""
    template, values = taken_apart(tree)
    return filled(template, list(map(type_of, values)))


class LayerTrace:
    """A call of a layer on inputs of some types, as a graph. Nothing is computed.

    Attributes:
        graph: Takes `consts` and then the data of the inputs' arrays.
        consts: The arrays that the layer has made or closes over.
        outputs: What the call gives, with types in place of data.
    """

    def __init__(self, call: LayerCall, types: CallInputs) -> None:
        template, self._inputs = taken_apart(types)
        self._owners = [  # For each array of the state, which variable holds it.
            index
            for index, value in enumerate(types.state)
            for _ in taken_apart(value)[1]
        ]

        def run(*data: jax.Array) -> Arrays:
            inputs = filled(template, list(map(with_new_data, self._inputs, data)))
            outputs = call.run(inputs, is_traced=True)
            self._template, arrays = taken_apart(outputs)
            self._outputs = list(map(type_of, arrays))
            return list(map(data_of, arrays))

        closed = jax.make_jaxpr(run)(*map(data_of, self._inputs))
        with hooks.paused():
            self.graph = passes.run(passes.AFTER_USER_CODE, Graph.of(closed))
        self.consts: Arrays = closed.consts
        self.outputs: CallOutputs = filled(self._template, self._outputs)
        result_template, self._results = taken_apart(self.outputs.result)
        self._result_structure = jax.tree.flatten(result_template)

    @property
    def is_observer(self) -> bool:
        """Whether it writes a variable, or shows values to code on the host."""
        return bool(self.outputs.writes) or not self.graph.traits.is_pure

    def operands(self, inputs: CallInputs) -> Arrays:
        return [*self.consts, *map(data_of, taken_apart(inputs)[1])]

    def rebuilt(self, data: Arrays) -> CallOutputs:
        """The outputs, from the graph's."""
        return filled(self._template, list(map(with_new_data, self._outputs, data)))

    def position_groups(self, length: int) -> Groups:
        """The dimensions of `graph` that run along "seq" and "kv_seq"."""
        values = [*self._inputs, *self._outputs]
        variables = [*self.graph.invars[len(self.consts) :], *self.graph.outvars]
        axes = [_axes_of(value, POSITION_AXES, size=length) for value in values]
        return dimensions_of(self.graph).of_axes(variables, axes)

    def pads_only_positions(self, output_axes: Sequence[Axes], length: int) -> bool:
        """Whether some axes of the outputs are exactly their "seq" and "kv_seq"."""
        named = [_axes_of(y, POSITION_AXES, size=length) for y in self._outputs]
        return list(map(set, named)) == list(map(set, output_axes))

    @functools.cached_property
    def result(self) -> "ResultGraph":
        return ResultGraph(self)


class ResultGraph:
    """The part of a trace that computes the layer's result, without its side effects.

    Attributes:
        has_effects: Whether the result comes from a callback or a mutable array.
        variables_read: The positions of the state variables that it depends on.
    """

    def __init__(self, trace: LayerTrace) -> None:
        whole = without_calls(trace.graph)
        eqns = [eqn.replace(effects=frozenset()) for eqn in whole.eqns]
        outputs = whole.outvars[: len(trace._results)]
        needed = drop_dead_code(Graph(whole.invars, eqns, outputs)).eqns
        operands = [var for eqn in needed for var in eqn.invars]
        used = set(variables_in([*operands, *outputs]))
        pairs = zip(whole.invars, trace.consts, strict=False)
        self._consts = {var: const for var, const in pairs if var in used}
        self._inputs = whole.invars[len(trace.consts) :]
        self._graph = Graph([*self._consts, *self._inputs], needed, outputs)
        self._values = [*trace._inputs, *trace._results]
        self._variables: list[Operand] = [*self._inputs, *outputs]
        self._structure = trace._result_structure
        self.has_effects = any(
            eqn.effects and not used.isdisjoint(eqn.outvars) for eqn in whole.eqns
        )
        state = self._inputs[len(self._inputs) - len(trace._owners) :]
        owners = zip(trace._owners, state, strict=True)
        self.variables_read = {owner for owner, var in owners if var in used}

    @functools.cached_property
    def _form(self) -> Fingerprint:
        return form_of(self._graph, sizes={})

    def resizing_to(self, other: "ResultGraph") -> dict[Group, int] | None:
        """The new lengths that turn this graph into the other, if some do.

        This graph must have two positions or more, as an axis of size 1 cannot be told
        from one that is broadcast.
        """
        if self._structure != other._structure or not self._has_constants_of(other):
            return None
        sizes: dict[Group, int] = {}
        triples = zip(self._variables, self._values, other._values, strict=True)
        for variable, ours, theirs in triples:
            if _layout(ours) != _layout(theirs):
                return None
            groups = dimensions_of(self._graph).of(variable)
            for axis in _axes_of(ours, POSITION_AXES):
                size = data_of(theirs).shape[axis]
                if size != shape_of(variable)[axis]:
                    sizes[groups[axis]] = size
        return sizes if form_of(self._graph, sizes) == other._form else None

    def _has_constants_of(self, other: "ResultGraph") -> bool:
        ours = self._consts.values()
        theirs = other._consts.values()
        return len(ours) == len(theirs) and all(map(start_alike, ours, theirs))

    def groups_along(self, names: Collection[Hashable], count: int) -> Groups:
        """The dimensions that run along some named axes of the first `count` inputs."""
        axes = [_axes_of(value, names) for value in self._values[:count]]
        return dimensions_of(self._graph).of_axes(self._inputs[:count], axes)

    def group_of_input(self, index: int, name: Hashable) -> Group:
        axis = data_axes(self._values[index])[name]
        return dimensions_of(self._graph).of(self._inputs[index])[axis]

    def role_of(self, groups: Iterable[Group]) -> Role:
        return dimensions_of(self._graph).role_of(groups)

    def treats_entries_alike(self, groups: Collection[Group]) -> bool:
        """Whether an entry's result depends on neither its index nor other entries."""
        dimensions = dimensions_of(self._graph)
        held = {group for var in self._consts for group in dimensions.of(var)}
        return not self.role_of(groups) and held.isdisjoint(groups)

    def ignores_later_entries(self, groups: Collection[Group]) -> bool:
        """Whether more entries at the end would leave the earlier results alone."""
        if self.role_of(groups) & ~Role.INDEXED:
            return False
        scatters = (eqn for eqn in self._graph.eqns if eqn.primitive.name in SCATTERS)
        return not any(self._notices_the_end(eqn, groups) for eqn in scatters)

    def _notices_the_end(self, scatter: Eqn, groups: Collection[Group]) -> bool:
        """Whether an update near the end is moved back, or is dropped as a whole."""
        numbers = scatter.params["dimension_numbers"]
        drops = scatter.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
        operand_groups = dimensions_of(self._graph).of(scatter.invars[0])
        return any(
            not (drops and axis in numbers.inserted_window_dims)
            for axis in numbers.scatter_dims_to_operand_dims
            if operand_groups[axis] in groups
        )


def _axes_of(
    value: object, names: Collection[Hashable], *, size: int | None = None
) -> tuple[int, ...]:
    """Where some named axes are in an array's data. With a `size`, only those of it."""
    if not isinstance(value, NamedArrayBase):
        return ()
    return tuple(
        axis
        for name, axis in data_axes(value).items()
        if name in names and size in (None, value.named_shape[name])
    )


def _layout(value: Value) -> Hashable:
    """All about an array's type but its lengths along "seq" and "kv_seq"."""
    data = data_of(value)
    lengths = _axes_of(value, POSITION_AXES)
    shape = tuple(None if i in lengths else n for i, n in enumerate(data.shape))
    if not isinstance(value, NamedArrayBase):
        return shape
    positional = getattr(value, "data_axis_for_logical_axis", None)
    positional = positional or range(len(value.positional_shape))
    return shape, frozenset(data_axes(value).items()), tuple(positional)


def start_alike(a: jax.Array, b: jax.Array) -> bool:
    """Whether two constants agree as far as both go, as `np.arange(length)` does."""
    if a is b or isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer):
        return a is b
    is_plain = all(isinstance(x.dtype, np.dtype) for x in (a, b))  # Keys are not.
    if not is_plain or np.ndim(a) != np.ndim(b):
        return False
    common = tuple(map(slice, map(min, np.shape(a), np.shape(b))))
    return np.asarray(a)[common].tobytes() == np.asarray(b)[common].tobytes()
