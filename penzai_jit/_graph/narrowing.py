"""Computes only the entries of a matrix product that an index goes on to read.

A measure such as `logits[-1, 7]` reads one row and one column of the output head, and
XLA would compute them all. So each slice or gather asks its operand for a *window*: a
start and a size along some dimensions. An equation that treats those entries alike asks
its own operands for theirs, until a product is reached:

    tanh(x @ w)[-1:, 7:8]   becomes   tanh(x[-1:] @ w[:, 7:8])

Every equation is also evaluated in full. What is then unused is removed as dead code.

Values and tangents stay as they were, and so do gradients, with one exception. A NaN or
an inf among the entries that are not read would meet a cotangent of 0, and put NaN into
the gradient. Those entries are no longer computed, so that gradient is finite.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._base.aliases import Arrays, Aval, Axes, Eqn
from .._base.context import current_context
from .._base.internals import settings_of
from . import programs
from .cotangents import without_cotangent
from .dimensions.labels import REDUCTIONS, SHAPE_PARAMS, labels_of
from .elementwise import ELEMENTWISE
from .fingerprint import fingerprint
from .graph import Graph, avals_of
from .passes.bodies import alone
from .passes.order import drop_dead_code
from .scalars import open_graphs

# The primitives that pass a window of their result on to their operands.
_PASSING = ELEMENTWISE | REDUCTIONS | {"transpose", "squeeze", *SHAPE_PARAMS}
# A residual stream leads back through every block, which has to run in full anyway.
_MAX_DISTANCE = 40


class _Extent(NamedTuple):
    """The part of one dimension that a window covers."""

    start: int | jax.Array  # It is within bounds.
    size: int
    copies: int = 1  # How many such windows a gather takes at once.


_Window = dict[int, _Extent]
"""An extent for some of an array's dimensions. The others are covered in full."""
_Memo = dict[Hashable, tuple[_Window, jax.Array]]
"""The windows computed so far. Each is kept, as its key holds the ids of its starts."""
_Compute = Callable[[_Window, _Memo], jax.Array]


class _Lazy(NamedTuple):
    """An array in full, and a cheaper way to get a window of it, if there is one."""

    whole: jax.Array
    compute: _Compute | None = None
    distance: int | None = None  # How many equations lie between it and a product.

    def part(self, window: _Window, memo: _Memo) -> jax.Array:
        """The entries in a window, which are computed alone if that is less work."""
        shape = jnp.shape(self.whole)
        window = {
            axis: extent
            for axis, extent in sorted(window.items())
            if extent.size < shape[axis]
        }
        if not (window and self.compute and _entries(shape, window) < self.whole.size):
            return _sliced(self.whole, window)
        extents = tuple((axis, id(x.start), x.size) for axis, x in window.items())
        key = (id(self), extents)
        if key not in memo:
            memo[key] = (window, self.compute(window, memo))
        _, entries = memo[key]
        return entries


def _entries(shape: Axes, window: _Window) -> int:
    """How many entries a window holds, counting all its copies."""
    sizes = [window[i].size if i in window else size for i, size in enumerate(shape)]
    copies = max((extent.copies for extent in window.values()), default=1)
    return math.prod(sizes) * copies


def _sliced(array: jax.Array, window: _Window) -> jax.Array:
    for axis, (start, size, _) in window.items():
        array = lax.dynamic_slice_in_dim(
            array, start, size, axis, allow_negative_indices=False
        )
    return array


def _within(outer: _Window, inner: _Window) -> _Window:
    """A window of a window, as a window of the whole."""
    return outer | {
        axis: _Extent(
            start=outer[axis].start + extent.start,
            size=extent.size,
            copies=outer[axis].copies * extent.copies,
        )
        for axis, extent in inner.items()
    }


def narrowed(
    first: Graph, then: Graph, sources: tuple[int | None, ...], kept: tuple[int, ...]
) -> Graph:
    """Two graphs as one. The arguments are those of `ends.followed_by`."""
    extra = [x for x, i in zip(then.invars, sources, strict=True) if i is None]

    def function(*args: jax.Array) -> Arrays:
        inputs = map(_Lazy, args)
        first_outputs = _run(first, [next(inputs) for _ in first.invars])
        then_inputs = [next(inputs) if i is None else first_outputs[i] for i in sources]
        outputs = [first_outputs[i] for i in kept] + _run(then, then_inputs)
        return [output.whole for output in outputs]

    # A fingerprint leaves derivative rules out, so those are keyed by their graph.
    then_key = then if then.rules else fingerprint(then)
    key = (then_key, sources, kept, current_context())
    cache = programs.derived_from(first)
    if key not in cache:
        avals = avals_of([*first.invars, *extra])
        cache[key] = drop_dead_code(Graph.traced(function, avals))
    return cache[key]


def _run(graph: Graph, inputs: Sequence[_Lazy]) -> list[_Lazy]:
    return graph.interpret(inputs, lambda x: _Lazy(x.val), _apply)


def _apply(eqn: Eqn, operands: list[_Lazy]) -> list[_Lazy]:
    """Evaluates an equation in full, and notes how to get a window of its result."""
    name = eqn.primitive.name
    bodies = open_graphs(eqn) if name == "jit" else []
    if bodies:
        return _run(bodies[0], operands)
    results = alone(eqn)(*(operand.whole for operand in operands))
    if _is_on_a_mesh(eqn) or not (results and jnp.size(results[0])):
        return list(map(_Lazy, results))
    whole = results[0]
    if name == "dot_general":
        factors = [_Lazy(operand.whole) for operand in operands]
        return [_Lazy(whole, functools.partial(_passed_on, eqn, factors, whole), 0)]
    distances = [x.distance for x in operands if x.distance is not None]
    if name == "broadcast_in_dim" and not distances:
        # A slice of the whole would keep the whole's size in the program, and under
        # `Bucketed` that size is the true length.
        return [_Lazy(whole, functools.partial(_passed_on, eqn, operands, whole))]
    if not distances or max(distances) >= _MAX_DISTANCE:
        return list(map(_Lazy, results))

    compute: _Compute | None = None
    if name in _PASSING:
        compute = functools.partial(_passed_on, eqn, operands, whole)
    elif name == "gather" and _is_plain_gather(eqn):
        compute = functools.partial(_gathered, eqn, operands[0], operands[1].whole)
        whole = compute({}, {})
    elif window := _window_of(eqn, operands):
        compute = functools.partial(_part_of_slice, operands[0], window)
        whole = compute({}, {})
    first = _Lazy(whole, compute, distance=max(distances) + 1)
    return [first, *map(_Lazy, results[1:])]


def _is_on_a_mesh(eqn: Eqn) -> bool:
    return any(
        not hasattr(aval, "sharding") or not aval.sharding.mesh.empty
        for aval in avals_of([*eqn.invars, *eqn.outvars])
    )


def _part_of_slice(
    operand: _Lazy, sliced: _Window, window: _Window, memo: _Memo
) -> jax.Array:
    """A window of a slice's result. `sliced` is what the slice takes of its operand."""
    return operand.part(_within(sliced, window), memo)


def _window_of(eqn: Eqn, operands: list[_Lazy]) -> _Window | None:
    """The window that a slice takes of its operand. Any other equation gives None."""
    name = eqn.primitive.name
    shape = jnp.shape(operands[0].whole)
    sizes = avals_of(eqn.outvars)[0].shape
    if name == "slice" and set(eqn.params["strides"] or ()) <= {1}:
        starts = eqn.params["start_indices"]
    elif name == "dynamic_slice" and all(map(_is_index, avals_of(eqn.invars[1:]))):
        triples = zip(operands[1:], shape, sizes, strict=True)
        starts = [jnp.clip(x.whole, 0, full - size) for x, full, size in triples]
    else:
        return None
    return dict(enumerate(map(_Extent, starts, sizes)))


def _is_index(aval: Aval) -> bool:
    """A narrower type might not hold the bounds that it is clipped to."""
    return aval.dtype in (jnp.int32, jnp.int64)


def _passed_on(
    eqn: Eqn, operands: list[_Lazy], whole: jax.Array, window: _Window, memo: _Memo
) -> jax.Array:
    """A window of an equation's result, from windows of its operands."""
    labels = labels_of(eqn)
    result_labels = labels.results[0]
    passed = {}  # By label, the extents along which the equation treats entries alike.
    remaining = {}
    for axis, extent in window.items():
        label = result_labels[axis]
        if label is None or labels.roles.get(label):
            remaining[axis] = extent
        else:
            passed[label] = extent

    requests = list(zip(operands, labels.on_operands(passed), strict=True))
    for operand, operand_window in requests:
        shape = jnp.shape(operand.whole)
        # Many small windows can outgrow the whole.
        if _entries(shape, operand_window) > max(math.prod(shape), whole.size):
            return _sliced(whole, window)

    params = dict(eqn.params)
    if shape_param := SHAPE_PARAMS.get(eqn.primitive.name):
        params[shape_param] = tuple(
            passed[label].size if label in passed else size
            for label, size in zip(result_labels, whole.shape, strict=True)
        )
    parts = [operand.part(operand_window, memo) for operand, operand_window in requests]
    with settings_of(eqn):
        result = eqn.primitive.bind(*parts, **params)
    return _sliced(result, remaining)


def _is_plain_gather(eqn: Eqn) -> bool:
    operand, indices = avals_of(eqn.invars)
    is_known = eqn.params["mode"] != lax.GatherScatterMode.ONE_HOT
    return is_known and bool(operand.size and indices.size) and _is_index(indices)


def _gathered(
    eqn: Eqn, operand: _Lazy, indices: jax.Array, window: _Window, _memo: _Memo
) -> jax.Array:
    """A window of a gather's result, from one window of the operand for each point."""
    numbers = eqn.params["dimension_numbers"]
    sizes = eqn.params["slice_sizes"]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    remaining = [d for d in range(len(sizes)) if d not in dropped]
    rank = len(remaining) + indices.ndim - 1
    points = [d for d in range(rank) if d not in numbers.offset_dims]

    # Along a batching dimension, each point starts at its own index.
    column_shape = (*indices.shape[:-1], 1)
    batching = numbers.start_indices_batching_dims
    iotas = [lax.broadcasted_iota(indices.dtype, column_shape, d) for d in batching]
    moved = (*numbers.start_index_map, *numbers.operand_batching_dims)
    of_points = {i: window[d] for i, d in enumerate(points) if d in window}
    starts = _sliced(jnp.concatenate([indices, *iotas], -1), of_points)
    offsets = zip(remaining, numbers.offset_dims, strict=True)
    inner = {axis: window[d] for axis, d in offsets if d in window}
    copies = _entries(indices.shape[:-1], of_points)
    # They enter as scalars, so that programs for other lengths differ in scalars alone.
    last_starts = [operand.whole.shape[d] - sizes[d] for d in moved]
    limits = jnp.stack([lax.full((), last, starts.dtype) for last in last_starts])

    def at_one_point(start: jax.Array) -> jax.Array:
        inside = jnp.clip(start, 0, limits)
        is_inside = jnp.all(inside == start)
        extents = {d: _Extent(0, size) for d, size in enumerate(sizes)}
        for column, axis in enumerate(moved):
            extents[axis] = _Extent(inside[column], sizes[axis], copies)
        # It has a memo of its own, as its values must not leave the `vmap`.
        entries = operand.part(_within(extents, inner), {})
        if eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            filler = jnp.asarray(eqn.params["fill_value"], entries.dtype)
            entries = jnp.where(is_inside, entries, filler)
        elif eqn.params["mode"] == lax.GatherScatterMode.PROMISE_IN_BOUNDS:
            entries = without_cotangent(entries, ~is_inside)
        return lax.squeeze(entries, dropped)

    mapped = at_one_point
    for _ in points:
        mapped = jax.vmap(mapped)
    return jnp.moveaxis(mapped(starts), range(len(points)), points)
