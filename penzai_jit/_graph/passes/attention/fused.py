"""Gives a causal attention in 16 bits to cuDNN, which has no kernel for float32.

The kernel needs its mask and scale as constants, and a graph has them as arrays. So
each run checks that they are the usual ones, and otherwise computes in tiles.
"""

import functools
import math
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...._base.aliases import Axes
from ...._base.tracebacks import warn_once
from ...graph import avals_of, size_of
from .evaluation import Labelled, Leaves, evaluate
from .formula import Attention, Term
from .hidden_keys import is_far_below, magnitude
from .softmax import mask_of, softmax_of
from .tiles import MAX_SUM, Body

MIN_LENGTH = 1024
"""The check makes the host wait for the GPU, which only a long attention repays."""

_Implementation = Literal["cudnn", "xla"]
IMPLEMENTATION: _Implementation = "cudnn"
PLATFORM = "cuda"

# JAX raises the first four for what it cannot trace or lower, and XLA a `RuntimeError`.
_FAILURES = AssertionError, ImportError, TypeError, ValueError, RuntimeError
_FAILED = """\
cuDNN's fused attention failed, so long prompts run without it. The answers are right, \
but come more slowly. The failure was {failure}
For speed, install the version of cuDNN that your JAX asks for."""


def has_kernel() -> bool:
    """Whether JAX runs on an NVIDIA GPU of the Ampere generation or later."""
    generation = str(getattr(jax.local_devices()[0], "compute_capability", "0"))
    return generation.replace(".", "").isdigit() and float(generation) >= 8


def _kernel(
    q: jax.Array, k: jax.Array, v: jax.Array, implementation: _Implementation
) -> jax.Array:
    """Each array has the dimensions (1, length, heads, size)."""
    return jax.nn.dot_product_attention(
        q,
        k,
        v,
        scale=1 / math.sqrt(q.shape[-1]),
        is_causal=True,
        implementation=implementation,
    )


@functools.lru_cache(maxsize=256)
def _failure_of(
    implementation: _Implementation, query_shape: Axes, key_shape: Axes, dtype: np.dtype
) -> str | None:
    """Runs the kernel alone, and returns the error if there is one.

    It can fail when it is traced, lowered, compiled or run. Inside a model's program
    that would come too late to do without it.
    """
    kernel = jax.jit(functools.partial(_kernel, implementation=implementation))
    with jax.core.eval_context():
        queries = jnp.zeros(query_shape, dtype)
        keys = jnp.zeros(key_shape, dtype)
        try:
            kernel(queries, keys, keys).block_until_ready()
        except _FAILURES as error:
            first_line, _, _ = str(error).partition("\n")
            return f"{type(error).__name__}: {first_line}"
    return None


def _kernel_works(query_shape: Axes, key_shape: Axes, dtype: np.dtype) -> bool:
    """Whether the kernel runs on such arrays. Only the first failure gets a warning."""
    failure = _failure_of(IMPLEMENTATION, query_shape, key_shape, dtype)
    if failure:
        warn_once(_FAILED.format(failure=failure), topic="cuDNN")
    return failure is None


def with_cudnn(attention: Attention, in_tiles: Body) -> Body | None:
    """A form of the attention that tries the kernel, or None if that cannot serve."""
    query = attention.query
    key = attention.key
    length = attention.sizes[key]
    if not (has_kernel() and attention.sizes[query] == length >= MIN_LENGTH):
        return None
    softmax = softmax_of(attention)
    if not softmax or softmax.is_real or softmax.pattern_masks:
        return None
    mask = mask_of(softmax, key)
    if not mask or len(softmax.pattern_casts) > 1:
        return None
    if mask.scores.name != "dot_general" or mask.is_seen.spanned != {query, key}:
        return None
    factors: list[Term] = []
    queries, keys = sorted(mask.scores.terms, key=lambda term: key in term.spanned)
    queries = _unscaled(queries, factors)
    keys = _unscaled(keys, factors)
    values = attention.values
    (aval,) = avals_of([values.var])
    groups = sorted(keys.spanned.intersection(attention.sizes) - {key})
    heads = sorted(set(attention.sizes) - {*groups, query, key})
    summed = list(keys.spanned.difference(attention.sizes))
    free = list(values.spanned.difference(attention.sizes))
    if not (
        len(summed) == len(free) == 1
        and queries.spanned == {*groups, *heads, query, *summed}
        and values.spanned == {*groups, key, *free}
        and {x.dtype for x in (queries, keys, values, attention.result)} == {aval.dtype}
        and aval.dtype in (jnp.bfloat16, jnp.float16)
        and all(x.sharding.mesh.size <= 1 for x in avals_of([keys.var, values.var]))
    ):
        return None
    size = aval.shape[values.dims.index(free[0])]
    if size % 8 or size > 128 or size_of(keys.var) != aval.size:
        return None
    query_shape = (1, length, size_of(queries.var) // (length * size), size)
    key_shape = (1, length, aval.size // (length * size), size)
    if not _kernel_works(query_shape, key_shape, aval.dtype):
        return None

    def compute(leaves: Leaves) -> Labelled:
        dims = (query, *groups, *heads, *free)
        q = evaluate(queries, leaves).along([query, *groups, *heads, *summed])
        k = evaluate(keys, leaves).along([key, *groups, *summed])
        v = leaves[values].along([key, *groups, *free])
        is_seen = evaluate(mask.is_seen, leaves).along([query, key])
        factor = math.prod(evaluate(x, leaves).array for x in factors)
        checks = [
            (is_seen == jnp.tri(length, dtype=bool)).all(),
            jnp.isclose(factor, 1 / math.sqrt(size), rtol=1e-6, atol=0),
            is_far_below(mask, leaves),
            magnitude(v) <= MAX_SUM / length,  # The kernel too divides last.
        ]

        def by_kernel() -> jax.Array:
            mixed = _kernel(
                q.reshape(query_shape),
                k.reshape(key_shape),
                v.reshape(key_shape),
                implementation=IMPLEMENTATION,
            )
            return mixed.reshape(q.shape)

        def by_tiles() -> jax.Array:
            return in_tiles(leaves).along(dims)

        def by_either() -> jax.Array:
            return lax.cond(jnp.array(checks).all(), by_kernel, by_tiles)

        array = lax.platform_dependent(default=by_tiles, **{PLATFORM: by_either})
        return Labelled(array, dims)

    return compute


def _unscaled(term: Term, factors: list[Term]) -> Term:
    """The term before it was widened to float32 and scaled. Extends `factors`."""
    while term.terms and term.dtype == jnp.float32:
        *scalars, term = sorted(term.terms, key=lambda x: len(x.spanned))
        factors += scalars
    return term
