"""How an XLA program hands its arrays to a host call, and gets the results."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback
from jax.extend import core as jex_core
from jax.interpreters import mlir

from .._base.aliases import Args, Arrays, Aval, Avals, Effects
from .._base.internals import Destination
from .._tree.flatten import is_key
from .._xla import failures, tickets
from . import libraries
from .effects import Lowered
from .libraries.base import (
    Function,
    Library,
    Stored,
    explaining_lack_of_memory,
    plain_dtype,
)


class _GpuContext(Protocol):
    """What `buffer_callback` tells a callback about the program that calls it."""

    stream: int


class _GpuBuffer(Protocol):
    """An operand or a result of a `buffer_callback`, in XLA's memory."""

    dtype: np.dtype

    def __dlpack_device__(self) -> tuple[int, int]: ...


@dataclasses.dataclass(eq=False)
class Bridge:
    """A JAX function that runs `function` on `lib`'s arrays, by the best route."""

    lib: Library
    function: Function
    out_avals: Avals
    effects: Effects
    destination: Destination
    pullback_store: (
        tickets.PullbackStore | None
    )  # For those that `function` keeps, if it may.

    def __call__(self, *args: jax.Array) -> Arrays:
        self._dtypes = [x.dtype for x in args]
        self._types = tuple(map(_plain_type, self.out_avals))
        route = self._by_buffers
        if self.destination.device_count > 1:
            route = self._by_gathering
        elif not self.destination.is_cpu and self.lib.gpu is None:
            route = self._by_copies
        operands = list(map(_as_plain, args))
        if self.destination.is_cpu:
            results = route(*operands)
        else:
            # XLA would fuse a copy of the call with a slice next to it. It keeps the
            # original too if that has an effect, so a hook would run twice.
            barrier = jax.lax.optimization_barrier
            results = barrier(route(*barrier(operands)))
        return list(map(_as_typed, results, self.out_avals))

    def _by_buffers(self, *args: jax.Array) -> Arrays:
        """Works on XLA's own buffers, without copies."""
        lib = self.lib

        def on_host(_: object, outputs: Arrays, *inputs: object) -> None:
            with failures.numbered():
                for output, x in zip(outputs, self._on_host(inputs), strict=True):
                    np.asarray(output)[...] = x

        def on_gpu(
            context: _GpuContext, outputs: Sequence[_GpuBuffer], *inputs: _GpuBuffer
        ) -> None:
            with failures.numbered():
                # The program may be on another GPU than the library.
                buffers = [*outputs, *inputs]
                gpu = buffers[0].__dlpack_device__()[1] if buffers else lib.gpu
                near = libraries.get(lib.name, gpu)

                def view(buffer: _GpuBuffer) -> Stored:
                    dtype = np.dtype(buffer.dtype)
                    return near.stored(near.xp.from_dlpack(buffer), dtype)

                lib.wait()  # For constants and weights that its own stream is making.
                with near.selected(), near.on_stream(context.stream):
                    operands = [
                        lib.adopt(view(x), near, np.dtype(x.dtype)) for x in inputs
                    ]
                    results = self._run(operands)
                    for output, x in zip(outputs, results, strict=True):
                        view(output)[...] = near.adopt(x, lib, np.dtype(output.dtype))
                    near.wait()

        callback = on_host if self.destination.is_cpu else on_gpu
        has_effects = bool(self.effects)
        call = buffer_callback(callback, self._types, has_side_effect=has_effects)
        return call(*args)

    def _by_copies(self, *args: jax.Array) -> Arrays:
        """Has XLA copy an accelerator's arrays to the host and back."""
        return _copying_p.bind(*args, bridge=self)

    def _by_gathering(self, *args: jax.Array) -> Arrays:
        """Makes one call for all devices, which only JAX's callbacks can arrange."""
        call: Callable[..., Arrays] = io_callback if self.effects else jax.pure_callback
        # Without the barrier a result would stay on the first device, outside the mesh.
        return jax.lax.optimization_barrier(call(self._on_copies, self._types, *args))

    def _on_copies(self, *inputs: object) -> tuple[np.ndarray, ...]:
        with failures.numbered():
            return tuple(map(np.array, self._on_host(inputs)))

    def _on_host(self, inputs: Args) -> list[np.ndarray]:
        results = self._run([self.lib.from_numpy(np.asarray(x)) for x in inputs])
        return list(map(self.lib.to_numpy, results, [x.dtype for x in self._types]))

    def _run(self, arrays: Iterable[Stored]) -> list[Stored]:
        lib = self.lib
        if self.pullback_store:
            self.pullback_store.make_room()
        with explaining_lack_of_memory(), lib.running():
            results = self.function(*map(lib.stored, arrays, self._dtypes))
        if self.pullback_store:
            self.pullback_store.add(results)
        triples = zip(results, self.out_avals, self._types, strict=True)
        return [
            lib.stored(lib.exposed(x, aval.dtype), plain.dtype)
            for x, aval, plain in triples
        ]


# A callback takes only NumPy's dtypes, which keys and `float0` are not.


def _plain_type(aval: Aval) -> Aval:
    if is_key(aval.dtype):
        return Aval((*aval.shape, 2), np.uint32)
    return Aval(aval.shape, plain_dtype(aval.dtype))


def _as_plain(x: jax.Array) -> Any:
    if x.dtype == jax.dtypes.float0:
        return np.zeros(x.shape, bool)
    return jax.random.key_data(x) if is_key(x.dtype) else x


def _as_typed(x: jax.Array, aval: Aval) -> Any:
    if aval.dtype == jax.dtypes.float0:
        return np.zeros(aval.shape, aval.dtype)
    return jax.random.wrap_key_data(x, impl="threefry2x32") if is_key(aval.dtype) else x


def _lower_copying(ctx: Any, *operands: mlir.ir.Value, bridge: Bridge) -> Lowered:
    # `jax.pure_callback` would hand the arrays to JAX again, and then can deadlock.
    results, *_ = mlir.emit_python_callback(
        ctx,
        bridge._on_copies,
        token=None,
        operands=list(operands),
        operand_avals=ctx.avals_in,
        result_avals=ctx.avals_out,
        has_side_effect=bool(bridge.effects),
    )
    return results


_copying_p = jex_core.Primitive("penzai_jit_copying_callback")
_copying_p.multiple_results = True
_copying_p.def_effectful_abstract_eval(
    lambda *_, bridge: ([*bridge._types], bridge.effects)
)
mlir.register_lowering(_copying_p, _lower_copying, cacheable=False)
