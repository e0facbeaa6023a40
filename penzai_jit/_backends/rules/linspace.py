"""`jnp.linspace`, rounded as XLA rounds it.

Its points are a histogram's bin edges, so their last bit decides where a value that
lies on one is counted. XLA multiplies by the reciprocal and fuses the last sum.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._base.aliases import Aval
from ..._graph.fingerprint import fingerprint
from ..._graph.graph import Graph
from ..table import Op


def is_call(op: Op) -> bool:
    """Whether `op` is a `linspace` between two numbers, and not a derivative of one.

    Both have the same name.
    """
    if op.get("name") != "_linspace" or [x.ndim for x in op.ins + op.outs] != [0, 0, 1]:
        return False
    count = op.out.size
    dtype = op.out.dtype
    if count < 2 or dtype not in (np.float32, np.float64):
        return False
    *_, call = op.traced(lambda a, b: jnp.linspace(a, b, count, dtype=dtype)).eqns
    ours = Graph.of(call.params["jaxpr"])
    theirs = Graph.of(op.eqn.params["jaxpr"])
    return fingerprint(ours) == fingerprint(theirs)


def points(out: Aval, start: Array, stop: Array) -> Array:
    start = start.astype(out.dtype)
    stop = stop.astype(out.dtype)
    counts = jnp.arange(out.size - 1, dtype=out.dtype)
    step = np.reciprocal(out.dtype.type(out.size - 1))
    fused = counts.astype(np.float64) * (stop * step) + start * (1 - counts * step)
    return jnp.append(fused.astype(out.dtype), stop)
