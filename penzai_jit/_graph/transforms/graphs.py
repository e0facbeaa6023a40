"""The JVP, linearization, transpose and batched version of a single graph.

JAX does each transformation, and the resulting graph is cached. Zeros are never passed
around: a derived graph takes tangents only for the inputs flagged `active`, and returns
only those that are not known to be zero, with a mask to say which.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

import jax

from ..._base.aliases import Arrays, Aval, Eqn
from ..._base.context import current_context, is_debugging
from ..._base.internals import is_axis_effect
from ..._base.sequences import chosen, spread
from .. import passes, programs
from ..graph import Graph, avals_of, is_inexact, variables_in
from .masks import MaskRecorder

P = ParamSpec("P")
T = TypeVar("T")

Flags = tuple[bool, ...]
_JvpResult = tuple[object, Arrays, Arrays]  # Primals, tangents and `aux`, as `jax.jvp`.

# Primitives that the linear graph recomputes, so that their results need not be saved
# as residuals. Comparisons are left out on purpose: fused with other code, their
# operands could round differently, and the backward pass would disagree with the
# forward pass.
_CHEAP = frozenset(
    {"broadcast_in_dim", "concatenate", "iota", "reshape", "slice", "split", "squeeze"}
    | {"transpose", "add", "sub", "mul", "div", "neg", "integer_pow", "pow", "square"}
    | {"sqrt", "rsqrt", "exp", "logistic", "tanh", "sin", "cos", "select_n"}
    | {"copy", "stop_gradient"}
)


class Derived(NamedTuple):
    """A transformed graph, and a mask that says how to read its outputs."""

    graph: Graph
    mask: Flags  # Which outputs have a tangent or batch axis, or inputs a cotangent.


class Linearized(NamedTuple):
    """A JVP split in two, as by `jax.linearize`."""

    forward: Graph  # (*inputs) -> (*outputs, *residuals)
    linear: Graph  # (*residuals, *input tangents) -> (*output tangents)
    mask: Flags  # Which outputs have a tangent.


class Axis(NamedTuple):
    """The axis that a `vmap` maps over, in a form that can be part of a cache key."""

    name: Hashable
    size: int
    spmd_name: tuple[Hashable, ...] | None = None


def _cached(
    derive: Callable[Concatenate[Graph, P], T],
) -> Callable[Concatenate[Graph, P], T]:
    """Caches a transformation by its graph, positional arguments and JAX's settings."""

    @functools.wraps(derive)
    def find(graph: Graph, /, *args: P.args, **kwargs: P.kwargs) -> T:
        cache = programs.derived_from(graph)
        key = (derive, current_context(), *args)
        return cache.get(key) or cache.setdefault(key, derive(graph, *args, **kwargs))

    return find


def _traced(function: Callable[..., Arrays], avals: list[Aval]) -> Graph:
    return passes.run(passes.AFTER_TRACE, Graph.traced(function, avals))


@_cached
def prepared(graph: Graph) -> Graph:
    """The graph in the form in which it is best differentiated, for XLA."""
    if is_debugging():  # Each equation must keep the name of its layer.
        return graph
    return passes.run(passes.BEFORE_DERIVATIVE, graph)


def _with_tangents(
    graph: Graph, active: Flags, jvp: Callable[..., _JvpResult]
) -> Derived:
    """Traces the JVP of a graph, as computed by `jvp(f, primals, tangents)`."""
    avals = avals_of(graph.invars)
    recorder = MaskRecorder()

    def function(*args: jax.Array) -> Arrays:
        inputs = args[: len(avals)]
        in_tangents = args[len(avals) :]

        def of_active(*values: jax.Array) -> tuple[Arrays, Arrays]:
            """Returns the outputs that have a tangent, and all the outputs as `aux`."""
            outputs = graph.evaluate(*spread(active, values, inputs))
            recorder.observe(outputs)
            return chosen(recorder.mask, outputs), outputs

        _, out_tangents, outputs = jvp(of_active, chosen(active, inputs), in_tangents)
        return [*outputs, *out_tangents]

    tangent_avals = [aval.to_tangent_aval() for aval in chosen(active, avals)]
    jvp_graph = _traced(function, avals + tangent_avals)
    return Derived(jvp_graph, recorder.mask)


def _by_jvp(
    function: Callable[..., object], primals: Arrays, tangents: Arrays
) -> _JvpResult:
    return jax.jvp(function, primals, list(tangents), has_aux=True)


def _by_linearize(
    function: Callable[..., object], primals: Arrays, tangents: Arrays
) -> _JvpResult:
    results, linear, aux = jax.linearize(function, *primals, has_aux=True)
    return results, linear(*tangents), aux


@_cached
def pushed_forward(graph: Graph, active: Flags) -> Derived:
    """Returns the JVP, `(*inputs, *tangents) -> (*outputs, *output tangents)`."""
    return _with_tangents(graph, active, _by_jvp)


def _is_cheap(eqn: Eqn) -> bool:
    name = eqn.primitive.name
    if name == "convert_element_type":
        return is_inexact(avals_of(eqn.outvars)[0])
    if name == "jit":
        return all(map(_is_cheap, Graph.of(eqn.params["jaxpr"]).eqns))
    return name in _CHEAP


@_cached
def linearized(graph: Graph, active: Flags) -> Linearized:
    """Splits a graph's JVP into a forward graph and one that is linear in the tangents.

    The equations that depend on a tangent go to the linear graph. The other values that
    those read are the residuals, which the forward graph returns after its outputs.
    """
    jvp_graph, mask = _with_tangents(graph, active, _by_linearize)
    inputs = jvp_graph.invars[: len(graph.invars)]
    in_tangents = jvp_graph.invars[len(graph.invars) :]
    outputs = jvp_graph.outvars[: len(graph.outvars)]
    out_tangents = jvp_graph.outvars[len(graph.outvars) :]

    tangent_vars = set(in_tangents)
    primal_eqns: list[Eqn] = []
    tangent_eqns: list[Eqn] = []
    for eqn in jvp_graph.eqns:
        if tangent_vars.isdisjoint(variables_in(eqn.invars)):
            primal_eqns.append(eqn)
        else:
            tangent_eqns.append(eqn)
            tangent_vars.update(eqn.outvars)

    # The linear graph recomputes cheap values, and dead-code removal drops those that
    # it does not need. Otherwise a transposed weight, say, would be saved as a
    # residual, which is a full copy of it.
    cheap = [eqn for eqn in primal_eqns if _is_cheap(eqn)]
    candidates = Graph([], cheap + tangent_eqns, out_tangents)
    linear_eqns = passes.run(passes.AFTER_TRACE, candidates).eqns
    needed = Graph.computing(linear_eqns, out_tangents).invars
    residuals = [var for var in needed if var not in tangent_vars]
    forward = Graph(inputs, primal_eqns, [*outputs, *residuals])
    return Linearized(
        forward=passes.run(passes.AFTER_TRACE, forward),
        linear=Graph([*residuals, *in_tangents], linear_eqns, out_tangents),
        mask=mask,
    )


@_cached
def transposed(graph: Graph, linear: Flags, has_cotangent: Flags) -> Derived:
    """Returns the transpose of a graph that is linear in some of its inputs.

    Args:
        graph: The graph to transpose.
        linear: For each input, whether the graph is linear in it.
        has_cotangent: For each output, whether its cotangent is nonzero.

    Returns:
        A graph `(*nonlinear inputs, *output cotangents) -> (*input cotangents)`, and a
        mask that says which of the linear inputs get a cotangent.
    """
    avals = avals_of(graph.invars)
    nonlinear = [not flag for flag in linear]
    recorder = MaskRecorder()

    def function(*args: jax.Array) -> Arrays:
        known = spread(nonlinear, args[: sum(nonlinear)])

        def of_linear(*values: jax.Array) -> Arrays:
            outputs = graph.evaluate(*spread(linear, recorder.observe(values), known))
            return chosen(has_cotangent, outputs)

        backward = jax.linear_transpose(of_linear, *chosen(linear, avals))
        input_cotangents = backward(list(args[sum(nonlinear) :]))
        return chosen(recorder.mask, input_cotangents)

    out_avals = chosen(has_cotangent, avals_of(graph.outvars))
    cotangent_avals = [aval.to_ct_aval() for aval in out_avals]
    transpose = _traced(function, chosen(nonlinear, avals) + cotangent_avals)
    return Derived(transpose, recorder.mask)


def uses_axis(graph: Graph) -> bool:
    """Whether the graph uses a named axis, as `psum` and `axis_index` do.

    `vmap` must transform such a graph even if none of its inputs is batched.
    """
    return any(map(is_axis_effect, graph.effects))


@_cached
def batched(
    graph: Graph, axis: Axis, avals: tuple[Aval, ...], axes: tuple[int | None, ...]
) -> Derived:
    """Returns the graph under `vmap`, for inputs of types `avals` batched along `axes`.

    The mask says which outputs are batched, always along axis 0. The others are not
    broadcast.
    """
    recorder = MaskRecorder()

    def of_one(*inputs: jax.Array) -> tuple[Arrays, Arrays]:
        outputs = graph.evaluate(*inputs)
        recorder.observe(outputs)
        is_unbatched = [not x for x in recorder.mask]
        return chosen(recorder.mask, outputs), chosen(is_unbatched, outputs)

    def function(*inputs: jax.Array) -> Arrays:
        mapped = jax.vmap(
            of_one,
            in_axes=axes,
            out_axes=(0, None),
            axis_name=axis.name,
            axis_size=axis.size,
            spmd_axis_name=axis.spmd_name,
        )
        with_axis, without_axis = mapped(*inputs)
        is_unbatched = [not x for x in recorder.mask]
        return spread(recorder.mask, with_axis, spread(is_unbatched, without_axis))

    batched_graph = _traced(function, list(avals))
    return Derived(batched_graph, recorder.mask)


@functools.lru_cache(maxsize=256)
def addition(aval: Aval) -> Graph:
    """Returns the graph of `a + b`, for summing two cotangents of type `aval`."""
    return Graph.traced(lambda a, b: [jax.lax.add(a, b)], [aval, aval])
