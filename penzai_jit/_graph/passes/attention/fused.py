"""Gives a causal attention in 16 bits to cuDNN, which has no kernel for float32.

The kernel needs its mask and scale as constants, and a graph has them as arrays. So
each run checks that they are the usual ones, and otherwise computes in tiles.
"""

import math
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from ...graph import avals_of, size_of
from .evaluation import Labelled, Leaves, evaluate
from .formula import Attention, Term
from .softmax import mask_of, softmax_of

MIN_LENGTH = 1024
"""The check makes the host wait for the GPU, which only a long attention repays."""

IMPLEMENTATION: Literal["cudnn", "xla"] = "cudnn"
PLATFORM = "cuda"

_Form = Callable[[Leaves], Labelled]


def has_kernel() -> bool:
    """Whether JAX runs on an NVIDIA GPU of the Ampere generation or later."""
    generation = str(getattr(jax.local_devices()[0], "compute_capability", "0"))
    return generation.replace(".", "").isdigit() and float(generation) >= 8


def with_cudnn(attention: Attention, in_tiles: _Form) -> _Form | None:
    """A form of the attention that tries the kernel, or None if that cannot serve."""
    query, key, length = attention.query, attention.key, attention.sizes[attention.key]
    if not (has_kernel() and attention.sizes[query] == length >= MIN_LENGTH):
        return None
    softmax = softmax_of(attention)
    if not softmax or softmax.is_padded or not (mask := mask_of(softmax, key)):
        return None
    if mask.scores.name != "dot_general" or mask.is_seen.spanned != {query, key}:
        return None
    factors: list[Term] = []
    pair = sorted(mask.scores.terms, key=lambda x: key in x.spanned)
    queries, keys = (_unscaled(x, factors) for x in pair)
    values, result = attention.values, attention.result
    (aval,) = avals_of([values.var])
    groups = sorted(keys.spanned.intersection(attention.sizes) - {key})
    heads = sorted(set(attention.sizes) - {*groups, query, key})
    summed = [*keys.spanned.difference(attention.sizes)]
    free = [*values.spanned.difference(attention.sizes)]
    if not (
        len(summed) == len(free) == 1
        and queries.spanned == {*groups, *heads, query, *summed}
        and values.spanned == {*groups, key, *free}
        and {x.dtype for x in (queries, keys, values, result)} == {aval.dtype}
        and aval.dtype in (jnp.bfloat16, jnp.float16)
        and all(x.sharding.mesh.size <= 1 for x in avals_of([keys.var, values.var]))
    ):
        return None
    size = aval.shape[values.dims.index(free[0])]
    if size % 8 or size > 128 or size_of(keys.var) != aval.size:
        return None

    def compute(leaves: Leaves) -> Labelled:
        dims, scale = (query, *groups, *heads, *free), 1 / math.sqrt(size)
        q = evaluate(queries, leaves).along([query, *groups, *heads, *summed])
        k = evaluate(keys, leaves).along([key, *groups, *summed])
        v = leaves[values].along([key, *groups, *free])

        def kernel() -> jax.Array:
            given = (x.reshape(1, length, -1, size) for x in (q, k, v))
            mixed = jax.nn.dot_product_attention(
                *given, scale=scale, is_causal=True, implementation=IMPLEMENTATION
            )
            return mixed.reshape(q.shape)

        is_seen = evaluate(mask.is_seen, leaves).along([query, key])
        is_causal = (is_seen == jnp.tri(length, dtype=bool)).all()
        facts = [is_causal, mask.hides(leaves), jnp.isfinite(v).all()]
        factor = math.prod(evaluate(x, leaves).array for x in factors)
        facts.append(jnp.isclose(factor, scale, 1e-6, 0))
        tiled = lambda: in_tiles(leaves).along(dims)  # noqa: E731
        either = lambda: lax.cond(jnp.array(facts).all(), kernel, tiled)  # noqa: E731
        array = lax.platform_dependent(default=tiled, **{PLATFORM: either})
        return Labelled(array, dims)

    return compute


def _unscaled(term: Term, factors: list[Term]) -> Term:
    """The term before it was widened to float32 and scaled by `factors`."""
    while term.terms and term.dtype == jnp.float32:
        *scalars, term = sorted(term.terms, key=lambda x: len(x.spanned))
        factors += scalars
    return term
