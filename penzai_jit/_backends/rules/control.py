"""Calls, branches and loops."""

import functools
from collections.abc import Sequence

import numpy as np

from ..._base.internals import expansion_of, scan_counts
from ..._graph.delta_rule.primitive import DELTA_RULE, computed
from ..._graph.graph import STAGED_CALL
from ..._interop.libraries.base import Stored, StoredArrays, UnsupportedError
from ..table import Implementation, Inline, Op, Rewrite, rewrite, rule
from . import linspace


@rule("jit closed_call eval_jaxpr remat2 composite")
@rule("custom_jvp_call custom_vjp_call custom_vmap_call")
def _call(op: Op) -> Implementation:
    """Derivatives are taken before a graph is lowered, so their rules can go."""
    if linspace.is_call(op):
        return Rewrite(functools.partial(linspace.points, op.out))
    return Inline(op.get("call_jaxpr") or op.get("jaxpr") or op["call"])


@rule("maybe_set vprim linear_solve")
def _defined_in_jax(op: Op) -> Implementation:
    """Equinox's and Lineax's, which XLA also runs by tracing their implementation."""
    return Inline(op.traced(functools.partial(op.eqn.primitive.impl, **op.eqn.params)))


rule("linear_call")(lambda op: Inline(op["callee"]))
rule("remat_opt")(lambda op: Inline(op["fwd_jaxpr"]))


@rule("custom_linear_solve")
def _linear_solve(op: Op) -> Implementation:
    counts = op["const_lengths"]
    solve = op["jaxprs"].solve
    start = counts.matvec + counts.vecmat
    stop = sum(counts)
    solve_consts = range(start, start + counts.solve)
    right_sides = range(stop, len(op.ins))
    return Inline(solve, operands=[*solve_consts, *right_sides])


rule("call_hi_primitive")(lambda op: Rewrite(expansion_of(op.eqn), keeps_keys=True))
rule(STAGED_CALL)(lambda op: Rewrite(op["call"].pieces.evaluate, keeps_keys=True))
rule(DELTA_RULE)(lambda op: Rewrite(functools.partial(computed, **op.eqn.params)))


def _generic_branch(platforms: Sequence[Sequence[str] | None]) -> int:
    """The branch of `lax.platform_dependent` that needs no particular hardware."""
    for index, names in reversed(list(enumerate(platforms))):
        if names is None:
            return index
    for index, names in enumerate(platforms):
        if names and "cpu" in names:
            return index
    raise UnsupportedError("without a default or CPU branch")


rewrite("platform_index")(lambda op: np.int32(_generic_branch(op["platforms"])))


@rule("cond")
def _cond(op: Op) -> Implementation:
    if platforms := op.get("branches_platforms"):
        branch = op["branches"][_generic_branch(platforms)]
        return Inline(branch, range(1, len(op.ins)))
    branches = list(map(op.lower, op["branches"]))

    def switch(index: Stored, *operands: Stored) -> StoredArrays:
        chosen = int(index)
        return branches[chosen if 0 <= chosen < len(branches) else -1](*operands)

    return switch


@rule("while")
def _while(op: Op) -> Implementation:
    test = op.lower(op["cond_jaxpr"])
    body = op.lower(op["body_jaxpr"])
    body_start = op["cond_nconsts"]
    carry_start = body_start + op["body_nconsts"]
    # Under `vmap` each element has its own test, and stops when that fails.
    batch = op["cond_jaxpr"].out_avals[0].shape
    where = op.lib.where
    shapes = [batch + (1,) * (aval.ndim - len(batch)) for aval in op.outs]

    def loop(*operands: Stored) -> StoredArrays:
        carry: StoredArrays = operands[carry_start:]
        while True:
            running = test(*operands[:body_start], *carry)[0]
            if not running.any():
                return carry
            new = body(*operands[body_start:carry_start], *carry)
            if batch:
                triples = zip(shapes, new, carry, strict=True)
                new = [where(running.reshape(s), x, old) for s, x, old in triples]
            carry = new

    return loop


@rule("scan")
def _scan(op: Op) -> Implementation:
    lib = op.lib
    body = op.lower(op["jaxpr"])
    fixed, carried = scan_counts(op.eqn)
    direction = -1 if op["reverse"] else 1
    steps = range(op["length"])[::direction]
    stacked = [(aval.shape, lib.dtype(aval.dtype)) for aval in op.outs[carried:]]

    def scan(*operands: Stored) -> StoredArrays:
        carry = list(operands[fixed : fixed + carried])
        rows = []
        for step in steps:
            items = [x[step] for x in operands[fixed + carried :]]
            results = body(*operands[:fixed], *carry, *items)
            carry = list(results[:carried])
            rows.append(results[carried:])
        if not rows:
            return carry + [lib.zeros(shape, dtype) for shape, dtype in stacked]
        rows = rows[::direction]
        return carry + [lib.xp.stack([r[i] for r in rows]) for i in range(len(stacked))]

    return scan
