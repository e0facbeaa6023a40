"""Evaluates a graph with its scalar constants taken from inputs.

`fingerprint` lists the constants and `evaluate` replaces them. Both visit an equation's
operands, then its inner jaxprs, and a graph's outputs last.
"""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core as jex_core
from jax.extend.core import primitives

from .graph import Graph

Constant = tuple[np.dtype, bytes]
Lifted = Literal["none", "floats", "all"]
"""Which constants are inputs. XLA can fold the others."""


_INTEGERS = tuple(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))


@functools.cache
def is_float(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def integers(constants: Sequence[Constant]) -> list[Constant]:
    return [constant for constant in constants if not is_float(constant[0])]


def is_liftable(literal: Any) -> bool:
    aval = literal.aval
    return aval.shape == () and (is_float(aval.dtype) or aval.dtype in _INTEGERS)


def constant_of(literal: Any) -> Constant:
    dtype = literal.aval.dtype
    with np.errstate(over="ignore"):
        return dtype, np.asarray(literal.val).astype(dtype).tobytes()


def _by_dtype(constants: Sequence[Constant], lifted: Lifted) -> dict[Any, list[bytes]]:
    groups = collections.defaultdict(list)
    for dtype, bits in () if lifted == "none" else constants:
        if lifted == "all" or is_float(dtype):
            groups[dtype].append(bits)
    return groups


def pack(constants: Sequence[Constant], lifted: Lifted) -> list[np.ndarray]:
    """One vector for each dtype, as hundreds of scalar arguments would be slow."""
    groups = _by_dtype(constants, lifted)
    return [np.frombuffer(b"".join(bits), dtype) for dtype, bits in groups.items()]


def unpack(
    constants: Sequence[Constant], lifted: Lifted, vectors: Sequence[Any]
) -> list[Any]:
    """For each constant its input, or None if it stays in the program."""
    scalars = [iter(jnp.unstack(vector)) for vector in vectors]
    items = dict(zip(_by_dtype(constants, lifted), scalars, strict=True))
    return [next(items[dtype]) if dtype in items else None for dtype, _ in constants]


def inner_jaxprs(eqn: Any) -> Sequence[Any]:
    """The jaxprs of an equation that `evaluate` knows how to reach into."""
    name, params = eqn.primitive.name, eqn.params
    if name in ("custom_jvp_call", "custom_vjp_call"):
        inner = [params["call_jaxpr"]]
    elif name == "jit":
        shardings = (*params["in_shardings"], *params["out_shardings"])
        pinned = any(isinstance(s, jax.sharding.Sharding) for s in shardings)
        inner = [] if pinned else [params["jaxpr"]]
    elif name == "remat2":
        inner = [] if params["differentiated"] else [params["jaxpr"]]
    elif name == "scan":
        inner = [params["jaxpr"]]
    elif name == "while":
        inner = [params["cond_jaxpr"], params["body_jaxpr"]]
    elif name == "cond" and params.get("branches_platforms") is None:
        inner = params["branches"]
    else:
        inner = []
    return [] if any(getattr(jaxpr, "consts", None) for jaxpr in inner) else inner


def _count(graph: Graph) -> int:
    atoms = [*(atom for eqn in graph.eqns for atom in eqn.invars), *graph.outvars]
    own = sum(isinstance(a, jex_core.Literal) and is_liftable(a) for a in atoms)
    inner = (jaxpr for eqn in graph.eqns for jaxpr in inner_jaxprs(eqn))
    return own + sum(_count(Graph.of(jaxpr)) for jaxpr in inner)


def evaluate(graph: Graph, args: Sequence[Any], constants: Iterator[Any]) -> list[Any]:
    values = dict(zip(graph.invars, args, strict=True))

    def read(atom: Any) -> Any:
        if not isinstance(atom, jex_core.Literal):
            return values[atom]
        if not is_liftable(atom) or (constant := next(constants)) is None:
            return atom.val
        aval: Any = atom.aval
        return primitives.convert_element_type_p.bind(
            constant,
            new_dtype=aval.dtype,
            weak_type=aval.weak_type,
            sharding=None,
        )

    for eqn in graph.eqns:
        operands = list(map(read, eqn.invars))
        if inner := inner_jaxprs(eqn):
            functions = [_function(Graph.of(jaxpr), constants) for jaxpr in inner]
            with eqn.ctx.manager:
                results = _apply(eqn, functions, operands)
        else:
            inputs = [jex_core.Var(atom.aval) for atom in eqn.invars]
            alone = Graph(inputs, [eqn.replace(invars=inputs)], eqn.outvars)
            results = alone.evaluate(*operands)
        values.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, graph.outvars))


def _function(graph: Graph, constants: Iterator[Any]) -> Callable[..., list[Any]]:
    own = [next(constants) for _ in range(_count(graph))]
    return lambda *args: evaluate(graph, args, iter(own))


def _apply(
    eqn: Any, functions: list[Callable[..., list[Any]]], operands: list[Any]
) -> Any:
    name, params = eqn.primitive.name, eqn.params
    if name == "cond":
        return jax.lax.switch(operands[0], functions, *operands[1:])
    if name == "while":
        test, body = functions
        first = params["cond_nconsts"]
        second = first + params["body_nconsts"]
        return jax.lax.while_loop(
            lambda carry: test(*operands[:first], *carry)[0],
            lambda carry: body(*operands[first:second], *carry),
            operands[second:],
        )
    if name == "scan":
        return _scan(functions[0], operands, params)
    # Compiled programs are never differentiated, so a derivative rule can be dropped.
    return functions[0](*operands)


def scan_counts(params: Any) -> tuple[int, int]:
    """How many of a scan's operands are fixed, and how many after those are carried."""
    if "num_carry" in params:
        return params["num_consts"], params["num_carry"]
    fixed, carried, _ = map(len, params["ft_in"].unpack())  # JAX 0.11 and later.
    return fixed, carried


def _scan(
    body: Callable[..., list[Any]], operands: list[Any], params: Any
) -> list[Any]:
    fixed, carried = scan_counts(params)

    def step(carry: list[Any], items: list[Any]) -> tuple[list[Any], list[Any]]:
        results = body(*operands[:fixed], *carry, *items)
        return results[:carried], results[carried:]

    carry, stacked = jax.lax.scan(
        step,
        operands[fixed : fixed + carried],
        operands[fixed + carried :],
        length=params["length"],
        reverse=params["reverse"],
        unroll=params["unroll"],
    )
    return [*carry, *stacked]
