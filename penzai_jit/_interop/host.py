"""The one way in which a JAX program calls another library: a primitive of our own.

A primitive, unlike a `custom_vjp`, can be batched and differentiated any number of
times in any order, and another backend can recognise it and make the call directly.
"""

import abc
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback
from jax.extend import core as jex_core
from jax.interpreters import ad, batching, mlir

from .._base.internals import destination_of
from .._base.sequences import spread
from .._graph.graph import HOST_CALL, Graph
from .._tree.flatten import is_key
from .._xla import failures
from .libraries.base import Array, Library, plain_dtype

Arrays = Sequence[Any]
Function = Callable[..., Sequence[Array]]


class HostCall(abc.ABC):
    """Work for another library, from flat arrays to flat arrays.

    Attributes:
        title: Names the layer in errors.
        library: Where it runs when JAX calls it.
        out_avals: The types of its results.
        effects: JAX's effects. A call that has one is never skipped.
        graph: What it computes, if that is known.
    """

    title: str
    library: Library
    out_avals: Sequence[Any]
    effects: frozenset[Any] = frozenset()
    graph: Graph | None = None

    @abc.abstractmethod
    def function(self, lib: Library) -> Function:
        """The work as a function of stored arrays. This raises if it cannot be done."""

    def follows(self, lib: Library) -> bool:
        """Whether `function` takes `lib`, as it does `library`."""
        return lib is self.library

    @abc.abstractmethod
    def jvp(self, primals: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        """The results and their tangents. None stands for a zero tangent."""

    def transpose(self, cotangents: Arrays, operands: Arrays) -> Arrays:
        """The cotangents of those operands that are None, in which it is linear."""
        raise NotImplementedError(f"{self.title} is not known to be linear.")

    @abc.abstractmethod
    def batch(
        self, axis: Any, operands: Arrays, dims: Sequence[int | None]
    ) -> tuple[Arrays, Sequence[int | None]]:
        """The results for a batch of operands, and their batch axes."""

    @property
    def key(self) -> Hashable:
        """Equal for calls that give the same results. Derivatives may still differ."""
        return self

    def bind(self, *operands: Any) -> list[Any]:
        """Makes the call from JAX, traced or not."""
        return _host_call_p.bind(*operands, call=self)

    def __repr__(self) -> str:
        return self.title


@functools.cache
def keep_alive() -> frozenset[Any]:
    """An effect that JAX allows under every transformation."""
    with jax.core.eval_context():
        traced = jax.make_jaxpr(lambda: jax.debug.callback(lambda: None))()
    return frozenset(traced.effects)


def is_inexact(aval: Any) -> bool:
    return jax.dtypes.issubdtype(aval.dtype, np.inexact)


def device_of(arrays: Arrays) -> Any:
    """Where results belong: with the first array that was put on one device."""
    for x in arrays:
        if getattr(x, "committed", False) and len(devices := x.devices()) == 1:
            return next(iter(devices))
    return None


def _run_now(*operands: Any, call: HostCall) -> list[Any]:
    lib, device = call.library, device_of(operands)
    function = call.function(lib)
    arrays = [x if hasattr(x, "dtype") else jnp.asarray(x) for x in operands]
    with lib.running():
        results = function(*map(lib.from_jax, arrays))
    pairs = zip(results, call.out_avals, strict=True)
    return [lib.to_jax(x, aval, device) for x, aval in pairs]


def _jvp(primals: Arrays, tangents: Arrays, *, call: HostCall) -> tuple[Arrays, Arrays]:
    given = [
        None if type(tangent) is ad.Zero or not is_inexact(jax.typeof(x)) else tangent
        for x, tangent in zip(primals, tangents, strict=True)
    ]
    if any(x is not None for x in given) and any(map(is_inexact, call.out_avals)):
        results, found = call.jvp(primals, given)
    else:
        results, found = call.bind(*primals), [None] * len(call.out_avals)
    return results, [
        ad.Zero(aval.to_tangent_aval()) if tangent is None else tangent
        for tangent, aval in zip(found, call.out_avals, strict=True)
    ]


def _transpose(cotangents: Arrays, *operands: Any, call: HostCall) -> Arrays:
    is_linear = list(map(ad.is_undefined_primal, operands))
    known = [
        None if linear else x for x, linear in zip(operands, is_linear, strict=True)
    ]
    found = call.transpose(list(map(ad.instantiate_zeros, cotangents)), known)
    return spread(is_linear, found)


def _batch(axis: Any, operands: Arrays, dims: Sequence[Any], *, call: HostCall) -> Any:
    return call.batch(axis, operands, dims)


def _lower(ctx: Any, *operands: Any, call: HostCall) -> Any:
    destination = destination_of(ctx)
    if destination.is_export:
        raise NotImplementedError(
            f"{call.title} cannot be exported with `jax.export`: it calls "
            f"{call.library.name} in this process.\nExport a model without that layer."
        )
    lib = call.library
    function, in_avals = call.function(lib), ctx.avals_in
    on_cpu = destination.is_cpu
    route = _by_buffers if on_cpu or lib.gpu is not None else _by_copies
    if destination.device_count > 1:
        route = _by_gathering

    def run(*arrays: Array) -> list[Array]:
        given = zip(arrays, in_avals, strict=True)
        with lib.running():
            results = function(*(lib.stored(x, aval.dtype) for x, aval in given))
        return [
            lib.stored(lib.exposed(x, aval.dtype), _plain(aval).dtype)
            for x, aval in zip(results, call.out_avals, strict=True)
        ]

    def staged(*args: Any) -> list[Any]:
        types = list(map(_plain, call.out_avals))
        results = route(call, run, types, list(map(_as_plain, args)), on_cpu)
        return list(map(_as_typed, results, call.out_avals))

    return mlir.lower_fun(staged, multiple_results=True)(ctx, *operands)


# A callback takes only NumPy's dtypes, which keys and `float0` are not.


def _plain(aval: Any) -> Any:
    if is_key(aval.dtype):
        return jax.core.ShapedArray((*aval.shape, 2), np.uint32)
    return jax.core.ShapedArray(aval.shape, plain_dtype(aval.dtype))


def _as_plain(x: Any) -> Any:
    if x.dtype == jax.dtypes.float0:
        return np.zeros(x.shape, bool)
    return jax.random.key_data(x) if is_key(x.dtype) else x


def _as_typed(x: Any, aval: Any) -> Any:
    if aval.dtype == jax.dtypes.float0:
        return np.zeros(aval.shape, aval.dtype)
    return jax.random.wrap_key_data(x, impl="threefry2x32") if is_key(aval.dtype) else x


def _by_buffers(
    call: HostCall, run: Function, types: Arrays, args: Arrays, on_cpu: bool
) -> Arrays:
    """Works on XLA's own buffers. `buffer_callback` is experimental, so only here."""
    lib = call.library

    def on_host(_: Any, outputs: Arrays, *inputs: Any) -> None:
        with failures.ticketed():
            results = run(*(lib.from_numpy(np.asarray(x)) for x in inputs))
            for output, x, aval in zip(outputs, results, types, strict=True):
                np.asarray(output)[...] = lib.to_numpy(x, aval.dtype)

    def on_gpu(context: Any, outputs: Arrays, *inputs: Any) -> None:
        with failures.ticketed(), lib.on_stream(context.stream):
            results = run(*map(view, inputs))
            for output, x in zip(outputs, results, strict=True):
                view(output)[...] = x

    def view(buffer: Any) -> Array:
        return lib.stored(lib.xp.from_dlpack(buffer), np.dtype(buffer.dtype))

    callback = on_host if on_cpu else on_gpu
    return buffer_callback(callback, types, has_side_effect=bool(call.effects))(*args)


def _by_copies(
    call: HostCall, run: Function, types: Arrays, args: Arrays, on_cpu: bool
) -> Arrays:
    """Has XLA copy an accelerator's arrays to the host and back."""
    function = functools.partial(_on_copies, call.library, run, types)
    return _copying_p.bind(
        *args, function=function, types=tuple(types), kept=call.effects
    )


def _by_gathering(
    call: HostCall, run: Function, types: Arrays, args: Arrays, on_cpu: bool
) -> Arrays:
    """Makes one call for all devices, which only JAX's own callbacks can arrange."""
    callback: Any = io_callback if call.effects else jax.pure_callback
    function = functools.partial(_on_copies, call.library, run, types)
    # Without the barrier a result would stay on the first device, outside the mesh.
    return jax.lax.optimization_barrier(callback(function, tuple(types), *args))


def _on_copies(lib: Library, run: Function, types: Arrays, *inputs: Any) -> Arrays:
    with failures.ticketed():
        results = run(*(lib.from_numpy(np.asarray(x)) for x in inputs))
        pairs = zip(results, types, strict=True)
        return tuple(np.array(lib.to_numpy(x, aval.dtype)) for x, aval in pairs)


def _lower_copying(ctx: Any, *operands: Any, function: Any, **params: Any) -> Any:
    # `jax.pure_callback` would hand the arrays to JAX again, and then can deadlock.
    return mlir.emit_python_callback(
        ctx,
        function,
        None,
        list(operands),
        ctx.avals_in,
        ctx.avals_out,
        has_side_effect=bool(params["kept"]),
    )[0]


_host_call_p = jex_core.Primitive(HOST_CALL)
_host_call_p.multiple_results = True
_host_call_p.def_impl(_run_now)
_host_call_p.def_effectful_abstract_eval(
    lambda *_, call: (list(call.out_avals), call.effects)
)
ad.primitive_jvps[_host_call_p] = _jvp
ad.primitive_transposes[_host_call_p] = _transpose
batching.fancy_primitive_batchers[_host_call_p] = _batch
mlir.register_lowering(_host_call_p, _lower, cacheable=False)

_copying_p = jex_core.Primitive("penzai_jit_copying_callback")
_copying_p.multiple_results = True
_copying_p.def_effectful_abstract_eval(
    lambda *_, function, types, kept: (list(types), kept)
)
mlir.register_lowering(_copying_p, _lower_copying, cacheable=False)
