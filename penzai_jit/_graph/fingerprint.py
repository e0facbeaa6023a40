"""Keys a graph by what it computes, whatever code it was traced from."""

import dataclasses
import functools
import types
import weakref
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.extend import core as jex_core

from .._signature import code
from .._signature.stamps import Buffer, Identity, Interned, intern
from .._tree.specs import atom
from . import scalars
from .graph import HOST_CALL, Graph, is_jaxpr

# A compiled program only ever runs forward. Transformations use the trace it came from,
# which is not shared this way, so rules and names need not tell programs apart.
_IGNORED_PARAMS = {
    "jit": {"name"},
    "custom_jvp_call": {"jvp_jaxpr_fun"},
    "custom_vjp_call": {"fwd_jaxpr_thunk", "bwd", "out_trees"},
    "remat2": {"policy"},
}
_PLACING = frozenset({"device_put", "sharding_constraint", "shard_map", "reshard"})
_MAX_WRAPPERS = 6


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """Two graphs compute the same thing if `shape` and `constants` are both equal.

    Attributes:
        shape: Everything but the scalar constants that could be made inputs.
        constants: Those scalars.
        size: The number of equations, inner ones included.
        places_data: Whether the graph itself says where results go.
        calls_host: Whether it calls another library.
    """

    shape: Interned
    constants: tuple[scalars.Constant, ...]
    size: int
    places_data: bool
    calls_host: bool


_of_jaxpr: "weakref.WeakKeyDictionary[Any, Fingerprint]" = weakref.WeakKeyDictionary()


def _inner_fingerprint(jaxpr: Any) -> Fingerprint:
    found = _of_jaxpr.get(jaxpr)
    if found is None:
        found = _of_jaxpr[jaxpr] = fingerprint(Graph.of(jaxpr))
    return found


def fingerprint(graph: Graph) -> Fingerprint:
    numbers = {var: number for number, var in enumerate(graph.invars)}
    constants: list[scalars.Constant] = []
    size, places_data, calls_host = len(graph.eqns), False, False

    def operand(item: Any) -> Hashable:
        if not isinstance(item, jex_core.Literal):
            return numbers[item]
        if scalars.is_liftable(item):
            constants.append(scalars.constant_of(item))
            return item.aval
        return item.aval, _value(item.val)

    lines: list[Hashable] = [tuple([var.aval for var in graph.invars])]
    for eqn in graph.eqns:
        operands = tuple(map(operand, eqn.invars))
        lifted = scalars.inner_jaxprs(eqn)
        for jaxpr in lifted:
            constants += _inner_fingerprint(jaxpr).constants
        for inner in map(_inner_fingerprint, jex_core.jaxprs_in_params(eqn.params)):
            size += inner.size
            places_data |= inner.places_data
            calls_host |= inner.calls_host
        calls_host |= eqn.primitive.name == HOST_CALL
        places_data |= eqn.primitive.name in _PLACING
        ignored = _IGNORED_PARAMS.get(eqn.primitive.name, ())
        params = [
            (name, _value(value, lifted=bool(lifted)))
            for name, value in eqn.params.items()
            if name not in ignored
        ]
        if eqn.primitive.name == HOST_CALL:
            params = [("call", eqn.params["call"].token)]
        for var in eqn.outvars:
            numbers[var] = len(numbers)
        results = tuple([var.aval for var in eqn.outvars])
        lines.append((eqn.primitive, operands, tuple(params), results, eqn.ctx))
    lines.append(tuple(map(operand, graph.outvars)))
    shape = intern(tuple(lines))
    return Fingerprint(shape, tuple(constants), size, places_data, calls_host)


def _value(value: Any, lifted: bool = False, depth: int = 0) -> Any:
    """The token of a parameter or constant. When in doubt, its identity."""
    if token := atom(value):
        return token
    cls = type(value)
    if isinstance(value, (tuple, list)):
        return cls, tuple([_value(item, lifted, depth) for item in value])
    if is_jaxpr(value):
        inner = _inner_fingerprint(value)
        consts = _value(list(getattr(value, "consts", ())))
        return inner.shape, None if lifted else inner.constants, consts
    if isinstance(value, jax.Array):
        return Identity(value)
    if isinstance(value, (np.ndarray, np.generic, float, complex)):
        return Buffer.of(value)
    if callable(value) and not isinstance(value, type):
        return _callable(value, depth + 1)
    try:
        hash(value)
    except TypeError:
        return Identity(value)
    if code.is_user_class(cls):  # Its `==` might ignore something that matters.
        return Identity(value)
    return cls, value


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
