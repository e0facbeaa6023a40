"""Keys a graph by what it computes, whatever code it was traced from."""

import contextlib
import dataclasses
import functools
import types
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core as jex_core

from .._base.aliases import Jaxpr, Operand
from .._base.caches import per_object
from .._signature import code
from .._signature.stamps import Buffer, Identity, Interned, intern
from .._tree.specs import atom
from .graph import HOST_CALL, Graph, consts_of
from .scalars import Scalar, open_graphs, scalar_of

# A compiled program only ever runs forward. Transformations use the trace it came from,
# which is not shared this way, so rules and names need not tell programs apart.
_IGNORED_PARAMS = {
    "jit": {"name"},
    "custom_jvp_call": {"jvp_jaxpr_fun"},
    "custom_vjp_call": {"fwd_jaxpr_thunk", "bwd", "out_trees"},
    "remat2": {"policy"},
}
_MAX_WRAPPERS = 6


class Fingerprint(NamedTuple):
    """Equal for graphs that compute the same thing."""

    form: Interned  # Everything but the scalars.
    scalars: tuple[Scalar, ...]  # The constants that could be made inputs.


@per_object
def fingerprint(graph: Graph) -> Fingerprint:
    numbers = {var: number for number, var in enumerate(graph.invars)}
    scalars: list[Scalar] = []

    def operand(item: Operand) -> Hashable:
        if not isinstance(item, jex_core.Literal):
            return numbers[item]
        if scalar := scalar_of(item):
            scalars.append(scalar)
            return item.aval
        return item.aval, _value(item.val)

    lines: list[Hashable] = [tuple([var.aval for var in graph.invars])]
    for eqn in graph.eqns:
        operands = tuple(map(operand, eqn.invars))
        opened = open_graphs(eqn)
        for inner in opened:
            scalars += fingerprint(inner).scalars
        ignored = _IGNORED_PARAMS.get(eqn.primitive.name, ())
        params = [
            (name, _value(value, is_open=bool(opened)))
            for name, value in eqn.params.items()
            if name not in ignored
        ]
        if eqn.primitive.name == HOST_CALL:
            params = [("call", eqn.params["call"].key)]
        for var in eqn.outvars:
            numbers[var] = len(numbers)
        results = tuple([var.aval for var in eqn.outvars])
        lines.append((eqn.primitive, operands, tuple(params), results, eqn.ctx))
    lines.append(tuple(map(operand, graph.outvars)))
    return Fingerprint(intern(tuple(lines)), tuple(scalars))


def _value(value: object, is_open: bool = False, depth: int = 0) -> Hashable:
    """The key of a parameter or constant. When in doubt, its identity."""
    if simple := atom(value):
        return simple
    cls: Any = type(value)
    if isinstance(value, (tuple, list)):
        return cls, tuple([_value(item, is_open, depth) for item in value])
    if isinstance(value, Jaxpr):
        form, scalars = fingerprint(Graph.of(value))
        return form, None if is_open else scalars, _value(list(consts_of(value)))
    if isinstance(value, jax.Array):
        return Identity(value)
    if isinstance(value, (np.ndarray, np.generic, float, complex)):
        return Buffer.of(value)
    if callable(value) and not isinstance(value, type):
        return _callable(value, depth + 1)
    with contextlib.suppress(TypeError):
        hash(value)
        if not code.is_user_class(cls):  # Its `==` might ignore something that matters.
            return cls, value
    return Identity(value)


def _callable(function: Any, depth: int) -> Hashable:
    """JAX wraps a callback anew in each trace, so its wrappers are looked through."""
    cls = type(function)
    if cls is types.MethodType:
        return Identity(function.__func__), Identity(function.__self__)
    if cls is types.BuiltinMethodType and function.__self__ is not None:
        return function.__qualname__, Identity(function.__self__)
    if depth > _MAX_WRAPPERS:
        return Identity(function)
    if cls is functools.partial:
        parts = [function.func, function.args, list(function.keywords.items())]
        is_plain = all(map(atom, [*function.args, *function.keywords.values()]))
        return _value(parts, depth=depth) if is_plain else Identity(function)
    if cls is types.FunctionType:
        if code.package_of(function.__globals__.get("__name__")) == "jax":
            contents = code.cell_contents(function)
            contents = [list(c.items()) if type(c) is dict else c for c in contents]
            parts = [contents, function.__defaults__]
            return Identity(function.__code__), _value(parts, depth=depth)
    elif dataclasses.is_dataclass(cls) and code.package_of(cls.__module__) == "jax":
        fields = [getattr(function, field.name) for field in dataclasses.fields(cls)]
        return cls, _value(fields, depth=depth)
    return Identity(function)
