"""Computes an attention for a few queries at a time, and on a CPU head by head."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from ...graph import avals_of
from .evaluation import Labelled, Leaves, aligned, evaluate, product
from .formula import Attention
from .softmax import Mask, Softmax, mask_of, seen_keys, softmax_of

MIN_SCORES = 1 << 19
"""An attention with fewer scores is left as it is."""

CPU_TILE = 1 << 18
"""The most scores in a tile, so that it stays in a core's cache."""

ACCELERATOR_TILE = 1 << 26
MIN_QUERIES = 128
MIN_KEYS_TO_SKIP = 1024
_SPANS = 4  # Each length of a span of keys is compiled.

_Body = Callable[[Leaves], Labelled]


def is_worth_it(attention: Attention) -> bool:
    sizes, is_cpu = attention.sizes, jax.default_backend() == "cpu"
    least = MIN_SCORES if is_cpu else ACCELERATOR_TILE + 1
    return math.prod(sizes.values()) >= least and sizes[attention.query] >= MIN_QUERIES


def in_tiles(attention: Attention, is_final: bool, leaves: Leaves) -> Labelled:
    *others, query, key = sizes = attention.sizes
    count, heads = sizes[query], math.prod(sizes[x] for x in others)
    softmax = softmax_of(attention)
    body: _Body = functools.partial(_tile, attention, softmax)
    # A loop over a dimension that is divided among devices would gather it.
    meshes = (x.sharding.mesh for x in avals_of(x.var for x in attention.leaves))
    is_cpu = jax.default_backend() == "cpu"
    room = CPU_TILE if is_cpu else ACCELERATOR_TILE // heads
    step = min(max(room // sizes[key], MIN_QUERIES), count)
    if is_cpu and all(x.size <= 1 for x in meshes):
        room //= step * sizes[key]
        for dim in reversed(others):
            body = functools.partial(_over, dim, sizes[dim], max(room, 1), body)
            room //= sizes[dim]
        is_long = is_final and sizes[key] >= MIN_KEYS_TO_SKIP
        if is_long and softmax and (mask := mask_of(softmax, key)):
            finite = jnp.isfinite(leaves[attention.values].array.sum(dtype=jnp.float32))
            body = functools.partial(_skipping, attention, softmax, mask, finite, body)
    if not is_final:
        body = functools.partial(_checkpointed, body)
    return _over(query, count, step, body, leaves)


def _checkpointed(body: _Body, leaves: Leaves) -> Labelled:
    """A backward pass makes each tile again, and so does not keep them all."""
    flat = jax.checkpoint(lambda *values: body(dict(zip(leaves, values, strict=True))))
    return flat(*leaves.values())


def _tile(attention: Attention, softmax: Softmax | None, leaves: Leaves) -> Labelled:
    """A softmax's sum divides the mixed values, which are fewer than the scores."""
    result = attention.result
    if softmax is None:
        return evaluate(result, leaves)
    weights, total = softmax.quotient.terms
    known = leaves | {weights: evaluate(weights, leaves)}
    pattern = evaluate(attention.pattern, known | {softmax.quotient: known[weights]})
    wide = jnp.promote_types(result.dtype, jnp.float32)
    mixed = product(
        result, pattern, leaves[attention.values], preferred_element_type=wide
    )
    dims, (sums, totals) = aligned([mixed, evaluate(total, known)])
    return Labelled((sums / totals.astype(wide)).astype(result.dtype), dims)


def _over(dim: int, size: int, most: int, body: _Body, leaves: Leaves) -> Labelled:
    """Calls `body` on parts of a dimension, and joins the results."""
    count = -(-size // most)
    step = -(-size // count)
    if count == 1:
        return body(leaves)

    def parts(x: Labelled) -> Labelled:
        array, dims = x.first(dim)
        # Copies of the last entry give finite results, which are dropped.
        widths = [(0, count * step - size)] + [(0, 0)] * (array.ndim - 1)
        array = jnp.pad(array, widths, "edge") if count * step > size else array
        if step == 1:
            return Labelled(array, dims[1:])
        return Labelled(array.reshape(count, step, *array.shape[1:]), dims)

    def part(own: dict[int, Labelled]) -> Labelled:
        result = body(leaves | {terms[i]: x for i, x in own.items()})
        return result.first(dim) if dim in result.dims else result

    terms = [*leaves]
    given = {i: parts(x) for i, x in enumerate(leaves.values()) if dim in x.dims}
    if not given:
        return body(leaves)
    array, dims = lax.map(part, given)
    if step == 1:
        return Labelled(array, (dim, *dims))
    return Labelled(array.reshape(-1, *array.shape[2:])[:size], dims)


def _skipping(
    attention: Attention,
    softmax: Softmax,
    mask: Mask,
    has_finite_values: jax.Array,
    body: _Body,
    leaves: Leaves,
) -> Labelled:
    """Calls `body` without the first and last keys that are hidden from every query."""
    key, count = attention.key, attention.sizes[attention.key]
    # Zero times an infinite value is NaN, so then hidden keys do count.
    is_seen = seen_keys(softmax, mask, key, leaves) | ~has_finite_values
    start, stop = is_seen.argmax(), count - is_seen[::-1].argmax()
    step = -(-count // _SPANS)

    def on_span(length: int) -> Labelled:
        def cut(x: Labelled) -> Labelled:
            axis = x.dims.index(key)
            return Labelled(
                lax.dynamic_slice_in_dim(x.array, start, length, axis), x.dims
            )

        return body(leaves | {k: cut(x) for k, x in leaves.items() if key in x.dims})

    lengths = [*range(step, count, step), count]
    branches = [functools.partial(on_span, length) for length in lengths]
    return lax.switch((stop - start - 1) // step, branches)
