"""JAX's transformations of one graph, each made once.

A graph takes the tangents only of its `active` inputs, and gives only those that are
not known to be zero. What is derived stays with the graph that it came from, so two
blocks with one forward pass and different rules never share it.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

import jax

from ..._base.aliases import Arrays, Aval, Eqn
from ..._base.context import current_context
from ..._base.internals import is_axis_effect
from ..._base.sequences import chosen, spread
from .. import passes, programs
from ..graph import Graph, avals_of, is_inexact, variables_in
from .peek import Peek

P = ParamSpec("P")
T = TypeVar("T")

Flags = tuple[bool, ...]
_Triple = tuple[object, Arrays, Arrays]

# No comparison is among these. Fused with other code, its operands could round anew.
_CHEAP = frozenset(
    {"broadcast_in_dim", "concatenate", "iota", "reshape", "slice", "split", "squeeze"}
    | {"transpose", "add", "sub", "mul", "div", "neg", "integer_pow", "pow", "square"}
    | {"sqrt", "rsqrt", "exp", "logistic", "tanh", "sin", "cos", "select_n"}
    | {"copy", "stop_gradient"}
)


class Derived(NamedTuple):
    graph: Graph
    mask: Flags  # Which values have a tangent, a cotangent or a batch axis.


class Linearized(NamedTuple):
    forward: Graph  # Gives the outputs, and then residuals.
    linear: Graph  # From the residuals and the tangents, to the outputs' tangents.
    mask: Flags


class Axis(NamedTuple):
    """A mapped axis."""

    name: Hashable
    size: int
    spmd_name: tuple[Hashable, ...] | None = None


def _kept(
    derive: Callable[Concatenate[Graph, P], T],
) -> Callable[Concatenate[Graph, P], T]:
    @functools.wraps(derive)
    def find(graph: Graph, /, *args: P.args, **kwargs: P.kwargs) -> T:
        kept, key = programs.derived_from(graph), (derive, current_context(), *args)
        return kept.get(key) or kept.setdefault(key, derive(graph, *args, **kwargs))

    return find


def _traced(function: Callable[..., Arrays], avals: list[Aval]) -> Graph:
    return passes.run(passes.AFTER_TRACE, Graph.traced(function, avals))


def _with_tangents(graph: Graph, active: Flags, jvp: Callable[..., _Triple]) -> Derived:
    avals, peek = avals_of(graph.invars), Peek()

    def function(*args: jax.Array) -> Arrays:
        inputs = args[: len(avals)]

        def of_active(*values: jax.Array) -> tuple[Arrays, Arrays]:
            outputs = graph.evaluate(*spread(active, values, inputs))
            peek.at(outputs)
            return chosen(peek.mask, outputs), outputs

        _, tangents, outputs = jvp(
            of_active, chosen(active, inputs), args[len(avals) :]
        )
        return [*outputs, *tangents]

    tangents = [aval.to_tangent_aval() for aval in chosen(active, avals)]
    return Derived(_traced(function, avals + tangents), peek.mask)


@_kept
def pushed_forward(graph: Graph, active: Flags) -> Derived:
    """From the inputs and their tangents, to the outputs and theirs."""
    return _with_tangents(
        graph, active, lambda f, xs, ts: jax.jvp(f, xs, list(ts), has_aux=True)
    )


def _is_cheap(eqn: Eqn) -> bool:
    name = eqn.primitive.name
    if name == "convert_element_type":
        return is_inexact(avals_of(eqn.outvars)[0])
    if name == "jit":
        return all(map(_is_cheap, Graph.of(eqn.params["jaxpr"]).eqns))
    return name in _CHEAP


@_kept
def linearized(graph: Graph, active: Flags) -> Linearized:
    """As `pushed_forward`, but with all that does not depend on a tangent apart."""

    def jvp(f: Callable[..., object], xs: Arrays, ts: Arrays) -> _Triple:
        found, linear, outputs = jax.linearize(f, *xs, has_aux=True)
        return found, linear(*ts), outputs

    both, mask = _with_tangents(graph, active, jvp)
    inputs, outputs = len(graph.invars), len(graph.outvars)
    tangents, results = both.invars[inputs:], both.outvars[outputs:]
    reached, early, late = set(tangents), list[Eqn](), list[Eqn]()
    for eqn in both.eqns:
        is_late = not reached.isdisjoint(variables_in(eqn.invars))
        (late if is_late else early).append(eqn)
        reached.update(eqn.outvars if is_late else ())
    # What is cheap is computed again. Saved, a transposed weight would be a copy.
    cheap = [eqn for eqn in early if _is_cheap(eqn)]
    linear = passes.run(passes.AFTER_TRACE, Graph([], cheap + late, results))
    needed = Graph.computing(linear.eqns, results).invars
    residuals = [var for var in needed if var not in reached]
    saved = [*both.outvars[:outputs], *residuals]
    forward = passes.run(passes.AFTER_TRACE, Graph(both.invars[:inputs], early, saved))
    linear = Graph([*residuals, *tangents], linear.eqns, results)
    return Linearized(forward, linear, mask)


@_kept
def transposed(graph: Graph, linear: Flags, given: Flags) -> Derived:
    """From the other inputs and the `given` outputs' cotangents, to the `linear` ones'.

    The mask has a flag for each linear input.
    """
    avals, fixed = avals_of(graph.invars), [not flag for flag in linear]
    peek = Peek()

    def function(*args: jax.Array) -> Arrays:
        known = spread(fixed, args[: sum(fixed)])

        def of_linear(*values: jax.Array) -> Arrays:
            outputs = graph.evaluate(*spread(linear, peek.at(values), known))
            return chosen(given, outputs)

        backward = jax.linear_transpose(of_linear, *chosen(linear, avals))
        found = backward(list(args[sum(fixed) :]))
        return chosen(peek.mask, found)

    cotangents = [x.to_ct_aval() for x in chosen(given, avals_of(graph.outvars))]
    found = _traced(function, chosen(fixed, avals) + cotangents)
    return Derived(found, peek.mask)


def uses_axis(graph: Graph) -> bool:
    """Whether it has a collective, which `vmap` changes even with no batched input."""
    return any(map(is_axis_effect, graph.effects))


@_kept
def batched(
    graph: Graph, axis: Axis, avals: tuple[Aval, ...], axes: tuple[int | None, ...]
) -> Derived:
    """For inputs with these batch axes. An output that needs one has it first."""
    peek = Peek()

    def of_one(*inputs: jax.Array) -> tuple[Arrays, Arrays]:
        outputs = graph.evaluate(*inputs)
        peek.at(outputs)
        return chosen(peek.mask, outputs), chosen([not x for x in peek.mask], outputs)

    def function(*inputs: jax.Array) -> Arrays:
        mapped = jax.vmap(of_one, axes, (0, None), axis.name, axis.size, axis.spmd_name)
        found, others = mapped(*inputs)
        return spread(peek.mask, found, spread([not x for x in peek.mask], others))

    return Derived(_traced(function, list(avals)), peek.mask)


@functools.lru_cache(maxsize=256)
def addition(aval: Aval) -> Graph:
    return Graph.traced(lambda a, b: [jax.lax.add(a, b)], [aval, aval])
