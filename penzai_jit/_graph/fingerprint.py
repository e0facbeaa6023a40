"""A cache key for what a graph computes, whatever code it was traced from.

Graphs with equal fingerprints share an executable. A jaxpr's text would not do as that
key, because it omits the values of constants and the identity of callbacks.
"""

import contextlib
import dataclasses
import functools
import types
from collections.abc import Hashable
from typing import NamedTuple

import jax
import numpy as np
from jax.extend import core as jex_core

from .._base.aliases import Jaxpr, Operand
from .._base.caches import per_object
from .._signature import code, reach
from .._signature.stamps import Buffer, Identity, Interned, intern
from .._tree.specs import atom
from .graph import HOST_CALL, Graph, consts_of
from .scalars import Scalar, open_graphs, scalar_of

# Parameters that do not affect the forward computation. An executable is never
# differentiated: transformations start from the graph, which keeps its own rules. JAX
# wraps the rules anew in each trace, so keying by them would prevent all sharing.
_IGNORED_PARAMS = {
    "jit": {"name"},
    "custom_jvp_call": {"jvp_jaxpr_fun"},
    "custom_vjp_call": {"fwd_jaxpr_thunk", "bwd", "out_trees"},
    "remat2": {"policy"},
}
_MAX_WRAPPERS = 6  # How many nested wrappers of a callback are looked through.


class Fingerprint(NamedTuple):
    """A key that is equal only for graphs that compute the same thing.

    The scalar constants are listed separately. `x * 2.0` and `x * 3.0` have the same
    `form`, so they can share an executable that takes the factor as an input.
    """

    form: Interned  # The equations and their types, without the values of `scalars`.
    scalars: tuple[Scalar, ...]  # The scalar literals that could become inputs.


@per_object
def fingerprint(graph: Graph) -> Fingerprint:
    """Returns a graph's fingerprint, which is computed once for each graph."""
    # Variables are keyed by the order of their definition, which equal graphs share.
    numbers = {var: number for number, var in enumerate(graph.invars)}
    scalars: list[Scalar] = []

    def operand_key(item: Operand) -> Hashable:
        if not isinstance(item, jex_core.Literal):
            return numbers[item]
        if scalar := scalar_of(item):
            scalars.append(scalar)
            return item.aval
        return item.aval, _value_key(item.val)

    lines: list[Hashable] = [tuple([var.aval for var in graph.invars])]
    for eqn in graph.eqns:
        operands = tuple(map(operand_key, eqn.invars))
        inner_graphs = open_graphs(eqn)
        for inner in inner_graphs:
            scalars += fingerprint(inner).scalars
        ignored = _IGNORED_PARAMS.get(eqn.primitive.name, ())
        params = [
            (name, _value_key(value, omit_scalars=bool(inner_graphs)))
            for name, value in eqn.params.items()
            if name not in ignored
        ]
        if eqn.primitive.name == HOST_CALL:
            params = [("call", eqn.params["call"].key)]
        for var in eqn.outvars:
            numbers[var] = len(numbers)
        results = tuple([var.aval for var in eqn.outvars])
        lines.append((eqn.primitive, operands, tuple(params), results, eqn.ctx))
    lines.append(tuple(map(operand_key, graph.outvars)))
    return Fingerprint(intern(tuple(lines)), tuple(scalars))


def _value_key(
    value: object, *, omit_scalars: bool = False, depth: int = 0
) -> Hashable:
    """Returns a hashable key for an equation's parameter or a constant.

    A value that cannot safely be compared by content is keyed by identity, which at
    worst costs a compile. `omit_scalars` leaves the scalars out of a nested jaxpr's
    key, for a caller that has already listed them among its own.
    """
    if simple := atom(value):
        return simple
    cls: type = type(value)
    if isinstance(value, (tuple, list)):
        keys = [
            _value_key(item, omit_scalars=omit_scalars, depth=depth) for item in value
        ]
        return cls, tuple(keys)
    if isinstance(value, Jaxpr):
        form, scalars = fingerprint(Graph.of(value))
        return (
            form,
            None if omit_scalars else scalars,
            _value_key(list(consts_of(value))),
        )
    if isinstance(value, jax.Array):
        return Identity(value)
    if isinstance(value, (np.ndarray, np.generic, float, complex)):
        return Buffer.of(value)
    if callable(value) and not isinstance(value, type):
        return _callable_key(value, depth + 1)
    with contextlib.suppress(TypeError):
        hash(value)
        if not code.is_user_class(cls):  # Its `==` might ignore something that matters.
            return cls, value
    return Identity(value)


def _callable_key(function: object, depth: int) -> Hashable:
    """Returns a hashable key for a callback or other callable parameter.

    JAX wraps a callback in new closures and dataclasses in each trace, and Python makes
    a new bound method on each access. Keyed by identity, those would never match. So
    they are keyed by their contents, down to the user's own function.
    """
    cls: type = type(function)
    if type(function) is types.MethodType:
        return Identity(function.__func__), Identity(function.__self__)
    if type(function) is types.BuiltinMethodType and function.__self__ is not None:
        return function.__qualname__, Identity(function.__self__)
    if depth > _MAX_WRAPPERS:
        return Identity(function)
    if cls is functools.partial:
        held = reach.references(function)
        if all(map(atom, held.arguments())):
            parts = [*held.callees, held.args, list(held.kwargs.items())]
            return _value_key(parts, depth=depth)
    elif type(function) is types.FunctionType:
        if code.package_of(function.__globals__.get("__name__")) == "jax":
            held = reach.references(function)
            closure = [
                list(value.items()) if type(value) is dict else value
                for value in held.cells.values()
            ]
            parts = [closure, held.arguments()]
            return Identity(function.__code__), _value_key(parts, depth=depth)
    elif dataclasses.is_dataclass(cls) and code.package_of(cls.__module__) == "jax":
        return cls, _value_key(reach.references(function).fields, depth=depth)
    return Identity(function)
