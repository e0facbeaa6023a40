"""The scalar constants of a graph, which a program can take as inputs.

Then graphs that differ only in those share the program. Whoever lists them visits an
equation's operands, then its `open_graphs`, and a graph's outputs last.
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
"""Which scalars are inputs. XLA can fold the others."""

_INTEGERS = tuple(np.dtype(f"{sign}{size}") for sign in "iu" for size in (1, 2, 4, 8))


@functools.cache
def _is_float(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


class Scalar(NamedTuple):
    dtype: np.dtype
    bits: bytes

    def is_input(self, lifted: Lifted) -> bool:
        return lifted == "all" or (lifted == "floats" and _is_float(self.dtype))


def scalar_of(literal: jex_core.Literal) -> Scalar | None:
    """None for a literal that must stay in the program."""
    (aval,) = avals_of([literal])
    if aval.shape or not (_is_float(aval.dtype) or aval.dtype in _INTEGERS):
        return None
    with np.errstate(over="ignore"):
        return Scalar(aval.dtype, np.asarray(literal.val).astype(aval.dtype).tobytes())


def pack(scalars: Sequence[Scalar], lifted: Lifted) -> list[np.ndarray]:
    """One vector for each dtype, as hundreds of scalar arguments would be slow."""
    groups = collections.defaultdict(list)
    for scalar in () if lifted == "none" else scalars:
        if scalar.is_input(lifted):
            groups[scalar.dtype].append(scalar.bits)
    return [np.frombuffer(b"".join(bits), dtype) for dtype, bits in groups.items()]


def open_graphs(eqn: Eqn) -> list[Graph]:
    """The graphs inside an equation whose scalars can become inputs too."""
    inner = open_jaxprs(eqn)
    return [] if any(map(consts_of, inner)) else list(map(Graph.of, inner))


def open_jaxprs(eqn: Eqn) -> Sequence[Jaxpr]:
    """The jaxprs inside an equation that can be made again around other code."""
    name, params = eqn.primitive.name, eqn.params
    if name in ("custom_jvp_call", "custom_vjp_call"):
        return [params["call_jaxpr"]]
    if name == "jit":
        shardings = (*params["in_shardings"], *params["out_shardings"])
        pinned = any(isinstance(s, jax.sharding.Sharding) for s in shardings)
        return [] if pinned else [params["jaxpr"]]
    if name == "scan" or (name == "remat2" and not params["differentiated"]):
        return [params["jaxpr"]]
    if name == "while":
        return [params["cond_jaxpr"], params["body_jaxpr"]]
    if name == "cond" and params.get("branches_platforms") is None:
        return params["branches"]
    return []
