"""The pass that has XLA's CPU backend compute a table of sines once.

RoPE broadcasts such a table over the heads, and XLA fuses the sines into that loop, so
it computes them again for each head. It drops an optimization barrier before it fuses,
but it does not fuse across a loop of its own.
"""

import functools

import jax

from ..._base.aliases import Arrays, Eqn
from ..graph import Graph, avals_of
from .bodies import replaced, rewritten

_MIN_SIZE = 1 << 13


def _in_two_steps(eqn: Eqn, angles: jax.Array) -> Arrays:
    function = functools.partial(eqn.primitive.bind, **eqn.params)
    return [jax.lax.map(function, angles.reshape(2, -1)).reshape(angles.shape)]


def keep_tables(graph: Graph) -> Graph:
    """Puts each large sine or cosine that is then broadcast into a loop of its own."""
    broadcasts = (eqn for eqn in graph.eqns if eqn.primitive.name == "broadcast_in_dim")
    shared = {id(eqn.invars[0]) for eqn in broadcasts}

    def rewrite(eqn: Eqn) -> list[Eqn]:
        if eqn.primitive.name not in ("sin", "cos") or id(eqn.outvars[0]) not in shared:
            return [eqn]
        (aval,) = avals_of(eqn.outvars)
        if aval.size < _MIN_SIZE or aval.size % 2 or not aval.sharding.mesh.empty:
            return [eqn]
        return replaced(eqn, functools.partial(_in_two_steps, eqn))

    return rewritten(graph, rewrite)
