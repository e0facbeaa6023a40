"""The pass that has XLA's CPU backend compute a table of sines once.

RoPE broadcasts such a table over the heads, and XLA fuses the sines into that loop, so
it computes them again for each head. It drops an optimization barrier before it fuses,
but it does not fuse across a loop of its own.
"""

import functools

import jax

from ..._base.aliases import Arrays, Eqn
from ..graph import Graph, avals_of
from .bodies import replaced

_MIN_SIZE = 1 << 13


def _in_two_steps(eqn: Eqn, angles: jax.Array) -> Arrays:
    function = functools.partial(eqn.primitive.bind, **eqn.params)
    return [jax.lax.map(function, angles.reshape(2, -1)).reshape(angles.shape)]


def keep_tables(graph: Graph) -> Graph:
    broadcasts = (x for x in graph.eqns if x.primitive.name == "broadcast_in_dim")
    shared = {id(eqn.invars[0]) for eqn in broadcasts}

    def rewrite(eqn: Eqn) -> list[Eqn]:
        if eqn.primitive.name in ("sin", "cos") and id(eqn.outvars[0]) in shared:
            (aval,) = avals_of(eqn.outvars)
            if (
                aval.size >= _MIN_SIZE
                and aval.size % 2 == 0
                and aval.sharding.mesh.empty
            ):
                return replaced(eqn, functools.partial(_in_two_steps, eqn))
        return [eqn]

    return graph.with_eqns([new for eqn in graph.eqns for new in rewrite(eqn)])
