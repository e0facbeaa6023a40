"""Finds the equation, and so the layer, where a program's NaN began."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._base.aliases import Arrays, Eqn
from .._base.internals import scan_counts, scope_names
from .graph import Graph, avals_of, consts_of, is_inexact
from .passes.bodies import alone
from .scalars import open_jaxprs

LAYER_SCOPE_PREFIX = "layer:"

_config: Any = jax.config  # JAX adds each option as an attribute while it runs.


class _Origin(NamedTuple):
    """The equation in which a NaN first appeared. Earlier ones compare as less."""

    order: int
    scopes: tuple[str, ...]
    primitive: str
    is_from_input: bool  # Whether the program's input had it already.


class _Followed(NamedTuple):
    """An array, and the origin of its NaNs if an equation gave it some."""

    array: jax.Array
    origin: _Origin | None = None


def _earliest(values: Iterable[_Followed]) -> _Origin | None:
    return min((value.origin for value in values if value.origin), default=None)


def explain(error: FloatingPointError, graph: Graph, inputs: Arrays) -> None:
    """Runs a graph one equation at a time, and puts the culprit into the error.

    A NaN that a `where` discards is harmless. So each one is followed to the outputs.
    """
    tests: list[Callable[[jax.Array], jax.Array]] = []
    if _config.jax_debug_nans:
        tests.append(jnp.isnan)
    if _config.jax_debug_infs:
        tests.append(jnp.isinf)
    if not tests:
        return

    def is_bad(x: jax.Array) -> bool:
        return is_inexact(jax.typeof(x)) and any(test(x).any() for test in tests)

    with jax.debug_nans(False), jax.debug_infs(False):
        search = _Search(is_bad, bad_inputs={id(x) for x in inputs if is_bad(x)})
        outputs = search.run(graph, list(map(_Followed, inputs)), scopes=())
    if origin := _earliest(outputs):
        error.args = (f"{_described(origin)}\n\n{error}",)


def _described(origin: _Origin) -> str:
    labels = (scope for scope in origin.scopes if scope.startswith(LAYER_SCOPE_PREFIX))
    path = (
        "".join(label.removeprefix(LAYER_SCOPE_PREFIX) for label in labels) or ".body"
    )
    value = "NaN or infinity" if _config.jax_debug_infs else "NaN"
    if origin.is_from_input:
        cause = f"has a weight or input with a {value}"
    else:
        cause = f"made the first {value}"
    when = " of the backward pass" if "transpose" in origin.scopes else ""
    return f"The layer at {path} {cause}, in a `{origin.primitive}`{when}."


class _Search:
    """Evaluates a graph, and passes on with each bad array where it went bad.

    Args:
        is_bad: Whether an array has a value that JAX was asked to look for.
        bad_inputs: The ids of the program's inputs that have one.
    """

    def __init__(
        self, is_bad: Callable[[jax.Array], bool], *, bad_inputs: set[int]
    ) -> None:
        self._is_bad = is_bad
        self._bad_inputs = bad_inputs
        self._clock = itertools.count()

    def run(
        self, graph: Graph, inputs: Sequence[_Followed], scopes: tuple[str, ...]
    ) -> list[_Followed]:
        apply = functools.partial(self._apply, scopes)
        return graph.interpret(inputs, lambda x: _Followed(x.val), apply)

    def _apply(
        self, outer_scopes: tuple[str, ...], eqn: Eqn, operands: list[_Followed]
    ) -> list[_Followed]:
        name = eqn.primitive.name
        scopes = (*outer_scopes, *scope_names(eqn))
        if name != "while" and open_jaxprs(eqn):
            return self._call(eqn, operands, scopes)
        results = alone(eqn)(*(x.array for x in operands))
        origin = _earliest(operands) or _Origin(
            order=next(self._clock),
            scopes=scopes,
            primitive=name,
            is_from_input=any(id(x.array) in self._bad_inputs for x in operands),
        )
        return [_Followed(x, origin if self._is_bad(x) else None) for x in results]

    def _call(
        self, eqn: Eqn, operands: list[_Followed], scopes: tuple[str, ...]
    ) -> list[_Followed]:
        """Goes into a call, a scan, or the branch that a `cond` takes."""
        jaxprs = open_jaxprs(eqn)
        jaxpr = jaxprs[0]
        if eqn.primitive.name == "cond":
            index, *operands = operands
            jaxpr = jaxprs[min(max(int(index.array), 0), len(jaxprs) - 1)]
        consts = list(map(_Followed, consts_of(jaxpr)))

        def body(values: list[_Followed]) -> list[_Followed]:
            return self.run(Graph.of(jaxpr), consts + values, scopes)

        if eqn.primitive.name == "scan":
            return list(_scanned(eqn, body, operands))
        return body(operands)


def _scanned(
    eqn: Eqn,
    body: Callable[[list[_Followed]], list[_Followed]],
    operands: list[_Followed],
) -> Iterator[_Followed]:
    """The results of a scan, from a Python loop over its steps."""
    fixed_count, carry_count = scan_counts(eqn)
    fixed = operands[:fixed_count]
    carry = operands[fixed_count : fixed_count + carry_count]
    stacked = operands[fixed_count + carry_count :]
    direction = -1 if eqn.params["reverse"] else 1
    rows = []
    for step in range(eqn.params["length"])[::direction]:
        items = [x._replace(array=x.array[step]) for x in stacked]
        results = body(fixed + carry + items)
        carry = results[:carry_count]
        rows.append(results[carry_count:])
    yield from carry
    for index, aval in enumerate(avals_of(eqn.outvars[carry_count:])):
        column = [row[index] for row in rows[::direction]]
        if column:
            yield _Followed(jnp.stack([x.array for x in column]), _earliest(column))
        else:
            yield _Followed(jnp.zeros(aval.shape, aval.dtype))
