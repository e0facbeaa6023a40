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
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._base.aliases import Arrays, Axes, Eqn
from .._base.context import current_context
from .._base.internals import settings_of
from . import programs
from .cotangents import without_cotangent
from .dimensions.labels import REDUCTIONS, RULES
from .elementwise import ELEMENTWISE
from .fingerprint import fingerprint
from .graph import Graph, avals_of
from .passes.bodies import alone
from .passes.order import drop_dead_code
from .scalars import open_graphs

_SHAPE_PARAMS = {"broadcast_in_dim": "shape", "reshape": "new_sizes"}
_PASSING = ELEMENTWISE | REDUCTIONS | {"transpose", "squeeze", *_SHAPE_PARAMS}
# A residual stream leads back through every block, which has to run in full anyway.
_MAX_DISTANCE = 40


class _Extent(NamedTuple):
    start: Any  # An integer or a traced one, within bounds.
    size: int
    copies: int = 1  # How many such windows a gather takes at once.


_Window = dict[int, _Extent]
_Memo = dict[Hashable, tuple[_Window, jax.Array]]


class _Lazy(NamedTuple):
    """An array in full, and a cheaper way to get a window of it, if there is one."""

    whole: Any
    compute: Callable[[_Window, _Memo], jax.Array] | None = None
    distance: int = 0  # How many equations lie between it and a product.

    def part(self, window: _Window, memo: _Memo) -> jax.Array:
        shape = jnp.shape(self.whole)
        window = {d: x for d, x in sorted(window.items()) if x.size < shape[d]}
        if not (window and self.compute and _entries(shape, window) < self.whole.size):
            return _sliced(self.whole, window)
        key = id(self), *((d, id(x.start), x.size) for d, x in window.items())
        if key not in memo:
            memo[key] = window, self.compute(window, memo)
        return memo[key][1]


def _entries(shape: Axes, window: _Window) -> int:
    sizes = [window[d].size if d in window else size for d, size in enumerate(shape)]
    return math.prod(sizes) * max((x.copies for x in window.values()), default=1)


def _sliced(array: jax.Array, window: _Window) -> jax.Array:
    for axis, (start, size, _) in window.items():
        array = lax.dynamic_slice_in_dim(
            array, start, size, axis, allow_negative_indices=False
        )
    return array


def _within(outer: _Window, inner: _Window) -> _Window:
    """A window of a window, as a window of the whole."""
    return outer | {
        d: _Extent(outer[d].start + x.start, x.size, outer[d].copies * x.copies)
        for d, x in inner.items()
    }


def narrowed(
    first: Graph, then: Graph, sources: tuple[int | None, ...], kept: tuple[int, ...]
) -> Graph:
    """Two graphs as one. The arguments are those of `ends.followed_by`."""
    extra = [x for x, i in zip(then.invars, sources, strict=True) if i is None]

    def function(*args: jax.Array) -> Arrays:
        inputs = iter(map(_Lazy, args))
        made = _run(first, [next(inputs) for _ in first.invars])
        outputs = _run(then, [next(inputs) if i is None else made[i] for i in sources])
        return [x.whole for x in [*(made[i] for i in kept), *outputs]]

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
    name = eqn.primitive.name
    if name == "jit" and (inner := open_graphs(eqn)):
        return _run(inner[0], operands)
    results = alone(eqn)(*(x.whole for x in operands))
    distances = [x.distance for x in operands if x.compute]
    is_on_a_mesh = any(
        not hasattr(x, "sharding") or not x.sharding.mesh.empty
        for x in avals_of([*eqn.invars, *eqn.outvars])
    )
    if is_on_a_mesh or not (results and jnp.size(results[0])):
        return list(map(_Lazy, results))
    if name == "dot_general":
        wholes = [_Lazy(x.whole) for x in operands]
        return [
            _Lazy(results[0], functools.partial(_passed_on, eqn, wholes, results[0]))
        ]
    if not distances or max(distances) >= _MAX_DISTANCE:
        return list(map(_Lazy, results))
    whole = results[0]
    compute: Callable[[_Window, _Memo], jax.Array] | None = None
    if name in _PASSING:
        compute = functools.partial(_passed_on, eqn, operands, whole)
    elif name == "gather" and _is_plain_gather(eqn):
        compute = functools.partial(_gathered, eqn, operands[0], operands[1].whole)
        whole = compute({}, {})
    elif own := _window_of(eqn, operands):
        compute = lambda inner, memo: operands[0].part(_within(own, inner), memo)  # noqa: E731
        whole = compute({}, {})
    return [_Lazy(whole, compute, max(distances) + 1), *map(_Lazy, results[1:])]


def _window_of(eqn: Eqn, operands: list[_Lazy]) -> _Window | None:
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


def _is_index(aval: Any) -> bool:
    """A narrower type might not hold the bounds that it is clipped to."""
    return aval.dtype in (jnp.int32, jnp.int64)


def _passed_on(
    eqn: Eqn, operands: list[_Lazy], whole: jax.Array, window: _Window, memo: _Memo
) -> jax.Array:
    """A window of an equation's result, from windows of its operands."""
    name = eqn.primitive.name
    labels = RULES[name](eqn)
    own = labels.results[0]
    passed = {
        own[d]: x
        for d, x in window.items()
        if own[d] is not None and not labels.roles.get(own[d])
    }
    windows = [
        {d: passed[label] for d, label in enumerate(theirs) if label in passed}
        for theirs in labels.operands
    ]
    pairs = list(zip(operands, windows, strict=True))
    for operand, its_window in pairs:  # Many small windows can outgrow the whole.
        shape = jnp.shape(operand.whole)
        if _entries(shape, its_window) > max(math.prod(shape), whole.size):
            return _sliced(whole, window)
    params = dict(eqn.params)
    if name in _SHAPE_PARAMS:
        sizes = zip(own, whole.shape, strict=True)
        shape = tuple(passed[x].size if x in passed else size for x, size in sizes)
        params[_SHAPE_PARAMS[name]] = shape
    parts = [operand.part(its_window, memo) for operand, its_window in pairs]
    with settings_of(eqn):
        result = eqn.primitive.bind(*parts, **params)
    return _sliced(result, {d: x for d, x in window.items() if own[d] not in passed})


def _is_plain_gather(eqn: Eqn) -> bool:
    operand, indices = avals_of(eqn.invars)
    is_known = eqn.params["mode"] != lax.GatherScatterMode.ONE_HOT
    return is_known and bool(operand.size and indices.size) and _is_index(indices)


def _gathered(
    eqn: Eqn, operand: _Lazy, indices: jax.Array, window: _Window, _: _Memo
) -> jax.Array:
    """A window of a gather's result, from one window of the operand for each point."""
    numbers = eqn.params["dimension_numbers"]
    sizes = eqn.params["slice_sizes"]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    remaining = [d for d in range(len(sizes)) if d not in dropped]
    rank = len(remaining) + indices.ndim - 1
    points = [d for d in range(rank) if d not in numbers.offset_dims]

    # Along a batching dimension, each point starts at its own index.
    column = (*indices.shape[:-1], 1)
    batching = numbers.start_indices_batching_dims
    iotas = [lax.broadcasted_iota(indices.dtype, column, d) for d in batching]
    moved = (*numbers.start_index_map, *numbers.operand_batching_dims)
    of_points = {i: window[d] for i, d in enumerate(points) if d in window}
    starts = _sliced(jnp.concatenate([indices, *iotas], -1), of_points)
    offsets = zip(remaining, numbers.offset_dims, strict=True)
    inner = {own: window[d] for own, d in offsets if d in window}
    copies = _entries(indices.shape[:-1], of_points)
    # They enter as scalars, so that programs for other lengths differ in scalars alone.
    last_starts = [operand.whole.shape[d] - sizes[d] for d in moved]
    limits = jnp.stack([lax.full((), last, starts.dtype) for last in last_starts])

    def at_one_point(start: jax.Array) -> jax.Array:
        inside = jnp.clip(start, 0, limits)
        is_inside = jnp.all(inside == start)
        extents = {d: _Extent(0, size) for d, size in enumerate(sizes)}
        extents |= {
            d: _Extent(inside[i], sizes[d], copies) for i, d in enumerate(moved)
        }
        # It has a memo of its own, as its values must not leave the `vmap`.
        entries = operand.part(_within(extents, inner), {})
        if eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            filler = jnp.asarray(eqn.params["fill_value"], entries.dtype)
            entries = jnp.where(is_inside, entries, filler)
        elif eqn.params["mode"] == lax.GatherScatterMode.PROMISE_IN_BOUNDS:
            entries = without_cotangent(entries, ~is_inside)
        return lax.squeeze(entries, dropped)

    mapped = functools.reduce(lambda f, _: jax.vmap(f), points, at_one_point)
    return jnp.moveaxis(mapped(starts), range(len(points)), points)
