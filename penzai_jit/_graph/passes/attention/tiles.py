"""Computes an attention for a few queries at a time, and on a CPU head by head.

A tile is the attention's own formula on fewer queries, and so has its derivatives too.
A plain softmax gets two shortcuts. Its total divides the mixed values, and if it will
not be differentiated, the keys that a tile cannot see are left out.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from ...graph import avals_of
from .evaluation import Labelled, Leaves, aligned, evaluate, product
from .formula import Attention
from .hidden_keys import is_far_below, magnitude, seen_keys
from .softmax import FLOATS, Mask, Softmax, hides_only_padding, mask_of, softmax_of

MIN_SCORES = 1 << 19
"""An attention with fewer scores is left as it is."""

CPU_TILE = 1 << 18
"""The most scores in a tile, so that it stays in a core's cache."""

ACCELERATOR_TILE = 1 << 26
MIN_QUERIES = 128
MIN_KEYS_TO_SKIP = 1024
MAX_SUM = 1e38  # Safely within float32's range.
_SPANS = 4  # Each length of a span of keys is compiled.

Body = Callable[[Leaves], Labelled]
"""Computes an attention's result from its leaves, or from parts of them."""


def is_worth_it(attention: Attention) -> bool:
    sizes = attention.sizes
    least = MIN_SCORES if jax.default_backend() == "cpu" else ACCELERATOR_TILE + 1
    return math.prod(sizes.values()) >= least and sizes[attention.query] >= MIN_QUERIES


def in_tiles(attention: Attention, leaves: Leaves, *, is_final: bool) -> Labelled:
    """The attention's result. If it `is_final`, only the value is right."""
    sizes = attention.sizes
    *head_dims, query, key = sizes
    softmax = softmax_of(attention)
    values = lax.stop_gradient(leaves[attention.values].array)
    body: Body = functools.partial(evaluate, attention.result)
    if softmax and _can_divide_last(attention, softmax, is_final=is_final):
        headroom = _headroom(values, key_count=sizes[key])
        body = functools.partial(_dividing_last, attention, softmax, headroom)

    is_cpu = jax.default_backend() == "cpu"
    heads = math.prod(sizes[dim] for dim in head_dims)
    room = CPU_TILE if is_cpu else ACCELERATOR_TILE // heads
    queries = min(max(room // sizes[key], MIN_QUERIES), sizes[query])
    # A loop over a dimension that is divided among devices would gather it.
    leaf_avals = avals_of(leaf.var for leaf in attention.leaves)
    if is_cpu and all(aval.sharding.mesh.size <= 1 for aval in leaf_avals):
        room //= queries * sizes[key]
        for dim in reversed(head_dims):
            body = _in_parts(body, dim=dim, size=sizes[dim], most=max(room, 1))
            room //= sizes[dim]
        mask = mask_of(softmax, key) if softmax and is_final else None
        if softmax and mask and sizes[key] >= MIN_KEYS_TO_SKIP:
            are_finite = jnp.isfinite(values.sum(dtype=jnp.float32))
            can_skip = are_finite & is_far_below(mask, leaves)
            body = _skipping(body, attention, softmax, mask, can_skip)
    if not is_final:
        body = functools.partial(_checkpointed, body)
    return _in_parts(body, dim=query, size=sizes[query], most=queries)(leaves)


def _checkpointed(body: Body, leaves: Leaves) -> Labelled:
    """A backward pass makes each tile again, and so does not keep them all."""
    flat = jax.checkpoint(lambda *values: body(dict(zip(leaves, values, strict=True))))
    return flat(*leaves.values())


def _can_divide_last(attention: Attention, softmax: Softmax, *, is_final: bool) -> bool:
    """Whether `_dividing_last` differs from the formula only in how it rounds."""
    assert attention.result.eqn
    precision = attention.result.eqn.params["precision"]
    # In a backward pass, the pattern's mask stops a NaN in a hidden key's value. Once
    # that is mixed in, it would reach the other keys through the total.
    keeps_derivatives = not softmax.is_frozen and hides_only_padding(attention, softmax)
    return (
        softmax.is_normalized
        and (is_final or keeps_derivatives)
        and len(softmax.pattern_casts) <= 1
        and attention.pattern.dtype == attention.values.dtype
        and attention.result.dtype in FLOATS
        # An algorithm, in place of a precision, would fix the dtypes of the product.
        and isinstance(precision, tuple | None)
    )


def _headroom(values: jax.Array, key_count: int) -> jax.Array:
    """What the values must be divided by, so that no weighted sum of them overflows.

    That is 1 unless they are huge, and then a power of two, which rounds nothing.
    """
    dtype = values.dtype
    if dtype == jnp.float16:  # These are summed in float32, which has the room.
        return jnp.ones((), dtype)
    has_room = magnitude(values) <= MAX_SUM / key_count  # No weight is above 1.
    return jnp.where(has_room, 1, 2.0 ** key_count.bit_length()).astype(dtype)


def _dividing_last(
    attention: Attention, softmax: Softmax, headroom: jax.Array, leaves: Leaves
) -> Labelled:
    """Divides the mixed values by the total, as they are fewer than the scores."""
    result = attention.result
    weights_term, total_term = softmax.quotient.terms
    known = leaves | {softmax.scores: evaluate(softmax.scores, leaves)}
    # The maximum cancels out of the quotient, and so out of its derivative.
    known[softmax.maximum] = lax.stop_gradient(evaluate(softmax.maximum, known))
    known[weights_term] = evaluate(weights_term, known)
    total = evaluate(total_term, known)
    if softmax.is_real:
        is_real = evaluate(softmax.is_real, known)
        total = _at_least_one_key(total, is_real, attention.key)

    undivided = known | {softmax.quotient: known[weights_term]}
    weights = evaluate(attention.pattern, undivided)
    unscaled = leaves[attention.values]
    values = Labelled(unscaled.array / headroom, unscaled.dims)
    wide = jnp.result_type(result.dtype, values.array.dtype, jnp.float32)
    mixed = product(result, weights, values, preferred_element_type=wide)
    dims, (sums, totals) = aligned([mixed, total])
    means = sums / totals.astype(wide) * headroom.astype(wide)
    return Labelled(means.astype(result.dtype), dims)


def _at_least_one_key(total: Labelled, is_real: Labelled, key: int) -> Labelled:
    """The total, or 1 for a query without a real key, whose pattern is all zeros."""
    other_dims = tuple(dim for dim in is_real.dims if dim != key)
    has_key = Labelled(is_real.along([*other_dims, key]).any(-1), other_dims)
    dims, (totals, have_keys) = aligned([total, has_key])
    return Labelled(jnp.where(have_keys, totals, 1), dims)


def _in_parts(body: Body, *, dim: int, size: int, most: int) -> Body:
    """Calls `body` on at most `most` entries of a dimension at a time."""
    count = -(-size // most)
    step = -(-size // count)

    def split(value: Labelled) -> Labelled:
        moved = value.first(dim)
        array = moved.array
        if count * step > size:
            # Copies of the last entry are as finite as it is, and so are their slopes.
            widths = [(0, count * step - size)] + [(0, 0)] * (array.ndim - 1)
            array = jnp.pad(array, widths, "edge")
        if step == 1:
            return Labelled(array, moved.dims[1:])
        return Labelled(array.reshape(count, step, *array.shape[1:]), moved.dims)

    def loop(leaves: Leaves) -> Labelled:
        terms = [term for term, value in leaves.items() if dim in value.dims]
        if count == 1 or not terms:
            return body(leaves)

        def on_part(parts: list[Labelled]) -> Labelled:
            result = body(leaves | dict(zip(terms, parts, strict=True)))
            return result.first(dim) if dim in result.dims else result

        stacked = lax.map(on_part, [split(leaves[term]) for term in terms])
        if step == 1:
            return Labelled(stacked.array, (dim, *stacked.dims))
        joined = stacked.array.reshape(-1, *stacked.array.shape[2:])
        return Labelled(joined[:size], stacked.dims)

    return loop


def _skipping(
    body: Body, attention: Attention, softmax: Softmax, mask: Mask, can_skip: jax.Array
) -> Body:
    """Calls `body` without the first and last keys that are hidden from every query."""
    key = attention.key
    count = attention.sizes[key]
    step = -(-count // _SPANS)
    lengths = [*range(step, count, step), count]

    def on_span(leaves: Leaves, start: jax.Array, length: int) -> Labelled:
        def cut(value: Labelled) -> Labelled:
            if key not in value.dims:
                return value
            axis = value.dims.index(key)
            array = lax.dynamic_slice_in_dim(value.array, start, length, axis)
            return Labelled(array, value.dims)

        return body({term: cut(value) for term, value in leaves.items()})

    def on_needed_keys(leaves: Leaves) -> Labelled:
        is_needed = seen_keys(softmax, mask, key, leaves) | ~can_skip
        start = is_needed.argmax()
        stop = count - is_needed[::-1].argmax()
        branches = [functools.partial(on_span, leaves, start, n) for n in lengths]
        return lax.switch((stop - start - 1) // step, branches)

    return on_needed_keys
