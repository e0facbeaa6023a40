"""Finds the scalar constants of a graph, so that an executable can take them as inputs.

Graphs that differ only in those, such as one model with several steering strengths, can
then share an executable.

`fingerprint` lists the scalars and `lift_scalars` replaces them by position, so both
must visit them in the same order: for each equation its operands and then its
`open_graphs`, and the graph's outputs last.
"""

import collections
import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core as jex_core

from .._base.aliases import Eqn, Jaxpr
from .graph import Graph, avals_of, consts_of

Lifted = Literal["none", "floats", "all"]
"""Which scalars an executable takes as inputs. The rest stay constants, which XLA
can fold."""

_INTEGERS = tuple(np.dtype(f"{sign}{size}") for sign in "iu" for size in (1, 2, 4, 8))


@functools.cache
def _is_float(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


class Scalar(NamedTuple):
    """A scalar constant, compared by its bits: NaN equals NaN, and 0.0 is not -0.0."""

    dtype: np.dtype
    bits: bytes

    def is_input(self, lifted: Lifted) -> bool:
        return lifted == "all" or (lifted == "floats" and _is_float(self.dtype))


def scalar_of(literal: jex_core.Literal) -> Scalar | None:
    """Returns a float or integer scalar's value, or None for any other literal."""
    (aval,) = avals_of([literal])
    if aval.shape or not (_is_float(aval.dtype) or aval.dtype in _INTEGERS):
        return None
    with np.errstate(over="ignore"):
        return Scalar(aval.dtype, np.asarray(literal.val).astype(aval.dtype).tobytes())


def pack(scalars: Sequence[Scalar], lifted: Lifted) -> list[np.ndarray]:
    """Packs the scalars that are inputs into one vector for each dtype.

    Passing hundreds of scalars as separate arguments would slow down every call.
    """
    if lifted == "none":
        return []
    groups = collections.defaultdict(list)
    for scalar in scalars:
        if scalar.is_input(lifted):
            groups[scalar.dtype].append(scalar.bits)
    return [np.frombuffer(b"".join(bits), dtype) for dtype, bits in groups.items()]


def open_graphs(eqn: Eqn) -> list[Graph]:
    """Returns the graphs nested in an equation whose scalars can also become inputs.

    These are the graphs of its `open_jaxprs`, or none if any of those has constants,
    which its graph would expect as extra inputs.
    """
    inner = open_jaxprs(eqn)
    return [] if any(map(consts_of, inner)) else list(map(Graph.of, inner))


def open_jaxprs(eqn: Eqn) -> Sequence[Jaxpr]:
    """Returns the jaxprs nested in an equation that `with_bodies` can replace.

    The result is empty if rebuilding the equation would lose something: the shardings
    of a `jit`, the recomputation that a differentiated checkpoint asks for, or the
    platforms by which a `cond` picks its branch.
    """
    name = eqn.primitive.name
    params = eqn.params
    if name in ("custom_jvp_call", "custom_vjp_call"):
        return [params["call_jaxpr"]]
    if name == "jit":
        shardings = (*params["in_shardings"], *params["out_shardings"])
        is_sharded = any(isinstance(s, jax.sharding.Sharding) for s in shardings)
        return [] if is_sharded else [params["jaxpr"]]
    # Once differentiated, a checkpoint is only a barrier, if it has asked for one.
    is_open = name == "remat2" and not (
        params["differentiated"] and params["prevent_cse"]
    )
    if name == "scan" or is_open:
        return [params["jaxpr"]]
    if name == "while":
        return [params["cond_jaxpr"], params["body_jaxpr"]]
    if name == "cond" and params.get("branches_platforms") is None:
        return params["branches"]
    return []
