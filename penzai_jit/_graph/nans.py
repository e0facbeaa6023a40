"""Finds the equation, and so the layer, where a program's NaN began."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._base.aliases import Arrays, Eqn
from .._base.internals import scan_counts, scope_names
from .graph import Graph, consts_of, is_inexact
from .passes.bodies import alone
from .scalars import open_jaxprs

LABEL_PREFIX = "layer:"


class _Origin(NamedTuple):
    order: int
    scopes: tuple[str, ...]
    primitive: str
    is_given: bool  # Whether the program's input had it already.


class _Followed(NamedTuple):
    array: Any
    origin: _Origin | None = None  # That of its NaNs, if an equation gave it some.


def explain(error: FloatingPointError, graph: Graph, inputs: Arrays) -> None:
    """Runs a graph one equation at a time, and puts the culprit into the error.

    A NaN that a `where` discards is harmless. So each one is followed to the outputs.
    """
    config: Any = jax.config
    tests = [jnp.isnan] * config.jax_debug_nans + [jnp.isinf] * config.jax_debug_infs
    if not tests:
        return

    def is_bad(x: Any) -> bool:
        return is_inexact(jax.typeof(x)) and any(test(x).any() for test in tests)

    with jax.debug_nans(False), jax.debug_infs(False):
        search = _Search(is_bad, {id(x) for x in inputs if is_bad(x)})
        outputs = search.run(graph, list(map(_Followed, inputs)), ())
    if origin := min(filter(None, (x.origin for x in outputs)), default=None):
        labels = (x for x in origin.scopes if x.startswith(LABEL_PREFIX))
        path = "".join(x.removeprefix(LABEL_PREFIX) for x in labels) or ".body"
        what = "NaN or infinity" if config.jax_debug_infs else "NaN"
        did = (
            f"has a weight or input with a {what},"
            if origin.is_given
            else f"made the first {what},"
        )
        when = " of the backward pass" * ("transpose" in origin.scopes)
        error.args = (
            f"The layer at {path} {did} in a `{origin.primitive}`{when}.\n\n{error}",
        )


class _Search:
    def __init__(self, is_bad: Any, bad_inputs: set[int]) -> None:
        self._is_bad, self._bad_inputs = is_bad, bad_inputs
        self._clock = itertools.count()

    def run(
        self, graph: Graph, inputs: Sequence[_Followed], scopes: tuple[str, ...]
    ) -> list[_Followed]:
        apply = functools.partial(self._apply, scopes)
        return graph.interpret(inputs, lambda x: _Followed(x.val), apply)

    def _apply(
        self, scopes: tuple[str, ...], eqn: Eqn, operands: list[_Followed]
    ) -> list[_Followed]:
        scopes, name = (*scopes, *scope_names(eqn)), eqn.primitive.name
        if name != "while" and (bodies := open_jaxprs(eqn)):
            if name == "cond":
                index, *operands = operands
                bodies = [bodies[min(max(int(index.array), 0), len(bodies) - 1)]]
            consts = list(map(_Followed, consts_of(bodies[0])))

            def body(values: Sequence[_Followed]) -> list[_Followed]:
                return self.run(Graph.of(bodies[0]), [*consts, *values], scopes)

            return (
                list(_scanned(eqn, body, operands))
                if name == "scan"
                else body(operands)
            )
        results = alone(eqn)(*(x.array for x in operands))
        is_given = any(id(x.array) in self._bad_inputs for x in operands)
        own = _Origin(next(self._clock), scopes, name, is_given)
        origin = min(filter(None, (x.origin for x in operands)), default=own)
        return [_Followed(x, origin if self._is_bad(x) else None) for x in results]


def _scanned(eqn: Eqn, body: Any, operands: list[_Followed]) -> Iterator[_Followed]:
    fixed, count = scan_counts(eqn)
    carried, stacked = operands[fixed : fixed + count], operands[fixed + count :]
    order, rows = -1 if eqn.params["reverse"] else 1, []
    for i in range(eqn.params["length"])[::order]:
        own = [x._replace(array=x.array[i]) for x in stacked]
        results = body([*operands[:fixed], *carried, *own])
        carried = results[:count]
        rows.append(results[count:])
    yield from carried
    for i, var in enumerate(eqn.outvars[count:]):
        column, aval = [row[i] for row in rows[::order]], var.aval
        origin = min(filter(None, (x.origin for x in column)), default=None)
        empty = jnp.zeros(aval.shape, aval.dtype) if not rows else None  # type: ignore[attr-defined]
        yield _Followed(jnp.stack([x.array for x in column]) if rows else empty, origin)
