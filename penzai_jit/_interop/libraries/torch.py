"""PyTorch on one device."""

import concurrent.futures
import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from ..._base.threads import PerThread
from ..._tree.flatten import is_key
from . import torch_linalg
from .base import Array, Axes, Library, T, UnsupportedError, is_extension, plain_dtype

_NAMES = (
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float8_e4m3fn float8_e5m2 "
    "bfloat16 float16 float32 float64 complex64 complex128"
)
TORCH_DTYPES = {jnp.dtype(name): getattr(torch, name) for name in _NAMES.split()}
NUMPY_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32}
_SIGNED[torch.uint64] = torch.int64

_REDUCTIONS = {"mul": "prod", "min": "amin", "max": "amax"}
_SHORTCUTS = {
    "rsqrt": torch.rsqrt,
    "logistic": torch.sigmoid,
    "conj": torch.conj_physical,
    "conv1d": torch.nn.functional.conv1d,
    "conv2d": torch.nn.functional.conv2d,
    "conv3d": torch.nn.functional.conv3d,
}


def resolve_device(device: Any) -> Any:
    """A device with its index. None means the one where JAX puts arrays."""
    if device is None:
        on_gpu = jax.default_backend() == "gpu" and torch.cuda.is_available()
        device = "cuda" if on_gpu else "cpu"
    try:
        device = torch.device(device)
        if device.type == "cpu":
            return torch.device("cpu")
        return torch.empty(0, device=device).device if device.index is None else device
    except (RuntimeError, TypeError, AssertionError) as error:
        raise ValueError(
            f"torch cannot use the device {device!r}: {error}\n"
            'Pass one that it has, such as "cpu", or leave `device` out.'
        ) from None


class _Writable:
    """Hides that an array is read-only. torch would warn, and we never write to it."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array
        interface = array.__array_interface__
        self.__array_interface__ = interface | {"data": (interface["data"][0], False)}


class Codec:
    """`stored` and `exposed` for one JAX dtype, in code that Dynamo can trace."""

    def __init__(self, dtype: Any) -> None:
        self.is_key = is_key(dtype)
        self.dtype = (
            torch.uint32 if self.is_key else TORCH_DTYPES.get(dtype, torch.bool)
        )

    def stored(self, x: Array) -> Array:
        if self.is_key:
            return x.clone(memory_format=torch.contiguous_format).view(torch.int64)[
                ..., 0
            ]
        return x.view(_SIGNED[x.dtype]) if x.dtype in _SIGNED else x

    def exposed(self, x: Array) -> Array:
        if self.is_key:
            x = x.reshape(-1).clone().view(torch.int32).reshape((*x.shape, 2))
        return x.view(self.dtype) if self.dtype in _SIGNED else x


_is_isolated = PerThread(False)


class Torch(Library):
    name = "torch"
    xp = torch

    def __init__(self, device: Any) -> None:
        self.device = device
        self.gpu = device.index if device.type == "cuda" else None

    def dtype(self, dtype: Any) -> Any:
        theirs = TORCH_DTYPES.get(plain_dtype(dtype))
        if theirs is None:
            raise UnsupportedError(f"on {dtype}")
        return _SIGNED.get(theirs, theirs)

    def lacks(self, dtype: Any) -> bool:
        return TORCH_DTYPES.get(dtype) in _SIGNED

    def widens(self, dtype: Any) -> bool:
        return super().widens(dtype) and dtype.itemsize == 1

    def special(self, name: str) -> Callable[..., Array]:
        if not hasattr(torch.special, name):
            raise UnsupportedError("")
        return getattr(torch.special, name)

    def linalg(self, name: str) -> Callable[..., Sequence[Array]]:
        if not hasattr(torch_linalg, name):
            raise UnsupportedError("")
        return getattr(torch_linalg, name)

    def shortcut(self, name: str) -> Callable[..., Array] | None:
        return _SHORTCUTS.get(name)

    def running(self) -> contextlib.AbstractContextManager[Any]:
        # A trace fixes every dtype, and autocast would change them under the rules.
        kind = self.device.type
        if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind):
            return torch.autocast(kind, enabled=False)
        return contextlib.nullcontext()

    def isolated(self, function: Callable[[], T]) -> T:
        # Inference mode, export's fake tensors and `torch.func` are all per thread.
        def run() -> T:
            _is_isolated.value = True
            return function()

        if _is_isolated.value:
            return function()
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(run).result()

    def lasting(self) -> contextlib.AbstractContextManager[Any]:
        return torch.inference_mode(False)

    def opaque(self, function: Callable[..., T], title: str) -> Callable[..., T]:
        def run(*arrays: Array) -> T:
            if torch.compiler.is_exporting():
                raise NotImplementedError(
                    f"{title} cannot be exported with `torch.export`: it runs Python "
                    "on real values.\nExport a model without it."
                )
            is_traced = torch.compiler.is_compiling()
            return (torch.compiler.disable(function) if is_traced else function)(
                *arrays
            )

        return run

    def on_stream(self, stream: int) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.stream(torch.cuda.ExternalStream(stream, self.device))

    def cast(self, x: Array, stored: Any) -> Array:
        return x.to(stored)

    def copy(self, x: Array) -> Array:
        return x.clone(memory_format=torch.contiguous_format)

    def zeros(self, shape: Axes, stored: Any) -> Array:
        return torch.zeros(shape, dtype=stored, device=self.device)

    def arange(self, size: int) -> Array:
        return torch.arange(size, device=self.device)

    def permute(self, x: Array, order: Axes) -> Array:
        return x.permute(order)

    def complex(self, real: Array, imag: Array) -> Array:
        return torch.complex(real, imag)

    def take(self, x: Array, indices: Array, axis: int) -> Array:
        return x.index_select(axis, indices)

    def take_along(self, x: Array, indices: Array, axis: int) -> Array:
        return x.gather(axis, indices)

    def combine_rows(self, x: Array, rows: Array, updates: Array, how: str) -> Array:
        if how == "add":
            return x.index_add(0, rows, updates)
        places = rows[:, None].expand(updates.shape)
        return x.scatter_reduce(0, places, updates, _REDUCTIONS[how])

    def argsort(self, x: Array, axis: int) -> Array:
        return torch.argsort(x, dim=axis, stable=True)

    def reducer(self, name: str, axes: Axes) -> Callable[[Array], Array]:
        def prod(x: Array) -> Array:
            for axis in sorted(axes, reverse=True):
                x = x.prod(axis, dtype=x.dtype)
            return x

        if name == "prod":
            return prod
        if name == "sum":
            return lambda x: x.sum(axes, dtype=x.dtype)
        reduce = getattr(torch, _REDUCTIONS.get(name, name))
        return lambda x: reduce(x, axes)

    def windows(self, x: Array, axis: int, size: int) -> Array:
        return x.unfold(axis, size, 1)

    def from_numpy(self, array: np.ndarray) -> Array:
        stored = self.dtype(array.dtype)
        if not array.size:
            return self.zeros(array.shape, stored)
        if any(step < 0 or step % array.itemsize for step in array.strides):
            array = array.copy()
        if is_extension(array.dtype) or self.lacks(array.dtype):
            array = array.view(f"i{array.itemsize}")
        if not array.flags.writeable:
            array = np.asarray(_Writable(array))
        tensor = torch.from_numpy(array)
        return (tensor if tensor.dtype == stored else tensor.view(stored)).to(
            self.device
        )

    def to_numpy(self, x: Array, dtype: np.dtype) -> np.ndarray:
        if is_extension(dtype):
            x = x.detach().view(torch.int16 if dtype.itemsize == 2 else torch.int8)
        return x.numpy(force=True).view(dtype)

    def exposed(self, x: Array, dtype: Any) -> Array:
        return Codec(dtype).exposed(x)

    def stored(self, x: Array, dtype: Any) -> Array:
        return Codec(dtype).stored(x)

    def dtype_of(self, x: Any) -> np.dtype | None:
        return NUMPY_DTYPES.get(x.dtype) if isinstance(x, torch.Tensor) else None
