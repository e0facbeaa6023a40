"""PyTorch on one device."""

import concurrent.futures
import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from ..._base.aliases import Axes
from ..._base.internals import constant_for_dynamo, is_under_torch_func
from ..._base.threads import PerThread
from ..._tree.flatten import is_key
from . import torch_linalg
from .base import Library, ProductKind, T, UnsupportedError, is_extension, plain_dtype

_NAMES = (
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float8_e4m3fn float8_e5m2 "
    "bfloat16 float16 float32 float64 complex64 complex128"
)
TORCH_DTYPES = {jnp.dtype(name): getattr(torch, name) for name in _NAMES.split()}
NUMPY_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
_SIGNED = {
    torch.uint16: torch.int16,
    torch.uint32: torch.int32,
    torch.uint64: torch.int64,
}
_REDUCTIONS = {"mul": "prod", "min": "amin", "max": "amax"}


def _fmod(x: Tensor, y: Tensor) -> Tensor:
    """torch's gives NaN where `x / y` overflows, so first take off multiples of `y`."""
    wide = torch.promote_types(x.dtype, torch.float32)
    dtype = x.dtype
    x = x.to(wide)
    y = y.to(wide)
    step = 2.0 ** (1000 if wide == torch.float64 else 120)
    # A multiple that overflows is infinite, and then takes nothing off.
    return x.fmod(y * step * step).fmod(y * step).fmod(y).to(dtype)


_SHORTCUTS = {
    "conv1d": torch.nn.functional.conv1d,
    "conv2d": torch.nn.functional.conv2d,
    "conv3d": torch.nn.functional.conv3d,
    "rsqrt": torch.rsqrt,
    "logistic": torch.sigmoid,
    "conj": torch.conj_physical,
    "fmod": _fmod,
}


@constant_for_dynamo
def is_exporting() -> bool:
    """In torch 2.10 and 2.11, Dynamo's own answer is True under `torch.compile` too."""
    return torch.compiler.is_exporting()


@constant_for_dynamo  # It cannot trace the reads of these settings.
def _rounds(kind: ProductKind, *, is_gpu: bool) -> bool:
    backends = torch.backends
    on_gpu = backends.cuda if kind == "matmul" else backends.cudnn
    setting = getattr(on_gpu if is_gpu else backends.mkldnn, kind)
    return setting.fp32_precision not in ("ieee", "none")


def resolve_device(device: Any) -> torch.device:
    """A device with its index. None means the one where JAX puts arrays."""
    if device is None:
        on_gpu = jax.default_backend() == "gpu" and torch.cuda.is_available()
        device = "cuda" if on_gpu else "cpu"
    try:
        device = torch.device(device)
        if device.type == "cpu":
            return torch.device("cpu")
        if device.index is None:
            return torch.empty(0, device=device).device
        return device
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


def signed(x: Tensor) -> Tensor:
    """The same bits, in a dtype that torch can compute with."""
    return x.view(_SIGNED[x.dtype]) if x.dtype in _SIGNED else x


class Codec:
    """`stored` and `exposed` for one JAX dtype, in code that Dynamo can trace."""

    def __init__(self, dtype: np.dtype) -> None:
        self.is_key = is_key(dtype)
        otherwise = torch.uint32 if self.is_key else torch.bool  # Or it is `float0`.
        self.dtype = TORCH_DTYPES.get(dtype, otherwise)

    def stored(self, x: Tensor) -> Tensor:
        if self.is_key:
            dense = x.clone(memory_format=torch.contiguous_format)
            return dense.view(torch.int64)[..., 0]
        return signed(x)

    def exposed(self, x: Tensor) -> Tensor:
        if self.is_key:
            x = x.reshape(-1).clone().view(torch.int32).reshape((*x.shape, 2))
        return x.view(self.dtype) if self.dtype in _SIGNED else x


_is_isolated = PerThread(False)


class Torch(Library):
    """PyTorch on one device. It stores unsigned integers, but bytes, as signed."""

    name = "torch"
    xp = torch
    device: torch.device

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.gpu = device.index if device.type == "cuda" else None

    def dtype(self, dtype: np.dtype) -> torch.dtype:
        theirs = TORCH_DTYPES.get(plain_dtype(dtype))
        if theirs is None:
            raise UnsupportedError(f"on {dtype}")
        return _SIGNED.get(theirs, theirs)

    def lacks(self, dtype: np.dtype) -> bool:
        return TORCH_DTYPES.get(dtype) in _SIGNED

    def widens(self, dtype: np.dtype) -> bool:
        return super().widens(dtype) and dtype.itemsize == 1

    @property
    def multiplies_integers(self) -> bool:
        return self.device.type == "cpu"

    def rounds(self, kind: ProductKind) -> bool:
        return _rounds(kind, is_gpu=self.gpu is not None)

    def special(self, name: str) -> Callable[..., Tensor]:
        if not hasattr(torch.special, name):
            raise UnsupportedError("")
        return getattr(torch.special, name)

    def linalg(self, name: str) -> Callable[..., Sequence[Tensor]]:
        if not hasattr(torch_linalg, name):
            raise UnsupportedError("")
        return getattr(torch_linalg, name)

    def shortcut(self, name: str) -> Callable[..., Tensor] | None:
        return _SHORTCUTS.get(name)

    def running(self) -> contextlib.AbstractContextManager[object]:
        # A trace fixes every dtype, and autocast would change them under the rules.
        kind = self.device.type
        if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind):
            return torch.autocast(kind, enabled=False)
        return contextlib.nullcontext()

    def selected(self) -> contextlib.AbstractContextManager[object]:
        return super().selected() if self.gpu is None else torch.cuda.device(self.gpu)

    def isolated(self, function: Callable[[], T]) -> T:
        # Inference mode, export's fake tensors and `torch.func` are all per thread.
        def run() -> T:
            _is_isolated.value = True
            return function()

        if _is_isolated.value:
            return function()
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(run).result()

    def lasting(self, convert: Callable[[], T]) -> T:
        if is_under_torch_func(torch):
            return self.isolated(convert)
        with torch.inference_mode(False):
            return convert()

    def opaque(self, function: Callable[..., T], title: str) -> Callable[..., T]:
        def run(*arrays: Tensor) -> T:
            if is_exporting():
                raise NotImplementedError(
                    f"{title} cannot be exported with `torch.export`: it runs Python "
                    "on real values.\nExport a model without it."
                )
            if torch.compiler.is_compiling():
                return torch.compiler.disable(function)(*arrays)
            return function(*arrays)

        return run

    def on_stream(self, stream: int) -> contextlib.AbstractContextManager[object]:
        return torch.cuda.stream(torch.cuda.ExternalStream(stream, self.device))

    def wait(self) -> None:
        if self.gpu is not None:
            torch.cuda.current_stream(self.device).synchronize()

    def cast(self, x: Tensor, stored: torch.dtype) -> Tensor:
        return x.to(stored)

    def copy(self, x: Tensor) -> Tensor:
        return x.clone(memory_format=torch.contiguous_format)

    def zeros(self, shape: Axes, stored: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=stored, device=self.device)

    def arange(self, size: int) -> Tensor:
        return torch.arange(size, device=self.device)

    def permute(self, x: Tensor, order: Axes) -> Tensor:
        return x.permute(order)

    def complex(self, real: Tensor, imag: Tensor) -> Tensor:
        return torch.complex(real, imag)

    def take(self, x: Tensor, indices: Tensor, axis: int) -> Tensor:
        return x.index_select(axis, indices)

    def take_along(self, x: Tensor, indices: Tensor, axis: int) -> Tensor:
        return x.gather(axis, indices)

    def combine_rows(
        self, x: Tensor, rows: Tensor, values: Tensor, operation: str
    ) -> Tensor:
        if operation == "add":
            return x.index_add(0, rows, values)
        places = rows[:, None].expand(values.shape)
        return x.scatter_reduce(0, places, values, _REDUCTIONS[operation])

    def argsort(self, x: Tensor, axis: int) -> Tensor:
        return torch.argsort(x, dim=axis, stable=True)

    def reducer(self, name: str, axes: Axes) -> Callable[[Tensor], Tensor]:
        def prod(x: Tensor) -> Tensor:
            for axis in sorted(axes, reverse=True):
                x = x.prod(axis, dtype=x.dtype)
            return x

        if name == "prod":
            return prod
        if name == "sum":
            return lambda x: x.sum(axes, dtype=x.dtype)
        reduce = getattr(torch, _REDUCTIONS.get(name, name))
        return lambda x: reduce(x, axes)

    def windows(self, x: Tensor, axis: int, size: int) -> Tensor:
        return x.unfold(axis, size, 1)

    def from_numpy(self, array: np.ndarray) -> Tensor:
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
        if tensor.dtype != stored:
            tensor = tensor.view(stored)
        return tensor.to(self.device)

    def to_numpy(self, x: Tensor, dtype: np.dtype) -> np.ndarray:
        if is_extension(dtype):
            x = x.detach().view(torch.int16 if dtype.itemsize == 2 else torch.int8)
        return x.numpy(force=True).view(dtype)

    def for_dlpack(self, x: Tensor) -> Tensor:
        return x.detach().resolve_conj().resolve_neg()

    def exposed(self, x: Tensor, dtype: np.dtype) -> Tensor:
        return Codec(dtype).exposed(x)

    def stored(self, x: Tensor, dtype: np.dtype) -> Tensor:
        return Codec(dtype).stored(x)

    def dtype_of(self, x: object) -> np.dtype | None:
        return NUMPY_DTYPES.get(x.dtype) if isinstance(x, Tensor) else None
