"""What the rules need from an array library, and how values are stored in one.

A stored array has its JAX value's shape. Its dtype differs in three cases: a random key
is one int64, `float0` is bool, and an unsigned type that the library cannot compute
with is the signed type of that width, with the same bits.
"""

import abc
import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar, Union

import jax
import numpy as np

from ..._base.aliases import Aval, Axes
from ..._base.internals import uncommitted, with_weak_type
from ..._tree.flatten import is_key

if TYPE_CHECKING:
    import cupy
    import torch

Stored: TypeAlias = Union[np.ndarray, "torch.Tensor", "cupy.ndarray"]
StoredArrays = Sequence[Stored]
Function = Callable[..., StoredArrays]
StoredDtype: TypeAlias = Union[np.dtype, "torch.dtype"]
ProductKind = Literal["matmul", "conv"]
T = TypeVar("T")

_THREEFRY = "key<fry>"
_UINT32 = np.dtype(np.uint32)
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_PREALLOCATED = f"""\
JAX takes 75% of a GPU's memory when it starts.
Set the environment variable {_PREALLOCATE}=false before that, or run this layer on \
the CPU."""


class UnsupportedError(Exception):
    """A library cannot do something. The text completes "no rule for primitive..."."""


def plain_dtype(dtype: np.dtype) -> np.dtype:
    """The NumPy dtype that stands for a JAX dtype."""
    if isinstance(dtype, np.dtype):
        return np.dtype(bool) if dtype == jax.dtypes.float0 else dtype
    if str(dtype) != _THREEFRY:
        raise UnsupportedError(f"on {dtype}; of random keys only threefry2x32 works")
    return np.dtype(np.int64)


def is_narrow_float(dtype: np.dtype) -> bool:
    return jax.dtypes.issubdtype(dtype, np.floating) and dtype.itemsize < 4


def is_extension(dtype: np.dtype) -> bool:
    """Whether a dtype, such as bfloat16, is one that `ml_dtypes` adds to NumPy."""
    return dtype.type.__module__ != "numpy"


def default_device() -> object:
    """Where JAX puts an array that is not committed to a device."""
    setting = jax.config.jax_default_device  # type: ignore[attr-defined]
    is_platform = setting is None or isinstance(setting, str)
    return jax.local_devices(backend=setting)[0] if is_platform else setting


@contextlib.contextmanager
def explaining_lack_of_memory() -> Iterator[None]:
    """Tells torch's or CuPy's user where a GPU's memory has gone."""
    try:
        yield
    except Exception as error:
        preallocates = os.environ.get(_PREALLOCATE, "").lower() not in ("false", "0")
        if type(error).__name__ == "OutOfMemoryError" and preallocates:
            if jax.default_backend() == "gpu":
                error.add_note(_PREALLOCATED)
        raise


class Library(abc.ABC):
    """An array library on one device. No method changes an array that it is given."""

    name: str
    xp: ModuleType  # Its namespace, for the functions that all libraries name alike.
    device: "torch.device | None" = None
    gpu: int | None = None  # The index of its GPU, if its arrays are on one.

    # What it can compute with.

    @abc.abstractmethod
    def dtype(self, dtype: np.dtype) -> StoredDtype:
        """The library's dtype in which values of a JAX dtype are stored."""

    def lacks(self, dtype: np.dtype) -> bool:
        """Whether `dtype` is unsigned and stored as signed."""
        return False

    def widens(self, dtype: np.dtype) -> bool:
        """Whether arithmetic on `dtype` has to be done in float32."""
        return is_narrow_float(dtype)

    @property
    def multiplies_integers(self) -> bool:
        """Whether it has a product of integer matrices that is as quick as floats'."""
        return False

    def rounds(self, kind: ProductKind) -> bool:
        """Whether it is now set to drop bits of float32 operands, as TF32 does."""
        return False

    @abc.abstractmethod
    def special(self, name: str) -> Callable[..., Stored]:
        """The function that has this name in `scipy.special`."""

    @abc.abstractmethod
    def linalg(self, name: str) -> Function:
        """A function of `lapack.py`, extended over leading axes."""

    def shortcut(self, name: str) -> Callable[..., Stored] | None:
        """The library's own function for something that a rule could also compose."""
        return None

    # Running.

    def running(self) -> contextlib.AbstractContextManager[object]:
        """The settings under which rules give JAX's answers."""
        return contextlib.nullcontext()

    def selected(self) -> contextlib.AbstractContextManager[object]:
        """Makes its GPU the current one, which DLPack needs."""
        return contextlib.nullcontext()

    def isolated(self, function: Callable[[], T]) -> T:
        """Calls a function whose arrays must outlive the caller's modes."""
        return function()

    def lasting(self, convert: Callable[[], T]) -> T:
        """Makes converted arrays fit for later calls too, whatever their modes."""
        return convert()

    def opaque(self, function: Callable[..., T], title: str) -> Callable[..., T]:
        """Keeps the library's own tracers out of a function that needs real values."""
        return function

    def on_stream(self, stream: int) -> contextlib.AbstractContextManager[object]:
        """Queues GPU work on one of XLA's streams."""
        raise NotImplementedError

    def wait(self) -> None:
        """Returns when the work that is queued on its current stream is done.

        An allocator knows only its own streams, so memory that another library reads
        must be held until then.
        """
        return

    # Operations.

    @abc.abstractmethod
    def cast(self, x: Stored, stored: StoredDtype) -> Stored: ...

    def where(self, condition: Stored, yes: Stored, no: Stored) -> Stored:
        """A choice between two arrays of one dtype, in that dtype."""
        return self.xp.where(condition, yes, no)

    @abc.abstractmethod
    def copy(self, x: Stored) -> Stored:
        """A new, dense array in row-major order."""

    @abc.abstractmethod
    def zeros(self, shape: Axes, stored: StoredDtype) -> Stored: ...

    @abc.abstractmethod
    def arange(self, size: int) -> Stored:
        """In int64."""

    @abc.abstractmethod
    def permute(self, x: Stored, order: Axes) -> Stored: ...

    @abc.abstractmethod
    def complex(self, real: Stored, imag: Stored) -> Stored: ...

    @abc.abstractmethod
    def take(self, x: Stored, indices: Stored, axis: int) -> Stored: ...

    @abc.abstractmethod
    def take_along(self, x: Stored, indices: Stored, axis: int) -> Stored: ...

    @abc.abstractmethod
    def combine_rows(
        self, x: Stored, rows: Stored, values: Stored, operation: str
    ) -> Stored:
        """A matrix after `values` met its `rows`, by "add", "mul", "min" or "max"."""

    @abc.abstractmethod
    def argsort(self, x: Stored, axis: int) -> Stored:
        """Stable, with NaN last."""

    @abc.abstractmethod
    def reducer(self, name: str, axes: Axes) -> Callable[[Stored], Stored]:
        """For "sum", "prod", "max", "min", "all" or "any". It keeps the dtype."""

    @abc.abstractmethod
    def windows(self, x: Stored, axis: int, size: int) -> Stored:
        """A view with one window at each position of `axis`, along a new last axis."""

    # Conversion.

    @abc.abstractmethod
    def from_numpy(self, array: np.ndarray) -> Stored:
        """The stored form of an array of a plain dtype. It may share memory."""

    @abc.abstractmethod
    def to_numpy(self, x: Stored, dtype: np.dtype) -> np.ndarray:
        """The inverse of `from_numpy`."""

    def exposed(self, x: Stored, dtype: np.dtype) -> Stored:
        """A stored array as users' code should see it. A key is two uint32."""
        if is_key(dtype):
            pair = self.copy(x).reshape((*x.shape, 1)).view(self.dtype(_UINT32))
            return self.exposed(pair, _UINT32)
        return x

    def stored(self, x: Stored, dtype: np.dtype) -> Stored:
        """The inverse of `exposed`."""
        if is_key(dtype):
            return self.copy(x).view(self.dtype(dtype)).reshape(x.shape[:-1])
        return x

    @abc.abstractmethod
    def dtype_of(self, x: object) -> np.dtype | None:
        """The NumPy dtype of an exposed array, or None if `x` is not one."""

    def from_jax(self, x: jax.Array | np.ndarray) -> Stored:
        """The stored form of a JAX or NumPy array. It may share memory.

        If it `borrows` that, the caller must `wait` before letting go of the result,
        and must not keep it: JAX cannot donate an array while it is borrowed.
        """
        if is_key(x.dtype):
            return self.stored(self.kept_from_jax(jax.random.key_data(x)), x.dtype)
        if x.dtype == jax.dtypes.float0:
            return self.zeros(x.shape, self.dtype(x.dtype))
        if self.borrows(x):
            with self.selected():
                return self.stored(self.xp.from_dlpack(x), x.dtype)
        return self.from_numpy(np.asarray(x))

    def kept_from_jax(self, x: jax.Array | np.ndarray) -> Stored:
        """As `from_jax`, but it copies what that would borrow."""
        stored = self.from_jax(x)
        if not self.borrows(x):
            return stored
        with self.selected():
            copy = self.copy(stored)
        self.wait()
        return copy

    def borrows(self, x: jax.Array | np.ndarray) -> bool:
        """Whether `from_jax` gives a view of a GPU's memory, through DLPack."""
        return isinstance(x, jax.Array) and x.size > 0 and self.shares(x.devices())

    def for_dlpack(self, x: Stored) -> Stored:
        """An exposed array as DLPack can pass it on."""
        return x

    def copy_for_jax(self, x: Stored) -> jax.Array:
        """An exposed array's copy on its GPU, in memory that JAX owns."""
        with self.selected():
            view = jax.dlpack.from_dlpack(self.copy(self.for_dlpack(x)))
            return jax.device_put(view, may_alias=False).block_until_ready()

    def shares(self, devices: Iterable[Any]) -> bool:
        """Whether these JAX devices are this library's GPU and nothing else."""
        if self.gpu is None:
            return False
        hardware = [(device.platform, device.local_hardware_id) for device in devices]
        return hardware == [("gpu", self.gpu)]

    def to_jax(
        self, x: Stored, aval: Aval | jax.ShapeDtypeStruct, device: object = None
    ) -> Any:
        """A JAX array of type `aval` that shares no memory with `x`."""
        dtype = aval.dtype
        if dtype == jax.dtypes.float0:
            return np.zeros(aval.shape, dtype)
        if is_key(dtype):
            words_aval = jax.core.ShapedArray((*aval.shape, 2), _UINT32)
            words = self.stored(self.exposed(x, dtype), _UINT32)
            key_data = self.to_jax(words, words_aval, device)
            return jax.random.wrap_key_data(key_data, impl="threefry2x32")
        if aval.size and self.shares([device or default_device()]):
            result = self.copy_for_jax(self.exposed(x, dtype))
            if not device:
                result = uncommitted(result)
        else:
            host = np.array(self.to_numpy(x, dtype))
            if aval.weak_type and not aval.shape:
                if jax.dtypes.result_type(type(host.item())) == dtype:
                    host = host.item()  # A weak type that costs no compile.
            result = jax.device_put(host, device)
        if aval.weak_type and not result.weak_type:
            return with_weak_type(result, True)
        return result

    def adopt(self, x: Stored, source: "Library", dtype: np.dtype) -> Stored:
        """The stored form here of what another library has stored."""
        if source is self:
            return x
        return self.from_numpy(source.to_numpy(x, plain_dtype(dtype)))
